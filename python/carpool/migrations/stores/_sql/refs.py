"""The tuples that a scan reads, which serve as its `Ref`s: what is where, and writing them back."""

import itertools
import json
from collections.abc import Collection, Iterable, Sequence
from operator import itemgetter
from typing import Any

from carpool.migrations._model.values import DELETE, Row
from carpool.migrations.stores._protocol import Key, Ref, Selection, Write
from carpool.migrations.stores._sql.dialect import Params
from carpool.migrations.stores._sql.keyed import places_by
from carpool.migrations.stores._sql.keyset import Term
from carpool.migrations.stores._sql.schema import Column
from carpool.migrations.stores._sql.table import Rows, SqlTable
from carpool.migrations.stores._sql.walk import Walk


class Refs:
    """A ref holds the columns that the function is shown, and then those that carpool needs."""

    def __init__(
        self, table: SqlTable, selection: Selection, walk: Walk, walks: Sequence[Walk]
    ) -> None:
        self._table, self._shown = table, table.visible
        if selection.columns is not None:
            self._shown = list(map(table.column, dict.fromkeys(table.key + selection.columns)))
        self._selected = list(map(table.shown, self._shown))
        watched = dict.fromkeys([*table.key, *(name for each in walks for name in each.ordered_by)])
        self._watched = list(map(table.column, watched))
        self._watched_at = self._select(map(table.shown, self._watched))
        self.order_at = self._select(walk.exact)
        self._identity_at = self._select(map(table.exact, table.identity))
        self._id_at = self._select(table.exact(each.column) for each in table.key_order)
        whole = table.visible if selection.whole_refs else []
        self._whole_at = dict(zip(whole, self._select(map(table.shown, whole)), strict=True))
        self.select = ", ".join(self._selected)

    def _select(self, expressions: Iterable[str]) -> list[int]:
        wanted = list(expressions)
        self._selected += [each for each in dict.fromkeys(wanted) if each not in self._selected]
        return [self._selected.index(each) for each in wanted]

    def rows(self, refs: list[Ref]) -> Sequence[Row]:
        return self._table.decode_lazily(self._shown, refs)

    def key(self, ref: Ref) -> Key:
        return tuple(ref[at] for at in self._watched_at[: len(self._table.key)])

    def original(self, ref: Ref) -> Row:
        return self._table.decode(self._watched, [tuple(ref[at] for at in self._watched_at)])[0]

    def differs(self, old: Ref, new: Ref, patched: Collection[str]) -> bool:
        # By repr, since NaN is not equal to itself, and 1.0 is equal to 1.00.
        return any(
            repr(old[at]) != repr(new[at])
            for column, at in self._whole_at.items()
            if column.name in patched or column in self._shown
        )

    def row_id(self, ref: Ref) -> str:
        table = self._table
        pairs = zip(table.key_order, self._id_at, strict=True)
        values = [table.to_json(each.column, ref[at]) for each, at in pairs]
        key = values[: len(table.key)]
        return json.dumps(values if None in key else key)

    def with_ids(self, row_ids: Sequence[str]) -> Rows:
        table, params = self._table, Params()

        def matches(row_id: str) -> str:
            pairs = zip(table.key_order, json.loads(row_id), strict=False)
            terms = (Term(each, "=", table.from_json(each.column, value)) for each, value in pairs)
            return " AND ".join(table.condition(params, term, exact=True) for term in terms)

        order_by = table.connection.dialect.order_by(table.key_order)
        return Rows(table.sql, [f"({' OR '.join(map(matches, row_ids))})"], params, order_by)

    def write(self, refs: Sequence[Ref], writes: Sequence[Write]) -> bool:
        """True if other rows may have changed too. Otherwise it may leave a statement running."""
        table = self._table
        if not table.has_side_effects:
            self._write_grouped(refs, writes)
            return False
        before, start = table.other_rows_changed(), 0
        # What a deletion cascades to depends on the patches before it, and only on those.
        for _, run in itertools.groupby(writes, lambda write: write is DELETE):
            some = list(run)
            self._write_grouped(refs[start : start + len(some)], some)
            start += len(some)
        table.connection.settle()
        return before is None or table.other_rows_changed() != before

    def _write_grouped(self, refs: Sequence[Ref], writes: Sequence[Any]) -> None:
        """One statement for each set of columns, and one for the deletions."""
        if set(map(type, writes)) == {dict} and len(shapes := set(map(tuple, writes))) == 1:
            return self._write_alike(shapes.pop(), refs, writes)
        for shape, alike in places_by(None if w is DELETE else tuple(w) for w in writes).items():
            self._write_alike(shape, [refs[at] for at in alike], [writes[at] for at in alike])

    def _write_alike(
        self, shape: tuple[str, ...] | None, refs: Sequence[Ref], patches: Sequence[Row]
    ) -> None:
        table = self._table
        identities = [list(map(itemgetter(at), refs)) for at in self._identity_at]
        if shape is None:
            return table.delete_rows(identities)
        values = {
            column: kept
            for column in (table.column(name) for name in shape if name not in table.key)
            if (kept := self._to_write(column, refs, patches)) is not None
        }
        if values:
            table.update_rows(list(values), identities, list(values.values()))

    def _to_write(
        self, column: Column, refs: Sequence[Ref], patches: Sequence[Row]
    ) -> list[Any] | None:
        values = list(map(itemgetter(column.name), patches))
        if column not in self._shown:
            return values
        read = map(itemgetter(self._shown.index(column)), refs)
        if column.generated:
            # Returning the whole row returns these too. The database rejects any other value.
            before = self._table.decode([column], list(zip(read)))
            return None if values == [row[column.name] for row in before] else values
        return self._table.as_read(column, values, read)
