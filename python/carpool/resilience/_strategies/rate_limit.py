"""Keep calls within a rate."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import non_negative_number, plain_function, positive_number
from carpool.resilience._errors import RateLimitRejectedError, name_of
from carpool.resilience._meters import Bucket, Charge, SlidingLog
from carpool.resilience._outcome import Failure, Success
from carpool.resilience._permits import Permits, Waiter
from carpool.resilience._state import Stateful, releasing
from carpool.resilience._strategy import Call, StrategyContext, check_name

_log = logging.getLogger("carpool.resilience")


class RateLimit(Stateful[Permits]):
    """Keeps calls within a quota: no stretch of length `per` has more than `permits`.

    A call that finds too few permits waits its turn, or is rejected with `RateLimitRejectedError`.
    One that does not reach the service, as when a limit further in rejects it, gives them back.
    When any call learns of a `Retry-After`, no other starts until that has passed. It emits
    `"rejection"`.

    Args:
        permits: How many there are for each `per`. Half a permit is one for twice as long.
        per: The period of the quota.
        burst: Makes it a bucket, which holds this many, starts full and refills steadily. A
            stretch of `per` may then have `permits + burst`. With 1, calls are evenly spaced.
        max_wait: A call whose turn is further off than this is rejected, as soon as that is known.
        cost: Gets the call's arguments, and returns how many permits it takes. By default, one.
        actual_cost: Gets the result, and returns what the call really cost, or None to keep the
            estimate. The difference is taken or given back. An error in it is logged.
        name: Tells it from others, in events, errors and metrics.
    """

    def __init__(
        self,
        permits: float,
        *,
        per: Duration = "1s",
        burst: float | None = None,
        max_wait: Duration = 0,
        cost: Callable[..., float] | None = None,
        actual_cost: Callable[[Any], float | None] | None = None,
        name: str | None = None,
    ) -> None:
        self.name = check_name(name)
        permits = positive_number(permits, "permits")
        seconds = positive_number(to_seconds(per, "per"), "per")
        self._seconds_each = seconds / permits
        self._is_bucket = burst is not None
        self._burst = max(permits, 1.0) if burst is None else positive_number(burst, "burst")
        self._stretch = max(seconds, self._seconds_each)
        if self._burst < 1 and cost is None:
            raise ValueError(f"burst must be at least 1, the cost of a call, not {burst!r}")
        self._max_wait = to_seconds(max_wait, "max_wait")
        self._cost = plain_function(cost, "cost")
        self._actual_cost = plain_function(actual_cost, "actual_cost")
        self._start()

    def _new_state(self) -> Permits:
        if self._is_bucket:
            return Permits(Bucket(self._burst, self._seconds_each))
        return Permits(SlidingLog(self._burst, self._stretch))

    @property
    def rate(self) -> float:
        """The permits for each second."""
        return 1 / self._seconds_each

    @property
    def burst(self) -> float:
        """The most permits that can be taken at once."""
        return self._burst

    @property
    def max_wait(self) -> float:
        """The seconds that a call may wait."""
        return self._max_wait

    def cost_of(self, context: StrategyContext) -> float:
        """The permits that a call takes. Rejects one that could never fit."""
        if self._cost is None:
            return 1.0
        return self._fitting(self._cost(*context.args, **context.kwargs), context)

    def actual_cost_of(self, result: object, context: StrategyContext) -> float | None:
        """What `actual_cost` makes of a result; None if the estimate stands."""
        if self._actual_cost is None or context.streaming:
            return None
        try:
            cost = self._actual_cost(result)
            return None if cost is None else non_negative_number(cost, "the result of actual_cost")
        except Exception:
            # The call has been made: to raise would lose its result, and might have it repeated.
            _log.exception("actual_cost failed in %s", self.name or name_of(context.fn))
            return None

    def forgettable_at(self, last_call: float) -> float:
        with (permits := self._state).lock:
            return math.inf if permits.queue else max(permits.meter.full_at(), permits.held_until)

    async def run(
        self, call: Call, context: StrategyContext, /, *, costs_like: RateLimit | None = None
    ) -> Any:
        """`costs_like` is a limit that this one stands in for, whose costs apply if it has none."""
        pricer = self if costs_like is None or self._cost is not None else costs_like
        permits, charge = self._state, Charge(self._fitting(pricer.cost_of(context), context))
        context.on_retry_after(permits.hold)
        measurer = pricer if self._actual_cost is None else self
        return await releasing(permits.start, charge, self._spend, permits, measurer, call, context)

    def _fitting(self, cost: Any, context: StrategyContext) -> float:
        if cost != 0 and (cost := positive_number(cost, "the result of cost")) > self._burst:
            size = f"{'burst' if self._is_bucket else 'permits'}={self._burst:g}"
            message = f"the call costs {cost:g} permits, and {size} never allows that"
            raise context.reject(self, RateLimitRejectedError(message, math.inf))
        return float(cost)

    async def _spend(
        self,
        charge: Charge,
        permits: Permits,
        measurer: RateLimit,
        call: Call,
        context: StrategyContext,
    ) -> Any:
        if not permits.take(charge, context):
            waiter = Waiter(charge, context.gate(), context.now() + self._max_wait)
            await releasing(permits.leave, waiter, self._queue, permits, context)
        with context.track(functools.partial(permits.start, charge)) as tracker:
            try:
                result = await call(context)
            except BaseException as error:
                if tracker.spared:
                    permits.correct(charge, 0)
                elif isinstance(error, Exception):
                    context.report_retry_after(Failure(error))
                raise
        if tracker.spared:
            permits.correct(charge, 0)
        else:
            context.report_retry_after(Success(result))
            if (cost := measurer.actual_cost_of(result, context)) is not None:
                permits.correct(charge, cost)
        return result

    async def _queue(self, waiter: Waiter, permits: Permits, context: StrategyContext) -> None:
        wait = permits.join(waiter)
        while wait is None:
            seconds, is_too_late = permits.claim(waiter, context)
            if not seconds:
                return
            if is_too_late:
                wait = seconds
            else:
                await context.wait(waiter.gate, seconds)
        is_held = permits.held_until > context.now()
        why = "the service has asked for a pause" if is_held else "the rate limit is spent"
        message = f"{why}; this call would fit in {wait:.3g} s"
        raise context.reject(self, RateLimitRejectedError(message, wait))
