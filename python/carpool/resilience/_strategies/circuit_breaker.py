"""Stop calling a service that keeps failing."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from carpool._core.durations import Duration, to_seconds
from carpool._core.errors import CarpoolError
from carpool._core.options import ErrorFilter, positive_number, whole_number
from carpool.resilience._errors import CircuitOpenError, original
from carpool.resilience._events import announce
from carpool.resilience._fast_path import Tally, WatchedPath, Watcher
from carpool.resilience._hints import describe
from carpool.resilience._judge import Judge, ResultFilter
from carpool.resilience._outcome import Failure
from carpool.resilience._state import STALE_AFTER, Stateful
from carpool.resilience._strategy import SLACK, Call, Event, FastPath, StrategyContext, check_name
from carpool.resilience._window import Window

State: TypeAlias = Literal["closed", "open", "half_open", "isolated"]


class _Closed(Tally):
    """One period of being closed, and its calls."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.window = Window(seconds)
        self.streak = 0  # failures since the last success
        self.last_error: Exception | None = None
        self._tallied = 0

    def count(self, now: float, failed: bool) -> None:
        """Count one call, and the successes tallied before it."""
        window, number = self.window, next(self.numbers)
        successes, self._tallied = number - self._tallied - 1, number
        window.add(successes, 0)
        window.slide(now)
        window.add(1, failed)
        self.streak = (1 if successes else self.streak + 1) if failed else 0


class _Open:
    """One period of being open, and then half open."""

    def __init__(
        self, now: Callable[[], float], seconds: float, patience: float, cause: Exception | None
    ) -> None:
        self._now = now
        self.until = now() + seconds
        self.cause = cause
        self.probe: _Probe | None = None
        self.patience = patience  # with a probe, before another takes its place
        self.successes = 0
        self.announced = False

    def left(self) -> float:
        seconds = self.until - self._now()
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
    it is half open: one call at a time, a probe, goes through, until they close or reopen it. A
    call that did not reach the service, as when a `Cache` answered it, is not counted. It emits
    `"state_change"` and `"rejection"`.

    Args:
        consecutive_failures: It opens after this many failures in a row, however slowly they come.
            By default 10, or `min_calls` if that is given. `math.inf` leaves it to the ratio.
        failure_ratio: It also opens when this share of the calls in the window have failed.
        min_calls: The ratio applies once the window holds this many calls. By default 100.
        window: How long a call counts toward the ratio.
        probes: How many probes must succeed to close it.
        slow_call: A call that takes this long is a failure, though its caller gets its result. For
            a stream, it is the time to the first item.
        break_for: How long it stays open. A probe that takes this long is replaced by another, and
            its answer decides nothing. If that late answer is a success, the next probe is given
            twice the time that it took, so that a slow service can close the circuit too.
        on: The errors that are failures; any other is a success. By default, every `Exception`.
            With exception types, a `Timeout` further in is always a failure, and a rejection by a
            strategy further in is not counted unless its type is named. A predicate decides alone.
        on_result: A predicate that picks results that are failures.
        name: Tells it from others, in events, errors and metrics.
    """

    def __init__(
        self,
        *,
        consecutive_failures: int | float | None = None,
        failure_ratio: float = 0.1,
        min_calls: int | None = None,
        window: Duration = "30s",
        break_for: Duration = "5s",
        probes: int = 1,
        slow_call: Duration | None = None,
        on: ErrorFilter | None = None,
        on_result: ResultFilter | None = None,
        name: str | None = None,
    ) -> None:
        self.name = check_name(name)
        # What is not worth a retry may still be a failure, so a predicate can have a twin for this.
        self._judge = Judge(
            getattr(on, "carpool_failure", on), getattr(on_result, "carpool_failure", on_result)
        )
        self._ratio = positive_number(failure_ratio, "failure_ratio")
        if self._ratio > 1:
            raise ValueError(f"failure_ratio must be at most 1, not {failure_ratio!r}")
        self._min_calls = 100 if min_calls is None else whole_number(min_calls, "min_calls")
        if consecutive_failures is None:
            consecutive_failures = 10 if min_calls is None else min_calls
        self._longest_streak = (
            math.inf
            if consecutive_failures == math.inf
            else whole_number(consecutive_failures, "consecutive_failures")
        )
        self._window = to_seconds(window, "window")
        self._slow_call = math.inf if slow_call is None else to_seconds(slow_call, "slow_call")
        if not (self._window and self._slow_call):
            which = "slow_call" if self._window else "window"
            raise ValueError(f"{which} must be longer than zero")
        self._break_for = to_seconds(break_for, "break_for")
        self._probes = whole_number(probes, "probes")
        self._start()

    def _new_state(self) -> _Circuit:
        if hasattr(self, "_state"):
            self._state.begin(None)
        # Isolation is an order, not something learned, so it holds in another process.
        return _Circuit(None if self._order[1] == "isolated" else _Closed(self._window))

    @property
    def state(self) -> State:
        """`"closed"`, `"open"`, `"half_open"` (the break is over) or `"isolated"`."""
        period = self._state.period
        if isinstance(period, _Open):
            return "open" if period.left() else "half_open"
        return "isolated" if period is None else "closed"

    def isolate(self) -> None:
        """Reject every call until `reset`."""
        self._give_order("isolated")

    def reset(self) -> None:
        """Close the circuit and forget past calls."""
        self._give_order("closed")

    def forgettable_at(self, last_call: float) -> float:
        period = self._state.period
        if period is None:
            return math.inf
        if isinstance(period, _Open):
            return max(period.until, last_call) + STALE_AFTER
        if period.streak:
            return last_call + max(self._window, STALE_AFTER)
        return last_call + self._window if period.window.marks else -math.inf

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        return await self._watch(self._closed_period() or self._admit(context), call, context)

    def fast_path(self) -> FastPath | None:
        if self._judge.reads_results or self._slow_call < math.inf:
            return None
        return WatchedPath(watcher=Watcher(self._closed_period, self._succeeded, self._watch))

    def _closed_period(self) -> _Closed | None:
        period = self._state.period
        return period if type(period) is _Closed else None

    def _succeeded(self, period: _Closed, context: StrategyContext) -> None:
        self._record(period, False, None, context)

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
        error.__cause__ = None if period is None else period.cause
        raise context.reject(self, error)

    async def _watch(self, ticket: _Closed | _Probe, call: Call, context: StrategyContext) -> Any:
        failed = cause = None
        with context.track() as tracker:
            try:
                if isinstance(ticket, _Probe) and not ticket.period.announced:
                    ticket.period.announced = True
                    context.emit(Event("state_change", self, state="half_open"))
                result = await call(context)
            except Exception as error:
                if failed := self._judge.blames(error, context, tracker.spared):
                    cause = original(error)
                raise
            else:
                failed = None if tracker.spared else self._judge.rejects(result, context)
                if failed:
                    cause = CarpoolError(f"on_result took {describe(result)} for a failure")
                return result
            finally:
                if not (failed or tracker.spared) and tracker.latency >= self._slow_call - SLACK:
                    failed = True
                    cause = TimeoutError(f"a call took slow_call={self._slow_call:g} s or longer")
                if (
                    failed is False
                    and type(ticket) is _Closed
                    and context.now() < ticket.calm_until
                ):
                    next(ticket.numbers)
                else:
                    self._record(ticket, failed, cause, context)
                del cause  # its traceback holds this frame

    def _record(
        self,
        ticket: _Closed | _Probe,
        failed: bool | None,
        cause: Exception | None,
        context: StrategyContext,
    ) -> None:
        """Take note of how a call ended: None is neither success nor failure."""
        circuit, now = self._state, context.now()
        with circuit.lock:
            if isinstance(ticket, _Closed):
                if failed is None or ticket is not circuit.period:
                    return
                if not self._count(ticket, now, failed, cause):
                    # A success may be what opens it, by being the last of `min_calls`. An error
                    # holds its call's arguments, so it is kept only if that can happen.
                    may_open = ticket.window.marks >= self._ratio * self._min_calls - SLACK
                    ticket.last_error = (cause or ticket.last_error) if may_open else None
                    return
                cause, failed = cause if failed else ticket.last_error, True
            elif ticket is not ticket.period.probe:
                if failed is False:
                    ticket.period.patience = max(ticket.period.patience, 2 * (now - ticket.started))
                return
            else:
                ticket.period.probe = None
                if failed is None or ticket.period is not circuit.period:
                    return
                ticket.period.successes += 1
                if not failed and ticket.period.successes < self._probes:
                    return
            state: State = "open" if failed else "closed"
            self._begin(state, context.clock.now, self._break_for, cause)
            self._changed(state, cause, False)
        outcome = None if cause is None else Failure(cause)
        context.emit(Event("state_change", self, state=state, outcome=outcome))

    def _obey(self) -> None:
        state: State = "isolated" if self._order[1] == "isolated" else "closed"
        with self._state.lock:
            is_news = self.state != state
            self._begin(state)
            self._changed(state, None, True)
        if is_news:
            self._announce(state)

    # A breaker whose state is shared builds on the methods from here on.

    def _count(self, period: _Closed, now: float, failed: bool, cause: Exception | None) -> bool:
        """Count a call, with the lock held. True if the circuit should open."""
        period.count(now, failed)
        window = period.window
        is_calm = window.calls >= self._min_calls or not window.marks
        period.calm_until = window.next_step if is_calm and not period.streak else -math.inf
        return self._is_failing(period.streak, window.calls, window.marks)

    def _is_failing(self, streak: int, calls: int, failures: int) -> bool:
        if streak >= self._longest_streak:
            return True
        return calls >= self._min_calls and failures / calls >= self._ratio

    def _begin(
        self,
        state: State,
        now: Callable[[], float] = time.monotonic,
        seconds: float = 0.0,
        cause: Exception | None = None,
    ) -> None:
        """Enter `state`, with the lock held. The other arguments are for a break."""
        if state == "open":
            self._state.begin(_Open(now, seconds, self._break_for, cause))
        else:
            self._state.begin(None if state == "isolated" else _Closed(self._window))

    def _changed(self, state: State, cause: Exception | None, is_order: bool) -> None:
        """This breaker's own calls, or its owner, have changed its state. The lock is held."""

    def _announce(self, state: State) -> None:
        announce(Event("state_change", self, state=state))
