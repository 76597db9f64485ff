"""What each kind of migration gives the runner: one batch, from this position at this size."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from carpool.migrations._engine.state import Part
from carpool.migrations._kinds.meter import Meter
from carpool.migrations._model.errors import Failure, shown
from carpool.migrations._model.specs import bounds_of
from carpool.migrations._model.status import Change
from carpool.migrations.stores._protocol import Key, Position, Selection, Store, Table


@dataclass
class Attempt:
    """One try at a batch. The work moves `position` on, and fills in the counts."""

    part: Part
    size: int
    meter: Meter
    one_by_one: bool
    preview: list[Change] | None
    position: Position | None
    scanned: int = 0
    repeats: int = 0  # scanned, but already counted in an earlier range
    changed: int = 0
    done: bool = False
    available: int | None = None  # the rows that are left, if fewer than `size`


class Work(ABC):
    # False if the work runs its own transactions, and ours holds only the checkpoint.
    transactional: ClassVar[bool] = True
    # False if no write can come from a stale read, so that waiting for locks is always best.
    reads_first: ClassVar[bool] = False

    # Each range's upper end, which the runner fills in from the checkpoints.
    uppers: list[Position | None]

    @abstractmethod
    async def open(self, store: Store) -> str:
        """Look up what the work needs, and describe what its positions are positions in."""

    @abstractmethod
    async def fresh_parts(self) -> list[Part]: ...

    @abstractmethod
    async def run(self, attempt: Attempt) -> None: ...

    @abstractmethod
    def usage(self, attempt: Attempt) -> dict[str, float]: ...

    async def blame_next(self, part: Part) -> tuple[object, str]:
        """The key of the row after the checkpoint, and how to name it."""
        return None, ""

    async def estimate(self) -> int | None:
        return None


class TableWork(Work):
    def __init__(self, selection: Selection) -> None:
        self._selection = selection

    async def open(self, store: Store) -> str:
        self.store = store
        self.scans = await store.scans(self._selection)
        ranges = [
            {"index": each.index, "eq": each.eq or {}, **bounds_of(each)}
            for each in self._selection.ranges
        ]
        order = [scan.ordered_by for scan in self.scans]
        plan: dict[str, Any] = {"table": self.scans[0].table.name, "ranges": ranges, "order": order}
        if any(sortings := [scan.sorting for scan in self.scans]):
            plan["sorting"] = sortings
        return json.dumps(plan, sort_keys=True, default=str)

    async def fresh_parts(self) -> list[Part]:
        uppers = [await scan.last() for scan in self.scans]
        return [
            Part(part=index, range_index=index, upper=upper, done=upper is None)
            for index, upper in enumerate(uppers)
        ]

    async def blame_next(self, part: Part) -> tuple[object, str]:
        scan = self.scans[part.range_index]
        key = await scan.key_after(part.position, part.upper)
        return (None, "") if key is None else (public_key(key), _place(scan.table, key))

    async def estimate(self) -> int:
        return sum([await scan.estimate() for scan in self.scans])


def public_key(key: Key) -> Any:
    return key[0] if len(key) == 1 else key or None


def _place(table: Table, key: Key) -> str:
    columns = table.key[0] if len(table.key) == 1 else f"({', '.join(table.key)})"
    return f"{table.name}.{columns} = {shown(public_key(key))}"


def blame(error: BaseException, table: Table, key: Key) -> Failure:
    return Failure.of(error, public_key(key), _place(table, key))
