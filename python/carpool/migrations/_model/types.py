"""The type of a column's values, in words that belong to no database and no data frame library."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

TypeName: TypeAlias = Literal[
    "int",
    "uint",
    "float",
    "bool",
    "text",
    "bytes",
    "decimal",
    "date",
    "time",
    "datetime",
    "instant",  # a datetime with a zone
    "duration",
    "list",
    "json",
    "label",  # what `str` spells without loss, such as a UUID
    "object",  # any other
    "null",  # not known, as there has been no value
]


@dataclass(frozen=True)
class ValueType:
    name: TypeName
    digits: tuple[int, int] | None = None  # a decimal's precision and scale, if they are fixed
    item: "ValueType | None" = None  # of a list
    parse: Callable[[str], Any] | None = None  # of a label, unless the database reads its text
