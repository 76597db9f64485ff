"""One wake-up for one waiter, from any thread. Here alone async and blocking waits differ."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading

from carpool._core.clock import Clock


class LoopGate:
    __slots__ = ("_future", "_thread")

    def __init__(self) -> None:
        self._future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._thread = threading.get_ident()

    def open(self) -> bool:
        """Wake the waiter. False if it will never wake, because its loop is closed."""
        if threading.get_ident() != self._thread or self._future.get_loop().is_closed():
            return self.interrupt()
        self._finish()
        return True

    def interrupt(self, _: object = None) -> bool:
        """`open`, also from a SIGINT handler, which runs on the loop's thread while it sleeps."""
        try:
            self._future.get_loop().call_soon_threadsafe(self._finish)
        except RuntimeError:
            return False
        return True

    def _finish(self) -> None:
        if not self._future.done():
            self._future.set_result(None)

    async def wait(self, clock: Clock, seconds: float) -> None:
        if seconds <= 0:
            await asyncio.sleep(0)
        elif seconds == math.inf:
            await self._future
        else:
            timers = clock.timers(self._future.get_loop())
            timer = timers.start(seconds, LoopGate._finish, self)
            try:
                await self._future
            finally:
                timers.stop(timer)


class ThreadGate:
    __slots__ = ("_latch",)

    def __init__(self) -> None:
        self._latch = _Latch()

    def open(self, _: object = None) -> bool:
        self._latch.set()
        return True

    interrupt = open

    async def wait(self, clock: Clock, seconds: float) -> None:
        """Blocks, and never suspends, so it needs no event loop."""
        if seconds == math.inf:
            self._latch.wait()
        elif seconds > 0:
            clock.wait_sync(self._latch, seconds)


class _Latch:
    """An event for one waiter. Ctrl-C inside a `threading.Event` can leave it locked for good."""

    __slots__ = ("_is_set", "_lock")

    def __init__(self) -> None:
        self._is_set = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        self._is_set = True
        with contextlib.suppress(RuntimeError):  # it was set before
            self._lock.release()

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, timeout: float | None = None) -> bool:
        return self._is_set or self._lock.acquire(timeout=-1 if timeout is None else timeout)
