"""Copying, upserting and deleting: writes that travel in bulk."""

import asyncio
import tracemalloc

import pytest

from carpool.migrations import DELETE, Limits, Migrations, Range
from tests.migrations.helpers import failure, stop_after

both_ways = pytest.mark.parametrize("parallelize", [False, True])


@pytest.fixture
def migrations(db):
    return Migrations(db.url, limits=Limits(time=None))


def test_copying_a_table_takes_a_few_queries_for_each_batch(db, migrations):
    db.items(800, body=str)
    db.create("copies", [{db.key: 0, "n": 0, "body": ""}])

    @migrations.define("m", "items", parallelize=True)
    async def move(ctx, row):
        assert await ctx.insert("copies", row) == row[db.key]
        return DELETE

    rows = db.rows("items")
    migrations.run_sync(fixed_batch_size=400)
    assert (db.rows("copies")[1:], db.rows("items")) == (rows, [])
    # The scan, the inserts and the deletions.
    assert migrations.history_sync("m")["queries"].tolist() == [3, 3]


def test_each_kind_of_write_is_one_query_and_each_caller_has_its_own_answer(db, migrations):
    db.items(60)
    for table in "patched", "deleted", "upserted":
        db.items(30, table)

    @migrations.define("m", "items", parallelize=True)
    async def write(ctx, row):
        key = row[db.key]
        assert await ctx.patch("patched", key, {"n": key}) == (key <= 30)
        assert await ctx.delete("deleted", 2 * key) == (key <= 15)
        assert await ctx.upsert("upserted", {db.key: key, "n": -key}) == key

    migrations.run_sync()
    assert db.column(table="patched") == list(range(1, 31))
    assert db.column(db.key, "deleted") == list(range(1, 31, 2))
    assert db.column(table="upserted") == list(range(-1, -61, -1))
    assert migrations.history_sync("m")["queries"].tolist() == [4]


def test_a_dict_that_rows_share_is_written_as_it_was_at_the_call(db, migrations):
    db.items(5)
    db.create("copies", [{db.key: 0, "n": 0}])
    shared = {}

    @migrations.define("m", "items", parallelize=True)
    async def copy(ctx, row):
        shared.update(row)
        await ctx.insert("copies", shared)

    migrations.run_sync()
    assert db.column(db.key, "copies") == list(range(6))


@both_ways
def test_upsert_on_other_columns(db, migrations, parallelize):
    db.items(9, tag=lambda key: key % 3)
    db.create("tags", [{db.key: 50, "n": 0, "tag": 1, "note": "kept"}])
    db.index("tags", "one_each", "tag", unique=True)

    @migrations.define("m", "items", parallelize=parallelize)
    async def tag(ctx, row):
        values = {db.key: row[db.key], "tag": row["tag"], "n": row[db.key]}
        return {"n": await ctx.upsert("tags", values, on="tag")}

    migrations.run_sync()
    tags = {row["tag"]: row for row in db.rows("tags")}
    assert db.column() == [tags[tag][db.key] for tag in db.column("tag")]
    assert {tag: row["n"] for tag, row in tags.items()} == {0: 9, 1: 7, 2: 8}
    assert tags[1] == {db.key: 50, "n": 7, "tag": 1, "note": "kept"}


@pytest.mark.parametrize(
    ("row", "on", "complaint"),
    [
        ({"n": 1}, None, "was given no value"),
        ({"n": None}, ["n"], "was given no value"),
        ({"n": 1}, "n", "unique"),
        ({"n": 1}, 7, "on must be a column's name"),
        ([1], None, "row must be a dict"),
    ],
)
def test_an_upsert_that_cannot_tell_its_row(db, migrations, row, on, complaint):
    db.items(2)
    db.items(1, "other")
    migrations.define("m", "items")(lambda ctx, _: ctx.upsert("other", row, on=on))
    assert failure(migrations, match=complaint).key == 1


@both_ways
@pytest.mark.parametrize(
    ("key", "rank", "complaint"),
    [(15, 15, "lies within what is being scanned"), (30, 99, "scan is ordered by")],
)
def test_an_upsert_may_not_outrun_the_scan(db, migrations, parallelize, key, rank, complaint):
    db.create("items", [{db.key: each, "n": 0, "tier": each} for each in (10, 20, 30)])
    db.index("items", "by_tier", "tier")

    @migrations.define("m", "items", ranges=Range("by_tier"), parallelize=parallelize)
    async def write(ctx, row):
        own = row[db.key]
        await ctx.upsert("items", {db.key: key, "tier": rank} if own == 20 else row | {"n": 1})

    assert failure(migrations, match=f"{complaint}.*idempotent=True").key == 20


def test_a_repeated_key_is_fetched_once_in_a_batch(db, migrations):
    db.items(200, owner=lambda key: key % 4 + 1)
    db.items(3, "owners", weight=lambda key: key)

    @migrations.define("m", "items", parallelize=4)
    async def weigh(ctx, row):
        owner = await ctx.get("owners", row["owner"])
        return {"n": owner.pop("weight") if owner else 0}

    migrations.run_sync(fixed_batch_size=100)
    assert db.column() == [2, 3, 0, 1] * 50
    assert migrations.history_sync("m")["queries"].tolist() == [3, 3]


@pytest.mark.parametrize("through", ["patch", "upsert", "execute", "trigger"])
def test_a_row_reads_its_own_write_and_not_what_was_fetched_before(sqlite, through):
    sqlite.items(4)
    sqlite.items(4, "other")
    sqlite.items(4, "levers")
    sqlite.sql(
        "CREATE TRIGGER t AFTER UPDATE ON levers "
        "BEGIN UPDATE other SET n = 5 WHERE id = new.id; END"
    )
    migrations = Migrations(sqlite.url)
    write = {
        "patch": lambda ctx, key: ctx.patch("other", key, {"n": 5}),
        "upsert": lambda ctx, key: ctx.upsert("other", {"id": key, "n": 5}),
        "execute": lambda ctx, key: ctx.execute("UPDATE other SET n = 5 WHERE id = ?", [key]),
        "trigger": lambda ctx, key: ctx.patch("levers", key, {"n": 1}),
    }[through]

    @migrations.define("m", "items", parallelize=True)
    async def reread(ctx, row):
        for _ in range(3):
            await ctx.get("other", row["id"])
        await write(ctx, row["id"])
        return await ctx.get("other", row["id"])

    migrations.run_sync()
    assert sqlite.column() == [5] * 4


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("parallelize", [1, 7])
def test_parallelize_is_the_most_calls_at_once(sqlite, parallelize, external):
    sqlite.items(50)
    migrations, running, counts = Migrations(sqlite.url, limits=Limits(time=None)), set(), []

    @migrations.define("m", "items", parallelize=parallelize, external=external)
    async def count(ctx, row):
        task = asyncio.current_task()
        assert task not in running
        running.add(task)
        counts.append(len(running))
        await asyncio.sleep(0)
        running.remove(task)

    migrations.run_sync()
    assert (max(counts), len(counts)) == (parallelize, 50)


def test_delete_purges_in_batches_and_resumes(db, migrations):
    db.items(100, age=lambda key: key % 4)
    migrations.delete("m", "items", where=db.where_at_least("age", 1))
    migrations.run_sync(fixed_batch_size=20, **stop_after(2))
    assert len(db.rows("items")) == 70
    (status,) = migrations.run_sync()
    assert db.column(db.key) == list(range(4, 101, 4))
    assert (status.state, status.processed, status.changed) == ("done", 100, 75)


def test_delete_within_ranges(db, migrations):
    db.items(12, age=lambda key: key % 3, tier=lambda key: key)
    db.index("items", "by_age", "age")
    ranges = [Range("by_age", gte=2), Range("by_age", gte=1)]
    migrations.delete("m", "items", where=db.where_at_least("tier", 5), ranges=ranges)
    migrations.run_sync(fixed_batch_size=3)
    assert db.column(db.key) == [1, 2, 3, 4, 6, 9, 12]


def test_a_deletion_that_is_refused_names_its_row(postgres):
    postgres.items(20)
    postgres.sql("CREATE TABLE uses (item int REFERENCES items); INSERT INTO uses VALUES (13)")
    migrations = Migrations(postgres.url)
    migrations.delete("m", "items", where="true")
    assert failure(migrations, match="foreign key").key == 13


def test_memory_is_flat_at_ten_times_the_rows(sqlite):
    migrations = Migrations(sqlite.url, limits=Limits(time=None))

    def peak(table, count):
        sqlite.items(count, table, body=lambda key: "x" * 2000)
        sqlite.create(f"{table}_copy", [{"id": 0, "n": 0, "body": ""}])

        @migrations.define(table, table, parallelize=50, verify="n = 1", skip_on=KeyError)
        async def copy(ctx, row):
            await ctx.insert(f"{table}_copy", await ctx.get(table, row["id"]))
            return {"n": 1}

        tracemalloc.start()
        try:
            migrations.run_sync(table, fixed_batch_size=200)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak("large", 4000) < 2 * peak("small", 400)
