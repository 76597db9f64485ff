"""MySQL's exact values. They are those of `keys`, but an ENUM or a SET is kept by its names."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any, cast

import pymysql
from pymysql import converters

from carpool.migrations._model.deltas import Columns, Delta, picked
from carpool.migrations._model.errors import RefusedError
from carpool.migrations.stores._mysql import catalog, keys
from carpool.migrations.stores._mysql.bulk import in_packets
from carpool.migrations.stores._mysql.columns import MysqlColumn
from carpool.migrations.stores._mysql.table import MysqlTable
from carpool.migrations.stores._mysql.zone import spans
from carpool.migrations.stores._sql.exact import SqlExactTable
from carpool.migrations.stores._sql.pages import Pages
from carpool.migrations.stores._sql.schema import Column, Reference
from carpool.migrations.stores._sql.text import where

_IDS_AT_ONCE = 500
# A CASE is searched from its start for each row.
_CASES_AT_ONCE = 100
# Old rows hold what these would refuse now, and may have 0 for a key that counts up.
_REFUSING = {"NO_ZERO_DATE", "NO_ZERO_IN_DATE", "TRADITIONAL", "EMPTY_STRING_IS_NULL"}
_ALLOWING = {"ALLOW_INVALID_DATES", "NO_AUTO_VALUE_ON_ZERO"}
_STRICT = {"STRICT_ALL_TABLES", "STRICT_TRANS_TABLES"}
# Follows the text of a document that holds more than its text says. A parser ignores it.
_INEXACT = " "
_ENDS_IN_ZERO = re.compile(r"\.\d+0\b")

_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "decimal": Decimal,
    "date": converters.convert_date,
    "datetime": converters.convert_datetime,
    "time": converters.convert_timedelta,
}


class MysqlExactTable(SqlExactTable):
    _table: MysqlTable

    def _image(self, column: Column) -> str:
        if _is_binary_json(column):
            text = f"CAST({column.sql} AS CHAR)"
            return f"CONCAT({text}, IF(CAST({text} AS JSON) = {column.sql}, '', '{_INEXACT}'))"
        by_itself = column.kind in ("enum", "set", "vector")
        return self._table.shown(column) if by_itself else self._table.exact(column)

    def refuse_inexact(self, delta: Delta) -> None:
        for column, texts in zip(self._described(delta.columns), delta.old, strict=False):
            if _is_binary_json(column) and any(t and t.endswith(_INEXACT) for t in texts):
                name = self._quote(column.name)
                raise RefusedError(
                    f"the JSON in {column.name!r} holds a value such as a date or a long DECIMAL, "
                    "which an undo could not put back as it is. Make it plain JSON first, with "
                    f"{name} = CAST({name} AS CHAR), or do without reversible=True."
                )

    def _matching(self, ids: Columns) -> str:
        key = cast(list[MysqlColumn], self._key)
        return keys.matching(self._table.connection.session, key, ids)

    def _select(self, select: str, ids: Columns, conditions: list[str]) -> Pages:
        table, width = self._table, len(ids)
        places = dict(zip(zip(*ids, strict=True), itertools.count()))
        key, lock = ", ".join(map(table.exact, self._key)), " FOR UPDATE" * table.connection.locking
        for some in _pieces(len(ids[0]), _IDS_AT_ONCE):
            matching = where([self._matching(picked(ids, some)), *conditions])
            sql = f"SELECT {select}, {key} FROM {table.by_key}{matching}{lock}"
            with contextlib.closing(table.connection.pages(sql, table.pager)) as pages:
                for page in pages:
                    # A key that has been spelled anew, as in another case, is another row's.
                    ours = (row for row in page if row[-width:] in places)
                    yield [(*row[:-width], places[row[-width:]]) for row in ours]

    def _update(self, ids: Columns, columns: Sequence[Column], values: Columns) -> int:
        def statement(places: Sequence[int]) -> str:
            rows = [self._matching(picked(ids, [at])) for at in places]
            assignments = []
            for column, some in zip(columns, picked(values, places), strict=True):
                pairs = zip(rows, some, strict=True)
                cases = " ".join(f"WHEN {row} THEN {_literal(column, v)}" for row, v in pairs)
                assignments.append(f"{column.sql} = CASE {cases} END")
            matching = self._matching(picked(ids, places))
            return f"UPDATE {self._table.by_key} SET {', '.join(assignments)} WHERE {matching}"

        with self._accepting(columns, values):
            return self._write(len(ids[0]), _CASES_AT_ONCE, statement)

    def _insert(self, columns: Sequence[Column], values: Columns) -> int:
        def statement(places: Sequence[int]) -> str:
            rows = zip(*picked(values, places), strict=True)
            listed = "), (".join(", ".join(map(_literal, columns, row)) for row in rows)
            names = ", ".join(self._quote(column.name) for column in columns)
            return f"INSERT INTO {self._table.sql} ({names}) VALUES ({listed})"

        with self._accepting(columns, values):
            return self._write(len(values[0]), _IDS_AT_ONCE, statement)

    def _delete(self, ids: Columns) -> int:
        head = f"DELETE {self._table.sql} FROM {self._table.by_key} WHERE "
        return self._write(
            len(ids[0]), _IDS_AT_ONCE, lambda places: head + self._matching(picked(ids, places))
        )

    def _write(self, count: int, at_once: int, statement: Callable[[Sequence[int]], str]) -> int:
        connection = self._table.connection
        return sum(
            connection.write(sql)
            for some in _pieces(count, at_once)
            for sql, _ in in_packets(connection.session, some, statement)
        )

    @contextlib.contextmanager
    def _accepting(self, columns: Sequence[Column], values: Columns) -> Iterator[None]:
        """Within the block, the server takes back whatever these columns once held."""
        session = self._table.connection.session
        ((mode, zone),) = session.rows("SELECT @@sql_mode, @@time_zone")
        modes, exact_zone = {*mode.split(","), *_ALLOWING} - _REFUSING - {""}, zone
        for column, some in zip(cast(list[MysqlColumn], columns), values, strict=True):
            if column.kind == "enum" and "" not in column.members and {"", 0} & set(some):
                modes -= _STRICT  # It is what an ENUM holds after a write that was not strict.
            moments = list(filter(None, some)) if column.kind == "timestamp" else []
            # Only then, since triggers and ON UPDATE read the clock in the session's zone.
            if moments and any(low != high for low, high in spans(session, moments)):
                exact_zone = "+00:00"

        def set_to(mode: str, zone: str) -> None:
            session.run(f"SET sql_mode = '{mode}', time_zone = {session.syntax.string(zone)}")

        set_to(",".join(modes), exact_zone)
        try:
            yield
        except BaseException:
            with contextlib.suppress(pymysql.Error):  # A lost session takes its settings along.
                set_to(mode, zone)
            raise
        set_to(mode, zone)

    def _read_references(self) -> list[Reference]:
        table = self._table
        own = {name.casefold(): name for name in table.columns}
        return [
            each._replace(targets=[own[name.casefold()] for name in each.targets])
            for each in catalog.references(table.connection.session, table.names[0], anywhere=True)
        ]

    def _decode(self, column: Column, values: Sequence[Any]) -> Sequence[Any]:
        own = cast(MysqlColumn, column)
        if own.kind == "timestamp" or own.recoded:
            rows, found = self._table.connection.session.rows, []
            for some in _pieces(len(values), _IDS_AT_ONCE):
                found += rows(f"SELECT {', '.join(_literal(own, values[at]) for at in some)}")[0]
            return found
        return [None if value is None else self._decoded(own, value) for value in values]

    def _decoded(self, column: MysqlColumn, value: Any) -> Any:
        if column.kind == "bit":
            return _bits(column, value)
        if column.kind == "enum" and type(value) is int:
            return ("", *column.members)[value]
        decoder = _FROM_TEXT.get(column.kind) or self._table.decoder(column)
        return value if decoder is None else decoder(value)


def _is_binary_json(column: Column) -> bool:
    """MySQL's own type, which can hold SQL's values. MariaDB's JSON is text."""
    return cast(MysqlColumn, column).declared == "json"


def _pieces(count: int, size: int) -> Iterator[range]:
    return (range(start, min(start + size, count)) for start in range(0, count, size))


def _bits(column: MysqlColumn, number: int) -> bytes:
    return number.to_bytes(((column.length or 1) + 7) // 8)


def _literal(described: Column, value: Any) -> str:
    """SQL that assigns an exact value, the same under every `sql_mode`."""
    column = cast(MysqlColumn, described)
    if value is None:
        return "NULL"
    if column.kind == "timestamp":
        seconds = Decimal(value)
        return f"FROM_UNIXTIME({seconds:f})" if seconds else "'0000-00-00 00:00:00'"
    if column.kind == "bit":
        value = _bits(column, value)
    if isinstance(value, bytes):
        return f"_{column.charset if column.recoded else 'binary'} X'{value.hex()}'"
    if isinstance(value, str):
        return _document(value) if _is_binary_json(column) else _string(value)
    return f"{value:.17e}" if isinstance(value, float) else str(value)


def _string(text: str) -> str:
    return f"_utf8mb4 X'{text.encode().hex()}'"


def _document(text: str) -> str:
    """MySQL would read 1.10 from text as the double 1.1, so such a DECIMAL is set by its path."""

    def decimals(value: Any, path: str) -> Iterator[str]:
        if isinstance(value, dict):
            for name, item in value.items():
                yield from decimals(item, f"{path}.{json.dumps(name, ensure_ascii=False)}")
        elif isinstance(value, list):
            for at, item in enumerate(value):
                yield from decimals(item, f"{path}[{at}]")
        elif isinstance(value, Decimal):
            yield f"{_string(path)}, {value:f}"

    def number(digits: str) -> Decimal | None:
        return Decimal(digits) if _ENDS_IN_ZERO.search(digits) else None

    document = json.loads(text, parse_float=number) if _ENDS_IN_ZERO.search(text) else None
    paths = ", ".join(decimals(document, "$"))
    return f"JSON_SET({_string(text)}, {paths})" if paths else _string(text)
