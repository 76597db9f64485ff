"""The reads that only a dry run makes. They are not metered, since a real run does without."""

import math
from collections.abc import Sequence

from carpool.migrations._model.values import Row
from carpool.migrations.stores._protocol import Key, ReadBudget, Table


async def rows_by_key(
    table: Table, keys: Sequence[Key], columns: Sequence[str] = ()
) -> list[Row | None]:
    """The whole row for each key, which is of `columns` if they are given."""
    if not keys:
        return []
    found = await table.find(columns or table.key, keys, ReadBudget(math.inf, math.inf))
    return [rows[0] if rows else None for rows in found.groups]
