"""A migration's function, and how it is to be called."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from carpool.migrations._kinds.rows.references import References

# Turns a table as `ctx` is given it, such as a framework's model, into the store's name for it.
NameTable: TypeAlias = Callable[[object], str]

# How many rows run at once under `parallelize=True`.
_DEFAULT_WIDTH = 500


def width_of(parallelize: bool | int) -> int:
    return _DEFAULT_WIDTH if parallelize is True else parallelize or 1


@dataclass(frozen=True)
class RowFunction:
    call: Callable[..., Any]
    width: int  # the most calls at once
    name_table: NameTable
    references: References = field(default_factory=References)
