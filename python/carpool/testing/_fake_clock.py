"""A clock that tests control."""

from __future__ import annotations

import asyncio
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

from carpool._core.clock import Clock, Waitable, call_on, fire
from carpool._core.durations import Duration, to_seconds
from carpool._native import Timers, running_loop

_T = TypeVar("_T")

# Enough for a chain of batches and strategies to reach its next wait. A bound, so that a task
# which never waits cannot hold the clock up.
_TURNS = 32

# The wheel counts nanoseconds in 64 bits.
_END_OF_TIME_NS = 2**63


class _FakeTimers(Timers):
    def start_at(self, deadline: float, callback: Callable[[_T], object], argument: _T, /) -> int:
        # After some weeks a float is coarser than a nanosecond. Its error must not cost a tick.
        if deadline < math.inf:
            deadline -= 2 * math.ulp(deadline)
        return super().start_at(deadline, callback, argument)

    def _arm(self) -> None:
        """Nothing waits for these timers: advancing the clock looks for them."""

    _emptied = _arm


class FakeClock(Clock):
    """Stands still until it is advanced. Pass it as `clock=`. It starts at zero."""

    def __init__(self) -> None:
        self._now_ns = 0
        self._lock = threading.Lock()
        self._blocking = _FakeTimers(self._read_ns)
        self._loops: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Timers] = (
            weakref.WeakKeyDictionary()
        )

    def now(self) -> float:
        """The seconds that this clock has been advanced by."""
        return self._now_ns / 1e9

    async def advance(self, duration: Duration) -> None:
        """Move time forward. Due timers fire in order, and the loop runs before and after each."""
        end = self._after(to_seconds(duration, "duration"))
        await _let_loop_run()
        for _ in self._pass_to(end):
            await _let_loop_run()

    def advance_sync(self, duration: Duration) -> None:
        """Move time forward. Due timers fire in order."""
        for _ in self._pass_to(self._after(to_seconds(duration, "duration"))):
            pass

    def _read_ns(self) -> int:
        return self._now_ns

    def _after(self, seconds: float) -> int:
        if self._now_ns + seconds * 1e9 >= _END_OF_TIME_NS:
            raise ValueError(f"a duration of {seconds:g} s takes a FakeClock past its 292 years")
        return self._now_ns + math.floor(seconds * 1e9 + 0.5)

    def _move_to(self, moment: int) -> None:
        with self._lock:
            self._now_ns = max(self._now_ns, moment)

    def _pass_to(self, end: int) -> Iterator[None]:
        """Move time to `end`, pausing after each timer."""
        here = running_loop()
        wheels = [self._blocking] if here is None else [self._blocking, self.timers(here)]
        while due := [
            (moment, place)
            for place, wheel in enumerate(wheels)
            if (moment := wheel.next_ns()) is not None and moment <= end
        ]:
            moment, place = min(due)
            self._move_to(moment)
            fire(wheels[place], 1)
            yield
        self._move_to(end)
        with self._lock:
            elsewhere = [(loop, wheel) for loop, wheel in self._loops.items() if loop is not here]
        for loop, wheel in elsewhere:
            call_on(loop, functools.partial(fire, wheel))

    def timers(self, loop: asyncio.AbstractEventLoop) -> Timers:
        with self._lock:
            if loop not in self._loops:
                self._loops[loop] = _FakeTimers(self._read_ns)
            return self._loops[loop]

    def thread_timers(self) -> Timers:
        return self._blocking

    def wait_sync(self, event: Waitable, seconds: float) -> bool:
        timers = self._pass_to(self._after(seconds))
        return event.is_set() or any(event.is_set() for _ in timers)


async def _let_loop_run() -> None:
    for _ in range(_TURNS):
        await asyncio.sleep(0)
