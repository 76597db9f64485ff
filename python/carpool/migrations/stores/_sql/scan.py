"""Walking one range of a SQL table."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Self, TypeVar

from carpool.migrations._model.errors import SetupError
from carpool.migrations._model.plan import Sorting
from carpool.migrations._model.values import Row, size_of_all
from carpool.migrations.stores._protocol import (
    ErrorClass,
    Fetched,
    IndirectWrite,
    Key,
    Page,
    Position,
    Ref,
    Selection,
    Table,
    Verb,
    Window,
    Write,
    WriteIgnoredError,
    Written,
)
from carpool.migrations.stores._sql.connection import threaded
from carpool.migrations.stores._sql.dialect import Params
from carpool.migrations.stores._sql.indirect import IndirectWrites, NamedWrite
from carpool.migrations.stores._sql.keyed import KeyedTable
from carpool.migrations.stores._sql.pages import Tuples
from carpool.migrations.stores._sql.refs import Refs
from carpool.migrations.stores._sql.subqueries import Subqueries
from carpool.migrations.stores._sql.table import Rows, SqlTable
from carpool.migrations.stores._sql.text import (
    assigned_columns,
    fragment,
    has_subquery,
    split_assignments,
)
from carpool.migrations.stores._sql.walk import Walk
from carpool.migrations.stores._sql.words import Definitions

_R = TypeVar("_R")

# Each is a branch of one OR, and SQLite limits the depth of an expression.
_IDS_AT_ONCE = 250
# A function may put its values into the text, and so never repeat a statement.
_KEPT_CAUSES = 100


def open_scans(
    table: KeyedTable, selection: Selection, definitions: Definitions, indirect: IndirectWrites
) -> list["SqlScan"]:
    table.sql.check(selection)
    walks = [Walk(table.sql, range_, selection.to_stored) for range_ in selection.ranges or [None]]
    for walk in walks:
        _check(table.sql, selection, walk)
    tokens = table.sql.connection.dialect.tokens
    subqueries = Subqueries(_own_sql(selection), tokens, definitions, selection.parts)
    return [SqlScan(table, selection, subqueries, indirect, walks, at) for at in range(len(walks))]


def _own_sql(selection: Selection) -> str:
    return ", ".join(f"({each}\n)" for each in (selection.where, selection.set) if each is not None)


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
            for name in *table.key, *table.identity_names():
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


class SqlScan:
    def __init__(
        self,
        table: KeyedTable,
        selection: Selection,
        subqueries: Subqueries,
        indirect: IndirectWrites,
        walks: Sequence[Walk],
        index: int,
        *,
        only_misses: bool = False,
        in_ranges: bool = True,
    ) -> None:
        self.table, self._sql, self._indirect = table, table.sql, indirect
        self._selection, self._subqueries, self._walks = selection, subqueries, walks
        self._read_of: dict[Table, frozenset[str] | None] = {}
        self._writes_of: dict[object, list[IndirectWrite]] = {}
        self._only_misses, self._in_ranges = only_misses, in_ranges
        self._walk, self._earlier = walks[index], walks[:index]
        read = sorted(n for n in self.subqueries_read(table) or () if table.sql.columns[n].readable)
        self._refs = Refs(table.sql, selection, self._walk, walks, read)
        self.ordered_by, self.bounded_by = self._walk.ordered_by, self._walk.bounded_by
        sortings = map(table.sql.sorting, self._walk.order)
        self.sortings = tuple(each for each in sortings if each != Sorting(each.column))
        self._filters = (
            [] if selection.where is None else [f"({fragment(selection.where, 'where')})"]
        )
        if only_misses:
            verify = fragment(selection.verify, "verify")
            self._filters.append(f"CASE WHEN ({verify}) THEN 0 ELSE 1 END = 1")
        tokens = table.sql.connection.dialect.tokens
        assigned = assigned_columns(selection.set or "", tokens)
        self.assigned: Collection[str] = [n for n in table.sql.columns if n.casefold() in assigned]
        self.selects_by_row = not has_subquery(" ".join(self._filters), tokens)
        # The planner's settings for a bulk write would not suit a subquery.
        self.has_versions = self._refs.version is not None and self.selects_by_row

    async def call(self, work: Callable[[], _R]) -> _R:
        return await self.table.call(work)

    def misses(self) -> Self:
        return self._like(self._selection, only_misses=True, in_ranges=self._in_ranges)

    def anywhere(self) -> Self:
        selection = replace(self._selection, where=None)
        return self._like(selection, only_misses=self._only_misses, in_ranges=False)

    def _like(self, selection: Selection, **options: bool) -> Self:
        index = len(self._earlier)
        return type(self)(
            self.table, selection, self._subqueries, self._indirect, self._walks, index, **options
        )

    def subqueries_read(self, table: Table) -> frozenset[str] | None:
        if table not in self._read_of:
            assert isinstance(table, KeyedTable)
            self._read_of[table] = self._subqueries.read(table.sql.names, table.sql.columns)
        return self._read_of[table]

    async def statement_writes(self, statement: str) -> list[IndirectWrite]:
        return await self._writes(statement, lambda: self._indirect.of_statement(statement))

    async def set_off_by(
        self, table: Table, verb: Verb, columns: frozenset[str]
    ) -> list[IndirectWrite]:
        def find() -> set[NamedWrite]:
            assert isinstance(table, KeyedTable)
            named = None if verb == "DELETE" else frozenset(str(c).casefold() for c in columns)
            writes = (NamedWrite(verb, name, named) for name in table.sql.names)
            own = self._indirect.of_calls(_own_sql(self._selection))
            return own.union(*map(self._indirect.set_off_by, writes))

        return await self._writes((table, verb, columns), find)

    async def _writes(
        self, cause: object, find: Callable[[], set[NamedWrite]]
    ) -> list[IndirectWrite]:
        """They are asked for at each call of `ctx`, which is spared a hand-off to the thread."""
        if cause not in self._writes_of:
            if len(self._writes_of) > _KEPT_CAUSES:
                self._writes_of.clear()
            self._writes_of[cause] = [*map(self._judged, sorted(await self.call(find), key=str))]
        return self._writes_of[cause]

    def _judged(self, write: NamedWrite) -> IndirectWrite:
        verb, name, named, link = write
        own, is_scanned = self._sql, any(map(name.may_be, self._sql.names))
        names, link = (own.names, None) if is_scanned else ([name], link)
        read = self._subqueries.read(names, named or (), link)
        is_read = read is not None and (verb != "UPDATE" or named is None or bool(read))
        columns = [each.name for each in own.visible]
        if named is not None:
            columns = [each for each in own.columns if each.casefold() in named]
            columns += own.key * (not named.isdisjoint(own.identity_names()))
        return IndirectWrite(verb, name.name, is_scanned, columns, is_read)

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
        read = self._read_filtered if self._filters or self._earlier else self._read_all
        return read(after, upto, limit, max_bytes)._replace(stamp=self._sql.stamp())

    @threaded
    def stamp(self) -> object:
        return self._sql.stamp()

    def _read_all(
        self, after: Position | None, upto: Position, limit: int, max_bytes: float
    ) -> Page:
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
            ranges = [" AND ".join(walk.conditions(rows.params)) for walk in self._walks]
            within = [f"(({') OR ('.join(ranges)}))"] if self._in_ranges and all(ranges) else []
            selected = rows._replace(conditions=rows.conditions + within, filters=self._filters)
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
    def write(
        self, refs: Sequence[Ref], writes: Sequence[Write], *, if_unchanged: bool = False
    ) -> Written:
        return self._refs.write(refs, writes, self._filters if if_unchanged else None)

    @threaded
    def lock(self, refs: Sequence[Ref]) -> None:
        self._sql.lock(self._with_ids(list(map(self.row_id, refs))), len(refs))

    def _update(self, rows: Rows) -> int:
        return self._sql.update_where(rows, fragment(self._selection.set, "set"))

    @threaded
    def update(self, after: Position | None, upto: Position) -> int:
        return sum(map(self._update, self._selected(after, upto, tight=True)))

    @threaded
    def update_rows(self, refs: Sequence[Ref]) -> int:
        row_ids, table = list(map(self.row_id, refs)), self._sql
        count = sum(map(self._update, self._with_ids(row_ids)))
        if count < len(refs) and table.has_triggers:
            # A trigger may leave out a write that would change nothing.
            pairs = split_assignments(self._selection.set, table.connection.dialect.tokens)
            held = " AND ".join(
                f"(({a}) = ({b}\n) OR ({a}) IS NULL AND ({b}\n) IS NULL)" for a, b in pairs
            )
            for rows in self._with_ids(row_ids):
                others = rows._replace(filters=[f"CASE WHEN {held} THEN 0 ELSE 1 END = 1"])
                if table.connection.run(others.select("1"), rows.params).fetchall():
                    raise WriteIgnoredError(table.name)
        return count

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

    def place(self, expression: str) -> int | None:
        return self._refs.place(expression)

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
