"""Inserting many rows, and learning the keys that they were given."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import pymysql

from carpool.migrations._model.values import UNSET, Row
from carpool.migrations.stores._mysql import errors
from carpool.migrations.stores._mysql.bulk import in_packets
from carpool.migrations.stores._mysql.described import DescribedTable
from carpool.migrations.stores._protocol import Key


def insert_rows(table: DescribedTable, rows: Sequence[Row]) -> Iterator[Key]:
    """The rows name the same columns. On MySQL, a key is the one that they were sent with."""
    session = table.connection.session
    if session.is_mariadb and table.key:
        returning = f" RETURNING {', '.join(map(table.shown, table.identity))}"
        for sql, _ in in_packets(session, rows, functools.partial(_insert, table, returning)):
            yield from session.write(sql).fetchall()
        return
    counter = next((each.name for each in table.key_columns if each.auto_increment), "")

    def is_blank(row: Row) -> bool:
        return row.get(counter) is None or row[counter] is UNSET

    # The numbers that a statement takes are evenly spaced only if all of its rows take one.
    for _, run in itertools.groupby(_with_default_keys(table, rows), is_blank):
        for sql, some in in_packets(session, list(run), functools.partial(_insert, table, "")):
            first = session.write(sql).lastrowid
            if counter and is_blank(some[0]):
                step = session.rows("SELECT @@auto_increment_increment")[0][0] if some[1:] else 0
                some = [row | {counter: first + at * step} for at, row in enumerate(some)]
            yield from (tuple(map(row.get, table.key)) for row in some)


def _with_default_keys(table: DescribedTable, rows: Sequence[Row]) -> Sequence[Row]:
    """MySQL has no RETURNING, so a key's DEFAULT is worked out first."""
    for column in table.key_columns:
        if column.name not in rows[0] and (default := table.default_of(column)):
            places = f"JSON_TABLE('{[0] * len(rows)}', '$[*]' COLUMNS (place FOR ORDINALITY))"
            try:
                values = table.seek(f"SELECT {default} FROM {places} AS carpool_rows", {})
            except pymysql.Error as error:
                if errors.number_of(error) != errors.UNKNOWN_COLUMN:
                    raise
                continue  # It follows from the row's other columns.
            rows = [row | {column.name: value} for row, (value,) in zip(rows, values, strict=True)]
    return rows


def _insert(table: DescribedTable, returning: str, rows: Sequence[Row]) -> str:
    session = table.connection.session
    values = "), (".join(
        ", ".join(table.user_literal({}, table.column(name), row[name]) for name in rows[0])
        for row in rows
    )
    # Without this, an AUTO_INCREMENT column takes 0 for a request for the next number.
    mode = ",".join(
        sorted({*session.syntax.mode, "STRICT_ALL_TABLES", "NO_AUTO_VALUE_ON_ZERO"} - {""})
    )
    verb = f"INSERT /*+ SET_VAR(sql_mode = '{mode}') */"
    if session.is_mariadb:
        verb = f"SET STATEMENT sql_mode = '{mode}' FOR INSERT"
    names = table.connection.dialect.names(rows[0])
    return f"{verb} INTO {table.sql} ({names}) VALUES ({values}){returning}"
