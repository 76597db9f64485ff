"""Migrations on real databases, beside the loop that people write: see databases.py."""

import time

import numpy as np
import pymongo
import pytest

from benches import backfills, databases, yardsticks
from benches.backfills import migrate
from benches.processes import in_new_process
from benches.traces import trace
from carpool.migrations import Limits, Range
from tests.servers.mongodb import mongodb as mongodb_server
from tests.servers.postgres import postgres as postgres_server

ROWS = 200_000
BY_HAND, AT_ONCE = "hand-written loop", "one whole-table UPDATE"
STORES = ["sqlite", "postgres", "mongo"]


@pytest.fixture
def sqlite(tmp_path):
    yield databases.Sqlite(tmp_path / "bench.db")
    (tmp_path / "bench.db").unlink()


@pytest.fixture
def postgres():
    with postgres_server() as server:
        yield databases.Postgres(server)


@pytest.fixture
def mongo():
    with mongodb_server() as server, pymongo.MongoClient(url := server.url("bench")) as client:
        yield databases.Mongo(url, client)


@pytest.fixture(params=STORES)
def db(request):
    return request.getfixturevalue(request.param)


def race(bench, db, workload, contenders, target, *, right=None, rounds=5, table="Migrations"):
    """Each contender starts on a new table."""
    right = right or (lambda: db.count("items", n=1))
    bench.race(
        table,
        f"{db.name}, {workload}",
        {name: lambda _, run=run: run() for name, run in contenders.items()},
        setup=lambda name: db.create("items", databases.item_rows(ROWS)),
        check=lambda *_: right() == ROWS,
        per=(ROWS, "row"),
        target=target,
        clock="wall",
        rounds=rounds,
        warmup=0,
    )


def test_postgres_patches(bench, postgres):
    contenders = {
        "carpool": lambda: migrate(postgres.url),
        BY_HAND: postgres.patch_by_hand,
        AT_ONCE: postgres.update_at_once,
    }
    race(bench, postgres, "a patch per row", contenders, {BY_HAND: 2.5, AT_ONCE: 1 / 2})


def test_postgres_lookups(bench, postgres):
    postgres.create("owners", databases.owner_rows())
    waves = {"parallelize": True}
    contenders = {
        "carpool": lambda: migrate(postgres.url, backfills.name_after_owner, define=waves),
        BY_HAND: postgres.look_up_by_hand,
    }
    right = postgres.count_named_after_owner
    race(bench, postgres, "a lookup per row", contenders, 5, right=right, rounds=3)


def test_postgres_update(bench, postgres):
    contenders = {
        "carpool": lambda: backfills.update(postgres.url),
        AT_ONCE: postgres.update_at_once,
    }
    race(bench, postgres, "update()", contenders, 1 / 1.5, rounds=7)


@pytest.mark.parametrize(("mode", "label"), [("DELETE", "default journal"), ("WAL", "WAL")])
def test_sqlite_patches(bench, tmp_path, mode, label):
    db = databases.Sqlite(tmp_path / "bench.db", mode)
    contenders = {"carpool": lambda: migrate(db.url), BY_HAND: db.patch_by_hand}
    race(bench, db, f"{label}, a patch per row", contenders, 1 / 1.6, rounds=7)


def test_mongo_patches(bench, mongo):
    contenders = {"carpool": lambda: migrate(mongo.url), BY_HAND: mongo.patch_by_hand}
    race(bench, mongo, "a patch per document", contenders, 1.5, rounds=3)


@pytest.mark.parametrize("db", STORES[1:], indirect=True)
def test_shards(bench, db):
    contenders = {
        "two shards": lambda: migrate(db.url, backfills.increment_slowly, shards=2),
        "one": lambda: migrate(db.url, backfills.increment_slowly),
    }
    race(bench, db, "CPU-heavy patches", contenders, 1.5, rounds=3, table="Shards")


@pytest.mark.parametrize("shape", ["lognormal", "clusters"])
def test_skewed_documents(bench, db, shape):
    sizes = trace(shape, documents=ROWS).bytes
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
        assert db.count("documents", n=databases.FIRST_COUNT + runs) == ROWS
        figures = {"sizing": label, "rows/s": ROWS / seconds}
        figures |= {"transactions": status.batches, "wasted attempts": status.retries}
        bench.figures("Migrations on skewed sizes", f"{db.name}, {shape}" * (runs == 1), figures)
        if (db.name, shape, runs) == ("PostgreSQL", "clusters", 1):
            chart(bench, sizes, migrations.history_sync("m"))
    if shape == "clusters":
        _, peak = in_new_process(backfills.seconds_and_peak_megabytes, db.url, "documents")
        row = f"{db.name}, clusters of 400 KB rows"
        bench.figures("Peak memory", row, {"MB": peak}, target="< 300", met=peak < 300)


def chart(bench, sizes, history):
    title, x = "Batch size following a skewed table", "rows done"
    done = np.cumsum(history["rows"]) - history["rows"]
    means = sizes.reshape(-1, 100).mean(axis=1)
    bench.series(title, "row size", range(0, ROWS, 100), means, axes=(x, "bytes, mean of 100"))
    good = history["outcome"] == "committed"
    bench.series(title, "committed", done[good], history["rows"][good], axes=(x, "rows in a batch"))
    if not good.all():
        failed = done[~good], history["size"][~good]
        bench.series(title, "rolled back", *failed, axes=(x, "rows in a batch"), dots=True)


def test_ten_times_the_rows(bench, db):
    walks = {"whole table": None, "two ranges": [Range("by_kind", gte=5), Range("by_kind", lt=5)]}
    measured = {walk: [] for walk in walks}
    for rows in ROWS, 10 * ROWS:
        for walk, ranges in walks.items():
            db.create("items", databases.item_rows(rows))
            if ranges:
                db.index_kinds()
            figures = in_new_process(backfills.seconds_and_peak_megabytes, db.url, "items", ranges)
            assert db.count("items", n=1) == rows
            measured[walk].append(figures)
    for walk, ((seconds, peak), (more_seconds, later_peak)) in measured.items():
        figures = {"s": seconds, "s at 10x": more_seconds, "MB": peak, "MB at 10x": later_peak}
        bench.figures(
            "Ten times the rows",
            f"{db.name}, {walk}",
            figures,
            target="12x the time, the same memory",
            met=more_seconds <= 12 * seconds and later_peak <= 1.1 * peak,
        )
