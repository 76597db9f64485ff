"""Tables whose keys, or whose counts of what was written, cannot be taken at their word."""

from decimal import Decimal

import pytest

from carpool.migrations import DELETE, Migrations, Range, SetupError
from tests.migrations import backends
from tests.migrations.helpers import failure, increment, unhurried
from tests.servers import postgres as servers


def counting(db, table="items", **options):
    migrations = unhurried(db.url)
    migrations.define("m", table, **options)(increment)
    return migrations


@pytest.fixture(scope="module")
def server_18():
    with servers.postgres_18(fsync="off") as server:
        yield server


@pytest.fixture
def postgres_18(server_18):
    return backends.Postgres(server_18)


@pytest.mark.parametrize("key", ["generate_series(1, 10)", "NULL"])
def test_an_inheriting_table_that_breaks_the_key_is_refused_at_once(postgres, key):
    postgres.items(10)
    postgres.sql(
        "CREATE TABLE child () INHERITS (items); CREATE TABLE grandchild () INHERITS (child)"
    )
    if key == "NULL":
        if postgres.sql("SHOW server_version_num") >= [("18",)]:
            pytest.skip("this server makes a table keep the NOT NULLs that it inherits")
        postgres.sql("ALTER TABLE grandchild ALTER id DROP NOT NULL")
    postgres.sql(f"INSERT INTO grandchild SELECT {key}, 0")
    with pytest.raises(SetupError, match=r"inherit from 'items'.*\(id\) is not a key"):
        counting(postgres).run_sync()
    assert set(postgres.column()) == {0}


def test_a_key_that_comes_to_repeat_in_an_inheriting_table_stops_the_run(postgres):
    postgres.items(3)
    postgres.sql("CREATE TABLE child () INHERITS (items)")

    def repeat(status):
        postgres.sql("INSERT INTO child VALUES (2, 100)")

    options = {"fixed_batch_size": 1, "on_batch": repeat}
    assert failure(counting(postgres), match="several rows have this key", **options).key == 2


@pytest.mark.parametrize("ranges", [None, Range("by_code")])
def test_inheriting_tables_with_distinct_keys_are_migrated_whole(postgres, ranges):
    postgres.items(10, code=lambda key: key)
    postgres.sql(
        "ALTER TABLE items ALTER code SET NOT NULL; CREATE UNIQUE INDEX by_code ON items (code); "
        "CREATE TABLE child () INHERITS (items); "
        "INSERT INTO child SELECT id + 10, 0, code FROM items"
    )
    counting(postgres, ranges=ranges).run_sync(fixed_batch_size=3)
    assert postgres.column() == [1] * 20


def not_validated(db, key=""):
    db.sql(
        f"CREATE TABLE items (code int CONSTRAINT by_code UNIQUE, n int, id serial {key}); "
        "INSERT INTO items VALUES (1, 0), (NULL, 0), (2, 0), (NULL, 0), (NULL, 0); "
        "ALTER TABLE items ADD CONSTRAINT present NOT NULL code NOT VALID"
    )


def test_a_not_null_that_is_not_valid_makes_no_key(postgres_18):
    not_validated(postgres_18)
    with pytest.raises(SetupError, match=r"'code' is NOT NULL NOT VALID.*VALIDATE CONSTRAINT"):
        counting(postgres_18).run_sync()
    postgres_18.sql("DELETE FROM items WHERE code IS NULL")
    postgres_18.sql("ALTER TABLE items VALIDATE CONSTRAINT present")
    counting(postgres_18).run_sync()
    assert postgres_18.column() == [1, 1]


def test_a_range_meets_the_nulls_under_a_not_null_that_is_not_valid(postgres_18):
    not_validated(postgres_18, "PRIMARY KEY")
    migrations = Migrations(postgres_18.url)
    migrations.define("m", "items", ranges=Range("by_code"))(
        lambda ctx, row: None if row["code"] else DELETE
    )
    (status,) = migrations.run_sync(fixed_batch_size=1)
    assert (status.processed, postgres_18.column("code")) == (5, [1, 2])


@pytest.mark.parametrize("cause", ["track_counts", "child", "partition"])
def test_a_trigger_that_changes_other_rows_is_always_noticed(postgres, cause):
    columns = "(id int PRIMARY KEY, n int DEFAULT 0, carried int DEFAULT 0)"
    holder, url = "items" if cause == "track_counts" else "below", postgres.url
    if cause == "track_counts":
        postgres.sql(f"CREATE TABLE items {columns}")
        url += "?options=-ctrack_counts%3Doff"
    elif cause == "child":
        postgres.sql(f"CREATE TABLE items {columns}; CREATE TABLE below () INHERITS (items)")
    else:
        postgres.sql(f"CREATE TABLE items {columns} PARTITION BY LIST (id)")
        postgres.sql("CREATE TABLE below PARTITION OF items DEFAULT")
    postgres.sql(f"INSERT INTO {holder} (id) SELECT generate_series(1, 6)")
    carry = "UPDATE items SET carried = new.n WHERE id = new.id + 1"
    postgres.trigger("AFTER UPDATE OF n", holder, carry)
    migrations = Migrations(url)
    migrations.define("m", "items")(lambda ctx, row: {"n": row["carried"] + 1})
    migrations.run_sync()
    assert postgres.column() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("type_", "values"),
    [
        ("smallint", [1, -2, 3]),
        ("bigint", [None, 2**63 - 1, 2.0]),
        ("text", ["", "null", None, 'é "\\ {,} \n \U0001f600 \\u0000']),
        ("numeric", [Decimal("1.500"), 7, None]),
        ("bytea", [b"\0\xff", b""]),
        ("jsonb", [{"a": [1, None]}, "null", None]),
        ("text[]", [["a", None, '"'], []]),
    ],
)
def test_a_stretch_of_keys_with_gaps_gets_each_row_its_own_value(postgres, type_, values):
    postgres.sql(f"CREATE TABLE items (id smallint PRIMARY KEY, n int DEFAULT 0, v {type_})")
    postgres.sql("INSERT INTO items SELECT i FROM generate_series(-40, 59) AS i WHERE i % 7 <> 0")
    migrations = Migrations(postgres.url)

    @migrations.define("m", "items")
    def patch(ctx, row):
        return {"n": row["id"], "v": values[row["id"] % len(values)]} if row["id"] % 5 else None

    migrations.run_sync(fixed_batch_size=100)
    for row in postgres.rows("items"):
        assert row == {"id": row["id"], "n": 0, "v": None} | (patch(None, row) or {})


@pytest.mark.parametrize("bad", ["too long", "a\0"])
def test_a_value_that_does_not_fit_a_stretch_names_its_row(postgres, bad):
    postgres.items(50)
    postgres.sql("ALTER TABLE items ADD code varchar(3)")
    migrations = Migrations(postgres.url)
    migrations.define("m", "items")(lambda ctx, row: {"code": bad if row["id"] == 40 else "ok"})
    assert failure(migrations).key == 40


def test_tables_of_every_sort_can_be_looked_up(postgres):
    postgres.items(1)
    postgres.sql(
        "CREATE DOMAIN counts AS int[] NOT NULL; CREATE TYPE pair AS (a int, b text); "
        "CREATE TABLE typed (id int, c counts, p pair); INSERT INTO typed VALUES (1, '{1}'); "
        "CREATE VIEW shown AS TABLE typed; CREATE MATERIALIZED VIEW kept AS TABLE typed"
    )
    migrations = unhurried(postgres.url)

    @migrations.define("m", "items")
    async def look_up(ctx, row):
        found = [await ctx.find(name, id=1) for name in ("typed", "shown", "kept")]
        found.append(await ctx.find("pg_catalog.pg_class", relname="typed"))
        return {"n": sum(map(len, found))}

    (status,) = migrations.run_sync()
    assert (postgres.column(), status.retries) == ([4], 0)


def test_a_first_window_reads_little_of_a_table_without_statistics(postgres):
    postgres.sql("CREATE TABLE items (id int PRIMARY KEY, n int)")
    postgres.sql("INSERT INTO items SELECT generate_series(1, 20000), 0")
    postgres.sql("CREATE SEQUENCE tested")
    postgres.sql(
        "CREATE FUNCTION counted(int) RETURNS boolean LANGUAGE plpgsql STABLE COST 0.001 "
        "AS $$ BEGIN RETURN nextval('tested') > 0; END $$"
    )
    migrations = Migrations(postgres.url + "?options=-crandom_page_cost%3D20")
    migrations.update("m", "items", set="n = 1", where="counted(n) AND (SELECT true)")
    migrations.run_sync(dry_run=True, fixed_batch_size=10)
    assert postgres.sql("SELECT last_value <= 30 FROM tested") == [(True,)]
