"""The contract for running: series, resuming, resetting, dry runs and stopping."""

import asyncio
import itertools
import pickle
import signal

import pytest

from carpool import CarpoolError, Signal
from carpool.migrations import DELETE, Change, MigrationIncompleteError, Migrations, Range, Status
from tests.migrations.helpers import failure, increment, logic, stop_after, unhurried


@pytest.fixture
def counted(db, migrations):
    db.items(50, rank=lambda key: key % 5)
    db.index("items", "by_rank", "rank")
    migrations.define("m", "items")(increment)
    return migrations


def states(statuses):
    return [status.state for status in statuses]


@logic
def test_a_series_runs_in_order_and_skips_what_is_done(db, counted):
    double = counted.define("double", "items")(lambda ctx, row: {"n": row["n"] * 2})
    counted.define("again", "items")(increment)
    assert states(counted.run_sync("m")) == ["done"]
    assert [status.name for status in counted.run_sync()] == ["m", "double", "again"]
    assert states(counted.run_sync("again", double)) == ["done", "done"]
    assert db.column() == [3] * 50


def test_a_finished_migration_no_longer_needs_its_table(db, counted):
    counted.run_sync()
    later = Migrations(db.url)
    later.define("m", "since_dropped")(increment)
    assert states(later.run_sync()) == ["done"]


@logic
def test_a_series_stops_at_a_failure(db, counted):
    counted.define("bad", "items")(lambda ctx, row: 1 / 0)
    counted.define("after", "items")(increment)
    error = pickle.loads(pickle.dumps(failure(counted)))
    assert (error.status.name, error.key) == ("bad", 1)
    assert states(counted.run_sync(check=False)) == ["done", "failed", "not_started"]
    assert db.column() == [1] * 50


@logic
def test_cancel_stops_the_series_and_only_that_run(db, counted):
    counted.define("after", "items")(increment)
    assert counted.cancel_sync("m").state == "not_started"

    def cancel(status):
        if status.batches == 2:
            assert Migrations(db.url).cancel_sync("m").state == "running"

    with pytest.raises(MigrationIncompleteError, match="m is not finished") as caught:
        counted.run_sync(fixed_batch_size=10, on_batch=cancel)
    assert states(caught.value.statuses) == ["cancelled", "not_started"]
    assert db.column() == [1] * 20 + [0] * 30
    counted.cancel_sync("m")
    assert states(counted.run_sync()) == ["done", "done"]
    assert db.column() == [2] * 50


@logic
@pytest.mark.parametrize("how", ["cancel", "signal", "task"])
@pytest.mark.parametrize("wait", ["pause", "throttle"])
async def test_stopping_during_a_wait(db, counted, how, wait):
    stop, waiting = Signal(), asyncio.Event()
    options = {"pause": "1h"} if wait == "pause" else {"throttle": waiting.is_set}
    run = asyncio.create_task(
        counted.run(fixed_batch_size=10, signal=stop, on_batch=lambda _: waiting.set(), **options)
    )
    await waiting.wait()
    if how == "cancel":
        await counted.cancel("m")
    else:
        stop.abort() if how == "signal" else run.cancel()
    with pytest.raises(asyncio.CancelledError if how == "task" else MigrationIncompleteError):
        await run
    (status,) = await counted.status("m")
    assert (status.state, status.processed) == ("cancelled", 10)


@logic
@pytest.mark.parametrize("raised", [False, True])
def test_ctrl_c(db, migrations, raised):
    db.items(50)
    interrupts = [25]

    @migrations.define("m", "items")
    def interrupted(ctx, row):
        if row[db.key] in interrupts:
            interrupts.clear()
            if raised:
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGINT)
        return increment(ctx, row)

    # A shell ignores SIGINT for what it starts in the background.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            migrations.run_sync(fixed_batch_size=10)
    finally:
        signal.signal(signal.SIGINT, previous)
    (status,) = migrations.status_sync()
    assert (status.state, status.processed) == ("cancelled", 20 if raised else 30)
    migrations.run_sync()
    assert db.column() == [1] * 50


@logic
def test_an_aborted_signal_starts_no_batch(db, counted):
    stop = Signal()
    stop.abort()
    assert states(counted.run_sync(signal=stop, check=False)) == ["cancelled"]
    assert db.column() == [0] * 50


@logic
def test_the_throttle_holds_while_it_is_true_or_raises(db, counted):
    answers, seen = itertools.chain([True, OSError(), False], itertools.repeat(False)), []

    async def throttle():
        seen.append(sum(db.column()))
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    counted.run_sync(fixed_batch_size=25, throttle=throttle)
    assert seen == [0, 0, 0, 25]


@logic
def test_on_batch_follows_each_commit(db, counted):
    seen = []
    counted.run_sync(
        fixed_batch_size=20,
        on_batch=lambda s: seen.append((s.state, s.processed, sum(db.column()))),
    )
    assert seen == [("running", 20, 20), ("running", 40, 40), ("done", 50, 50)]


@logic
def test_an_error_in_on_batch_stops_the_run(counted):
    error = failure(counted, fixed_batch_size=20, on_batch=lambda _: 1 / 0, match="on_batch")
    assert (error.status.processed, type(error.__cause__)) == (20, ZeroDivisionError)


def test_reset_starts_over(db, counted):
    counted.run_sync(fixed_batch_size=10)
    with pytest.raises(ValueError, match="reset needs the names"):
        counted.run_sync(reset=True)
    (status,) = counted.run_sync("m", reset=True)
    assert (status.processed, status.batches, len(counted.history_sync("m"))) == (50, 1, 1)
    assert db.column() == [2] * 50


def test_starting_from_a_cursor(db, counted):
    counted.define("ranged", "items", ranges=[Range("by_rank", lt=1), Range("by_rank", gt=2)])(
        increment
    )
    (status,) = counted.run_sync("ranged", fixed_batch_size=5, **stop_after(3))
    counted.run_sync("ranged")
    assert sum(db.column()) == 30
    (again,) = counted.run_sync("ranged", cursor=f" {status.cursor}\n")
    assert (again.processed, sum(db.column()), db.column().count(2)) == (15, 45, 15)
    for cursor, why in (
        (status.cursor, "other ranges"),
        (status.cursor[:-6], "not a cursor"),
        ("é", "not a"),
    ):
        with pytest.raises(ValueError, match=why):
            counted.run_sync("m", cursor=cursor)


@logic
def test_resuming_after_an_edit_says_to_reset(db, counted):
    counted.run_sync(fixed_batch_size=10, **stop_after(1))
    edited = unhurried(db.url)
    edited.define("m", "items", ranges=Range("by_rank", gte=4))(increment)
    with pytest.raises(CarpoolError, match="reset"):
        edited.run_sync()
    assert edited.run_sync("m", reset=True)[0].processed == 10


def test_a_dry_run_previews_one_batch_and_saves_nothing(db, migrations):
    db.items(10)
    db.items(1, table="log")
    tables = db.tables()

    @migrations.define("m", "items")
    async def busy(ctx, row):
        if row[db.key] == 1:
            await ctx.insert("log", {db.key: 2, "n": 5})
        return {2: DELETE, 3: {"n": 1}}.get(row[db.key])

    migrations.update("u", "items", set=db.set_increment("n"))
    rows, update = migrations.run_sync(dry_run=True, fixed_batch_size=4)
    assert rows.preview == [
        Change("insert", "log", 2, {db.key: 2, "n": 5}),
        Change("delete", "items", 2, None),
        Change("patch", "items", 3, {"n": 1}),
    ]
    assert update.preview == [Change("patch", "items", key, {"n": 1}) for key in (1, 2, 3, 4)]
    assert (db.column(), db.column(table="log"), db.tables()) == ([0] * 10, [0], tables)
    assert migrations.status_sync() == [Status(name="m"), Status(name="u")]


@logic
def test_a_dry_run_goes_on_from_the_checkpoint(counted):
    before = counted.run_sync(fixed_batch_size=10, **stop_after(2))
    for options, first in ({}, 21), ({"reset": True}, 1):
        (status,) = counted.run_sync("m", dry_run=True, **options)
        assert status.preview[0].key == first
    assert counted.status_sync() == before


@logic
def test_a_dry_run_that_fails_saves_nothing(db, migrations):
    db.items(3)
    migrations.define("m", "items")(lambda ctx, row: 1 / 0)
    assert failure(migrations, dry_run=True).key == 1
    assert db.tables() == {"items"}


def test_status_needs_no_definitions(db, counted, monkeypatch):
    for name in "second", "never":
        counted.define(name, "items")(increment)
    counted.run_sync("m", "second")
    assert states(counted.status_sync()) == ["done", "done", "not_started"]
    monkeypatch.setenv("CARPOOL_DATABASE_URL", db.url)
    bare = Migrations()
    assert [status.name for status in bare.status_sync()] == ["m", "second"]
    assert [status.name for status in bare.status_sync(limit=1)] == ["second"]
    assert bare.history_sync("m")["rows"].sum() == 50
    assert len(counted.history_sync("never")) == 0
    for ask in bare.status_sync, bare.cancel_sync, bare.history_sync:
        with pytest.raises(LookupError, match="Did you mean 'second'"):
            ask("secnod")


async def test_the_status_has_the_total_and_the_limits(counted):
    counted.define("r", "items", ranges=[Range("by_rank", lt=2), Range("by_rank", gt=3)])(increment)
    await counted.run()
    statuses = await counted.status()
    assert [status.total for status in statuses] == [50, 30]
    assert statuses[0].limits["rows_read"] == 32_000


async def test_a_newer_format_is_refused(db, counted):
    await counted.run()
    db.add("carpool_migrations", "format_version")
    counted.define("other", "items")(increment)
    for call in counted.run("other"), counted.status():
        with pytest.raises(CarpoolError, match=r"format version 4.*Upgrade"):
            await call
    assert db.column() == [1] * 50
