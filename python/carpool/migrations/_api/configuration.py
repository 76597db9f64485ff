"""The part of `Migrations` that says which database, and which framework, it is for."""

import copy
import importlib
import sys
from dataclasses import dataclass, field, replace
from typing import Self

from carpool.migrations._api import checks
from carpool.migrations._api.definitions import Definitions
from carpool.migrations._engine.blocking import blocking
from carpool.migrations._engine.recipe import Recipe
from carpool.migrations._model.definition import Definition, Target
from carpool.migrations._model.specs import Limits, checked_name
from carpool.migrations.adapters import Adapter, Database
from carpool.migrations.stores._registry import Address, DatabaseUrl, checked_url, mask_url
from carpool.resilience import Retry

_DEFAULT_LIMITS = Limits()
_DEFAULT_RECONNECT = Retry(max_retries=1000, delay="50ms", max_delay="2s", max_elapsed="1m")
_VENDORS = {"postgres": "postgresql", "mariadb": "mysql", "sqlite3": "sqlite", "file": "sqlite"}


@dataclass(frozen=True)
class _Asked(Address):
    """An address, and the adapter that has asked the framework about it."""

    adapter: Adapter = field(default_factory=Adapter)


class Configuration(Definitions):
    def __init__(
        self,
        url: DatabaseUrl | None = None,
        *,
        initial_batch_size: int = 100,
        limits: Limits = _DEFAULT_LIMITS,
        target: Target = 0.5,
        reconnect: Retry = _DEFAULT_RECONNECT,
        state_schema: str | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        """Say where the database is. Nothing connects yet.

        Args:
            url: A database URL, the path of a SQLite file, or SQLAlchemy's `Engine`, `AsyncEngine`
                or `URL`. It may be a function that returns one, which is then called for each new
                connection, for a password that expires. By default, `CARPOOL_DATABASE_URL` is read
                at each call.
            initial_batch_size: The rows in a migration's first batch.
            limits: What one transaction may use.
            target: The share of the tightest limit that each batch aims to use. `"auto"` makes
                fewer, fuller batches.
            reconnect: How to retry a lost connection. By default, for about a minute.
            state_schema: The schema for carpool's own tables. On PostgreSQL, `public` by default.
            adapter: For a framework's models and connections. By default, SQLAlchemy's.
        """
        super().__init__(initial_batch_size, limits, target)
        self._url = None if url is None else checked_url(url)
        self._given_url = url
        self._reconnect = checks.instance(reconnect, Retry, "reconnect")
        self._state_schema = checks.optional(checked_name, state_schema, "state_schema")
        self._schema: str | None = None
        self._adapter = None if adapter is None else checks.instance(adapter, Adapter, "adapter")

    @property
    def adapter(self) -> Adapter:
        """The one that was given, or else SQLAlchemy's if the program has imported that."""
        if self._adapter is not None:
            return self._adapter
        if sys.modules.get("sqlalchemy") is None:
            return Adapter()
        adapter: Adapter = importlib.import_module("carpool.contrib.sqlalchemy").SqlAlchemyAdapter()
        return adapter

    def using(
        self,
        url: DatabaseUrl | None = None,
        *,
        schema: str | None = None,
        state_schema: str | None = None,
        adapter: Adapter | None = None,
    ) -> Self:
        """A copy with the same definitions, and these settings in place of its own.

        Args:
            url: Another database.
            schema: A tenant: its tables, and its own state. On MySQL, a database.
            state_schema: Another schema for carpool's own tables.
            adapter: Another adapter.
        """
        if schema is not None and state_schema not in (None, schema):
            raise ValueError("a tenant keeps its own state, so give state_schema or schema")
        changes = {
            "_definitions": dict(self._definitions),
            "_url": None if url is None else checked_url(url),
            "_given_url": url,
            "_schema": checks.optional(checked_name, schema, "schema"),
            "_state_schema": checks.optional(checked_name, state_schema, "state_schema"),
            "_adapter": None if adapter is None else checks.instance(adapter, Adapter, "adapter"),
        }
        other = copy.copy(self)
        vars(other).update({name: value for name, value in changes.items() if value is not None})
        return other

    async def schemas(self, *patterns: str, url: DatabaseUrl | None = None) -> list[str]:
        """The schemas with these names, or that match these patterns, such as `"tenant_*"`.

        Raises:
            SetupError: One of them matches nothing.
        """
        return await self._address(url).schemas(checked_name(p, "each pattern") for p in patterns)

    schemas_sync = blocking(schemas)

    def mask(self, text: str) -> str:
        """`text` without the passwords of this database's URL, or of any URL that it quotes."""
        return mask_url(self._url, text)

    def _check_table(self, table: object) -> None:
        self.adapter.check(table)

    def _has_adapter(self) -> bool:
        return self._adapter is not None

    def _address(self, url: DatabaseUrl | None) -> Address:
        address = Address.of(self._url if url is None else url, self._state_schema)
        tables = (each.table for each in self._definitions.values() if each.table is not None)
        adapter = self.adapter.connect(self._given_url if url is None else url, tables)
        found = adapter.settings()
        if self._schema is not None:
            # The path to another tenant must not lie behind this one.
            path = found.search_path if found.schema in (None, self._schema) else None
            found = replace(found, schema=self._schema, search_path=path)
        elif self._state_schema is not None and found.search_path is not None:
            found = replace(found, schema=None)
        return _Asked(address.source, address.using(**vars(found)).settings, adapter)

    def _recipe(self, definition: Definition, address: Address) -> Recipe:
        assert isinstance(address, _Asked)
        url = address.source.last
        host = url.hosts[0][0] if url.hosts else ""
        database = Database(_VENDORS.get(url.scheme, url.scheme), host, url.database)
        return Recipe(definition, address.adapter, database)
