"""The statements that read and write many rows of a table.

Rows are locked through their key. A statement that locks through another index takes its entry
first and the row second, the reverse of an application's UPDATE, and the two can deadlock.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pymysql

from carpool.migrations._model.errors import RefusedError
from carpool.migrations._model.values import Row
from carpool.migrations.stores._mysql import catalog, errors, keys
from carpool.migrations.stores._mysql.connection import MysqlConnection
from carpool.migrations.stores._mysql.described import DescribedTable
from carpool.migrations.stores._mysql.inserts import insert_rows
from carpool.migrations.stores._mysql.lookups import lookup_statements
from carpool.migrations.stores._mysql.patches import patch_statements, still_as_read
from carpool.migrations.stores._protocol import Key
from carpool.migrations.stores._sql.connection import KeyTaken
from carpool.migrations.stores._sql.pages import Pages, Tuples, by_column
from carpool.migrations.stores._sql.schema import Column, Ordered
from carpool.migrations.stores._sql.table import Intent, Rows, Targets

# From a thousand on, MariaDB turns a list into a subquery.
_KEYS_AT_ONCE = 500
# Up to this many rows by the planner's guess, counting them is quick enough.
_WORTH_COUNTING = 50_000
_WRITE_COUNTS = """
SHOW SESSION STATUS WHERE Variable_name IN ('Handler_delete', 'Com_update', 'Com_update_multi')"""


class MysqlTable(DescribedTable):
    def __init__(self, connection: MysqlConnection, place: catalog.Place, name: str) -> None:
        super().__init__(connection, place, name)
        self._first_looked_up_in: int | None = None
        self._deleted_in: int | None = None  # the last transaction to delete from it
        self._is_writable = False
        # What `other_rows_changed` adds to the server's counts, or takes from them.
        self._cascaded = self._deleted = self._updates = 0

    # Reading.

    def read(self, select: str, rows: Rows, order: Sequence[Ordered], limit: int) -> Pages:
        if not self.connection.locking:
            return self.connection.pages(f"{rows.select(select)} LIMIT {limit}", self.pager)
        if not self._is_by_key(rows):
            return self._read_through_key(select, rows, order, limit)
        sql = rows._replace(source=self.by_key).select(select)
        lock = self._lock(exclusive=self._may_update)
        return self.connection.pages(f"{sql} LIMIT {limit}{lock}", self.pager)

    def _lock(self, *, exclusive: bool) -> str:
        """Either kind keeps the row as it was read. An exclusive one takes a privilege to write."""
        if self.connection.session.is_mariadb:
            return " FOR UPDATE" if exclusive else " LOCK IN SHARE MODE"
        return f" FOR {'UPDATE' if exclusive else 'SHARE'} OF {self.sql}"

    def _is_by_key(self, rows: Rows) -> bool:
        return rows.source in (self.sql, self.by_key)

    def _among(self, rows: Rows, identities: Sequence[Sequence[Any]]) -> Rows:
        """Those of `rows` that have these identities, given as a list for each column."""
        listed = keys.matching(self.connection.session, self.key_columns, identities)
        return rows._replace(source=self.by_key, conditions=[listed, *rows.conditions], order_by="")

    def _read_through_key(
        self, select: str, rows: Rows, order: Sequence[Ordered], limit: int
    ) -> Pages:
        """List the index's entries with no lock, and then lock the rows that still have them."""
        columns = [*self.identity, *(each.column for each in order)]
        entry, width = ", ".join(map(self.exact, columns)), len(columns)
        tried: set[tuple[Any, ...]] = set()
        last, listed, lock = None, limit, self._lock(exclusive=self._may_update)
        while True:
            entries = self.seek(f"{rows._replace(filters=()).select(entry)} LIMIT {listed}", {})
            # The last row given is locked, so it has not moved. What precedes it comes too late.
            start = 0
            if last is not None:
                start = entries.index(last) + 1 if last in entries else len(entries)
            waiting = [each for each in entries[start:] if each not in tried]
            while waiting and limit:
                count = min(self.pager.rows, _KEYS_AT_ONCE)
                some, waiting = waiting[:count], waiting[count:]
                tried.update(some)
                among = self._among(rows, [*by_column(some)][: len(self.identity)])
                locked = self.seek(among.select(f"{select}, {entry}") + lock, {})
                found = {row[-width:]: row[:-width] for row in locked}
                if kept := [each for each in some if each in found][:limit]:
                    last, limit = kept[-1], limit - len(kept)
                    yield [found[each] for each in kept]
            if not limit or len(entries) < listed:
                return
            listed *= 2

    def join(
        self,
        select: str,
        columns: Sequence[Column],
        wanted: Sequence[Key],
        conditions: list[str],
        intent: Intent,
    ) -> Pages:
        # IS NULL is also true of the zero dates in a NOT NULL column.
        if any(each.not_null and f"{each.sql} IS NULL" in conditions for each in self.visible):
            return
        own, lock = list(map(self._own, columns)), self._lock_for(intent)
        for sql in lookup_statements(self, select, own, wanted, conditions, lock):
            yield from self.connection.pages(sql, self.pager)

    def _lock_for(self, intent: Intent) -> str:
        """Raising a shared lock to write deadlocks with an application that waits for the row.

        But an exclusive one holds up other shards, and the application's foreign keys. So it is
        given up once a batch has gone by in which the table was only read.
        """
        if not (self.connection.locking and self.key and self.place.transactional):
            return ""
        transaction = self.connection.transactions
        self._first_looked_up_in = self._first_looked_up_in or transaction
        may_write = self.sql in self.connection.written or self._first_looked_up_in == transaction
        return self._lock(exclusive=intent is Intent.WRITE or (may_write and self._may_update))

    def estimate(self, rows: Rows) -> int:
        plan = self.connection.session.records(f"EXPLAIN FORMAT=TRADITIONAL {rows.select('1')}")
        if (guess := int(plan[0]["rows"] or 0)) > _WORTH_COUNTING:
            return guess
        some = f"{rows.select('1')} LIMIT {10 * _WORTH_COUNTING}"
        return int(self.seek(f"SELECT count(*) FROM ({some}) AS counted", {})[0][0])

    # Writing.

    def _begin_writing(self) -> None:
        if not self._is_writable and (flaw := self._why_not_writable()):
            raise RefusedError(flaw)
        self._is_writable = True
        self.connection.written.add(self.sql)

    def insert(
        self, columns: Sequence[Column], rows: Sequence[Sequence[Any]], unique: Sequence[str]
    ) -> list[Key]:
        self._begin_writing()
        named = [dict(zip((column.name for column in columns), row, strict=True)) for row in rows]
        for column, values in zip(columns, zip(*rows, strict=True), strict=True):
            self.encoder.check_moments(self._own(column), values)
        may_rekey = self.triggers_set_key and not self.connection.session.is_mariadb
        older = set(self._look_for(named).values()) if may_rekey else set()
        try:
            sent = list(insert_rows(self, named))
        except pymysql.IntegrityError as error:
            is_given = unique and named[0].keys() >= set(unique)
            if is_given and errors.number_of(error) == errors.DUPLICATE_KEY:
                wanted = [tuple(row[name] for name in unique) for row in named]
                if [*self.join("1", list(map(self.column, unique)), wanted, [], Intent.WRITE)]:
                    raise KeyTaken("another transaction inserted the same row first") from error
            raise
        if not (may_rekey or any(None in key for key in sent)):
            return sent
        pairs = zip(named, sent, strict=True)
        found = self._look_for([row | dict(zip(self.key, key, strict=True)) for row, key in pairs])
        if len(set(found.values()) - older) < len(rows):
            raise RefusedError(
                f"a trigger or an expression makes the key of {self.name!r}, and MySQL does not "
                "say what it made. Give the row a value for a unique column, or use ctx.execute."
            )
        return [found[place] for place in range(len(rows))]

    def _look_for(self, rows: Sequence[Row]) -> dict[int, Key]:
        """By its place, the key of a stored row that shares each one's value in a unique index."""
        select, found = ", ".join(map(self.shown, self.identity)), dict[int, Key]()
        for names in self.unique:
            if rows[0].keys() >= names:
                wanted = [tuple(row[name] for name in names) for row in rows]
                for page in self.join(select, [*map(self.column, names)], wanted, [], Intent.WRITE):
                    found |= {row[-1]: row[:-1] for row in page}
        return found

    def update_rows(
        self, targets: Targets, values: Mapping[Column, Sequence[Any]], kept: Sequence[Column]
    ) -> int:
        self._begin_writing()
        self._cascaded += self._cascades.updates_return
        new = {self._own(column): some for column, some in values.items()}
        for column, some in new.items():
            self.encoder.check_moments(column, some)
        statements = patch_statements(self, targets, new, kept)
        if targets.versions is not None:
            return sum(self._update(sql) for sql, _ in statements)
        return sum(self._check_found(self._update(sql), expected) for sql, expected in statements)

    def _check_found(self, found: int, expected: int) -> int:
        """These rows are locked, so only a cascade could have taken one away."""
        if found < expected and not self._cascades.inward:
            raise RefusedError(
                f"the server did not find a row of {self.name!r} by the key that it was read with"
            )
        return found

    def _update(self, sql: str | bytes) -> int:
        self._updates += 1
        return self.connection.write(sql)

    def delete_rows(self, targets: Targets) -> int:
        identities, count = targets.identities, 0
        may_be_gone = self._deleted_in == self.connection.transactions
        self._cascaded += self._cascades.deletes_return
        for start in range(0, len(identities[0]), _KEYS_AT_ONCE):
            some = slice(start, start + _KEYS_AT_ONCE)
            as_read = still_as_read(targets, targets.versions and targets.versions[some])
            rows = self._among(Rows(self.sql, as_read, {}), [each[some] for each in identities])
            count += self.delete_where(rows)
        self._deleted += count
        if targets.versions is not None or may_be_gone:
            return count
        return self._check_found(count, len(identities[0]))

    def _in_lists(self, rows: Rows, identities: Tuples) -> Iterator[Rows]:
        for start in range(0, len(identities), _KEYS_AT_ONCE):
            yield self._among(rows, [*by_column(identities[start : start + _KEYS_AT_ONCE])])

    def _through_key(self, rows: Rows) -> Iterator[Rows]:
        self._begin_writing()
        if self._is_by_key(rows):
            return iter([rows._replace(source=self.by_key)])
        identity = ", ".join(map(self.exact, self.identity))
        return self._in_lists(rows, self.seek(rows._replace(order_by="").select(identity), {}))

    def update_where(self, rows: Rows, assignments: str) -> int:
        return sum(
            self._update(f"UPDATE {some.source} SET {assignments}{some.where}")
            for some in self._through_key(rows)
        )

    def delete_where(self, rows: Rows) -> int:
        self._deleted_in = self.connection.transactions
        # Only this form of DELETE takes an index hint.
        return sum(
            self.connection.write(f"DELETE {self.sql} FROM {some.source}{some.where}")
            for some in self._through_key(rows)
        )

    def other_rows_changed(self) -> int:
        """A trigger may not write to its own table, so only a cascade can change other rows.

        The server does not count what cascades do, but it counts the writes that may start one.
        """
        cascades = self._cascades
        if not (self.has_triggers and cascades.inward):
            return self._cascaded
        counts = {name: int(count) for name, count in self.seek(_WRITE_COUNTS, {})}
        deleted = counts["Handler_delete"] - self._deleted
        updates = counts["Com_update"] + counts["Com_update_multi"] - self._updates
        return self._cascaded + deleted + updates * cascades.inward_updates
