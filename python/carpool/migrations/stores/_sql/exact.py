"""Exact images of a SQL table's rows, and putting them back. See `ExactTable`."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

from carpool.migrations._model.deltas import Columns, Delta, picked
from carpool.migrations._model.errors import RefusedError, SetupError
from carpool.migrations._model.values import Row, same
from carpool.migrations.stores._exact import CHANGED, GONE, TAKEN, Images, differing
from carpool.migrations.stores._protocol import Key, ReadBudget, Ref, WriteIgnoredError
from carpool.migrations.stores._sql.connection import threaded
from carpool.migrations.stores._sql.keyed import KeyedTable
from carpool.migrations.stores._sql.pages import Pages, by_column
from carpool.migrations.stores._sql.patches import places_by
from carpool.migrations.stores._sql.scan import SqlScan
from carpool.migrations.stores._sql.schema import Column, Reference
from carpool.migrations.stores._sql.table import Intent
from carpool.migrations.stores._sql.text import assigned_columns

_R = TypeVar("_R")

# How many rows of each restore are watched, to learn which columns triggers set.
_WATCHED_ROWS = 4


class SqlExactTable(ABC):
    """The plain methods that run a statement block, and are called on the connection's thread."""

    def __init__(self, table: KeyedTable) -> None:
        self._keyed, self._table = table, table.sql
        self._key = list(map(table.sql.column, table.key))
        self._quote = table.sql.connection.dialect.quote

    # What differs between databases.

    @abstractmethod
    def _select(self, select: str, ids: Columns, conditions: list[str]) -> Pages:
        """These rows, safe to write. Each ends in its place in `ids`."""

    @abstractmethod
    def _update(self, ids: Columns, columns: Sequence[Column], values: Columns) -> int: ...

    @abstractmethod
    def _insert(self, columns: Sequence[Column], values: Columns) -> int: ...

    @abstractmethod
    def _delete(self, ids: Columns) -> int: ...

    @abstractmethod
    def _read_references(self) -> list[Reference]: ...

    @abstractmethod
    def _decode(self, column: Column, values: Sequence[Any]) -> Sequence[Any]:
        """Exact values as the user's."""

    def _image(self, column: Column) -> str:
        """SQL for the exact value of a column that is not in the key."""
        return self._table.exact(column)

    def _as_now_read(self, columns: Sequence[Column], values: Columns) -> Columns:
        """Values that another session read, as this one would."""
        return values

    def refuse_inexact(self, delta: Delta) -> None:
        return

    def _is_derived(self, column: Column) -> bool:
        return column.generated

    def _unstable(self) -> Collection[str]:
        """Columns that change though nobody writes to them."""
        return self._table.computed

    # Reading.

    async def call(self, work: Callable[[], _R]) -> _R:
        return await self._keyed.call(work)

    @property
    def inserted(self) -> int:
        return self._keyed.inserted

    async def numbering(self) -> int:
        return 0

    def columns(self, names: Iterable[str] | None) -> list[str]:
        known = self._table.columns
        wanted = known if names is None else set(names)
        return [
            name
            for name, column in known.items()
            if name in wanted and name not in self._table.key and not self._is_derived(column)
        ]

    def assigned(self, assignments: Any) -> list[str]:
        folded = assigned_columns(assignments, self._table.connection.dialect.tokens)
        return self.columns(name for name in self._table.columns if name.casefold() in folded)

    def _described(self, names: Iterable[str]) -> list[Column]:
        return list(map(self._table.column, names))

    def ids(self, scan: SqlScan, refs: Sequence[Ref]) -> Columns:
        ids = _taken(scan, refs, map(self._table.exact, self._key))
        assert ids is not None
        for column, values in zip(self._key, ids, strict=True):
            if not column.not_null and None in values:
                raise RefusedError(
                    f"its {column.name!r} is NULL, so an undo could not find it again by its key"
                )
        return ids

    def as_read(self, scan: SqlScan, refs: Sequence[Ref], columns: Sequence[str]) -> Columns | None:
        return _taken(scan, refs, map(self._image, self._described(columns)))

    def as_stored(self, columns: Sequence[str], patches: list[Row]) -> Columns | None:
        return None

    def _selecting(self, columns: Sequence[str]) -> str:
        images = map(self._image, self._described(columns))
        return ", ".join([*map(self._table.exact, self._key), *images])

    def _gathered(self, pages: Pages, width: int, max_bytes: float) -> Images:
        rows, nbytes = self._table.pager.gather(pages, ReadBudget(math.inf, max_bytes))
        rows.sort(key=itemgetter(-1))
        *lists, places = by_column(rows) if rows else [[]] * (len(self._key) + width + 1)
        return Images(places, lists[: len(self._key)], lists[len(self._key) :], nbytes)

    def _read(self, ids: Columns, columns: Sequence[str], max_bytes: float = math.inf) -> Images:
        pages = self._select(self._selecting(columns), ids, [])
        return self._gathered(pages, len(columns), max_bytes)

    @threaded
    def read(self, ids: Columns, columns: Sequence[str], max_bytes: float) -> Images:
        return self._read(ids, columns, max_bytes)

    @threaded
    def find(
        self, by: Sequence[str], wanted: Sequence[Key], columns: Sequence[str], max_bytes: float
    ) -> Images:
        select, described = self._selecting(columns), self._described(by)
        pages = self._table.join(select, described, wanted, [], Intent.WRITE)
        return self._gathered(pages, len(columns), max_bytes)

    def patches(
        self, ids: Columns, columns: Sequence[str], old: Columns, new: Columns
    ) -> list[Delta]:
        unchanged = [list(map(same, *pair)) for pair in zip(old, new, strict=True)]
        changed = [at for at, each in enumerate(unchanged) if not all(each)]
        groups: dict[tuple[bool, ...], Sequence[int]] = {
            (False,) * len(changed): range(len(ids[0]))
        }
        if any(any(unchanged[at]) for at in changed):
            groups = dict(places_by(zip(*(unchanged[at] for at in changed), strict=True)))
        deltas = []
        for pattern, places in groups.items():
            if own := [at for at, stays in zip(changed, pattern, strict=True) if not stays]:
                names, before, after = picked([columns, old, new], own)
                whole = Delta("patch", self._table.name, self._table.key, ids, names, before, after)
                deltas.append(whole.only(places))
        return deltas

    @threaded
    def shown(self, delta: Delta) -> tuple[list[Any], list[Row], list[Row]]:
        def rows(names: Sequence[str], lists: Columns) -> list[Row]:
            known = self._table.columns
            decoded = [
                self._decode(known[name], values) if name in known else values
                for name, values in zip(names, lists, strict=True)
            ]
            return [dict(zip(names, row, strict=True)) for row in zip(*decoded, strict=True)]

        keys = [tuple(row.values()) for row in rows(delta.key, delta.ids)]
        if delta.action == "patch":
            return keys, rows(delta.columns, delta.old), rows(delta.columns, delta.new)
        whole = rows([*delta.key, *delta.columns], [*delta.ids, *delta.old, *delta.new])
        return (keys, whole, []) if delta.action == "delete" else (keys, [], whole)

    # Foreign keys.

    @functools.cached_property
    def _references(self) -> list[Reference]:
        return self._read_references()

    def _lossy_references(self, columns: Sequence[str] | None) -> list[Reference]:
        table = self._table
        # Most patches touch nothing that a foreign key could point at, and so need not ask.
        if columns is not None and all(each.isdisjoint(columns) for each in table.unique):
            return []
        return [each for each in self._references if each.loses_data(columns)]

    def _referred(self, ids: Columns, references: Sequence[Reference]) -> dict[int, Reference]:
        """By their places, the rows that others refer to."""
        table, found = self._table, dict[int, Reference]()
        for reference in references:
            pairs = zip(self._described(reference.targets), reference.columns, strict=True)
            tests = [f"{own.sql} = carpool_child.{self._quote(name)}" for own, name in pairs]
            if reference.sql == table.sql:
                others = (f"{c.sql} <> carpool_child.{self._quote(c.name)}" for c in self._key)
                tests.append(f"({' OR '.join(others)})")
            child = f"SELECT 1 FROM {reference.sql} AS carpool_child WHERE {' AND '.join(tests)}"
            conditions = [] if reference.is_hidden else [f"EXISTS ({child})"]
            for page in self._select("1", ids, conditions):
                found |= {row[-1]: reference for row in page}
        return found

    @threaded
    def referrers(self) -> set[str]:
        return {each.table.name for each in self._references if each.is_enforced}

    @threaded
    def refuse_cascade(self, ids: Columns, columns: Sequence[str] | None) -> None:
        for reference in self._referred(ids, self._lossy_references(columns)).values():
            write, rule = ("delete", f"DELETE {reference.on_delete}")
            if columns is not None:
                write, rule = ("write", f"UPDATE {reference.on_update}")
            raise RefusedError(
                f"the {write} cascades to rows of {reference.table.name!r} (ON {rule}), which "
                "an undo could not bring back. Delete or patch those rows first, through ctx or in "
                "an earlier migration, or do without reversible=True."
            )

    # Undoing.

    @threaded
    def undo(self, delta: Delta, volatile: set[str]) -> dict[int, str]:
        table = self._table
        if lacking := [name for name in delta.columns if name not in table.columns]:
            raise SetupError(f"table {table.name!r} no longer has the column {lacking[0]!r}")
        if set(delta.key) != set(table.key):
            raise SetupError(f"the key of {table.name!r} is no longer ({', '.join(delta.key)})")
        self._key = self._described(delta.key)
        if delta.action == "patch":
            return self._revert(delta, volatile)
        return self._put_back(delta) if delta.action == "delete" else self._remove(delta, volatile)

    def _changed_since(self, delta: Delta, ignored: Collection[str] = ()) -> dict[int, str]:
        now = self._read(delta.ids, delta.columns)
        left = dict.fromkeys(set(range(len(delta))).difference(now.places), GONE)
        stored = delta.only(now.places).new
        skip = {at for at, name in enumerate(delta.columns) if name in ignored}
        if differing(now.values, stored, skip):
            stored = self._as_now_read(self._described(delta.columns), stored)
            left |= {now.places[at]: CHANGED for at in differing(now.values, stored, skip)}
        return left

    def _revert(self, delta: Delta, volatile: set[str]) -> dict[int, str]:
        left = _in_use(self._referred(delta.ids, self._lossy_references(delta.columns)))
        left |= self._changed_since(delta)
        if not (rest := _without(delta, left)):
            return left
        table, columns = self._table, self._described(delta.columns)
        if not table.has_triggers:
            self._require(self._update(rest.ids, columns, rest.old) == len(rest))
            return left
        some = picked(rest.ids, range(_WATCHED_ROWS))
        others = [name for name in self.columns(None) if name not in delta.columns]
        before = self._read(some, others).values
        self._update(rest.ids, columns, rest.old)
        after = self._read(some, others).values
        volatile.update(
            itertools.compress(others, (a != b for a, b in zip(before, after, strict=True)))
        )
        self._require(len(self._changed_since(rest, volatile)) == len(rest))
        return left

    def _put_back(self, delta: Delta) -> dict[int, str]:
        left = dict.fromkeys(self._read(delta.ids, []).places, TAKEN)
        if rest := _without(delta, left):
            every = zip(
                self._described([*rest.key, *rest.columns]), [*rest.ids, *rest.old], strict=True
            )
            given = {column: values for column, values in every if not self._is_derived(column)}
            if self._insert(list(given), list(given.values())) < len(rest):
                self._require(len(self._read(rest.ids, []).places) == len(rest))
        return left

    def _remove(self, delta: Delta, volatile: set[str]) -> dict[int, str]:
        left = self._changed_since(delta, {*volatile, *self._unstable()})
        waiting = [at for at in range(len(delta)) if at not in left]
        # Some may be referred to only by others among them.
        while waiting:
            referred = self._referred(picked(delta.ids, waiting), self._references)
            if len(referred) == len(waiting):
                return left | {waiting[at]: why for at, why in _in_use(referred).items()}
            free = picked(
                delta.ids, [place for at, place in enumerate(waiting) if at not in referred]
            )
            if self._delete(free) < len(free[0]):
                self._require(not self._read(free, []).places)
            waiting = [waiting[at] for at in sorted(referred)]
        return left

    def _require(self, was_written: bool) -> None:
        if not was_written:
            raise WriteIgnoredError(self._table.name)


def _taken(scan: SqlScan, refs: Sequence[Ref], expressions: Iterable[str]) -> Columns | None:
    places = list(map(scan.place, expressions))
    lists = [list(map(itemgetter(at), refs)) for at in places if at is not None]
    return lists if len(lists) == len(places) else None


def _without(delta: Delta, left: Collection[int]) -> Delta:
    return delta.only([at for at in range(len(delta)) if at not in left]) if left else delta


def _in_use(referred: dict[int, Reference]) -> dict[int, str]:
    return {
        at: f"a row of {each.table.name!r} {'may refer' if each.is_hidden else 'refers'} to it"
        for at, each in referred.items()
    }
