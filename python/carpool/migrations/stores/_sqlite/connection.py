"""SQLite, through the standard library's driver."""

import contextlib
import math
import sqlite3
import time
from collections.abc import Iterator
from typing import Any

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._protocol import ErrorClass, Mode
from carpool.migrations.stores._sql.connection import SqlConnection
from carpool.migrations.stores._sql.pages import Pager, Pages
from carpool.migrations.stores._sqlite.dialect import DIALECT
from carpool.migrations.stores._sqlite.url import locate
from carpool.migrations.stores._urls import UrlSource

OLDEST_VERSION = 3, 35

# A waiting writer looks for the lock every 100 ms, so only a longer gap is sure to let it in.
_HOLD_SECONDS = 0.5
_GAP_SECONDS = 0.115
# Without WAL, new readers are locked out for as long as a commit waits for old ones.
_PATIENCE_SECONDS = 0.5

_ERROR_CLASSES = {
    sqlite3.SQLITE_INTERRUPT: ErrorClass.TIMEOUT,
    sqlite3.SQLITE_BUSY: ErrorClass.RECONNECT,
    sqlite3.SQLITE_LOCKED: ErrorClass.RECONNECT,
    sqlite3.SQLITE_FULL: ErrorClass.HALT,
    sqlite3.SQLITE_IOERR: ErrorClass.HALT,
    sqlite3.SQLITE_CORRUPT: ErrorClass.HALT,
}


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def paged(cursor: sqlite3.Cursor, pager: Pager) -> Pages:
    with contextlib.closing(cursor):
        while page := cursor.fetchmany(pager.rows):
            yield page


class _Turns:
    """SQLite has one write lock and no queue for it, so others get it only if we leave gaps."""

    def __init__(self) -> None:
        self._taken_at: float | None = None
        self._freed_at = -math.inf
        self._held = self._last_held = 0.0

    def wait(self, time_limit: float) -> None:
        """Leave a gap, if another hold like the last would be too much."""
        most = min(_HOLD_SECONDS, time_limit / 2)
        free_for = time.monotonic() - self._freed_at
        if free_for >= _GAP_SECONDS or self._held + self._last_held > most:
            time.sleep(max(0, _GAP_SECONDS - free_for))
            self._held = 0

    def taken(self) -> None:
        self._taken_at = time.monotonic()

    def freed(self) -> None:
        if self._taken_at is not None:
            self._freed_at = time.monotonic()
            self._last_held, self._taken_at = self._freed_at - self._taken_at, None
            self._held += self._last_held


class SqliteConnection(SqlConnection):
    dialect = DIALECT
    driver_error = sqlite3.Error

    def __init__(self, source: UrlSource) -> None:
        super().__init__()
        self._source = source
        self._driver: sqlite3.Connection | None = None
        self._turns = _Turns()
        self._patience = _PATIENCE_SECONDS
        self._time_limit = self._deadline = math.inf

    @property
    def driver(self) -> sqlite3.Connection:
        if self._driver is None:
            file = locate(self._source.fresh())
            self._patience = _PATIENCE_SECONDS if file.timeout is None else file.timeout
            driver = sqlite3.connect(file.uri, uri=True, isolation_level=None, timeout=0.01)
            driver.set_progress_handler(lambda: time.monotonic() > self._deadline, 20_000)
            driver.execute(f"PRAGMA foreign_keys = {int(file.foreign_keys)}")
            self._driver = driver
            # Spilling a transaction's pages to the file would lock readers out until it ends.
            self.run("PRAGMA cache_spill = 8000")
        return self._driver

    def connect(self) -> None:
        if sqlite3.sqlite_version_info < OLDEST_VERSION:
            raise SetupError(
                f"this Python has SQLite {sqlite3.sqlite_version}, and carpool needs "
                f"{'.'.join(map(str, OLDEST_VERSION))} or later. Use a newer build of Python."
            )
        try:
            self.run("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()
        except sqlite3.Error as error:
            if self.classify(error) is ErrorClass.FATAL:
                raise SetupError(f"cannot open {self._source}: {error}") from None

    def disconnect(self) -> None:
        if self._driver is not None:
            driver, self._driver = self._driver, None
            driver.close()

    def interrupt(self) -> None:
        self._deadline = -math.inf

    def classify_driver_error(self, error: BaseException) -> ErrorClass:
        return _ERROR_CLASSES.get(_code(error), ErrorClass.FATAL)

    def unknown_column(self, error: BaseException, sql: str) -> str | None:
        # Every mistake in SQL has the same code here.
        before, _, name = str(error).partition("no such column: ")
        return None if before else name.partition(" - ")[0].strip('"')

    def run(self, sql: str, params: Any = None) -> sqlite3.Cursor:
        # SQLite's own waiting backs off, and so loses every race against a busy writer.
        started = time.monotonic()
        while True:
            self._deadline = time.monotonic() + self._time_limit
            try:
                return self.driver.execute(sql, params or ())
            except sqlite3.OperationalError as error:
                waited = time.monotonic() - started
                if _code(error) != sqlite3.SQLITE_BUSY or waited > self._patience:
                    raise
                if self._deadline == -math.inf:
                    raise

    def run_many(self, sql: str, rows: Iterator[tuple[Any, ...]]) -> None:
        self._deadline = time.monotonic() + self._time_limit
        self.driver.executemany(sql, rows)

    def begin(self, mode: Mode, time_limit: float | None) -> None:
        if mode is Mode.READ:
            self.run("BEGIN")
        else:
            self._turns.wait(time_limit or math.inf)
            self.run("BEGIN IMMEDIATE")
            self._turns.taken()
        self._time_limit = time_limit or math.inf

    def commit(self) -> None:
        self._time_limit = math.inf
        self.run("COMMIT")
        self._turns.freed()

    def rollback(self) -> None:
        self._time_limit = math.inf
        try:
            if self._driver is not None and self._driver.in_transaction:
                self.run("ROLLBACK")
        except sqlite3.Error:
            self.disconnect()
        self._turns.freed()
