"""The contract for limits: batches that adapt, stop early and halve."""

import asyncio
import threading
import tracemalloc

import pytest

from carpool.migrations import (
    LimitExceededError,
    Limits,
    Migrations,
)
from carpool.migrations._kinds import meter as _meter
from tests.migrations.helpers import AMPLE, failure, increment, logic, stop_after, unhurried
from tests.servers import wait_until


@pytest.fixture
def spend(monkeypatch):
    """Makes the meter's time pass only when the test says so."""
    now = [0.0]
    monkeypatch.setattr(_meter, "perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    return spend


@logic
def test_the_size_settles_on_half_of_the_tightest_limit(db, spend):
    db.items(1000)
    migrations = Migrations(
        db.url, initial_batch_size=10, limits=Limits(rows_written=400, time=AMPLE)
    )
    migrations.define("m", "items")(increment)
    (status,) = migrations.run_sync()
    assert list(migrations.history_sync("m")["size"]) == [10] + [200] * 5
    assert (status.limiting, status.retries) == ("rows_written", 0)


def test_a_resumed_run_starts_at_the_stored_size(db, spend):
    db.items(500)
    migrations = unhurried(db.url, initial_batch_size=50)
    migrations.define("m", "items", initial_batch_size=5, limits=Limits(rows_read=300, time=AMPLE))(
        increment
    )
    (status,) = migrations.run_sync(**stop_after(1))
    assert (status.processed, status.batch_size) == (5, 150)
    migrations.run_sync()
    assert list(migrations.history_sync("m")["rows"]) == [5, 150, 150, 150, 45]


@pytest.mark.parametrize("parallelize", [False, True])
def test_large_rows_stop_a_batch_early_and_the_size_recovers(db, parallelize, spend):
    db.items(3000, body=lambda key: "x" * (20_000 if 500 < key <= 560 else 10))
    migrations = Migrations(db.url, limits=Limits(bytes_read=200_000, rows_read=1000, time=AMPLE))
    migrations.define("m", "items", parallelize=parallelize)(increment)
    (status,) = migrations.run_sync()
    history = migrations.history_sync("m")
    assert db.column() == [1] * 3000
    assert status.retries == 0
    assert history["bytes_read"].max() <= 200_000
    assert history["size"].min() < 20
    assert history["size"][-1] == 500


@logic
def test_slow_rows_stop_a_batch_early(db, migrations, spend):
    db.items(30)
    migrations.define("m", "items")(lambda ctx, row: spend(9) or increment(ctx, row))
    (status,) = migrations.run_sync()
    assert (migrations.history_sync("m")["rows"][0], status.retries) == (3, 0)
    assert db.column() == [1] * 30


@pytest.mark.parametrize("parallelize", [False, True])
def test_large_patches_stop_a_batch_early(db, migrations, parallelize, spend):
    db.items(50, body=str)
    limits = Limits(bytes_written=10_000, time=AMPLE)
    migrations.define("m", "items", limits=limits, parallelize=parallelize)(
        lambda ctx, row: {"body": "é" * 250}
    )
    (status,) = migrations.run_sync()
    first = migrations.history_sync("m")[0]
    assert (first["bytes_written"], status.retries) == (500 * first["rows"], 0)


def test_memory_does_not_follow_the_batch_size(db):
    db.items(1200, body=lambda key: "x" * 100_000)
    limits = Limits(bytes_read=None, time=None)
    migrations = Migrations(db.url, initial_batch_size=1200, limits=limits)
    migrations.define("m", "items")(increment)
    tracemalloc.start()
    try:
        (status,) = migrations.run_sync()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert status.batches == 1
    assert peak < 60_000_000


CROSSINGS = {
    "bytes_read": 30_000,
    "rows_read": 60,
    "bytes_written": 30_000,
    "rows_written": 30,
    "queries": 35,
    "time": 30,
}


@pytest.mark.parametrize("metric", CROSSINGS)
def test_crossing_each_limit_halves_a_fixed_size(db, migrations, spend, metric):
    db.items(100, body=lambda key: "x" * 1000)
    db.items(1, table="other")

    @migrations.define("m", "items", limits=Limits(**{"time": None, metric: CROSSINGS[metric]}))
    async def heavy(ctx, row):
        spend(1)
        await ctx.get("other", 1)
        return {"n": row["n"] + 1, "body": row["body"]}

    (status,) = migrations.run_sync(fixed_batch_size=100)
    history = migrations.history_sync("m")
    assert list(history["size"][:3]) == [100, 50, 25]
    assert list(history["outcome"][:3]) == ["limit", "limit", "committed"]
    assert history[history["outcome"] == "committed"][metric].max() <= CROSSINGS[metric]
    assert status.retries == (history["outcome"] == "limit").sum()
    assert db.column() == [1] * 100


@logic
def test_a_fixed_size_returns_after_a_heavy_stretch(db, migrations):
    db.items(400, body=lambda key: "x" * (3000 if key <= 8 else 1))
    migrations.define("m", "items", limits=Limits(bytes_read=10_000, time=AMPLE))(increment)
    migrations.run_sync(fixed_batch_size=32)
    sizes = migrations.history_sync("m")["size"]
    assert (sizes.min(), sizes.max(), sizes[-1]) == (2, 32, 32)


def test_a_row_that_cannot_fit_stops_it_until_the_limit_is_raised(db):
    db.items(40, body=lambda key: "x" * (3 << 20 if key == 23 else 1))
    tight = Migrations(db.url, limits=Limits(bytes_read=2 << 20, time=AMPLE))
    roomy = unhurried(db.url)
    for migrations in tight, roomy:
        migrations.define("m", "items")(increment)
    error = failure(tight)
    assert str(error) == (
        f"m stopped at items.{db.key} = 23: this row alone reads 3 MiB, over the bytes_read limit "
        "of 2 MiB.\n22 rows are done. Raise Limits(bytes_read=...) and run again to resume."
    )
    assert (error.key, type(error.__cause__)) == (23, LimitExceededError)
    roomy.run_sync()
    assert db.column() == [1] * 40


@logic
def test_a_row_that_is_too_slow(db, migrations, spend):
    db.items(8)
    migrations.define("m", "items")(lambda ctx, row: spend(60 * (row[db.key] == 6)))
    assert failure(migrations, match="takes 60 s, over the time limit of 30 s").key == 6


@logic
def test_the_function_may_report_a_limit_itself(db, migrations):
    db.items(4)

    @migrations.define("m", "items")
    def refuse(ctx, row):
        if row[db.key] == 3:
            raise LimitExceededError("tokens")

    error = failure(migrations, match="tokens")
    assert (error.key, error.status.processed) == (3, 2)


def test_history_is_bounded(db, migrations, timings):
    timings(history_length=5)
    db.items(23)
    migrations.define("m", "items")(increment)
    migrations.run_sync(fixed_batch_size=2)
    assert len(db.rows("carpool_history")) <= 6
    assert list(migrations.history_sync("m")["rows"]) == [2, 2, 2, 2, 1]


ENDLESS = (
    "WITH RECURSIVE r (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM r WHERE i < 999) "
    "SELECT max(a.i + b.i + c.i + d.i) FROM r AS a, r AS b, r AS c, r AS d"
)


def test_the_server_ends_a_statement_that_runs_too_long(sql_db):
    sql_db.items(8)
    migrations, slow = Migrations(sql_db.url, limits=Limits(time="1s")), [5]

    @migrations.define("m", "items")
    async def once_slow(ctx, row):
        if row["id"] in slow:
            slow.clear()
            await ctx.query(ENDLESS)
        return increment(ctx, row)

    migrations.run_sync(fixed_batch_size=8)
    history = migrations.history_sync("m")
    assert (history["outcome"][0], history["size"][1]) == ("timeout", 4)
    assert sql_db.column() == [1] * 8


def test_an_update_that_times_out_on_one_row(sql_db):
    sql_db.items(2)
    migrations = Migrations(sql_db.url, limits=Limits(time="1s"))
    migrations.update("m", "items", set=f"n = CASE WHEN id = 2 THEN ({ENDLESS}) ELSE 1 END")
    assert failure(migrations, match=r"time limit of 1 s").key == 2
    assert sql_db.column() == [1, 0]


def test_an_update_that_fails_names_the_row(sql_db):
    sql_db.sql("CREATE TABLE items (id INTEGER PRIMARY KEY, n INTEGER CHECK (n <> 37))")
    sql_db.insert("items", [{"id": key, "n": 0} for key in range(1, 51)])
    migrations = Migrations(sql_db.url)
    migrations.update("m", "items", set="n = id")
    assert failure(migrations, match="(?i)check|constraint").key == 37


async def test_a_locked_row_halves_the_batch_until_it_is_free(server_db, short_lock_waits):
    server_db.items(16)
    migrations = unhurried(server_db.url)
    migrations.define("m", "items")(increment)
    passed = asyncio.Event()
    with server_db.holding("items", 16):
        run = asyncio.create_task(
            migrations.run(fixed_batch_size=16, on_batch=lambda _: passed.set())
        )
        await passed.wait()
    await run
    history = await migrations.history("m")
    assert (history["outcome"][0], history["size"][1]) == ("conflict", 8)
    assert server_db.column() == [1] * 16


def test_a_row_that_stays_locked_fails_after_a_few_tries(server_db, short_lock_waits, timings):
    timings(conflict_backoff=(0.01, 0.02))
    server_db.items(2)
    migrations = unhurried(server_db.url)
    migrations.define("m", "items")(increment)
    with server_db.holding("items", 2):
        assert failure(migrations, match="kept conflicting").key == 2
    assert list(migrations.history_sync("m")["outcome"][-3:]) == ["conflict"] * 3
    migrations.run_sync()
    assert server_db.column() == [1, 1]


def test_a_deadlock_halves_the_batch(postgres):
    postgres.items(8)
    migrations = Migrations(postgres.url, limits=Limits(time="20s"))
    migrations.define("m", "items")(increment)
    with postgres.holding("items", 8) as application:
        application.execute("SET LOCAL deadlock_timeout = '1min'")
        run = threading.Thread(target=migrations.run_sync, kwargs={"fixed_batch_size": 8})
        run.start()
        postgres.until_someone_waits()
        application.execute("UPDATE items SET n = n + 10 WHERE id = 1")
    run.join()
    assert postgres.column() == [11] + [1] * 7
    history = migrations.history_sync("m")
    assert (history["outcome"][0], history["size"][1]) == ("conflict", 4)
    deadlocks = (
        "SELECT 1 FROM pg_stat_database WHERE datname = current_database() AND deadlocks > 0"
    )
    wait_until(lambda: postgres.sql(deadlocks), "the server to count the deadlock")


def test_the_server_ends_the_transaction_of_a_frozen_runner(postgres):
    postgres.items(4)
    migrations, frozen = Migrations(postgres.url, limits=Limits(time="1s")), [2]

    @migrations.define("m", "items")
    async def freeze(ctx, row):
        await ctx.execute("UPDATE items SET n = n + 1 WHERE id = %s", [row["id"]])
        if row["id"] in frozen:
            frozen.clear()
            postgres.add("items", "n", 10, id=2)  # returns once our lock on the row is gone

    migrations.run_sync()
    assert postgres.column() == [1, 11, 1, 1]
