"""A definition, in the hands of the `Migrations` that runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from carpool.migrations._kinds.protocol import Kind
from carpool.migrations._model.definition import Definition, Settings

Wrapper: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Recipe:
    """All that a runner, in this process or another, needs to know of a migration."""

    definition: Definition
    name_table: Callable[[Any], str] = str
    wrap: Wrapper | None = None
    named_table: str | None = None  # in a shard's worker: the name that the runner found

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def settings(self) -> Settings:
        return self.definition.settings

    def table(self) -> str | None:
        given = self.definition.table
        return self.named_table if given is None else self.name_table(given)

    def clauses(self) -> Mapping[str, object]:
        """`where`, `set` and `ranges`, as a plan would hold them."""
        return self.settings.clauses

    def portable(self, definition: object) -> object:
        """What unpickles as this recipe in a shard's worker, given what does as its definition."""
        return _Portable(self.wrap, self.name_table, definition, self.table())

    def kind(self) -> Kind:
        """A new one, for one run in this process."""
        arguments: dict[str, object] = {}
        if (table := self.table()) is not None:
            arguments["table"] = table
        if (function := self.definition.function) is not None:
            arguments["fn"] = function if self.wrap is None else self.wrap(function)
            if table is not None:
                arguments["name_table"] = self.name_table
        kind: Kind = self.settings.make_kind(**arguments)
        return kind


class _Portable:
    def __init__(self, *parts: object) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Callable[..., Recipe], tuple[object, ...]]:
        return _in_worker, self._parts


def _in_worker(
    wrap: Wrapper | None, name_table: Callable[[Any], str], definition: Definition, table: str
) -> Recipe:
    return Recipe(replace(definition, table=None), name_table, wrap, table)
