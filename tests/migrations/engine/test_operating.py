"""Watching and steering a long run from outside, and stopping one that waits for ever."""

import asyncio
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool import Signal
from carpool.migrations import (
    Limits,
    MigrationIncompleteError,
    Migrations,
    SetupError,
    Status,
    observe_progress,
)
from tests.migrations.helpers import (
    counting,
    failure,
    increment,
    logic,
    logic_on_a_server,
    runner_process,
    stop_after,
)
from tests.servers import wait_until


@pytest.fixture
def short_grace(timings):
    timings(grace=0.05)


def status_of(db):
    return Migrations(db.url).status_sync("m")[0]


def test_pausing_a_run_in_another_process(db):
    db.items(1500)
    operator = Migrations(db.url)
    with runner_process(db.url, 1) as runner:
        assert operator.pause_sync("m").state == "paused"
        wait_until(lambda: status_of(db).waiting_for == "resume", "the batch to end")
        paused = status_of(db)
        assert paused.runner.endswith(f":{runner.pid}")
        assert (paused.total, paused.rate, paused.eta) == (1500, None, None)
        # It holds no lock, and outlasts a rival's wait for its lease.
        db.add("items", "n", 0)
        assert counting(db.url).run_sync(check=False) == [paused]
        with pytest.raises(SetupError, match="is running"):
            operator.forget_sync("m")
        assert operator.resume_sync("m").state == "running"
        wait_until(lambda: status_of(db).processed > paused.processed, "another batch")
        operator.pause_sync("m")
        operator.cancel_sync("m")
        runner.communicate()
    assert (status_of(db).state, status_of(db).runner) == ("paused", None)
    assert (operator.resume_sync("m").state, status_of(db).stopped_by) == ("cancelled", "cancel")
    counting(db.url).run_sync()
    assert db.column() == [1] * 1500


@logic_on_a_server
def test_a_pause_reaches_every_shard(server_db):
    server_db.items(40)
    migrations = counting(server_db.url)
    asked = threading.Event()

    def pause_once():
        if asked.is_set():
            return False
        migrations.pause_sync("m")
        asked.set()
        return True

    with ThreadPoolExecutor(3) as threads:
        run = threads.submit(migrations.run_sync, shards=2, executor=threads, throttle=pause_once)
        wait_until(lambda: asked.is_set() and status_of(server_db).waiting_for == "resume", "it")
        assert server_db.column() == [0] * 40
        migrations.resume_sync("m")
        run.result()
    assert server_db.column() == [1] * 40


def test_a_resume_reaches_a_runner_whose_lease_had_lapsed(sqlite):
    sqlite.items(4)
    migrations = counting(sqlite.url)

    def pause_and_resume_late(status):
        migrations.pause_sync("m")
        sqlite.sql("UPDATE carpool_migrations SET lease_expires = 0")
        migrations.resume_sync("m")

    migrations.run_sync(fixed_batch_size=2, on_batch=pause_and_resume_late, max_time="30s")
    assert sqlite.column() == [1] * 4


def test_progress_is_seen_from_elsewhere(db):
    db.items(30)
    seen = []

    def on_batch(own):
        seen.extend([own, status_of(db)])

    counting(db.url).run_sync(fixed_batch_size=10, on_batch=on_batch)
    for status in seen[:2]:
        assert (status.total, status.waiting_for) == (30, None)
        assert status.runner.endswith(f":{os.getpid()}")
        assert status.eta.total_seconds() == pytest.approx(20 / status.rate, abs=1e-5)
    assert (seen[-1].rate, seen[-1].eta, seen[-1].runner) == (None, None, None)


@logic
def test_the_status_names_a_throttle(db):
    db.items(2)
    seen = []

    def throttle():
        seen.append(status_of(db).waiting_for)
        return len(seen) < 2

    counting(db.url).run_sync(throttle=throttle, fixed_batch_size=1)
    assert seen == [None, "the throttle", None]


def test_observers_see_the_start_each_batch_and_the_end(sqlite):
    sqlite.items(4)
    migrations, seen = counting(sqlite.url), []
    remove = observe_progress(lambda status: seen.append((status.state, status.processed)))
    try:
        migrations.run_sync(dry_run=True)
        migrations.run_sync(fixed_batch_size=2, **stop_after(1))
    finally:
        remove()
    migrations.run_sync()
    assert seen == [("running", 0), ("running", 2), ("cancelled", 2)]


@logic
def test_max_time_ends_the_series_at_a_batch_boundary(db):
    db.items(10)
    migrations = counting(db.url)
    migrations.define("after", "items")(increment)
    with pytest.raises(MigrationIncompleteError, match="max_time") as caught:
        migrations.run_sync(fixed_batch_size=4, pause="1h", max_time="500ms")
    status, after = caught.value.statuses
    assert (status.processed, after.state) == (sum(db.column()), "not_started")
    assert status.processed <= 4
    assert [status.state for status in migrations.run_sync(max_time="1h")] == ["done"] * 2


def test_forgetting_one_migration(db):
    db.items(4)
    migrations = counting(db.url)
    migrations.define("bad", "items", skip_on=ZeroDivisionError)(lambda ctx, row: 1 / 0)
    assert migrations.forget_sync("bad") == Status(name="bad")
    done, _ = migrations.run_sync(check=False)
    assert Migrations(db.url).forget_sync("bad").skipped == 4
    assert migrations.status_sync() == [done, Status(name="bad")]
    for table in db.tables() - {"items"}:
        assert {row["name"] for row in db.rows(table)} <= {"m"}
    migrations.forget_sync("m")
    migrations.run_sync("m")
    assert db.column() == [2] * 4


def hanging(db, hung, **options):
    """Its function never returns for the keys in `hung`."""
    migrations, reached = Migrations(db.url, **options), threading.Event()

    @migrations.define("m", "items")
    async def hang(ctx, row):
        if row[db.key] in hung:
            reached.set()
            await asyncio.Event().wait()
        return increment(ctx, row)

    return migrations, reached


@logic
def test_a_call_that_never_returns_is_cancelled_at_the_time_limit(db):
    db.items(3)
    migrations, _ = hanging(db, {3}, limits=Limits(time="1s"))
    assert failure(migrations, match="time limit of 1 s").key == 3
    assert migrations.history_sync("m")["outcome"][-1] == "timeout"
    assert db.column() == [1, 1, 0]


@logic_on_a_server
@pytest.mark.parametrize("how", ["signal", "cancel"])
def test_a_stop_reaches_a_call_that_never_returns(server_db, short_grace, short_lease, how):
    server_db.items(4)
    stop, hung = Signal(), {4}
    migrations, reached = hanging(server_db, hung, limits=Limits(time=None))
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(migrations.run_sync, fixed_batch_size=2, signal=stop, check=False)
        wait_until(reached.is_set, "the call")
        stop.abort() if how == "signal" else migrations.cancel_sync("m")
        assert run.result()[0].state == "cancelled"
    assert server_db.column() == [1, 1, 0, 0]
    hung.clear()
    migrations.run_sync()
    assert server_db.column() == [1] * 4


@pytest.mark.parametrize("where", ["step", "throttle", "on_batch"])
async def test_a_stop_reaches_every_other_call(sqlite, short_grace, where):
    sqlite.items(4)
    migrations, stop = counting(sqlite.url), Signal()

    async def hang(*arguments):
        stop.abort()
        await asyncio.Event().wait()

    migrations.step("step")(hang)
    name, hook = ("step", {}) if where == "step" else ("m", {where: hang})
    (status,) = await migrations.run(name, fixed_batch_size=2, signal=stop, check=False, **hook)
    assert status.state == "cancelled"


def test_a_stop_reaches_a_start_that_waits_for_a_lock(postgres, short_grace):
    postgres.items(4)
    migrations, stop = counting(postgres.url), Signal()
    with ThreadPoolExecutor(1) as pool, postgres.holding("items", 1) as application:
        application.execute("LOCK items")
        run = pool.submit(migrations.run_sync, signal=stop)
        postgres.until_someone_waits()
        stop.abort()
        with pytest.raises(MigrationIncompleteError, match="was cancelled"):
            run.result()


@logic
def test_the_status_shows_a_function_that_blocks_as_stuck(db, timings):
    timings(stuck_margin=0)
    db.items(2)
    migrations, seen = Migrations(db.url, limits=Limits(time="500ms")), []

    @migrations.define("m", "items")
    def block_once(ctx, row):
        if not seen:
            wait_until(lambda: status_of(db).waiting_for, "the status to say so")
            seen.append(status_of(db))
        return increment(ctx, row)

    migrations.run_sync()
    assert seen[0].state == "running"
    assert seen[0].waiting_for.startswith("a batch that is stuck")
    assert db.column() == [1, 1]


@pytest.mark.parametrize("scheme", ["postgresql", "mysql", "mongodb"])
def test_a_stop_reaches_the_first_connect(short_grace, scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        migrations = counting(f"{scheme}://app:SECRET@127.0.0.1:{silent.getsockname()[1]}/shop")
        with pytest.raises(MigrationIncompleteError, match=r"app:\*\*\*@.* had answered") as caught:
            migrations.run_sync(max_time=0)
    assert [status.name for status in caught.value.statuses] == ["m"]


def test_a_blocking_run_does_not_wait_for_a_thread_that_it_gave_up(sqlite):
    sqlite.items(1)
    migrations, released = Migrations(sqlite.url, limits=Limits(time="50ms")), threading.Event()
    migrations.define("m", "items")(lambda ctx, row: asyncio.to_thread(released.wait))
    try:
        failure(migrations, match="time limit")
    finally:
        released.set()
