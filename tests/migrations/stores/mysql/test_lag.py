"""`max_lag`, with a real replica that is held back."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool.migrations import SetupError
from tests.migrations.helpers import increment
from tests.servers import wait_until
from tests.soak.proxy import Proxy


@pytest.fixture
def replica(db, second_server):
    second_server.sql(f"CREATE DATABASE {db.database}")
    second_server.follow(db.server)
    db.items(6)
    wait_until(lambda: second_server.sql(f"SHOW TABLES FROM {db.database}"), "the replica")
    yield second_server
    second_server.sql(f"STOP REPLICA; RESET REPLICA ALL; DROP DATABASE {db.database}")


def waits_for_lag(migrations, run):
    assert not run.done(), run.result()
    return "lag" in (migrations.status_sync("m")[0].waiting_for or "")


def test_a_run_waits_while_the_replica_is_behind(db, replica, migrations):
    migrations.define("m", "items")(increment)
    replicas = [replica.url(db.database)]
    with ThreadPoolExecutor(1) as pool, replica.connect(db.database) as reader:
        wait_until(lambda: reader.execute("SELECT * FROM items").fetchall(), "the rows")
        reader.execute("LOCK TABLES items READ")
        # An event from a minute ago, which the replica cannot apply yet.
        db.sql("SET timestamp = unix_timestamp() - 60; UPDATE items SET n = 10")
        wait_until(lambda: (replica.seconds_behind() or 0) >= 60, "lag")
        run = pool.submit(migrations.run_sync, max_lag="30s", replicas=replicas, fixed_batch_size=2)
        wait_until(lambda: waits_for_lag(migrations, run), "the run to wait")
        assert db.column()[-1] == 10
        reader.execute("UNLOCK TABLES")
    assert run.result()[0].state == "done"
    assert db.column() == [11] * 6


@pytest.mark.parametrize("thread", ["IO_THREAD", "SQL_THREAD"])
def test_stopped_replication_counts_as_lag(db, replica, migrations, thread):
    migrations.define("m", "items")(increment)
    replica.sql(f"STOP REPLICA {thread}")
    wait_until(lambda: replica.seconds_behind() is None, "replication to stop")
    replicas = [replica.url(db.database)]
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(migrations.run_sync, max_lag="1h", replicas=replicas, fixed_batch_size=2)
        try:
            wait_until(lambda: waits_for_lag(migrations, run), "the run to wait")
            assert db.column()[-1] == 0
        finally:
            replica.sql("START REPLICA")
    assert run.result()[0].state == "done"


class Dam(Proxy):
    """Holds the server's answers back while it is not open."""

    def __init__(self, port):
        self.is_open = threading.Event()
        self.is_open.set()
        super().__init__(port)

    def _pass_answers(self, server, client, muted):
        with contextlib.suppress(OSError):
            while (answer := server.recv(1 << 16)) and self.is_open.wait():
                client.sendall(answer)


def test_a_replica_that_receives_nothing_is_not_current(db, second_server, migrations):
    second_server.sql(f"CREATE DATABASE {db.database}")
    migrations.define("m", "items")(increment)
    replicas = [second_server.url(db.database)]
    with contextlib.closing(Dam(db.server.port)) as proxy, ThreadPoolExecutor(1) as pool:
        second_server.follow(db.server, port=proxy.port)
        try:
            wait_until(lambda: second_server.seconds_behind() == 0, "the replica")
            proxy.is_open.clear()
            db.items(6)
            run = pool.submit(migrations.run_sync, max_lag="1h", replicas=replicas)
            wait_until(lambda: waits_for_lag(migrations, run), "the run to wait")
            assert (second_server.seconds_behind(), db.column()) == (0, [0] * 6)
        finally:
            proxy.is_open.set()
        assert run.result()[0].state == "done"
        second_server.sql(f"STOP REPLICA; RESET REPLICA ALL; DROP DATABASE {db.database}")


def test_lag_that_cannot_be_seen_is_refused(db, replica, migrations, account):
    migrations.define("m", "items")(increment)
    user, _ = account()
    granted = f"SELECT 1 FROM mysql.db WHERE user = '{user}'"
    wait_until(lambda: replica.sql(granted), "the user")
    unprivileged = replica.url(db.database).replace("root@", f"{user}@")
    for options, reason in (
        ({}, r"replicas=.*--replica"),
        ({"replicas": [db.url]}, "is not a replica"),
        ({"replicas": [unprivileged]}, "GRANT (REPLICATION CLIENT|REPLICA MONITOR)"),
    ):
        with pytest.raises(SetupError, match=reason):
            migrations.run_sync(max_lag="1s", **options)
    assert db.column() == [0] * 6
