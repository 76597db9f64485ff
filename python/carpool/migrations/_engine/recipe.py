"""A definition, in the hands of the `Migrations` that runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from carpool.migrations._kinds.protocol import Kind
from carpool.migrations._model.definition import Definition, Settings
from carpool.migrations._model.plan import stored_clause
from carpool.migrations.adapters import Adapter, Database, Model
from carpool.migrations.adapters._binding import Binding


@dataclass(frozen=True)
class Recipe:
    """All that a runner, in this process or another, needs to know of a migration."""

    definition: Definition
    adapter: Adapter
    database: Database
    resolved: Model | str | None = None  # in a shard's worker: what the runner found

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def settings(self) -> Settings:
        return self.definition.settings

    @cached_property
    def _binding(self) -> Binding | None:
        """None if it walks no table. Raises `LookupError` for a model that is gone."""
        given, table = self.definition.table, self.resolved
        if given is not None:
            table = self.adapter.resolve(given, self.database)
        return (
            None if table is None else Binding(self.definition, table, self.adapter, self.database)
        )

    def table(self) -> str | None:
        return None if self._binding is None else self._binding.table

    def clauses(self) -> Mapping[str, object]:
        """`where`, `set` and `ranges`, as a plan would hold them, and `action` if it is unusual."""
        if self._binding is None:
            return self.settings.clauses
        action = {"action": "define"} if self._binding.deletes_by_row else {}
        return {**self.settings.clauses, "where": stored_clause(self._binding.where), **action}

    def kind(self) -> Kind:
        """A new one, for one run in this process."""
        if self._binding is not None:
            return self._binding.kind()
        function = self.definition.function
        kind: Kind = self.settings.make_kind(**{} if function is None else {"fn": function})
        return kind

    def portable(self, definition: object) -> object:
        """What unpickles as this recipe in a shard's worker, given what does as its definition."""
        resolved = self._binding and self._binding.portable()
        # The adapter is unpickled first: it may set up what the function imports.
        return _Portable(self.adapter, self.database, resolved, definition)


class _Portable:
    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Callable[..., Recipe], tuple[Any, ...]]:
        return _in_worker, self._parts


def _in_worker(
    adapter: Adapter, database: Database, resolved: Model | str | None, definition: Definition
) -> Recipe:
    return Recipe(replace(definition, table=None), adapter, database, resolved)
