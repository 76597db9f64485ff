"""The contract under crashes, rivals and a busy application. Every migration is n = n + 1."""

import asyncio
import contextlib
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool import Signal, current_context
from carpool.migrations import Limits, MigrationIncompleteError, Migrations, Range
from carpool.resilience import Retry
from tests.migrations.helpers import (
    counting,
    failure,
    increment,
    logic,
    losing_commits,
    runner_process,
    unhurried,
)
from tests.servers import wait_until
from tests.servers.postgres import pgbouncer


def state(migrations):
    return migrations.status_sync("m")[0].state


def test_kill_9_at_random_moments(db):
    db.items(6000)
    migrations, chance = counting(db.url), random.Random(1)
    for _ in range(4):
        with runner_process(db.url, 7, LEASE_SECONDS="0.3"):
            time.sleep(chance.uniform(0, 0.03))  # only to vary where in a batch the kill lands
        wait_until(lambda: state(migrations) == "interrupted", "the lease to lapse")
        done = migrations.status_sync("m")[0].processed
        assert db.column() == [1] * done + [0] * (6000 - done)
    migrations.run_sync()
    assert db.column() == [1] * 6000


@logic
def test_a_new_run_waits_out_a_dead_runners_lease(db):
    assert Migrations.timings.lease < 10
    db.items(3000)
    with runner_process(db.url, 1):
        pass
    counting(db.url).run_sync()
    assert db.column() == [1] * 3000


@pytest.mark.posix
def test_a_frozen_runner_that_wakes_changes_nothing(server_db):
    server_db.items(3000)
    with runner_process(server_db.url, 2) as frozen:
        frozen.send_signal(signal.SIGSTOP)
        woken = []

        def wake(status):
            woken.append(frozen.send_signal(signal.SIGCONT))

        counting(server_db.url).run_sync(fixed_batch_size=100, on_batch=wake)
        frozen.communicate()
    assert server_db.column() == [1] * 3000


def test_runners_started_together(db):
    db.items(600)
    start, handled = threading.Barrier(3), set()

    def run(number):
        migrations = Migrations(db.url)
        migrations.define("m", "items")(lambda ctx, row: handled.add(number) or increment(ctx, row))
        start.wait()
        return migrations.run_sync(fixed_batch_size=20, check=False)[0].state

    with ThreadPoolExecutor(3) as pool:
        assert "done" in list(pool.map(run, range(3)))
    assert (db.column(), len(handled)) == ([1] * 600, 1)


@logic
async def test_a_live_runner_keeps_its_lease_through_a_pause(db, short_lease):
    db.items(20)
    migrations, stop, paused = counting(db.url), Signal(), asyncio.Event()
    options = {"fixed_batch_size": 5, "pause": "1h", "signal": stop, "check": False}
    holder = asyncio.create_task(migrations.run(on_batch=lambda _: paused.set(), **options))
    await paused.wait()
    (before,) = await migrations.status("m")
    for rival in {}, {"reset": True}, {"cursor": before.cursor}:
        with pytest.raises(MigrationIncompleteError, match="another process") as caught:
            await counting(db.url).run("m", **rival)
        assert caught.value.statuses == [before]
    stop.abort()
    await holder
    assert db.column() == [1] * 5 + [0] * 15


def test_the_lease_is_renewed_while_a_function_blocks(server_db, short_lease):
    server_db.items(2)
    migrations = Migrations(server_db.url, limits=Limits(time=None))

    @migrations.define("m", "items")
    def blocking(ctx, row):
        assert counting(server_db.url).run_sync(check=False)[0].state == "running"
        return increment(ctx, row)

    assert migrations.run_sync()[0].retries == 0
    assert server_db.column() == [1, 1]


def test_a_checkpoint_needs_the_token(server_db):
    server_db.items(10)
    migrations = Migrations(server_db.url)

    @migrations.define("m", "items")
    async def usurped(ctx, row):
        if row[server_db.key] == 7:
            if server_db.key == "_id":
                server_db.database.carpool_checkpoints.update_many({}, {"$set": {"token": "x"}})
            else:
                server_db.sql("UPDATE carpool_checkpoints SET token = 'x'")
        return increment(ctx, row)

    with pytest.raises(MigrationIncompleteError, match="taken over"):
        migrations.run_sync(fixed_batch_size=5)
    assert server_db.column() == [1] * 5 + [0] * 5


@contextlib.contextmanager
def writing(write):
    """Call `write` over and over from another thread. Gives the list of what it returned."""
    over, results = threading.Event(), []

    def loop():
        while not over.is_set():
            results.append(write())

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(loop)
        try:
            wait_until(lambda: results or writer.done(), "the first write")
            yield results
        finally:
            over.set()
        writer.result()


@pytest.mark.parametrize("kind", ["define", "update"])
def test_a_concurrent_writer_loses_no_update(db, migrations, kind):
    db.items(400)
    chance = random.Random(2)
    if kind == "define":
        migrations.define("m", "items")(increment)
    else:
        migrations.update("m", "items", set=db.set_increment("n"))

    def write():
        key = chance.choice([200, chance.randint(1, 400)])
        db.add("items", "n", 1000, **{db.key: key})
        return key

    with writing(write) as keys:
        migrations.run_sync(fixed_batch_size=20)
    assert db.column() == [1 + 1000 * keys.count(key) for key in range(1, 401)]


def test_a_row_changed_after_it_was_scanned(server_db):
    server_db.items(4)
    migrations, meddle = unhurried(server_db.url), [3]

    @migrations.define("m", "items")
    def overtaken(ctx, row):
        if row[server_db.key] in meddle:
            server_db.add("items", "n", 10, **{server_db.key: meddle.pop()})
        return increment(ctx, row)

    assert migrations.run_sync()[0].retries == 1
    assert server_db.column() == [1, 1, 11, 1]


def test_a_row_that_is_read_and_then_written_loses_no_update(db, migrations):
    db.items(100)
    db.items(1, table="totals")

    @migrations.define("m", "items")
    async def tally(ctx, row):
        total = await ctx.get("totals", 1)
        await ctx.patch("totals", 1, {"n": total["n"] + 1})

    with writing(lambda: db.add("totals", "n", 1000)) as writes:
        migrations.run_sync(fixed_batch_size=10)
    assert db.column(table="totals") == [100 + 1000 * len(writes)]


def test_a_row_that_is_written_without_a_break_does_not_starve_the_run(postgres):
    postgres.items(50)
    update = "UPDATE items SET n = n + 10 WHERE id = 25"
    with postgres.connect() as hot, writing(lambda: hot.execute(update).rowcount) as writes:
        counting(postgres.url).run_sync()
    assert postgres.column() == [1] * 24 + [1 + 10 * len(writes)] + [1] * 25


def test_a_row_that_moves_while_the_scan_waits_for_it(postgres):
    postgres.items(40, rank=lambda key: key)
    postgres.index("items", "by_rank", "rank")
    migrations = Migrations(postgres.url, limits=Limits(time="20s"))
    meddle = [1]

    # The first conflict makes the batches that follow lock as they read.
    @migrations.define("m", "items", ranges=Range("by_rank"))
    def fn(ctx, row):
        if meddle:
            postgres.add("items", "n", 0, id=meddle.pop())
        return increment(ctx, row)

    with ThreadPoolExecutor(1) as pool, postgres.holding("items", 5) as application:
        application.execute("UPDATE items SET rank = 30 WHERE id = 5")
        run = pool.submit(migrations.run_sync, fixed_batch_size=10)
        postgres.until_someone_waits()
    run.result()
    assert postgres.column() == [1] * 40


def test_rows_are_locked_in_key_order(postgres):
    postgres.create("items", [{"id": key, "n": 0} for key in range(50, 0, -1)])
    postgres.sql("ANALYZE items")
    migrations = counting(postgres.url, limits=Limits(time="20s"))
    migrations.update("u", "items", set="n = n + 1")
    for name in "m", "u":
        with ThreadPoolExecutor(1) as pool, postgres.holding("items", 25):
            pool.submit(migrations.run_sync, name)
            postgres.until_someone_waits()
            free = postgres.sql("SELECT id FROM items ORDER BY id FOR UPDATE SKIP LOCKED")
        assert free == [(key,) for key in range(26, 51)]


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_lets_a_waiting_writer_in(sqlite, journal):
    sqlite.sql(f"PRAGMA journal_mode = {journal}")
    sqlite.items(5000)
    sqlite.items(1, table="other")
    stop = Signal()
    migrations = Migrations(sqlite.url)

    # Holding the lock for all but an instant of each batch, as real work does.
    @migrations.define("m", "items")
    async def slowly(ctx, row):
        await ctx.query("SELECT 1")
        time.sleep(0.01)
        return increment(ctx, row)

    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(migrations.run_sync, fixed_batch_size=5, signal=stop, check=False)
        try:
            for batches in range(1, 5):
                wait_until(lambda: migrations.status_sync()[0].batches >= batches, "a batch")  # noqa: B023
                sqlite.add("other", "n")
        finally:
            stop.abort()
    assert (run.result()[0].state, sqlite.column(table="other")) == ("cancelled", [4])


def test_sqlite_does_not_lock_readers_out_behind_a_long_one(sqlite):
    sqlite.items(10)
    migrations, calls = Migrations(sqlite.url), []
    with sqlite.connect() as reader:

        @migrations.define("m", "items")
        def fn(ctx, row):
            calls.append(row["id"])
            if calls == [1]:
                reader.execute("BEGIN")
                reader.execute("SELECT * FROM items").fetchall()
            return increment(ctx, row)

        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(migrations.run_sync)
            wait_until(lambda: len(calls) >= 10, "the first batch")
            for _ in range(3):
                assert sqlite.column() == [0] * 10
            reader.execute("COMMIT")
        run.result()
    assert sqlite.column() == [1] * 10


def test_a_connection_killed_in_a_batch(server_db):
    server_db.items(40)
    migrations, kills = Migrations(server_db.url, limits=Limits(time=None)), {5, 25}

    @migrations.define("m", "items")
    def fn(ctx, row):
        assert current_context() is None
        if row[server_db.key] in kills:
            kills.remove(row[server_db.key])
            server_db.kill_connections()
        return increment(ctx, row)

    (status,) = migrations.run_sync(fixed_batch_size=10)
    assert (server_db.column(), status.processed, status.batches) == ([1] * 40, 40, 4)


@pytest.mark.parametrize("landed", [False, True])
def test_a_connection_killed_around_every_commit(server_db, monkeypatch, landed):
    server_db.items(30)
    migrations, seen = counting(server_db.url), []
    losing_commits(server_db, monkeypatch, landed=landed)
    (status,) = migrations.run_sync(fixed_batch_size=5, on_batch=lambda s: seen.append(s.processed))
    assert server_db.column() == [1] * 30
    assert (status.state, seen) == ("done", [5, 10, 15, 20, 25, 30])


def test_a_server_restart(postgres):
    postgres.items(30)
    migrations, restarts = Migrations(postgres.url, limits=Limits(time=None)), []

    @migrations.define("m", "items")
    def fn(ctx, row):
        if row["id"] == 15 and not restarts:
            postgres.server.stop()
            restarts.append(threading.Thread(target=postgres.server.start))
            restarts[0].start()
        return increment(ctx, row)

    migrations.run_sync(fixed_batch_size=10)
    restarts[0].join()
    assert postgres.column() == [1] * 30


@pytest.mark.parametrize("how", ["gives up", "is cancelled"])
def test_a_server_that_stays_down(postgres, short_lease, how):
    postgres.items(30)
    stop = Signal()
    retry = Retry(max_retries=1, delay=0)
    if how == "is cancelled":
        retry = Retry(delay="1h", max_delay="1h", delay_for=lambda _: stop.abort())
    migrations = counting(postgres.url, reconnect=retry)
    options = {"fixed_batch_size": 10, "signal": stop, "on_batch": lambda _: postgres.server.stop()}
    try:
        if how == "gives up":
            status = failure(migrations, match="out of reach", **options).status
        else:
            (status,) = migrations.run_sync(check=False, **options)
            assert status.state == "cancelled"
    finally:
        postgres.server.start()
    assert status.processed == 10
    migrations.run_sync()
    assert postgres.column() == [1] * 30


def test_through_pgbouncer(postgres, short_lease):
    postgres.items(3000)
    with pgbouncer(postgres.server) as port:
        url = postgres.server.url(postgres.database, port=port)
        with runner_process(url, 1):
            assert counting(url).run_sync(check=False)[0].state == "running"
        migrations = Migrations(url)

        @migrations.define("m", "items", parallelize=True)
        async def fn(ctx, row):
            return increment(ctx, await ctx.get("items", row["id"]))

        migrations.run_sync(fixed_batch_size=200)
        postgres.url, direct = url, postgres.url
        for _ in range(4):
            assert postgres.sql("SHOW statement_timeout") == [("0",)]
            assert postgres.sql("SELECT name FROM pg_prepared_statements") == []
        postgres.url = direct
    assert postgres.column() == [1] * 3000
