"""Stop calling a service that keeps failing."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import ErrorFilter, positive_number, whole_number
from carpool.resilience._errors import CircuitOpenError
from carpool.resilience._events import announce
from carpool.resilience._fast_path import Tally, WatchedPath, Watcher
from carpool.resilience._judge import Judge, ResultFilter
from carpool.resilience._state import Stateful
from carpool.resilience._strategy import SLACK, Call, Event, FastPath, StrategyContext
from carpool.resilience._window import Window

State: TypeAlias = Literal["closed", "open", "half_open", "isolated"]


class _Closed(Tally):
    """One period of being closed, and its calls."""

    def __init__(self, seconds: float, min_calls: int, failure_ratio: float) -> None:
        super().__init__()
        self._window = Window(seconds)
        self._min_calls = min_calls
        self._failure_ratio = failure_ratio
        self._tallied = 0

    def count(self, now: float, failed: bool) -> bool:
        """Count one call, and the successes tallied before it. True if the circuit should open."""
        window, number = self._window, next(self.numbers)
        window.add(number - self._tallied - 1, 0)
        self._tallied = number
        window.slide(now)
        window.add(1, failed)
        enough = window.calls >= self._min_calls
        self.calm_until = window.next_step if enough or not window.marks else -math.inf
        return enough and window.marks / window.calls >= self._failure_ratio


class _Open:
    """One period of being open, and then half open."""

    def __init__(self, now: Callable[[], float], seconds: float) -> None:
        self._now = now
        self._until = now() + seconds
        self.probe: _Probe | None = None
        self.patience = seconds  # with a probe, before another takes its place
        self.announced = False

    def left(self) -> float:
        seconds = self._until - self._now()
        return seconds if seconds > SLACK else 0.0


@dataclass(eq=False)
class _Probe:
    period: _Open
    started: float


class _Circuit:
    def __init__(self, period: _Closed | _Open | None) -> None:
        # A call counts only toward the period that let it in. None is isolation.
        self.period = period
        # Held for counts and changes of state, never during a call.
        self.lock = threading.RLock()

    def begin(self, period: _Closed | _Open | None) -> None:
        if isinstance(self.period, _Closed):
            self.period.calm_until = -math.inf  # or the fast path would go on letting calls in
        self.period = period


class CircuitBreaker(Stateful[_Circuit]):
    """Rejects calls with `CircuitOpenError` while a service is failing.

    A closed circuit lets calls through and counts them. When too many fail it opens. After a break
    it is half open: one call, the probe, goes through, and closes or reopens it. It emits
    `"state_change"` and `"rejection"`.

    Args:
        failure_ratio: The share of failures at which it opens.
        min_calls: It does not open until the window holds this many calls.
        window: How long a call counts.
        break_for: How long it stays open. A probe that takes this long is replaced by another, and
            its answer decides nothing. If that late answer is a success, the next probe is given
            twice the time that it took, so that a slow service can close the circuit too.
        on: The errors that are failures; any other is a success. By default, every `Exception`.
            With exception types, a `Timeout` further in is always a failure, and a rejection by a
            strategy further in is not counted unless its type is named. A predicate decides alone.
        on_result: A predicate that picks results that are failures.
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
        self._judge = Judge(on, on_result)
        ratio = positive_number(failure_ratio, "failure_ratio")
        if ratio > 1:
            raise ValueError(f"failure_ratio must be at most 1, not {failure_ratio!r}")
        seconds = to_seconds(window, "window")
        if not seconds:
            raise ValueError("window must be longer than zero")
        self._close = functools.partial(
            _Closed, seconds, whole_number(min_calls, "min_calls"), ratio
        )
        self._break_for = to_seconds(break_for, "break_for")
        self._start()

    def _new_state(self) -> _Circuit:
        # Isolation is an order, not something learned, so it holds in a forked child.
        is_isolated = False
        if hasattr(self, "_state"):
            is_isolated = self._state.period is None
            self._state.begin(None)
        return _Circuit(None if is_isolated else self._close())

    @property
    def state(self) -> State:
        """`"closed"`, `"open"`, `"half_open"` (the break is over) or `"isolated"`."""
        period = self._state.period
        if isinstance(period, _Open):
            return "open" if period.left() else "half_open"
        return "isolated" if period is None else "closed"

    def isolate(self) -> None:
        """Reject every call until `reset`."""
        self._force(None, "isolated")

    def reset(self) -> None:
        """Close the circuit and forget past calls."""
        self._force(self._close(), "closed")

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        return await self._watch(self._closed_period() or self._admit(context), call, context)

    def fast_path(self) -> FastPath | None:
        if self._judge.reads_results:
            return None
        return WatchedPath(watcher=Watcher(self._closed_period, self._succeeded, self._watch))

    def _closed_period(self) -> _Closed | None:
        period = self._state.period
        return period if type(period) is _Closed else None

    def _succeeded(self, period: _Closed, context: StrategyContext) -> None:
        self._record(period, False, context)

    def _admit(self, context: StrategyContext) -> _Closed | _Probe:
        """Let a call in, perhaps as the probe, or reject it."""
        with self._state.lock:
            period, now = self._state.period, context.now()
            if isinstance(period, _Closed):
                return period
            if period is None:
                error = CircuitOpenError("the circuit is isolated until reset() is called")
            elif left := period.left():
                error = CircuitOpenError(f"the circuit is open for another {left:.3g} s", left)
            elif period.probe and now - period.probe.started < period.patience - SLACK:
                error = CircuitOpenError("the circuit is half open, and its probe is running", 0.0)
            else:
                period.probe = _Probe(period, now)
                return period.probe
        raise context.reject(self, error)

    async def _watch(self, ticket: _Closed | _Probe, call: Call, context: StrategyContext) -> Any:
        failed = None
        try:
            if isinstance(ticket, _Probe) and not ticket.period.announced:
                ticket.period.announced = True
                context.emit(Event("state_change", self, state="half_open"))
            result = await call(context)
        except Exception as error:
            failed = self._judge.blames(error, context)
            raise
        else:
            failed = self._judge.rejects(result, context)
            return result
        finally:
            if failed is False and type(ticket) is _Closed and context.now() < ticket.calm_until:
                next(ticket.numbers)
            else:
                self._record(ticket, failed, context)

    def _record(
        self, ticket: _Closed | _Probe, failed: bool | None, context: StrategyContext
    ) -> None:
        """Take note of how a call ended: None is neither success nor failure."""
        circuit, now = self._state, context.now()
        with circuit.lock:
            if isinstance(ticket, _Closed):
                if failed is None or ticket is not circuit.period or not ticket.count(now, failed):
                    return
                failed = True
            elif ticket is not ticket.period.probe:
                if failed is False:
                    ticket.period.patience = max(ticket.period.patience, 2 * (now - ticket.started))
                return
            else:
                ticket.period.probe = None
                if failed is None or ticket.period is not circuit.period:
                    return
            circuit.begin(_Open(context.clock.now, self._break_for) if failed else self._close())
        context.emit(Event("state_change", self, state="open" if failed else "closed"))

    def _force(self, period: _Closed | None, state: State) -> None:
        with self._state.lock:
            changed = self.state != state
            self._state.begin(period)
        if changed:
            announce(Event("state_change", self, state=state))
