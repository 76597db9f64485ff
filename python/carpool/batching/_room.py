"""Where `put` and `map` wait while a batcher is at `max_pending`."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import threading
from collections.abc import Callable, Iterator

from carpool._core.clock import call_on
from carpool._core.context import RUNNING
from carpool._native import Lane, running_loop

# A waiting thread looks again this often, since Ctrl-C may stop whoever was to wake it. So does a
# waiting batch, to see if the batches that would make room have come to wait for it.
LOOK_AGAIN_SECONDS = 0.02


class LoopBell:
    """Wakes one coroutine, or else ends its next wait at once. Any thread may ring it."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    def ring(self) -> None:
        if self._loop in (None, running_loop()):
            self._rung.set()
        elif self._loop is not None:
            call_on(self._loop, self._rung.set)

    async def wait(self, seconds: float | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        timer = None if seconds is None else self._loop.call_later(seconds, self._rung.set)
        try:
            await self._rung.wait()
        finally:
            self._rung.clear()
            if timer is not None:
                timer.cancel()


class ThreadBell:
    """The same for a thread. It is a bare lock, which Ctrl-C cannot leave half changed."""

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has rung already.
            self._silent.release()

    def wait(self, seconds: float | None = None) -> None:
        self._silent.acquire(timeout=-1 if seconds is None else seconds)


class Line:
    """Those who wait for room in one lane, first come first served."""

    def __init__(self) -> None:
        self._waiting: collections.OrderedDict[Callable[[], None], None] = collections.OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @contextlib.contextmanager
    def joined(self, lane: Lane, ring: Callable[[], None], *, again: bool) -> Iterator[None]:
        """One who waits `again` was woken and beaten to the room, and keeps its turn."""
        run = RUNNING.get()
        try:
            self._waiting[ring] = None
            if again:
                with contextlib.suppress(KeyError):
                    self._waiting.move_to_end(ring, last=False)
            if run is not None:
                run.wants_room_in = lane
            yield
        finally:
            self._waiting.pop(ring, None)
            if run is not None:
                run.wants_room_in = None

    def wake(self, count: int) -> None:
        with contextlib.suppress(KeyError):
            for _ in range(count):
                self._waiting.popitem(last=False)[0]()
