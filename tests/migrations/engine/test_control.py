"""A canary, what stopped a run, pauses that last, late requests, and recurring migrations."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool import Signal
from carpool.migrations import (
    Limits,
    MigrationIncompleteError,
    Migrations,
    Progress,
    Range,
    SetupError,
    Status,
)
from tests.migrations.helpers import (
    counting,
    increment,
    logic,
    losing_commits,
    stop_after,
    unhurried,
)
from tests.servers import wait_until


def seen(statuses):
    return [(status.state, status.stopped_by) for status in statuses]


KINDS = {
    "define": lambda m, db, **o: m.define("m", "items", **o)(increment),
    "parallel": lambda m, db, **o: m.define("m", "items", parallelize=4, **o)(increment),
    "external": lambda m, db, **o: m.define("m", "items", external=True, **o)(increment),
    "bulk": lambda m, db, **o: m.define_bulk("m", "items", **o)(
        lambda ctx, rows: [increment(ctx, row) for row in rows]
    ),
    "update": lambda m, db, **o: m.update(
        "m", "items", set=db.set_increment("n"), idempotent=True, **o
    ),
    "delete": lambda m, db, **o: m.delete("m", "items", **o),
}


@logic
@pytest.mark.parametrize("kind", KINDS)
def test_max_rows_is_exact(db, migrations, kind):
    db.items(60, picked=lambda key: key % 3, rank=lambda key: key % 4)
    db.index("items", "by_rank", "rank")
    ranges = [Range("by_rank", lte=1), Range("by_rank", gte=1)]
    KINDS[kind](migrations, db, where=db.where_at_least("picked", 1), ranges=ranges)
    (dry,) = migrations.run_sync(dry_run="all", max_rows=23)
    assert (dry.changed, len(dry.preview), dry.stopped_by) == (23, 23, "max_rows")
    for handled in 13, 26, 39:
        assert seen(migrations.run_sync(max_rows=13, check=False)) == [("cancelled", "max_rows")]
        assert 60 - db.column().count(0) == handled
    assert seen(migrations.run_sync(max_rows=13)) == [("done", None)]
    assert db.column().count(0) == 20


@pytest.mark.parametrize(("most", "state"), [(5, "not_started"), (7, "cancelled")])
def test_max_rows_is_for_the_whole_series(sqlite, most, state):
    sqlite.items(5)
    migrations = counting(sqlite.url)
    migrations.define("after", "items")(increment)
    first, after = migrations.run_sync(max_rows=most, check=False)
    assert seen([first, after]) == [("done", None), (state, "max_rows")]
    assert sum(sqlite.column()) == most


def test_max_rows_counts_rows_that_are_tried_again_or_mended_by_verify(sqlite):
    sqlite.items(8)
    bad, migrations = {1, 2, 3}, unhurried(sqlite.url)
    options = {"skip_on": ZeroDivisionError, "verify": "n = 1", "idempotent": True}
    migrations.define("m", "items", **options)(lambda ctx, row: {"n": 1 // (row["id"] not in bad)})
    assert migrations.run_sync(max_rows=4, check=False)[0].processed == 4
    migrations.run_sync(check=False)
    bad.clear()
    sqlite.sql("UPDATE items SET n = 0")
    for mended in 2, 4, 6:
        migrations.run_sync(max_rows=2, check=False)
        assert sum(sqlite.column()) == mended


@pytest.mark.parametrize("landed", [False, True])
def test_max_rows_is_exact_though_commits_are_lost(postgres, monkeypatch, landed):
    postgres.items(30)
    losing_commits(postgres, monkeypatch, landed=landed)
    counting(postgres.url).run_sync(fixed_batch_size=3, max_rows=20, check=False)
    assert sum(postgres.column()) == 20


def test_max_rows_bounds_a_step(sqlite):
    migrations, sizes = unhurried(sqlite.url), []
    sqlite.items(1)

    @migrations.step("s", initial_batch_size=4)
    def step(cursor, size):
        sizes.append(size)
        return Progress(len(sizes), size, done=False)

    assert seen(migrations.run_sync(max_rows=7, check=False)) == [("cancelled", "max_rows")]
    assert sizes == [4, 3]


@pytest.mark.parametrize("options", [{"shards": 2}, {"executor": ThreadPoolExecutor()}])
def test_max_rows_is_refused_with_shards(sqlite, options):
    with pytest.raises(SetupError, match="without shards"):
        counting(sqlite.url).run_sync(max_rows=5, **options)


@pytest.mark.parametrize("by", ["max_time", "cancel", "signal"])
def test_the_status_says_what_stopped_the_run(sqlite, by):
    sqlite.items(4)
    migrations = counting(sqlite.url)
    options = {
        "max_time": {"max_time": "100ms", "pause": "1h", "check": False},
        "cancel": {"on_batch": lambda _: migrations.cancel_sync("m"), "check": False},
        "signal": stop_after(1),
    }[by]
    assert seen(migrations.run_sync(fixed_batch_size=1, **options)) == [("cancelled", by)]
    assert seen(Migrations(sqlite.url).status_sync()) == [("cancelled", by)]
    assert seen(migrations.run_sync()) == [("done", None)]


async def until_waiting(migrations, name="m"):
    while (await migrations.status(name))[0].waiting_for != "resume":
        await asyncio.sleep(0.01)


async def test_a_pause_holds_runs_that_start_later(db):
    db.items(4)
    migrations, operator = counting(db.url), Migrations(db.url)
    assert (await migrations.pause("m")).state == "paused"
    assert await operator.status() == [Status(name="m", state="paused")]
    stop = Signal()
    first = asyncio.create_task(migrations.run(signal=stop))
    await until_waiting(operator)
    stop.abort()
    with pytest.raises(MigrationIncompleteError, match="resume it") as caught:
        await first
    assert seen(caught.value.statuses) == [("paused", "signal")]
    second = asyncio.create_task(migrations.run("m", reset=True))
    await until_waiting(operator)
    assert db.column() == [0] * 4
    await operator.resume("m")
    assert (seen(await second), db.column()) == ([("done", None)], [1] * 4)


def test_a_pause_that_nothing_used_leaves_nothing(sqlite):
    sqlite.items(1)
    migrations = counting(sqlite.url)
    for end in migrations.resume_sync, migrations.forget_sync:
        migrations.pause_sync("m")
        assert migrations.run_sync(dry_run=True)[0].changed == 1
        end("m")
        assert Migrations(sqlite.url).status_sync() == []
    (done,) = migrations.run_sync()
    assert (migrations.pause_sync("m"), migrations.status_sync()[0].waiting_for) == (done, None)


def before_a_purge(db):
    db.items(2)
    migrations = counting(db.url)
    migrations.delete("purge", "items", where=db.where_at_least("n", 0))
    return migrations


@logic
def test_a_cancel_in_the_last_batch_stops_the_series(db):
    migrations = before_a_purge(db)
    with pytest.raises(MigrationIncompleteError, match=r"purge .* not begun") as caught:
        migrations.run_sync(on_batch=lambda _: migrations.cancel_sync("m"))
    assert seen(caught.value.statuses) == [("done", "cancel"), ("not_started", "cancel")]
    assert db.column() == [1, 1]
    migrations.run_sync()
    assert db.column() == []


@pytest.mark.parametrize("then", ["resume", "cancel", "restart"])
def test_a_pause_in_the_last_batch_holds_the_series(sqlite, caplog, then):
    migrations = before_a_purge(sqlite)
    caplog.set_level("INFO", "carpool")

    def pause(status):
        return status.name == "m" and migrations.pause_sync("m")

    if then == "restart":
        migrations.run_sync("m", on_batch=pause)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(migrations.run_sync, on_batch=pause, check=False, max_time="1m")
        wait_until(lambda: "waiting for its resume" in caplog.text, "the series to wait")
        assert sqlite.column() == [1, 1]
        if then == "cancel":
            migrations.cancel_sync("m")
        migrations.resume_sync("m")
        assert run.result()[1].state == ("not_started" if then == "cancel" else "done")


def purging(db, least, **options):
    migrations = unhurried(db.url)
    migrations.delete("purge", "items", where=db.where_at_least("rank", least), **options)
    return migrations


def test_a_recurring_migration_begins_a_new_round(db):
    db.items(4, rank=abs)
    nightly = purging(db, 4, recurring=True)
    nightly.run_sync()
    db.insert("items", [{db.key: key, "n": 0, "rank": 9} for key in (0, 9)])
    assert nightly.run_sync(dry_run=True)[0].changed == 2
    (status,) = nightly.run_sync()
    assert (status.state, status.processed, status.changed) == ("done", 5, 2)
    assert db.column("rank") == [1, 2, 3]


@pytest.mark.parametrize("batches", [1, 9])
def test_an_edit_starts_the_round_again(sqlite, batches):
    sqlite.items(6, rank=lambda key: 7 - key)
    purging(sqlite, 6, recurring=True).run_sync(fixed_batch_size=3, **stop_after(batches))
    edited = purging(sqlite, 5, recurring=True)
    with pytest.raises(MigrationIncompleteError):
        edited.require_done_sync("purge")
    edited.run_sync()
    assert sqlite.column("rank") == [4, 3, 2, 1]


def test_an_unfinished_round_resumes_and_keeps_no_gate_shut(sqlite):
    sqlite.items(6, rank=abs)
    nightly = purging(sqlite, 6, recurring=True)
    assert nightly.require_done_sync() == []
    nightly.run_sync(fixed_batch_size=2, **stop_after(1))
    assert Migrations(sqlite.url).require_done_sync() == []
    assert nightly.run_sync(fixed_batch_size=2)[0].batches == 3
    assert nightly.require_done_sync("purge")[0].state == "done"


async def test_a_pause_between_two_rounds_holds_the_next(sqlite):
    sqlite.items(2, rank=abs)
    nightly = purging(sqlite, 9, recurring=True)
    await nightly.run()
    await Migrations(sqlite.url).pause("purge")
    sqlite.add("items", "rank", 9)
    run = asyncio.create_task(nightly.run())
    while (await nightly.status())[0].state != "paused":
        await asyncio.sleep(0.01)
    assert len(sqlite.column()) == 2
    await nightly.resume("purge")
    assert (await run)[0].changed == 2


def test_a_definition_changes_only_the_limits_that_it_names(sqlite):
    sqlite.items(200)
    migrations = Migrations(sqlite.url, limits=Limits(rows_written=20, queries=7))
    migrations.define("m", "items", limits=Limits(time="50s", queries=4096))(increment)
    (status,) = migrations.run_sync()
    assert [status.limits[name] for name in ("rows_written", "time", "queries")] == [20, 50, 4096]
    assert migrations.history_sync("m")["rows"].max() <= 20


def test_the_lease_is_renewed_where_only_one_connection_is_allowed(postgres, timings):
    timings(lease=60, renewals_per_lease=6000)
    postgres.items(6)
    role = f"single_{time.monotonic_ns()}"
    postgres.sql(
        f"CREATE ROLE {role} LOGIN PASSWORD 'x' CONNECTION LIMIT 1; "
        f"GRANT ALL ON items TO {role}; GRANT ALL ON SCHEMA public TO {role}"
    )
    url = f"postgresql://{role}:x@{postgres.url.rpartition('@')[2]}"
    expiries = []

    def on_batch(status):
        expiries.append(postgres.sql("SELECT lease_expires FROM carpool_migrations")[0][0])

    counting(url).run_sync(fixed_batch_size=2, pause="50ms", on_batch=on_batch)
    assert postgres.column() == [1] * 6
    assert expiries == sorted(set(expiries))
