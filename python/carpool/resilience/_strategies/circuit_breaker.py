"""Stop calling a service that keeps failing."""

from __future__ import annotations

import functools
import itertools
import math
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from carpool._core.clock import Clock
from carpool._core.durations import Duration, to_seconds
from carpool._core.options import ErrorFilter, positive_number, whole_number
from carpool.resilience._errors import CircuitOpenError
from carpool.resilience._events import Event, report
from carpool.resilience._judge import Judging, ResultFilter
from carpool.resilience._strategy import SLACK, Call, StrategyContext

if TYPE_CHECKING:
    from carpool.resilience._pipeline import Pipeline

State: TypeAlias = Literal["closed", "open", "half_open", "isolated"]

# The window slides by this many steps, so its memory does not depend on the traffic.
_STEPS = 100


@dataclass(slots=True)
class _Step:
    expires: float
    calls: int = 0
    failures: int = 0


class Window:
    """The calls of one spell of being closed."""

    def __init__(self, seconds: float, min_calls: int, failure_ratio: float) -> None:
        self._seconds = seconds
        self._min_calls = min_calls
        self._failure_ratio = failure_ratio
        self._calls = self._failures = 0
        self._steps = deque([_Step(-math.inf)])
        self._next_step = -math.inf
        # Before `calm_until` a success cannot open the circuit, so it just takes a number from
        # `tally`, which is atomic and needs no lock. `count` adds them up.
        self.calm_until = -math.inf
        self.tally = itertools.count(1)
        self._tallied = 0

    def count(self, now: float, failed: bool) -> bool:
        """Count one call. True if the circuit should open."""
        number = next(self.tally)
        self._add(number - self._tallied - 1, 0)
        self._tallied = number
        if now >= self._next_step:
            self._slide(now)
        self._add(1, failed)
        enough = self._calls >= self._min_calls
        self.calm_until = self._next_step if enough or not self._failures else -math.inf
        return enough and self._failures / self._calls >= self._failure_ratio

    def _add(self, calls: int, failures: int) -> None:
        self._calls += calls
        self._failures += failures
        self._steps[-1].calls += calls
        self._steps[-1].failures += failures

    def _slide(self, now: float) -> None:
        steps = self._steps
        while steps and steps[0].expires <= now:
            gone = steps.popleft()
            self._calls -= gone.calls
            self._failures -= gone.failures
        steps.append(_Step(now + self._seconds))
        self._next_step = min(now + self._seconds / _STEPS, steps[0].expires)


class _Break:
    """One spell of being open, and then half open."""

    def __init__(self, clock: Clock, seconds: float) -> None:
        self.clock = clock
        self.until = clock.now() + seconds
        self.probe = threading.Lock()  # never waited for: whoever gets it is the probe
        self.announced = False

    def left(self) -> float:
        seconds = self.until - self.clock.now()
        return seconds if seconds > SLACK else 0.0


class CircuitBreaker(Judging):
    """Rejects calls with `CircuitOpenError` while a service is failing.

    The circuit opens once the last `window` holds at least `min_calls` calls, of which
    `failure_ratio` failed. After `break_for` one probe goes through, and closes or reopens it.
    """

    def __init__(
        self,
        *,
        failure_ratio: float = 0.1,
        min_calls: int = 100,
        window: Duration = "30s",
        break_for: Duration = "5s",
        on: ErrorFilter | None = None,
        on_result: ResultFilter | None = None,
    ) -> None:
        super().__init__(on, on_result)
        ratio = positive_number(failure_ratio, "failure_ratio")
        if ratio > 1:
            raise ValueError(f"failure_ratio must be at most 1, not {failure_ratio!r}")
        seconds = to_seconds(window, "window")
        if not seconds:
            raise ValueError("window must be longer than zero")
        self._new_window = functools.partial(
            Window, seconds, whole_number(min_calls, "min_calls"), ratio
        )
        self._break_for = to_seconds(break_for, "break_for")
        # Held for counts and changes of state, never during a call.
        self._lock = threading.RLock()
        # A call counts only toward the spell that let it in. None is isolation.
        self._spell: Window | _Break | None = self._new_window()
        self._pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()

    @property
    def state(self) -> State:
        """`"closed"`, `"open"`, `"half_open"` (the break is over) or `"isolated"`."""
        spell = self._spell
        if isinstance(spell, _Break):
            return "open" if spell.left() else "half_open"
        return "isolated" if spell is None else "closed"

    def isolate(self) -> None:
        """Reject every call until `reset`."""
        self._force(None, "isolated")

    def reset(self) -> None:
        """Close the circuit and forget past calls."""
        self._force(self._new_window(), "closed")

    async def run(
        self, call: Call, context: StrategyContext, /, *, _admitted: Window | None = None
    ) -> Any:
        spell = _admitted or self._admit(context)
        failed = None
        try:
            result = await call(context)
        except Exception as error:
            if not context._is_aborted():
                failed = self._handles(error, context)
            raise
        else:
            failed = self._on_result is not None and bool(self._on_result(result))
            return result
        finally:
            if failed is False and type(spell) is Window and context.now() < spell.calm_until:
                next(spell.tally)
            else:
                self._record(spell, failed, context)

    def _admit(self, context: StrategyContext) -> Window | _Break:
        """Let a call in, perhaps as the probe, or reject it."""
        spell = self._spell
        if isinstance(spell, Window):
            return spell
        if spell is None:
            error = CircuitOpenError("the circuit is isolated until reset() is called")
        elif left := spell.left():
            error = CircuitOpenError(f"the circuit is open for another {left:.3g} s", left)
        elif not spell.probe.acquire(blocking=False):
            error = CircuitOpenError("the circuit is half open, and its probe is running", 0.0)
        else:
            self._announce_probe(spell, context)
            return spell
        raise context._rejection(self, error)

    def _announce_probe(self, spell: _Break, context: StrategyContext) -> None:
        if not spell.announced:
            spell.announced = True
            try:
                context.emit(Event("state_change", self, state="half_open"))
            except BaseException:
                spell.probe.release()
                raise

    def _record(
        self, spell: Window | _Break, failed: bool | None, context: StrategyContext
    ) -> None:
        """Take note of how a call ended: None is neither success nor failure."""
        if failed is None:
            if isinstance(spell, _Break):
                spell.probe.release()
            return
        with self._lock:
            if spell is not self._spell:
                return
            if isinstance(spell, Window):
                if not spell.count(context.now(), failed):
                    return
                failed = True
            self._spell = _Break(context._clock, self._break_for) if failed else self._new_window()
        context.emit(Event("state_change", self, state="open" if failed else "closed"))

    def _join(self, pipeline: Pipeline) -> None:
        with self._lock:
            self._pipelines.add(pipeline)

    def _force(self, spell: Window | None, state: State) -> None:
        """No call is behind this change, so every pipeline that holds the breaker hears of it."""
        with self._lock:
            changed = self.state != state
            self._spell = spell
            listeners = [pipeline._on_event for pipeline in self._pipelines]
        for place, on_event in enumerate(listeners):
            if changed and on_event not in listeners[:place]:
                report(on_event, Event("state_change", self, state=state))
