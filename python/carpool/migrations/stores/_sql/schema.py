"""Columns and indexes, as the catalogs of all SQL databases describe them."""

from dataclasses import dataclass
from typing import NamedTuple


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
