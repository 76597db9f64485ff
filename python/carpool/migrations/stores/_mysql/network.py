"""Opening a connection that is as secure as the URL asks, and that cannot hang for ever."""

import contextlib
import socket
import threading
from typing import Any, NamedTuple

import pymysql
from pymysql.constants import CLIENT

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._mysql.errors import CANNOT_CONNECT
from carpool.migrations.stores._mysql.url import Options

# With these, a server that has fallen silent is given up after about half a minute. Each system
# has only some of them.
_TCP = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPALIVE": 10,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 4,
    "TCP_USER_TIMEOUT": 30_000,
}


class Link(NamedTuple):
    """The driver's connection. Over a Unix socket, the driver keeps the socket to itself."""

    driver: "pymysql.Connection[Any]"
    tcp: socket.socket | None = None  # a second handle on its socket
    stream: socket.socket | None = None  # what the driver reads and writes, above any TLS
    write_timeout: float | None = None

    def cut(self) -> None:
        """Make a call that is waiting for the server fail. From any thread."""
        if self.tcp is not None:
            with contextlib.suppress(OSError):
                self.tcp.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with contextlib.suppress(pymysql.Error):
            self.driver.close()
        if self.tcp is not None:
            self.tcp.close()


def open_link(options: Options) -> Link:
    try:
        if options.unix_socket is None:
            return _over_tcp(options)
        driver = _unconnected(options)
        driver.connect()
        return Link(driver)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise pymysql.OperationalError(CANNOT_CONNECT, str(reason)) from None


def _over_tcp(options: Options) -> Link:
    with contextlib.ExitStack() as on_failure:
        address = options.host, options.port
        tcp = on_failure.enter_context(socket.create_connection(address, options.connect_timeout))
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP.items():
            if hasattr(socket, name):
                tcp.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        link = Link(_unconnected(options), tcp)
        # The driver's own timeout does not cover the login.
        too_slow = threading.Timer(options.connect_timeout, link.cut)
        too_slow.start()
        try:
            link.driver.connect(stream := tcp.dup())
        finally:
            too_slow.cancel()
        on_failure.pop_all()
        secured = options.tls.wrapped if options.tls else None
        return link._replace(stream=secured or stream, write_timeout=options.write_timeout)


def _unconnected(options: Options) -> "pymysql.Connection[Any]":
    if options.tls_required and pymysql.VERSION < (1, 2):
        raise SetupError("PyMySQL before 1.2 would log in without the TLS required. Upgrade it.")
    driver = pymysql.Connection(
        defer_connect=True,
        host=options.host,
        port=options.port,
        unix_socket=options.unix_socket,
        user=options.user,
        # As the server's own client sends it. The driver would encode it as Latin-1.
        password=options.password.encode(),
        database=options.database,
        ssl=options.tls if options.tls_required else None,
        ssl_disabled=not options.tls_required,
        connect_timeout=options.connect_timeout,
        read_timeout=options.read_timeout,
        write_timeout=options.write_timeout,
        charset="utf8mb4",
        collation=options.collation,
        program_name="carpool",
        autocommit=True,
        # An UPDATE counts the rows that it matched, not only those whose values it changed.
        client_flag=CLIENT.FOUND_ROWS,
    )
    if options.tls and not options.tls_required:
        # Left to prefer TLS by itself, it would load every authority, and then check none.
        driver.ssl, driver.ctx = True, options.tls  # type: ignore[attr-defined]
    return driver
