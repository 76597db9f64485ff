"""Shards, on threads, on local processes and on a Dask cluster."""

import os
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool.migrations import Migrations, Range
from tests.migrations.helpers import (
    failure,
    increment,
    logic_on_a_server,
    runner_process,
    stop_after,
)
from tests.servers import wait_until

importable = Migrations()
CANNOT_TRAVEL = threading.Lock()


@importable.define("m", "items")
def needs_a_lock(ctx, row):
    with CANNOT_TRAVEL:
        return increment(ctx, row)


@pytest.fixture
def db(server_db):
    return server_db


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as executor:
        yield executor


@pytest.fixture(scope="module")
def dask():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def shares(db):
    parts = sorted(db.rows("carpool_checkpoints"), key=lambda part: part["part"])
    return [part["processed"] for part in parts]


def dying_once(marker, key_name, key):
    def fn(ctx, row):
        if row[key_name] == key and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"n": row["n"] + 1, "pid": os.getpid()}

    return fn


@pytest.mark.parametrize("keys", ["skewed", "uuid"])
def test_shards_are_balanced(db, migrations, threads, keys, timings):
    timings(shard_stretch=70)
    make = (
        (lambda i: i**3)
        if keys == "skewed"
        else (lambda i: str(uuid.uuid5(uuid.NAMESPACE_OID, str(i))))
    )
    db.create("items", [{db.key: make(i), "n": 0} for i in range(420)])
    migrations.define("m", "items")(increment)
    (status,) = migrations.run_sync(shards=4, executor=threads)
    assert (db.column(), status.processed) == ([1] * 420, 420)
    assert shares(db) == [105] * 4


def test_more_shards_than_rows(db, migrations, threads):
    db.items(2)
    migrations.define("m", "items")(increment)
    assert migrations.run_sync(shards=8, executor=threads)[0].state == "done"
    assert db.column() == [1, 1]


@logic_on_a_server
def test_every_shard_finishes_a_range_before_the_next_begins(db, migrations, threads):
    db.items(120, kind=lambda key: key % 2)
    db.index("items", "by_kind", "kind")

    @migrations.define("m", "items", ranges=[Range("by_kind", gte=1), Range("by_kind")])
    async def check_the_first_range(ctx, row):
        if row["kind"] == 0:
            assert await ctx.find("items", kind=1, n=0) == []
        return increment(ctx, row)

    (status,) = migrations.run_sync(shards=3, executor=threads, fixed_batch_size=7)
    assert (db.column(), status.processed) == ([1] * 120, 120)
    assert len(shares(db)) == 6


@pytest.mark.parametrize(("first", "then", "parts"), [(3, 1, 3), (3, 2, 3), (2, 4, 2), (1, 3, 3)])
def test_resuming_with_another_count(db, migrations, threads, first, then, parts):
    db.items(300)
    migrations.update("m", "items", set=db.set_increment("n"))
    options = {"executor": threads, "fixed_batch_size": 10}
    (status,) = migrations.run_sync(shards=first, pause="1h", **options, **stop_after(1))
    assert (status.state, status.processed) == ("cancelled", sum(db.column()))
    migrations.run_sync(shards=then, **options)
    assert (db.column(), len(shares(db))) == ([1] * 300, parts)


@logic_on_a_server
def test_a_cursor_covers_every_shard(db, migrations, threads):
    db.items(90)
    migrations.define("m", "items")(increment)
    options = {"shards": 3, "executor": threads, "fixed_batch_size": 10}
    (status,) = migrations.run_sync(pause="1h", **options, **stop_after(3))
    migrations.run_sync("m", cursor=status.cursor)
    assert db.column() == [1] * 90


@logic_on_a_server
def test_cancel_and_the_throttle_reach_every_shard(db, migrations, threads):
    db.items(300)
    migrations.define("m", "items")(increment)
    asked = []

    def throttle():
        asked.append(sum(db.column()))
        if len(asked) == 6:
            migrations.cancel_sync("m")
        return True

    (status,) = migrations.run_sync(shards=3, executor=threads, throttle=throttle, check=False)
    assert (status.state, asked) == ("cancelled", [0] * 6)


@logic_on_a_server
def test_a_failure_in_one_shard_stops_the_rest(db, migrations, threads):
    db.items(90)
    key = db.key

    @migrations.define("m", "items")
    def fragile(ctx, row):
        return {"n": row["n"] + 1 // (row[key] != 62)}

    error = failure(migrations, shards=3, executor=threads, fixed_batch_size=5, pause="1h")
    assert (error.key, type(error.__cause__)) == (62, ZeroDivisionError)
    assert "in fragile" in error.__cause__.__notes__[0]
    assert error.status.processed == sum(db.column()) <= 10


@logic_on_a_server
def test_a_function_that_cannot_be_sent(db, migrations, threads):
    db.items(10)
    lock = threading.Lock()
    migrations.define("m", "items")(lambda ctx, row: lock.locked() or None)
    with pytest.raises(ValueError, match=r"cannot be sent.*lock"):
        migrations.run_sync(shards=2)
    assert db.tables() == {"items"}
    importable.run_sync(url=db.url, shards=2, executor=threads)
    assert db.column() == [1] * 10


def test_local_processes_and_a_killed_worker(db, migrations, tmp_path):
    db.items(200, pid=lambda key: 0)
    migrations.define("m", "items")(dying_once(tmp_path / "died", db.key, 150))
    migrations.run_sync(shards=2, fixed_batch_size=20)
    assert (tmp_path / "died").exists()
    assert db.column() == [1] * 200
    assert os.getpid() not in db.column("pid")


@logic_on_a_server
def test_local_workers_end_with_their_parent(db, migrations):
    db.items(5000)
    with runner_process(db.url, 2, 2) as parent:
        parent.kill()
        parent.communicate()  # returns once the workers, which share its output, are gone too
    migrations.define("m", "items")(increment)
    migrations.run_sync()
    assert db.column() == [1] * 5000


@logic_on_a_server
def test_dask_and_a_killed_worker(db, migrations, dask, tmp_path):
    db.items(200, pid=lambda key: 0)
    migrations.define("m", "items")(dying_once(tmp_path / "died", db.key, 150))
    migrations.run_sync(shards=3, executor=dask.get_executor(), fixed_batch_size=20)
    assert (tmp_path / "died").exists()
    assert db.column() == [1] * 200
    assert os.getpid() not in db.column("pid")


@logic_on_a_server
def test_dask_and_a_killed_parent_then_another_count(db, migrations, dask):
    db.items(8000)
    with runner_process(db.url, 2, 2, SCHEDULER=dask.scheduler.address):
        pass
    migrations.define("m", "items")(increment)
    wait_until(lambda: migrations.status_sync()[0].state == "interrupted", "the lease to lapse")
    (status,) = migrations.run_sync(shards=3, executor=dask.get_executor())
    assert (db.column(), status.processed) == ([1] * 8000, 8000)
