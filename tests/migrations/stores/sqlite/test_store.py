"""What is particular to SQLite."""

import sqlite3

import pytest

from carpool.migrations import Migrations, SetupError
from carpool.migrations.stores._protocol import Mode, Selection
from carpool.migrations.stores._registry import Address
from carpool.migrations.stores._sqlite import table
from tests.migrations.helpers import counting, failure, increment, stop_after


@pytest.mark.parametrize("kind", ["define", "update"])
@pytest.mark.parametrize("resolution", ["IGNORE", "REPLACE"])
def test_a_constraint_drops_no_write_and_no_row_in_silence(sqlite, kind, resolution):
    sqlite.sql(f"CREATE TABLE items (id integer PRIMARY KEY, n UNIQUE ON CONFLICT {resolution})")
    sqlite.insert("items", [{"id": 1, "n": 1}, {"id": 2, "n": 2}])
    migrations = Migrations(sqlite.url)
    if kind == "define":
        migrations.define("m", "items")(increment)
    else:
        migrations.update("m", "items", set="n = n + 1")
    assert failure(migrations, match="UNIQUE").key == 1
    assert sqlite.column() == [1, 2]


@pytest.mark.parametrize("key", ["id integer PRIMARY KEY", "id text PRIMARY KEY", "id"])
def test_many_patches_store_what_single_statements_would(sqlite, key):
    values = [None, 7, "7", 1.5, "1.50", b"7", "text", -(2**63), True]
    for name in "items", "expected":
        sqlite.sql(f"CREATE TABLE {name} ({key}, column1 integer, column2 text, c real, d)")
    names = "column1", "column2", "c", "d"
    rows = [{"id": n} | dict.fromkeys(names, values[n % len(values)]) for n in range(300)]
    sqlite.insert("expected", rows)
    sqlite.insert("items", [{"id": n} for n in range(300)])
    migrations = Migrations(sqlite.url)
    migrations.define("m", "items")(lambda ctx, row: rows[int(row["id"])] | {"id": row["id"]})
    migrations.run_sync(fixed_batch_size=300)
    assert repr(sqlite.rows("items")) == repr(sqlite.rows("expected"))


@pytest.mark.parametrize(("old", "new"), [("int", "varchar(9)"), ("text", "int")])
def test_a_key_that_is_rebuilt_with_another_type_stops_the_run(sqlite, old, new):
    sqlite.sql(f"CREATE TABLE items (id {old} PRIMARY KEY, n int)")
    sqlite.insert("items", [{"id": key, "n": 0} for key in range(1, 13)])
    migrations = counting(sqlite.url)
    migrations.run_sync(fixed_batch_size=2, **stop_after(1))
    sqlite.sql(f"CREATE TABLE rebuilt (id {new} PRIMARY KEY, n int)")
    sqlite.sql("INSERT INTO rebuilt SELECT * FROM items")
    sqlite.sql("DROP TABLE items")
    sqlite.sql("ALTER TABLE rebuilt RENAME TO items")
    failure(migrations, match="'id' of table 'items' has changed its type")
    assert sum(sqlite.column()) == 2
    assert migrations.run_sync("m", reset=True)[0].processed == 12


def test_a_full_disk_stops_the_run_and_blames_no_row(sqlite):
    sqlite.items(9, body=lambda key: "")
    migrations = Migrations(sqlite.url)

    @migrations.define("m", "items", skip_on=Exception)
    async def fill(ctx, row):
        await ctx.execute("PRAGMA max_page_count = 100")
        return {"n": 1, "body": "x" * (1_000_000 if row["id"] == 5 else 1)}

    error = failure(migrations, match="disk is full", fixed_batch_size=3)
    assert (error.key, error.status.skipped, sqlite.column()) == (None, 0, [1] * 3 + [0] * 6)


def test_a_library_that_is_too_old_is_refused(sqlite, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(SetupError, match=r"needs 3\.35 or later"):
        Migrations(sqlite.url).status_sync()


async def test_a_large_table_is_estimated_from_its_first_rows(sqlite, monkeypatch):
    monkeypatch.setattr(table, "_WORTH_COUNTING", 10)
    sqlite.create("items", [{"id": 1000 + 3 * key} for key in range(100)])
    sqlite.sql("DELETE FROM items WHERE id = 1150")
    store = Address.of(sqlite.url).store()
    await store.begin(Mode.READ, None)
    (scan,) = await store.scans(Selection("items"))
    assert await scan.estimate() == 100
    await store.close()
