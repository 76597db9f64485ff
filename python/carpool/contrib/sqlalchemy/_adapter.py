"""SQLAlchemy's models and connections, as `Migrations` asks for them."""

import asyncio
import copy
import functools
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import event, orm

from carpool.contrib._write_guard import guarded, refuse_write
from carpool.contrib.sqlalchemy._models import Describer, subject_of
from carpool.contrib.sqlalchemy._types import Types, json_functions
from carpool.migrations import UnreachableError
from carpool.migrations.adapters import Adapter, ConnectionSettings, Database, Model

_POSTGRESQL = (
    "SELECT current_setting('search_path'), current_setting('role'), current_setting('TimeZone')"
)
_MYSQL = "SELECT DATABASE(), nullif(@@session.time_zone, @@global.time_zone)"


class SqlAlchemyAdapter(Adapter):
    """Takes a `Table`, a mapped class or a `select()` as a table, and follows an `Engine`.

    Args:
        connection: One to follow in place of a new one of the engine's. It is asked at once.
    """

    def __init__(self, connection: sa.Connection | None = None) -> None:
        self._settings = ConnectionSettings()
        self._schemas: dict[str | None, str | None] = {}
        self._vendor: str | None = None
        self._json: tuple[Callable[[Any], Any], ...] = ()
        if connection is not None:
            self._follow(connection, _settings_of(connection))

    def _follow(self, source: sa.Engine | sa.Connection, settings: ConnectionSettings) -> None:
        self._schemas = dict(source.get_execution_options().get("schema_translate_map") or {})
        self._settings, self._vendor = settings, source.dialect.name
        self._json = json_functions(source.dialect)

    def check(self, table: object) -> None:
        kinds = sa.TableClause, sa.Select, sa.CompoundSelect, orm.Mapper
        if not (
            isinstance(table, str | orm.Query)
            or isinstance(sa.inspect(table, raiseerr=False), kinds)
        ):
            raise TypeError(
                "table must be a name, or SQLAlchemy's Table, mapped class or select(), not "
                f"a {type(table).__name__}"
            )

    def connect(self, url: object, tables: Iterable[object]) -> Adapter:
        other = copy.copy(self)
        other._follow_url(url, tables)  # noqa: SLF001
        return other

    def _follow_url(self, url: object, tables: Iterable[object]) -> None:
        if self._vendor is None and isinstance(
            engine := getattr(url, "sync_engine", url), sa.Engine
        ):
            self._follow(engine, _ask(engine))
        if self._schemas and (tenant := self._tenant(tables)):
            path, first = self._settings.search_path, '"' + tenant.replace('"', '""') + '"'
            path = path and f"{first}, {path}"
            self._settings = replace(self._settings, schema=tenant, search_path=path)

    def _tenant(self, tables: Iterable[object]) -> str | None:
        """The schema that stands in for the default one, or for that of all the tables."""
        if self._vendor in (None, "sqlite"):
            return None
        if None in self._schemas:
            return self._schemas[None]
        subjects = [subject_of(each) for each in tables if not isinstance(each, str)]
        named = {getattr(getattr(each, "local_table", each), "schema", None) for each in subjects}
        targets = {self._schemas.get(schema) for schema in named}
        return targets.pop() if len(targets) == 1 else None

    def settings(self) -> ConnectionSettings:
        return replace(self._settings, functions={"regexp": _regexp})

    def resolve(self, table: object, database: Database) -> Model | str:
        if isinstance(table, str):
            return super().resolve(table, database)
        self.check(table)
        return Describer(Types(database.vendor, *self._json), self._schemas).describe(table)

    def wrap(
        self, function: Callable[..., Any], database: Database, *, external: bool
    ) -> Callable[..., Any]:
        if not event.contains(sa.Engine, "before_cursor_execute", _refuse_writes):
            event.listen(sa.Engine, "before_cursor_execute", _refuse_writes)
        return guarded(function, database, external=external)


def _ask(engine: sa.Engine) -> ConnectionSettings:
    """Its `connect_args` and its events may set anything, which only a connection can tell."""
    if engine.dialect.name == "sqlite":
        return ConnectionSettings()
    try:
        if engine.dialect.is_async:
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, _ask_async(engine)).result()
        with engine.connect() as connection:
            return _settings_of(connection)
    except (sa.exc.DBAPIError, sa.exc.TimeoutError, OSError) as error:
        reason = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        raise UnreachableError(f"the engine cannot connect: {reason}") from None


async def _ask_async(engine: sa.Engine) -> ConnectionSettings:
    from sqlalchemy.ext.asyncio import AsyncEngine  # it needs greenlet, which is optional

    # The connections of the engine's own pool belong to another event loop.
    twin = AsyncEngine(sa.Engine(engine.pool.recreate(), engine.dialect, engine.url))
    try:
        async with twin.connect() as connection:
            return await connection.run_sync(_settings_of)
    finally:
        await twin.dispose()


def _settings_of(connection: sa.Connection) -> ConnectionSettings:
    if connection.dialect.name == "postgresql":
        path, role, zone = connection.exec_driver_sql(_POSTGRESQL).one()
        return ConnectionSettings(search_path=path, role=role, time_zone=zone)
    if connection.dialect.name in ("mysql", "mariadb"):
        database, zone = connection.exec_driver_sql(_MYSQL).one()
        is_switched = database != connection.engine.url.database
        return ConnectionSettings(schema=database if is_switched else None, time_zone=zone)
    return ConnectionSettings()


def _regexp(pattern: str, text: str | None) -> bool | None:
    return None if text is None else re.search(pattern, text) is not None


def _refuse_writes(connection: sa.Connection, cursor: object, sql: str, *_: object) -> None:
    refuse_write(sql, "SQLAlchemy", functools.partial(_database_of, connection.engine.url))


def _database_of(url: sa.URL) -> Database:
    vendor = url.get_backend_name().replace("mariadb", "mysql")
    return Database(vendor, url.host or "", url.database or "")
