"""Keep calls within a rate."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import plain_function, positive_number
from carpool.resilience._errors import RateLimitRejectedError
from carpool.resilience._gate import Gate
from carpool.resilience._strategy import SLACK, Call, StrategyContext


@dataclass(slots=True, eq=False)
class _Waiter:
    cost: float
    due: float  # no later than this; earlier if someone ahead leaves
    gate: Gate


class RateLimit:
    """A token bucket that gains `permits` every `per` and holds at most `burst`.

    A call takes one permit, or `cost(*args, **kwargs)` of them. If they are not there it waits
    its turn, or raises `RateLimitRejectedError` at once when that would take over `max_wait`.
    """

    def __init__(
        self,
        permits: float,
        *,
        per: Duration = "1s",
        burst: float | None = None,
        max_wait: Duration = 0,
        cost: Callable[..., float] | None = None,
    ) -> None:
        permits = positive_number(permits, "permits")
        self._seconds_each = positive_number(to_seconds(per, "per"), "per") / permits
        self._burst = max(permits, 1.0) if burst is None else positive_number(burst, "burst")
        if self._burst < 1 and cost is None:
            raise ValueError(f"burst must be at least 1, the cost of a call, not {burst!r}")
        self._max_wait = to_seconds(max_wait, "max_wait")
        self._cost = plain_function(cost, "cost")
        # Re-entrant, because the collector may close an abandoned waiter at any point.
        self._lock = threading.RLock()
        self._permits = self._burst
        self._filled_at: float | None = None
        self._queue: OrderedDict[_Waiter, None] = OrderedDict()
        self._queued_cost = 0.0

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        cost = 1.0 if self._cost is None else self._cost(*context.args, **context.kwargs)
        if self._cost is not None and cost != 0:
            cost = positive_number(cost, "the result of cost")
        waiter = self._take(cost, context)
        if waiter is not None:
            try:
                while (seconds := self._time_left(waiter, context)) is not None:
                    await context._wait(waiter.gate, seconds)
            except BaseException:
                self._withdraw(waiter, context.now())
                raise
        return await call(context)

    def _take(self, cost: float, context: StrategyContext) -> _Waiter | None:
        """Take the permits now (None), join the queue for them, or reject the call."""
        if cost > self._burst:
            message = f"the call costs {cost:g} permits, and burst={self._burst:g} never holds that"
            raise context._rejection(self, RateLimitRejectedError(message, math.inf))
        with self._lock:
            now = context.now()
            self._serve(now)
            wait = self._time_for(self._queued_cost + cost)
            if wait <= SLACK or not cost:
                self._permits -= cost
                return None
            if wait <= self._max_wait + SLACK:
                waiter = _Waiter(cost, now + wait, context._gate())
                self._queue[waiter] = None
                self._queued_cost += cost
                return waiter
        message = f"the rate limit is spent; this call would fit in {wait:.3g} s"
        raise context._rejection(self, RateLimitRejectedError(message, wait))

    def _time_left(self, waiter: _Waiter, context: StrategyContext) -> float | None:
        """Seconds to wait at a new gate, or None once the waiter has its permits."""
        with self._lock:
            now = context.now()
            self._serve(now)
            if waiter not in self._queue:
                return None
            waiter.gate = context._gate()
            # Rounding can leave it a hair short when due; it must then wait, not spin.
            return max(waiter.due - now, 2 * SLACK)

    def _withdraw(self, waiter: _Waiter, now: float) -> None:
        with self._lock:
            if waiter in self._queue:
                del self._queue[waiter]
                self._queued_cost -= waiter.cost
            else:
                self._permits += waiter.cost
            self._serve(now)

    def _time_for(self, cost: float) -> float:
        return (cost - self._permits) * self._seconds_each

    def _serve(self, now: float) -> None:
        """Refill, and hand permits out in order. Anyone may do so for everyone, so a waiter whose
        loop has stopped holds nobody up.
        """
        if self._filled_at is not None and now > self._filled_at:
            self._permits += (now - self._filled_at) / self._seconds_each
        self._filled_at = now
        while self._queue:
            first = next(iter(self._queue))
            wait = self._time_for(first.cost)
            if wait > SLACK:
                sooner, first.due = now + wait < first.due - SLACK, now + wait
                if sooner:
                    first.gate.open()
                return
            del self._queue[first]
            self._queued_cost -= first.cost
            self._permits -= first.cost
            first.gate.open()
        # The cap comes last, so that waking late costs the waiters none of the rate.
        self._permits = min(self._permits, self._burst)
        self._queued_cost = 0.0
