"""The queries that find many rows by the values that a user gave."""

import functools
from collections.abc import Iterator, Sequence

from carpool.migrations.stores._mysql import keys
from carpool.migrations.stores._mysql.bulk import ALIAS, PLACE, Items
from carpool.migrations.stores._mysql.columns import MysqlColumn
from carpool.migrations.stores._mysql.described import DescribedTable
from carpool.migrations.stores._protocol import Key
from carpool.migrations.stores._sql.pages import by_column
from carpool.migrations.stores._sql.text import where

_NO_LIMIT = 2**63 - 1
# A join on these may miss the row that it came from: 2020-00-00, or the hour that comes twice.
_UNJOINABLE = "date", "datetime", "timestamp"


def lookup_statements(
    table: DescribedTable,
    select: str,
    columns: Sequence[MysqlColumn],
    wanted: Sequence[Key],
    conditions: list[str],
    lock: str,
) -> Iterator[bytes]:
    pairs = zip(columns, by_column(wanted), strict=True)
    items = Items(table.connection.session, [table.encoder.sought(*p) for p in pairs] or [[0]])
    matching = where([_equals(each, items, at) for at, each in enumerate(columns)] + conditions)
    by_key = bool(table.key) and {column.name for column in columns} >= set(table.key)
    order = "".join(f", {table.connection.dialect.sorted(each)}" for each in table.key_order)
    # The hash join of MySQL 8.0 can miss a DECIMAL below one.
    verb = "SELECT" + " /*+ NO_BNL() */" * any(column.kind == "decimal" for column in columns)

    def statement(source: str, start: int) -> str:
        head = f"{verb} {select}, {PLACE} - 1 + {start} FROM"
        if by_key:
            return f"{head} {source} STRAIGHT_JOIN {table.by_key}{matching}{lock}"
        found = f"{source} STRAIGHT_JOIN {table.sql}{matching} ORDER BY {PLACE}{order}"
        if not lock or any(column.kind in _UNJOINABLE for column in table.identity):
            return f"{head} {found}{lock}"
        # To lock through the key. A subquery takes no locks, and one with a LIMIT is not merged.
        named = {f"carpool_key_{at}": each.sql for at, each in enumerate(table.identity)}
        listed = ", ".join(f"{sql} AS {name}" for name, sql in named.items())
        same = " AND ".join(f"{sql} = {ALIAS}.{name}" for name, sql in named.items())
        return (
            f"{head} ({verb} {ALIAS}.*, {listed} FROM {found} LIMIT {_NO_LIMIT}) AS {ALIAS} "
            f"STRAIGHT_JOIN {table.by_key} ON {same}{matching}{lock}"
        )

    return (sql for sql, _ in items.statements(statement))


def _equals(column: MysqlColumn, items: Items, at: int) -> str:
    value = items.sql(at, functools.partial(keys.typed, column))
    if column.charset in ("", "utf8mb4"):
        return f"{column.sql} = {value}"
    # A character that the column cannot hold is converted to "?", and must not find that.
    whole = f"CAST(CONVERT({value} USING utf8mb4) AS BINARY) = CAST({items.sql(at, str)} AS BINARY)"
    return f"{column.sql} = {value} AND {whole}"
