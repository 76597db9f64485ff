"""The part of `Migrations` that says which database, and which framework, it is for."""

import copy
from collections.abc import Callable
from typing import Any, Self

from carpool._core.options import plain_function
from carpool.migrations._api import checks
from carpool.migrations._api.definitions import Definitions
from carpool.migrations._engine.recipe import Recipe, Wrapper
from carpool.migrations._model.definition import Definition, Target
from carpool.migrations._model.specs import Limits, checked_name
from carpool.migrations.stores._registry import Address, DatabaseUrl, checked_url, mask_url
from carpool.resilience import Retry

_DEFAULT_LIMITS = Limits()
_DEFAULT_RECONNECT = Retry(max_retries=1000, delay="50ms", max_delay="2s", max_elapsed="1m")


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
        resolve_table: Callable[[Any], str] | None = None,
        wrap: Wrapper | None = None,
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
            resolve_table: For a framework: turns a table that is given to a definition or to `ctx`,
                which may then be any object, into a name. It is called during each run, in shards'
                workers too. It may raise `LookupError` for a table that is gone, which a finished
                migration does not mind.
            wrap: For a framework: is given each migration's function at each run, and returns the
                function to call in its place.
        """
        super().__init__(initial_batch_size, limits, target, any_table=resolve_table is not None)
        self._url = None if url is None else checked_url(url)
        self._reconnect = checks.instance(reconnect, Retry, "reconnect")
        self._state_schema = checks.optional(checked_name, state_schema, "state_schema")
        self._resolve_table = plain_function(resolve_table, "resolve_table") or checks.table_name
        self._wrap = plain_function(wrap, "wrap")

    def using(
        self,
        url: DatabaseUrl | None = None,
        *,
        state_schema: str | None = None,
        resolve_table: Callable[[Any], str] | None = None,
    ) -> Self:
        """A copy with the same definitions, and these settings in place of its own."""
        changes = {
            "_definitions": dict(self._definitions),
            "_url": None if url is None else checked_url(url),
            "_state_schema": checks.optional(checked_name, state_schema, "state_schema"),
            "_resolve_table": plain_function(resolve_table, "resolve_table"),
        }
        other = copy.copy(self)
        vars(other).update({name: value for name, value in changes.items() if value is not None})
        return other

    def mask(self, text: str) -> str:
        """`text` without the passwords of this database's URL, or of any URL that it quotes."""
        return mask_url(self._url, text)

    def _address(self, url: DatabaseUrl | None) -> Address:
        return Address.of(self._url if url is None else url, self._state_schema)

    def _recipe(self, definition: Definition, address: Address | None = None) -> Recipe:
        return Recipe(definition, self._resolve_table, self._wrap)
