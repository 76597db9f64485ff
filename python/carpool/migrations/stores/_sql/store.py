"""A SQL database as a store: the user's tables, on top of carpool's own."""

from abc import abstractmethod
from collections.abc import Iterable, Set
from typing import Any

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._protocol import Found, ReadBudget, Selection, Verb
from carpool.migrations.stores._settings import StoreSettings
from carpool.migrations.stores._sql.connection import SqlConnection, threaded
from carpool.migrations.stores._sql.exact import SqlExactTable
from carpool.migrations.stores._sql.indirect import IndirectWrites
from carpool.migrations.stores._sql.keyed import KeyedTable
from carpool.migrations.stores._sql.scan import SqlScan, open_scans
from carpool.migrations.stores._sql.schema import Reference
from carpool.migrations.stores._sql.state import SqlStateStore
from carpool.migrations.stores._sql.table import SqlTable
from carpool.migrations.stores._sql.words import Name


class SqlStore(SqlStateStore):
    _exact_table: type[SqlExactTable]

    def __init__(self, connection: SqlConnection, settings: StoreSettings) -> None:
        super().__init__(connection, settings.home)
        self.settings = settings
        self._indirect = self._new_indirect()
        self._by_name: dict[str, KeyedTable] = {}
        self._by_sql: dict[str, KeyedTable] = {}

    @abstractmethod
    def _describe(self, name: str) -> SqlTable:
        """The table that the user calls this, or an `UnknownNameError`."""

    @abstractmethod
    def _definitions(self, views: Set[Name], functions: Set[Name]) -> Iterable[str]:
        """The SQL behind those that are views and functions, if this role may see it."""

    @abstractmethod
    def _triggers(self, table: Name, verb: Verb) -> Iterable[str]:
        """The SQL of the triggers and rules that such a write sets off, if this role may see it."""

    @abstractmethod
    def _references(self, table: Name) -> Iterable[Reference]: ...

    @abstractmethod
    def _has_table(self, name: str) -> bool: ...

    @abstractmethod
    def _raw(self, statement: Any, params: Any, budget: ReadBudget | None) -> Found: ...

    def _new_indirect(self) -> IndirectWrites:
        return IndirectWrites(
            self.dialect.tokens, self._definitions, self._triggers, self._references
        )

    def _check_state_schema(self, name: str, schema: str, bare_name: str) -> None:
        """A state for each tenant, and one table found for all, would change it once for each."""
        home = self.settings.home
        is_elsewhere = home not in (None, schema) and name.lower() == bare_name.lower()
        if is_elsewhere and self._existing([bare_name]):
            raise SetupError(
                f"{name!r} is found in schema {schema!r}, but the state is kept in {home!r}, which "
                f"has a table of that name too. For that tenant, give schema={home!r} (--schema) "
                f"instead of state_schema. For the one found, write '{schema}.{bare_name}'."
            )

    def _check_tenant(self, table: SqlTable) -> None:
        tenant = self.settings.schema
        if tenant and not table.sql.startswith(f"{self.dialect.quote(tenant)}."):
            raise SetupError(
                f"table {table.name!r} is not in schema {tenant!r}, so each tenant's run would "
                "change it again. Migrate a table that tenants share without a schema."
            )

    def another(self) -> "SqlStore | None":
        return None

    async def check_deferred(self) -> None:
        """Not every database can defer a check, or be asked to make it early."""

    async def table_id(self, name: str) -> str | None:
        """Most databases alter a table by putting a copy in its place."""
        return None

    async def state_id(self) -> str | None:
        return None

    async def table(self, name: str) -> KeyedTable:
        if name not in self._by_name:
            table = await self.call(lambda: self._describe(name))
            self._by_name[name] = self._by_sql.setdefault(table.sql, KeyedTable(table))
        return self._by_name[name]

    def forget_tables(self) -> None:
        self._indirect = self._new_indirect()
        self._by_name.clear()
        self._by_sql.clear()

    def exact(self, table: Any) -> SqlExactTable:
        return self._exact_table(table)

    @threaded
    def has_table(self, name: str) -> bool:
        return self._has_table(name)

    async def scans(self, selection: Selection) -> list[SqlScan]:
        self.forget_tables()
        table = await self.table(selection.table)
        self._check_tenant(table.sql)
        return await table.call(
            lambda: open_scans(table, selection, self._definitions, self._indirect)
        )

    @threaded
    def raw(self, statement: Any, params: Any, budget: ReadBudget | None) -> Found:
        found = self._raw(statement, params, budget)
        is_text = isinstance(statement, str)
        if found.written is None and is_text and self._indirect.of_calls(statement):
            return found._replace(written=0)
        return found
