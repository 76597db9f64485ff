"""Columns and indexes, as the catalogs of all SQL databases describe them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from carpool.migrations.stores._sql.words import Name


@dataclass(frozen=True)
class Column:
    name: str
    sql: str  # qualified, so that ORDER BY never mistakes it for an output column
    not_null: bool = False
    generated: bool = False  # the database refuses a value for it
    readable: bool = True  # by this role
    type: str = ""  # what to cast text to, where the dialect needs that
    kind: str = ""  # the dialect's own grouping of types
    collation: str = ""  # as the database names it


@dataclass(frozen=True)
class Ordered:
    """A column as an index orders it."""

    column: Column
    descending: bool = False
    nulls_first: bool = False
    collation: str = ""  # if a comparison must name it to agree with the index


class Index(NamedTuple):
    source: str  # what to put after FROM to walk it
    order: list[Ordered]
    ties: list[Ordered]  # what orders the rows that are equal in the index


class Reference(NamedTuple):
    """A foreign key that points at the table."""

    table: Name  # that has it
    sql: str
    columns: Sequence[str]
    targets: Sequence[str]
    on_delete: str  # such as CASCADE or SET NULL
    on_update: str
    is_hidden: bool = False  # its rows may be there though this role cannot see them
    is_enforced: bool = True

    def loses_data(self, columns: Collection[str] | None) -> bool:
        """Once these columns change, or with None the row is deleted."""
        if columns is None:
            return self.on_delete.startswith(("CASCADE", "SET"))
        return self.on_update.startswith("SET") and any(name in columns for name in self.targets)
