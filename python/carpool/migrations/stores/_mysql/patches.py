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
from carpool.migrations.stores._sql.table import Targets
from carpool.migrations.stores._sql.text import where

Lists: TypeAlias = Sequence[Sequence[Any]]  # one for each column
Values: TypeAlias = Mapping[MysqlColumn, Sequence[Any]]


def patch_statements(
    table: DescribedTable, targets: Targets, values: Values, kept: Sequence[Column]
) -> Iterator[tuple[str | bytes, int]]:
    """Each with the number of rows that it should find."""
    for column in values:
        if column.generated:  # In a joined UPDATE, MariaDB would ignore the value.
            raise RefusedError(f"column {column.name!r} is generated, and cannot be written to")
    session, identities = table.connection.session, targets.identities
    pairs = zip(table.key_columns, identities, strict=True)
    ids = [keys.joinable(session, *pair) for pair in pairs]
    # The server refuses to assign a zero date to itself, so only what would change otherwise is.
    held = [column for column in kept if column.name in table.computed]
    if not (values or held):
        held = table.identity[:1]  # to set off the triggers
    unchanged = [f"{column.sql} = {column.sql}" for column in held]
    if not any(None in each for each in ids):
        yield from _joined(table, targets._replace(identities=ids), values, unchanged)
        return
    # A row whose key cannot be joined on has a statement to itself.
    labels = (at if None in key else None for at, key in enumerate(zip(*ids, strict=True)))
    for alone, places in places_by(labels).items():
        given = {column: [each[at] for at in places] for column, each in values.items()}
        versions = targets.versions and [targets.versions[at] for at in places]
        if alone is None:
            some = [[each[at] for at in places] for each in ids]
            yield from _joined(
                table, targets._replace(identities=some, versions=versions), given, unchanged
            )
        else:
            new = [f"{c.sql} = {table.user_literal({}, c, v)}" for c, (v,) in given.items()]
            row = keys.matching(session, table.key_columns, [[each[alone]] for each in identities])
            matching = where([row, *still_as_read(targets, versions)])
            yield f"UPDATE {table.by_key} SET {', '.join(new + unchanged)}{matching}", 1


def still_as_read(targets: Targets, versions: Sequence[Any] | None) -> list[str]:
    """Conditions on a few rows. A version is a digest of the key too, so it fits no other row."""
    if versions is None:
        return []
    listed = ", ".join(str(each or 0) for each in versions)
    return [f"{targets.version} IN ({listed})", *targets.filters]


def _joined(
    table: DescribedTable, targets: Targets, values: Values, kept: list[str]
) -> Iterator[tuple[bytes, int]]:
    ids, encoded = targets.identities, [table.encoder.items(*each) for each in values.items()]
    lists = [*ids, *encoded, *([] if targets.versions is None else [targets.versions])]
    items = Items(table.connection.session, lists)
    conditions = [
        f"{column.sql} = {items.sql(at, functools.partial(keys.joined, column))}"
        for at, column in enumerate(table.key_columns)
    ]
    if targets.versions is not None:
        conditions += [f"{targets.version} = {items.sql(len(lists) - 1, str)}", *targets.filters]
    matching = where(conditions)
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
