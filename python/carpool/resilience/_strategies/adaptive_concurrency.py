"""Find how many calls a service can take at once."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass
from typing import Any

from carpool._core.options import ErrorFilter, whole_number
from carpool.resilience._judge import Judge, ResultFilter
from carpool.resilience._places import Places, queue_size
from carpool.resilience._state import STALE_AFTER, Stateful, releasing
from carpool.resilience._strategy import SLACK, Call, Event, StrategyContext, check_name

# The limit settles where latency is this many times the baseline: a short queue keeps it busy.
_TOLERANCE = 1.4
# A round ends once its mean latency is known to within this share, or it has this many calls.
_PRECISION, _MOST_CALLS = 0.06, 400
# This is near enough while the limit is too low for the service, when waiting costs goodput.
_ROUGH = 0.14
_FEWEST_CALLS = 8
# A round that is surely this many times slower than the baseline ends at once.
_SLOW = 1.7
# A limit that holds no call back falls only for a round that is surely this many times slower.
_FAR_SLOWER = 2.5
# Overload errors up to this share are noise. After more, growth is slow for some rounds.
_NOISE, _WARY_ROUNDS = 0.05, 10
# A limit that is in use is halved for one round in this many, to measure the baseline again.
_ROUNDS_BETWEEN_DIPS = 30
# A limit this small is not lowered while it is unused.
_SMALL = 10


@dataclass(slots=True)
class _Round:
    """The calls that have ended under one value of the limit."""

    peak: int = 0  # the most that ran at once
    is_binding: bool = False  # whether a call was rejected or queued
    overloads: int = 0
    overloaded_at: float = math.inf  # the fewest that were running when one of those began
    timed: int = 0
    total: float = 0.0
    squares: float = 0.0
    quickest: float = math.inf

    @property
    def latency(self) -> float:
        return max(self.total / self.timed, SLACK)

    @property
    def overload_share(self) -> float:
        return self.overloads / (self.overloads + self.timed)

    @property
    def spread(self) -> float:
        """The variance of the latencies, over the square of their mean."""
        return max(self.squares / self.timed / self.latency**2 - 1, 0)


class _Controller:
    """Moves the limit after each round, by its latency against the baseline: that of no load."""

    def __init__(self, initial: int, lowest: int, highest: int) -> None:
        self.limit = self._initial = initial
        self.baseline = math.inf
        self._baseline_calls = 0  # how many calls it stands for
        self._spread = 1.0  # of recent rounds; until there are any, it is taken to be wide
        self._lowest, self._highest = lowest, highest
        self._wary_rounds = self._futile_cuts = 0
        self._rounds_to_dip = 2  # the first rounds may have been overloaded already
        self._before_dip: int | None = None
        self._cut_at: float | None = None  # the latency of the last round, if that was too slow

    def is_complete(self, current: _Round) -> bool:
        calls = current.timed + current.overloads
        if calls < _FEWEST_CALLS:
            return False
        if current.overloads > 2 and current.overload_share > 2 * _NOISE:
            return True
        if current.overloads <= 2 and current.overload_share > _NOISE:
            return False  # so few may be chance, which more calls will show
        slowdown, error = current.latency / self.baseline, self._error(current)
        # The quick calls end first, so a part of a round can show slowness, but not health.
        if slowdown * (1 - 2 * error) > _SLOW:
            return True
        is_low = self._before_dip is not None or slowdown * (1 + error) < 1.2
        # A small limit moves in big steps, and its calls come slowly.
        precision = _ROUGH if is_low else min(max(_PRECISION, 1.5 / self.limit), _ROUGH)
        # Uneven calls take several turnovers to settle after a change of the limit. And a round
        # far quicker than the baseline may only be one whose slow calls have yet to end.
        turnovers = 1 + 3 * min(self._spread, 1)
        if slowdown < 0.75 and self._before_dip is None:
            turnovers *= 2
        is_known = error <= precision and calls >= current.peak * turnovers
        return is_known or calls >= max(_MOST_CALLS, current.peak * 2)

    def _error(self, current: _Round) -> float:
        """The standard error of its latency, as a share. A few calls may miss the slow ones."""
        return math.sqrt(max(current.spread, self._spread) / current.timed)

    def finish(self, ended: _Round) -> None:
        cut_at, self._cut_at = self._cut_at, None
        before_dip, self._before_dip = self._before_dip, None
        if ended.overload_share > _NOISE:
            self._wary_rounds = _WARY_ROUNDS
            self._set(max(min(ended.overloaded_at, self.limit) - 1, self.limit * 0.7))
            return
        weight = ended.timed / (ended.timed + min(self._baseline_calls, 100))
        if before_dip is not None:
            self._end_dip(ended, before_dip)
        elif ended.peak * 2 < self.limit:
            self._idle(ended)
        elif not ended.is_binding and not self._is_far_slower(ended):
            self._make_room(ended)
        else:
            self._steer(ended, cut_at)
        self._spread += (ended.spread - self._spread) * weight

    def _idle(self, ended: _Round) -> None:
        """The limit holds no call back, so it has no reason to grow past where it began."""
        if self.limit < min(self._initial, _SMALL) and not ended.overloads:
            self._set(self.limit + 1)
        if ended.latency > self.baseline * _TOLERANCE and self.limit > _SMALL:
            self._set(max(self.limit / 2, _SMALL))
        elif ended.latency < self.baseline or self.limit <= _SMALL:
            self._learn(ended)

    def _is_far_slower(self, ended: _Round) -> bool:
        """A queue slows every call, and chance only some."""
        is_sure = ended.latency * (1 - 2 * self._error(ended)) > self.baseline * _FAR_SLOWER
        return is_sure and ended.quickest > self.baseline * 1.1

    def _make_room(self, ended: _Round) -> None:
        """The callers are near the limit, and all get in. A service that were overloaded would
        soon have more of them waiting, so what looks like slowness is no reason to turn any away.
        """
        if ended.latency < self.baseline * _TOLERANCE:
            if ended.latency * (1 - self._error(ended)) < self.baseline:
                self._learn(ended)
            if self._wary_rounds <= 0:
                self._set(max(self.limit, ended.peak * _TOLERANCE + 1))
        self._wary_rounds -= 1

    def _steer(self, ended: _Round, cut_at: float | None) -> None:
        latency, error = ended.latency, self._error(ended)
        # If cuts do not bring latency down, the service may have become slower, not fuller.
        was_futile = cut_at is not None and latency > 0.9 * cut_at
        self._futile_cuts = self._futile_cuts + 1 if was_futile else 0
        if self._futile_cuts >= 2 and self.limit > self._lowest:
            self._futile_cuts = 0
            self._learn(ended)
            self._dip()
            return
        has_no_queue = self.limit == self._lowest or latency * (1 - error) < self.baseline
        if has_no_queue and not self._learn(ended):
            self._rounds_to_dip = min(self._rounds_to_dip, 2)
        factor = _TOLERANCE * self.baseline / latency * (1 + error)  # in doubt, keep it busy
        self._rounds_to_dip -= 1
        self._wary_rounds -= 1
        if factor < 0.85:
            self._cut_at = latency
            self._set(self.limit * max(factor, 0.25))
        elif self._rounds_to_dip <= 0 and factor < 1.15:
            self._dip()
        elif factor > 1.25:
            most = 1.03 if self._wary_rounds >= 0 else _TOLERANCE
            self._set(max(self.limit * min(factor, most), self.limit + 1))
        else:
            self._set(self.limit * factor + 0.5)

    def _dip(self) -> None:
        self._before_dip = self.limit
        self._set(self.limit / 2)

    def _end_dip(self, ended: _Round, limit: int) -> None:
        if self._learn(ended) or self.limit == self._lowest:
            self._set(limit)
        else:
            self._dip()  # a new baseline may have a queue in it, until half the load confirms it
        self._rounds_to_dip = _ROUNDS_BETWEEN_DIPS

    def _learn(self, ended: _Round) -> bool:
        """Take a round as one with no queue. If it agrees with the baseline (True), that is
        refined; otherwise it is replaced.
        """
        latency, known = ended.latency, self._baseline_calls
        agrees = abs(math.log(self.baseline / latency)) < 0.1 + 2 * self._error(ended)
        if agrees:
            self.baseline += (latency - self.baseline) * ended.timed / (ended.timed + known)
        else:
            self.baseline, known = latency, 0
        self._baseline_calls = min(known + ended.timed, 8 * ended.timed)
        return agrees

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
            current = self.round
            # Where latencies are so uneven that a call outlasts newer ones, leaving it out would
            # leave out the slow calls. So it counts, unless it met a much higher load.
            is_comparable = current.timed and running <= 1.5 * self.places.limit
            if began_in is not current and (latency is None or not is_comparable):
                return None
            if latency is None:
                current.overloads += 1
                current.overloaded_at = min(current.overloaded_at, running)
            else:
                current.timed += 1
                current.total += latency
                current.quickest = min(current.quickest, latency)
                current.squares += latency * latency
            if not self.controller.is_complete(current):
                return None
            self.round = _Round()
            self.controller.finish(current)
            before, self.places.limit = self.places.limit, self.controller.limit
            return None if before == self.places.limit else self.places.limit


class AdaptiveConcurrency(Stateful[_Limiter]):
    """A `ConcurrencyLimit` that finds its limit from latency and overload errors.

    The limit grows while it is in use and calls stay quick, and falls when they slow down or meet
    overload. While it holds calls back, it is now and then halved for a moment, to see how quick
    the service is without a queue. A stream's latency is the time to its first item. It emits
    `"limit_change"` and `"rejection"`.

    Args:
        initial: The limit to start from, brought within the next two.
        min_limit: The lowest that it goes.
        max_limit: The highest that it goes.
        max_queued: How many more calls may wait, in order. None is any number.
        on: The errors that mean overload: exception types, or a predicate. With types, a `Timeout`
            further in always does. Other errors say nothing about the limit.
        on_result: A predicate that picks results that mean overload, such as a 429 response.
        name: Tells it from others, in events, errors and metrics.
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
        name: str | None = None,
    ) -> None:
        self.name = check_name(name)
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

    def forgettable_at(self, last_call: float) -> float:
        return last_call + STALE_AFTER if self.limit < self._initial else -math.inf

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        limiter = self._state
        return await releasing(limiter.places.leave, object(), self._hold, limiter, call, context)

    async def _hold(
        self, ticket: object, limiter: _Limiter, call: Call, context: StrategyContext
    ) -> Any:
        if len(limiter.places.holders) >= limiter.places.limit:
            limiter.round.is_binding = True
        if (gate := limiter.places.take(ticket, self, context)) is not None:
            await context.wait(gate)
        began_in, running = limiter.round, len(limiter.places.holders)
        began_in.peak = max(began_in.peak, running)
        overloaded: bool | None = None
        with context.track() as tracker:
            try:
                result = await call(context)
            except Exception as error:
                overloaded = self._judge.blames(error, context, tracker.spared) or None
                raise
            else:
                overloaded = None if tracker.spared else self._judge.rejects(result, context)
                return result
            finally:
                latency = tracker.latency
                # A quick failure says nothing of latency, but a caller who waited long does.
                is_long = latency > 2 * limiter.controller.baseline and not tracker.spared
                if overloaded is not None or is_long or context.committed:
                    limit = limiter.record(began_in, running, None if overloaded else latency)
                    if limit is not None:
                        context.emit(Event("limit_change", self, limit=limit))
