"""The schema changes during a run. No batch may work from what it used to be."""

import pytest

from carpool.migrations import Migrations, Range, SetupError
from carpool.migrations._model.errors import SchemaChanged
from carpool.migrations.stores._protocol import Mode, Selection
from carpool.migrations.stores._registry import Address
from tests.migrations.helpers import failure, increment


def between_batches(db, *statements):
    """Arguments for `run` that run these after the first batch, of two rows."""

    def on_batch(status):
        for statement in statements * (status.batches == 1):
            db.sql(statement)

    return {"fixed_batch_size": 2, "on_batch": on_batch}


@pytest.mark.parametrize("through", ["return", "ctx"])
@pytest.mark.parametrize(
    ("old", "new", "before", "after"),
    [
        ("real", "double precision", 0.5, 0.1234567890123),
        ("char(3)", "text", "abc", "long  "),
        ("jsonb", "text", "a", "no quotes"),
        ("integer", "numeric", 1, 1.5),
    ],
)
def test_a_new_type_gets_the_exact_value(postgres, through, old, new, before, after):
    postgres.items(4, "driver")
    postgres.sql(f"CREATE TABLE items AS SELECT id, NULL::{old} AS v FROM driver")
    postgres.sql("ALTER TABLE items ADD PRIMARY KEY (id)")
    migrations = Migrations(postgres.url)

    @migrations.define("m", "items" if through == "return" else "driver")
    async def write(ctx, row):
        patch = {"v": before if row["id"] <= 2 else after}
        if through == "return":
            return patch
        await ctx.patch("items", row["id"], patch)

    migrations.run_sync(**between_batches(postgres, f"ALTER TABLE items ALTER v TYPE {new}"))
    assert postgres.column("v")[2:] == [after] * 2


@pytest.mark.parametrize("kind", ["define", "update"])
@pytest.mark.parametrize(
    "statement",
    [
        "ALTER TABLE items DROP COLUMN spare",
        "ALTER TABLE items RENAME COLUMN spare TO other",
        "ALTER TABLE items ADD COLUMN other integer",
        "CREATE INDEX by_spare ON items (spare)",
    ],
)
def test_harmless_ddl_does_not_stop_it(sql_db, kind, statement):
    sql_db.items(5, spare=lambda key: 0)
    migrations = Migrations(sql_db.url)
    if kind == "define":
        migrations.define("m", "items")(increment)
    else:
        migrations.update("m", "items", set="n = n + 1")
    (status,) = migrations.run_sync(**between_batches(sql_db, statement))
    assert (sql_db.column(), status.processed) == ([1] * 5, 5)


def test_a_new_column_reaches_the_function(sql_db):
    sql_db.items(4)
    migrations = Migrations(sql_db.url)
    migrations.define("m", "items")(lambda ctx, row: {"n": row.get("late", -1)})
    add = "ALTER TABLE items ADD COLUMN late integer DEFAULT 7"
    migrations.run_sync(**between_batches(sql_db, add))
    assert sql_db.column() == [-1, -1, 7, 7]


def test_a_new_trigger_is_reckoned_with(postgres):
    postgres.items(6, carried=lambda key: 0)
    migrations = Migrations(postgres.url)
    migrations.define("m", "items")(lambda ctx, row: {"n": row["carried"] + 1})

    def add_trigger(status):
        if status.batches == 1:
            carry = "UPDATE items SET carried = new.n WHERE id = new.id + 1"
            postgres.trigger("AFTER UPDATE OF n", "items", carry)

    migrations.run_sync(fixed_batch_size=3, on_batch=add_trigger)
    assert postgres.column() == [1, 1, 1, 1, 2, 3]


@pytest.mark.parametrize(
    "statement",
    [
        "ALTER TABLE items ALTER id TYPE text",
        "ALTER TABLE items DROP CONSTRAINT items_pkey",
        "ALTER TABLE items DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (rank)",
        "CREATE TABLE child () INHERITS (items); INSERT INTO child VALUES (3, 0, 0)",
    ],
)
def test_a_change_to_the_key_stops_it(postgres, statement):
    postgres.items(12, rank=lambda key: -key)
    migrations = Migrations(postgres.url)
    migrations.define("m", "items")(increment)
    failure(migrations, **between_batches(postgres, statement))
    assert sum(postgres.column()) == 2


def test_a_change_to_the_index_stops_it(postgres):
    postgres.items(6, rank=lambda key: key)
    postgres.index("items", "by_rank", "rank")
    migrations = Migrations(postgres.url)
    migrations.define("m", "items", ranges=Range("by_rank"))(increment)
    again = "DROP INDEX by_rank", "CREATE INDEX by_rank ON items (rank DESC)"
    failure(migrations, **between_batches(postgres, *again))
    assert postgres.column() == [1, 1, 0, 0, 0, 0]


def test_a_table_that_is_renamed_stops_it(sql_db):
    sql_db.items(4)
    migrations = Migrations(sql_db.url)
    migrations.define("m", "items")(increment)
    rename = between_batches(sql_db, "ALTER TABLE items RENAME TO things")
    failure(migrations, match="no table 'items'", **rename)
    assert sql_db.column(table="things") == [1, 1, 0, 0]


@pytest.mark.parametrize("described", ["before", "after"])
@pytest.mark.parametrize("change", ["n TYPE integer USING n + 0", "label TYPE text"])
async def test_ddl_after_a_batchs_snapshot_is_seen(postgres, change, described):
    """The snapshot shows the old catalog, and a rewritten table as empty."""
    postgres.sql("CREATE TABLE items (id int PRIMARY KEY, n int, label varchar)")
    store = Address.of(postgres.url).store()
    if described == "before":
        await store.begin(Mode.READ, None)
        await store.table("items")
        await store.rollback()
    await store.begin(Mode.OPTIMISTIC, None)
    await store.now()
    postgres.sql(f"ALTER TABLE items ALTER {change}")
    with pytest.raises(SchemaChanged):
        await (await store.table("items")).delete_many([(1,)])
    await store.rollback()
    await store.begin(Mode.READ, None)
    assert await store.scans(Selection("items"))
    await store.close()


def test_one_name_is_not_done_for_two_tenants(postgres):
    for schema in "ab":
        postgres.sql(
            f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.t (id int PRIMARY KEY, n int); "
            f"INSERT INTO {schema}.t VALUES (1, 0)"
        )

    def run(schema, **options):
        migrations = Migrations(f"{postgres.url}?options=-csearch_path%3D{schema}", **options)
        migrations.define("m", "t")(increment)
        return migrations.run_sync()[0].state

    assert run("a") == "done"
    with pytest.raises(SetupError, match="state_schema"):
        run("b")
    assert run("b", state_schema="b") == "done"
    assert postgres.sql("SELECT a.t.n, b.t.n FROM a.t, b.t") == [(1, 1)]
