"""Roles that may see or write only part of the database."""

import pytest

from carpool.migrations import DELETE, Migrations, SetupError
from tests.migrations.helpers import failure, increment, unhurried

EVEN_ROWS_ONLY = (
    "ALTER TABLE items ENABLE ROW LEVEL SECURITY; CREATE POLICY even ON items USING (id % 2 = 0)"
)


def define(migrations, kind, **options):
    if kind == "define":
        migrations.define("m", "items", **options)(increment)
    elif kind == "update":
        migrations.update("m", "items", set="n = n + 1", **options)
    else:
        migrations.delete("m", "items", where="n = 0", **options)
    return migrations


@pytest.mark.parametrize("kind", ["define", "update", "delete"])
def test_a_table_that_hides_rows_is_refused_unless_they_are_meant(postgres, kind):
    postgres.items(4)
    postgres.sql(EVEN_ROWS_ONLY)
    url = postgres.role("ALL ON items")
    with pytest.raises(SetupError, match=r"table 'items'.*BYPASSRLS.*allow_row_security=True"):
        define(Migrations(url), kind).run_sync()
    assert postgres.tables() == {"items"}
    define(Migrations(url), kind, allow_row_security=True).run_sync()
    assert postgres.column() == ([0, 0] if kind == "delete" else [0, 1, 0, 1])


def test_a_role_that_bypasses_policies_meets_every_row(postgres):
    postgres.items(4)
    postgres.sql(EVEN_ROWS_ONLY)
    define(Migrations(postgres.role("ALL ON items", options="BYPASSRLS")), "define").run_sync()
    assert postgres.column() == [1] * 4


def test_an_owner_is_refused_only_where_policies_are_forced(postgres):
    postgres.items(4)
    migrations = define(Migrations(url := postgres.role()), "define")
    owner = url.removeprefix("postgresql://").partition("@")[0]
    postgres.sql(f"{EVEN_ROWS_ONLY}; ALTER TABLE items OWNER TO {owner}")
    migrations.run_sync()
    postgres.sql("ALTER TABLE items FORCE ROW LEVEL SECURITY")
    with pytest.raises(SetupError, match="BYPASSRLS"):
        migrations.run_sync("m", reset=True)
    assert postgres.column() == [1] * 4


def test_a_policy_that_appears_during_the_run_stops_it(postgres):
    postgres.items(6)
    migrations = define(Migrations(postgres.role("ALL ON items")), "define")
    options = {"fixed_batch_size": 2, "on_batch": lambda status: postgres.sql(EVEN_ROWS_ONLY)}
    failure(migrations, match="BYPASSRLS", **options)
    assert postgres.column() == [1, 1, 0, 0, 0, 0]


def test_a_role_needs_only_the_columns_and_verbs_that_it_uses(postgres):
    postgres.items(3, secret=str)
    postgres.sql("CREATE TABLE log (note int)")
    migrations = Migrations(postgres.role("SELECT (id, n), UPDATE (n) ON items", "INSERT ON log"))

    @migrations.define("m", "items", columns=["n"])
    async def note(ctx, row):
        await ctx.insert("log", {"note": row["id"]})
        return increment(ctx, row)

    migrations.run_sync()
    assert (postgres.column(), postgres.column("note", "log")) == ([1] * 3, [1, 2, 3])


def test_policies_hide_no_row_after_a_conflict(postgres):
    postgres.items(40)
    postgres.items(1, "rates")
    postgres.sql("ALTER TABLE rates ENABLE ROW LEVEL SECURITY")
    postgres.sql("CREATE POLICY reading ON rates FOR SELECT USING (true)")
    migrations, conflicts = unhurried(postgres.role("ALL ON items, rates")), [1]

    @migrations.define("m", "items", allow_row_security=True)
    async def look_up(ctx, row):
        if conflicts and conflicts.pop():
            postgres.add("items", "n", 0)
        return {"n": (await ctx.get("rates", 1))["id"]}

    (status,) = migrations.run_sync(fixed_batch_size=10)
    assert (postgres.column(), status.retries > 0) == ([1] * 40, True)


@pytest.mark.parametrize("kind", ["define", "update"])
def test_a_row_that_a_policy_keeps_from_being_written_stops_the_run(postgres, kind):
    postgres.items(9)
    postgres.sql(
        "ALTER TABLE items ENABLE ROW LEVEL SECURITY; "
        "CREATE POLICY reading ON items FOR SELECT USING (true); "
        "CREATE POLICY writing ON items FOR UPDATE USING (id < 5)"
    )
    migrations = Migrations(postgres.role("ALL ON items"))
    define(migrations, kind, allow_row_security=True)
    assert failure(migrations, match="row-level security").key == 5


def test_a_grant_on_one_column_still_locks_what_is_read(postgres):
    postgres.items(2)
    postgres.items(1, "totals")
    migrations = Migrations(postgres.role("ALL ON items", "SELECT, UPDATE (n) ON totals"))
    free = []

    @migrations.define("m", "items")
    async def add_up(ctx, row):
        total = await ctx.get("totals", 1)
        free.append(bool(postgres.sql("SELECT 1 FROM totals FOR UPDATE SKIP LOCKED")))
        if len(free) == 1:
            postgres.add("totals", "n", 100)
        await ctx.patch("totals", 1, {"n": total["n"] + 1})

    migrations.run_sync()
    assert (postgres.column(table="totals"), free) == ([102], [True, False, False])


def test_a_role_that_may_only_delete_gets_past_a_conflict(postgres):
    postgres.items(20)
    migrations, conflicts = Migrations(postgres.role("SELECT, DELETE ON items")), [1]

    @migrations.define("m", "items")
    def purge(ctx, row):
        if conflicts and conflicts.pop():
            postgres.add("items", "n", id=7)
        return None if row["n"] else DELETE

    migrations.run_sync()
    assert postgres.column("id") == [7]
