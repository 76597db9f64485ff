"""PostgreSQL, through psycopg. No setting, lock or prepared statement outlives a transaction."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from carpool.migrations._model.errors import SetupError, UnreachableError
from carpool.migrations.stores._postgres.table import PostgresTable
from carpool.migrations.stores._postgres.values import Encoder, quoted
from carpool.migrations.stores._protocol import Found, Mode, Room, Selection, Verdict
from carpool.migrations.stores._sql.keyset import Column
from carpool.migrations.stores._sql.pages import Pager, Pages
from carpool.migrations.stores._sql.scan import SqlScan, open_scans
from carpool.migrations.stores._sql.store import Params, SqlStore, threaded
from carpool.migrations.stores._sql.text import WRITES, command_of, has_any, only_reads, quote
from carpool.migrations.stores._urls import hide_password, scrub

_R = TypeVar("_R")

_LONGEST_LOCK_WAIT = 5
_LONGEST_TIMEOUT_MS = 2**31 - 1
_CREATE_STATE_LOCK = int.from_bytes(b"carpool")

_VERDICTS = {
    **dict.fromkeys(["57014", "25P03", "25P04"], Verdict.TIMEOUT),
    **dict.fromkeys(["53200", "54000", "54001"], Verdict.TOO_LARGE),
    **dict.fromkeys(["55P03", "40001", "40P01"], Verdict.CONFLICT),
    **dict.fromkeys(["57P01", "57P02", "57P03", "57P05", "53300", "25006"], Verdict.RECONNECT),
}
_BEGIN = {
    Mode.READ: "BEGIN ISOLATION LEVEL READ COMMITTED",
    # Writing a row that has changed since it was read fails, and reading costs no locks.
    Mode.OPTIMISTIC: "BEGIN ISOLATION LEVEL REPEATABLE READ",
    Mode.LOCKING: "BEGIN ISOLATION LEVEL READ COMMITTED",
}
_SETTINGS = {
    # Keys and values are rendered the same way everywhere, and without rounding.
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "extra_float_digits": 3,
    "jit": "off",
}
# With these off, a window is read from the index even without statistics, and locked in its order.
# The user's own queries get them back, since GIN and BRIN indexes need them.
_SCANS = "SET LOCAL enable_seqscan TO {0}; SET LOCAL enable_bitmapscan TO {0}"


class _ConnectionLost(psycopg.OperationalError):
    """psycopg gives the same bare error for this as for, say, too many parameters."""


def _milliseconds(seconds: float) -> int:
    return min(math.ceil(seconds * 1000), _LONGEST_TIMEOUT_MS)


class PostgresStore(SqlStore):
    driver_error = psycopg.Error

    def __init__(self, url: str, state_schema: str) -> None:
        super().__init__(f"{quote(state_schema)}.")
        self._url, self._state_schema = url, state_schema
        self._connection: psycopg.Connection[Any] | None = None
        self._cursors = itertools.count()
        self.locking = self._scans_allowed = False
        self._may_lock = True

    @property
    def connection(self) -> psycopg.Connection[Any]:
        if self._connection is None:
            options: dict[str, Any] = {"connect_timeout": 10, "application_name": "carpool"}
            options |= conninfo_to_dict(self._url) | {"client_encoding": "UTF8"}
            self._connection = psycopg.connect(autocommit=True, prepare_threshold=None, **options)
            self.encoder = Encoder(self._connection, self.json)
        return self._connection

    def _call(self, work: Callable[[], _R]) -> _R:
        try:
            return work()
        except psycopg.OperationalError as error:
            if error.sqlstate is None and (self._connection is None or self._connection.closed):
                raise _ConnectionLost(scrub(str(error), self._url)) from None
            raise

    def run(self, sql: str, params: Any = None) -> psycopg.RawCursor[Any]:
        if self._scans_allowed:
            self._scans_allowed = False
            self.run(_SCANS.format("off"))
        # A raw cursor gives "%" no meaning.
        return psycopg.RawCursor(self.connection).execute(sql.encode(), params or None)

    def pages(self, sql: str, params: Any, limit: float, pager: Pager) -> Pages:
        if limit <= pager.rows:
            yield self.run(sql, params).fetchall()
            return
        name = f"carpool_{next(self._cursors)}"
        self.run(f"DECLARE {name} NO SCROLL CURSOR FOR {sql}", params)
        cursor = psycopg.RawCursor(self.connection)
        with contextlib.suppress(GeneratorExit):
            while limit > 0:
                asked = pager.rows
                page = cursor.execute(f"FETCH {asked} FROM {name}".encode()).fetchall()
                limit = limit - asked if len(page) == asked else 0
                yield page
        # An open cursor holds memory on the server, and makes it refuse DDL on the table.
        self.run(f"CLOSE {name}")

    def literal(self, params: Params, column: Column | None, value: Any) -> str:
        if type(value) is int:
            return str(value)
        if column is None:
            return quoted(value)
        # As a number, not as the column's type: 2.0 is a fine integer, and 1.5 a fine bound.
        if column.kind == "int" and value is not None:
            return f"{quoted(value)}::{'bigint' if value.isdecimal() else 'numeric'}"
        return f"{quoted(value)}::{column.type}"

    def _interrupt(self) -> None:
        if self._connection is not None:
            self._connection.cancel_safe(timeout=1)

    def _disconnect(self) -> None:
        if self._connection is not None:
            connection, self._connection = self._connection, None
            connection.close()

    def _verdict(self, error: BaseException) -> Verdict:
        state = (error.sqlstate or "") if isinstance(error, psycopg.Error) else ""
        if isinstance(error, _ConnectionLost) or state.startswith("08"):
            return Verdict.RECONNECT
        return _VERDICTS.get(state, Verdict.FATAL)

    @threaded
    def connect(self) -> None:
        try:
            self.run("SELECT")
        except psycopg.Error as error:
            reason = " ".join(scrub(str(error), self._url).partition("\n")[0].split())
            kind = UnreachableError if isinstance(error, psycopg.OperationalError) else SetupError
            raise kind(f"cannot connect to {hide_password(self._url)}: {reason}") from None

    @threaded
    def begin(self, mode: Mode, time_limit: float | None = None) -> None:
        if mode is Mode.LOCKING and not self._may_lock:
            mode = Mode.OPTIMISTIC
        self.locking, self._scans_allowed = mode is Mode.LOCKING, False
        limit = time_limit or math.inf
        settings = _SETTINGS | {
            "statement_timeout": _milliseconds(time_limit or 0),
            # Shorter than the statement's, so that waiting for a lock is told apart from work.
            "lock_timeout": _milliseconds(min(limit / 2, _LONGEST_LOCK_WAIT)),
            # Longer than the limit: a live runner sees that for itself, and keeps its connection.
            "idle_in_transaction_session_timeout": _milliseconds(limit + 1) if time_limit else 0,
        }
        sets = (f"SET LOCAL {name} = {value}" for name, value in settings.items())
        self.run("; ".join([_BEGIN[mode], *sets, _SCANS.format("off")]))

    def do_without_locks(self) -> Exception:
        """From now on a stale write fails instead. Returns the error that ends this attempt."""
        self._may_lock = False
        return psycopg.errors.SerializationFailure("the rows that were read cannot be locked")

    @threaded
    def check_deferred(self) -> None:
        self.run("SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED")

    @threaded
    def commit(self) -> None:
        if self.run("COMMIT").statusmessage != "COMMIT":
            raise psycopg.InternalError("the transaction had failed, and was rolled back")

    @threaded
    def rollback(self) -> None:
        connection, self._scans_allowed = self._connection, False
        try:
            if connection and connection.info.transaction_status != TransactionStatus.IDLE:
                self.run("ROLLBACK")
        except psycopg.Error:
            self._disconnect()

    @threaded
    def now(self) -> int:
        sql = "SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint"
        return int(self.run(sql).fetchall()[0][0])

    def _state_exists(self) -> bool:
        sql = (
            "SELECT FROM pg_catalog.pg_tables "
            "WHERE schemaname = $1::name AND tablename = 'carpool_migrations'"
        )
        return self.run(sql, [self._state_schema]).rowcount > 0

    @threaded
    def create_state(self) -> None:
        if self._state_exists():
            return
        try:
            with self.connection.transaction():
                # IF NOT EXISTS alone fails when two sessions create a table at once.
                self.run(f"SELECT pg_advisory_xact_lock({_CREATE_STATE_LOCK})")
                known = "SELECT FROM pg_catalog.pg_namespace WHERE nspname = $1::name"
                if not self.run(known, [self._state_schema]).rowcount:
                    self.run(f"CREATE SCHEMA IF NOT EXISTS {quote(self._state_schema)}")
                self._create_state_tables()
        except psycopg.errors.InsufficientPrivilege as error:
            raise SetupError(
                f"cannot create carpool's tables in schema {self._state_schema!r}: "
                f"{error.diag.message_primary}. Grant CREATE on it, or name another state_schema."
            ) from error

    def _describe(self, name: str) -> PostgresTable:
        return PostgresTable(self, name)

    async def scans(self, selection: Selection) -> list[SqlScan]:
        return await open_scans(self, selection)

    @threaded
    def raw(self, statement: Any, params: Any, room: Room | None) -> Found:
        if isinstance(statement, psycopg.sql.Composable):
            statement = statement.as_string(self.connection)
        command = command_of(statement, nested_comments=True)
        if not self._scans_allowed:
            self.run(_SCANS.format("DEFAULT"))
            self._scans_allowed = True
        reads = only_reads(statement, command)
        cursor, pager = self.connection.cursor(), Pager()
        # Streaming and binary results need the extended protocol, which takes only one statement.
        if room is None or (command in WRITES and not has_any(statement, {"RETURNING"})):
            count = max(cursor.execute(statement, params, binary=True).rowcount, 0)
            return Found([] if room is None else [[]], 0, 0 if reads else count)
        names: list[str] = []

        def pages() -> Pages:
            stream: Any = cursor.stream(statement, params)
            with contextlib.closing(stream):
                for first in stream:
                    names[:] = [column.name for column in cursor.description or ()]
                    yield [first, *itertools.islice(stream, pager.rows - 1)]

        try:
            rows, nbytes = pager.gather(pages(), room)
        except psycopg.ProgrammingError as error:
            if error.sqlstate is not None or "didn't produce a result" not in str(error):
                raise
            rows, nbytes = [], 0
        groups = [[dict(zip(names, row, strict=True)) for row in rows]]
        return Found(groups, nbytes, None if reads else len(rows))
