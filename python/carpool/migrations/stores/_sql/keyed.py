"""A SQL table as `ctx` reaches it: rows by their keys, many at a time."""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

from carpool.migrations._model.errors import RefusedError, SchemaChanged
from carpool.migrations._model.types import ValueType
from carpool.migrations._model.values import Row
from carpool.migrations.stores._protocol import Found, Got, Key, ReadBudget, Table
from carpool.migrations.stores._sql.connection import threaded
from carpool.migrations.stores._sql.dialect import Params
from carpool.migrations.stores._sql.keyset import Term
from carpool.migrations.stores._sql.patches import BulkWrites, places_by
from carpool.migrations.stores._sql.schema import Column, Ordered
from carpool.migrations.stores._sql.table import Intent, Rows, SqlTable

_R = TypeVar("_R")


class KeyedTable:
    def __init__(self, table: SqlTable) -> None:
        self.sql = table
        self.name, self.key = table.name, table.key
        self.has_side_effects, self.computed = table.has_side_effects, table.computed
        self.has_triggers, self._connection = table.has_triggers, table.connection
        # A row that is copied from another table has that one's values in these.
        self._derived = {name for name in table.computed if table.columns[name].generated}
        self._current_in: int | None = None
        self.inserted = 0  # rows, over all transactions

    async def call(self, work: Callable[[], _R]) -> _R:
        """Run `work` on the connection's thread, once the description is known to hold."""

        def checked() -> _R:
            if self._current_in != self._connection.transactions:
                if not self.sql.is_current():
                    raise SchemaChanged(f"table {self.name!r} was altered")
                self._current_in = self._connection.transactions
            return work()

        return await self._connection.call(checked)

    def shares_rows(self, other: Table) -> bool:
        return isinstance(other, KeyedTable) and other.sql.names[0] in self.sql.names

    def touched(self, names: Iterable[str], columns: Collection[str]) -> set[str]:
        return {name for name in names if name in columns}

    def alters(self, before: Row, patch: Row, column: str) -> bool:
        described = self.sql.columns[column]
        return not (column in before and self.sql.is_same(described, before[column], patch[column]))

    def with_key(self, key: Key) -> Rows:
        """The row with this key. A key with a NULL in it finds none."""
        table, params = self.sql, Params()
        conditions = [
            "1 = 0"
            if value is None
            else table.condition(params, Term(Ordered(column), "=", value), exact=False)
            for column, value in zip(self._columns(self.key), key, strict=True)
        ]
        return Rows(table.sql, conditions, params)

    def _columns(self, names: Iterable[str]) -> list[Column]:
        return list(map(self.sql.column, names))

    @threaded
    def value_types(self) -> dict[str, ValueType]:
        return self.sql.value_types()

    @threaded
    def is_empty(self) -> bool:
        table = self.sql
        return not (table.hides_rows or table.seek(f"SELECT 1 FROM {table.sql} LIMIT 1", {}))

    @threaded
    def find(self, columns: Sequence[str], wanted: Sequence[Key], budget: ReadBudget) -> Found:
        described = self._columns(columns)
        if type(None) not in map(type, itertools.chain.from_iterable(wanted)):
            return self._find(described, wanted, [], budget)
        # NULL needs another operator than "=", so each pattern of NULLs is a query of its own.
        groups: dict[int, list[Row]] = {}
        nbytes = 0
        for pattern, places in places_by(tuple(v is None for v in key) for key in wanted).items():
            given = [at for at, null in enumerate(pattern) if not null]
            nulls = [f"{described[at].sql} IS NULL" for at, null in enumerate(pattern) if null]
            keys = [tuple(wanted[place][at] for at in given) for place in places]
            found = self._find([described[at] for at in given], keys, nulls, budget)
            groups.update(zip(places, found.groups, strict=True))
            nbytes += found.nbytes
        return Found([groups[place] for place in range(len(wanted))], nbytes)

    def _find(
        self,
        columns: Sequence[Column],
        wanted: Sequence[Key],
        conditions: list[str],
        budget: ReadBudget,
    ) -> Found:
        if not wanted:
            return Found([], 0)
        table = self.sql
        pages = table.join(table.whole_row, columns, wanted, conditions, Intent.READ)
        rows, nbytes = table.pager.gather(pages, budget)
        groups: list[list[Row]] = [[] for _ in wanted]
        for raw, row in zip(rows, table.decode(table.visible, rows), strict=True):
            groups[raw[-1]].append(row)
        return Found(groups, nbytes)

    @threaded
    def get_many(self, keys: Sequence[Any], budget: ReadBudget) -> Got:
        return self.sql.get_many(keys, budget)

    def _locate(
        self, names: Sequence[str], wanted: Sequence[Key], patches: Sequence[Row] = ()
    ) -> tuple[dict[int, Key], BulkWrites]:
        """By its place, the row that has each of these unique values, and how to write to it.

        A row starts with its identity and its key.
        """
        table, width = self.sql, len(self.sql.identity)
        shown = [*self._columns(self.key), *self._fragile(patches)]
        select = ", ".join([*map(table.exact, table.identity), *map(table.shown, shown)])
        pages = table.join(select, self._columns(names), wanted, [], Intent.WRITE)
        rows, _ = table.pager.gather(pages, ReadBudget(math.inf, math.inf))
        bulk = BulkWrites(table, range(width), dict(zip(shown, itertools.count(width))))
        return {row[-1]: row for row in sorted(rows, key=itemgetter(-1))}, bulk

    def _fragile(self, patches: Sequence[Row]) -> list[Column]:
        """The columns whose values must be read, to tell whether these patches change them."""
        named = self._columns(
            dict.fromkeys(n for each in patches for n in each if n not in self.key)
        )
        return [each for each in named if each.readable and not self.sql.is_lossless(each)]

    @threaded
    def insert_many(self, rows: Sequence[Row]) -> list[Key]:
        return self._insert(rows, ())

    def _insert(self, rows: Sequence[Row], unique: Sequence[str]) -> list[Key]:
        self.inserted += len(rows)
        keys: dict[int, Key] = {}
        for given, places in places_by(map(tuple, rows)).items():
            names = [name for name in given if name not in self._derived]
            values = [[rows[place][name] for name in names] for place in places]
            inserted = self.sql.insert(self._columns(names), values, unique)
            keys.update(zip(places, inserted, strict=True))
        return [keys[place] for place in range(len(rows))]

    @threaded
    def upsert_many(self, rows: Sequence[Row], on: Sequence[str]) -> list[Key]:
        table, columns = self.sql, self._columns(on)
        if not self.key:
            raise RefusedError(f"table {self.name!r} has no primary key to find a row by")
        if frozenset(on) not in table.unique:
            raise RefusedError(
                f"table {self.name!r} has no unique index on ({', '.join(on)}), so an upsert "
                "could match several rows. Add one, or name other columns in on=."
            )
        wanted = [tuple(row[name] for name in on) for row in rows]
        left_out = {*on, *self._derived}
        patches = [{n: v for n, v in row.items() if n not in left_out} for row in rows]
        found, bulk = self._locate(on, wanted, patches)
        keys = {place: row[len(table.identity) :][: len(self.key)] for place, row in found.items()}
        self._patch(found, bulk, patches)

        def label(place: int) -> Hashable:
            values = wanted[place]
            if any(value is None for value in values):
                return place  # NULL equals nothing, so each such row is a new one
            return repr(list(map(table.encode, columns, values)))

        alike = places_by(None if place in found else label(place) for place in range(len(rows)))
        alike.pop(None, None)
        merged = [_merged(rows[place] for place in places) for places in alike.values()]
        for places, key in zip(alike.values(), self._insert(merged, on), strict=True):
            keys |= dict.fromkeys(places, key)
        return [keys[place] for place in range(len(rows))]

    @threaded
    def patch_many(self, keys: Sequence[Key], patches: Sequence[Row]) -> list[bool]:
        if len(keys) == 1 and not (self.has_triggers or self._fragile(patches)):
            return [self._patch_one(keys[0], patches[0])]
        found, bulk = self._locate(self.key, keys, patches)
        self._patch(found, bulk, patches)
        return [place in found for place in range(len(keys))]

    def _patch(self, found: dict[int, Key], bulk: BulkWrites, patches: Sequence[Row]) -> None:
        # One statement writes a row only once, so the patches to each become one.
        alike = self._by_row(found).values()
        if merged := [_merged(patches[place] for place in places) for places in alike]:
            bulk.patch([found[places[0]] for places in alike], merged)

    def _by_row(self, found: dict[int, Key]) -> dict[Key, list[int]]:
        """The places of each row, since a key may repeat."""
        places: dict[Key, list[int]] = {}
        for place, row in found.items():
            places.setdefault(row[: len(self.sql.identity)], []).append(place)
        return places

    def _patch_one(self, key: Key, patch: Row) -> bool:
        table, row = self.sql, self.with_key(key)
        quote = self._connection.dialect.quote
        assignments = ", ".join(
            f"{quote(name)} = {table.assigned(row.params, table.column(name), value)}"
            for name, value in patch.items()
            if name not in self.key
        )
        if not assignments:
            return bool(table.seek(row.select("1"), row.params))
        return table.update_where(row, assignments) > 0

    @threaded
    def delete_many(self, keys: Sequence[Key]) -> list[bool]:
        if len(keys) == 1 and not self.has_triggers:
            return [self.sql.delete_where(self.with_key(keys[0])) > 0]
        found, bulk = self._locate(self.key, keys)
        if firsts := {places[0]: found[places[0]] for places in self._by_row(found).values()}:
            bulk.delete(list(firsts.values()))
        return [place in firsts for place in range(len(keys))]


def _merged(rows: Iterable[Row]) -> Row:
    return {name: value for row in rows for name, value in row.items()}
