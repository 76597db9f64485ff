"""Steps: batches that another system carries out."""

import pytest

from carpool.migrations import LimitExceededError, Migrations, Progress
from tests.migrations.helpers import failure, logic, stop_after, unhurried


def paging(migrations, weights, *, limit=100, calls=None):
    calls = [] if calls is None else calls

    @migrations.step("m", limits={"bytes": limit, "rows": 1000}, initial_batch_size=4)
    async def page(cursor, size):
        start = cursor["next"] if cursor else 0
        taken = weights[start : start + size]
        if sum(taken) > limit:
            raise LimitExceededError("bytes")
        calls.extend(range(start, start + len(taken)))
        end = start + len(taken)
        usage = {"bytes": sum(taken), "rows": len(taken), "unlimited": 1}
        return Progress({"next": end}, len(taken), end == len(weights), usage)

    return calls


def test_a_step_adapts_halves_and_resumes(migrations):
    calls = paging(migrations, [1] * 100 + [40] * 6 + [1] * 200)
    (status,) = migrations.run_sync(**stop_after(2))
    assert (status.state, status.processed, status.batch_size) == ("cancelled", 54, 50)
    (status,) = migrations.run_sync()
    assert calls == list(range(306))
    assert (status.state, status.processed, status.limiting) == ("done", 306, "bytes")
    history = migrations.history_sync("m")
    failed = (history["outcome"] == "limit").nonzero()[0]
    assert status.retries == len(failed) > 0
    assert list(history["size"][failed + 1]) == list(history["size"][failed] // 2)
    assert history["bytes"].sum() == 540
    assert history["usage_rows"].sum() == history["rows"].sum() == 306
    assert history["time"].min() > 0


@logic
def test_an_item_that_cannot_fit(migrations):
    paging(migrations, [1, 1, 500, 1])
    error = failure(migrations, match="cursor {'next': 2}.*bytes limit")
    assert (error.key, error.status.processed) == ({"next": 2}, 2)


@logic
def test_a_step_starts_from_a_cursor(migrations):
    calls = paging(migrations, [1] * 10)
    (status,) = migrations.run_sync(**stop_after(1))
    migrations.run_sync()
    migrations.run_sync("m", cursor=status.cursor)
    assert calls == [*range(10), *range(4, 10)]


@logic
def test_a_dry_run_skips_a_step_and_says_so(db, migrations, caplog):
    calls = paging(migrations, [1])
    (status,) = migrations.run_sync(dry_run=True)
    assert (calls, status.state, db.tables()) == ([], "not_started", set())
    assert "skipped" in status.note
    assert "skipped" in caplog.text


def test_no_transaction_is_open_during_a_step(db, migrations):
    db.items(1)
    migrations.step("m")(lambda cursor, size: db.add("items", "n") or Progress(None, 1, True))
    migrations.run_sync()
    assert db.column() == [1]


def test_losing_our_own_connection_does_not_repeat_a_step(server_db):
    migrations, calls = unhurried(server_db.url), []

    @migrations.step("m")
    async def step(cursor, size):
        calls.append(cursor)
        server_db.kill_connections()
        return Progress(len(calls), 1, cursor == 1)

    assert migrations.run_sync()[0].processed == 2
    assert calls == [None, 1]


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        (lambda cursor, size: None, "must return a Progress"),
        (lambda cursor, size: Progress({1}, 1, False), "must be a JSON value"),
        (lambda cursor, size: Progress(cursor, 0, False), "never end"),
        (lambda cursor, size: Progress(1, 1, False, {"time": -1}), "negative"),
        (lambda cursor, size: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_step_that_goes_wrong(sqlite, step, complaint):
    migrations = Migrations(sqlite.url)
    migrations.step("m")(step)
    assert failure(migrations, match=complaint).status.batches == 0
