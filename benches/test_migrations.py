"""Migrations on real databases, beside the loop that people write: see databases.py."""

import itertools
import time

import numpy as np
import pymongo
import pytest

from benches import backfills, databases, yardsticks
from benches.backfills import migrate
from benches.distance import delayed
from benches.frames import migrate_with_polars
from benches.processes import in_new_process
from benches.traces import trace
from carpool.migrations import Limits, Range
from tests.servers.mongodb import mongodb as mongodb_server
from tests.servers.postgres import postgres as postgres_server

ROWS = 200_000
DOCUMENTS = 20_000
BY_HAND, TUNED, AT_ONCE = "hand-written loop", "tuned loop", "one whole-table UPDATE"
WAVES = {"parallelize": True}
STORES = ["sqlite", "postgres", "mongo"]


@pytest.fixture
def sqlite(tmp_path):
    yield databases.Sqlite(tmp_path / "bench.db")
    (tmp_path / "bench.db").unlink()


@pytest.fixture
def postgres():
    with postgres_server() as server:
        yield databases.Postgres(server.url())


@pytest.fixture
def mongo():
    with mongodb_server() as server, pymongo.MongoClient(url := server.url("bench")) as client:
        yield databases.Mongo(url, client)


@pytest.fixture(params=STORES)
def db(request):
    return request.getfixturevalue(request.param)


def race(bench, db, workload, contenders, target, *, right=None, rows=ROWS, rounds=3, table=None):
    """Each contender starts on a new table. Slow ones get fewer rows, to keep the run short."""
    right = right or (lambda: db.count("items", n=1))
    bench.race(
        table or "Migrations",
        f"{db.name}, {workload}",
        {name: lambda _, run=run: run() for name, run in contenders.items()},
        setup=lambda name: db.create("items", databases.item_rows(rows)),
        check=lambda *_: right() == rows,
        per=(rows, "row"),
        target=target,
        clock="wall",
        rounds=rounds,
        warmup=0,
    )


def test_postgres_patches(bench, postgres):
    contenders = {
        "carpool": lambda: migrate(postgres.url),
        TUNED: postgres.patch_tuned,
        BY_HAND: postgres.patch_by_hand,
        AT_ONCE: postgres.update_at_once,
    }
    race(bench, postgres, "a patch per row", contenders, {TUNED: 1.3, BY_HAND: 2.5}, rounds=5)


def test_postgres_frames(bench, postgres):
    contenders = {"carpool": lambda: migrate_with_polars(postgres.url), TUNED: postgres.patch_tuned}
    race(bench, postgres, "a polars frame", contenders, 1.3, rounds=5)


def test_postgres_external(bench, postgres):
    contenders = {
        "carpool": lambda: migrate(postgres.url, define={"external": True}),
        "without external": lambda: migrate(postgres.url),
    }
    race(bench, postgres, "external=True", contenders, 0.7, rounds=5)


def test_refused_rows(bench, postgres):
    """One row in a hundred breaks a constraint."""
    for rows in 4_000, 40_000:
        postgres.create("items", databases.item_rows(rows))
        postgres.run("ALTER TABLE items ADD CHECK (n = 0 OR id % 100 <> 37)")
        calls, started = itertools.count(), time.perf_counter()

        def counted(ctx, row, calls=calls):
            next(calls)
            return backfills.increment(ctx, row)

        _, status = migrate(postgres.url, counted, define={"skip_on": Exception}, check=False)
        seconds, each = time.perf_counter() - started, next(calls) / rows
        assert (status.skipped, postgres.count("items", n=1)) == (rows // 100, rows * 99 // 100)
        figures = {"s": seconds, "calls a row": each}
        bench.figures("1% of rows refused", f"{rows:,} rows", figures, target="3", met=each <= 3)


def test_a_distant_database(bench, postgres):
    """A round trip takes half of `lock_time`, which is all that a batch aims at."""
    rows, limit = 100_000, Limits().lock_time
    postgres.create("items", databases.item_rows(rows))
    with delayed(postgres.url, limit / 2) as url:
        migrations, status = migrate(url)
        median = np.median(migrations.history_sync("m")["rows"])
    assert postgres.count("items", n=1) == rows
    figures = {"batches": status.batches, "median rows": median}
    bench.figures("A distant database", f"{limit * 500:.0f} ms a round trip", figures)


@pytest.mark.parametrize(("peer", "rows", "target"), [(TUNED, ROWS, 1.1), (BY_HAND, 20_000, 5)])
def test_postgres_lookups(bench, postgres, peer, rows, target):
    postgres.create("owners", databases.owner_rows())
    contenders = {
        "carpool": lambda: migrate(postgres.url, backfills.name_after_owner, define=WAVES),
        peer: postgres.look_up_tuned if peer == TUNED else postgres.look_up_by_hand,
    }
    workload, right = f"a lookup per row, {rows:,} rows", postgres.count_named_after_owner
    race(bench, postgres, workload, contenders, target, right=right, rows=rows, rounds=5)


def test_postgres_update(bench, postgres):
    contenders = {
        "carpool": lambda: backfills.update(postgres.url),
        AT_ONCE: postgres.update_at_once,
    }
    race(bench, postgres, "update()", contenders, 1 / 1.5)


@pytest.mark.parametrize(("mode", "label"), [("DELETE", "default journal"), ("WAL", "WAL")])
def test_sqlite_patches(bench, tmp_path, mode, label):
    db = databases.Sqlite(tmp_path / "bench.db", mode)
    contenders = {"carpool": lambda: migrate(db.url), BY_HAND: db.patch_by_hand}
    # No target: the application comes first here, and the loop leaves it no gaps.
    race(bench, db, f"{label}, a patch per row", contenders, None, rounds=5)


def test_mongo_patches(bench, mongo):
    contenders = {"carpool": lambda: migrate(mongo.url), BY_HAND: mongo.patch_by_hand}
    race(bench, mongo, "a patch per document", contenders, 1.5, rows=40_000)


def test_shards(bench, postgres):
    contenders = {
        "two shards": lambda: migrate(postgres.url, backfills.increment_slowly, shards=2),
        "one": lambda: migrate(postgres.url, backfills.increment_slowly),
    }
    race(bench, postgres, "CPU-heavy patches", contenders, 1.5, rows=60_000, table="Shards")


@pytest.mark.parametrize("shape", ["lognormal", "early cluster"])
def test_skewed_documents(bench, db, shape):
    sizes = trace(shape, documents=DOCUMENTS).bytes
    db.create("documents", databases.document_rows(sizes))
    # Each row is read with its key and its counter, and in MongoDB with their names too.
    safe = yardsticks.best_safe_size({"bytes": sizes + 50}, {"bytes": Limits().bytes_read})
    sizings = {
        "adaptive": {},
        'target="auto"': {"target": "auto"},
        "fixed 100": {"fixed_batch_size": 100},
        f"fixed {safe:,}, the best safe size": {"fixed_batch_size": safe},
    }
    for runs, (label, options) in enumerate(sizings.items(), 1):
        started = time.perf_counter()
        migrations, status = migrate(db.url, table="documents", **options)
        seconds = time.perf_counter() - started
        assert db.count("documents", n=databases.FIRST_COUNT + runs) == DOCUMENTS
        figures = {"sizing": label, "rows/s": DOCUMENTS / seconds}
        figures |= {"transactions": status.batches, "wasted attempts": status.retries}
        bench.figures("Migrations on skewed sizes", f"{db.name}, {shape}" * (runs == 1), figures)
        if (db.name, shape, runs) == ("PostgreSQL", "early cluster", 1):
            chart(bench, sizes, migrations.history_sync("m"))
    if shape == "early cluster":
        _, peak = in_new_process(backfills.seconds_and_peak_megabytes, db.url, "documents")
        row = f"{db.name}, a cluster of 400 KB rows"
        bench.figures("Peak memory", row, {"MB": peak}, target="< 300", met=peak < 300)


def chart(bench, sizes, history):
    title, x = "Batch size following a skewed table", "rows done"
    done = np.cumsum(history["rows"]) - history["rows"]
    means = sizes.reshape(-1, 100).mean(axis=1)
    bench.series(title, "row size", range(0, DOCUMENTS, 100), means, axes=(x, "bytes, mean of 100"))
    good = history["outcome"] == "committed"
    bench.series(title, "committed", done[good], history["rows"][good], axes=(x, "rows in a batch"))
    if not good.all():
        failed = done[~good], history["size"][~good]
        bench.series(title, "rolled back", *failed, axes=(x, "rows in a batch"), dots=True)


def test_ten_times_the_rows(bench, db):
    ranges = [Range("by_kind", gte=5), Range("by_kind", lt=5)]
    walks = {"whole table": [{}], "two ranges": [{"ranges": ranges}]}
    walks["external=True"] = [{"external": True}]
    if db.name == "PostgreSQL":
        db.create("owners", databases.owner_rows())
        walks["a lookup per row"] = [WAVES, backfills.name_after_owner]
    measured = {walk: [] for walk in walks}
    fewest = DOCUMENTS if db.name == "MongoDB" else 50_000
    for rows in fewest, 10 * fewest:
        db.create("items", databases.item_rows(rows))
        db.index_kinds()
        for walk, how in walks.items():
            figures = in_new_process(backfills.seconds_and_peak_megabytes, db.url, "items", *how)
            measured[walk].append(figures)
        assert db.count("items", n=3) == rows
        assert "a lookup per row" not in walks or db.count_named_after_owner() == rows
    for walk, ((seconds, peak), (more_seconds, later_peak)) in measured.items():
        figures = {"rows": fewest, "s": seconds, "s at 10x": more_seconds}
        bench.figures(
            "Ten times the rows",
            f"{db.name}, {walk}",
            figures | {"MB": peak, "MB at 10x": later_peak},
            target="12x the time, the same memory, < 300",
            met=more_seconds <= 12 * seconds and later_peak <= min(1.1 * peak, 300),
        )
