"""State that was written in format 2 reads as it did then, and resumes."""

from pathlib import Path

import pytest

from carpool.migrations import SkippedRow
from tests.migrations import dumps
from tests.migrations.format_1.scenarios import TABLES
from tests.migrations.format_2 import scenarios

HERE = Path(__file__).parent
ONCE = [1] * scenarios.ROWS


@pytest.fixture(params=["sqlite", "postgres", "mongo", "mysql", "mariadb"])
def store(request):
    return request.param


@pytest.fixture
def db(request, store):
    db = request.getfixturevalue(store)
    dumps.restore(db, store, HERE)
    return db


@pytest.fixture
def migrations(db):
    return scenarios.define(db, mended=True)


def test_reading_gives_what_it_gave_and_writes_nothing(db, store, migrations):
    dumps.assert_reads_as_it_did(db, migrations, dumps.read_report(store, HERE))
    bad = [SkippedRow(key, "ValueError: a bad row") for key in scenarios.BAD]
    assert migrations.skipped_sync("partial") == migrations.skipped_sync("accepted") == bad
    assert [row.key for row in migrations.skipped_sync("verifying")] == [3]


def test_every_migration_resumes(db, migrations, caplog):
    db.add("verifying", "n", **{db.key: 3})
    statuses = migrations.run_sync()
    assert {(status.state, status.processed) for status in statuses} == {("done", scenarios.ROWS)}
    for table in *TABLES, "partial", "verifying", "paused":
        assert db.column(table=table) == ONCE
    assert [row[db.key] for row in db.rows("accepted") if not row["n"]] == scenarios.BAD
    assert (db.rows("purged"), caplog.text) == ([], "")


def test_cursors_stay_valid(db, store, migrations):
    reported = dumps.read_report(store, HERE)
    for name in "failed", "ranged", "collated", "updated", "partial":
        assert migrations.run_sync(name, cursor=reported[name]["cursor"])[0].state == "done"
        assert db.column(table=name) == ONCE
