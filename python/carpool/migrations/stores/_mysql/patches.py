"""The statements that give many rows, found by their exact keys, each its own values."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from carpool.migrations._model.errors import RefusedError
from carpool.migrations.stores._mysql import keys
from carpool.migrations.stores._mysql.bulk import Items
from carpool.migrations.stores._mysql.columns import MysqlColumn
from carpool.migrations.stores._mysql.described import UNCHANGED, DescribedTable
from carpool.migrations.stores._sql.keyed import places_by
from carpool.migrations.stores._sql.text import where

Lists: TypeAlias = Sequence[Sequence[Any]]  # one for each column
Values: TypeAlias = Mapping[MysqlColumn, Sequence[Any]]


def patch_statements(
    table: DescribedTable, identities: Lists, values: Values
) -> Iterator[tuple[str | bytes, int]]:
    """Each with the number of rows that it should find."""
    for column in values:
        if column.generated:  # In a joined UPDATE, MariaDB would ignore the value.
            raise RefusedError(f"column {column.name!r} is generated, and cannot be written to")
    session = table.connection.session
    pairs = zip(table.key_columns, identities, strict=True)
    ids = [keys.joinable(session, *pair) for pair in pairs]
    marked = any(type(UNCHANGED) in set(map(type, each)) for each in values.values())
    if not marked and not any(None in each for each in ids):
        yield from _joined(table, ids, values, [])
        return

    def label(place: int) -> tuple[int | None, tuple[MysqlColumn, ...]]:
        alone = place if any(each[place] is None for each in ids) else None
        return alone, tuple(column for column in values if values[column][place] is UNCHANGED)

    for (alone, unchanged), places in places_by(map(label, range(len(ids[0])))).items():
        changed = {c: [values[c][at] for at in places] for c in values if c not in unchanged}
        if not changed:
            continue
        # Unless it is assigned, an ON UPDATE column is set to the time.
        kept = [f"{column.sql} = {column.sql}" for column in unchanged if column.on_update]
        if alone is None:
            yield from _joined(table, [[each[at] for at in places] for each in ids], changed, kept)
        else:
            new = [f"{c.sql} = {table.user_literal({}, c, v)}" for c, (v,) in changed.items()]
            row = keys.matching(session, table.key_columns, [[each[alone]] for each in identities])
            yield f"UPDATE {table.by_key} SET {', '.join(new + kept)} WHERE {row}", 1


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
