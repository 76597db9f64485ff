"""A function that does without the transaction runs before it, and its rows are checked later."""

import asyncio
import sqlite3
import threading
import time
from collections import Counter

import pytest

from carpool.migrations import DELETE, Limits, Migrations
from carpool.migrations._engine.sizing import Sizing
from tests.migrations.helpers import AMPLE, increment, unhurried


def test_a_plain_function_holds_no_lock_and_stays_on_its_thread(db):
    db.items(6, views=lambda key: 0)
    migrations, threads = unhurried(db.url), set()

    @migrations.define("m", "items", columns=["n"])
    def touch_every_row(ctx, row):
        threads.add(threading.current_thread())
        db.add("items", "views")  # which would wait for ever behind a lock on any row
        return increment(ctx, row)

    migrations.run_sync(fixed_batch_size=2)
    assert (db.column(), db.column("views")) == ([1] * 6, [6] * 6)
    assert threads == {threading.current_thread()}


def test_an_async_function_that_only_looks_up_holds_none_after_its_first_batch(sqlite):
    sqlite.items(6)
    sqlite.items(6, "other", weight=lambda key: 10 * key)
    migrations, free = unhurried(sqlite.url), []

    @migrations.define("m", "items")
    async def look_up(ctx, row):
        with sqlite.connect() as connection:
            connection.execute("PRAGMA busy_timeout = 0")
            try:
                connection.executescript("BEGIN IMMEDIATE; ROLLBACK")
                free.append(row["id"])
            except sqlite3.OperationalError:
                pass
        return {"n": (await ctx.get("other", row["id"]))["weight"]}

    migrations.run_sync(fixed_batch_size=2)
    assert (free, sqlite.column()) == ([3, 4, 5, 6], [10, 20, 30, 40, 50, 60])


@pytest.mark.parametrize("parallelize", [False, True])
@pytest.mark.parametrize("late_use", ["write", "own table", "query"])
def test_a_function_that_comes_to_use_the_transaction_sees_the_rows_before(
    sqlite, parallelize, late_use
):
    sqlite.items(9)
    sqlite.items(1, "log")
    migrations, seen = unhurried(sqlite.url), []

    @migrations.define("m", "items", parallelize=parallelize)
    async def late(ctx, row):
        if row["id"] == 6 and late_use == "write":
            await ctx.insert("log", {"id": 6, "n": 1})
        elif row["id"] == 6 and late_use == "own table":
            seen.append((await ctx.get("items", 5))["n"])
        elif row["id"] == 6:
            seen.append((await ctx.query("SELECT n FROM items WHERE id = 5"))[0]["n"])
        return increment(ctx, row)

    (status,) = migrations.run_sync(fixed_batch_size=3)
    assert (sqlite.column(), status.retries) == ([1] * 9, 0)
    assert seen == ([] if late_use == "write" else [1])
    assert len(sqlite.rows("log")) == 1 + (late_use == "write")


@pytest.mark.parametrize("rows", [5, 600])
@pytest.mark.parametrize("change", ["value", "deselected", "deleted"])
@pytest.mark.parametrize("write", ["patch", "delete"])
def test_a_row_that_changes_before_the_write(sql_db, rows, change, write):
    """Many rows are checked by their versions, where the database has any."""
    sql_db.items(rows, tier=lambda key: 1)
    migrations, pending = unhurried(sql_db.url), [True]
    statement = {
        "value": "UPDATE items SET n = 10 WHERE id = 2",
        "deselected": "UPDATE items SET tier = 0 WHERE id = 2",
        "deleted": "DELETE FROM items WHERE id = 2",
    }[change]

    @migrations.define("m", "items", where="tier = 1", columns=["n"])
    def fn(ctx, row):
        if row["id"] == 4 and pending and pending.pop():
            sql_db.sql(statement)
        return DELETE if write == "delete" and row["n"] == 0 else increment(ctx, row)

    migrations.run_sync(fixed_batch_size=rows)
    second = {"value": {2: 11}, "deselected": {2: 0}, "deleted": {}}[change]
    others = dict.fromkeys({*range(1, rows + 1)} - {2}, 1) if write == "patch" else {}
    assert dict(sql_db.sql("SELECT id, n FROM items")) == others | second


def test_a_row_that_never_stays_still_is_locked_in_the_end(postgres):
    postgres.items(4)
    migrations, bumps = unhurried(postgres.url), []
    bump = (
        "UPDATE items SET n = n + 10 WHERE id IN "
        "(SELECT id FROM items WHERE id = 1 FOR UPDATE SKIP LOCKED) RETURNING 1"
    )

    @migrations.define("m", "items")
    def fn(ctx, row):
        bumps.extend(postgres.sql(bump) if row["id"] == 1 else [])
        return increment(ctx, row)

    migrations.run_sync()
    assert postgres.column() == [10 * len(bumps) + 1, 1, 1, 1]


def slow_writes(postgres):
    """So that the function is quick beside them, however busy the machine is."""
    postgres.sql(
        "CREATE FUNCTION rest() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN PERFORM pg_sleep(0.25); RETURN NULL; END $$; "
        "CREATE TRIGGER rest AFTER UPDATE ON items EXECUTE FUNCTION rest()"
    )


@pytest.mark.parametrize("external", [False, True])
def test_the_next_batch_is_prepared_while_the_last_is_written(postgres, external):
    postgres.items(6000)
    slow_writes(postgres)
    migrations, calls, ahead = unhurried(postgres.url), Counter(), []

    @migrations.define("m", "items", external=external)
    def fn(ctx, row):
        calls[row["id"]] += 1
        return increment(ctx, row)

    def change_a_prepared_row(status):
        if status.processed + 1 in calls and not ahead:
            ahead.append(status.processed + 1)
            with postgres.connect() as connection:
                connection.execute("SET session_replication_role = replica")
                connection.execute("UPDATE items SET n = 10 WHERE id = %s", ahead)

    migrations.run_sync(fixed_batch_size=1000, on_batch=change_a_prepared_row)
    assert postgres.sql("SELECT id, n FROM items WHERE n <> 1") == [(*ahead, 11)]
    if external:
        assert [key for key, count in calls.items() if count > 1] == ahead


def test_one_connection_is_enough(postgres):
    postgres.items(3000)
    url = postgres.role("ALL ON items", options="CONNECTION LIMIT 1")
    migrations = unhurried(url)
    migrations.define("m", "items")(increment)
    (status,) = migrations.run_sync(fixed_batch_size=1000)
    assert (postgres.column(), status.retries) == ([1] * 3000, 0)


@pytest.mark.parametrize("way", ["plain", "external", "ctx in order", "ctx at once"])
def test_refused_rows_cost_at_most_three_calls_each(sqlite, way):
    sqlite.sql("CREATE TABLE items (id INTEGER PRIMARY KEY, n CHECK (n = 0 OR id % 100 <> 37))")
    sqlite.insert("items", [{"id": key, "n": 0} for key in range(1, 1001)])
    sqlite.items(1, "log")
    migrations, calls = unhurried(sqlite.url), []

    def plain(ctx, row):
        calls.append(row["id"])
        return increment(ctx, row)

    async def logging(ctx, row):
        patch = plain(ctx, row)
        await ctx.insert("log", {"id": row["id"] + 1, "n": 1})
        return patch

    options = {"external": way == "external", "parallelize": way == "ctx at once"}
    define = migrations.define("m", "items", skip_on=sqlite3.IntegrityError, **options)
    define(logging if "ctx" in way else plain)
    (status,) = migrations.run_sync(check=False)
    assert (status.state, status.changed) == ("partial", 990)
    assert [row.key for row in migrations.skipped_sync("m")] == list(range(37, 1000, 100))
    assert len(calls) <= (3000 if "ctx" in way else 1000)
    assert sum(sqlite.column(table="log")) == 990 * ("ctx" in way)


def test_an_external_function_reads_only_its_columns(sqlite):
    sqlite.sql("CREATE TABLE items (id INTEGER PRIMARY KEY, n, scan)")
    sqlite.sql("INSERT INTO items VALUES (1, 0, zeroblob(17000000))")
    migrations = unhurried(sqlite.url)
    migrations.define("m", "items", columns=["n"], external=True)(increment)
    migrations.run_sync()
    assert sqlite.sql("SELECT n FROM items") == [(1,)]
    assert migrations.history_sync("m")["bytes_read"].sum() < 100


def test_lock_time_sizes_batches_and_fails_none(sqlite):
    sqlite.items(12)
    limits = Limits(time=AMPLE, lock_time="1us")
    migrations = Migrations(sqlite.url, limits=limits, initial_batch_size=8)

    @migrations.define("m", "items")
    async def slowly(ctx, row):
        await ctx.query("SELECT 1")
        await asyncio.sleep(0.02)
        return increment(ctx, row)

    (status,) = migrations.run_sync()
    assert (sqlite.column(), status.retries, status.limiting) == ([1] * 12, 0, "lock_time")
    assert migrations.history_sync("m")["rows"].tolist()[:2] == [8, 1]


def test_locks_are_held_shorter_for_a_while_after_a_conflict():
    sizing = Sizing({"lock_time": 0.08}, 100, 0.5, None, 1)

    def size_after(batches):
        for _ in range(batches):
            sizing.succeeded(sizing.size, {"lock_time": sizing.size * 1e-5})
        return sizing.size

    assert size_after(10) == pytest.approx(4000, rel=0.02)
    sizing.conflicted()
    assert size_after(190) == pytest.approx(4000 / 3, rel=0.02)
    assert size_after(30) == pytest.approx(4000, rel=0.02)


def test_the_time_of_a_function_that_holds_no_lock_is_no_lock_time(sqlite):
    sqlite.items(2)
    migrations = unhurried(sqlite.url)
    migrations.define("m", "items")(lambda ctx, row: time.sleep(0.1) or increment(ctx, row))
    migrations.run_sync()
    (batch,) = migrations.history_sync("m")
    assert batch["time"] - batch["lock_time"] >= 0.2
