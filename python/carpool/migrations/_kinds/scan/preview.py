"""The changes that a dry run lists. Its reads are not metered, since a real run does without."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from carpool.migrations._kinds.scan.faults import public_key
from carpool.migrations._model.status import Change
from carpool.migrations._model.values import UNSET, Row, same, size_of
from carpool.migrations.stores._protocol import Key, ReadBudget, Table

_MOST_BYTES = 16 << 20


class Preview:
    """It lists the first changes, as many as fit in memory. If it is not wanted, it lists none."""

    def __init__(self, *, wanted: bool) -> None:
        self.changes: list[Change] = []
        self._room: float = _MOST_BYTES if wanted else 0

    @property
    def is_open(self) -> bool:
        return self._room > 0

    async def rows(
        self, table: Table, keys: Sequence[Key], columns: Sequence[str] = ()
    ) -> list[Row | None]:
        """The whole row for each of the first keys, which are of `columns` if those are given."""
        if not (keys and self.is_open):
            return []
        found = await table.find(columns or table.key, keys, ReadBudget(math.inf, self._room))
        rows = [group[0] if group else None for group in found.groups]
        # Reading may have stopped short, so that a row is missing says nothing.
        return rows[: rows.index(None)] if found.nbytes > self._room and None in rows else rows

    def add(
        self,
        action: Literal["patch", "insert", "delete"],
        table: Table,
        key: Key,
        values: Row | None,
        before: Row | None = None,
    ) -> None:
        self._add(Change(action, table.name, public_key(key), values, before))

    def add_statement(self, sql: Any, params: Any) -> None:
        self._add(Change("execute", None, None, {"sql": sql, "params": params}))

    def _add(self, change: Change) -> None:
        if self.is_open:
            self.changes.append(change)
            self._room -= size_of(change.values) + size_of(change.before)


def difference(old: Row, new: Row | None) -> Row:
    """The patch that a row has been given."""
    given = old if new is None else dict.fromkeys(old, UNSET) | new
    return {name: value for name, value in given.items() if not same(old.get(name, UNSET), value)}
