"""PostgreSQL, through psycopg. No setting, lock or prepared statement outlives a transaction."""

import contextlib
import itertools
import os
import re
import socket
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import TransactionStatus

from carpool.migrations._model.errors import SetupError, UnreachableError
from carpool.migrations.stores._postgres import settings, wire
from carpool.migrations.stores._postgres.dialect import DIALECT, quoted
from carpool.migrations.stores._postgres.url import connection_options, split_options
from carpool.migrations.stores._postgres.values import Encoder
from carpool.migrations.stores._protocol import ErrorClass, Mode
from carpool.migrations.stores._settings import StoreSettings
from carpool.migrations.stores._sql.connection import SqlConnection
from carpool.migrations.stores._sql.pages import Pager, Pages
from carpool.migrations.stores._urls import UrlSource

_R = TypeVar("_R")

OLDEST_VERSION = 13
# A page may have this many rows only if they are known to be small.
_SMALL_PAGE_ROWS = 512

_ERROR_CLASSES = {
    **dict.fromkeys(["57014", "25P03", "25P04"], ErrorClass.TIMEOUT),
    **dict.fromkeys(["53200", "53400", "54000", "54001"], ErrorClass.TOO_LARGE),
    **dict.fromkeys(["55P03", "40001", "40P01"], ErrorClass.CONFLICT),
    **dict.fromkeys(["57P01", "57P02", "57P03", "57P05", "53300", "25006"], ErrorClass.RECONNECT),
    # A full disk, a failing one, and damaged data.
    **dict.fromkeys(["53100", "58030", "58P01", "XX001", "XX002"], ErrorClass.HALT),
}
_BEGIN = {
    Mode.READ: "BEGIN ISOLATION LEVEL READ COMMITTED",
    # Writing a row that has changed since it was read fails, and reading costs no locks.
    Mode.OPTIMISTIC: "BEGIN ISOLATION LEVEL REPEATABLE READ",
    Mode.LOCKING: "BEGIN ISOLATION LEVEL READ COMMITTED",
}
_COLUMN_NAME = re.compile(r'(?:(?:"(?:[^"]|"")*"|\w+)\.)*(?:"((?:[^"]|"")*)"|(\w+))')


class _ConnectionLost(psycopg.OperationalError):
    """psycopg gives the same bare error for this as for, say, too many parameters."""


class PostgresConnection(SqlConnection):
    dialect = DIALECT
    driver_error = psycopg.Error

    def __init__(self, source: UrlSource, given: StoreSettings) -> None:
        super().__init__()
        self._source, self._given = source, given
        self._prelude: list[str] = []  # what each transaction starts with
        self._driver: psycopg.Connection[Any] | None = None
        self._cursor_numbers = itertools.count()
        self._may_lock = True
        self.locking = False
        self._row_security: list[str] = []
        self.output = settings.Output()

    @property
    def driver(self) -> psycopg.Connection[Any]:
        return self._open()

    def _open(self) -> psycopg.Connection[Any]:
        if self._driver is None:
            options = connection_options(self._source.fresh())
            asked: dict[str, str] = {}
            if text := options.get("options", os.environ.get("PGOPTIONS")):
                asked, options["options"] = split_options(text)
            self._prelude = settings.for_each_transaction(asked, self._given)
            self._driver = psycopg.connect(autocommit=True, prepare_threshold=None, **options)
            role = self._given.role or asked.get("role", "none")
            self.role = self._driver.info.user if role == "none" else role
            self.encoder = Encoder(self._driver, self.json)
        return self._driver

    @property
    def is_yugabyte(self) -> bool:
        return "-YB-" in (self.driver.info.parameter_status("server_version") or "")

    def connect(self) -> None:
        try:
            version = self.driver.info.server_version // 10_000
            if self._prelude:
                self._check_settings()
        except psycopg.Error as error:
            kind = UnreachableError if isinstance(error, psycopg.OperationalError) else SetupError
            raise self._source.last.cannot_connect(str(error), kind) from None
        if version < OLDEST_VERSION:
            raise SetupError(
                f"{self._source} is PostgreSQL {version}, "
                f"and carpool needs {OLDEST_VERSION} or later. Upgrade the server."
            )

    def _check_settings(self) -> None:
        """The search path passes over a schema that is missing or closed, and says nothing."""
        schema = self._given.schema
        found = self._execute(
            "SELECT has_schema_privilege(oid, 'USAGE') FROM pg_catalog.pg_namespace "
            f"WHERE nspname = {quoted(schema)}"
        ).fetchone()
        if schema and found != (True,):
            flaw = "this role has no USAGE on the schema" if found else "there is no schema"
            raise SetupError(f"{flaw} {schema!r} in {self._source}")

    def disconnect(self) -> None:
        self.output = settings.Output()
        if self._driver is not None:
            driver, self._driver = self._driver, None
            driver.close()

    def interrupt(self) -> None:
        if (driver := self._driver) is not None:
            driver.cancel_safe(timeout=1)

    def sever(self) -> None:
        if (driver := self._driver) is not None:
            with (
                contextlib.suppress(OSError, psycopg.Error),
                socket.socket(fileno=socket.dup(driver.fileno())) as duplicate,
            ):
                duplicate.shutdown(socket.SHUT_RDWR)

    def perform(self, work: Callable[[], _R]) -> _R:
        try:
            return work()
        except psycopg.DatabaseError as error:
            if error.sqlstate is None and (self._driver is None or self._driver.closed):
                raise _ConnectionLost(self._source.mask(str(error))) from None
            if error.diag.source_function == "check_enable_rls":
                said = str(error.diag.message_primary).replace('"', "'")
                raise SetupError(
                    f"{said}, which may hide rows from this role. Use a role with BYPASSRLS, or "
                    "pass allow_row_security=True if only the visible rows are meant."
                ) from error
            raise

    def classify_driver_error(self, error: BaseException) -> ErrorClass:
        state = (error.sqlstate or "") if isinstance(error, psycopg.Error) else ""
        if isinstance(error, _ConnectionLost) or state.startswith("08"):
            return ErrorClass.RECONNECT
        return _ERROR_CLASSES.get(state, ErrorClass.FATAL)

    def unknown_column(self, error: BaseException, sql: str) -> str | None:
        if not isinstance(error, psycopg.errors.UndefinedColumn):
            return None
        name = _COLUMN_NAME.match(sql, int(error.diag.statement_position or 1) - 1)
        return name and (name[2].lower() if name[1] is None else name[1].replace('""', '"'))

    def _execute(self, sql: str, params: Any = None) -> psycopg.RawCursor[Any]:
        # Statements that are sent together are one transaction, which is how long settings last.
        is_idle = self.driver.pgconn.transaction_status == TransactionStatus.IDLE
        return self._after(self._prelude if is_idle else [], sql, params)

    def _after(self, statements: list[str], sql: str, params: Any = None) -> psycopg.RawCursor[Any]:
        """The result of `sql`, which shares its round trip with `statements`."""
        # A raw cursor gives "%" no meaning.
        cursor = psycopg.RawCursor(self.driver)
        cursor.execute("; ".join([*statements, sql]).encode(), params or None)
        for _ in statements:
            cursor.nextset()
        return cursor

    def render(self, *, exact: bool) -> None:
        """Have values rendered exactly, for reading them, or as the user's settings say."""
        if statements := self.output.switch(exact=exact):
            self._execute("; ".join(statements))

    def run(self, sql: str, params: Any = None, *, exact: bool = True) -> psycopg.RawCursor[Any]:
        self.render(exact=exact)
        return self._execute(sql, params)

    def write(self, sql: str, params: Any = None) -> int:
        return self.run(sql, params, exact=False).rowcount

    def seek(self, sql: str, *, exact: bool = True) -> psycopg.RawCursor[Any]:
        """Run a statement that must follow an index, and leave the planner as it was."""
        script = "; ".join([*settings.FOLLOW_INDEX, sql, *settings.PLAN_FREELY])
        cursor = self.run(script, exact=exact)
        for _ in settings.FOLLOW_INDEX:
            cursor.nextset()
        return cursor

    def pages(
        self, sql: str, limit: float, pager: Pager, run: Callable[[str], psycopg.RawCursor[Any]]
    ) -> Pages:
        """The rows of a query, of which there are at most `limit`. `run` is what starts it."""
        if limit <= pager.rows:
            yield run(sql).fetchall()
            return
        name = self.cursor_name()
        run(f"DECLARE {name} NO SCROLL CURSOR FOR {sql}")
        pgconn, loader = self.driver.pgconn, Transformer(self.driver)
        asked = 0  # the rows of the FETCH that is running
        try:
            with contextlib.suppress(GeneratorExit):
                while limit > 0:
                    wanted, asked = asked or self._fetch(name, pager), 0
                    page = wire.receive(pgconn)
                    limit = limit - wanted if page.ntuples == wanted else 0
                    # The server can fill the next page while Python reads this one.
                    if limit > 0 and pager.rows >= _SMALL_PAGE_ROWS:
                        asked = self._fetch(name, pager)
                    loader.set_pgresult(page)
                    yield loader.load_rows(0, page.ntuples, tuple)
        finally:
            if asked:
                wire.receive(pgconn)
        # An open cursor holds memory on the server, and makes it refuse DDL on the table.
        self._execute(f"CLOSE {name}")

    def _fetch(self, cursor: str, pager: Pager) -> int:
        wire.send(self.driver.pgconn, f"FETCH {pager.rows} FROM {cursor}")
        return pager.rows

    def cursor_name(self) -> str:
        return f"carpool_{next(self._cursor_numbers)}"

    def begin(self, mode: Mode, time_limit: float | None) -> None:
        if mode is Mode.LOCKING and not self._may_lock:
            mode = Mode.OPTIMISTIC
        self.locking = mode is Mode.LOCKING
        self._open()
        limits = settings.time_limits(time_limit)
        self._then_note_output([_BEGIN[mode], *self._prelude, *self._row_security, *limits])

    def allow_row_security(self, allowed: bool) -> None:
        """From now on. With it off, the server refuses any statement that a policy would affect."""
        self._row_security = [f"SET LOCAL row_security = {'on' if allowed else 'off'}"]
        self.run(*self._row_security)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self.begin(Mode.READ, None)
            yield
            self.commit()
        finally:
            self.rollback()

    def note_setting(self, statement: str) -> None:
        """The user's SET or RESET has just run. To the user, a default is what the URL says."""
        self._then_note_output(settings.undone_by(statement, self._prelude))

    def _then_note_output(self, statements: list[str]) -> None:
        self.output = settings.Output(self._after(statements, settings.SHOW_OUTPUT).fetchall()[0])

    def do_without_locks(self) -> Exception:
        """From now on a stale write fails instead. Returns the error that ends this attempt."""
        self._may_lock = False
        return psycopg.errors.SerializationFailure("the rows that were read cannot be locked")

    def commit(self) -> None:
        self.render(exact=False)  # for deferred triggers
        self.output = settings.Output()
        if self._execute("COMMIT").statusmessage != "COMMIT":
            raise psycopg.InternalError("the transaction had failed, and was rolled back")

    def rollback(self) -> None:
        self.output = settings.Output()
        try:
            if self._driver and self._driver.info.transaction_status != TransactionStatus.IDLE:
                self._execute("ROLLBACK")
        except psycopg.Error:
            self.disconnect()
