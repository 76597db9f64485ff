"""The contract for `define` and `update`: which rows are visited, and what is written."""

import pytest

from carpool.migrations import DELETE, UNSET, Limits, Migrations, Range
from tests.migrations.helpers import AMPLE, failure, increment, logic, stop_after


def test_patches_deletes_and_untouched_rows(db, migrations):
    db.items(300, note=str)

    @migrations.define("thirds", "items")
    def thirds(ctx, row):
        row["note"] = "an edit that is not returned"
        return [{"n": 7}, DELETE, None][row[db.key] % 3]

    (status,) = migrations.run_sync()
    assert db.rows("items") == [
        {db.key: key, "n": 0 if key % 3 else 7, "note": str(key)}
        for key in range(1, 301)
        if key % 3 != 1
    ]
    assert (status.state, status.processed, status.changed) == ("done", 300, 200)
    assert status.started_at <= status.finished_at
    assert thirds(None, {db.key: 3}) == {"n": 7}


def test_an_empty_table_is_done_at_once(db, migrations):
    db.items(1)
    migrations.define("empty it", "items")(lambda ctx, row: DELETE)
    migrations.define("nothing left", "items")(increment)
    _, status = migrations.run_sync()
    assert (status.state, status.processed, status.batches) == ("done", 0, 0)


def test_the_whole_row_may_be_returned(db, migrations):
    db.items(5, note=str)

    @migrations.define("m", "items")
    async def whole(ctx, row):
        row["n"] += 1
        return row

    migrations.run_sync()
    assert db.rows("items") == [{db.key: k, "n": 1, "note": str(k)} for k in range(1, 6)]


@logic
def test_one_dict_may_be_returned_again_and_again(db, migrations):
    db.items(5)
    patch = {}

    @migrations.define("m", "items")
    def reuse(ctx, row):
        patch["n"] = row[db.key]
        return patch

    migrations.run_sync()
    assert db.column() == [1, 2, 3, 4, 5]


def test_none_and_unset_clear_a_value(db, migrations):
    db.items(2)
    migrations.define("m", "items")(lambda ctx, row: {"n": None if row[db.key] == 1 else UNSET})
    migrations.run_sync()
    assert [row.get("n") for row in db.rows("items")] == [None, None]


def test_columns_narrows_the_row_but_not_the_patch(db, migrations):
    db.items(3, note=str, other=str)
    seen = []
    migrations.define("m", "items", columns=["note"])(lambda ctx, row: seen.append(row) or {"n": 4})
    migrations.run_sync()
    assert seen == [{db.key: key, "note": str(key)} for key in (1, 2, 3)]
    assert db.column() == [4] * 3


@pytest.mark.parametrize("kind", ["define", "update"])
def test_where_selects_within_each_window(db, migrations, kind):
    db.items(100, rank=lambda key: key)
    where = db.where_at_least("rank", 98)
    if kind == "define":
        migrations.define("m", "items", where=where)(increment)
    else:
        migrations.update("m", "items", set=db.set_increment("n"), where=where)
    (status,) = migrations.run_sync(fixed_batch_size=10)
    assert db.column() == [0] * 97 + [1] * 3
    assert (status.processed, status.changed, status.batches) == (100, 3, 10)


def test_update_resumes_and_meters_rows_and_time(db, migrations):
    db.items(500)
    migrations.update(
        "m", "items", set=db.set_increment("n"), limits=Limits(rows_written=60, time=AMPLE)
    )
    (status,) = migrations.run_sync(**stop_after(2))
    assert sum(db.column()) == status.processed < 500
    migrations.run_sync()
    assert db.column() == [1] * 500
    history = migrations.history_sync("m")
    assert history.dtype.names == (
        "size",
        "rows",
        "rows_read",
        "rows_written",
        "time",
        "lock_time",
        "outcome",
    )
    assert history["outcome"][0] == "limit"


@logic
@pytest.mark.parametrize("returned", [7, "n", [("n", 1)], True, UNSET])
def test_a_result_that_is_no_patch_names_its_row(db, migrations, returned):
    db.items(3)
    migrations.define("m", "items")(lambda ctx, row: returned if row[db.key] == 2 else None)
    assert failure(migrations, match="must return a dict").key == 2


def test_changing_the_key_is_refused(db, migrations):
    db.items(3)
    migrations.define("m", "items", idempotent=True)(lambda ctx, row: {db.key: row[db.key] + 10})
    assert failure(migrations, match="primary key must not change").key == 1
    assert db.column(db.key) == [1, 2, 3]


def test_an_error_keeps_earlier_batches_and_names_the_row(db, migrations):
    db.items(50)
    broken = [25]

    @migrations.define("m", "items")
    def fragile(ctx, row):
        if row[db.key] in broken:
            raise ZeroDivisionError("no luck")
        return increment(ctx, row)

    error = failure(migrations, fixed_batch_size=10)
    assert str(error).startswith(f"m stopped at items.{db.key} = 25: ZeroDivisionError: no luck")
    assert "20 rows are done" in str(error)
    assert (error.key, error.status.state, error.status.processed) == (25, "failed", 20)
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert error.__cause__.__traceback__.tb_next.tb_frame.f_code.co_name == "fragile"
    assert db.column() == [1] * 20 + [0] * 30
    assert migrations.status_sync("m") == [error.status]

    broken.clear()
    (status,) = migrations.run_sync()
    assert (status.state, status.error) == ("done", None)
    assert db.column() == [1] * 50


def test_a_bulk_write_that_fails_is_replayed_to_name_the_row(db, migrations):
    db.items(40, slot=lambda key: key)
    db.index("items", "one_each", "slot", unique=True)
    migrations.define("m", "items")(
        lambda _, row: {"slot": 40 if row[db.key] == 17 else -row["slot"]}
    )
    assert failure(migrations).key == 17
    assert db.column("slot") == list(range(1, 41))


def test_writes_that_only_work_in_order_succeed(db, migrations):
    db.items(30, slot=lambda key: key)
    db.index("items", "one_each", "slot", unique=True)

    # Each row takes the slot that the row before it has just left, with patches of two shapes.
    @migrations.define("m", "items")
    def shift(ctx, row):
        return {"slot": row["slot"] - 1} | ({"n": 1} if row[db.key] % 2 else {})

    migrations.run_sync()
    assert db.column("slot") == list(range(30))
    assert db.column() == [1, 0] * 15


def test_inserts_do_not_keep_it_going(db, migrations):
    db.items(30)
    migrations.define("m", "items")(increment)

    def insert_more(status):
        first = 100 * status.batches
        db.insert("items", [{db.key: key, "n": 0} for key in range(first, first + 20)])

    migrations.run_sync(fixed_batch_size=10, **stop_after(1))
    (status,) = migrations.run_sync(fixed_batch_size=10, on_batch=insert_more)
    assert (status.processed, status.batches) == (30, 3)


def test_deleting_passed_rows_does_not_shift_the_cursor(db, migrations):
    db.items(50)
    seen = []
    migrations.define("m", "items")(lambda ctx, row: seen.append(row[db.key]) or DELETE)
    migrations.run_sync(fixed_batch_size=7)
    assert (seen, db.rows("items")) == (list(range(1, 51)), [])


@pytest.fixture
def indexed(db):
    db.items(60, a=lambda key: key % 3, b=lambda key: None if key % 10 == 0 else key % 5)
    db.index("items", "by_a_b", "a", "b")
    db.index("items", "by_b", "b")
    return db


def test_ranges_run_in_order_and_share_no_row(indexed, migrations):
    seen, indexes = [], []
    ranges = [
        Range("by_a_b", eq={"a": 2}, gte=3),
        Range("by_b", gt=2),
        Range("by_b", eq={"b": None}),
    ]
    migrations.define("m", "items", ranges=ranges)(
        lambda _, row: seen.append(row) or increment(_, row)
    )
    (status,) = migrations.run_sync(
        fixed_batch_size=5, on_batch=lambda s: indexes.append(s.range_index)
    )

    def first_range(row):
        return 2 if row["b"] is None else 0 if row["a"] == 2 else 1

    wanted = [row["b"] is None or row["b"] >= 3 for row in indexed.rows("items")]
    assert indexed.column() == wanted
    assert list(map(first_range, seen)) == sorted(map(first_range, seen))
    assert status.processed == status.changed == sum(wanted)
    assert indexes == sorted(indexes)
    assert status.range_index == 2


def test_update_over_overlapping_ranges(indexed, migrations):
    ranges = [Range("by_a_b", eq={"a": 2}), Range("by_b", lt=2)]
    migrations.update("m", "items", set=indexed.set_increment("n"), ranges=ranges, idempotent=True)
    (status,) = migrations.run_sync(fixed_batch_size=7)
    wanted = [row["a"] == 2 or row["b"] in (0, 1) for row in indexed.rows("items")]
    assert indexed.column() == wanted
    assert status.processed == status.changed == sum(wanted)


TWO_RANGES = [Range("by_b", eq={"b": 1}), Range("by_a_b", gte=5)]


@pytest.mark.parametrize(
    ("patch", "complaint"),
    [({"b": 4}, "scan is ordered by"), ({"a": 9}, "into a later range")],
)
def test_a_patch_that_could_outrun_the_scan_needs_idempotent(indexed, patch, complaint):
    indexed.insert("items", [{indexed.key: 61, "n": 0, "a": 20, "b": 0}])
    before = indexed.rows("items")
    strict, lenient = Migrations(indexed.url), Migrations(indexed.url)
    strict.define("m", "items", ranges=TWO_RANGES, columns=["n"])(lambda ctx, row: patch)
    assert failure(strict, match=f"{complaint}.*idempotent=True").key == 1
    assert indexed.rows("items") == before

    lenient.define("m", "items", ranges=TWO_RANGES, idempotent=True)(lambda ctx, row: patch)
    assert lenient.run_sync()[0].state == "done"
    assert indexed.rows("items")[0] == before[0] | patch


def test_a_patch_that_leaves_the_row_behind_the_scan_is_allowed(indexed, migrations):
    migrations.define("m", "items", ranges=TWO_RANGES)(lambda ctx, row: {"a": -1, "b": row["b"]})
    migrations.run_sync()
    assert indexed.column("a").count(-1) == indexed.column("b").count(1) == 12


def test_an_insert_is_refused_only_within_the_bounds(db, migrations):
    db.create("items", [{db.key: key, "n": 0} for key in (10, 20, 30)])

    def copying(offset):
        async def copy(ctx, row):
            await ctx.insert("items", {db.key: row[db.key] + offset, "n": 5})

        return copy

    migrations.define("within", "items")(copying(1))
    migrations.define("beyond", "items")(copying(100))
    assert failure(migrations, "within", match="idempotent=True").key == 10
    migrations.run_sync("beyond")
    assert db.column(db.key) == [10, 20, 30, 110, 120, 130]


def test_the_error_of_a_write_is_not_laid_to_a_row_of_a_later_page(sql_db):
    sql_db.sql("CREATE TABLE items (id INTEGER PRIMARY KEY, n INTEGER CHECK (n <> 5))")
    sql_db.insert("items", [{"id": key, "n": 0} for key in range(1, 150)])
    # A page is a quarter of that.
    migrations = Migrations(sql_db.url, limits=Limits(time=None, rows_read=400))
    migrations.define("m", "items")(lambda ctx, row: {"n": row["id"]})
    assert failure(migrations, fixed_batch_size=200).key == 5
