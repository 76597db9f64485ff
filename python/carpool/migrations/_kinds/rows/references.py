"""Noticing that a function follows a foreign key, so that its lookups can be made ahead of it.

A row that waits for a lookup costs several times as much as one that finds it made. A wrong guess
costs one query, and never changes an answer.
"""

from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from carpool.migrations._model.dicts import values_in
from carpool.migrations._model.values import Row

# So many keys do not match a column by chance.
_CONVINCING_KEYS = 32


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
        keys, types = list(values_in(rows, self.column)), self.key_types
        if not types >= set(map(type, keys)):
            keys = [key for key in keys if type(key) in types]
        return dict.fromkeys(keys)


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
