"""What the application feels during a migration: the latency of its one-row UPDATEs."""

import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from benches import backfills, databases
from carpool.migrations import Limits, Migrations
from tests.servers.postgres import postgres

ROWS = 200_000
SECONDS = 6
ROUNDS = 3
WRITES_A_SECOND = 100
SETTINGS = {
    "no migration": None,
    "defaults": Limits(),
    'lock_time="20ms"': Limits(lock_time="20ms"),
}
# With default settings, the 99th percentile in milliseconds.
TARGETS = {"PostgreSQL": 25, "SQLite": 100}


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    if request.param == "sqlite":
        yield databases.Sqlite(tmp_path / "bench.db", "WAL")
    else:
        with postgres() as server:
            yield databases.Postgres(server.url())


def write_steadily(db):
    """Each write is timed from when it was due, so one long wait counts against all it delays.

    Its UPDATE, which is what waits for locks, is also timed alone.
    """
    keys, latencies, updates = random.Random(0), [], []
    with db.connect() as connection:
        started = time.perf_counter()
        for number in range(SECONDS * WRITES_A_SECOND):
            due = started + number / WRITES_A_SECOND
            time.sleep(max(due - time.perf_counter(), 0))
            sent = time.perf_counter()
            connection.execute(
                f"UPDATE items SET kind = kind + 10 WHERE id = {keys.randrange(ROWS)}"
            )
            updates.append(time.perf_counter() - sent)
            connection.commit()
            latencies.append(time.perf_counter() - due)
    return latencies, updates


def migrate_until(writing, url, limits):
    """Rows a second, starting over whenever it has finished."""
    migrations = Migrations(url, limits=limits)
    migrations.define("m", "items")(backfills.increment)
    rows, started = 0, time.perf_counter()
    while not writing.done():
        left = max(SECONDS - (time.perf_counter() - started), 0.1)
        (status,) = migrations.run_sync("m", reset=True, max_time=left, check=False)
        assert status.state in ("done", "cancelled"), status.error
        rows += status.processed
    return rows / (time.perf_counter() - started)


def beside_a_writer(pool, db, limits):
    """The rows migrated a second, and the milliseconds of each write and of its UPDATE."""
    db.create("items", databases.item_rows(ROWS))
    before = db.run("SELECT sum(kind) FROM items")[0][0]
    writing = pool.submit(write_steadily, db)
    rate = migrate_until(writing, db.url, limits) if limits else 0
    latencies, updates = np.array(writing.result()) * 1000
    assert db.run("SELECT sum(kind) FROM items")[0][0] == before + 10 * len(latencies)
    return rate, latencies, updates


def test_live_writer(bench, db):
    """One stall of the disk decides a round's 99th percentile, so the worst round is shown too."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(callable, write_steadily).result()  # so that it has started, and imported
        rounds = {label: [] for label in SETTINGS}
        for label in [*SETTINGS] * ROUNDS:
            rounds[label].append(beside_a_writer(pool, db, SETTINGS[label]))
    for label, results in rounds.items():
        results.sort(key=lambda result: np.percentile(result[1], 99))
        (rate, latencies, updates), (_, worst, _) = results[ROUNDS // 2], results[-1]
        figures = {"rows/s migrated": rate, "median ms": np.median(latencies)}
        figures |= {"p99 ms": np.percentile(latencies, 99), "worst p99": np.percentile(worst, 99)}
        figures |= {"p99 of the UPDATE alone": np.percentile(updates, 99)}
        target = TARGETS[db.name] if label == "defaults" else None
        goal = {"target": f"p99 {target}", "met": figures["p99 ms"] <= target} if target else {}
        bench.figures("A live writer", f"{db.name}, {label}", figures, **goal)
        if db.name == "PostgreSQL" and label in ("no migration", "defaults"):
            due, axes = np.arange(len(latencies)) / WRITES_A_SECOND, ("seconds", "ms for a write")
            name = f"beside a backfill of {rate:,.0f} rows a second" if rate else label
            bench.series("A live writer on PostgreSQL", name, due, latencies, axes=axes)
