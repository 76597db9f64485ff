"""How one database spells what all of them can say. Nothing here does I/O."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, TypeAlias

from carpool.migrations.stores._sql.schema import Ordered
from carpool.migrations.stores._sql.text import TOKENS

# A statement's named parameters, for a dialect that does not write values as literals.
Params: TypeAlias = dict[str, Any]


class Dialect(ABC):
    """The defaults are the standard's."""

    tokens = TOKENS  # splits users' SQL into words, strings and comments
    # Whether ORDER BY names an index's leading columns even where the conditions fix them.
    sorts_by_fixed_columns = True
    state_table_options = ""
    bytes_type = "BLOB"
    # Ends an INSERT so that it skips a row whose key is taken. Without it, that is a CONFLICT.
    unless_taken = " ON CONFLICT DO NOTHING"

    @abstractmethod
    def bind(self, params: Params, value: str | bytes | int | None) -> str:
        """SQL for a value of carpool's own state."""

    def quote(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def names(self, names: Iterable[str]) -> str:
        return ", ".join(map(self.quote, names))

    def state_type(self, type_: type, *, is_key: bool) -> str:
        return {str: "TEXT", int: "BIGINT", bytes: self.bytes_type}[type_]

    def collated(self, ordered: Ordered) -> str:
        """The column, comparing as it does in its index."""
        collate = ordered.collation and f" COLLATE {self.quote(ordered.collation)}"
        return ordered.column.sql + collate

    def sorted(self, ordered: Ordered, *, backwards: bool = False) -> str:
        """One term of ORDER BY."""
        direction = "DESC" if ordered.descending != backwards else "ASC"
        nulls = "FIRST" if ordered.nulls_first != backwards else "LAST"
        return f"{self.collated(ordered)} {direction} NULLS {nulls}"

    def order_by(self, order: Iterable[Ordered], *, backwards: bool = False) -> str:
        terms = ", ".join(self.sorted(each, backwards=backwards) for each in order)
        return terms and f" ORDER BY {terms}"

    def strictly(self, sql: str) -> str:
        """The user's SQL, in a form in which the database refuses any name it does not know."""
        return sql
