"""Inserting many rows, and learning the keys that they were given."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from carpool.migrations._model.values import Row
from carpool.migrations.stores._mysql.bulk import in_packets
from carpool.migrations.stores._mysql.described import DescribedTable
from carpool.migrations.stores._protocol import Key


def insert_rows(table: DescribedTable, rows: Sequence[Row]) -> Iterator[Key]:
    """The rows name the same columns. On MySQL, a part of a key that a DEFAULT made is None."""
    session = table.connection.session
    if session.is_mariadb and table.key:
        returning = f" RETURNING {', '.join(map(table.shown, table.identity))}"
        for sql, _ in in_packets(session, rows, functools.partial(_insert, table, returning)):
            yield from session.write(sql).fetchall()
        return
    counter = next((each.name for each in table.key_columns if each.auto_increment), "")
    blank = (None,) if "NO_AUTO_VALUE_ON_ZERO" in session.syntax.mode else (None, 0)
    # The numbers that a statement takes are evenly spaced only if all of its rows take one.
    for _, run in itertools.groupby(rows, lambda row: row.get(counter) in blank):
        for sql, some in in_packets(session, list(run), functools.partial(_insert, table, "")):
            first = session.write(sql).lastrowid
            if counter and some[0].get(counter) in blank:
                step = session.rows("SELECT @@auto_increment_increment")[0][0] if some[1:] else 0
                some = [row | {counter: first + at * step} for at, row in enumerate(some)]
            yield from (tuple(map(row.get, table.key)) for row in some)


def _insert(table: DescribedTable, returning: str, rows: Sequence[Row]) -> str:
    values = "), (".join(
        ", ".join(table.user_literal({}, table.column(name), row[name]) for name in rows[0])
        for row in rows
    )
    names = table.connection.dialect.names(rows[0])
    return f"INSERT INTO {table.sql} ({names}) VALUES ({values}){returning}"
