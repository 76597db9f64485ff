"""Patching and deleting many rows that have been read, and making sure that the database did."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeVar

from carpool._native import patch_columns
from carpool.migrations._model.values import Row
from carpool.migrations._model.verbatim import is_as_read
from carpool.migrations.stores._protocol import WriteIgnoredError
from carpool.migrations.stores._sql.dialect import Params
from carpool.migrations.stores._sql.keyset import Term
from carpool.migrations.stores._sql.pages import Tuples
from carpool.migrations.stores._sql.schema import Column, Ordered
from carpool.migrations.stores._sql.table import Rows, SqlTable, Targets

_H = TypeVar("_H", bound=Hashable)


def places_by(labels: Iterable[_H]) -> dict[_H, list[int]]:
    """Where each label stands."""
    places: dict[_H, list[int]] = {}
    for place, label in enumerate(labels):
        places.setdefault(label, []).append(place)
    return places


def _picked(items: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [items[place] for place in places]


@dataclass(frozen=True)
class BulkWrites:
    """For rows that were selected as tuples. The fields say where a tuple holds what.

    Both methods return how many rows the database wrote.
    """

    table: SqlTable
    identity_at: Sequence[int]
    shown_at: Mapping[Column, int]
    # SQL and its place. With this, a row is written only if that holds, and it passes the filters.
    version: tuple[str, int] | None = None
    filters: Sequence[str] = ()

    def delete(self, rows: Tuples) -> int:
        count = self.table.delete_rows(self._targets(rows))
        if count < len(rows) and self.table.has_triggers:
            for row in rows:
                if self._read_again(row, "1"):
                    raise WriteIgnoredError(self.table.name)
        return count

    def patch(self, rows: Tuples, patches: list[Row]) -> int:
        """A few statements: one for each set of columns."""
        if (by_name := patch_columns(patches)) is None:
            alike = places_by(map(frozenset, patches)).values()
            return sum(self.patch(_picked(rows, some), _picked(patches, some)) for some in alike)
        table = self.table
        values = {table.column(name): by_name[name] for name in by_name if name not in table.key}
        # A value may come back from Python a little altered, so one that is as read is not sent.
        fragile = [c for c in values if c in self.shown_at and not table.is_lossless(c)]
        if not fragile:
            return self._update(rows, values, ())
        as_read = [map(is_as_read, values[each], self._read(rows, each)) for each in fragile]
        count = 0
        for pattern, places in places_by(zip(*as_read, strict=True)).items():
            kept = list(itertools.compress(fragile, pattern))
            changed = {c: _picked(some, places) for c, some in values.items() if c not in kept}
            count += self._update(_picked(rows, places), changed, kept)
        return count

    def _read(self, rows: Tuples, column: Column) -> Iterable[Any]:
        values = map(itemgetter(self.shown_at[column]), rows)
        if (decoder := self.table.decoder(column)) is None:
            return values
        return (None if value is None else decoder(value) for value in values)

    def _update(
        self, rows: Tuples, values: Mapping[Column, Sequence[Any]], kept: Sequence[Column]
    ) -> int:
        # Assigning a column to itself still sets off its triggers.
        kept = [column for column in kept if not column.generated]
        if not (values or kept):
            return len(rows)
        count = self.table.update_rows(self._targets(rows), values, kept)
        if count < len(rows) and values and self.table.has_triggers:
            for place, row in enumerate(rows):
                self._require_values(row, {column: some[place] for column, some in values.items()})
        return count

    def _require_values(self, row: tuple[Any, ...], given: Mapping[Column, Any]) -> None:
        """A trigger may leave out a write that would change nothing."""
        table, columns = self.table, list(given)
        found = self._read_again(row, ", ".join(map(table.shown, columns)))
        for now in table.decode(columns, found):
            if not all(table.is_same(c, now[c.name], value) for c, value in given.items()):
                raise WriteIgnoredError(table.name)

    def _read_again(self, row: tuple[Any, ...], select: str) -> Tuples:
        table, params = self.table, Params()
        conditions = [
            table.condition(params, Term(Ordered(column), "=", row[at]), exact=True)
            for column, at in zip(table.identity, self.identity_at, strict=True)
        ]
        return table.seek(Rows(table.sql, conditions, params).select(select), params)

    def _targets(self, rows: Tuples) -> Targets:
        identities = [list(map(itemgetter(at), rows)) for at in self.identity_at]
        if self.version is None:
            return Targets(identities)
        sql, at = self.version
        return Targets(identities, sql, list(map(itemgetter(at), rows)), self.filters)
