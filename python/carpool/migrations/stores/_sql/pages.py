"""Reading a query a page at a time, so that large rows cannot exhaust memory."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

from carpool.migrations._model.values import size_of_all
from carpool.migrations.stores._protocol import ReadBudget

Tuples: TypeAlias = list[tuple[Any, ...]]
Pages: TypeAlias = Generator[Tuples, None, None]

_PAGE_BYTES = 4 << 20


def by_column(rows: Sequence[tuple[Any, ...]]) -> Iterator[list[Any]]:
    """Not `zip(*rows)`, whose iterator for each row sets the garbage collector off."""
    return (list(map(itemgetter(at), rows)) for at in range(len(rows[0]) if rows else 0))


class Pager:
    """How many `rows` the next page may have.

    A page is in memory before its size is known, so this follows the sizes seen. `most` bounds
    the surprise where small rows turn into large ones.
    """

    def __init__(self, *, first: int = 4, most: int = 128) -> None:
        self.rows, self._most = first, most

    def measure(self, page: Tuples) -> int:
        if nbytes := size_of_all(page):
            fitting = _PAGE_BYTES * len(page) // nbytes
            self.rows = max(min(fitting, 4 * self.rows, self._most), 1)
        return nbytes

    def gather(self, pages: Pages, budget: ReadBudget) -> tuple[Tuples, int]:
        """The rows and their size. Reading stops once they exceed `budget`."""
        rows: Tuples = []
        nbytes = 0
        with contextlib.closing(pages):
            for page in pages:
                rows += page
                nbytes += self.measure(page)
                if len(rows) > budget.rows or nbytes > budget.nbytes:
                    break
        return rows, nbytes
