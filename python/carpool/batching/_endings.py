"""What becomes of waiting items when a loop or the process ends: they are sent, or else told."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable
from typing import Any

from carpool.batching import _forks

# How long the end of a loop waits for its batches.
GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.001

# By `id`, since a subclass may define `__eq__`.
BATCHERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

_watched_in: int | None = None


def _lanes() -> list[Any]:
    batchers = [reference() for reference in BATCHERS.valuerefs()]
    return [lane for each in batchers if each is not None for lane in each._own_lanes()]  # noqa: SLF001


class SparedTask(asyncio.Task[None]):
    """`asyncio.run` cancels what is left while its loop stands still. This task asks instead."""

    on_shutdown: Callable[[SparedTask], object]

    def cancel(self, msg: Any = None) -> bool:
        loop = self.get_loop()
        if loop.is_running() or loop.is_closed() or self.done():
            return super().cancel(msg)
        # By the next turn, the callers that were cancelled along with it have left.
        loop.call_soon(self.on_shutdown, self)
        return True


def watch_loop(loop: asyncio.AbstractEventLoop) -> None:
    """A loop that shuts down closes its async generators, which is the one hook that it has."""
    if "_carpool_ending" not in loop.__dict__:
        ending = loop.__dict__["_carpool_ending"] = _until_shutdown()
        with contextlib.suppress(StopIteration):
            ending.asend(None).send(None)
        watch_worker_process(functools.partial(send_before_exit, GRACE_SECONDS))


async def _until_shutdown() -> AsyncGenerator[None, None]:
    try:
        yield
    finally:
        await _send_before_shutdown()


async def _send_before_shutdown() -> None:
    loop = asyncio.get_running_loop()
    end = loop.time() + GRACE_SECONDS
    # A batch may put items in another batcher.
    while lanes := [lane for lane in _lanes() if lane.loop is loop and lane.is_busy]:
        for lane in lanes:
            lane.flush()
        for lane in lanes:
            await lane.drain(max(end - loop.time(), 0), "its event loop ended", logged=True)
        if loop.time() >= end:
            return


def send_before_exit(seconds: float) -> None:
    end = time.monotonic() + seconds
    # A batch may submit to another batcher, so a chain of them needs a round for each. There are
    # no more rounds than that, or daemon threads that go on loading would hold the exit up.
    for _ in range(len(BATCHERS)):
        finished = {lane: lane.watch() for lane in _lanes() if lane.is_busy and lane.can_send}
        if not finished:
            break
        while time.monotonic() < end and (
            busy := [lane for lane, is_finished in finished.items() if not is_finished()]
        ):
            for lane in busy:
                lane.send_now()
            time.sleep(_POLL_SECONDS)
    for lane in _lanes():
        lane.drop("exit", logged=True)
        lane.tell_here()


def watch_worker_process(at_exit: Callable[[], object]) -> None:
    """A `multiprocessing` worker may end with no `atexit`, but it does wait for its threads."""
    global _watched_in
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None:
        return
    if _watched_in != _forks.generation:
        _watched_in = _forks.generation
        name = "carpool: exit"
        threading.Thread(target=_after_the_others, args=[at_exit], name=name, daemon=False).start()


def _after_the_others(at_exit: Callable[[], object]) -> None:
    this = threading.current_thread()
    threading.main_thread().join()
    while others := [
        each
        for each in threading.enumerate()
        if not each.daemon and each.is_alive() and each is not this
    ]:
        others[0].join()
    at_exit()
