"""The statements that give many rows, found by their exact keys, each its own values."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from carpool.migrations._model.errors import RefusedError
from carpool.migrations.stores._mysql import keys
from carpool.migrations.stores._mysql.bulk import Items
from carpool.migrations.stores._mysql.columns import MysqlColumn
from carpool.migrations.stores._mysql.described import DescribedTable
from carpool.migrations.stores._sql.patches import places_by
from carpool.migrations.stores._sql.schema import Column
from carpool.migrations.stores._sql.text import where

Lists: TypeAlias = Sequence[Sequence[Any]]  # one for each column
Values: TypeAlias = Mapping[MysqlColumn, Sequence[Any]]


def patch_statements(
    table: DescribedTable, identities: Lists, values: Values, kept: Sequence[Column]
) -> Iterator[tuple[str | bytes, int]]:
    """Each with the number of rows that it should find."""
    for column in values:
        if column.generated:  # In a joined UPDATE, MariaDB would ignore the value.
            raise RefusedError(f"column {column.name!r} is generated, and cannot be written to")
    session = table.connection.session
    pairs = zip(table.key_columns, identities, strict=True)
    ids = [keys.joinable(session, *pair) for pair in pairs]
    # The server refuses to assign a zero date to itself, so only what would change otherwise is.
    held = [column for column in kept if column.name in table.computed]
    if not (values or held):
        held = table.identity[:1]  # to set off the triggers
    unchanged = [f"{column.sql} = {column.sql}" for column in held]
    if not any(None in each for each in ids):
        yield from _joined(table, ids, values, unchanged)
        return
    # A row whose key cannot be joined on has a statement to itself.
    labels = (at if None in key else None for at, key in enumerate(zip(*ids, strict=True)))
    for alone, places in places_by(labels).items():
        given = {column: [each[at] for at in places] for column, each in values.items()}
        if alone is None:
            some = [[each[at] for at in places] for each in ids]
            yield from _joined(table, some, given, unchanged)
        else:
            new = [f"{c.sql} = {table.user_literal({}, c, v)}" for c, (v,) in given.items()]
            row = keys.matching(session, table.key_columns, [[each[alone]] for each in identities])
            yield f"UPDATE {table.by_key} SET {', '.join(new + unchanged)} WHERE {row}", 1


def _joined(
    table: DescribedTable, ids: Lists, values: Values, kept: list[str]
) -> Iterator[tuple[bytes, int]]:
    encoded = [table.encoder.items(column, each) for column, each in values.items()]
    items = Items(table.connection.session, [*ids, *encoded])
    matching = where(
        f"{column.sql} = {items.sql(at, functools.partial(keys.joined, column))}"
        for at, column in enumerate(table.key_columns)
    )
    new = [
        f"{column.sql} = {items.sql(at, functools.partial(_assigned, column))}"
        for at, column in enumerate(values, len(ids))
    ]
    rest = f"STRAIGHT_JOIN {table.by_key} SET {', '.join(new + kept)}{matching}"
    return items.statements(lambda source, _: f"UPDATE {source} {rest}")


def _assigned(column: MysqlColumn, text: str) -> str:
    """Not by a cast, which would cut short what an assignment refuses."""
    if column.kind in ("binary", "vector", "bit"):
        return keys.typed(column, text)
    # Copied from a bare column, MariaDB cuts text for a TEXT to its length modulo 65,536.
    return f"CONCAT({text})"
