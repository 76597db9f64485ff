"""A driver's tuples as dicts."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, overload

from carpool._native import as_dicts
from carpool.migrations._model.values import Row, own_copy

_AT_ONCE = 64


class Dicts(Sequence[Row]):
    """Makes new dicts each time that rows are asked for. Values beyond `names` are left out."""

    def __init__(self, names: Sequence[str], rows: Sequence[tuple[Any, ...]]) -> None:
        self._names, self._rows = tuple(names), rows

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        # A few at a time are made, used and freed while they are in the processor's cache.
        some = (self._rows[at : at + _AT_ONCE] for at in range(0, len(self), _AT_ONCE))
        return itertools.chain.from_iterable(as_dicts(self._names, each, own_copy) for each in some)

    @overload
    def __getitem__(self, at: int) -> Row: ...
    @overload
    def __getitem__(self, at: slice) -> "Dicts": ...
    def __getitem__(self, at: int | slice) -> "Row | Dicts":
        if isinstance(at, slice):
            return Dicts(self._names, self._rows[at])
        return as_dicts(self._names, [self._rows[at]], own_copy)[0]

    def column(self, name: str) -> Iterable[Any]:
        if name not in self._names:
            return [None] * len(self)
        return map(itemgetter(self._names.index(name)), self._rows)


def values_in(rows: Sequence[Row], column: str) -> Iterable[Any]:
    """What each row holds in this column, or None if it has none."""
    return rows.column(column) if isinstance(rows, Dicts) else [row.get(column) for row in rows]
