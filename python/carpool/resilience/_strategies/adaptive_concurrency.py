"""Find how many calls a service can take at once."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass
from typing import Any

from carpool._core.options import ErrorFilter, whole_number
from carpool.resilience._judge import Judge, ResultFilter
from carpool.resilience._places import Places, queue_size
from carpool.resilience._state import Stateful, releasing
from carpool.resilience._strategy import SLACK, Call, Event, StrategyContext

# The limit settles where latency is this many times the baseline: a short queue keeps it busy.
_TOLERANCE = 1.4
# A round ends once its mean latency is known to within this share, or it has this many calls.
_PRECISION, _MOST_CALLS = 0.06, 400
_FEWEST_CALLS = 8
# Overload errors up to this share are noise. After more, growth is slow for some rounds.
_NOISE, _WARY_ROUNDS = 0.05, 10
# A limit that is in use is halved for one round in this many, to measure the baseline again.
_ROUNDS_BETWEEN_DIPS = 30
# A limit this small is not lowered while it is unused.
_SMALL = 10


@dataclass(slots=True)
class _Round:
    """The calls that started under one value of the limit, as far as they have ended."""

    peak: int = 0  # the most that ran at once
    overloads: int = 0
    overloaded_at: float = math.inf  # the fewest that were running when one of those began
    timed: int = 0
    total: float = 0.0
    squares: float = 0.0

    @property
    def latency(self) -> float:
        return max(self.total / self.timed, SLACK)

    @property
    def overload_share(self) -> float:
        return self.overloads / (self.overloads + self.timed)

    def is_complete(self, baseline: float) -> bool:
        calls = self.timed + self.overloads
        if calls < _FEWEST_CALLS:
            return False
        if self.overloads > 2 and self.overload_share > 2 * _NOISE:
            return True
        latency = self.latency
        error = math.sqrt(max(self.squares / self.timed - latency**2, 0) / self.timed)
        # The quick calls end first, so a part of a round can show slowness, but not health.
        if latency - 2 * error > 2 * baseline:
            return True
        return calls >= self.peak and (calls >= _MOST_CALLS or error <= _PRECISION * latency)


class _Controller:
    """Moves the limit after each round, by its latency against the baseline: that of no load."""

    def __init__(self, initial: int, lowest: int, highest: int) -> None:
        self.limit = initial
        self.baseline = math.inf
        self._lowest, self._highest = lowest, highest
        self._wary_rounds = self._futile_cuts = 0
        self._rounds_to_dip = 2  # the first rounds may have been overloaded already
        self._before_dip: int | None = None
        self._cut_at: float | None = None  # the latency of the last round, if that was too slow

    def finish(self, ended: _Round) -> None:
        cut_at, self._cut_at = self._cut_at, None
        before_dip, self._before_dip = self._before_dip, None
        if ended.overload_share > _NOISE:
            self._wary_rounds = _WARY_ROUNDS
            self._set(max(min(ended.overloaded_at, self.limit) - 1, self.limit * 0.7))
        elif before_dip is not None:
            self._end_dip(ended.latency, before_dip)
        elif ended.peak * 2 < self.limit:
            self._idle(ended.latency)
        else:
            self._steer(ended.latency, cut_at)

    def _idle(self, latency: float) -> None:
        """The limit holds no call back, so it has no reason to grow."""
        if latency > self.baseline * _TOLERANCE and self.limit > _SMALL:
            self._set(max(self.limit / 2, _SMALL))
        elif latency < self.baseline or self.limit <= _SMALL:
            self.baseline = latency

    def _steer(self, latency: float, cut_at: float | None) -> None:
        # If cuts do not bring latency down, the service has become slower, not fuller.
        was_futile = cut_at is not None and latency > 0.9 * cut_at
        self._futile_cuts = self._futile_cuts + 1 if was_futile else 0
        if self._futile_cuts >= 2 or self.limit == self._lowest or self.baseline == math.inf:
            self.baseline = latency
            self._rounds_to_dip = min(self._rounds_to_dip, 5)
        elif latency < self.baseline:
            if latency < 0.8 * self.baseline:
                self._rounds_to_dip = min(self._rounds_to_dip, 2)
            self.baseline = (self.baseline + latency) / 2
        factor = _TOLERANCE * self.baseline / latency
        self._rounds_to_dip -= 1
        self._wary_rounds -= 1
        if factor < 0.85:
            self._cut_at = latency
            self._set(self.limit * max(factor, 0.25))
        elif self._rounds_to_dip <= 0 and factor < 1.25:
            self._before_dip = self.limit
            self._set(self.limit / 2)
        elif factor > 1.25:
            most = 1.03 if self._wary_rounds >= 0 else _TOLERANCE
            self._set(max(self.limit * min(factor, most), self.limit + 1))
        else:
            self._set(self.limit * factor + 0.5)

    def _end_dip(self, latency: float, limit: int) -> None:
        if latency < 0.8 * self.baseline:
            # The old baseline had a queue in it, and this one may have too.
            self._before_dip = self.limit
            self._set(self.limit / 2)
        else:
            self._set(limit)
        self.baseline = latency
        self._rounds_to_dip = _ROUNDS_BETWEEN_DIPS

    def _set(self, limit: float) -> None:
        self.limit = min(max(int(limit), self._lowest), self._highest)


class _Limiter:
    def __init__(self, controller: _Controller, max_queued: float) -> None:
        self.controller = controller
        self.places = Places(controller.limit, max_queued)
        self.round = _Round()
        self._lock = threading.RLock()

    def record(self, began_in: _Round, running: int, latency: float | None) -> int | None:
        """Count a call that took `latency`, or met overload (None). Returns any new limit."""
        with self._lock:
            if began_in is not self.round:
                return None
            if latency is None:
                began_in.overloads += 1
                began_in.overloaded_at = min(began_in.overloaded_at, running)
            else:
                began_in.timed += 1
                began_in.total += latency
                began_in.squares += latency * latency
            if not began_in.is_complete(self.controller.baseline):
                return None
            self.round = _Round()
            self.controller.finish(began_in)
            before, self.places.limit = self.places.limit, self.controller.limit
            return None if before == self.places.limit else self.places.limit


class AdaptiveConcurrency(Stateful[_Limiter]):
    """A `ConcurrencyLimit` that finds its limit from latency and overload errors.

    The limit grows while it is in use and calls stay quick, and falls when they slow down or meet
    overload. Now and then it is halved for a moment, to see how quick the service is without a
    queue. Use one for calls of similar cost. It emits `"limit_change"` and `"rejection"`.

    Args:
        initial: The limit to start from, brought within the next two.
        min_limit: The lowest that it goes.
        max_limit: The highest that it goes.
        max_queued: How many more calls may wait, in order. None is any number.
        on: The errors that mean overload: exception types, or a predicate. With types, a `Timeout`
            further in always does. Other errors say nothing about the limit.
        on_result: A predicate that picks results that mean overload, such as a 429 response.
    """

    def __init__(
        self,
        initial: int = 10,
        min_limit: int = 1,
        max_limit: int = 1000,
        max_queued: int | None = 0,
        on: ErrorFilter = TimeoutError,
        *,
        on_result: ResultFilter | None = None,
    ) -> None:
        self._lowest = whole_number(min_limit, "min_limit")
        self._highest = whole_number(max_limit, "max_limit", least=self._lowest)
        self._initial = min(max(whole_number(initial, "initial"), self._lowest), self._highest)
        self._max_queued = queue_size(max_queued)
        self._judge = Judge(on, on_result)
        self._start()

    def _new_state(self) -> _Limiter:
        return _Limiter(_Controller(self._initial, self._lowest, self._highest), self._max_queued)

    @property
    def limit(self) -> int:
        """How many calls may run at once just now."""
        return self._state.places.limit

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        limiter = self._state
        return await releasing(limiter.places.leave, object(), self._hold, limiter, call, context)

    async def _hold(
        self, ticket: object, limiter: _Limiter, call: Call, context: StrategyContext
    ) -> Any:
        if (gate := limiter.places.take(ticket, self, context)) is not None:
            await context.wait(gate)
        began_in, began_at, running = limiter.round, context.now(), len(limiter.places.holders)
        began_in.peak = max(began_in.peak, running)
        overloaded: bool | None = None
        try:
            result = await call(context)
        except Exception as error:
            overloaded = self._judge.blames(error, context) or None
            raise
        else:
            overloaded = self._judge.rejects(result, context)
            return result
        finally:
            latency = context.now() - began_at
            # A quick failure says nothing of latency, but a caller who waited long and left does.
            is_timed = overloaded is False or latency > 2 * limiter.controller.baseline
            if overloaded or (is_timed and not context.streaming):
                limit = limiter.record(began_in, running, None if overloaded else latency)
                if limit is not None:
                    context.emit(Event("limit_change", self, limit=limit))
