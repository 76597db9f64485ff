"""An interval of a scan's order, as conditions that an index can seek to.

One comparison of whole rows cannot express mixed directions or NULLs, and a chain of ORs makes
the database start from the top of a run of equal values. So an interval becomes a few disjoint
segments, in order, each fixing some leading columns and bounding the next.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from carpool.migrations.stores._sql.schema import Ordered

_OPEN: Final[Any] = object()


class Term(NamedTuple):
    """A comparison. With the value None, "=" is IS NULL and "<>" is IS NOT NULL."""

    ordered: Ordered
    operator: str
    value: Any


class Segment(NamedTuple):
    terms: list[Term]
    fixed: int  # how many leading columns have one value throughout
    # Whether the next column's values run from the very first, and to the very last.
    open_start: bool = False
    open_end: bool = False


def from_value(ordered: Ordered, value: Any, *, inclusive: bool) -> Term:
    return Term(ordered, ("<" if ordered.descending else ">") + "=" * inclusive, value)


def to_value(ordered: Ordered, value: Any, *, inclusive: bool) -> Term:
    return Term(ordered, (">" if ordered.descending else "<") + "=" * inclusive, value)


@dataclass(frozen=True)
class Keyset:
    order: Sequence[Ordered]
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
        fixed = [Term(each, "=", value) for each, value in zip(self.order, prefix, strict=False)]
        open_start, open_end = (value is _OPEN or value is None for value in (low, high))
        bounds = [] if open_start else [from_value(ordered, low, inclusive=False)]
        bounds += [] if open_end else [to_value(ordered, high, inclusive=inclusive)]
        values = Segment(fixed + (bounds or [Term(ordered, "<>", None)]), at, open_start, open_end)
        nulls = Segment([*fixed, Term(ordered, "=", None)], at + 1)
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
