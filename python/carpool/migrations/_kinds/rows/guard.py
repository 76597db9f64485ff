"""Refuses the writes that would change a key, or could put a row in front of the scan."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._model.errors import RefusedError
from carpool.migrations._model.values import DELETE, Row
from carpool.migrations.stores._protocol import Key, Position, Ref, Scan, Table, Write

_ADVICE = "Pass idempotent=True if handling a row twice does no harm."


@dataclass(frozen=True)
class Guard:
    table: Table
    # The current range and those after it, each with its upper end.
    ahead: Sequence[tuple[Scan, Position | None]] = ()
    ordered_by: frozenset[str] = frozenset()
    later_bounds: frozenset[str] = frozenset()
    earlier_bounds: frozenset[str] = frozenset()

    @classmethod
    def of(cls, scans: Sequence[Scan], uppers: Sequence[Position | None], index: int) -> Self:
        return cls(
            scans[index].table,
            list(zip(scans, uppers, strict=True))[index:],
            frozenset(scans[index].ordered_by),
            frozenset(name for scan in scans[index + 1 :] for name in scan.bounded_by),
            frozenset(name for scan in scans[:index] for name in scan.bounded_by),
        )

    def for_other_row(self, table: Table) -> "Guard":
        """For a row yet to be scanned, an earlier range's columns decide whether it is skipped."""
        if table is not self.table:
            return Guard(table)
        return replace(self, ordered_by=self.ordered_by | self.earlier_bounds)

    def watches(self, names: Iterable[str]) -> set[str]:
        return self.table.touched(names, {*self.table.key, *self.ordered_by, *self.later_bounds})

    def derived(self) -> set[str]:
        """Watched columns that a patch can change without naming them. Only a re-read tells."""
        return self.watches(self.table.computed)

    def suspects(self, refs: Sequence[Ref], writes: Sequence[Write]) -> list[tuple[Ref, Any]]:
        """The patches that `check` must see. Usually there are none, which is quick to tell."""
        patches: list[Any] = [write for write in writes if write is not DELETE]
        if not self.watches(set().union(*patches)):
            return []
        return [pair for pair in zip(refs, writes, strict=True) if pair[1] is not DELETE]

    def check(self, before: Row, patch: Row) -> bool:
        """Raise if the patch is refused. True if it then needs `check_moved`, once written."""
        altered = {name for name in self.watches(patch) if self.table.alters(before, patch, name)}
        if refused := altered.intersection(self.table.key):
            raise RefusedError(
                f"the patch changes {min(refused)!r}, and the primary key must not change. "
                "Insert a new row and delete this one."
            )
        if refused := altered & self.ordered_by:
            raise RefusedError(
                f"the patch changes {min(refused)!r}, which the scan is ordered by, "
                f"so the row could come up again. {_ADVICE}"
            )
        return bool(altered)

    async def check_moved(self, key: Key) -> None:
        if await _any_holds(self.ahead[1:], key):
            raise RefusedError(f"the patch moves the row into a later range. {_ADVICE}")

    async def check_inserted(self, key: Key) -> None:
        if key and await _any_holds(self.ahead, key):
            raise RefusedError(
                f"the row inserted into {self.table.name!r} lies within what is being scanned, "
                f"so it could be migrated too. {_ADVICE}"
            )


async def read_back(table: Table, keys: Sequence[Key], names: set[str], meter: Meter) -> list[Row]:
    """These columns of rows that were just patched. One that is gone has a new key."""
    if not (keys and names):
        return [{}] * len(keys)
    found = await table.find(table.key, keys, meter.room())
    meter.add_found(found)
    gone = dict.fromkeys(names.intersection(table.key))
    return [{name: rows[0][name] for name in names} if rows else gone for rows in found.groups]


async def _any_holds(ranges: Sequence[tuple[Scan, Position | None]], key: Key) -> bool:
    for scan, upper in ranges:
        if upper is not None and await scan.holds(key, upper):
            return True
    return False
