"""What a dry run shows: each change with the row before it, and the rows that would fail."""

import pytest

from carpool.migrations import DELETE, Migrations


def shown(status):
    return [
        (each.action, each.table, each.key, each.values, each.before) for each in status.preview
    ]


@pytest.mark.parametrize("external", [False, True])
def test_before_is_the_whole_row_as_it_was(db, migrations, external):
    db.items(3, note=str)
    rows = db.rows("items")

    @migrations.define("m", "items", columns=["n"], external=external)
    def edit(ctx, row):
        row["n"] = 5
        return {1: {"note": "new"}, 2: DELETE}.get(row[db.key])

    (status,) = migrations.run_sync(dry_run=True)
    assert shown(status) == [
        ("patch", "items", 1, {"note": "new"}, rows[0]),
        ("delete", "items", 2, None, rows[1]),
    ]
    assert db.rows("items") == rows


@pytest.mark.parametrize("parallelize", [False, True])
def test_the_writes_of_ctx(db, migrations, parallelize):
    db.items(1)
    db.items(3, "other")
    rows, new = db.rows("other"), [{db.key: key, "n": 7} for key in (3, 4, 5)]

    @migrations.define("m", "items", parallelize=parallelize)
    async def write(ctx, row):
        await ctx.patch("other", 1, {"n": 7})
        await ctx.delete("other", 2)
        await ctx.upsert("other", new[0])
        await ctx.upsert("other", new[1])
        await ctx.insert("other", new[2])
        await ctx.delete("other", 99)

    (status,) = migrations.run_sync(dry_run=True)
    assert shown(status) == [
        ("patch", "other", 1, {"n": 7}, rows[0]),
        ("delete", "other", 2, None, rows[1]),
        ("patch", "other", 3, new[0], rows[2]),
        ("insert", "other", 4, new[1], None),
        ("insert", "other", 5, new[2], None),
    ]
    assert db.rows("other") == rows


def test_update_and_delete(db, migrations):
    db.items(2, tier=lambda key: key)
    rows, where = db.rows("items"), db.where_at_least("tier", 2)
    migrations.update("update", "items", set=db.set_increment("n"), where=where)
    migrations.delete("delete", "items", where=where)
    updated, deleted = migrations.run_sync(dry_run=True)
    assert shown(updated) == [("patch", "items", 2, {"n": 1}, rows[1])]
    assert shown(deleted) == [("delete", "items", 2, None, rows[1])]
    assert db.rows("items") == rows


@pytest.mark.parametrize("options", [{}, {"parallelize": True}, {"external": True}], ids=str)
def test_all_lists_every_row_that_would_fail(db, migrations, options):
    db.items(30, slot=lambda key: key)
    db.index("items", "one_each", "slot", unique=True)
    before = db.rows("items"), db.tables()

    @migrations.define("m", "items", **options)
    def fragile(ctx, row):
        key = row[db.key]
        if key == 4:
            raise KeyError("four")
        return {12: {"slot": 30}, 25: {db.key: 0}}.get(key, {"n": 1})

    (status,) = migrations.run_sync(dry_run="all", fixed_batch_size=10)
    assert [row.key for row in status.failures] == [4, 12, 25]
    assert status.failures[0].error == "KeyError: 'four'"
    assert (status.processed, status.changed, len(status.preview)) == (30, 27, 27)
    assert (db.rows("items"), db.tables()) == before


def test_all_lists_the_rows_that_an_update_would_fail_on(sql_db):
    sql_db.sql("CREATE TABLE items (id INTEGER PRIMARY KEY, n INTEGER CHECK (n NOT IN (3, 12)))")
    sql_db.insert("items", [{"id": key, "n": 0} for key in range(1, 13)])
    migrations = Migrations(sql_db.url)
    migrations.update("m", "items", set="n = id")
    (status,) = migrations.run_sync(dry_run="all")
    assert ([row.key for row in status.failures], status.changed) == ([3, 12], 10)
    assert sql_db.column() == [0] * 12
