"""Nothing that carpool does moves a row in the scan's order, whatever the write names."""

import pytest

from carpool.migrations import Range, SetupError
from tests.migrations.helpers import counting, failure, increment, unhurried


def on_update(db, change):
    """Every UPDATE of n also makes this change to its row, in which `new` is the row."""
    column, value = change.split(" = ")
    if db.url.startswith("sqlite"):
        db.sql(
            "CREATE TRIGGER moves AFTER UPDATE OF n ON items "
            f"BEGIN UPDATE items SET {change} WHERE id = new.id; END"
        )
    elif db.url.startswith("postgres"):
        db.trigger("BEFORE UPDATE", "items", f"new.{column} := {value}")
    else:
        db.sql(f"CREATE TRIGGER moves BEFORE UPDATE ON items FOR EACH ROW SET new.{change}")


async def through_ctx(ctx, row):
    await ctx.patch("items", row["id"], increment(ctx, row))


@pytest.mark.parametrize("function", [increment, through_ctx])
def test_a_trigger_that_moves_a_row_within_its_range(sql_db, function):
    sql_db.items(20, place=lambda key: key)
    sql_db.index("items", "by_place", "place")
    on_update(sql_db, "place = new.place + 5")
    migrations = unhurried(sql_db.url)
    migrations.define("m", "items", ranges=Range("by_place"))(function)
    failure(migrations, match="'place', which the scan is ordered by", fixed_batch_size=3)
    assert sql_db.column() == [0] * 20


@pytest.mark.parametrize("kind", ["define", "update"])
@pytest.mark.parametrize("step", [100, 5])
def test_a_trigger_that_changes_the_key(sql_db, kind, step):
    sql_db.create("items", [{"id": 10 * key, "n": 0} for key in range(9)])
    on_update(sql_db, f"id = new.id + {step}")
    migrations = counting(sql_db.url) if kind == "define" else unhurried(sql_db.url)
    if kind == "update":
        migrations.update("m", "items", set="n = n + 1")
    failure(migrations, match="primary key must not change", fixed_batch_size=3)
    assert sql_db.column() == [0] * 9


def test_a_trigger_on_another_column_is_let_be(sql_db):
    sql_db.items(9, place=lambda key: key, touched=lambda key: 0)
    sql_db.index("items", "by_place", "place")
    on_update(sql_db, "touched = new.touched + 1")
    migrations = unhurried(sql_db.url)
    migrations.define("m", "items", ranges=Range("by_place"))(increment)
    migrations.run_sync(fixed_batch_size=4)
    assert sql_db.column() == sql_db.column("touched") == [1] * 9


def test_a_generated_column_that_orders_the_range(sql_db):
    sql_db.sql(
        "CREATE TABLE items (id INT PRIMARY KEY, n INT, g INT GENERATED ALWAYS AS (n * 2) STORED)"
    )
    sql_db.insert("items", [{"id": key, "n": key} for key in range(9)])
    sql_db.index("items", "by_g", "g")
    migrations = unhurried(sql_db.url)
    migrations.define("m", "items", ranges=Range("by_g"))(increment)
    failure(migrations, match="'g', which the scan is ordered by", fixed_batch_size=2)
    assert sql_db.column() == list(range(9))


@pytest.mark.parametrize("store", ["mysql", "mariadb"])
def test_on_update_current_timestamp(request, store):
    db = request.getfixturevalue(store)
    db.sql(
        "CREATE TABLE items (id INT PRIMARY KEY, n INT DEFAULT 0, shop INT, KEY by_time (shop, at),"
        "at TIMESTAMP(6) NOT NULL DEFAULT '2020-01-01' ON UPDATE CURRENT_TIMESTAMP(6))"
    )
    db.insert("items", [{"id": key, "shop": key % 2} for key in range(20)])
    migrations = unhurried(db.url)
    migrations.define("m", "items", ranges=Range("by_time"))(increment)
    failure(migrations, match="'at', which the scan is ordered by", fixed_batch_size=3)
    keeping = migrations.define("keeping", "items", ranges=Range("by_time"))
    migrations.run_sync(keeping(lambda ctx, row: row | {"n": row["n"] + 1}), fixed_batch_size=3)
    assert db.column() == [1] * 20


@pytest.mark.parametrize("key", ["id INTEGER PRIMARY KEY", "id"])
@pytest.mark.parametrize(
    "set_", ["rowid = rowid + 2", "n = 1, OID = oid + 2", "[_rowid_] = 9", "(n, 'rowid') = (1, 9)"]
)
def test_set_cannot_name_the_rowid(sqlite, key, set_):
    sqlite.sql(f"CREATE TABLE items ({key}, n)")
    migrations = unhurried(sqlite.url)
    migrations.update("m", "items", set=set_)
    with pytest.raises(SetupError, match="primary key must not change"):
        migrations.run_sync()


def test_a_subscript_is_not_assigned_to(postgres):
    postgres.sql("CREATE TABLE items (id int PRIMARY KEY, a int[])")
    postgres.sql("INSERT INTO items VALUES (1, '{0,0}'), (2, '{0,0}')")
    migrations = unhurried(postgres.url)
    migrations.update("m", "items", set="a[id] = 5")
    migrations.run_sync()
    assert postgres.column("a") == [[5, 0], [0, 5]]


@pytest.mark.parametrize(("scanned", "written"), [("items", "low"), ("low", "items")])
def test_an_insert_through_a_partition_or_its_parent(postgres, scanned, written):
    postgres.sql("""
        CREATE TABLE items (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF items DEFAULT; INSERT INTO items VALUES (1, 0), (9, 0)""")
    migrations = unhurried(postgres.url)

    @migrations.define("m", scanned)
    async def twin(ctx, row):
        await ctx.insert(written, {"id": row["id"] + 1})

    failure(migrations, match="lies within what is being scanned", fixed_batch_size=1)
    assert postgres.column("id") == [1, 9]
