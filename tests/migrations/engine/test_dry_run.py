"""Dry runs of every batch, and of a series."""

from carpool.migrations import Limits, Migrations, Status
from tests.migrations.helpers import AMPLE, counting, failure, increment, logic, unhurried


def test_a_dry_run_of_every_batch(db, migrations):
    db.items(50)

    @migrations.define("m", "items")
    def fragile(ctx, row):
        return {"n": 1 // (row[db.key] % 15 != 0)}

    seen = []
    (status,) = migrations.run_sync(dry_run="all", fixed_batch_size=10, on_batch=seen.append)
    assert (seen[-1].processed, seen[-1].total, len(seen)) == (50, 50, status.batches)
    assert (status.processed, status.changed, status.skipped) == (50, 47, 3)
    assert [(row.key, row.error.partition(":")[0]) for row in status.failures] == [
        (15, "ZeroDivisionError"),
        (30, "ZeroDivisionError"),
        (45, "ZeroDivisionError"),
    ]
    assert [(change.key, change.before["n"]) for change in status.preview] == [
        (key, 0) for key in range(1, 51) if key % 15
    ]
    assert (db.column(), db.tables()) == ([0] * 50, {"items"})
    assert migrations.status_sync() == [Status(name="m")]


def test_a_dry_run_of_every_batch_keeps_a_thousand_changes_and_failures(sqlite):
    sqlite.items(2200)
    migrations = unhurried(sqlite.url)
    migrations.define("m", "items")(lambda ctx, row: {"n": 1 // (row["id"] % 2)})
    (status,) = migrations.run_sync(dry_run="all")
    assert (status.changed, status.skipped) == (1100, 1100)
    assert len(status.preview) == len(status.failures) == 1000


def test_a_preview_is_bounded_by_its_bytes(sqlite):
    sqlite.items(40, body=lambda key: "x" * 2**20)
    (status,) = counting(sqlite.url).run_sync(dry_run="all")
    assert status.changed == 40
    assert 1 <= len(status.preview) <= 40
    assert sum(len(change.before.get("body", "")) for change in status.preview) <= 17 * 2**20


@logic
def test_a_dry_run_of_every_batch_lists_rows_that_cannot_fit(db):
    db.items(9, body=lambda key: "x" * (5000 if key in (4, 9) else 1))
    (status,) = counting(db.url, limits=Limits(bytes_read=2000, time=AMPLE)).run_sync(dry_run="all")
    assert (status.processed, status.changed) == (9, 7)
    assert [row.key for row in status.failures] == [4, 9]
    assert "bytes_read" in status.failures[0].error


@logic
def test_a_dry_run_of_a_partial_migration_tries_its_skipped_rows(db, migrations):
    db.items(9)
    bad = {2, 7}
    migrations.define("m", "items", skip_on=ZeroDivisionError)(
        lambda ctx, row: {"n": 1 // (row[db.key] not in bad)}
    )
    before = migrations.run_sync(check=False)
    bad.remove(7)
    (status,) = migrations.run_sync(dry_run="all")
    assert ([c.key for c in status.preview], [row.key for row in status.failures]) == ([7], [2])
    assert migrations.status_sync() == before


def test_a_dry_run_says_that_a_migration_lacked_the_changes_before_it(sqlite):
    sqlite.items(3)
    migrations = Migrations(sqlite.url)
    migrations.define("first", "items")(increment)
    migrations.define("second", "items")(increment)
    migrations.define("third", "items")(lambda ctx, row: {"n": 10 // row["n"]})
    error = failure(
        migrations, dry_run=True, match="third ran without the changes of first, second"
    )
    first, second, third = error.statuses
    assert "without" not in first.note
    assert second.note.endswith("without the changes of first")
    assert third.error == str(error)
    migrations.run_sync("first", "second")
    assert "without" not in migrations.run_sync(dry_run=True)[2].note
