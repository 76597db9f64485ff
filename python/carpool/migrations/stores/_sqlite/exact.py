"""SQLite's exact values, which are those that the driver gives."""

import functools
import itertools
import sqlite3
from collections.abc import Collection, Sequence
from typing import Any

from carpool.migrations._model.deltas import Columns, Delta
from carpool.migrations.stores._sql.exact import SqlExactTable
from carpool.migrations.stores._sql.pages import Pages
from carpool.migrations.stores._sql.schema import Column, Reference
from carpool.migrations.stores._sql.text import where
from carpool.migrations.stores._sqlite import catalog, vacuum
from carpool.migrations.stores._sqlite.connection import paged
from carpool.migrations.stores._sqlite.dialect import DIALECT
from carpool.migrations.stores._sqlite.table import SqliteTable

_IDS_AT_ONCE = 256


class SqliteExactTable(SqlExactTable):
    """Its writes say OR ABORT where a constraint's own ON CONFLICT could drop another row."""

    _table: SqliteTable

    @functools.cached_property
    def _resolves_conflicts(self) -> bool:
        sql = "SELECT 1 FROM sqlite_master WHERE name = :name AND sql LIKE '%conflict%'"
        return bool(self._table.seek(sql, {"name": self._table.name}))

    async def numbering(self) -> int:
        def count() -> int:
            vacuum.watch(self._table.connection.run)
            return vacuum.count(self._table.connection.run)

        return await self.call(count) if self._is_keyless() else 0

    async def undo(self, delta: Delta, volatile: set[str]) -> dict[int, str]:
        if delta.action != "delete" and await self.numbering() > delta.numbering:
            return dict.fromkeys(range(len(delta)), "a VACUUM has since renumbered the rows")
        return await super().undo(delta, volatile)

    def _put_back(self, delta: Delta) -> dict[int, str]:
        if not self._is_keyless():
            return super()._put_back(delta)
        columns = self._described([*delta.key, *delta.columns])
        self._require(self._insert(columns, [*delta.ids, *delta.old]) == len(delta))
        return {}

    def _is_keyless(self) -> bool:
        return not self._hidden_rowid().isdisjoint(self._table.key)

    def _matching(self, values: Sequence[str]) -> list[str]:
        collated = {each.column.name: DIALECT.collated(each) for each in self._table.key_order}
        return [f"{collated[c.name]} = {v}" for c, v in zip(self._key, values, strict=True)]

    def _select(self, select: str, ids: Columns, conditions: list[str]) -> Pages:
        table, width = self._table, len(ids) + 1
        most = table.connection.driver.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // width
        matching = self._matching([f"carpool_wanted.column{at + 2}" for at in range(len(ids))])
        rows = zip(itertools.count(), *ids)
        while some := list(itertools.islice(rows, min(most, _IDS_AT_ONCE))):
            marks = ", ".join([f"({', '.join('?' * width)})"] * len(some))
            sql = (
                f"SELECT {select}, carpool_wanted.column1 FROM (VALUES {marks}) AS carpool_wanted "
                f"CROSS JOIN {table.sql}{where(matching + conditions)}"
            )
            params = list(itertools.chain.from_iterable(some))
            yield from paged(table.connection.run(sql, params), table.pager)

    def _each(self, sql: str, lists: Columns) -> int:
        """Newest first, so that values which were shifted along a unique index can go back."""
        return self._table.connection.run_many(sql, zip(*map(reversed, lists), strict=True))

    def _by_key(self) -> str:
        return where(self._matching("?" * len(self._key)))

    def _verb(self, verb: str) -> str:
        return f"{verb} OR ABORT" if self._resolves_conflicts else verb

    def _update(self, ids: Columns, columns: Sequence[Column], values: Columns) -> int:
        assignments = ", ".join(f"{self._quote(column.name)} = ?" for column in columns)
        sql = f"{self._verb('UPDATE')} {self._table.sql} SET {assignments}{self._by_key()}"
        return self._each(sql, [*values, *ids])

    def _insert(self, columns: Sequence[Column], values: Columns) -> int:
        table, hidden = self._table, self._hidden_rowid()
        # A rowid that is no column of the table may be taken. The row then gets another.
        marks = ", ".join(
            f"(SELECT iif(count(*), NULL, ?{at}) FROM {table.sql} WHERE {column.sql} = ?{at})"
            if column.name in hidden
            else f"?{at}"
            for at, column in enumerate(columns, 1)
        )
        names = DIALECT.names(column.name for column in columns)
        return self._each(
            f"{self._verb('INSERT')} INTO {table.sql} ({names}) VALUES ({marks})", values
        )

    def _delete(self, ids: Columns) -> int:
        return self._each(f"DELETE FROM {self._table.sql}{self._by_key()}", ids)

    def _hidden_rowid(self) -> set[str]:
        table = self._table
        return table.columns.keys() - {each.name for each in table.visible}

    def _unstable(self) -> Collection[str]:
        return self._hidden_rowid()

    def _read_references(self) -> list[Reference]:
        return catalog.references(self._table.connection, self._table.name)

    def _decode(self, column: Column, values: Sequence[Any]) -> Sequence[Any]:
        return values
