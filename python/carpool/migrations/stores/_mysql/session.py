"""One open connection: its settings, its transaction, and the time limit on each statement."""

import contextlib
import dataclasses
import math
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import pymysql
from pymysql.cursors import Cursor, SSCursor

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._mysql import errors
from carpool.migrations.stores._mysql.network import Link, open_link
from carpool.migrations.stores._mysql.text import Syntax, quote
from carpool.migrations.stores._mysql.url import Options, connection_options
from carpool.migrations.stores._mysql.watchdog import Alarm, Watchdog
from carpool.migrations.stores._mysql.wire import Result
from carpool.migrations.stores._protocol import ErrorClass
from carpool.migrations.stores._settings import StoreSettings
from carpool.migrations.stores._urls import UrlSource

_Rows = TypeVar("_Rows", Result, SSCursor)

# JSON_TABLE, and locking a row that the user may only read.
OLDEST = {"MySQL": (8, 0, 22), "MariaDB": (10, 6, 0)}

_LONGEST_LOCK_WAIT = 5
_LONGEST_LIMIT = 24 * 24 * 3600  # within what every one of the server's timeouts can hold
# The server's own lock waits are whole seconds, too coarse for a short limit. So at this share of
# the limit the watchdog asks whether the statement waits for a lock, which is a conflict.
_LOCK_WAIT_SHARE = 0.7
_SERVER_GOES_FIRST = 0.02  # seconds: where the server keeps the limit too, that is cheaper
_WORTH_DRAINING = 0.05  # seconds of unwanted rows, after which a second connection is cheaper
# How many seconds a server may stay silent before it is given up.
_ANSWER_BESIDE = 3
_ANSWER_AFTER_KILL = 5
_ANSWER_TO_COMMIT = 30
_PACKET_HEADROOM = 64
_FACTS = """
SELECT VERSION(), @@sql_mode, @@max_allowed_packet, @@character_set_client,
  IF(@@time_zone = 'SYSTEM' AND @@system_time_zone = 'UTC', 'UTC', @@time_zone),
  @@hostname, @@port, @@server_id, @@wait_timeout, @@net_write_timeout
  /*M! , @@max_statement_time */ /*!80000 , @@max_execution_time */"""
_WHICH_SERVER = "SELECT @@hostname, @@port, @@server_id"
_TRUNCATED = 1265, 1292


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def check_version(version: str) -> bool:
    """Refuse a server that is too old, and say whether it is MariaDB."""
    product = "MariaDB" if "mariadb" in version.lower() else "MySQL"
    if _numbers(version) < OLDEST[product]:
        oldest = ".".join(map(str, OLDEST[product]))
        raise SetupError(f"this is {product} {version}, and carpool needs {oldest} or later")
    return product == "MariaDB"


def _ask(link: Link, sql: str, params: Any = None) -> list[Any]:
    cursor = link.driver.cursor()
    cursor.execute(sql, params)
    return list(cursor.fetchall())


class Session:
    """Used from one thread, but for `interrupt` and `sever`."""

    def __init__(self, source: UrlSource, settings: StoreSettings) -> None:
        self._source, self._settings = source, settings
        options = connection_options(source.fresh(), settings)
        self.database = options.database
        self._link = open_link(options)
        try:
            self._set_up(options)
        except BaseException:
            self._link.close()
            raise
        self._watchdog = Watchdog()
        self._alarms: list[Alarm] = []
        self._killed: Exception | None = None
        self._waits_seen = 0  # on the whole server, late in the running statement
        self.in_transaction = False
        self._may_idle = math.inf  # seconds, after which the server hangs up
        self._answered_at = time.monotonic()

    def _set_up(self, options: Options) -> None:
        link = self._link
        try:
            for name, value in ("sql_mode", options.sql_mode), ("time_zone", options.time_zone):
                if value is not None:
                    _ask(link, f"SET {name} = %s", [value])
            for statement in Syntax().statements(options.init_command or ""):
                _ask(link, statement)
            if role := self._settings.role:
                _ask(link, f"SET ROLE {quote(role)}")
        except pymysql.Error as error:
            if errors.classify(error) is not ErrorClass.FATAL:
                raise
            reason = f"the server rejects a parameter: {errors.message_of(error)}"
            raise self._source.last.cannot_connect(reason, SetupError) from None
        ((version, mode, packet, charset, zone, *facts),) = _ask(link, _FACTS)
        self.is_utc = zone in ("UTC", "+00:00")
        self.has_fixed_offset = self.is_utc or zone[0] in "+-"
        self.is_mariadb, self.version = check_version(version), _numbers(version)
        self.syntax = Syntax(frozenset(mode.split(",")))
        self.longest_statement: int = packet - _PACKET_HEADROOM
        if charset != "utf8mb4":
            link.driver.set_character_set("utf8mb4", options.collation)
        self._id: int = link.driver.thread_id()  # type: ignore[no-untyped-call]
        self._server = [tuple(facts[:3])]
        # What a transaction's limit sets, as the user has it.
        self._statement_time = "max_statement_time" if self.is_mariadb else "max_execution_time"
        names = "wait_timeout", "net_write_timeout", self._statement_time
        self._unlimited = dict(zip(names, facts[3:], strict=True))
        strict = ",".join(filter(None, [mode, "STRICT_ALL_TABLES"]))
        _ask(
            link,
            f"SET sql_mode = '{strict}', sql_notes = 1, autocommit = 1, "
            # Sorting must not stop short of the longest key, or it would disagree with the index.
            "max_sort_length = CAST(GREATEST(@@max_sort_length, 8192) AS UNSIGNED), "
            f"sql_safe_updates = 0, sql_auto_is_null = 0, sql_select_limit = {2**64 - 1}"
            # MySQL can be told to hide the primary keys that it generates.
            + " /*!80030 , show_gipk_in_create_table_and_information_schema = 1 */"
            * (not self.is_mariadb),
        )
        # At REPEATABLE READ, a read after a lock wait could still see the row as it was before.
        _ask(link, "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")

    def close(self) -> None:
        self._watchdog.close()
        self._link.close()

    def bind(self, sql: str, params: Any) -> bytes:
        """The user's statement with its parameters in it, as the driver would send it."""
        bound: str = self._link.driver.cursor().mogrify(sql, params)
        return bound.encode(errors="surrogateescape")

    def run(self, sql: str | bytes) -> Cursor:
        cursor: Cursor = self._link.driver.cursor()
        with self._watched(self._alarms):
            cursor.execute(self._packet(sql))
        return cursor

    def rows(self, sql: str | bytes) -> list[Any]:
        return list(self.run(sql).fetchall())

    def records(self, sql: str) -> list[dict[str, Any]]:
        cursor = self.run(sql)
        names = [column[0] for column in cursor.description or ()]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def write(self, sql: str | bytes) -> Cursor:
        """Even in strict mode, some values are cut short with no more than a note."""
        cursor = self.run(sql)
        self.refuse_truncation(cursor)
        return cursor

    def refuse_truncation(self, cursor: Cursor) -> None:
        for level, number, message in self.rows("SHOW WARNINGS") if cursor.warning_count else ():
            if level == "Note" and number in _TRUNCATED:
                raise pymysql.DataError(
                    number,
                    re.sub(r" at row \d+$", "", message)
                    + ". Round or trim the value yourself, or widen the column.",
                )

    def select(self, sql: str | bytes) -> contextlib.AbstractContextManager[Result | SSCursor]:
        """`stream`, for a SELECT of carpool's own. It is quicker where the socket is at hand."""
        if (stream := self._link.stream) is None:
            return self.stream(sql)
        return self._reading(lambda: Result(self._link, stream, self._packet(sql)), abandon=False)

    def stream(
        self, sql: str | bytes, *, abandon: bool = False
    ) -> contextlib.AbstractContextManager[SSCursor]:
        """A cursor that holds only the rows fetched.

        Those left unfetched are read and dropped, unless the statement may be `abandon`ed.
        """

        def execute() -> SSCursor:
            cursor: SSCursor = self._link.driver.cursor(SSCursor)
            cursor.execute(self._packet(sql))
            return cursor

        return self._reading(execute, abandon=abandon)

    @contextlib.contextmanager
    def _reading(self, execute: Callable[[], _Rows], *, abandon: bool) -> Iterator[_Rows]:
        with self._watched(self._alarms):
            rows = execute()
            try:
                yield rows
            except GeneratorExit:
                if abandon:
                    self._watchdog.replace([(_WORTH_DRAINING, self._kill)])
                try:
                    rows.close()
                except pymysql.Error as error:
                    if not abandon or errors.number_of(error) != errors.INTERRUPTED:
                        raise
                raise
            except BaseException:
                # Such as text that cannot be decoded, which leaves the rest of the rows unread.
                with contextlib.suppress(pymysql.Error):
                    rows.close()
                raise
            rows.close()

    def _packet(self, sql: str | bytes) -> Any:
        """The server may answer a packet that is too large by hanging up, so none is sent."""
        packet = sql.encode() if isinstance(sql, str) else sql
        if len(packet) > self.longest_statement:
            raise pymysql.OperationalError(
                errors.PACKET_TOO_LARGE,
                f"a statement of {len(packet):,} bytes is over the server's max_allowed_packet "
                f"of {self.longest_statement + _PACKET_HEADROOM:,}",
            )
        return packet

    @contextlib.contextmanager
    def _watched(self, alarms: list[Alarm]) -> Iterator[None]:
        self._killed, self._waits_seen, idle = None, 0, time.monotonic() - self._answered_at
        self._watchdog.set(alarms)
        try:
            try:
                yield
            finally:
                self._watchdog.clear()
                self._answered_at = time.monotonic()
        except pymysql.Error as error:
            if errors.classify(error) is ErrorClass.TIMEOUT and self._ended_a_wait():
                raise _waited_too_long() from None
            if self._killed is not None:
                raise self._killed from None
            if idle >= self._may_idle and errors.classify(error) is ErrorClass.RECONNECT:
                reason = "the server ended the transaction, which was idle past the time limit"
                raise pymysql.OperationalError(errors.INTERRUPTED, reason) from None
            raise self._explained(error) from None
        # A statement can outlive its killing: SLEEP, for one, just returns early.
        if self._killed is not None:
            raise self._killed

    def _ended_a_wait(self) -> bool:
        """Whether the server has one wait for a row fewer, now that the statement is stopped."""
        with contextlib.suppress(pymysql.Error):
            return self._waits_seen > 0 and _waits(self._link) < self._waits_seen
        return False

    def _explained(self, error: pymysql.Error) -> Exception:
        number = errors.number_of(error)
        if number == errors.STATEMENT_LOGGING:
            return SetupError(
                "this server has binlog_format=STATEMENT, which cannot log the READ COMMITTED "
                "transactions that carpool needs to lose no update. Set it to ROW or MIXED."
            )
        if not self._link.driver.open and not number:
            return pymysql.OperationalError(errors.LOST, "the connection to the server is lost")
        return error

    def begin(self, time_limit: float | None) -> None:
        limit = min(time_limit or math.inf, _LONGEST_LIMIT)
        lock_wait = max(int(min(limit / 2, _LONGEST_LOCK_WAIT)), 1)
        settings: dict[str, float] = dict.fromkeys(
            ["innodb_lock_wait_timeout", "lock_wait_timeout"], lock_wait
        )
        if time_limit is not None:
            milliseconds = math.ceil(limit * 1000)
            settings[self._statement_time] = (
                milliseconds / 1000 if self.is_mariadb else milliseconds
            )
            # The server frees the locks of a runner that has hung. A live one has longer than the
            # limit, so that it sees that for itself and keeps its connection.
            settings["wait_timeout"] = settings["net_write_timeout"] = math.ceil(limit + 1)
            self._alarms = [
                (limit * _LOCK_WAIT_SHARE, self._kill_if_blocked),
                (limit + _SERVER_GOES_FIRST, self._kill),
                (2 * limit + _ANSWER_AFTER_KILL, self._link.cut),  # undoing may take as long again
            ]
        self.in_transaction = True
        # This begins the transaction too, which saves a round trip.
        self._steadily(_set(settings | {"autocommit": 0}))
        self._may_idle = settings.get("wait_timeout", math.inf)

    def end(self, command: str) -> None:
        """COMMIT or ROLLBACK, whatever the server's `completion_type`."""
        self._may_idle = math.inf
        self._steadily(f"{command} AND NO CHAIN NO RELEASE")
        self.in_transaction = False
        self._alarms = []
        try:
            self._steadily(_set(self._unlimited | {"autocommit": 1}))
        except pymysql.Error:
            # The transaction has ended as asked. The lost connection will show at its next use.
            self._link.close()

    def _steadily(self, sql: str) -> None:
        """Run a statement that is never killed, though a silent server is given up."""
        with self._watched([(_ANSWER_TO_COMMIT, self._link.cut)]):
            self._link.driver.query(sql)

    def interrupt(self) -> None:
        """Have the running statement fail. It returns at once."""
        self._watchdog.replace([(0, self._kill), (_ANSWER_AFTER_KILL, self._link.cut)])

    def sever(self) -> None:
        self._link.cut()

    # The rest runs on the watchdog's thread.

    @contextlib.contextmanager
    def _beside(self) -> Iterator[Link]:
        """A second connection to the same server, which a balancer may not give."""
        options = dataclasses.replace(
            connection_options(self._source.fresh(), self._settings),
            connect_timeout=_ANSWER_BESIDE,
            read_timeout=_ANSWER_BESIDE,
        )
        with contextlib.closing(open_link(options)) as link:
            if _ask(link, _WHICH_SERVER) != self._server:
                raise SetupError("the second connection reached another server")
            yield link

    def _kill(self) -> None:
        if self._killed is None:
            reason = "the statement was stopped at the time limit"
            self._killed = pymysql.OperationalError(errors.INTERRUPTED, reason)
        try:
            with self._beside() as link:
                _ask(link, f"KILL QUERY {self._id}")
        except (pymysql.Error, SetupError):
            self._link.cut()

    def _kill_if_blocked(self) -> None:
        """Only with the PROCESS privilege can a wait for a row be seen to be this session's.

        Without it the statement has its full time, and `_ended_a_wait` then tells why it took it.
        """
        for_table = (
            "SELECT 1 FROM information_schema.processlist "
            f"WHERE id = {self._id} AND state LIKE 'Waiting for%lock'"
        )
        for_row = (
            "SELECT 1 FROM information_schema.innodb_trx "
            f"WHERE trx_mysql_thread_id = {self._id} AND trx_state = 'LOCK WAIT'"
        )
        with contextlib.suppress(pymysql.Error, SetupError), self._beside() as link:
            self._waits_seen = _waits(link)
            if _ask(link, for_table) or (self._waits_seen and _ask(link, for_row)):
                self._killed = _waited_too_long()
                _ask(link, f"KILL QUERY {self._id}")
            self._waits_seen = 0


def _waits(link: Link) -> int:
    rows = _ask(link, "SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'")
    return sum(int(waits) for _, waits in rows)


def _waited_too_long() -> Exception:
    reason = "the statement waited too long for another transaction's lock"
    return pymysql.OperationalError(errors.LOCK_WAIT_TIMEOUT, reason)


def _set(settings: dict[str, float]) -> str:
    return "SET " + ", ".join(f"{name} = {value}" for name, value in settings.items())
