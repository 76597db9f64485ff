"""What SQLite's schema says of a table, and whether that still holds."""

import itertools
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from carpool.migrations._model.errors import resolve
from carpool.migrations.stores._protocol import Verb
from carpool.migrations.stores._sql.schema import Column, Index, Ordered, Reference
from carpool.migrations.stores._sql.text import WRITES
from carpool.migrations.stores._sql.words import Name, words_of
from carpool.migrations.stores._sqlite import vacuum
from carpool.migrations.stores._sqlite.connection import SqliteConnection
from carpool.migrations.stores._sqlite.dialect import DIALECT

_OWN_SCHEMA = "SELECT type, name, sql FROM sqlite_master WHERE tbl_name = ? COLLATE NOCASE"
_CASCADES = """
SELECT 1 FROM pragma_foreign_keys, sqlite_master, pragma_foreign_key_list(name)
WHERE foreign_keys AND [table] = ? COLLATE NOCASE
  AND (on_delete <> 'NO ACTION' OR on_update <> 'NO ACTION')"""
# A key that names no columns points at the primary key.
_REFERENCES = """
SELECT m.name, f.id, iif(foreign_keys, on_delete, ''), iif(foreign_keys, on_update, ''), [from],
  (SELECT name FROM pragma_table_xinfo(:table) AS c
   WHERE iif([to] IS NULL, c.pk = f.seq + 1, c.name = [to] COLLATE NOCASE))
FROM pragma_foreign_keys, sqlite_master AS m, pragma_foreign_key_list(m.name) AS f
WHERE m.type = 'table' AND [table] = :table COLLATE NOCASE ORDER BY m.name, f.id, f.seq"""
_ROWID_NAMES = "rowid", "_rowid_", "oid"
# What stands for a column's number in an index's entry.
_ROWID, _EXPRESSION = -1, -2


class _Listed(NamedTuple):
    is_unique: bool
    origin: str
    is_partial: bool


def _affinity(type_: str) -> str:
    """What a column of this declared type turns values into: "text", "number" or nothing."""
    if "INT" in type_:
        return "number"
    if any(word in type_ for word in ("CHAR", "CLOB", "TEXT")):
        return "text"
    return "" if type_ in ("", "ANY") or "BLOB" in type_ else "number"


def table_names(connection: SqliteConnection) -> list[str]:
    sql = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
    return [name for (name,) in connection.run(sql)]


def find_table(connection: SqliteConnection, name: str) -> str:
    names = table_names(connection)
    return resolve("table", name if name in names else name.removeprefix("main."), names)


def triggers(connection: SqliteConnection, table: Name, verb: Verb) -> Iterator[str]:
    for type_, _, sql in connection.run(_OWN_SCHEMA, [table.name]).fetchall():
        words = words_of(sql, DIALECT.tokens) if type_ == "trigger" else ()
        if next((word.keyword for word in words if word.keyword in WRITES), None) == verb:
            yield sql


def references(connection: SqliteConnection, table: str) -> list[Reference]:
    rows, found = connection.run(_REFERENCES, {"table": table}).fetchall(), []
    for (name, _, *rules), group in itertools.groupby(rows, itemgetter(0, 1, 2, 3)):
        columns, targets = zip(*(row[4:] for row in group), strict=True)
        if None not in targets:
            reference = Reference(Name("main", name), DIALECT.quote(name), columns, targets, *rules)
            found.append(reference._replace(is_enforced=bool(reference.on_delete)))
    return found


class Description:
    def __init__(self, connection: SqliteConnection, name: str) -> None:
        self._connection, self.name, self.sql = connection, name, DIALECT.quote(name)
        self._schema_version = self._read_schema_version()
        self._definition = schema, cascades, _ = self._read_definition()
        types = {type_ for type_, _, _ in schema}
        self.has_triggers = "trigger" in types
        self.has_side_effects = cascades or not types.isdisjoint({"view", "trigger"})
        create = " ".join(sql for type_, _, sql in schema if type_ == "table")
        words = [token[0].upper() for token in DIALECT.tokens.finditer(create)]
        self.resolves_conflicts = ("ON", "CONFLICT") in itertools.pairwise(words)

        info = self._pragma("name, [notnull], pk, hidden, type", "table_xinfo", name)
        self.visible = [
            Column(
                column,
                f"{self.sql}.{DIALECT.quote(column)}",
                not_null=bool(not_null),
                generated=hidden > 1,
                type=type_.upper() or "untyped",
                kind=_affinity(type_.upper()),
            )
            for column, not_null, _, hidden, type_ in info
            if hidden != 1
        ]
        self.columns = {column.name: column for column in self.visible}
        listed = self._pragma("name, [unique], origin, partial", "index_list", name)
        self._listed = {index: _Listed(*details) for index, *details in listed}
        self.key: tuple[str, ...] = ()
        self.key_order: list[Ordered] = []
        self.identity: list[Column] = []
        self.has_rowid = False
        self.rowid_names: list[str] = []
        # Left to choose, SQLite may serve each window from an index that suits `where`.
        self.by_key = f"{self.sql} NOT INDEXED"
        if "view" not in types:
            self._choose_key([column for column, _, in_key, *_ in info if in_key])
        self.indexes = {index: self._index(index) for index in self._listed}
        self.unique: set[frozenset[str]] = {frozenset(self.key)} | {
            frozenset(each.column.name for each in index.order)
            for name, index in self.indexes.items()
            if isinstance(index, Index) and self._listed[name].is_unique
        }

    def _read_schema_version(self) -> int:
        return int(self._connection.run("PRAGMA schema_version").fetchall()[0][0])

    def _read_definition(self) -> tuple[set[Any], bool, int]:
        run = self._connection.run
        cascades = bool(run(_CASCADES, [self.name]).fetchall())
        return set(run(_OWN_SCHEMA, [self.name])), cascades, vacuum.count(run)

    def is_current(self) -> bool:
        """A transaction sees one schema throughout, so nothing needs to be locked."""
        version = self._read_schema_version()
        if version != self._schema_version and self._read_definition() != self._definition:
            return False
        self._schema_version = version
        return True

    def _pragma(self, fields: str, pragma: str, name: str) -> list[Any]:
        return self._connection.run(f"SELECT {fields} FROM pragma_{pragma}(?)", [name]).fetchall()

    def _choose_key(self, primary: list[str]) -> None:
        index = next((name for name, each in self._listed.items() if each.origin == "pk"), None)
        if index is not None and (_ROWID,) not in self._pragma("cid", "index_xinfo", index):
            # WITHOUT ROWID
            self.by_key, self.key_order, _ = self._entries(index)
            self.identity = [each.column for each in self.key_order]
            self.key = tuple(column.name for column in self.identity)
            return
        taken = {name.lower() for name in self.columns}
        free = [name for name in _ROWID_NAMES if name not in taken]
        is_alias = bool(primary) and index is None
        if not is_alias and not free:
            return
        name = primary[0] if is_alias else free[0]
        rowid = self.columns[name] = Column(name, f"{self.sql}.{DIALECT.quote(name)}", True)
        self.identity, self.has_rowid, self.rowid_names = [rowid], True, free
        self.key_order = [Ordered(rowid, nulls_first=True)]
        self.key = (name,)
        if not primary:
            index = next(filter(self._can_be_key, self._listed), None)
        if index is not None:
            self.by_key, order, ties = self._entries(index)
            self.key = tuple(each.column.name for each in order)
            self.key_order = order if all(each.column.not_null for each in order) else order + ties

    def _can_be_key(self, index: str) -> bool:
        is_unique, _, is_partial = self._listed[index]
        names = [name for (name,) in self._pragma("name", "index_info", index)]
        return is_unique and not is_partial and all(n and self.columns[n].not_null for n in names)

    def _entries(self, index: str) -> Index:
        entries = Index(f"{self.sql} INDEXED BY {DIALECT.quote(index)}", [], [])
        for number, name, descending, collation, is_key in self._pragma(
            "cid, name, [desc], coll, [key]", "index_xinfo", index
        ):
            for column in self.identity if number == _ROWID else [self.columns[name]]:
                own = "" if number == _ROWID else collation
                ordered = Ordered(column, bool(descending), not descending, own)
                (entries.order if is_key else entries.ties).append(ordered)
        return entries

    def _index(self, name: str) -> Index | str:
        """The index, or why it cannot be walked."""
        if self._listed[name].is_partial:
            return "it is partial"
        if (_EXPRESSION,) in self._pragma("cid", "index_xinfo", name):
            return "it is on an expression"
        index = self._entries(name)
        # What follows the key of a WITHOUT ROWID table is the rest of the row.
        if self._listed[name].origin == "pk" and self.identity == [o.column for o in index.order]:
            return index._replace(ties=[])
        return index
