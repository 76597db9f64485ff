"""`define_bulk` with a list of rows."""

import asyncio
import threading

import pytest

from carpool.migrations import DELETE
from tests.migrations.helpers import failure, unhurried


@pytest.fixture(params=["sqlite", "postgres"])
def some_db(request):
    return request.getfixturevalue(request.param)


def increment_all(ctx, rows):
    return [{"n": row["n"] + 1} for row in rows]


@pytest.mark.parametrize("external", [False, True])
def test_each_result_goes_to_its_row(db, migrations, external):
    db.items(30)

    @migrations.define_bulk("m", "items", external=external, initial_batch_size=7)
    def thirds(ctx, rows):
        keys = (row[db.key] for row in rows)
        return ([{"n": key}, None, DELETE][key % 3] for key in keys)

    (status,) = migrations.run_sync()
    assert db.column() == [0 if key % 3 else key for key in range(1, 31) if key % 3 != 2]
    assert status.state == "done"


@pytest.mark.parametrize("options", [{}, {"external": True}, {"external": True, "parallelize": 3}])
def test_no_call_is_larger_than_max_size_or_empty(some_db, options):
    some_db.items(100)
    migrations, sizes = unhurried(some_db.url), []

    @migrations.define_bulk("m", "items", max_size=8, where="id > 40", **options)
    async def count(ctx, rows):
        sizes.append(len(rows))
        await asyncio.sleep(0)
        return increment_all(ctx, rows)

    migrations.run_sync()
    assert (max(sizes), sum(sizes), 0 in sizes) == (8, 60, False)
    assert some_db.column() == [0] * 40 + [1] * 60


def test_plain_calls_run_at_once_on_threads(sqlite):
    sqlite.items(12)
    migrations, all_there = unhurried(sqlite.url), threading.Barrier(3, timeout=60)

    @migrations.define_bulk(
        "m", "items", max_size=4, external=True, parallelize=3, initial_batch_size=12
    )
    def meet(ctx, rows):
        all_there.wait()
        return increment_all(ctx, rows)

    migrations.run_sync()
    assert sqlite.column() == [1] * 12


def test_ctx_reads_and_writes(some_db):
    some_db.items(10)
    some_db.items(10, "others", m=lambda key: 10 * key)
    migrations = unhurried(some_db.url)

    @migrations.define_bulk("m", "items", initial_batch_size=4)
    async def move(ctx, rows):
        others = await asyncio.gather(*(ctx.get("others", row["id"]) for row in rows))
        await asyncio.gather(*(ctx.delete("others", row["id"]) for row in rows))
        return [{"n": other["m"]} for other in others]

    migrations.run_sync()
    assert (some_db.column(), some_db.rows("others")) == ([*range(10, 101, 10)], [])


def reverse_in_place(ctx, rows):
    rows.reverse()
    return increment_all(ctx, rows)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda ctx, rows: increment_all(ctx, rows)[1:], "4 results for 5 rows"),
        (lambda ctx, rows: [*increment_all(ctx, rows), None], "6 results for 5 rows"),
        (lambda ctx, rows: None, "must return a list"),
        (lambda ctx, rows: {"n": 1}, "must return a list"),
        (lambda ctx, rows: [1] * len(rows), "must return a dict"),
        (reverse_in_place, "reordered or resized"),
    ],
)
def test_results_that_do_not_line_up_write_nothing(sqlite, fn, message):
    sqlite.items(5)
    migrations = unhurried(sqlite.url)
    migrations.define_bulk("m", "items", skip_on=Exception)(fn)
    failure(migrations, match=message)
    assert sqlite.column() == [0] * 5


def test_a_returned_exception_is_its_rows_error(some_db):
    some_db.items(9)
    migrations = unhurried(some_db.url)

    @migrations.define_bulk("m", "items")
    def all_but_one(ctx, rows):
        return [KeyError("no") if row["id"] == 6 else {"n": 1} for row in rows]

    assert failure(migrations, match="KeyError").key == 6
    assert some_db.column()[5:] == [0] * 4


@pytest.mark.parametrize("external", [False, True])
def test_a_call_that_raises_is_halved_and_its_edits_are_forgotten(some_db, external):
    some_db.items(64)
    migrations, calls = unhurried(some_db.url), []

    @migrations.define_bulk("m", "items", skip_on=KeyError, external=external)
    def edit(ctx, rows):
        calls.append(len(rows))
        for row in rows:
            row["n"] += 1
            if row["id"] in (20, 51):
                raise KeyError("no")
        return rows

    (status,) = migrations.run_sync(check=False)
    assert (status.state, status.skipped) == ("partial", 2)
    assert some_db.column() == [int(key not in (20, 51)) for key in range(1, 65)]
    assert len(calls) < 64


def test_a_row_that_changes_while_it_is_archived_is_archived_again(some_db):
    some_db.items(10)
    migrations, archive = unhurried(some_db.url), {}

    @migrations.define_bulk("m", "items", external=True)
    def move(ctx, rows):
        if not archive:
            some_db.add("items", "n", 7, id=3)
        archive.update({row["id"]: row["n"] for row in rows})
        return [DELETE] * len(rows)

    migrations.run_sync()
    assert (some_db.rows("items"), archive) == ([], dict.fromkeys(range(1, 11), 0) | {3: 7})


@pytest.mark.parametrize("max_size", [0, -1, 1.5, "8", True])
def test_max_size_is_checked(sqlite, max_size):
    with pytest.raises((TypeError, ValueError), match="max_size"):
        unhurried(sqlite.url).define_bulk("m", "items", max_size=max_size)
