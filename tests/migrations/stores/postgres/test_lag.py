"""`max_lag`, beside a real standby."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psycopg
import pytest

from carpool import Signal
from carpool.migrations import SetupError
from tests.migrations import backends
from tests.migrations.helpers import counting
from tests.servers import postgres as servers
from tests.servers import wait_until


@pytest.fixture(scope="module")
def pair():
    with servers.postgres(fsync="off", autovacuum="off") as one, servers.standby(one) as other:
        yield one, other


@pytest.fixture
def primary(pair):
    db = backends.Postgres(pair[0])
    db.items(6)
    until_caught_up(db)
    return db


@pytest.fixture
def standby(pair):
    return pair[1]


def until_caught_up(db):
    caught_up = "SELECT 1 FROM pg_stat_replication WHERE replay_lsn = pg_current_wal_flush_lsn()"
    wait_until(lambda: db.sql(caught_up), "the standby")


@contextlib.contextmanager
def held_back(standby):
    with psycopg.connect(standby.url(), autocommit=True) as connection:
        connection.execute("SELECT pg_wal_replay_pause()")
        try:
            yield
        finally:
            connection.execute("SELECT pg_wal_replay_resume()")


@pytest.mark.parametrize("asked", ["primary", "standby"])
def test_a_run_waits_for_a_standby_that_is_held_back(primary, standby, asked):
    migrations, stop = counting(primary.url), Signal()
    options = {"max_lag": "100ms", "pause": "200ms", "fixed_batch_size": 1, "signal": stop}
    options |= {"replicas": [standby.url(primary.database)]} if asked == "standby" else {}

    def status():
        return migrations.status_sync("m")[0]

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as leaving:
        leaving.callback(stop.abort)
        with held_back(standby):
            run = pool.submit(migrations.run_sync, **options)
            wait_until(lambda: run.done() or status().waiting_for == "replica lag", "the wait")
            done = sum(primary.column())
            time.sleep(0.6)  # three more batches' worth
            assert sum(primary.column()) == done < 6
        assert run.result()[0].state == "done"
    assert primary.column() == [1] * 6


def is_held(db, **options):
    """Whether a run waits for a replica for a whole second, though it allows an hour's lag."""
    migrations, stop = counting(db.url), Signal()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(
            migrations.run_sync, "m", reset=True, max_lag="1h", signal=stop, **options
        )
        waiting = lambda: run.done() or migrations.status_sync("m")[0].waiting_for  # noqa: E731
        wait_until(waiting, "the wait")
        wait([run], timeout=1)
        held = not run.done() and waiting() == "replica lag"
        stop.abort()
    return held


def test_an_idle_primary_is_not_lag(primary, standby):
    time.sleep(0.3)  # The last transaction grows old, and nothing follows it.
    options = {"max_lag": "200ms", "replicas": [standby.url()], "dry_run": True}
    assert counting(primary.url).run_sync(**options)[0].processed == 6


@contextlib.contextmanager
def frozen_receiver(standby):
    with psycopg.connect(standby.url()) as connection:
        receiver = "SELECT pid FROM pg_stat_wal_receiver WHERE status = 'streaming'"
        wait_until(lambda: connection.execute(receiver).rowcount, "the receiver")
        ((pid,),) = connection.execute(receiver)
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.posix
def test_a_standby_that_receives_nothing_is_not_current(primary, standby):
    with servers.standby(standby) as cascading:
        named = {"replicas": [cascading.url()]}
        with frozen_receiver(cascading):
            primary.add("items", "n")
            assert is_held(primary, **named)
        with frozen_receiver(standby):
            primary.add("items", "n")
            assert is_held(primary)
        with psycopg.connect(cascading.url(), autocommit=True) as connection:
            connection.execute("ALTER SYSTEM SET primary_conninfo = ''")
            connection.execute("SELECT pg_reload_conf()")
            receivers = "SELECT 1 FROM pg_stat_wal_receiver"
            wait_until(lambda: not connection.execute(receivers).rowcount, "the receiver's end")
        assert is_held(primary, **named)


@pytest.mark.parametrize("is_named", [False, True])
def test_an_inactive_slot_is_a_replica_that_is_away(primary, standby, is_named, caplog):
    primary.sql("SELECT pg_create_physical_replication_slot('away', true)")
    try:
        assert is_held(primary, replicas=[standby.url()] if is_named else None)
    finally:
        primary.sql("SELECT pg_drop_replication_slot('away')")
    assert "waits for slot 'away'" in caplog.text


def test_a_standby_that_disconnects_during_the_run_is_waited_for(primary, standby):
    migrations = counting(primary.url)

    def leave(status):
        if status.batches == 1:
            standby.stop()
            wait_until(lambda: not primary.sql("SELECT FROM pg_stat_replication"), "its end")

    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(migrations.run_sync, max_lag="1h", fixed_batch_size=1, on_batch=leave)
        wait_until(lambda: run.done() or sum(primary.column()), "a batch")
        wait_until(lambda: run.done() or migrations.status_sync("m")[0].waiting_for, "the wait")
        done = sum(primary.column())
        standby.start()
    assert (done, run.result()[0].state) == (1, "done")


@pytest.mark.parametrize(
    ("imitation", "cause"),
    [
        (
            "CREATE FUNCTION aurora_replica_status() RETURNS int AS 'SELECT 1' LANGUAGE sql",
            "Aurora",
        ),
        ("ALTER DATABASE {} SET neon.timeline_id = 'x'", "Neon primary"),
    ],
)
def test_a_server_that_hides_its_replicas_is_refused(postgres, imitation, cause):
    postgres.items(1)
    postgres.sql(imitation.format(postgres.database))
    with pytest.raises(SetupError, match=cause):
        counting(postgres.url).run_sync(max_lag="1m")


def test_a_role_that_cannot_see_lag_is_refused_with_the_grant(primary):
    migrations = counting(primary.role("ALL ON items"))
    with pytest.raises(SetupError, match=r"GRANT pg_read_all_stats TO role_\d+$") as caught:
        migrations.run_sync(max_lag="1m")
    assert primary.column() == [0] * 6
    primary.sql(str(caught.value).partition("Run: ")[2])
    assert migrations.run_sync(max_lag="1m")[0].state == "done"


def test_a_server_that_is_no_standby_of_this_one_is_refused(primary, standby, postgres):
    postgres.items(1)
    for url, replica in (primary.url, primary.url), (postgres.url, standby.url()):
        with pytest.raises(SetupError, match="not a standby"):
            counting(url).run_sync(max_lag="1m", replicas=[replica])
