"""Walking one range of a SQL table."""

import bisect
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Self, TypeVar

from carpool.migrations._model.errors import SetupError
from carpool.migrations._model.plan import Sorting
from carpool.migrations._model.values import Row, size_of_all
from carpool.migrations.stores._protocol import (
    ErrorClass,
    Fetched,
    Key,
    Page,
    Position,
    Ref,
    Selection,
    Window,
    Write,
)
from carpool.migrations.stores._sql.connection import SqlConnection, threaded
from carpool.migrations.stores._sql.dialect import Params
from carpool.migrations.stores._sql.keyed import KeyedTable
from carpool.migrations.stores._sql.pages import Tuples
from carpool.migrations.stores._sql.refs import Refs
from carpool.migrations.stores._sql.table import Rows, SqlTable
from carpool.migrations.stores._sql.text import assigned_columns, fragment
from carpool.migrations.stores._sql.walk import Walk

_R = TypeVar("_R")

# Each is a branch of one OR, and SQLite limits the depth of an expression.
_IDS_AT_ONCE = 250


def open_scans(table: KeyedTable, selection: Selection) -> list["SqlScan"]:
    table.sql.check(selection)
    walks = [Walk(table.sql, range_) for range_ in selection.ranges or [None]]
    for walk in walks:
        _check(table.sql, selection, walk)
    return [SqlScan(table, selection, walks, index) for index in range(len(walks))]


def _check(table: SqlTable, selection: Selection, walk: Walk) -> None:
    """Have the database read the user's SQL and bounds, before anything is written."""
    connection, params, sql = table.connection, Params(), ""
    strictly, tokens = connection.dialect.strictly, connection.dialect.tokens
    given = {"where": selection.where, "verify": selection.verify}
    filters = [f"({strictly(fragment(v, name))})" for name, v in given.items() if v is not None]

    def run(statement: str) -> None:
        # Through `perform`, so that a lost connection is not taken for a fault of the SQL.
        connection.perform(lambda: connection.run(statement, params).fetchall())

    try:
        none = Rows(walk.source, [*walk.conditions(params), *filters, "1 = 0"], params)
        run(sql := none.select("1"))
        if selection.set is not None:
            assigned = assigned_columns(assignments := fragment(selection.set, "set"), tokens)
            for name in *table.key, *(column.name for column in table.identity):
                if name.casefold() in assigned:
                    raise SetupError(f"set changes {name!r}, and the primary key must not change")
            run(sql := table.try_update(none, strictly(assignments)))
    except (connection.driver_error, TypeError, OverflowError) as error:
        if connection.classify(error) is not ErrorClass.FATAL:
            raise
        if (name_ := connection.unknown_column(error, sql)) is not None:
            try:
                table.column(name_)
            except SetupError as unknown:
                unknown.args = (f"{unknown} Text goes in single quotes.",)
                raise unknown from error
        what = "where, set or a range" if selection.verify is None else "verify, where or set"
        complaint = str(error).partition("\n")[0]
        raise SetupError(f"the database rejects {what} on {table.name!r}: {complaint}") from error


@dataclass(frozen=True)
class _Writing:
    """Not a coroutine, as a batch that fails meanwhile never awaits it."""

    connection: SqlConnection
    strayed: bool

    def __await__(self) -> Generator[Any, None, bool]:
        if self.connection.is_writing:
            yield from self.connection.call(self.connection.settle).__await__()
        return self.strayed


class SqlScan:
    def __init__(
        self,
        table: KeyedTable,
        selection: Selection,
        walks: Sequence[Walk],
        index: int,
        *,
        only_misses: bool = False,
    ) -> None:
        self.table, self._sql = table, table.sql
        self._selection, self._walks = selection, walks
        self._walk, self._earlier = walks[index], walks[:index]
        self._refs = Refs(table.sql, selection, self._walk, walks)
        self.ordered_by, self.bounded_by = self._walk.ordered_by, self._walk.bounded_by
        sortings = map(table.sql.sorting, self._walk.order)
        self.sortings = tuple(each for each in sortings if each != Sorting(each.column))
        self._filters = (
            [] if selection.where is None else [f"({fragment(selection.where, 'where')})"]
        )
        if only_misses:
            verify = fragment(selection.verify, "verify")
            self._filters.append(f"CASE WHEN ({verify}) THEN 0 ELSE 1 END = 1")

    async def call(self, work: Callable[[], _R]) -> _R:
        return await self.table.call(work)

    def misses(self, *, heeding_where: bool = True) -> Self:
        selection = self._selection if heeding_where else replace(self._selection, where=None)
        return type(self)(self.table, selection, self._walks, len(self._earlier), only_misses=True)

    def _repeat(self, params: Params) -> str:
        """True of the rows that an earlier range holds."""
        held = (" AND ".join(walk.conditions(params)) or "1 = 1" for walk in self._earlier)
        return f"coalesce(({') OR ('.join(held)}), 1 = 0)" if self._earlier else "1 = 0"

    def _not_repeated(self, params: Params) -> list[str]:
        return [f"NOT {self._repeat(params)}"] if self._earlier else []

    def _selected(self, after: Position | None, upto: Position, *, tight: bool) -> Iterator[Rows]:
        """The rows of an interval that are this range's to handle."""
        params: Params = {}
        own = self._not_repeated(params)
        for rows in self._walk.between(params, after, upto, tight=tight):
            yield rows._replace(conditions=rows.conditions + own, filters=self._filters)

    def _first(
        self, select: str, params: Params, after: Position | None, upto: Position, limit: int
    ) -> Tuples:
        found: Tuples = []
        for rows in self._walk.between(params, after, upto):
            found += self._sql.seek(f"{rows.select(select)} LIMIT {limit - len(found)}", params)
            if len(found) == limit:
                break
        return found

    @threaded
    def last(self) -> Position | None:
        return self._walk.last()

    @threaded
    def estimate(self) -> int:
        params: Params = {}
        conditions = self._walk.conditions(params) + self._not_repeated(params)
        return self._sql.estimate(Rows(self._walk.source, conditions, params))

    @threaded
    def window(self, after: Position | None, upto: Position, limit: int) -> Window:
        walk, seek, params = self._walk, self._sql.seek, Params()
        scanned, end = 0, upto
        for rows in walk.between(params, after, upto):
            left = limit - scanned
            sql = f"{rows.select(', '.join(walk.exact))} LIMIT 1 OFFSET {left - 1}"
            if found := seek(sql, params):
                scanned, end = limit, walk.position(found[0])
                break
            # Bounded, since others may have inserted rows since the statement above.
            sql = f"SELECT count(*) FROM ({rows.select('1')} LIMIT {left - 1}) AS counted"
            scanned += seek(sql, params)[0][0]
        repeats = 0
        if self._earlier:
            for rows in walk.between(params, after, end):
                repeated = Rows(rows.source, [*rows.conditions, self._repeat(params)], params)
                repeats += seek(repeated.select("count(*)"), params)[0][0]
        return Window(scanned, end, min(repeats, scanned))

    @threaded
    def key_after(self, after: Position | None, upto: Position) -> Key | None:
        select = ", ".join(self._sql.shown(self._sql.columns[name]) for name in self.table.key)
        return next(iter(self._first(select, {}, after, upto, 1)), None)

    @threaded
    def read(self, after: Position | None, upto: Position, limit: int, max_bytes: float) -> Page:
        if self._filters or self._earlier:
            return self._read_filtered(after, upto, limit, max_bytes)
        refs, nbytes, cut = self._read(after, upto, limit, max_bytes)
        count = len(refs)
        end = self.position(refs[-1]) if refs else upto
        exhausted = count < limit and not cut
        rows = self._refs.rows(refs)
        return Page(rows, refs, range(1, count + 1), (), count, end, exhausted, nbytes)

    def _read_filtered(
        self, after: Position | None, upto: Position, limit: int, max_bytes: float
    ) -> Page:
        """Read the window's keys, then the rows in it that pass the filters."""
        walk, params = self._walk, Params()
        select = ", ".join([*walk.exact, self._repeat(params)])
        window = self._first(select, params, after, upto, limit)
        if not window:
            return Page([], (), (), (), 0, upto, True, 0)
        scanned, end = len(window), walk.position(window[-1][:-1])
        refs, nbytes, cut = self._read(after, end, limit, max_bytes)
        offset_of = dict(zip(map(itemgetter(*range(len(walk.exact))), window), itertools.count(1)))
        # A row that someone has inserted since the keys were read shares the offset before it.
        found = map(offset_of.get, map(itemgetter(*self._refs.order_at), refs), itertools.repeat(1))
        offsets = list(itertools.accumulate(found, max))
        if cut or len(refs) == limit:
            scanned, end = offsets[-1], self.position(refs[-1])
        repeated = [offset for offset, row in enumerate(window[:scanned], 1) if row[-1]]
        exhausted = len(window) < limit and not cut and len(refs) < limit
        rows = self._refs.rows(refs)
        return Page(rows, refs, offsets, repeated, scanned, end, exhausted, nbytes)

    def _read(
        self, after: Position | None, upto: Position, limit: int, max_bytes: float
    ) -> tuple[Tuples, int, bool]:
        """Rows that pass the filters, their size, and whether `max_bytes` cut them short."""
        table, refs, nbytes = self._sql, Tuples(), 0
        for rows in self._selected(after, upto, tight=bool(self._filters)):
            pages = table.read(self._refs.select, rows, self._walk.order, limit - len(refs))
            with contextlib.closing(pages):
                for page in pages:
                    if nbytes + (size := table.pager.measure(page)) > max_bytes:
                        totals = list(itertools.accumulate(map(size_of_all, page), initial=nbytes))
                        fit = max(bisect.bisect_right(totals, max_bytes) - 1, 0 if refs else 1)
                        return refs + page[:fit], totals[fit], True
                    refs += page
                    nbytes += size
            if len(refs) == limit:
                break
        return refs, nbytes, False

    def _with_ids(self, row_ids: Sequence[str]) -> Iterator[Rows]:
        for start in range(0, len(row_ids), _IDS_AT_ONCE):
            yield self._refs.with_ids(row_ids[start : start + _IDS_AT_ONCE])

    def _read_ids(self, row_ids: Sequence[str]) -> Iterator[Ref]:
        table, select = self._sql, self._refs.select
        for rows in self._with_ids(row_ids):
            selected = rows._replace(filters=self._filters)
            for page in table.read(select, selected, table.key_order, len(row_ids)):
                yield from page

    @threaded
    def fetch(self, row_ids: Sequence[str]) -> Fetched:
        found = {self.row_id(ref): ref for ref in self._read_ids(row_ids)}
        # A key can be spelled anew and stay equal: in another time zone, or another case.
        if not found.keys() <= set(row_ids):
            for row_id in set(row_ids) - found.keys():
                found |= dict(zip(itertools.repeat(row_id), self._read_ids([row_id])))
        places = [place for place, row_id in enumerate(row_ids) if row_id in found]
        refs = [found[row_ids[place]] for place in places]
        return Fetched(places, self._refs.rows(refs), refs, size_of_all(refs))

    @threaded
    def start_write(self, refs: Sequence[Ref], writes: Sequence[Write]) -> Awaitable[bool]:
        return _Writing(self._sql.connection, self._refs.write(refs, writes))

    def _update(self, rows: Rows) -> int:
        return self._sql.update_where(rows, fragment(self._selection.set, "set"))

    @threaded
    def update(self, after: Position | None, upto: Position) -> int:
        return sum(map(self._update, self._selected(after, upto, tight=True)))

    @threaded
    def update_rows(self, refs: Sequence[Ref]) -> int:
        return sum(map(self._update, self._with_ids(list(map(self.row_id, refs)))))

    @threaded
    def delete(self, after: Position | None, upto: Position) -> int:
        return sum(map(self._sql.delete_where, self._selected(after, upto, tight=True)))

    @threaded
    def holds(self, key: Key, upto: Position) -> bool:
        row = self.table.with_key(key)
        for rows in self._walk.between(row.params, None, upto):
            within = row._replace(conditions=rows.conditions + row.conditions)
            if self._sql.seek(within.select("1"), row.params):
                return True
        return False

    def position(self, ref: Ref) -> Position:
        return self._walk.position([ref[at] for at in self._refs.order_at])

    def key(self, ref: Ref) -> Key:
        return self._refs.key(ref)

    def row_id(self, ref: Ref) -> str:
        return self._refs.row_id(ref)

    def original(self, ref: Ref) -> Row:
        return self._refs.original(ref)

    def differs(self, old: Ref, new: Ref, patched: Collection[str]) -> bool:
        return self._refs.differs(old, new, patched)

    def nbytes(self, refs: Sequence[Ref]) -> int:
        return size_of_all(refs)
