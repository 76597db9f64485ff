"""Who waits for whom, when batches load from inside their bulk calls.

A running batch holds a place under `max_concurrency`, and perhaps a `lock`. If it waits for a load
whose batch needs the same, neither could ever finish. So it lends what it holds, to one batch at a
time, and only to a batch that it is waiting for. Unrelated batches still queue.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from carpool._core.signal import AMBIENT, Signal
from carpool._native import Batch, Load, wire

if TYPE_CHECKING:
    from carpool.batching._lane import BaseLane

RUNNING: ContextVar[Run | None] = ContextVar("carpool.batch", default=None)
wire(Signal, AMBIENT, RUNNING)


class Run:
    """One batch, from when it leaves until its last caller is answered."""

    __slots__ = (
        "_carried",
        "answer",
        "earlier",
        "lane",
        "loads",
        "loan",
        "parts",
        "place",
        "redirected",
        "wanted",
    )

    def __init__(self, lane: BaseLane, batch: Batch, place: list[Run]) -> None:
        self.lane = lane
        # What is still to run, the next part last: the batch, or the halves it was split into.
        self.parts = [batch]
        # The runs that share one place under `max_concurrency`; each lent it to the next.
        self.place = place
        # Held by whoever borrows this run's hold on the `lock`.
        self.loan: Any = None
        # The lock or loan that this run is waiting to take, and whether that wait was cancelled
        # so that it could take another.
        self.wanted: Any = None
        self.redirected = False
        # The lock's holders when this run took it. Any other holder has borrowed it since.
        self.earlier: tuple[Run, ...] = ()
        # Answers the callers, while the bulk call is over but the lock is still out on loan.
        self.answer: Callable[[], None] | None = None
        # Native code keeps the unanswered loads made from this run here, as the values.
        self.loads: dict[Load[Any], Load[Any]] = {}
        self._carried: set[Load[Any]] | None = None

    def awaited_loads(self) -> Iterator[Load[Any]]:
        """The loads that this run waits for, itself or through other runs."""
        for run in self.reach():
            yield from run.loads.copy().values()

    def waits_for(self, other: Run) -> bool:
        return other in self.reach()

    def reach(self) -> Iterator[Run]:
        """This run, and every run that it waits for."""
        seen, todo = {self}, [self]
        while todo:
            run = todo.pop()
            yield run
            blockers = set(run._blockers()) - seen
            seen |= blockers
            todo += blockers

    def _blockers(self) -> Iterator[Run]:
        holders = self.lane.settings.holders
        if holders is not None and self not in holders:
            yield from holders.copy()
        for load in self.loads.copy().values():
            lane: BaseLane | None = load._lane
            if lane is not None:
                queued = len(lane.places) >= lane.settings.places and lane.holds(load)
                yield from (run for run in lane.runs.copy() if queued or run._carries(load))

    def _carries(self, load: Load[Any]) -> bool:
        if self._carried is None:
            self._carried = {load for part in self.parts.copy() for load in part.loads()}
        return load in self._carried


class Holders(list[Run]):
    """The runs that hold one lock, whichever batchers they belong to. Borrowers come last."""

    def lender_to(self, run: Run) -> Run | None:
        return next((each for each in self[::-1] if each.loads and each.waits_for(run)), None)


# Each list is kept by the settings that also keep its lock, so an id here is never a stale one.
_HOLDERS: weakref.WeakValueDictionary[int, Holders] = weakref.WeakValueDictionary()
_HOLDERS_GUARD = threading.RLock()


def holders_of(lock: object) -> Holders:
    with _HOLDERS_GUARD:
        return _HOLDERS.setdefault(id(lock), Holders())
