"""Clocks: the time, and the timer wheels that wait for it."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import contextvars
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from carpool._core.options import wrong_type
from carpool._native import Timers, running_loop

_log = logging.getLogger("carpool")

# Selectors and locks refuse very long waits, so a distant timer is approached a day at a time.
_LONGEST_WAIT = 86_400.0

# An emptied wheel keeps its loop timer for this many turns. Calls that follow one another then
# share that timer, and still nothing is left to wake an idle loop.
_IDLE_TURNS = 3


class Waitable(Protocol):
    """What a clock needs of a `threading.Event`."""

    def is_set(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool: ...


class Clock(abc.ABC):
    """A source of time: the system's, or a `carpool.testing.FakeClock`."""

    @abc.abstractmethod
    def now(self) -> float:
        """Seconds since an arbitrary moment. It never goes back."""

    @abc.abstractmethod
    def timers(self, loop: asyncio.AbstractEventLoop) -> Timers:
        """The wheel whose callbacks run on `loop`."""

    @abc.abstractmethod
    def thread_timers(self) -> Timers:
        """The wheel that all blocking code shares."""

    @abc.abstractmethod
    def wait_sync(self, event: Waitable, seconds: float) -> bool:
        """Block until the event is set (True) or the time has passed (False)."""


def fire(timers: Timers, *most: int) -> None:
    """Fire what is due. One callback's error must not hold up the others."""
    while True:
        try:
            return timers.fire(*most)
        except Exception:
            _log.exception("a timer's callback failed")


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Have `loop` call back soon, from whichever thread this is. A closed loop never will."""
    if running_loop() is loop:
        loop.call_soon(callback, context=contextvars.Context())
        return
    try:
        loop.call_soon_threadsafe(callback, context=contextvars.Context())
    except RuntimeError:
        if not loop.is_closed():
            raise


def _delay(timers: Timers) -> float | None:
    deadline = timers.next_ns()
    if deadline is None:
        return None
    return min(max(deadline - time.monotonic_ns(), 0) / 1e9, _LONGEST_WAIT)


class _LoopTimers(Timers):
    """Keeps one loop timer armed, for the earliest deadline."""

    def __init__(self, now_ns: Callable[[], int], loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._handle: asyncio.TimerHandle | None = None
        # The loop timer serves every caller, so it must not hold one caller's variables.
        self._context = contextvars.Context()

    def _arm(self) -> None:
        # The old timer goes last, so that an interrupt here never leaves the wheel with none.
        old, delay = self._handle, _delay(self)
        self._handle = (
            None
            if delay is None
            else self._loop.call_later(delay, self._ring, context=self._context)
        )
        if old is not None:
            old.cancel()

    def _ring(self) -> None:
        self._handle = None
        try:
            fire(self)
        finally:
            self._arm()

    def _emptied(self) -> None:
        call_on(self._loop, self._watch)

    def _watch(self, starts: int = -1, turns: int = 0) -> None:
        turns = turns + 1 if starts == self._starts else 1
        if not len(self) and turns < _IDLE_TURNS:
            self._loop.call_soon(self._watch, self._starts, turns)
            return
        self._stop_watching()
        if not len(self):
            self._arm()


class _ThreadTimers(Timers):
    """Fires timers on one thread, which starts with the first of them."""

    def __init__(self, now_ns: Callable[[], int]) -> None:
        # Released to wake the thread. An Event's methods are Python code, which Ctrl-C could leave
        # half done, and on 3.11 `SimpleQueue.get` may wait for ever on a short timeout.
        self._unchanged = threading.Lock()
        self._started = False

    def _arm(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has been woken already.
            self._unchanged.release()
        if not self._started:
            thread = threading.Thread(target=self._serve, name="carpool-timers", daemon=True)
            contextvars.Context().run(thread.start)
            # Set last, so that the next timer tries again. A second thread would do no harm.
            self._started = True

    def _emptied(self) -> None:
        """Waking the thread to disarm it would cost as much as letting it find nothing due."""

    def _serve(self) -> None:
        while True:
            try:
                self.fire()
            except BaseException:
                _log.exception("a timer's callback failed")
            delay = _delay(self)
            self._unchanged.acquire(timeout=-1 if delay is None else delay)


class _SystemClock(Clock):
    now = time.monotonic

    def __init__(self) -> None:
        self.forget_threads()

    def __reduce__(self) -> str:
        return "SYSTEM_CLOCK"

    def forget_threads(self) -> None:
        self._blocking = _ThreadTimers(time.monotonic_ns)

    def timers(self, loop: Any) -> Timers:
        # The wheel's callbacks refer to the loop, so only the loop itself can own the wheel: a
        # weak dictionary would keep both alive for ever.
        try:
            timers: Timers = loop.carpool_timers
        except AttributeError:
            timers = loop.carpool_timers = _LoopTimers(time.monotonic_ns, loop)
        return timers

    def thread_timers(self) -> Timers:
        return self._blocking

    def wait_sync(self, event: Waitable, seconds: float) -> bool:
        return event.wait(seconds if seconds < threading.TIMEOUT_MAX else None)


SYSTEM_CLOCK = _SystemClock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=SYSTEM_CLOCK.forget_threads)


def check_clock(clock: object) -> Clock:
    if clock is None:
        return SYSTEM_CLOCK
    if not isinstance(clock, Clock):
        raise wrong_type("clock", "a carpool.testing.FakeClock, or None for the system's", clock)
    return clock
