"""A row is written only while it is selected, and a copy is true."""

import asyncio
import threading

import pytest

from carpool.migrations import DELETE, Range, SetupError
from tests.migrations.helpers import failure, increment, unhurried

BELOW_AVERAGE = "v < (SELECT avg(v) FROM items)"
HAS_CHILD = "EXISTS (SELECT * FROM items c WHERE c.parent = items.id) AND items.n = 0"


@pytest.fixture
def family(sql_db):
    sql_db.items(8, v=lambda key: key, parent=lambda key: key // 2)
    return unhurried(sql_db.url)


@pytest.mark.parametrize("external", [False, True])
def test_a_row_that_leaves_its_range_during_the_call_is_left_alone(db, migrations, external):
    db.items(4, state=lambda key: 0)
    db.index("items", "by_state", "state")
    restored = []

    @migrations.define(
        "m", "items", ranges=Range("by_state", eq={"state": 0}), columns=["n"], external=external
    )
    def purge(ctx, row):
        if not restored:
            restored.append(db.add("items", "state", **{db.key: 3}))
        return DELETE

    migrations.run_sync()
    assert db.column(db.key) == [3]


@pytest.mark.parametrize("write", ["upsert", "insert"])
def test_a_copy_is_of_the_row_as_it_is_at_the_commit(server_db, write):
    db, migrations, writers = server_db, unhurried(server_db.url), []
    db.items(3)
    db.create("copy", [{db.key: 0, "n": 0}])

    def application():
        db.add("items", "n", 5, **{db.key: 2})
        db.add("copy", "n", 5, **{db.key: 2})

    @migrations.define("m", "items")
    async def copy(ctx, row):
        await ctx.get("copy", 0)
        if row[db.key] == 2 and not writers:
            writers.append(threading.Thread(target=application))
            writers[0].start()
            await asyncio.to_thread(writers[0].join, 0.3)  # It may be waiting for the row's lock.
        await getattr(ctx, write)("copy", row)

    migrations.run_sync()
    writers[0].join()
    assert db.rows("copy")[1:] == db.rows("items")


@pytest.mark.parametrize(
    "where",
    [
        BELOW_AVERAGE,
        "v < (SELECT mean FROM outer_view)",
        "v < (SELECT (.5 * avg(v)) FROM items)",
        "id IN (select x.id from (select 1 as one) o, /* ) */ items AS x where x.v < 5)",
    ],
)
def test_a_delete_whose_subquery_reads_its_table(sql_db, family, where):
    sql_db.sql("CREATE VIEW inner_view AS SELECT avg(v) AS mean FROM items")
    sql_db.sql("CREATE VIEW outer_view AS SELECT mean FROM inner_view")
    family.delete("m", "items", where=where)
    with pytest.raises(SetupError, match=r"deletes rows of 'items'.*idempotent=True"):
        family.run_sync()
    assert len(sql_db.rows("items")) == 8


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
class TestStatements:
    """MySQL itself refuses a statement that writes to the table of its subquery."""

    @pytest.fixture
    def sql_db(self, request, store):
        return request.getfixturevalue(store)

    def test_duplicates_can_be_removed(self, sql_db, family):
        earlier = "EXISTS (SELECT 1 FROM items e WHERE e.parent = items.parent AND e.id < items.id)"
        family.delete("m", "items", where=earlier, idempotent=True)
        family.run_sync(fixed_batch_size=3)
        assert sql_db.column("id") == [1, 2, 4, 6, 8]

    @pytest.mark.parametrize(
        "options",
        [
            {"set": "v = v + 10", "where": BELOW_AVERAGE},
            {"set": "V = (SELECT max(p.v) FROM items p) + 1"},
            {"set": "v = (SELECT sum(x.v) FROM (SELECT * FROM items) x)"},
            {"set": 'v = (WITH w AS (SELECT "items"."v" FROM "items") SELECT count(*) FROM w)'},
        ],
    )
    def test_set_changes_what_a_subquery_reads(self, family, options):
        family.update("m", "items", **options)
        with pytest.raises(SetupError, match="set changes 'v', which a subquery"):
            family.run_sync()

    def test_set_changes_another_column(self, sql_db, family):
        count = "(SELECT count(*) FROM items c WHERE c.parent = items.id)"
        family.update("m", "items", set=f"n = n + {count}", where=HAS_CHILD)
        family.run_sync(fixed_batch_size=2)
        assert sql_db.column() == [2, 2, 2, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("write", [{"v": 0}, DELETE])
def test_a_function_changes_what_a_subquery_reads(sql_db, family, write):
    family.define("m", "items", where=BELOW_AVERAGE)(lambda ctx, row: write)
    assert failure(family, match="which a subquery").key == 1
    assert sql_db.column("v") == list(range(1, 9))


def test_a_function_returns_it_unchanged(sql_db, family):
    family.define("m", "items", where=BELOW_AVERAGE)(lambda ctx, row: row | {"n": 1})
    family.run_sync(fixed_batch_size=2)
    assert sql_db.column() == [1] * 4 + [0] * 4


@pytest.mark.parametrize(
    "write",
    [
        lambda ctx: ctx.insert("seen", {"id": 2, "n": 0}),
        lambda ctx: ctx.upsert("seen", {"id": 1, "n": 3}),
        lambda ctx: ctx.patch("seen", 1, {"n": 3}),
        lambda ctx: ctx.delete("seen", 1),
    ],
)
def test_ctx_changes_what_a_subquery_reads(sqlite, write):
    sqlite.items(4)
    sqlite.items(1, "seen")
    migrations = unhurried(sqlite.url)

    @migrations.define("m", "items", where="id NOT IN (SELECT n FROM seen)")
    async def change(ctx, row):
        await write(ctx)

    failure(migrations, match="which a subquery")
    assert sqlite.rows("seen") == [{"id": 1, "n": 0}]


@pytest.mark.parametrize(
    "where",
    [
        "n < mean()",
        "'(1,1)' IN (SELECT p::text FROM items p)",
        "n < (SELECT avg(n) FROM low)",
        "EXISTS (SELECT FROM items p WHERE to_jsonb(p) ? 'a')",
    ],
)
def test_postgres_has_more_ways_to_read_a_table(postgres, where):
    postgres.sql("""
        CREATE TABLE items (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF items DEFAULT;
        CREATE FUNCTION mean() RETURNS numeric LANGUAGE plpgsql
        AS $$ BEGIN RETURN (SELECT avg(n) FROM public.items); END $$""")
    migrations = unhurried(postgres.url)
    migrations.update("m", "items", set="n = 0", where=where)
    with pytest.raises(SetupError, match="which a subquery"):
        migrations.run_sync()


@pytest.mark.parametrize("way", ["get", "find", "query", "subquery"])
def test_row_security_on_another_table(postgres, way):
    postgres.items(2)
    postgres.items(2, "others")
    postgres.sql("ALTER TABLE others ENABLE ROW LEVEL SECURITY")
    postgres.sql("CREATE POLICY even ON others USING (id = 2)")
    migrations = unhurried(postgres.role("ALL ON items, others"))

    async def look(ctx, row):
        found = await {
            "get": lambda: ctx.get("others", row["id"]),
            "find": lambda: ctx.find("others", id=row["id"]),
            "query": lambda: ctx.query("SELECT 1 FROM others WHERE id = %s", [row["id"]]),
            "subquery": lambda: ctx.get("items", row["id"]),
        }[way]()
        return increment(ctx, row) if found else None

    where = "id IN (SELECT id FROM others)" if way == "subquery" else None
    migrations.define("m", "items", where=where)(look)
    with pytest.raises(Exception, match=r"table .others.*allow_row_security=True"):
        migrations.run_sync()
    assert postgres.column() == [0, 0]
    migrations.run_sync(
        migrations.define("meant", "items", where=where, allow_row_security=True)(look)
    )
    assert postgres.column() == [0, 1]


@pytest.mark.parametrize("kind", ["define", "update"])
def test_a_generated_column_changes_what_a_subquery_reads(sqlite, kind):
    sqlite.items(6, v=lambda key: key)
    sqlite.sql("ALTER TABLE items ADD g AS (v * 2)")
    migrations, where = unhurried(sqlite.url), "g < (SELECT avg(g) FROM items)"
    if kind == "update":
        migrations.update("m", "items", set="v = v + 9", where=where)
    else:
        migrations.define("m", "items", where=where, columns=["v"])(lambda ctx, row: {"v": 9})
    failure(migrations, match="changes 'g', which a subquery")
    assert sqlite.column("v") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("store", ["postgres", "mysql"])
def test_a_query_that_calls_a_function_which_writes(request, store):
    db = request.getfixturevalue(store)
    db.items(3)
    db.items(1, "counter")
    write = "BEGIN UPDATE counter SET n = n + 1; RETURN 1; END"
    for name, body in ("count_one", write), ("outer_one", "BEGIN RETURN count_one(); END"):
        body = f"LANGUAGE plpgsql AS '{body}'" if store == "postgres" else f"DETERMINISTIC {body}"
        db.sql(f"CREATE FUNCTION {name}() RETURNS int {body}")
    migrations = unhurried(db.url)

    @migrations.define("m", "items")
    async def number(ctx, row):
        await ctx.query("SELECT outer_one()")
        return {"n": (await ctx.get("counter", 1))["n"]}

    migrations.run_sync(fixed_batch_size=2)
    assert db.column() == [1, 2, 3]
