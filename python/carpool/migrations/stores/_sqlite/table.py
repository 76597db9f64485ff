"""A SQLite table: its values, and the statements that touch many of its rows."""

import itertools
import re
import sqlite3
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from carpool.migrations._model.errors import SetupError, resolve
from carpool.migrations._model.plan import Sorting
from carpool.migrations._model.types import ValueType
from carpool.migrations.stores._protocol import Key, Selection, WriteIgnoredError
from carpool.migrations.stores._sql.dialect import Params
from carpool.migrations.stores._sql.pages import Pager, Pages, by_column
from carpool.migrations.stores._sql.schema import Column, Index, Ordered
from carpool.migrations.stores._sql.table import Intent, Rows, SqlTable, Targets
from carpool.migrations.stores._sql.text import where
from carpool.migrations.stores._sql.words import Name
from carpool.migrations.stores._sqlite.catalog import Description
from carpool.migrations.stores._sqlite.connection import SqliteConnection, paged
from carpool.migrations.stores._sqlite.dialect import DIALECT
from carpool.migrations.stores._sqlite.types import value_types
from carpool.migrations.stores._sqlite.values import encode, encode_all, storable

_EVENTS = "UPDATE", "DELETE"
_WORTH_COUNTING = 100_000
_BLOCK_ROWS = 128
_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]{1,15})?")


class SqliteTable(SqlTable):
    connection: SqliteConnection

    def __init__(self, connection: SqliteConnection, described: Description) -> None:
        self.connection, self._described = connection, described
        self.name, self.sql, self.by_key = described.name, described.sql, described.by_key
        self.names = [Name("main", self.name)]
        self.visible, self.columns = described.visible, described.columns
        self.key, self.key_order = described.key, described.key_order
        self.identity, self.unique = described.identity, described.unique
        self.has_side_effects = described.has_side_effects
        self.has_triggers = described.has_triggers
        self.computed = {column.name for column in self.visible if column.generated}
        self.pager = Pager()
        self._other_rows_changed = 0
        # A constraint's own ON CONFLICT would drop the write, or another row, without a word.
        or_abort = " OR ABORT" * described.resolves_conflicts
        self._update, self._insert = f"UPDATE{or_abort}", f"INSERT{or_abort}"

    def is_current(self) -> bool:
        return self._described.is_current()

    def identity_names(self) -> Iterable[str]:
        return *super().identity_names(), *self._described.rowid_names

    def check(self, selection: Selection) -> None:
        super().check(selection)
        # A rowid that is not a column of the table's own is its key, or breaks a range's ties.
        names, is_tied = self._described.rowid_names, bool(selection.ranges)
        by_rowid = self.identity[0].name in names and (is_tied or self.key[0] in names)
        self.connection.walked_by_rowid = self.name if by_rowid else None

    def stamp(self) -> object:
        run, driver = self.connection.run, self.connection.driver
        return driver, run("PRAGMA data_version").fetchall()

    def value_types(self) -> dict[str, ValueType]:
        return value_types(self.connection, self.name)

    def index(self, name: str) -> Index:
        name = resolve("index", name, self._described.indexes, f"table {self.name!r}")
        if isinstance(index := self._described.indexes[name], str):
            raise self.unwalkable(name, index)
        return index

    def sorting(self, ordered: Ordered) -> Sorting:
        collation = "" if ordered.collation == "BINARY" else ordered.collation
        return Sorting(ordered.column.name, ordered.descending, collation=collation)

    def encode(self, column: Column, value: Any) -> Any:
        return encode(value, self.connection.json)

    def _encoded(self, lists: Any) -> list[Sequence[Any]]:
        return [encode_all(values, self.connection.json) for values in lists]

    def _storable(self, columns: Iterable[Column], lists: Iterable[Any]) -> list[Sequence[Any]]:
        return [storable(*pair, self.connection.json) for pair in zip(columns, lists, strict=True)]

    def assigned(self, params: Params, column: Column, value: Any) -> str:
        return self.literal(params, column, self._storable([column], [[value]])[0][0])

    def from_json(self, column: Column, value: Any) -> Any:
        # A value that the column cannot hold was read before the table was rebuilt with another
        # type, under which the same rows are in another order.
        if (column.kind == "text" and type(value) in (int, float)) or (
            column.kind == "number" and type(value) is str and _NUMBER.fullmatch(value)
        ):
            raise SetupError(
                f"column {column.name!r} of table {self.name!r} has changed its type since the "
                "migration started, so its checkpoint does not apply. Reset it to start over "
                "(reset=True, or --reset)."
            )
        return super().from_json(column, value)

    def literal(self, params: Params, column: Column, exact: Any) -> str:
        return DIALECT.bind(params, exact)

    def compare(self, ordered: Ordered, one: Any, other: Any) -> int:
        left = f":one COLLATE {DIALECT.quote(ordered.collation or 'BINARY')}"
        sql = f"SELECT ({left} > :other) - ({left} < :other)"
        return int(self.seek(sql, {"one": one, "other": other})[0][0])

    def read(self, select: str, rows: Rows, order: Sequence[Ordered], limit: int) -> Pages:
        cursor = self.connection.run(f"{rows.select(select)} LIMIT {limit}", rows.params)
        return paged(cursor, self.pager)

    def join(
        self,
        select: str,
        columns: Sequence[Column],
        wanted: Sequence[Key],
        conditions: list[str],
        intent: Intent,
    ) -> Pages:
        matches = [f"{c.sql} = carpool_wanted.column{at}" for at, c in enumerate(columns, 2)]
        most = self.connection.driver.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)
        step, marks = most // max(len(columns), 1), ", ?" * len(columns)
        for start in range(0, len(wanted), step):
            keys = wanted[start : start + step]
            values = ", ".join(f"({place}{marks})" for place in range(start, start + len(keys)))
            encoded = self._encoded(by_column(keys))
            params = [value for key in zip(*encoded, strict=True) for value in key]
            sql = (
                f"SELECT {select}, carpool_wanted.column1 FROM (VALUES {values}) AS carpool_wanted "
                f"JOIN {self.sql}{where(matches + conditions)}{DIALECT.order_by(self.key_order)}"
            )
            yield from paged(self.connection.run(sql, params), self.pager)

    def estimate(self, rows: Rows) -> int:
        if not rows.conditions and self._described.has_rowid:
            # Counting reads every page. The rest is taken to be as dense as the first rowids.
            ordered = f"SELECT {self.identity[0].sql} FROM {self.sql} ORDER BY 1"
            ends = "LIMIT 1", f"LIMIT 1 OFFSET {_WORTH_COUNTING}", "DESC LIMIT 1"
            sql = "SELECT " + ", ".join(f"({ordered} {end})" for end in ends)
            ((first, middle, last),) = self.seek(sql, {})
            if middle is not None:
                return int(_WORTH_COUNTING * (last - first) // (middle - first)) + 1
        return int(self.seek(rows.select("count(*)"), rows.params)[0][0])

    def insert(
        self, columns: Sequence[Column], rows: Sequence[Sequence[Any]], unique: Sequence[str]
    ) -> list[Key]:
        names, marks = DIALECT.names(each.name for each in columns), ", ".join("?" * len(columns))
        body = f"({names}) VALUES ({marks})" if columns else "DEFAULT VALUES"
        sql = f"{self._insert} INTO {self.sql} {body} RETURNING {DIALECT.names(self.key) or 1}"
        lists = self._storable(columns, zip(*rows, strict=True))
        keys = []
        for row in zip(*lists, strict=True) if columns else rows:
            if not (found := self.connection.run(sql, row).fetchall()):
                raise WriteIgnoredError(self.name)
            keys.append(found[0][: len(self.key)])
        return keys

    def _identified(self) -> str:
        in_index = self.key_order if len(self.identity) == len(self.key_order) else []
        collated = {each.column: DIALECT.collated(each) for each in in_index}
        return where(f"{collated.get(column, column.sql)} = ?" for column in self.identity)

    def update_rows(
        self, targets: Targets, values: Mapping[Column, Sequence[Any]], kept: Sequence[Column]
    ) -> int:
        """Only generated columns are not lossless here, so none is ever `kept`."""
        names = [DIALECT.quote(column.name) for column in values]
        lists = [*self._storable(values, values.values()), *targets.identities]
        tried, count = self._update_blocks(names, lists)
        assignments = ", ".join(f"{name} = ?" for name in names)
        sql = f"{self._update} {self.sql} SET {assignments}{self._identified()}"
        return count + self._write(sql, [each[tried:] for each in lists])

    def _update_blocks(self, names: list[str], lists: Sequence[Any]) -> tuple[int, int]:
        """Update as many rows as fill whole blocks. Returns how many that is, and were found.

        A block takes two thirds of the time of a statement for each row. All are of one size, so
        that their statement is compiled once.
        """
        width = len(names) + 1
        most = self.connection.driver.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)
        blocks = len(lists[0]) // _BLOCK_ROWS
        is_plain = self._described.has_rowid and not self.has_side_effects
        if not (blocks and is_plain and width * _BLOCK_ROWS <= most):
            return 0, 0
        block = ", ".join([f"({', '.join('?' * width)})"] * _BLOCK_ROWS)
        assignments = ", ".join(
            f"{name} = carpool_rows.column{n}" for n, name in enumerate(names, 1)
        )
        sql = (
            f"{self._update} {self.sql} SET {assignments} FROM (VALUES {block}) AS carpool_rows "
            f"WHERE {self.identity[0].sql} = carpool_rows.column{width}"
        )
        flat = itertools.chain.from_iterable(zip(*lists, strict=True))
        params = (tuple(itertools.islice(flat, width * _BLOCK_ROWS)) for _ in range(blocks))
        return blocks * _BLOCK_ROWS, self.connection.run_many(sql, params)

    def delete_rows(self, targets: Targets) -> int:
        return self._write(f"DELETE FROM {self.sql}{self._identified()}", targets.identities)

    def update_where(self, rows: Rows, assignments: str) -> int:
        sql = f"{self._update} {rows.source} SET {assignments}{rows.where}"
        return self.connection.write(sql, rows.params)

    def try_update(self, rows: Rows, assignments: str) -> str:
        # SQLite does not notice that a cached EXPLAIN is of an older schema, and can crash on it.
        # The driver caches statements by their text, so no two of these may have the same.
        return f"{super().try_update(rows, assignments)} -- {uuid.uuid4()}"

    def _write(self, sql: str, lists: Sequence[Any]) -> int:
        """Run a statement for each row. The last of `lists` are its identity."""
        connection, rows = self.connection, zip(*lists, strict=True)
        if not self.has_side_effects:
            return connection.run_many(sql, rows)
        # SQLite counts changes only over all tables, so triggers of our own watch this one's.
        writing: tuple[Any, ...] = ()

        def each_row() -> Iterator[tuple[Any, ...]]:
            nonlocal writing
            for row in rows:
                writing = row[-len(self.identity) :]
                yield row

        def changed(*identity: Any) -> None:
            self._other_rows_changed += identity != writing

        connection.driver.create_function("carpool_changed", -1, changed)
        old = ", ".join(f"old.{DIALECT.quote(column.name)}" for column in self.identity)
        for event in _EVENTS:
            connection.run(
                f"CREATE TEMP TRIGGER carpool_{event} BEFORE {event} ON main.{self.sql} "
                f"BEGIN SELECT carpool_changed({old}); END"
            )
        count = connection.run_many(sql, each_row())
        for event in _EVENTS:  # After an error, the rollback drops them.
            connection.run(f"DROP TRIGGER temp.carpool_{event}")
        return count

    def other_rows_changed(self) -> int:
        return self._other_rows_changed
