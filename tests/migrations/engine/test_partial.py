"""Runs that skip rows or fail `verify`, and how they are finished."""

import datetime
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from bson import ObjectId

from carpool.migrations import MigrationIncompleteError, Migrations, Range, SetupError, SkippedRow
from tests.migrations.helpers import (
    failure,
    increment,
    logic,
    losing_commits,
    stop_after,
    unhurried,
)


class Picky:
    """Adds one to each row whose key is not in `bad`, and lists the keys that it is called for."""

    def __init__(self, db, bad, **options):
        self.bad, self.calls, self._key = set(bad), [], db.key
        self.migrations = unhurried(db.url)
        self.migrations.define("m", "items", skip_on=ValueError, **options)(self.handle)

    def handle(self, ctx, row):
        self.calls.append(key := row[self._key])
        if key in self.bad:
            raise ValueError(f"no good: {key}")
        return increment(ctx, row)

    def run(self, **options):
        self.calls.clear()
        return self.migrations.run_sync("m", **{"check": False} | options)[0]

    def listed(self):
        return [row.key for row in self.migrations.skipped_sync("m")]


def test_a_run_that_skipped_rows_is_partial_until_they_are_mended(db):
    db.items(20)
    picky = Picky(db, {3, 11, 20})
    picky.migrations.define("after", "items")(increment)
    with pytest.raises(MigrationIncompleteError, match=r"3 rows.*accept_skipped") as caught:
        picky.migrations.run_sync(fixed_batch_size=6)
    status, after = caught.value.statuses
    assert (status.state, status.processed, status.changed, status.skipped) == (
        "partial",
        20,
        17,
        3,
    )
    assert (status.finished_at, after.state) == (None, "not_started")
    assert Migrations(db.url).skipped_sync("m") == [
        SkippedRow(key, f"ValueError: no good: {key}") for key in (3, 11, 20)
    ]
    with pytest.raises(MigrationIncompleteError, match="m is partial"):
        picky.migrations.require_done_sync("m")

    picky.bad = {11}
    assert (picky.run(fixed_batch_size=2).state, picky.listed()) == ("partial", [11])
    assert picky.calls == [3, 11, 20]
    picky.bad = set()
    status = picky.run()
    assert (status.state, status.processed, status.changed, status.skipped) == ("done", 20, 20, 0)
    assert (picky.calls, db.column()) == ([11], [1] * 20)


def test_accepting_the_skipped_rows(db):
    db.items(5)
    picky = Picky(db, {2})
    picky.run()
    status = picky.run(accept_skipped=True)
    assert (status.state, status.skipped, picky.calls) == ("done", 1, [])
    assert status.finished_at is not None
    assert (picky.run(), picky.calls, picky.listed()) == (status, [], [2])
    assert picky.run(reset=True).state == "partial"


def test_a_run_that_is_stopped_accepts_nothing(sqlite):
    sqlite.items(6)
    picky = Picky(sqlite, {2})
    assert picky.run(accept_skipped=True, fixed_batch_size=3, **stop_after(1)).state == "cancelled"
    assert picky.run().state == "partial"


@logic
def test_one_more_than_max_skipped_fails_at_that_row(db):
    db.items(30)
    picky = Picky(db, {4, 5, 17, 25}, max_skipped=2)
    error = failure(picky.migrations, match=r"(?s)= 17: ValueError: no good.*max_skipped=2")
    assert (error.key, error.status.processed, picky.listed()) == (17, 16, [4, 5])
    # Rows that are mended make room before the scan goes on.
    picky.bad -= {4, 5}
    assert (picky.run().state, picky.listed()) == ("partial", [17, 25])
    assert db.column() == [int(key not in (17, 25)) for key in range(1, 31)]


@logic
def test_a_cursor_does_not_lose_the_skipped_rows(db):
    db.items(10)
    picky = Picky(db, {2})
    cursor = picky.run(fixed_batch_size=5, **stop_after(1)).cursor
    assert (picky.run(cursor=cursor).state, picky.listed()) == ("partial", [2])


def test_skipped_rows_of_several_ranges(db):
    db.items(12, rank=lambda key: key % 3)
    db.index("items", "by_rank", "rank")
    ranges = [Range("by_rank", eq={"rank": 2}), Range("by_rank", lt=2)]
    picky = Picky(db, {1, 3, 5, 8}, ranges=ranges)
    picky.run()
    assert picky.listed() == [5, 8, 3, 1]
    picky.bad = set()
    assert (picky.run().state, db.column()) == ("done", [1] * 12)


def test_skipped_rows_of_shards(server_db):
    server_db.items(30)
    picky = Picky(server_db, {1, 15, 30})
    with ThreadPoolExecutor(3) as threads:
        assert picky.run(shards=3, executor=threads).skipped == 3
        picky.bad = set()
        assert picky.run(shards=3, executor=threads).state == "done"
    assert server_db.column() == [1] * 30


@pytest.mark.parametrize("landed", [False, True])
def test_each_skipped_row_is_mended_once_though_commits_are_lost(server_db, monkeypatch, landed):
    server_db.items(12)
    picky = Picky(server_db, range(1, 13))
    losing_commits(server_db, monkeypatch, landed=landed)
    assert picky.run(fixed_batch_size=3).skipped == 12
    picky.bad = {5}
    assert (picky.run(fixed_batch_size=3).changed, picky.listed()) == (11, [5])
    assert server_db.column() == [int(key != 5) for key in range(1, 13)]


def failing_everywhere(db):
    migrations = unhurried(db.url)
    migrations.define("m", "items", skip_on=ZeroDivisionError)(lambda ctx, row: 1 / 0)
    migrations.run_sync(check=False)
    return [row.key for row in Migrations(db.url).skipped_sync("m")]


def test_skipped_keys_keep_their_types_on_postgres(postgres):
    key = (
        uuid.UUID(int=7),
        b"\0\xff",
        Decimal("1.50"),
        datetime.datetime(2024, 2, 29, 1, 2, 3, 4, datetime.UTC),
        datetime.date(2024, 2, 29),
        "x" * 1000,
    )
    postgres.sql(
        "CREATE TABLE items (a uuid, b bytea, c numeric, d timestamptz, e date, f text, "
        "PRIMARY KEY (a, b, c, d, e, f))"
    )
    postgres.sql("INSERT INTO items VALUES (%s, %s, %s, %s, %s, %s)", key)
    assert failing_everywhere(postgres) == [key]


def test_skipped_keys_keep_their_types_on_mongodb(mongo):
    keys = [2**40, "a", {"shop": 1, "order": ObjectId("1" * 24)}, uuid.UUID(int=7), ObjectId()]
    mongo.create("items", [{"_id": key} for key in keys])
    assert failing_everywhere(mongo) == keys


def verified(db, kind, *, idempotent):
    migrations = unhurried(db.url)
    options = {"verify": db.where_at_least("n", 1), "idempotent": idempotent}
    if kind == "update":
        migrations.update("m", "items", set=db.set_increment("n"), **options)
    else:
        migrations.define("m", "items", **options)(increment)
    return migrations


def old_code(db):
    """After the first batch, it undoes a row behind the cursor and inserts one past the end."""

    def on_batch(status):
        if status.batches == 1:
            db.add("items", "n", -1, **{db.key: 2})
            db.insert("items", [{db.key: 99, "n": 0}])

    return {"fixed_batch_size": 4, "on_batch": on_batch, "check": False}


@logic
@pytest.mark.parametrize("kind", ["define", "update"])
def test_verify_has_an_idempotent_migration_handle_what_it_missed(db, kind):
    db.items(10)
    (status,) = verified(db, kind, idempotent=True).run_sync(**old_code(db))
    assert (status.state, status.processed, status.changed) == ("done", 10, 12)
    assert db.column() == [1] * 11


@logic
@pytest.mark.parametrize("kind", ["define", "update"])
def test_verify_only_checks_a_migration_that_is_not_idempotent(db, kind):
    db.items(10)
    migrations = verified(db, kind, idempotent=False)
    assert migrations.run_sync(**old_code(db))[0].state == "partial"
    assert [row.key for row in migrations.skipped_sync("m")] == [2, 99]
    db.add("items", "n", **{db.key: 2})
    assert migrations.run_sync(check=False)[0].skipped == 1
    assert db.column() == [1] * 10 + [0]
    db.add("items", "n", **{db.key: 99})
    assert migrations.run_sync()[0].state == "done"


@logic
def test_a_migration_is_not_done_before_its_verification_and_resumes_it(db):
    db.items(8)
    migrations = verified(db, "define", idempotent=False)
    for batches in 2, 3:
        (status,) = migrations.run_sync(fixed_batch_size=4, **stop_after(batches))
        assert (status.state, status.processed) == ("cancelled", 8)
    (status,) = migrations.run_sync(fixed_batch_size=4)
    assert (status.state, status.batches, db.column()) == ("done", 4, [1] * 8)


@logic
def test_a_row_is_listed_once_and_not_handled_by_the_verification(db):
    db.items(6)
    picky = Picky(db, {3}, verify=db.where_at_least("n", 1), idempotent=True)
    assert (picky.run().skipped, picky.calls.count(3)) == (1, 1)
    assert picky.migrations.skipped_sync("m")[0].error == "ValueError: no good: 3"


@logic
def test_editing_verify_checks_every_row_again(db):
    db.items(6, rank=abs)

    def run(verify):
        picky = Picky(db, (), verify=verify)
        return picky.run().state, picky.listed()

    assert run(db.where_at_least("rank", 2)) == ("partial", [1])
    assert run(db.where_at_least("rank", 4)) == ("partial", [1, 2, 3])
    assert run(None) == ("done", [])
    assert db.column() == [1] * 6


@logic
def test_a_partial_migration_is_refused_once_it_selects_other_rows(db):
    db.items(6, rank=abs)
    Picky(db, {5}, where=db.where_at_least("rank", 4)).run()
    with pytest.raises(SetupError, match="where"):
        Picky(db, ()).run()
