"""Noticing that a function follows a foreign key, so that its lookups can be made ahead of it.

A row that waits for a lookup costs several times as much as one that finds it made. A wrong guess
costs one query, and never changes an answer.
"""

from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from carpool.migrations._model.dicts import values_in
from carpool.migrations._model.values import Row

# So many keys do not match a column by chance.
_CONVINCING_KEYS = 32
# For how many pages a reference is trusted, before the function must show it again.
_TRUSTED_PAGES = 16


class Progress(NamedTuple):
    """The scanned rows of this moment."""

    running: Sequence[Row]
    coming: Sequence[Row]


@dataclass(frozen=True)
class Reference:
    """Each scanned row gets the row of some table whose key is in `column`."""

    column: str
    key_types: Set[type]
    row_bytes: float

    def keys_in(self, rows: Sequence[Row]) -> dict[Any, None]:
        types = self.key_types
        return dict.fromkeys([key for key in values_in(rows, self.column) if type(key) in types])


def infer(
    running: Sequence[Row], asked: Collection[Any], known: Set[Any], row_bytes: float
) -> Reference | None:
    """The reference, if these rows have just asked for exactly what one of their columns holds."""
    if len(asked) < _CONVINCING_KEYS or not running:
        return None
    wanted, key_types = set(asked), frozenset(map(type, asked))
    for column in running[-1]:
        reference = Reference(column, key_types, row_bytes)
        # A few rows rule most columns out.
        sample = reference.keys_in(running[-_CONVINCING_KEYS:]).keys()
        if sample and sample <= known and wanted <= reference.keys_in(running).keys() <= known:
            return reference
    return None


class References:
    """Those of one function, by the table as it names it. They outlast a batch."""

    def __init__(self) -> None:
        self._trusted: dict[object, tuple[Reference, int]] = {}

    def add(self, table: object, reference: Reference) -> None:
        self._trusted[table] = reference, _TRUSTED_PAGES

    def for_page(self) -> Iterator[tuple[object, Reference]]:
        """One is dropped if the caller fails while using it."""
        for table in list(self._trusted):
            reference, pages = self._trusted.pop(table)
            yield table, reference
            if pages > 1:
                self._trusted[table] = reference, pages - 1
