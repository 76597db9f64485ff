"""Who waits for whom, when batches load from inside their bulk calls.

A running batch holds a place under `max_concurrency`, and perhaps a `lock`. If it waits for a load
whose batch needs the same, neither could ever finish. So it lends what it holds, to one batch at a
time, and only to a batch that it is waiting for. Unrelated batches still queue.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from carpool._core.context import RUNNING, ExecutionContext
from carpool._core.durations import to_seconds
from carpool._core.signal import AMBIENT, Signal
from carpool._native import Batch, Lane, Waits, blockers, wire

wire(Signal, AMBIENT, RUNNING, to_seconds)


class Run(Waits):
    """One batch, from when it leaves until its last caller is answered."""

    # What its lane stops it by: a task, or a signal.
    handle: Any = None
    # Calls in an executor that were given up, and may still be running.
    strays: tuple[Future[Any], ...] = ()
    # Held by whoever borrows this run's hold on the `lock`.
    loan: Any = None
    # The lock or loan that this run is waiting to take, and whether that wait was cancelled so
    # that it could take another.
    wanted: Any = None
    redirected = False
    # Its last call in an executor, and when it began if the wait is automatic.
    job: Future[Any] | None = None
    started: int | None = None
    # The answers of its first halves, while the others run in a borrowed place.
    withheld: tuple[Callable[[], None], ...] = ()
    # Whether its batcher was closed with `cancel`.
    called_off = False
    # The context of its last bulk call, which says if items may be sent again.
    context: ExecutionContext | None = None
    # The lane in which it waits for room.
    wants_room_in: LendingLane | None = None
    # The lock's holders when this run took it. Any other holder has borrowed it since.
    earlier: tuple[Run, ...] = ()
    # Answers the callers, while the bulk call is over but the lock is still out on loan.
    answer: Callable[[], None] | None = None

    def __init__(self, lane: LendingLane, batch: Batch, place: list[Run]) -> None:
        self.lane = lane
        self.serial = batch.serial
        # What is still to run, the next part last: the batch, or the halves it was split into.
        self.parts = [batch]
        # The runs that share one place under `max_concurrency`; each lent it to the next.
        self.place = place

    def waits_for(self, other: Run) -> bool:
        return other in reach([self], set())

    def blockers(self, seen: set[object]) -> Iterator[Run]:
        """The runs that this one waits for directly, but for the queues of lanes in `seen`."""
        holders = self.lane.holders
        if holders is not None and self not in holders:
            yield from holders.copy()
        if self.wants_room_in is not None:
            yield from self.wants_room_in.runs.copy().values()
        for lane, serial in blockers(self):
            if serial is not None:
                if (run := lane.runs.get(serial)) is not None:
                    yield run
            elif not lane.free and lane not in seen:
                seen.add(lane)
                yield from lane.runs.copy().values()

    def _begins_to_wait(self) -> None:
        # A task that the batch started may outlive it.
        if self.serial in self.lane.runs:
            self.lane.waiting_runs[self] = None


def reach(start: Iterable[Run], seen: set[object]) -> Iterator[Run]:
    """These runs and all that they wait for, but for those in `seen`, which they are added to."""
    todo = [iter(start)]
    while todo:
        for run in todo.pop():
            if run not in seen:
                seen.add(run)
                yield run
                todo.append(run.blockers(seen))


class Holders(list[Run]):
    """The runs that hold one lock, whichever batchers they belong to. Borrowers come last."""

    def lender_to(self, run: Run) -> Run | None:
        waiting = [each for each in self[::-1] if each.waiting]
        if not waiting:
            return None
        # Asking the batch for its callers spares most searches through all of a holder's loads.
        callers = {each for part in run.parts.copy() for each in part.makers()}
        if not callers and not run.lane.awaited:
            return None
        return next((each for each in waiting if each in callers or each.waits_for(run)), None)


# Each list is kept by the settings that also keep its lock, so an id here is never a stale one.
_HOLDERS: weakref.WeakValueDictionary[int, Holders] = weakref.WeakValueDictionary()
_HOLDERS_GUARD = threading.RLock()


def holders_of(lock: object) -> Holders:
    with _HOLDERS_GUARD:
        return _HOLDERS.setdefault(id(lock), Holders())


def _forget_holders() -> None:
    for holders in list(_HOLDERS.values()):
        holders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_holders)


class LendingLane(Lane):
    """Gives each due batch a place: a free one, or that of a run which waits for it."""

    # By their batches' serial numbers.
    runs: dict[int, Run]
    # Those of them that have made a load, which may have been answered since.
    waiting_runs: dict[Run, None]
    # The places that no run has.
    free: int
    holders: Holders | None
    # Whether a running batch may have a load in this lane's queue.
    awaited = False

    def reconsider(self, runs: list[Run]) -> None:
        """Look again at who may borrow what, since a batch has begun to wait for these."""
        raise NotImplementedError

    def _claim(self) -> Run | None:
        """The next due batch, if there is a free place."""
        if not self.free or (batch := self.take()) is None:
            return None
        self.free -= 1
        return self._enter(batch, [])

    def _lenders(self) -> list[Run]:
        """The runs whose places a batch in the queue may need."""
        if not self.awaited:
            return []
        if self.holders and any(holder.waiting for holder in self.holders.copy()):
            runs = list(self.runs.values())
        else:
            runs = [run for run in self.waiting_runs.copy() if run.waiting]
        return [run for run in runs if run.place[-1] is run]

    def _borrow(self, lenders: list[Run]) -> Iterator[Run]:
        """For each lender, a due batch that it waits for, if there is one."""
        fruitless: set[object] = set()
        for lender in lenders:
            if not self.has_due:
                return
            if (batch := self.take(lender)) is None:
                batches = map(self.take, reach([lender], fruitless))
                if (batch := next((each for each in batches if each is not None), None)) is None:
                    continue
                fruitless.clear()
            yield self._enter(batch, lender.place)

    def _enter(self, batch: Batch, place: list[Run]) -> Run:
        run = self.runs[batch.serial] = Run(self, batch, place)
        place.append(run)
        return run

    def _leave(self, run: Run) -> None:
        del self.runs[run.serial]
        self.waiting_runs.pop(run, None)
        run.place.remove(run)
        if not run.place:
            self.free += 1
        if self.awaited and not self.has_waiting:
            self.awaited = False
