"""SQLite, through the standard library's driver."""

import contextlib
import datetime
import math
import sqlite3
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from carpool.migrations._model.errors import MissingFileError, SetupError, resolve
from carpool.migrations._model.values import JSON_NULL, UNSET
from carpool.migrations.stores._protocol import Found, Key, Mode, Room, Selection, Verdict
from carpool.migrations.stores._sql.keyset import Column, Ordered
from carpool.migrations.stores._sql.pages import Pager, Pages, by_column
from carpool.migrations.stores._sql.scan import SqlScan, open_scans
from carpool.migrations.stores._sql.store import (
    Params,
    SqlStore,
    SqlTable,
    threaded,
    where,
)
from carpool.migrations.stores._sql.text import command_of, in_backticks, only_reads, quote
from carpool.migrations.stores._urls import hide_password

# A waiting writer looks for the lock every 100 ms, so only a longer gap is sure to let it in.
_HOLD_SECONDS = 0.5
_GAP_SECONDS = 0.115
# Without WAL, new readers are locked out for as long as a commit waits for old ones.
_PATIENCE_SECONDS = 0.5
_NATIVE = frozenset({int, float, str, bytes, bool, type(None)})
_EVENTS = "UPDATE", "DELETE"
_ROWID_NAMES = "rowid", "_rowid_", "oid"


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _paged(cursor: sqlite3.Cursor, pager: Pager) -> Pages:
    with contextlib.closing(cursor):
        while page := cursor.fetchmany(pager.rows):
            yield page


class SqliteStore(SqlStore):
    single_writer = True
    driver_error = sqlite3.Error

    def __init__(self, path: str, *, foreign_keys: bool = False) -> None:
        super().__init__("")
        self._given, self.foreign_keys = path, foreign_keys
        self._path = Path(path).expanduser().absolute()
        self._connection: sqlite3.Connection | None = None
        self._time_limit = self._deadline = math.inf
        self._locked_at: float | None = None
        self._freed_at = -math.inf
        self._held = self._last_held = 0.0

    @property
    def connection(self) -> sqlite3.Connection:
        if self._connection is None:
            uri = f"{self._path.as_uri()}?mode=rw"
            self._connection = sqlite3.connect(uri, uri=True, isolation_level=None, timeout=0.01)
            self._connection.set_progress_handler(lambda: time.monotonic() > self._deadline, 20_000)
            # Spilling a transaction's pages to the file would lock readers out until it ends.
            self.run("PRAGMA cache_spill = 8000")
            self.run(f"PRAGMA foreign_keys = {int(self.foreign_keys)}")
        return self._connection

    def run(self, sql: str, params: Any = None) -> sqlite3.Cursor:
        # SQLite's own waiting backs off, and so loses every race against a busy writer.
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while True:
            self._deadline = time.monotonic() + self._time_limit
            try:
                return self.connection.execute(sql, params or ())
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise

    def run_many(self, sql: str, rows: Iterator[tuple[Any, ...]]) -> None:
        self._deadline = time.monotonic() + self._time_limit
        self.connection.executemany(sql, rows)

    def literal(self, params: Params, column: Column | None, value: Any) -> str:
        name = f"carpool_{len(params)}"
        params[name] = value
        return f":{name}"

    def _interrupt(self) -> None:
        self._deadline = -math.inf

    def _disconnect(self) -> None:
        if self._connection is not None:
            connection, self._connection = self._connection, None
            connection.close()

    def _verdict(self, error: BaseException) -> Verdict:
        if _code(error) == sqlite3.SQLITE_INTERRUPT:
            return Verdict.TIMEOUT
        if _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            return Verdict.RECONNECT
        return Verdict.FATAL

    @threaded
    def connect(self) -> None:
        name = hide_password(self._given)
        if self._given in ("", ":memory:"):
            raise SetupError("an in-memory SQLite database cannot be migrated. Give a file's path.")
        if not self._path.is_file():
            raise MissingFileError(
                f"the SQLite file {name!r} does not exist. "
                "A relative path is sqlite:///name.db, and an absolute one sqlite:////dir/name.db."
            )
        try:
            self._state_exists()
        except sqlite3.Error as error:
            if self._verdict(error) is Verdict.FATAL:
                raise SetupError(f"cannot open {name!r} with SQLite: {error}") from None

    def _lock(self) -> None:
        """Take the write lock, first leaving a gap if another hold like the last is too much."""
        free_for = time.monotonic() - self._freed_at
        if free_for >= _GAP_SECONDS or self._held + self._last_held > _HOLD_SECONDS:
            time.sleep(max(0, _GAP_SECONDS - free_for))
            self._held = 0
        self.run("BEGIN IMMEDIATE")
        self._locked_at = time.monotonic()

    def _end(self, command: str) -> None:
        self._time_limit = math.inf
        self.run(command)
        self._note_unlocked()

    def _note_unlocked(self) -> None:
        if self._locked_at is not None:
            self._freed_at = time.monotonic()
            self._last_held, self._locked_at = self._freed_at - self._locked_at, None
            self._held += self._last_held

    @threaded
    def begin(self, mode: Mode, time_limit: float | None = None) -> None:
        if mode is Mode.READ:
            self.run("BEGIN")
        else:
            self._lock()
        self._time_limit = time_limit or math.inf

    async def check_deferred(self) -> None:
        """SQLite checks deferred foreign keys only at the commit."""

    @threaded
    def commit(self) -> None:
        self._end("COMMIT")

    @threaded
    def rollback(self) -> None:
        self._time_limit = math.inf
        try:
            if self._connection is not None and self._connection.in_transaction:
                self.run("ROLLBACK")
        except sqlite3.Error:
            self._disconnect()
        self._note_unlocked()

    async def now(self) -> int:
        # An embedded database's clock is the machine's.
        return time.time_ns() // 1_000_000

    def _state_exists(self) -> bool:
        sql = "SELECT 1 FROM sqlite_master WHERE name = 'carpool_migrations'"
        return bool(self.run(sql).fetchall())

    @threaded
    def create_state(self) -> None:
        if not self._state_exists():
            self._lock()
            self._create_state_tables()
            self._end("COMMIT")

    def _describe(self, name: str) -> "SqliteTable":
        sql = "SELECT name, type FROM sqlite_master WHERE type IN ('table', 'view')"
        types = dict(self.run(sql).fetchall())
        name = resolve("table", name if name in types else name.removeprefix("main."), types)
        return SqliteTable(self, name, is_view=types[name] == "view")

    async def scans(self, selection: Selection) -> list[SqlScan]:
        return await open_scans(self, selection)

    @threaded
    def raw(self, statement: Any, params: Any, room: Room | None) -> Found:
        command = command_of(statement, nested_comments=False)
        before = self.connection.total_changes
        cursor = self.run(statement, params)
        names = [column[0] for column in cursor.description or ()]
        pager = Pager()
        rows, nbytes = pager.gather(_paged(cursor, pager), room or Room(math.inf, math.inf))
        written = cursor.rowcount
        if written < 0:
            written = self.connection.total_changes - before
        groups = [[dict(zip(names, row, strict=True)) for row in rows]] if room else []
        return Found(groups, nbytes, None if only_reads(statement, command) else written)


class SqliteTable(SqlTable):
    store: SqliteStore

    def __init__(self, store: SqliteStore, name: str, *, is_view: bool) -> None:
        self.store, self.name, self.sql = store, name, quote(name)
        info = self._pragma("name, [notnull], pk, hidden", "table_xinfo", name)
        self.visible = [
            Column(column, f"{self.sql}.{quote(column)}", bool(not_null), generated=hidden > 1)
            for column, not_null, _, hidden in info
            if hidden != 1
        ]
        self.columns = {column.name: column for column in self.visible}
        self._indexes = {
            index: details
            for index, *details in self._pragma(
                "name, [unique], origin, partial", "index_list", name
            )
        }
        self.key, self.key_order, self.identity = (), [], []
        # Left to choose, SQLite may serve each window from an index that suits `where`.
        self.by_key = f"{self.sql} NOT INDEXED"
        if not is_view:
            self._choose_key([column for column, _, in_key, _ in info if in_key])
        triggers = (
            "SELECT 1 FROM sqlite_master WHERE type = 'trigger' AND tbl_name = ? COLLATE NOCASE"
        )
        cascades = (
            "SELECT 1 FROM sqlite_master, pragma_foreign_key_list(name) WHERE [table] = ? "
            "COLLATE NOCASE AND (on_delete <> 'NO ACTION' OR on_update <> 'NO ACTION')"
        )
        reasons = [triggers, cascades] if store.foreign_keys else [triggers]
        self.entangled = is_view or any(store.run(sql, [name]).fetchall() for sql in reasons)
        self.computed = {column.name for column in self.visible if column.generated}
        self.pager = Pager()
        self._strays = 0

    def _pragma(self, fields: str, pragma: str, name: str) -> list[Any]:
        return self.store.run(f"SELECT {fields} FROM pragma_{pragma}(?)", [name]).fetchall()

    def _choose_key(self, primary: list[str]) -> None:
        index = next((name for name, (_, why, _) in self._indexes.items() if why == "pk"), None)
        if index is not None and (-1,) not in self._pragma("cid", "index_xinfo", index):
            # WITHOUT ROWID
            self.key_order = self._entries(index)[0]
            self.by_key = f"{self.sql} INDEXED BY {quote(index)}"
            self.identity = [each.column for each in self.key_order]
            self.key = tuple(column.name for column in self.identity)
            return
        taken = {name.lower() for name in self.columns}
        free = [name for name in _ROWID_NAMES if name not in taken]
        is_alias = bool(primary) and index is None
        if not is_alias and not free:
            return
        name = primary[0] if is_alias else free[0]
        rowid = self.columns[name] = Column(name, f"{self.sql}.{quote(name)}", not_null=True)
        self.identity = [rowid]
        self.key_order = [Ordered(rowid, nulls_first=True)]
        self.key = (name,)
        if not primary:
            index = next(filter(self._can_be_key, self._indexes), None)
        if index is not None:
            order, ties = self._entries(index)
            self.by_key = f"{self.sql} INDEXED BY {quote(index)}"
            self.key = tuple(each.column.name for each in order)
            self.key_order = order if all(each.column.not_null for each in order) else order + ties

    def _can_be_key(self, index: str) -> bool:
        unique, _, partial = self._indexes[index]
        names = [name for (name,) in self._pragma("name", "index_info", index)]
        return unique and not partial and all(n and self.columns[n].not_null for n in names)

    def _entries(self, index: str) -> tuple[list[Ordered], list[Ordered]]:
        order: list[Ordered] = []
        ties: list[Ordered] = []
        for cid, name, descending, collation, is_key in self._pragma(
            "cid, name, [desc], coll, [key]", "index_xinfo", index
        ):
            if cid == -2:
                raise self.unwalkable(index, "it is on an expression")
            column = self.identity[0] if cid == -1 else self.columns[name]
            collate = "" if cid == -1 else f" COLLATE {quote(collation)}"
            ordered = Ordered(column, bool(descending), not descending, collate)
            (order if is_key else ties).append(ordered)
        return order, ties

    def index(self, name: str) -> tuple[str, list[Ordered], list[Ordered]]:
        name = resolve("index", name, self._indexes, f"table {self.name!r}")
        _, origin, partial = self._indexes[name]
        if partial:
            raise self.unwalkable(name, "it is partial")
        order, ties = self._entries(name)
        if origin == "pk" and self.identity == [each.column for each in order]:
            ties = []  # what follows the key of a WITHOUT ROWID table is the rest of the row
        return f"{self.sql} INDEXED BY {quote(name)}", order, ties

    def pages(self, sql: str, params: Any, limit: float) -> Pages:
        return _paged(self.store.run(sql, params), self.pager)

    def strictly(self, sql: str) -> str:
        return in_backticks(sql)

    def strays(self) -> int:
        return self._strays

    def encode(self, column: Column, value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if value is UNSET:
            return None
        if value is JSON_NULL or isinstance(value, Mapping | list | tuple):
            return self.store.json.dumps(value)
        if isinstance(value, Decimal | uuid.UUID | datetime.date | datetime.time):
            return str(value)
        return value

    def _encoded(self, column: Column, values: Sequence[Any]) -> Sequence[Any]:
        if _NATIVE.issuperset(map(type, values)):
            return values
        return [self.encode(column, value) for value in values]

    def _identified(self) -> str:
        exact = self.key_order if len(self.identity) == len(self.key_order) else []
        collate = {each.column: each.collate for each in exact}
        return where(f"{column.sql}{collate.get(column, '')} = ?" for column in self.identity)

    def update_rows(
        self, columns: Sequence[Column], identities: Sequence[Any], values: Sequence[Any]
    ) -> None:
        assignments = ", ".join(f"{quote(column.name)} = ?" for column in columns)
        sql = f"UPDATE {self.sql} SET {assignments}{self._identified()}"
        self._write(sql, [*map(self._encoded, columns, values)], identities)

    def delete_rows(self, identities: Sequence[Any]) -> None:
        self._write(f"DELETE FROM {self.sql}{self._identified()}", [], identities)

    def _write(self, sql: str, values: list[Any], identities: Sequence[Any]) -> None:
        rows = zip(*values, *identities, strict=True)
        if not self.entangled:
            return self.store.run_many(sql, rows)
        # SQLite counts changes only over all tables, so triggers of our own watch this one's.
        writing: tuple[Any, ...] = ()

        def each_row() -> Iterator[tuple[Any, ...]]:
            nonlocal writing
            for row in rows:
                writing = row[len(values) :]
                yield row

        def changed(*identity: Any) -> None:
            self._strays += identity != writing

        self.store.connection.create_function("carpool_changed", -1, changed)
        old = ", ".join(f"old.{quote(column.name)}" for column in self.identity)
        for event in _EVENTS:
            self.store.run(
                f"CREATE TEMP TRIGGER carpool_{event} BEFORE {event} ON main.{self.sql} "
                f"BEGIN SELECT carpool_changed({old}); END"
            )
        self.store.run_many(sql, each_row())
        for event in _EVENTS:  # After an error, the rollback drops them.
            self.store.run(f"DROP TRIGGER temp.carpool_{event}")

    def _joined(self, columns: Sequence[Column], wanted: Sequence[Key], nulls: list[str]) -> Pages:
        select = ", ".join(column.sql for column in self.visible)
        matches = [f"{c.sql} = carpool_wanted.column{at}" for at, c in enumerate(columns, 2)]
        order = ", ".join(each.sorted() for each in self.key_order) or "NULL"
        most = self.store.connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)
        step, marks = most // max(len(columns), 1), ", ?" * len(columns)
        for start in range(0, len(wanted), step):
            keys = wanted[start : start + step]
            values = ", ".join(f"({place}{marks})" for place in range(start, start + len(keys)))
            encoded = map(self._encoded, columns, by_column(keys))
            params = [value for key in zip(*encoded, strict=True) for value in key]
            sql = (
                f"SELECT {select}, carpool_wanted.column1 FROM (VALUES {values}) AS carpool_wanted "
                f"JOIN {self.sql}{where(matches + nulls)} ORDER BY {order}"
            )
            yield from self.pages(sql, params, math.inf)
