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
from carpool.resilience._state import Stateful, releasing
from carpool.resilience._strategy import SLACK, Call, Gate, StrategyContext

# Timers are always a little late. Permits gained in this many seconds do not overflow while calls
# wait, and are kept as long again, or no rate above the timers' own could be reached.
_JITTER = 0.005

# A waiter that has not come for its permits in this many seconds loses its turn.
_PATIENCE = 0.1


@dataclass(slots=True, eq=False)
class _Waiter:
    cost: float
    gate: Gate
    position: float = 0.0  # the cost of all that ever queued before it
    called_at: float | None = None  # when its permits were first seen to be there


class _Bucket:
    """A waiter takes its permits when it is about to start, so late ones cannot start in a heap."""

    def __init__(self, seconds_each: float, burst: float) -> None:
        self._seconds_each = seconds_each
        self.permits = self._burst = burst
        self.queue: OrderedDict[_Waiter, None] = OrderedDict()
        self._queued_cost = self._end = 0.0
        self._filled_at = math.inf
        # What the last waiter found, and until when the calls behind it may use that up.
        self._found, self._found_until = 0.0, -math.inf
        # Re-entrant, because the collector may close an abandoned waiter at any point.
        self._lock = threading.RLock()

    def take(self, cost: float, context: StrategyContext) -> bool:
        """Take the permits, if that leaves enough for all who wait."""
        with self._lock:
            self._refill(context.now())
            if cost and self._time_for(self._queued_cost + cost) > SLACK:
                return False
            self.permits -= cost
            return True

    def join(self, waiter: _Waiter, max_wait: float) -> float | None:
        """Queue the waiter, or return its wait if that would be too long."""
        with self._lock:
            if (wait := self._time_for(self._queued_cost + waiter.cost)) > max_wait + SLACK:
                return wait
            waiter.position, waiter.called_at = self._end, None
            self._end += waiter.cost
            self._queued_cost += waiter.cost
            self.queue[waiter] = None
            return None

    def claim(self, waiter: _Waiter, context: StrategyContext) -> float:
        """Take a waiter's permits and return zero, or return how long to wait at its new gate."""
        with self._lock:
            self._refill(now := context.now())
            waiter.gate = context.gate()
            if waiter not in self.queue:
                self.join(waiter, math.inf)
            while (first := next(iter(self.queue))) is not waiter:
                # It is woken when it comes first. These times are in case those ahead never wake.
                if self._is_absent(first, now):
                    self.leave(first)
                elif first.called_at is not None:
                    return _PATIENCE
                else:
                    ahead = waiter.position - first.position
                    return max(self._time_for(ahead + waiter.cost), _PATIENCE)
            if (wait := self._time_for(waiter.cost)) > SLACK:
                return wait
            self._found, self._found_until = self.permits, now + _JITTER
            self.permits -= waiter.cost
            self.leave(waiter)
            return 0.0

    def leave(self, waiter: _Waiter) -> None:
        with self._lock:
            if waiter in self.queue:
                was_first = next(iter(self.queue)) is waiter
                del self.queue[waiter]
                self._queued_cost -= waiter.cost
                if not self.queue:
                    self._queued_cost = self._end = 0.0
                elif was_first:
                    next(iter(self.queue)).gate.open()

    def _is_absent(self, first: _Waiter, now: float) -> bool:
        """Whether it leaves its permits lying, as one on a stopped or closed loop does."""
        if self._time_for(first.cost) > SLACK:
            return False
        if first.called_at is None:
            first.called_at = now
        return not first.gate.open() or now - first.called_at >= _PATIENCE - SLACK

    def _time_for(self, cost: float) -> float:
        return (cost - self.permits) * self._seconds_each

    def _refill(self, now: float) -> None:
        permits = self.permits + max(now - self._filled_at, 0) / self._seconds_each
        if permits <= self._burst:
            self.permits = permits
        elif self.queue:
            has_stalled = (permits - self._burst) * self._seconds_each > _JITTER
            self.permits = self._burst if has_stalled else permits
        else:
            found = self._found if now < self._found_until else 0.0
            self.permits = min(permits, max(found, self._burst))
        self._filled_at = now


class RateLimit(Stateful[_Bucket]):
    """Keeps calls within a rate, by a bucket of permits that refills steadily.

    A call that finds too few waits its turn, or is rejected with `RateLimitRejectedError`. Waiting
    calls start at the rate even after a stall, which makes them later than planned. It emits
    `"rejection"`.

    Args:
        permits: How many permits the bucket gains in each `per`.
        per: The period of that rate.
        burst: The most that the bucket holds, and what it starts with. By default, `permits`.
        max_wait: A call whose turn is further off than this is rejected at once.
        cost: Gets the call's arguments, and returns how many permits it takes. By default, one.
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
        self._start()

    def _new_state(self) -> _Bucket:
        return _Bucket(self._seconds_each, self._burst)

    @property
    def rate(self) -> float:
        """The permits gained in a second."""
        return 1 / self._seconds_each

    @property
    def burst(self) -> float:
        """The most permits that the bucket holds."""
        return self._burst

    def cost_of(self, context: StrategyContext) -> float:
        """The permits that a call takes. Rejects one that the bucket could never hold."""
        if self._cost is None:
            return 1.0
        cost = self._cost(*context.args, **context.kwargs)
        if cost != 0 and (cost := positive_number(cost, "the result of cost")) > self._burst:
            message = f"the call costs {cost:g} permits, and burst={self._burst:g} never holds that"
            raise context.reject(self, RateLimitRejectedError(message, math.inf))
        return float(cost)

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        bucket, cost = self._state, self.cost_of(context)
        if not bucket.take(cost, context):
            waiter = _Waiter(cost, context.gate())
            await releasing(bucket.leave, waiter, self._queue, bucket, context)
        return await call(context)

    async def _queue(self, waiter: _Waiter, bucket: _Bucket, context: StrategyContext) -> None:
        if (wait := bucket.join(waiter, self._max_wait)) is not None:
            message = f"the rate limit is spent; this call would fit in {wait:.3g} s"
            raise context.reject(self, RateLimitRejectedError(message, wait))
        while seconds := bucket.claim(waiter, context):
            await context.wait(waiter.gate, seconds)
