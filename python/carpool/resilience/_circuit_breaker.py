"""Stop calling a service that keeps failing."""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from carpool._clock import Clock
from carpool._durations import Duration, to_seconds
from carpool._errors import CircuitOpenError
from carpool._options import ErrorFilter, positive_number, whole_number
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


class _Window:
    """The calls of one spell of being closed."""

    __slots__ = ("calls", "failures", "next_step", "seconds", "steps")

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.calls = self.failures = 0
        self.steps: deque[_Step] = deque()
        self.next_step = -math.inf

    def count(self, now: float, failed: bool) -> None:
        if now >= self.next_step:
            self._slide(now)
        step = self.steps[-1]
        step.calls += 1
        self.calls += 1
        if failed:
            step.failures += 1
            self.failures += 1

    def _slide(self, now: float) -> None:
        steps = self.steps
        while steps and steps[0].expires <= now:
            gone = steps.popleft()
            self.calls -= gone.calls
            self.failures -= gone.failures
        steps.append(_Step(now + self.seconds))
        self.next_step = min(now + self.seconds / _STEPS, steps[0].expires)


class _Break:
    """One spell of being open, and then half open."""

    __slots__ = ("clock", "probed", "probing", "until")

    def __init__(self, clock: Clock, seconds: float) -> None:
        self.clock = clock
        self.until = clock.now() + seconds
        self.probing = self.probed = False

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
        self._failure_ratio = positive_number(failure_ratio, "failure_ratio")
        if self._failure_ratio > 1:
            raise ValueError(f"failure_ratio must be at most 1, not {failure_ratio!r}")
        self._min_calls = whole_number(min_calls, "min_calls")
        self._window = to_seconds(window, "window")
        if self._window < 1e-6:
            raise ValueError(f"window must be at least a microsecond, not {window!r}")
        self._break_for = to_seconds(break_for, "break_for")
        # Re-entrant, because the collector may close an abandoned probe at any point.
        self._lock = threading.RLock()
        # A call counts only toward the spell that let it in. None is isolation.
        self._spell: _Window | _Break | None = _Window(self._window)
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
        self._force(_Window(self._window), "closed")

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        spell = self._spell
        if type(spell) is not _Window:
            spell = self._admit(context)
        failed = None
        try:
            if type(spell) is _Break and not spell.probed:
                spell.probed = True
                context.emit(Event("state_change", self, state="half_open"))
            result = await call(context)
        except Exception as error:
            if not context._is_aborted():
                failed = self._handles(error)
            raise
        else:
            failed = self._on_result is not None and bool(self._on_result(result))
            return result
        finally:
            if not isinstance(spell, _Window):
                self._end_probe(spell, failed, context)
            elif failed is not None:
                self._count(spell, failed, context)

    def _admit(self, context: StrategyContext) -> _Window | _Break:
        """Let a call in as the probe, unless the circuit has just closed; or reject it."""
        with self._lock:
            spell = self._spell
            if isinstance(spell, _Window):
                return spell
            if spell is None:
                error = CircuitOpenError("the circuit is isolated until reset() is called")
            elif left := spell.left():
                error = CircuitOpenError(f"the circuit is open for another {left:.3g} s", left)
            elif spell.probing:
                error = CircuitOpenError("the circuit is half open, and its probe is running", 0.0)
            else:
                spell.probing = True
                return spell
        raise context._rejection(self, error)

    def _count(self, window: _Window, failed: bool, context: StrategyContext) -> None:
        clock = context._execution.clock
        with self._lock:
            window.count(clock.now(), failed)
            if (
                not window.failures
                or window.calls < self._min_calls
                or window.failures / window.calls < self._failure_ratio
            ):
                return
        self._move(window, _Break(clock, self._break_for), "open", context)

    def _end_probe(self, spell: _Break, failed: bool | None, context: StrategyContext) -> None:
        if failed is None:
            spell.probing = False
        elif failed:
            self._move(spell, _Break(context._execution.clock, self._break_for), "open", context)
        else:
            self._move(spell, _Window(self._window), "closed", context)

    def _move(
        self, old: _Window | _Break, new: _Window | _Break, state: State, context: StrategyContext
    ) -> None:
        with self._lock:
            if self._spell is not old:
                return
            self._spell = new
        context.emit(Event("state_change", self, state=state))

    def _join(self, pipeline: Pipeline) -> None:
        with self._lock:
            self._pipelines.add(pipeline)

    def _force(self, spell: _Window | None, state: State) -> None:
        """No call is behind this change, so every pipeline that holds the breaker hears of it."""
        with self._lock:
            changed = self.state != state
            self._spell = spell
            listeners = [pipeline._on_event for pipeline in self._pipelines]
        for place, on_event in enumerate(listeners):
            if changed and on_event not in listeners[:place]:
                report(on_event, Event("state_change", self, state=state))
