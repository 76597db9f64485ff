"""An interval of a scan's order, as conditions that an index can seek to.

One comparison of whole rows cannot express mixed directions or NULLs, and a chain of ORs makes
the database start from the top of a run of equal values. So an interval becomes a few disjoint
segments, in order, each fixing some leading columns and bounding the next.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

_OPEN: Final[Any] = object()


@dataclass(frozen=True)
class Column:
    name: str
    sql: str  # qualified, so that ORDER BY never mistakes it for an output column
    not_null: bool = False
    generated: bool = False
    type: str = ""  # what to cast text to, where the dialect needs that
    kind: str = ""  # the dialect's own grouping of types
    collate: str = ""
    operators_in: str = ""  # the schema of its type's comparisons, if they are an extension's

    def op(self, symbol: str) -> str:
        """Off the search path, citext's bare `>` would be text's, and disagree with its index."""
        return f"OPERATOR({self.operators_in}.{symbol})" if self.operators_in else symbol


@dataclass(frozen=True)
class Ordered:
    """A column as an index orders it."""

    column: Column
    descending: bool = False
    nulls_first: bool = False
    collate: str = ""

    @property
    def sql(self) -> str:
        return self.column.sql + self.collate

    def quirks(self) -> str:
        """How its order departs from that of ascending integers, of whatever width."""
        column = self.column
        quirks = [
            "DESC" * self.descending,
            # Only PostgreSQL, whose columns have types, lets an index choose.
            "NULLS FIRST" * (self.nulls_first and bool(column.type)),
            (self.collate or column.collate).replace(' COLLATE "BINARY"', "").strip(),
            "" if column.kind == "int" else column.kind or column.type,
        ]
        return " ".join(filter(None, [column.name, *quirks])) if any(quirks) else ""

    def sorted(self, *, backwards: bool = False) -> str:
        direction = "DESC" if self.descending != backwards else "ASC"
        nulls = "FIRST" if self.nulls_first != backwards else "LAST"
        return f"{self.sql} {direction} NULLS {nulls}"


class Segment(NamedTuple):
    conditions: list[str]
    fixed: int  # how many leading columns have one value throughout


@dataclass(frozen=True)
class Keyset:
    order: Sequence[Ordered]
    literal: Callable[[Column, Any], str]
    # The sign of the database's own comparison of two values, neither of them NULL.
    compare: Callable[[Ordered, Any, Any], int]

    def segments(self, after: Sequence[Any] | None, upto: Sequence[Any]) -> Iterator[Segment]:
        """The rows after `after`, up to and including `upto`."""
        last = len(self.order) - 1
        split = 0
        if after is not None:
            sign = 0
            while split < last and (sign := self._sign(split, after[split], upto[split])) == 0:
                split += 1
            if sign > 0:
                return
            for at in range(last, split, -1):
                yield from self._between(after[:at], after[at], _OPEN)
        yield from self._between(
            upto[:split], _OPEN if after is None else after[split], upto[split]
        )
        for at in range(split + 1, last + 1):
            yield from self._between(upto[:at], _OPEN, upto[at])

    def equal(self, ordered: Ordered, value: Any) -> str:
        if value is None:
            return f"{ordered.sql} IS NULL"
        return f"{ordered.sql} {ordered.column.op('=')} {self.literal(ordered.column, value)}"

    def _sign(self, at: int, one: Any, other: Any) -> int:
        ordered = self.order[at]
        if one == other:
            return 0
        if one is None or other is None:
            return -1 if (one is None) == ordered.nulls_first else 1
        sign = self.compare(ordered, one, other)
        return -sign if ordered.descending else sign

    def _between(self, prefix: Sequence[Any], low: Any, high: Any) -> Iterator[Segment]:
        """Under `prefix`, the next column's values after `low` and before `high`.

        In the last column, `high` itself is included.
        """
        at = len(prefix)
        ordered, inclusive = self.order[at], at == len(self.order) - 1
        fixed = [self.equal(*pair) for pair in zip(self.order, prefix, strict=False)]
        later, earlier = "<>" if ordered.descending else "><"
        bounds = [
            f"{ordered.sql} {ordered.column.op(operator)} {self.literal(ordered.column, value)}"
            for operator, value in ((later, low), (earlier + "=" * inclusive, high))
            if value is not _OPEN and value is not None
        ]
        values = Segment(fixed + (bounds or [f"{ordered.sql} IS NOT NULL"]), at)
        nulls = Segment([*fixed, f"{ordered.sql} IS NULL"], at + 1)
        nullable = not ordered.column.not_null
        if ordered.nulls_first:
            if nullable and low is _OPEN and (high is not None or inclusive):
                yield nulls
            if high is not None:
                yield values
        elif low is not None:
            yield values
            if nullable and (high is _OPEN or (high is None and inclusive)):
                yield nulls
