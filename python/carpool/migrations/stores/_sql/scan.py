"""Walking one range of a SQL table, for both dialects."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from carpool.migrations._model.errors import SetupError
from carpool.migrations._model.specs import Range, bounds_of
from carpool.migrations._model.values import DELETE, Row, size_of_all
from carpool.migrations.stores._protocol import (
    Chunk,
    Key,
    Position,
    Ref,
    Selection,
    Verdict,
    Window,
    Write,
    check_fit,
)
from carpool.migrations.stores._sql.keyset import Column, Keyset, Ordered
from carpool.migrations.stores._sql.pages import Tuples, size_of_rows
from carpool.migrations.stores._sql.store import (
    Params,
    SqlStore,
    SqlTable,
    threaded,
    where,
)
from carpool.migrations.stores._sql.text import assigned_columns, fragment

_OPERATORS = {"gt": ">", "gte": ">=", "lt": "<", "lte": "<="}
_LAST_ROWID = 2**63 - 1


class _Walk:
    """A range, resolved against its index."""

    def __init__(self, table: SqlTable, range_: Range | None) -> None:
        self.table = table
        self.source, indexed, ties = table.by_key, table.key_order, list[Ordered]()
        eq: dict[str, Any] = {}
        self.bounds: dict[str, Any] = {}
        if range_ is not None:
            self.source, indexed, ties = table.index(range_.index)
            eq, self.bounds = dict(range_.eq or {}), bounds_of(range_)
            for name in eq:
                table.column(name)
            check_fit(range_, [each.column.name for each in indexed])
        self.fixed = [(each, eq[each.column.name]) for each in indexed[: len(eq)]]
        self.free = indexed[len(eq) :]
        self.order = self.free + ties or table.key_order
        self.ordered_by = tuple(each.column.name for each in indexed + ties)
        self.bounded_by = self.ordered_by[: len(eq) + bool(self.bounds)]

    def conditions(self, params: Params, *, bounds: bool = True) -> list[str]:
        tests = [(each, "=", value) for each, value in self.fixed]
        if bounds:
            tests += [(self.order[0], _OPERATORS[name], v) for name, v in self.bounds.items()]
        return [
            f"{each.sql} IS NULL"
            if value is None
            else f"{each.sql} {each.column.op(operator)} "
            + self.table.literal(params, each.column, value)
            for each, operator, value in tests
        ]

    def order_by(self, fixed: int = 0, *, backwards: bool = False) -> str:
        # Within a run of equal index entries, naming only the ties lets the key's index serve.
        whole = [each for each, _ in self.fixed] + self.order
        order = (self.order[fixed:] if fixed >= len(self.free) else whole) or self.order
        return " ORDER BY " + ", ".join(each.sorted(backwards=backwards) for each in order)


async def open_scans(store: SqlStore, selection: Selection) -> list["SqlScan"]:
    store.forget_tables()
    table = await store.table(selection.table)
    return await store.on_thread(lambda: _checked_scans(table, selection))


def _checked_scans(table: SqlTable, selection: Selection) -> list["SqlScan"]:
    if not table.key:
        raise SetupError(
            f"table {table.name!r} has no primary key or unique NOT NULL index, so its rows "
            "cannot be told apart. Add one, and run again."
        )
    walks = [_Walk(table, range_) for range_ in selection.ranges or [None]]
    try:
        scans = [SqlScan(table, selection, walks, index) for index in range(len(walks))]
        for scan in scans:
            scan.check()
    except (table.store.driver_error, TypeError, OverflowError) as error:
        if table.store.verdict(error) is not Verdict.FATAL:
            raise
        raise _explained(error, table) from error
    return scans


def _explained(error: Exception, table: SqlTable) -> SetupError:
    """The database's complaint about `where`, `set` or a bound, with the nearest column's name."""
    complaint = str(error).partition("\n")[0]
    name = None
    if complaint.startswith("no such column: "):
        name = complaint.removeprefix("no such column: ").partition(" - ")[0].strip('"')
    elif complaint.startswith('column "') and complaint.endswith("does not exist"):
        name = complaint.split('"')[1]
    if name is not None:
        try:
            table.column(name)
        except SetupError as unknown:
            unknown.args = (f"{unknown} Text goes in single quotes.",)
            return unknown
    return SetupError(f"the database rejects where, set or a range on {table.name!r}: {complaint}")


class SqlScan:
    """A `Ref` here is the tuple that was read: the user's columns, then those that we need."""

    def __init__(
        self, table: SqlTable, selection: Selection, walks: Sequence[_Walk], index: int
    ) -> None:
        self.table, self.store = table, table.store
        self._walk, self._earlier = walks[index], walks[:index]
        self.ordered_by, self.bounded_by = self._walk.ordered_by, self._walk.bounded_by
        self.sorting = tuple(filter(None, (each.quirks() for each in self._walk.order)))
        self._where = [] if selection.where is None else [f"({fragment(selection.where, 'where')})"]
        self._set = None if selection.set is None else fragment(selection.set, "set")
        self._visible = table.visible
        if selection.columns is not None:
            names = dict.fromkeys(table.key + selection.columns)
            self._visible = [table.column(name) for name in names]

        self._selected = [table.shown(column) for column in self._visible]
        watched = dict.fromkeys([*table.key, *(name for walk in walks for name in walk.ordered_by)])
        self._watched = [table.columns[name] for name in watched]
        self._watched_at = self._select(map(table.shown, self._watched))
        exact_order = [table.exact(each.column) for each in self._walk.order]
        self._order_at = self._select(exact_order)
        self._identity_at = self._select(map(table.exact, table.identity))
        self._order_sql = ", ".join(exact_order)
        # A SQLite key that may be NULL is followed by the rowid, which only NULL keys need.
        self._spare_rowid = not selection.ranges and len(self._walk.order) > len(table.key)

    def _select(self, expressions: Iterable[str]) -> list[int]:
        wanted = list(expressions)
        self._selected += [each for each in dict.fromkeys(wanted) if each not in self._selected]
        return [self._selected.index(each) for each in wanted]

    def check(self) -> None:
        """Have the database read the user's SQL and bounds, before anything is written."""
        params: Params = {}
        strictly = self.table.strictly
        conditions = where([*self._walk.conditions(params), *map(strictly, self._where), "1 = 0"])
        self.store.run(f"SELECT 1 FROM {self._walk.source}{conditions}", params).fetchall()
        if self._set is not None:
            assigned = assigned_columns(self._set)
            for name in *self.table.key, *(column.name for column in self.table.identity):
                if name.casefold() in assigned:
                    raise SetupError(f"set changes {name!r}, and the primary key must not change")
            sql = f"EXPLAIN UPDATE {self._walk.source} SET {strictly(self._set)}{conditions}"
            self.store.run(sql, params).fetchall()

    def _position(self, values: Sequence[Any]) -> Position:
        if self._spare_rowid and None not in values:
            values = [*values[:-1], _LAST_ROWID]
        return [{"hex": value.hex()} if type(value) is bytes else value for value in values]

    def _values(self, position: Position) -> list[Any]:
        return [bytes.fromhex(each["hex"]) if type(each) is dict else each for each in position]

    def _compare(self, ordered: Ordered, one: Any, other: Any) -> int:
        if type(one) is int and type(other) is int:
            return -1 if one < other else 1
        params: Params = {}
        left, right = (self.store.literal(params, ordered.column, each) for each in (one, other))
        left += ordered.collate or ordered.column.collate
        op = ordered.column.op
        sql = f"SELECT {left} {op('>')} {right}, {left} {op('<')} {right}"
        greater, less = self.store.run(sql, params).fetchone()
        return int(greater - less)

    def _segments(
        self, params: Params, after: Position | None, upto: Position, *more: str
    ) -> Iterator[tuple[str, str]]:
        """The WHERE and ORDER BY clauses of each segment of an interval."""
        walk = self._walk
        keyset = Keyset(walk.order, functools.partial(self.store.literal, params), self._compare)
        # Between two rows of the range its bounds add nothing, and SQLite might seek to them.
        shared = walk.conditions(params, bounds=after is None)
        start = None if after is None else self._values(after)
        for conditions, fixed in keyset.segments(start, self._values(upto)):
            yield where([*conditions, *shared, *more]), walk.order_by(fixed)

    def _repeat(self, params: Params) -> str:
        """True of the rows that an earlier range holds."""
        held = (" AND ".join(walk.conditions(params)) or "1 = 1" for walk in self._earlier)
        return f"coalesce(({') OR ('.join(held)}), 1 = 0)" if self._earlier else "1 = 0"

    def _filters(self, params: Params) -> list[str]:
        return [f"NOT {self._repeat(params)}", *self._where] if self._earlier else self._where

    def _first(
        self, select: str, params: Params, after: Position | None, upto: Position, limit: int
    ) -> Tuples:
        rows: Tuples = []
        for conditions, order in self._segments(params, after, upto):
            sql = f"SELECT {select} FROM {self._walk.source}{conditions}{order}"
            rows += self.store.run(f"{sql} LIMIT {limit - len(rows)}", params).fetchall()
            if len(rows) == limit:
                break
        return rows

    @threaded
    def last(self) -> Position | None:
        params: Params = {}
        walk = self._walk
        sql = f"SELECT {self._order_sql} FROM {walk.source}{where(walk.conditions(params))}"
        rows = self.store.run(f"{sql}{walk.order_by(backwards=True)} LIMIT 1", params).fetchall()
        return self._position(rows[0]) if rows else None

    @threaded
    def estimate(self) -> int:
        params: Params = {}
        conditions = self._walk.conditions(params)
        if self._earlier:
            conditions.append(f"NOT {self._repeat(params)}")
        return self.table.estimate(self._walk.source + where(conditions), params)

    @threaded
    def window(self, after: Position | None, upto: Position, limit: int) -> Window:
        params: Params = {}
        run, source = self.store.run, self._walk.source
        scanned, end = 0, upto
        for conditions, order in self._segments(params, after, upto):
            left, rows = limit - scanned, f"FROM {source}{conditions}{order}"
            sql = f"SELECT {self._order_sql} {rows} LIMIT 1 OFFSET {left - 1}"
            if found := run(sql, params).fetchall():
                scanned, end = limit, self._position(found[0])
                break
            # Bounded, since others may have inserted rows since the statement above.
            sql = f"SELECT count(*) FROM (SELECT 1 {rows} LIMIT {left - 1}) AS counted"
            scanned += run(sql, params).fetchone()[0]
        repeats = 0
        if self._earlier:
            for conditions, _ in self._segments(params, after, end, self._repeat(params)):
                repeats += run(f"SELECT count(*) FROM {source}{conditions}", params).fetchone()[0]
        return Window(scanned, end, min(repeats, scanned))

    @threaded
    def key_after(self, after: Position | None, upto: Position) -> Key | None:
        select = ", ".join(self.table.columns[name].sql for name in self.table.key)
        return next(iter(self._first(select, {}, after, upto, 1)), None)

    @threaded
    def read(self, after: Position | None, upto: Position, limit: int, max_bytes: float) -> Chunk:
        if self._where or self._earlier:
            return self._read_filtered(after, upto, limit, max_bytes)
        refs, nbytes, cut = self._fetch(after, upto, limit, max_bytes)
        count = len(refs)
        end = self.position(refs[-1]) if refs else upto
        rows = self.table.decode(self._visible, refs)
        exhausted = count < limit and not cut
        return Chunk(rows, refs, range(1, count + 1), (), count, end, exhausted, nbytes)

    def _read_filtered(
        self, after: Position | None, upto: Position, limit: int, max_bytes: float
    ) -> Chunk:
        """Read the window's keys, then the rows in it that pass the filters."""
        params: Params = {}
        select = f"{self._order_sql}, {self._repeat(params)}"
        window = self._first(select, params, after, upto, limit)
        if not window:
            return Chunk([], (), (), (), 0, upto, True, 0)
        scanned, end = len(window), self._position(window[-1][:-1])
        refs, nbytes, cut = self._fetch(after, end, limit, max_bytes)
        width = len(self._order_at)
        offset_of = dict(zip(map(itemgetter(*range(width)), window), itertools.count(1)))
        # A row that someone has inserted since the keys were read shares the offset before it.
        found = map(offset_of.get, map(itemgetter(*self._order_at), refs), itertools.repeat(1))
        offsets = list(itertools.accumulate(found, max))
        if cut or len(refs) == limit:
            scanned, end = offsets[-1], self.position(refs[-1])
        repeated = [offset for offset, row in enumerate(window[:scanned], 1) if row[-1]]
        rows = self.table.decode(self._visible, refs)
        exhausted = len(window) < limit and not cut and len(refs) < limit
        return Chunk(rows, refs, offsets, repeated, scanned, end, exhausted, nbytes)

    def _fetch(
        self, after: Position | None, upto: Position, limit: int, max_bytes: float
    ) -> tuple[Tuples, int, bool]:
        """Rows that pass the filters, their size, and whether `max_bytes` cut them short."""
        params: Params = {}
        pins, lock = self.table.locked(self._walk.order)
        select = f"SELECT {', '.join(self._selected)} FROM {self._walk.source}"
        refs: Tuples = []
        nbytes = 0
        for conditions, order in self._segments(params, after, upto, *self._filters(params), *pins):
            left = limit - len(refs)
            sql = f"{select}{conditions}{order} LIMIT {left}{lock}"
            with contextlib.closing(self.table.pages(sql, params, left)) as pages:
                for page in pages:
                    if nbytes + (size := self.table.pager.measure(page)) > max_bytes:
                        totals = list(itertools.accumulate(map(size_of_all, page), initial=nbytes))
                        fit = max(bisect.bisect_right(totals, max_bytes) - 1, 0 if refs else 1)
                        return refs + page[:fit], totals[fit], True
                    refs += page
                    nbytes += size
            if len(refs) == limit:
                break
        return refs, nbytes, False

    @threaded
    def write(self, refs: Sequence[Ref], writes: Sequence[Write]) -> bool:
        if not self.table.entangled:
            self._write_grouped(refs, writes)
            return False
        strays, start = self.table.strays(), 0
        # What a deletion cascades to depends on the patches before it, and only on those.
        for _, run in itertools.groupby(writes, lambda write: write is DELETE):
            some = list(run)
            self._write_grouped(refs[start : start + len(some)], some)
            start += len(some)
        return self.table.strays() > strays

    def _write_grouped(self, refs: Sequence[Ref], writes: Sequence[Write]) -> None:
        # One statement for each set of columns, and one for the deletions.
        patches: Sequence[Any] = writes
        if set(map(type, writes)) == {dict} and len(shapes := set(map(tuple, patches))) == 1:
            return self._write_alike(shapes.pop(), refs, writes)
        places: dict[tuple[str, ...] | None, list[int]] = {}
        for place, write in enumerate(writes):
            places.setdefault(tuple(write) if isinstance(write, dict) else None, []).append(place)
        for shape, alike in places.items():
            self._write_alike(shape, [refs[at] for at in alike], [writes[at] for at in alike])

    def _write_alike(
        self, shape: tuple[str, ...] | None, refs: Sequence[Ref], patches: Sequence[Any]
    ) -> None:
        identities = [list(map(itemgetter(at), refs)) for at in self._identity_at]
        if shape is None:
            return self.table.delete_rows(identities)
        named = [self.table.column(name) for name in shape if name not in self.table.key]
        values = {
            column: kept
            for column in named
            if (kept := self._to_write(column, refs, patches)) is not None
        }
        if values:
            self.table.update_rows(list(values), identities, list(values.values()))

    def _to_write(
        self, column: Column, refs: Sequence[Ref], patches: Sequence[Row]
    ) -> list[Any] | None:
        values = list(map(itemgetter(column.name), patches))
        if column not in self._visible:
            return values
        read = map(itemgetter(self._visible.index(column)), refs)
        if column.generated:
            # Returning the whole row returns these too. The database rejects any other value.
            before = self.table.decode([column], list(zip(read)))
            return None if values == [row[column.name] for row in before] else values
        return self.table.as_read(column, values, read)

    @threaded
    def update(self, after: Position | None, upto: Position) -> int:
        params: Params = {}
        update = f"UPDATE {self._walk.source} SET {self._set}"
        return sum(
            self.store.run(update + conditions, params).rowcount
            for conditions, _ in self._segments(params, after, upto, *self._filters(params))
        )

    @threaded
    def holds(self, key: Key, upto: Position) -> bool:
        params: Params = {}
        return any(
            self.store.run(f"SELECT 1 FROM {self.table.sql}{conditions}", params).fetchall()
            for conditions, _ in self._segments(
                params, None, upto, *self.table.with_key(params, key)
            )
        )

    def position(self, ref: Ref) -> Position:
        return self._position([ref[at] for at in self._order_at])

    def key(self, ref: Ref) -> Key:
        return tuple(ref[at] for at in self._watched_at[: len(self.table.key)])

    def original(self, ref: Ref) -> Row:
        return self.table.decode(self._watched, [tuple(ref[at] for at in self._watched_at)])[0]

    def nbytes(self, refs: Sequence[Ref]) -> int:
        return size_of_rows(refs)
