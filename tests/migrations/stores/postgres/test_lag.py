"""`max_lag`, beside a real standby."""

import contextlib
import math
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from carpool import Signal
from carpool.migrations import SetupError
from carpool.migrations.stores._registry import Address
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


async def test_an_idle_primary_is_not_lag(primary, standby):
    stores = [Address.of(url).store() for url in (primary.url, standby.url())]
    primary.add("items", "n")
    until_caught_up(primary)
    time.sleep(0.3)  # The last transaction grows old, and nothing follows it.
    until_caught_up(primary)
    assert (await stores[0].replica_lag(), await stores[1].own_lag()) == (0, 0)
    for store in stores:
        await store.close()


async def test_a_standby_that_has_lost_its_primary_is_infinitely_behind(pair):
    with servers.standby(pair[0]) as cut_off:
        store = Address.of(cut_off.url()).store()
        with psycopg.connect(cut_off.url(), autocommit=True) as connection:
            connection.execute("ALTER SYSTEM SET primary_conninfo = ''")
            connection.execute("SELECT pg_reload_conf()")
            receivers = "SELECT 1 FROM pg_stat_wal_receiver"
            wait_until(lambda: not connection.execute(receivers).rowcount, "the receiver's end")
        assert await store.own_lag() == math.inf
        await store.close()


def test_a_role_that_cannot_see_lag_is_refused_with_the_grant(primary):
    migrations = counting(primary.role("ALL ON items"))
    with pytest.raises(SetupError, match=r"GRANT pg_read_all_stats TO role_\d+$") as caught:
        migrations.run_sync(max_lag="1m")
    assert primary.column() == [0] * 6
    primary.sql(str(caught.value).partition("Run: ")[2])
    assert migrations.run_sync(max_lag="1m")[0].state == "done"


def test_a_primary_given_as_a_replica_is_refused(primary):
    with pytest.raises(SetupError, match="not a standby"):
        counting(primary.url).run_sync(max_lag="1m", replicas=[primary.url])
