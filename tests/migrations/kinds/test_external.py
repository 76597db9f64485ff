"""`external=True`: the function runs with no transaction open, and its results are not wasted."""

import asyncio
import contextlib
import contextvars
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool import Signal
from carpool.migrations import DELETE, LimitExceededError, Limits, Migrations
from carpool.migrations._kinds import meter as _meter
from tests.migrations.helpers import failure, increment, logic, unhurried


@pytest.fixture
def migrations(db):
    return Migrations(db.url, limits=Limits(time="30s"))


@pytest.fixture
def calls():
    return Counter()


def once_each(count, **more):
    """The calls expected for the keys 1 to `count`. `k5=2` says that key 5 has two."""
    return dict.fromkeys(range(1, count + 1), 1) | {int(k[1:]): n for k, n in more.items()}


async def test_a_live_write_never_waits_for_a_slow_service(db, migrations, calls):
    db.items(20, body=lambda key: key, views=lambda key: 0)
    all_waiting, may_answer = asyncio.Event(), asyncio.Event()

    async def serve(reader, writer):
        key, body = map(int, (await reader.readline()).split())
        calls[key] += 1
        if len(calls) == 20:
            all_waiting.set()
        await may_answer.wait()
        writer.write(b"%d" % (10 * body))
        writer.close()

    @migrations.define("m", "items", columns=["body"], external=True, parallelize=20)
    async def embed(ctx, row):
        reader, writer = await asyncio.open_connection(*service.sockets[0].getsockname())
        with contextlib.closing(writer):
            writer.write(b"%d %d\n" % (row[db.key], row["body"]))
            return {"n": int(await reader.read())}

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as service:
        run = asyncio.create_task(migrations.run())
        await all_waiting.wait()
        # The service answers only after these, so a lock on any row would hold them for ever.
        await asyncio.to_thread(db.add, "items", "views")
        await asyncio.to_thread(db.add, "items", "body", 100, **{db.key: 7})
        may_answer.set()
        (status,) = await run
    assert calls == once_each(20, k7=2)
    assert db.column() == [1070 if key == 7 else 10 * key for key in range(1, 21)]
    assert db.column("views") == [1] * 20
    assert (status.state, status.processed, status.changed) == ("done", 20, 20)


def test_a_live_write_to_a_patched_column_that_was_not_given(db, migrations, calls):
    db.items(5, body=str)

    @migrations.define("m", "items", columns=["body"], external=True)
    def call(ctx, row):
        calls[key := row[db.key]] += 1
        if (key, calls[key]) == (3, 1):
            db.add("items", "n", 50, **{db.key: 3})
        return {"n": calls[key]}

    migrations.run_sync()
    assert db.column() == [1, 1, 2, 1, 1]


@pytest.mark.parametrize("verdict", [None, DELETE])
def test_no_change_and_a_deletion_are_not_decided_from_a_stale_row(db, migrations, verdict):
    db.items(1)

    @migrations.define("m", "items", external=True)
    def call(ctx, row):
        if row["n"]:
            return increment(ctx, row)
        db.add("items", "n", 10)
        return verdict

    migrations.run_sync()
    assert db.column() == [11]


def test_a_row_that_is_deleted_or_deselected_meanwhile_is_dropped(db, migrations, calls):
    db.items(5, tier=lambda key: 1)
    purge = Migrations(db.url)
    purge.delete("purge", "items", where=db.where_at_least("tier", 9))
    where = db.where_at_least("tier", 1)

    @migrations.define("m", "items", where=where, columns=["n"], external=True)
    def call(ctx, row):
        calls[key := row[db.key]] += 1
        if key == 5:
            db.add("items", "tier", -1, **{db.key: 2})
            db.add("items", "tier", 8, **{db.key: 4})
            purge.run_sync()
        return increment(ctx, row)

    (status,) = migrations.run_sync()
    assert (db.column(), calls) == ([1, 0, 1, 1], once_each(5))
    assert (status.processed, status.changed, status.retries) == (5, 3, 0)


def test_a_row_that_keeps_changing_is_a_conflict(db, migrations, calls, timings):
    timings(conflict_backoff=(0.001,))
    db.items(8)

    @migrations.define("m", "items", external=True)
    def call(ctx, row):
        calls[key := row[db.key]] += 1
        if key == 6:
            db.add("items", "n", 1, **{db.key: 6})
        return {"n": -1}

    assert failure(migrations, match="kept conflicting.*changed during every call").key == 6
    assert db.column() == [-1] * 5 + [calls[6], 0, 0]
    assert calls == once_each(8, k6=calls[6])


@logic
def test_results_survive_a_halving(db, migrations, calls):
    db.items(40)

    @migrations.define("m", "items", limits=Limits(rows_written=12, time=None), external=True)
    async def call(ctx, row):
        calls[row[db.key]] += 1
        return increment(ctx, row)

    (status,) = migrations.run_sync(fixed_batch_size=40)
    assert status.retries > 0
    assert (db.column(), calls) == ([1] * 40, once_each(40))


def test_results_survive_a_lost_connection(server_db, calls):
    server_db.items(10)
    migrations = unhurried(server_db.url)

    @migrations.define("m", "items", external=True, parallelize=3)
    def call(ctx, row):
        calls[key := row[server_db.key]] += 1
        if key == 10:
            server_db.kill_connections()
        return increment(ctx, row)

    migrations.run_sync()
    assert (server_db.column(), calls) == ([1] * 10, once_each(10))


@logic
def test_a_limit_that_the_function_reports_halves_the_batch(db, migrations, calls):
    db.items(8)

    @migrations.define("m", "items", external=True)
    async def call(ctx, row):
        calls[key := row[db.key]] += 1
        if (key, calls[key]) == (3, 1):
            raise LimitExceededError("tokens")
        return increment(ctx, row)

    (status,) = migrations.run_sync()
    assert (db.column(), calls, status.retries) == ([1] * 8, once_each(8, k3=2), 1)


@logic
@pytest.mark.parametrize("parallelize", [False, 4])
@pytest.mark.parametrize("cause", ["function", "database"])
def test_an_error_commits_the_rows_in_front_of_it(db, migrations, calls, parallelize, cause):
    db.items(12, slot=lambda key: key)
    db.index("items", "one_each", "slot", unique=True)

    @migrations.define("m", "items", external=True, parallelize=parallelize)
    async def call(ctx, row):
        calls[key := row[db.key]] += 1
        await asyncio.sleep(0)
        if key == 7 and cause == "function":
            raise ZeroDivisionError
        return {"n": 1, "slot": 12 if key == 7 else -key}

    error = failure(migrations)
    assert (error.key, error.status.processed) == (7, 6)
    assert db.column() == [1] * 6 + [0] * 6
    assert set(calls.values()) == {1}


@logic
@pytest.mark.parametrize("finished", [0, 4])
def test_a_stop_commits_the_finished_rows_and_ends_the_wait(db, migrations, finished):
    db.items(8)
    stop = Signal()

    @migrations.define("m", "items", external=True, parallelize=2)
    async def call(ctx, row):
        if row[db.key] > finished:
            stop.abort()
            await asyncio.Event().wait()
        return increment(ctx, row)

    (status,) = migrations.run_sync(signal=stop, check=False)
    assert (status.state, status.processed) == ("cancelled", finished)
    assert db.column() == [1] * finished + [0] * (8 - finished)


@pytest.mark.parametrize("parallelize", [1, 5])
def test_slow_calls_make_short_batches_at_full_width(sqlite, monkeypatch, parallelize):
    """Each wave of calls takes 20 s of the meter's time, against a time limit of 10 s."""
    sqlite.items(4 * parallelize)
    migrations, now = Migrations(sqlite.url, limits=Limits(time="10s")), [0.0]
    monkeypatch.setattr(_meter, "perf_counter", lambda: now[0])

    @migrations.define("m", "items", external=True, parallelize=parallelize)
    async def call(ctx, row):
        ends = now[0] + 20
        await asyncio.sleep(0)
        now[0] = ends
        return increment(ctx, row)

    migrations.run_sync()
    assert migrations.history_sync("m")["rows"].tolist() == [parallelize] * 4


@pytest.mark.parametrize("parallelize", [False, True])
def test_ctx_may_read(db, migrations, parallelize):
    db.items(6, owner=lambda key: key % 2 + 1)
    db.items(2, "owners", weight=lambda key: 10 * key)

    @migrations.define("m", "items", external=True, parallelize=parallelize)
    async def call(ctx, row):
        owner = await ctx.get("owners", row["owner"])
        alike = await ctx.find("items", owner=row["owner"])
        # On SQLite this would wait for ever if a read had left its transaction open.
        db.add("owners", "n")
        return {"n": owner["weight"] + len(alike)}

    migrations.run_sync()
    assert db.column() == [23, 13] * 3


@pytest.mark.parametrize(
    "write",
    [
        lambda ctx: ctx.insert("other", {"id": 2}),
        lambda ctx: ctx.upsert("other", {"id": 1, "n": 1}),
        lambda ctx: ctx.patch("other", 1, {"n": 1}),
        lambda ctx: ctx.delete("other", 1),
        lambda ctx: ctx.execute("UPDATE other SET n = 1"),
        lambda ctx: ctx.query("UPDATE other SET n = 1 RETURNING n"),
    ],
)
def test_ctx_may_not_write(sqlite, write):
    sqlite.items(1)
    sqlite.items(1, "other")
    migrations = Migrations(sqlite.url)

    @migrations.define("m", "items", external=True, skip_on=Exception)
    async def call(ctx, row):
        with contextlib.suppress(Exception):
            await write(ctx)

    assert failure(migrations, match="may not write with external=True").key == 1
    assert sqlite.rows("other") == [{"id": 1, "n": 0}]


def test_a_plain_function_runs_on_that_many_threads(sqlite):
    sqlite.items(12)
    migrations, together, threads = Migrations(sqlite.url), threading.Barrier(4), set()
    request = contextvars.ContextVar("request")
    request.set(7)

    @migrations.define("m", "items", external=True, parallelize=4)
    def call(ctx, row):
        threads.add(threading.current_thread())
        together.wait(60)
        return {"n": request.get()}

    migrations.run_sync(fixed_batch_size=12)
    assert (len(threads), sqlite.column()) == (4, [7] * 12)
    for thread in threads:
        thread.join()


def test_stop_iteration_on_a_thread_is_an_error_like_any_other(sqlite):
    sqlite.items(1)
    migrations = Migrations(sqlite.url)
    migrations.define("m", "items", external=True)(lambda ctx, row: next(iter(())))
    assert failure(migrations, match="StopIteration").key == 1


def test_skipped_rows_cost_no_second_call(db, migrations, calls):
    db.items(12, slot=lambda key: key)
    db.index("items", "one_each", "slot", unique=True)
    broken = {3: "function", 7: "database"}

    @migrations.define("m", "items", external=True, parallelize=4, skip_on=Exception)
    async def call(ctx, row):
        calls[key := row[db.key]] += 1
        if broken.get(key) == "function":
            raise ValueError
        return {"n": row["n"] + 1, "slot": -1 if key in broken else -key}

    (status,) = migrations.run_sync(check=False)
    assert (status.state, calls) == ("partial", once_each(12))
    assert [row.key for row in migrations.skipped_sync("m")] == [3, 7]
    broken.clear()
    migrations.run_sync()
    assert (db.column(), calls) == ([1] * 12, once_each(12, k3=2, k7=2))


def test_shards(server_db, calls):
    server_db.items(60)
    migrations = Migrations(server_db.url)
    migrations.define("m", "items", external=True, parallelize=3)(increment)
    with ThreadPoolExecutor(2) as threads:
        migrations.run_sync(shards=2, executor=threads, fixed_batch_size=7)
    assert server_db.column() == [1] * 60


def test_memory_does_not_follow_the_size_of_the_results(sqlite):
    sqlite.items(600, body=str)
    migrations = Migrations(sqlite.url, limits=Limits(time=None), initial_batch_size=600)

    @migrations.define("m", "items", external=True, parallelize=8)
    async def call(ctx, row):
        return {"body": str(row["id"]).ljust(100_000)}

    tracemalloc.start()
    try:
        migrations.run_sync()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 30_000_000
    assert sqlite.sql("SELECT sum(length(body)) FROM items") == [(60_000_000,)]


def test_the_limits_hold_for_reading_too(sqlite, calls):
    sqlite.items(900, body=lambda key: "x" * 50_000 * (key == 900))
    migrations = Migrations(sqlite.url, limits=Limits(rows_read=400, bytes_read=40_000, time=None))
    migrations.define("m", "items", where="id > 898", external=True)(
        lambda ctx, row: calls.update([row["id"]])
    )
    assert failure(migrations, match="over the bytes_read limit").key == 900
    assert calls == {899: 1}
    assert migrations.history_sync("m")["rows"].max() == 200


def test_a_change_of_schema_during_a_call(sql_db):
    sql_db.items(3, old=str)
    migrations = Migrations(sql_db.url)

    @migrations.define("m", "items", external=True)
    def call(ctx, row):
        if row["id"] == 3 and "old" in row:
            sql_db.sql("ALTER TABLE items DROP COLUMN old")
        return {"n": len(row)}

    migrations.run_sync()
    assert sql_db.column() == [2, 2, 2]
