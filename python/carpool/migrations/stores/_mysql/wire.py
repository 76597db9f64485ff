"""Reading a query's rows from the socket, so that Rust makes their values a page at a time.

PyMySQL makes each in Python, which takes longer than the server does to write the row. The values
are those that it would give. The format is the text result set of MySQL's client/server protocol.
"""

import contextlib
import socket
import struct
from collections.abc import Callable, Iterator
from typing import Any

import pymysql
from pymysql.constants import CLIENT, COMMAND, FIELD_TYPE
from pymysql.converters import decoders, through
from pymysql.err import raise_mysql_exception

from carpool._native import mysql_row, mysql_rows
from carpool.migrations.stores._mysql import errors
from carpool.migrations.stores._mysql.network import Link
from carpool.migrations.stores._sql.pages import Tuples

_LONGEST_PAYLOAD = 0xFF_FFFF  # which goes on in the next packet
_END, _ERROR = b"\xfe", b"\xff"
# What ends a column's description: its character set, width, type, flags and decimals.
_COLUMN = struct.Struct("<HIBHB2x")
_BINARY = 63
_AT_ONCE = 1 << 16


class Result:
    """The rows of one SELECT. Nothing else may use the link until it is closed."""

    def __init__(self, link: Link, stream: socket.socket, sql: bytes) -> None:
        self._link, self._stream = link, stream
        self._packets, self._start, self._sequence = b"", 0, 0
        self._ended = False
        self._send(bytes([COMMAND.COM_QUERY]) + sql)
        # The count is coded as a value's length is, and no table has 65,536 columns.
        count = self._payload()
        columns = range(int.from_bytes(count[1:] or count, "little"))
        self._readers = tuple(_reader(self._payload()) for _ in columns)
        if not link.driver.client_flag & CLIENT.DEPRECATE_EOF:
            self._payload()

    def fetchmany(self, size: int) -> Tuples:
        rows: Tuples = []
        while len(rows) < size and not self._ended:
            most = size - len(rows)
            some, self._start = mysql_rows(self._readers, self._packets, self._start, most)
            self._sequence += len(some)
            rows += some
            if len(some) < most and (payload := self._row()):
                rows.append(mysql_row(self._readers, payload))
        return rows

    def close(self) -> None:
        """The server sends every row, wanted or not."""
        while not self._ended:
            self._row()

    def _row(self) -> bytes | None:
        payload = self._payload()
        self._ended = payload.startswith(_END) and len(payload) < _LONGEST_PAYLOAD
        return None if self._ended else payload

    def _payload(self) -> bytes:
        parts: list[bytes] = []
        with self._on_the_socket():
            while not parts or len(parts[-1]) == _LONGEST_PAYLOAD:
                header = self._take(4)
                # A server that is about to hang up may say why, out of turn.
                if header[3] != self._next_number():
                    raise ConnectionAbortedError("the server ended the session")
                parts.append(self._take(int.from_bytes(header[:3], "little")))
        if parts[0].startswith(_ERROR):
            self._ended = True
            raise_mysql_exception(parts[0])
        return b"".join(parts)

    def _take(self, count: int) -> bytes:
        if (lacking := self._start + count - len(self._packets)) > 0:
            chunks = [self._packets[self._start :]]
            while lacking > 0:
                if not (chunk := self._stream.recv(_AT_ONCE)):
                    raise ConnectionResetError("the server hung up")
                chunks.append(chunk)
                lacking -= len(chunk)
            self._packets, self._start = b"".join(chunks), 0
        self._start += count
        return self._packets[self._start - count : self._start]

    def _send(self, payload: bytes) -> None:
        read_timeout = self._stream.gettimeout()
        with self._on_the_socket():
            self._stream.settimeout(self._link.write_timeout)
            for start in range(0, len(payload) + 1, _LONGEST_PAYLOAD):
                part = payload[start : start + _LONGEST_PAYLOAD]
                header = len(part).to_bytes(3, "little") + bytes([self._next_number()])
                self._stream.sendall(header + part)
            self._stream.settimeout(read_timeout)

    def _next_number(self) -> int:
        self._sequence += 1
        return (self._sequence - 1) % 256

    @contextlib.contextmanager
    def _on_the_socket(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._ended = True
            self._link.cut()
            self._link.close()
            reason = f"the connection to the server was lost during a query ({error})"
            raise pymysql.OperationalError(errors.LOST, reason) from None


def _reader(description: bytes) -> Callable[..., Any]:
    charset, _, type_, _, _ = _COLUMN.unpack(description[-_COLUMN.size :])
    if (convert := decoders.get(type_, through)) is not through:
        return convert
    return bytes if charset == _BINARY and type_ != FIELD_TYPE.JSON else str
