"""SQLite, through the standard library's driver."""

import contextlib
import math
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._protocol import ErrorClass, Mode
from carpool.migrations.stores._sql.connection import SqlConnection
from carpool.migrations.stores._sql.pages import Pager, Pages
from carpool.migrations.stores._sqlite import vacuum
from carpool.migrations.stores._sqlite.dialect import DIALECT
from carpool.migrations.stores._sqlite.url import locate
from carpool.migrations.stores._urls import UrlSource

OLDEST_VERSION = 3, 35

# A writer that waits for the lock sleeps between looks, for up to half as long as it has waited
# and 100 ms at most. So a gap that is a little longer is sure to let it in.
_GAP_MARGIN_SECONDS = 0.012
_LONGEST_GAP_SECONDS = 0.115
_SHORT_HOLD_SECONDS = 0.02  # transactions in a row get no gap until they come to this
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


class _Gaps:
    """SQLite has one write lock and no queue for it, so others get it only if we leave gaps."""

    def __init__(self) -> None:
        self._taken_at: float | None = None
        self._freed_at = -math.inf
        self._held = 0.0

    def wait(self) -> None:
        """Leave what remains of a gap, before the lock is taken again."""
        gap = min(self._held / 2 + _GAP_MARGIN_SECONDS, _LONGEST_GAP_SECONDS)
        left = gap - (time.monotonic() - self._freed_at)
        if left <= 0 or self._held > _SHORT_HOLD_SECONDS:
            time.sleep(max(left, 0))
            self._held = 0

    def taken(self) -> None:
        self._taken_at = time.monotonic()

    def freed(self) -> None:
        if self._taken_at is not None:
            self._freed_at = time.monotonic()
            self._held, self._taken_at = self._held + self._freed_at - self._taken_at, None


class SqliteConnection(SqlConnection):
    dialect = DIALECT
    driver_error = sqlite3.Error

    def __init__(self, source: UrlSource, functions: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__()
        self._source, self._functions = source, functions
        self._driver: sqlite3.Connection | None = None
        self._gaps = _Gaps()
        self.walked_by_rowid: str | None = None  # the table, if VACUUM could upset its scan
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
            for name, function in self._functions.items():
                driver.create_function(name, -1, function, deterministic=True)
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

    def run_many(self, sql: str, rows: Iterator[tuple[Any, ...]]) -> int:
        self._deadline = time.monotonic() + self._time_limit
        return max(self.driver.executemany(sql, rows).rowcount, 0)

    def begin(self, mode: Mode, time_limit: float | None) -> None:
        if mode is Mode.READ:
            self.run("BEGIN")
        else:
            self._gaps.wait()
            self.run("BEGIN IMMEDIATE")
            self._gaps.taken()
            if self.walked_by_rowid is not None:
                vacuum.watch(self.run)
        self._time_limit = time_limit or math.inf

    def commit(self) -> None:
        self._time_limit = math.inf
        self.run("COMMIT")
        self._gaps.freed()

    def rollback(self) -> None:
        self._time_limit = math.inf
        try:
            if self._driver is not None and self._driver.in_transaction:
                self.run("ROLLBACK")
        except sqlite3.Error:
            self.disconnect()
        self._gaps.freed()
