"""A driver's tuples as dicts."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, overload

from carpool._native import as_dict
from carpool.migrations._model.values import Row, own_copy


def dict_maker(names: Sequence[str]) -> Callable[[tuple[Any, ...]], Row]:
    """Each dict that it makes is new throughout. Values beyond `names` are left out."""
    return functools.partial(as_dict, {name: at for at, name in enumerate(names)}, own_copy)


class Dicts(Sequence[Row]):
    """Makes a row's dict when it is asked for, so that it is used while it is in the cache."""

    def __init__(self, names: Sequence[str], rows: Sequence[tuple[Any, ...]]) -> None:
        self._names, self._rows, self._make = tuple(names), rows, dict_maker(names)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        return map(self._make, self._rows)

    @overload
    def __getitem__(self, at: int) -> Row: ...
    @overload
    def __getitem__(self, at: slice) -> "Dicts": ...
    def __getitem__(self, at: int | slice) -> "Row | Dicts":
        if isinstance(at, slice):
            return Dicts(self._names, self._rows[at])
        return self._make(self._rows[at])

    def column(self, name: str) -> Iterable[Any]:
        if name not in self._names:
            return [None] * len(self)
        return map(itemgetter(self._names.index(name)), self._rows)


def values_in(rows: Sequence[Row], column: str) -> Iterable[Any]:
    """What each row holds in this column, or None if it has none."""
    return rows.column(column) if isinstance(rows, Dicts) else [row.get(column) for row in rows]
