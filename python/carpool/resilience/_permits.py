"""A rate limit's permits, and the queue for them."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from carpool.resilience._meters import Charge, Meter
from carpool.resilience._strategy import SLACK, Gate, StrategyContext

# A waiter that has not come for its permits in this many seconds loses its turn. One that was let
# into the queue may also run this far over `max_wait`, as timers are late.
_PATIENCE = 0.1


@dataclass(slots=True, eq=False)
class Waiter:
    charge: Charge
    gate: Gate
    deadline: float
    due: float = 0.0  # when it is planned to start
    called_at: float | None = None  # when its permits were first seen to be there
    seen: int | None = None  # how many waiters had started when it last looked
    patience: float = _PATIENCE


class _Plan:
    """The meter as it will be when all who wait have started."""

    def __init__(self, meter: Meter, now: float, held_until: float) -> None:
        self._meter, self._end = meter.draft(now), max(now, held_until)

    def next_start(self, cost: float, now: float) -> float:
        self._end = max(self._end, now)
        self._meter.advance(self._end, False)
        return self._end + self._meter.time_for(cost, self._end)

    def add(self, waiter: Waiter, now: float) -> None:
        charge = Charge(waiter.charge.cost)
        waiter.due = self._end = self.next_start(charge.cost, now)
        self._meter.advance(self._end, False)
        self._meter.take(charge, self._end, False)
        self._meter.start(charge, self._end)


class Permits:
    """A waiter takes its permits when it is about to start, so late ones cannot start in a heap."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.queue: OrderedDict[Waiter, None] = OrderedDict()
        self.held_until = -math.inf
        self.now: Callable[[], float] = lambda: 0.0  # the clock of the last call
        self._plan: _Plan | None = None
        self._started = 0
        self._changes = 0  # since the plan was made
        # Re-entrant, because the collector may close an abandoned waiter at any point.
        self.lock = threading.RLock()

    def take(self, charge: Charge, context: StrategyContext) -> bool:
        """Take the permits, if they are there and nobody is ahead."""
        with self.lock:
            self.now = context.clock.now
            self.meter.advance(now := self.now(), bool(self.queue))
            if charge.cost and self.queue and not self._drop_absent(now):
                return False
            if self._time_for(charge.cost, now) > SLACK:
                return False
            self._take(charge, now, False)
            return True

    def join(self, waiter: Waiter) -> float | None:
        """Queue the waiter, or return its wait if that would be too long."""
        with self.lock:
            now, cost = self.now(), waiter.charge.cost
            if self.queue:
                plan = self._current_plan(now)
                wait = plan.next_start(cost, now) - now
            else:
                plan, wait = None, self._time_for(cost, now)
            if now + wait > waiter.deadline + SLACK:
                return wait
            if plan is not None:
                plan.add(waiter, now)
            self._plan, waiter.due = plan, now + wait
            self.queue[waiter] = None
            return None

    def claim(self, waiter: Waiter, context: StrategyContext) -> tuple[float, bool]:
        """Take a waiter's permits and return zero, or return how long to wait at its new gate.

        With that comes whether its turn has moved past its deadline, as after a `Retry-After`.
        """
        with self.lock:
            self.meter.advance(now := context.now(), True)
            waiter.gate, waiter.called_at = context.gate(), None
            self.queue.setdefault(waiter)
            self._drop_absent(now, waiter)
            first = next(iter(self.queue))
            wait = self._time_for(first.charge.cost, now)
            if first is not waiter:
                # It is woken when it comes first. This time is in case those ahead never wake.
                behind = waiter.due - first.due if first.called_at is None else 0.0
                # While the queue moves, those in it look up less and less often.
                is_moving = waiter.seen not in (None, self._started)
                waiter.patience = min(4 * waiter.patience, 5.0) if is_moving else _PATIENCE
                waiter.seen = self._started
                return max(wait + behind, waiter.patience), False
            if wait > SLACK:
                return wait, now + wait > waiter.deadline + _PATIENCE
            self._take(waiter.charge, now, True)
            self._started += 1
            self.leave(waiter)
            return 0.0, False

    def leave(self, waiter: Waiter) -> None:
        with self.lock:
            if waiter in self.queue:
                was_first = next(iter(self.queue)) is waiter
                del self.queue[waiter]
                self._changes += 1
                if not self.queue:
                    self._plan = None
                elif was_first:
                    self._wake_first()

    def start(self, charge: Charge) -> None:
        with self.lock:
            if charge.is_taken:
                self.meter.start(charge, self.now())

    def correct(self, charge: Charge, cost: float) -> None:
        """Settle what a call has cost after all. Zero gives its permits back."""
        with self.lock:
            if charge.is_taken:
                self.meter.advance(now := self.now(), bool(self.queue))
                self.meter.start(charge, now)
                charge.is_taken = False
                self.meter.correct(charge, cost, now)
                self._changes += 1
                self._wake_first()

    def hold(self, seconds: float) -> None:
        """Let no call start for this long."""
        with self.lock:
            if (until := self.now() + seconds) > self.held_until:
                self.held_until, self._plan = until, None
                self._wake_first()

    def _take(self, charge: Charge, now: float, has_waited: bool) -> None:
        charge.is_taken = True
        self.meter.take(charge, now, has_waited)

    def _time_for(self, cost: float, now: float) -> float:
        return max(self.meter.time_for(cost, now), self.held_until - now)

    def _wake_first(self) -> None:
        if self.queue:
            next(iter(self.queue)).gate.open()

    def _current_plan(self, now: float) -> _Plan:
        # A long queue is planned anew less often, so that a call costs the same at any length.
        if self._plan is None or self._changes * 64 > len(self.queue):
            self._plan, self._changes = _Plan(self.meter, now, self.held_until), 0
            for waiter in list(self.queue):
                self._plan.add(waiter, now)
        return self._plan

    def _drop_absent(self, now: float, present: Waiter | None = None) -> bool:
        """Drop the first waiters while they leave their permits lying, as those on a stopped or
        closed loop do. True if nobody is left.
        """
        while self.queue and (first := next(iter(self.queue))) is not present:
            if self._time_for(first.charge.cost, now) > SLACK:
                return False
            if first.called_at is None:
                first.called_at = now
            if first.gate.open() and now - first.called_at < _PATIENCE - SLACK:
                return False
            self.leave(first)
        return not self.queue
