"""A server that refuses, fails or falls silent."""

import asyncio
import contextlib
import os
import signal
import socket

import pytest

from carpool.migrations import Migrations, SetupError
from carpool.migrations.stores._postgres import connection
from carpool.migrations.stores._protocol import ErrorClass, Mode, Selection
from carpool.migrations.stores._registry import Address
from carpool.migrations.stores._sql import scan
from tests.migrations.helpers import failure, increment
from tests.servers import wait_until
from tests.soak.proxy import Proxy


def counting(url, **options):
    migrations = Migrations(url)
    migrations.define("m", "items", **options)(increment)
    return migrations


def test_a_wrong_password_is_one_line_without_it(postgres):
    postgres.items(1)
    url = postgres.role("ALL ON items", options="PASSWORD 'right'")
    role = url.removeprefix("postgresql://").partition("@")[0]
    postgres.server.require_password(role)
    loaded = f"SELECT 1 FROM pg_hba_file_rules WHERE user_name = '{{{role}}}'"
    wait_until(lambda: postgres.sql(loaded), "the new rule")
    with pytest.raises(ConnectionError, match="password authentication failed") as caught:
        counting(url.replace("@", ":hunter2@")).run_sync()
    assert "hunter2" not in str(caught.value)
    assert "\n" not in str(caught.value)
    assert counting(url.replace("@", ":right@")).run_sync()[0].state == "done"


def test_a_full_disk_stops_the_run_and_blames_no_row(postgres):
    postgres.items(9)
    full = "IF new.id = 5 THEN RAISE disk_full USING MESSAGE = 'No space left on device'; END IF"
    postgres.trigger("BEFORE UPDATE", "items", full)
    migrations = counting(postgres.url, skip_on=Exception)
    error = failure(migrations, match="No space left on device", fixed_batch_size=3)
    assert (error.key, error.status.skipped, postgres.column()) == (None, 0, [1] * 3 + [0] * 6)


def test_a_connection_lost_while_where_is_checked_is_no_fault_of_where(postgres, monkeypatch):
    postgres.items(3)
    with contextlib.closing(Proxy(postgres.server.port)) as proxy:
        cuts, fragment = [proxy.cut], scan.fragment

        def cut_once(*arguments):
            if cuts:
                cuts.pop()()
            return fragment(*arguments)

        monkeypatch.setattr(scan, "fragment", cut_once)
        migrations = Migrations(postgres.server.url(postgres.database, port=proxy.port))
        migrations.define("m", "items", where="id > 1")(increment)
        migrations.run_sync()
    assert not cuts and postgres.column() == [0, 1, 1]


def test_a_server_that_is_too_old_is_refused(postgres, monkeypatch):
    monkeypatch.setattr(connection, "OLDEST_VERSION", 99)
    with pytest.raises(SetupError, match=r"is PostgreSQL \d+, and carpool needs 99 or later"):
        counting(postgres.url).run_sync()


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux's socket options")
@pytest.mark.parametrize(("query", "expected"), [("", 30_000), ("?tcp_user_timeout=1234", 1234)])
async def test_the_socket_gives_up_on_a_silent_network(postgres, query, expected):
    store = Address.of(postgres.url + query).store()
    await store.connect()
    with socket.socket(fileno=os.dup(store.connection.driver.fileno())) as ours:
        assert ours.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == expected
    await store.close()


@pytest.mark.posix
async def test_a_call_to_a_frozen_server_can_be_cancelled(postgres):
    store = Address.of(postgres.url).store()
    await store.connect()
    await store.begin(Mode.READ, None)
    backend = store.connection.driver.info.backend_pid
    os.kill(backend, signal.SIGSTOP)
    try:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(store.now(), 0.2)
        await store.rollback()
    finally:
        os.kill(backend, signal.SIGCONT)
    assert await store.now() > 0
    await store.close()


async def test_a_connection_that_is_lost_during_a_write_asks_to_reconnect(postgres):
    postgres.items(1)
    store = Address.of(postgres.url).store()
    await store.begin(Mode.OPTIMISTIC, None)
    (scan,) = await store.scans(Selection("items"))
    chunk = await scan.read(None, await scan.last(), 1, 1000)
    with postgres.holding("items", 1):
        writing = asyncio.create_task(scan.write(chunk.refs, [{"n": 1}]))
        await asyncio.to_thread(postgres.until_someone_waits)
        postgres.kill_connections()
    with pytest.raises(Exception, match="terminating connection") as caught:
        await writing
    assert store.classify(caught.value) is ErrorClass.RECONNECT
    await store.close()
