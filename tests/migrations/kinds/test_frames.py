"""`define_bulk` with a data frame: matching its rows, and what is written."""

import asyncio
import math
import subprocess
import sys

import pytest

from carpool.migrations import DELETE, MigrationFailedError, SetupError
from tests.migrations.helpers import failure, unhurried

nw = pytest.importorskip("narwhals")


@pytest.fixture(params=["polars", "pandas", "pyarrow"])
def frame(request):
    pytest.importorskip(request.param)
    return request.param


def define(db, frame, edit, table="items", **options):
    """`edit` takes and returns a narwhals frame, and so serves for every library."""
    migrations = unhurried(db.url)

    @migrations.define_bulk("m", table, frame=frame, **options)
    def apply(ctx, native):
        assert type(native).__module__.startswith(frame)
        return edit(nw.from_native(native)).to_native()

    return migrations


def run(db, frame, edit, table="items", **options):
    (status,) = define(db, frame, edit, table, **options).run_sync("m", reset=True)
    return status


def test_rows_are_matched_by_key(db, frame):
    db.items(20, m=lambda key: key % 2)

    def edit(rows):
        other = rows.select(db.key, tenfold=nw.col(db.key) * 10).sort("tenfold", descending=True)
        joined = other.join(rows, on=db.key).filter(nw.col(db.key) > 4)
        return joined.with_columns(n=nw.col("tenfold") * nw.col("m")).drop("tenfold")

    assert run(db, frame, edit, initial_batch_size=3).changed == 8
    assert db.column() == [0] * 4 + [key * 10 * (key % 2) for key in range(5, 21)]


def test_only_cells_that_differ_are_written(sqlite, frame):
    sqlite.items(4, m=lambda key: key)
    sqlite.sql("CREATE TABLE log (id, name)")
    for name in "nm":
        sqlite.sql(
            f"CREATE TRIGGER {name} AFTER UPDATE OF {name} ON items "
            f"BEGIN INSERT INTO log VALUES (new.id, '{name}'); END"
        )
    run(sqlite, frame, lambda rows: rows.with_columns(n=nw.col("id") // 4, m=nw.col("m").clip(2)))
    assert sqlite.sql("SELECT * FROM log ORDER BY 1") == [(1, "m"), (4, "n")]


def test_a_key_of_several_columns(postgres, frame):
    postgres.sql("CREATE TABLE t (a uuid, b timestamptz, c numeric, n int, PRIMARY KEY (a, b, c))")
    postgres.sql(
        "INSERT INTO t SELECT md5((i % 2)::text)::uuid, '2020-01-01'::date + i % 3, i / 4.0, i "
        "FROM generate_series(1, 6) i"
    )
    run(postgres, frame, lambda rows: rows.sort("n").with_columns(n=nw.col("n") * -1), "t")
    assert postgres.sql("SELECT count(*) FROM t WHERE n = -4 * c") == [(6,)]


def test_a_column_that_was_not_read_is_written_whole(db, frame):
    db.items(3, m=lambda key: None if key == 2 else key)
    run(db, frame, lambda rows: rows.with_columns(n="m"), columns=["m"])
    assert db.column() == [1, None, 3]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows.drop("id"), "lacks the key's column 'id'"),
        (lambda rows: rows.with_columns(nw.col("id") + 1), "id = 6, which the function was not"),
        (lambda rows: rows.with_columns(nw.col("id").cast(nw.String)), "id = '1', which"),
        (lambda rows: nw.concat([rows, rows.tail(1)]), "more than one row with id = 5"),
        (lambda rows: rows.with_columns(nn="n"), "no column 'nn' .* Did you mean 'n'"),
        (lambda rows: rows.with_columns(nn="n").head(0), "no column 'nn'"),
    ],
)
def test_a_frame_that_does_not_line_up_writes_nothing(sqlite, frame, edit, message):
    sqlite.items(5)
    migrations = define(
        sqlite, frame, lambda rows: edit(rows.with_columns(n=nw.col("n") + 1)), skip_on=Exception
    )
    with pytest.raises((MigrationFailedError, SetupError), match=message):
        migrations.run_sync()
    assert sqlite.column() == [0] * 5


@pytest.mark.parametrize("returned", [None, {"n": 1}, 3])
def test_what_is_no_frame_is_refused(sqlite, frame, returned):
    sqlite.items(2)
    migrations = unhurried(sqlite.url)
    migrations.define_bulk("m", "items", frame=frame)(lambda ctx, rows: returned)
    failure(migrations, match="must return a data frame")


def test_keys_that_are_null_twice_are_refused(sqlite, frame):
    sqlite.sql("CREATE TABLE items (id TEXT PRIMARY KEY, n INTEGER)")
    sqlite.sql("INSERT INTO items VALUES (NULL, 1), (NULL, 2)")
    failure(define(sqlite, frame, lambda rows: rows.sort("n", descending=True)), match="NULL")
    assert sqlite.column() == [1, 2]


def test_an_integer_that_went_through_a_float_is_refused(sqlite, frame):
    sqlite.items(1, m=lambda key: 2**53 + 1)

    def edit(rows):
        return rows.with_columns(m=nw.lit(float(2**53)))

    failure(define(sqlite, frame, edit), match="may have lost digits")
    assert sqlite.column("m") == [2**53 + 1]


@pytest.mark.parametrize("options", [{}, {"external": True, "parallelize": 2, "max_size": 5}])
def test_a_frame_that_raises_is_halved(sqlite, frame, options):
    sqlite.items(16, text=lambda key: "x" if key == 11 else str(key))

    def parse(rows):
        return rows.with_columns(n=nw.col("text").cast(nw.Int64))

    (status,) = define(sqlite, frame, parse, skip_on=Exception, **options).run_sync(check=False)
    assert status.skipped == 1
    assert sqlite.column() == [0 if key == 11 else key for key in range(1, 17)]


def test_an_async_function_may_delete_all_its_rows_or_some(sqlite, frame):
    sqlite.items(6)
    migrations = unhurried(sqlite.url)

    @migrations.define_bulk("all", "items", frame=frame, where="id > 4", external=True)
    async def every(ctx, rows):
        await asyncio.sleep(0)
        return DELETE

    @migrations.define_bulk("some", "items", frame=frame)
    def odd(ctx, rows):
        return [DELETE if key % 2 else None for key in nw.from_native(rows)["id"].to_list()]

    migrations.run_sync()
    assert sqlite.column("id") == [2, 4]


def test_polars_may_stay_lazy(sqlite):
    pl = pytest.importorskip("polars")
    sqlite.items(3)
    migrations = unhurried(sqlite.url)
    migrations.define_bulk("m", "items", frame="polars")(
        lambda ctx, rows: rows.lazy().with_columns(n=pl.col("id"))
    )
    migrations.run_sync()
    assert sqlite.column() == [1, 2, 3]


def test_pandas_may_edit_in_place_index_by_key_and_use_nan_for_missing(postgres):
    pytest.importorskip("pandas")
    postgres.sql("CREATE TABLE items (id int PRIMARY KEY, n int, x float8, m int, tags text[])")
    postgres.sql("INSERT INTO items VALUES (1, 0, 1, 1, '{a}'), (2, 0, 2, 2, '{}')")
    migrations = unhurried(postgres.url)

    @migrations.define_bulk("m", "items", frame="pandas")
    def edit(ctx, rows):
        rows.loc[0, "n"] = 5
        rows["x"], rows["m"] = [math.nan, 2.5], [7, math.nan]
        rows["tags"][1].append("b")
        return rows.set_index("id")

    migrations.run_sync()
    expected = [(1, 5, None, 7, ["a"]), (2, 0, 2.5, None, ["b"])]
    assert postgres.sql("SELECT * FROM items ORDER BY id") == expected


def test_a_list_cannot_follow_a_frame_that_was_sorted_in_place(sqlite):
    pytest.importorskip("pandas")
    sqlite.items(2)
    migrations = unhurried(sqlite.url)

    @migrations.define_bulk("m", "items", frame="pandas")
    def edit(ctx, rows):
        rows.iloc[:] = rows.iloc[::-1].to_numpy()
        return [DELETE, None]

    failure(migrations, match="reordered or resized")
    assert sqlite.column("id") == [1, 2]


def test_the_argument_is_checked(sqlite, monkeypatch):
    define_bulk = unhurried(sqlite.url).define_bulk
    with pytest.raises(ValueError, match="'polars', 'pandas' or 'pyarrow', not 'arrow'"):
        define_bulk("m", "items", frame="arrow")
    with pytest.raises(TypeError, match="frame"):
        define_bulk("m", "items", frame=True)
    with pytest.raises(ValueError, match="instances"):
        define_bulk("m", "items", frame="polars", instances=True)
    for missing, message in ("polars", "the package polars"), ("narwhals", "`frames` extra"):
        monkeypatch.setitem(sys.modules, missing, None)
        with pytest.raises(ImportError, match=message):
            define_bulk("m", "items", frame="polars")


def test_no_library_is_imported_until_it_is_used():
    code = "import sys, carpool.migrations; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"narwhals", "polars", "pandas", "pyarrow"}.isdisjoint(imported)
