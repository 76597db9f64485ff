"""`skip_on`: a bad row is left as it was, listed, and tried again by the next run."""

import asyncio
from collections import Counter

import pytest

from carpool.migrations import MigrationIncompleteError, Migrations, Range
from tests.migrations.helpers import failure, increment, unhurried

both_ways = pytest.mark.parametrize("parallelize", [False, True])


def skipped(migrations):
    return [(row.key, row.error) for row in migrations.skipped_sync("m")]


@both_ways
def test_bad_rows_are_listed_and_the_next_run_tries_only_those(db, migrations, parallelize):
    db.items(30)
    broken, seen = {4, 5, 30}, []

    @migrations.define("m", "items", skip_on=ValueError, parallelize=parallelize)
    async def fragile(ctx, row):
        seen.append(key := row[db.key])
        for _ in range(-key % 3):
            await asyncio.sleep(0)
        if key in broken:
            raise ValueError(f"no {key}")
        return increment(ctx, row)

    with pytest.raises(MigrationIncompleteError) as caught:
        migrations.run_sync(fixed_batch_size=10)
    (status,) = caught.value.statuses
    assert (status.state, status.skipped, status.changed, status.retries) == ("partial", 3, 27, 0)
    assert skipped(migrations) == [(key, f"ValueError: no {key}") for key in (4, 5, 30)]

    seen.clear()
    broken.remove(5)
    (status,) = migrations.run_sync(check=False)
    assert (seen, status.state, status.skipped) == ([4, 5, 30], "partial", 2)

    seen.clear()
    broken.clear()
    (status,) = migrations.run_sync()
    assert (seen, status.state, status.processed, status.changed) == ([4, 30], "done", 30, 30)
    assert db.column() == [1] * 30


@both_ways
def test_the_ctx_writes_of_a_skipped_row_are_undone(db, migrations, parallelize):
    db.items(20)
    db.items(20, "other")

    @migrations.define("m", "items", skip_on=ValueError, parallelize=parallelize)
    async def fragile(ctx, row):
        other = await ctx.get("other", key := row[db.key])
        await ctx.patch("other", key, increment(ctx, other))
        if key % 7 == 0:
            raise ValueError
        return increment(ctx, row)

    (status,) = migrations.run_sync(check=False)
    assert db.column() == db.column(table="other") == [key % 7 != 0 for key in range(1, 21)]
    assert (status.processed, status.changed, status.skipped) == (20, 18, 2)


@both_ways
@pytest.mark.parametrize("through", ["patch", "ctx"])
def test_a_write_that_the_database_refuses(db, migrations, parallelize, through):
    db.items(20, slot=lambda key: key)
    db.index("items", "one_each", "slot", unique=True)
    db.create("copies", [{db.key: 6, "n": 0}, {db.key: 15, "n": 0}])

    @migrations.define("m", "items", skip_on=Exception, parallelize=parallelize)
    async def clash(ctx, row):
        key = row[db.key]
        if through == "ctx":
            await ctx.insert("copies", {db.key: key, "n": 1})
        return increment(ctx, row) | {"slot": -1 if through == "patch" and key in (6, 15) else -key}

    migrations.run_sync(check=False)
    expected = [key not in (6, 15) for key in range(1, 21)]
    assert db.column() == expected
    assert db.column(table="copies") == (expected if through == "ctx" else [0, 0])
    assert [key for key, _ in skipped(migrations)] == [6, 15]


def test_rows_to_undo_cost_calls_in_proportion(sqlite):
    sqlite.items(200)
    sqlite.items(1, "other")
    migrations, calls = unhurried(sqlite.url), Counter()

    @migrations.define("m", "items", skip_on=ValueError)
    async def fragile(ctx, row):
        calls[row["id"]] += 1
        if row["id"] % 20 == 0:
            await ctx.patch("other", 1, {"n": 1})
            raise ValueError

    (status,) = migrations.run_sync(fixed_batch_size=200, check=False)
    assert (status.skipped, max(calls.values())) == (10, 2)


def test_a_deferred_constraint_is_laid_to_its_row(postgres):
    postgres.items(6, slot=lambda key: key)
    postgres.sql("ALTER TABLE items ADD UNIQUE (slot) DEFERRABLE INITIALLY DEFERRED")
    migrations = Migrations(postgres.url)
    migrations.define("m", "items", skip_on=Exception)(
        lambda ctx, row: {"slot": -1 if row["id"] == 4 else -row["id"]}
    )
    migrations.run_sync(check=False)
    assert postgres.column("slot") == [-1, -2, -3, 4, -5, -6]


def test_other_errors_still_stop_the_run(db, migrations):
    db.items(5)

    @migrations.define("m", "items", skip_on=lambda error: error.args == (2,))
    def fragile(ctx, row):
        if row[db.key] % 2 == 0:
            raise ValueError(row[db.key])

    assert failure(migrations, fixed_batch_size=3).key == 4
    assert skipped(migrations) == [(2, "ValueError: 2")]


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda ctx, row: {"id": 9}, "primary key must not change"),
        (lambda ctx, row: 7, "must return a dict"),
        (lambda ctx, row: {"m": 1}, "no column 'm'"),
        (lambda ctx, row: ctx.get("itmes", 1), "Did you mean 'items'"),
    ],
)
def test_a_mistake_in_the_migration_is_not_a_bad_row(sqlite, mistake, complaint):
    sqlite.items(3)
    migrations = Migrations(sqlite.url)
    migrations.define("m", "items", skip_on=ValueError)(mistake)
    assert failure(migrations, match=complaint).status.skipped == 0


def test_a_predicate_that_raises(sqlite):
    sqlite.items(3)
    migrations = Migrations(sqlite.url)
    migrations.define("m", "items", skip_on=lambda error: error.code)(lambda ctx, row: 1 / 0)
    failure(migrations, match="skip_on raised AttributeError")


def test_one_more_than_max_skipped_fails_the_run(db, migrations):
    db.items(20)
    migrations.define("m", "items", skip_on=ZeroDivisionError, max_skipped=2)(
        lambda ctx, row: {"n": 1 // bool(row[db.key] % 5)}
    )
    error = failure(migrations, match="max_skipped")
    assert (error.key, error.status.skipped, error.status.processed) == (15, 2, 14)


def test_a_skipped_row_that_is_gone_or_deselected_is_mended(db, migrations):
    db.items(3, tier=lambda key: 1)
    migrations.define("m", "items", where=db.where_at_least("tier", 1), skip_on=ZeroDivisionError)(
        lambda ctx, row: 1 / 0
    )
    migrations.delete("purge", "items", where=db.where_at_least("tier", 9))
    assert migrations.run_sync("m", check=False)[0].skipped == 3
    db.add("items", "tier", 8, **{db.key: 1})
    migrations.run_sync("purge")
    db.add("items", "tier", -1)
    assert migrations.run_sync("m")[0].state == "done"


def test_skipped_rows_of_several_ranges(db, migrations):
    db.items(12, kind=lambda key: key % 3)
    db.index("items", "by_kind", "kind")
    ranges, broken = [Range("by_kind", eq={"kind": 2}), Range("by_kind", eq={"kind": 0})], {3, 8}

    @migrations.define("m", "items", ranges=ranges, skip_on=ValueError)
    def fragile(ctx, row):
        if row[db.key] in broken:
            raise ValueError
        return increment(ctx, row)

    assert migrations.run_sync(check=False)[0].skipped == 2
    broken.clear()
    migrations.run_sync()
    assert db.column() == [0, 1, 1] * 4
