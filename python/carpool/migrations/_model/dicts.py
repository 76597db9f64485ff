"""A driver's tuples as dicts."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, overload

from carpool.migrations._model.values import Row


@functools.cache
def _maker(width: int) -> Callable[..., Iterator[Row]]:
    """A function of rows and their columns' names. A dict display is thrice as fast as `zip`."""
    names = "".join(f", name{at}" for at in range(width))
    items = ", ".join(f"name{at}: row[{at}]" for at in range(width))
    return eval(f"lambda rows{names}: ({{{items}}} for row in rows)")  # type: ignore[no-any-return]


class Dicts(Sequence[Row]):
    """Makes a new dict each time that a row is asked for. Values beyond `names` are left out.

    A dict that is made, used and freed in one go stays in the processor's cache, and is made while
    the server writes the rows before it.
    """

    def __init__(self, names: Sequence[str], rows: Sequence[tuple[Any, ...]]) -> None:
        self._names, self._rows = names, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        return _maker(len(self._names))(self._rows, *self._names)

    @overload
    def __getitem__(self, at: int) -> Row: ...
    @overload
    def __getitem__(self, at: slice) -> "Dicts": ...
    def __getitem__(self, at: int | slice) -> "Row | Dicts":
        if isinstance(at, slice):
            return Dicts(self._names, self._rows[at])
        return dict(zip(self._names, self._rows[at], strict=False))

    def column(self, name: str) -> Iterable[Any]:
        if name not in self._names:
            return [None] * len(self)
        return map(itemgetter(self._names.index(name)), self._rows)


def values_in(rows: Sequence[Row], column: str) -> Iterable[Any]:
    """What each row holds in this column, or None if it has none."""
    return rows.column(column) if isinstance(rows, Dicts) else [row.get(column) for row in rows]
