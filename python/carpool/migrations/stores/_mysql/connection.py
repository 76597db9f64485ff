"""The store's connection, which opens a session whenever it has none."""

import re
from typing import Any

import pymysql
from pymysql.cursors import Cursor

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._mysql import errors
from carpool.migrations.stores._mysql.dialect import MysqlDialect
from carpool.migrations.stores._mysql.session import Session
from carpool.migrations.stores._protocol import ErrorClass, Mode
from carpool.migrations.stores._settings import StoreSettings
from carpool.migrations.stores._sql.connection import KeyTaken, SqlConnection
from carpool.migrations.stores._sql.pages import Pager, Pages
from carpool.migrations.stores._urls import UrlSource


class MysqlConnection(SqlConnection):
    dialect = MysqlDialect()
    driver_error = pymysql.Error

    def __init__(self, source: UrlSource, settings: StoreSettings) -> None:
        super().__init__()
        self.source, self._settings = source, settings
        self._session: Session | None = None
        # Nothing here notices a write from a stale read, so both modes that write lock.
        self.locking = False
        self.written: set[str] = set()  # each table that it has written to, as SQL

    @property
    def session(self) -> Session:
        if self._session is None:
            self._session = Session(self.source, self._settings)
        return self._session

    def connect(self) -> None:
        try:
            self.run("DO 0")
        except pymysql.Error as error:
            url, schema = self.source.last, self._settings.schema
            if schema and errors.number_of(error) == errors.UNKNOWN_DATABASE:
                raise SetupError(f"there is no schema {schema!r} on the server of {url}") from None
            raise url.cannot_connect(errors.message_of(error)) from None

    def disconnect(self) -> None:
        if self._session is not None:
            session, self._session = self._session, None
            session.close()

    def run(self, sql: str, params: Any = None) -> Cursor:
        try:
            return self.session.run(sql)
        except pymysql.IntegrityError as error:
            if errors.number_of(error) == errors.DUPLICATE_KEY:
                raise KeyTaken("another runner created the same record first") from error
            raise

    def write(self, sql: str | bytes, params: Any = None) -> int:
        return self.session.write(sql).rowcount

    def pages(self, sql: str | bytes, pager: Pager) -> Pages:
        with self.session.select(sql) as rows:
            while page := rows.fetchmany(pager.rows):
                yield list(page)

    def interrupt(self) -> None:
        if (session := self._session) is not None:
            session.interrupt()

    def sever(self) -> None:
        if (session := self._session) is not None:
            session.sever()

    def begin(self, mode: Mode, time_limit: float | None) -> None:
        self.locking = mode is not Mode.READ
        self.session.begin(time_limit)

    def commit(self) -> None:
        try:
            self.session.end("COMMIT")
        except pymysql.Error as error:
            # A commit that was interrupted may still have happened.
            if errors.classify(error) is ErrorClass.TIMEOUT:
                raise pymysql.OperationalError(errors.LOST, errors.message_of(error)) from error
            raise

    def rollback(self) -> None:
        try:
            if self._session is not None and self._session.in_transaction:
                self._session.end("ROLLBACK")
        except pymysql.Error:
            self.disconnect()

    def classify_driver_error(self, error: BaseException) -> ErrorClass:
        return errors.classify(error)

    def unknown_column(self, error: BaseException, sql: str) -> str | None:
        if errors.number_of(error) != errors.UNKNOWN_COLUMN:
            return None
        quoted = re.search(r"'(.*?)' ", errors.message_of(error))
        return quoted[1] if quoted else None
