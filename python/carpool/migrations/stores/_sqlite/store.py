"""SQLite as a store."""

import math
import time
from collections.abc import Iterable, Sequence, Set
from typing import Any

from carpool.migrations._model.errors import SetupError
from carpool.migrations._model.state import StateTable
from carpool.migrations.stores._lag import Primary, Replica
from carpool.migrations.stores._protocol import Found, Mode, ReadBudget, Verb
from carpool.migrations.stores._settings import StoreSettings, has_no_schemas
from carpool.migrations.stores._sql.connection import threaded
from carpool.migrations.stores._sql.pages import Pager
from carpool.migrations.stores._sql.schema import Reference
from carpool.migrations.stores._sql.store import SqlStore
from carpool.migrations.stores._sql.text import command_of, only_reads
from carpool.migrations.stores._sql.words import Name
from carpool.migrations.stores._sqlite import catalog, vacuum
from carpool.migrations.stores._sqlite.connection import SqliteConnection, paged
from carpool.migrations.stores._sqlite.exact import SqliteExactTable
from carpool.migrations.stores._sqlite.table import SqliteTable
from carpool.migrations.stores._urls import UrlSource


class SqliteStore(SqlStore):
    connection: SqliteConnection
    _exact_table = SqliteExactTable
    single_writer = True

    def __init__(self, source: UrlSource, settings: StoreSettings) -> None:
        if settings.schema:
            raise has_no_schemas("SQLite")
        super().__init__(SqliteConnection(source, settings.functions), StoreSettings())

    async def schemas(self) -> list[str]:
        raise has_no_schemas("SQLite")

    def _clock(self) -> int:
        return time.time_ns() // 1_000_000

    async def now(self, *, fresh: bool = False) -> int:
        return self._clock()  # An embedded database's clock is the machine's.

    def _existing(self, names: Sequence[str]) -> set[str]:
        return set(names).intersection(catalog.table_names(self.connection))

    def _script(
        self, missing: Sequence[StateTable], tables: Sequence[StateTable], roles: Sequence[str]
    ) -> list[str]:
        if roles:
            raise SetupError("SQLite has no roles to grant to. The file's permissions decide.")
        return list(map(self._definition, missing))

    def _create(self, roles: Sequence[str], *, on_request: bool) -> None:
        statements = self._script(self._missing(), (), roles)
        try:
            self.connection.begin(Mode.LOCKING, None)
            for statement in statements:
                self.connection.run(statement)
            self.connection.commit()
        finally:
            self.connection.rollback()

    def _describe(self, name: str) -> SqliteTable:
        name = catalog.find_table(self.connection, name)
        return SqliteTable(self.connection, catalog.Description(self.connection, name))

    def _definitions(self, views: Set[Name], functions: Set[Name]) -> Iterable[str]:
        if not views:
            return []
        wanted = {each.name.casefold() for each in views}
        found = self.connection.run("SELECT name, sql FROM sqlite_master WHERE type = 'view'")
        return [sql for name, sql in found if name.casefold() in wanted]

    def _triggers(self, table: Name, verb: Verb) -> Iterable[str]:
        return catalog.triggers(self.connection, table, verb)

    def _references(self, table: Name) -> Iterable[Reference]:
        return catalog.references(self.connection, table.name)

    def _has_table(self, name: str) -> bool:
        return name in catalog.table_names(self.connection)

    @threaded
    def table_id(self, name: str) -> str | None:
        """To a scan that follows rowids, a table with new ones is another table."""
        if name != self.connection.walked_by_rowid:
            return None
        return f"rowids {vacuum.count(self.connection.run)}"

    async def as_primary(self, *, has_named_replicas: bool) -> Primary:
        return Primary()

    async def as_replica(self, log: str) -> Replica:
        raise SetupError("a SQLite file cannot be a replica. Leave it out of replicas.")

    def _raw(self, statement: Any, params: Any, budget: ReadBudget | None) -> Found:
        command, driver = command_of(statement, nested_comments=False), self.connection.driver
        before = driver.total_changes
        cursor = self.connection.run(statement, params)
        names = [column[0] for column in cursor.description or ()]
        pager = Pager()
        rows, nbytes = pager.gather(paged(cursor, pager), budget or ReadBudget(math.inf, math.inf))
        written = cursor.rowcount if cursor.rowcount >= 0 else driver.total_changes - before
        groups = [[dict(zip(names, row, strict=True)) for row in rows]] if budget else []
        return Found(groups, nbytes, None if only_reads(statement, command) else written)
