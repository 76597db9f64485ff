"""The tuples that a scan reads, which serve as its `Ref`s: what is where, and writing them back."""

import itertools
import json
import operator
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from carpool.migrations._model.values import DELETE, Row, same
from carpool.migrations.stores._protocol import Key, Ref, Selection, Write, Written
from carpool.migrations.stores._sql.dialect import Params
from carpool.migrations.stores._sql.keyset import Term
from carpool.migrations.stores._sql.patches import BulkWrites
from carpool.migrations.stores._sql.table import Rows, SqlTable
from carpool.migrations.stores._sql.walk import Walk

# The kinds of column that the database compares with an integer as it stands.
_INTEGER_KINDS = "int", "number", ""
_INTEGER_ID = re.compile(r"\[-?\d+\]")


class Refs:
    """A ref holds the columns that the function is shown, and then those that carpool needs."""

    def __init__(
        self,
        table: SqlTable,
        selection: Selection,
        walk: Walk,
        walks: Sequence[Walk],
        also: Iterable[str],
    ) -> None:
        self._table, self._shown = table, table.visible
        if selection.columns is not None:
            self._shown = list(map(table.column, dict.fromkeys(table.key + selection.columns)))
        self._selected = list(map(table.shown, self._shown))
        ordered_by = (name for each in walks for name in each.ordered_by)
        watched = dict.fromkeys([*table.key, *ordered_by, *also])
        self._watched = list(map(table.column, watched))
        self._watched_at = self._select(map(table.shown, self._watched))
        self.order_at = self._select(walk.exact)
        self._identity_at = self._select(map(table.exact, table.identity))
        self._id_at = self._select(table.exact(each.column) for each in table.key_order)
        hidden = [c for c in table.visible if c.readable and c not in self._shown]
        hidden = hidden if selection.watches_hidden else []
        fingerprints = self._select(map(table.fingerprint, hidden))
        self._hidden_at = dict(zip((c.name for c in hidden), fingerprints, strict=True))
        version = table.version(
            [*dict.fromkeys([*self._shown, *self._watched])], list(map(table.fingerprint, hidden))
        )
        self.version = None if version is None else (version, self._select([version])[0])
        self.select = ", ".join(self._selected)

    def _select(self, expressions: Iterable[str]) -> list[int]:
        wanted = list(expressions)
        self._selected += [each for each in dict.fromkeys(wanted) if each not in self._selected]
        return [self._selected.index(each) for each in wanted]

    def place(self, expression: str) -> int | None:
        """Where a ref holds what this SQL selects, if it does."""
        return self._selected.index(expression) if expression in self._selected else None

    def rows(self, refs: list[Ref]) -> Sequence[Row]:
        return self._table.decode_lazily(self._shown, refs)

    def key(self, ref: Ref) -> Key:
        return tuple(ref[at] for at in self._watched_at[: len(self._table.key)])

    def original(self, ref: Ref) -> Row:
        return self._table.decode(self._watched, [tuple(ref[at] for at in self._watched_at)])[0]

    def differs(self, old: Ref, new: Ref, patched: Collection[str]) -> bool:
        hidden = (self._hidden_at[name] for name in patched if name in self._hidden_at)
        return not all(same(old[at], new[at]) for at in (*range(len(self._shown)), *hidden))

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

        key, order_by = (
            table.key_order[0].column,
            table.connection.dialect.order_by(table.key_order),
        )
        if key.kind in _INTEGER_KINDS and all(map(_INTEGER_ID.fullmatch, row_ids)):
            condition = f"{key.sql} IN ({', '.join(row_id[1:-1] for row_id in row_ids)})"
        else:
            condition = f"({' OR '.join(map(matches, row_ids))})"
        return Rows(table.sql, [condition], params, order_by)

    def write(
        self, refs: Sequence[Ref], writes: Sequence[Write], unchanged_and: Sequence[str] | None
    ) -> Written:
        """`unchanged_and` is None, or the filters that a row must pass besides its version."""
        table, shown_at = self._table, dict(zip(self._shown, itertools.count()))
        version = None if unchanged_and is None else self.version
        bulk = BulkWrites(table, self._identity_at, shown_at, version, unchanged_and or ())
        if not table.has_side_effects:
            return Written(_write(bulk, refs, writes), False)
        before, count, start = table.other_rows_changed(), 0, 0
        # What a deletion cascades to depends on the patches before it, and only on those.
        for _, run in itertools.groupby(writes, lambda write: write is DELETE):
            some = list(run)
            count += _write(bulk, refs[start : start + len(some)], some)
            start += len(some)
        return Written(count, before is None or table.other_rows_changed() != before)


def _write(bulk: BulkWrites, refs: Sequence[Ref], writes: Sequence[Any]) -> int:
    deleting = list(map(operator.is_, writes, itertools.repeat(DELETE)))
    if not any(deleting):
        return bulk.patch(list(refs), list(writes))
    count = bulk.delete(list(itertools.compress(refs, deleting)))
    if patched := [at for at, deletes in enumerate(deleting) if not deletes]:
        count += bulk.patch([refs[at] for at in patched], [writes[at] for at in patched])
    return count
