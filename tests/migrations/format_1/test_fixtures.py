"""State that was written in format 1 reads as it did then, and resumes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from carpool.migrations import Migrations, Range, SetupError
from tests.migrations import dumps
from tests.migrations.format_1 import scenarios
from tests.migrations.helpers import increment, stop_after

HERE = Path(__file__).parent


@pytest.fixture(params=["sqlite", "postgres", "mongo"])
def store(request):
    return request.param


@pytest.fixture
def db(request, store):
    db = request.getfixturevalue(store)
    dumps.restore(db, store, HERE)
    return db


@pytest.fixture
def reported(store):
    """Each migration's status and history, as the release that wrote them gave them."""
    return dumps.read_report(store, HERE)


@pytest.fixture
def migrations(db):
    return scenarios.define(db, mended=True)


def records(db):
    """Each migration's record, and everything else that is stored under its name."""
    stored = {row["name"]: [row] for row in db.rows("carpool_migrations")}
    for table in sorted(db.tables()):
        if table.startswith("carpool_") and table != "carpool_migrations":
            for row in sorted(db.rows(table), key=str):
                stored[row["name"]].append(row)
    return stored


def test_reading_gives_what_it_gave_and_writes_nothing(db, migrations, reported):
    dumps.assert_reads_as_it_did(db, migrations, reported)


def test_only_a_run_writes(db, migrations):
    before = dumps.contents(db)
    migrations.run_sync(dry_run=True)
    migrations.run_sync("finished")
    migrations.require_done_sync("finished")
    assert migrations.skipped_sync("failed") == []
    assert dumps.contents(db) == before


def test_every_migration_resumes(db, migrations):
    statuses = migrations.run_sync()
    assert {(status.state, status.processed) for status in statuses} == {("done", scenarios.ROWS)}
    for table in scenarios.TABLES:
        assert db.column(table=table) == [1] * scenarios.ROWS


@pytest.mark.parametrize("store", ["postgres", "mongo"])
def test_shards_resume_as_shards(db, migrations):
    with ThreadPoolExecutor(3) as threads:
        (status,) = migrations.run_sync("sharded", shards=3, executor=threads)
    assert (status.processed, db.column(table="sharded")) == (scenarios.ROWS, [1] * scenarios.ROWS)


def test_cursors_stay_valid(db, migrations, reported):
    cursors = {name: then["cursor"] for name, then in reported.items() if then["state"] != "done"}
    for name, cursor in cursors.items():
        if cursor is not None:
            (status,) = migrations.run_sync(name, cursor=cursor)
            assert status.state == "done"
            assert name == "remote" or db.column(table=name) == [1] * scenarios.ROWS


def test_a_run_upgrades_only_its_own_migration(db, migrations, reported):
    before = records(db)
    (status,) = migrations.run_sync("ranged", fixed_batch_size=5, **stop_after(5))
    after = records(db)
    assert (
        before.pop("ranged")[0]["format_version"],
        after.pop("ranged")[0]["format_version"],
    ) == (1, 3)
    assert after == before
    assert str(status.started_at) == reported["ranged"]["started_at"]
    assert status.processed == reported["ranged"]["processed"] + 5
    # A cursor of the old format still fits the upgraded state.
    assert migrations.run_sync("ranged", cursor=reported["ranged"]["cursor"])[0].state == "done"


def test_an_edit_since_format_1_is_refused_and_upgrades_nothing(db):
    before, edited = dumps.contents(db), Migrations(db.url)
    edited.define("ranged", "ranged", ranges=Range("by_rank"))(increment)
    edited.define("finished", "failed")(increment)
    for name, why in ("ranged", "reset"), ("finished", "ran on the table 'finished'"):
        with pytest.raises(SetupError, match=why):
            edited.run_sync(name)
    assert dumps.contents(db) == before


@pytest.mark.posix
def test_an_upgrade_survives_kill_9_at_every_step(db, migrations, reported):
    before, command = records(db), [sys.executable, "-m", f"{__package__}.killed", db.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=HERE.parents[2], **pipes) as killer:
        for steps in range(1, 50):
            print(steps, file=killer.stdin, flush=True)
            assert killer.stdout.readline() == "-9\n"
            if records(db) != before:
                break
            assert dumps.report(migrations)["ranged"]["cursor"] == reported["ranged"]["cursor"]
    assert steps > 5
    assert records(db)["ranged"][0]["format_version"] == 3
    assert migrations.run_sync("ranged")[0].processed == scenarios.ROWS
    assert db.column(table="ranged") == [1] * scenarios.ROWS
