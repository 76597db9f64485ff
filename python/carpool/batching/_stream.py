"""`map`: a source's items go to the batcher a batch's worth at a time, and no faster than their
results are read.
"""

from __future__ import annotations

import asyncio
import contextvars
import itertools
import sys
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Sequence
from typing import Any

from carpool._core.options import flag, whole_number
from carpool._native import Inbox, Load
from carpool.batching._lane import BaseLane
from carpool.batching._room import LOOK_AGAIN_SECONDS, LoopBell, ThreadBell
from carpool.batching._settings import Settings

_BATCHES_AHEAD = 4
# A `max_size` over this stands for no limit, and must not make the window endless.
_LARGEST_STEP = 100_000
# How many items are weighed before it is known how many make a batch.
_FIRST_WEIGHED = 8
# What a slow source has given by then is sent, and the results so far are handed out.
_READING_SECONDS = 0.05


class Stream:
    """The books of one `map`. Its items are loaded in the context where it was called."""

    def __init__(
        self,
        settings: Settings,
        lane: Callable[[], BaseLane],
        dispatch: Callable[[Any], None] | None,
        bell: LoopBell | ThreadBell,
        ordered: bool,
        return_exceptions: bool,
        window: int | None,
    ) -> None:
        self._settings, self._lane, self._dispatch, self._bell = settings, lane, dispatch, bell
        self._window = None if window is None else whole_number(window, "window")
        self._inbox = Inbox(
            flag(ordered, "ordered"), flag(return_exceptions, "return_exceptions"), bell.ring
        )
        self._context = contextvars.copy_context()
        # Items from the source that are not queued yet, and the lane that had no room for them.
        self.read: list[Any] = []
        self.full: BaseLane | None = None
        self._queued = self.handed_out = 0
        self._weight = 0.0
        self._loads: set[Load[None]] = set()
        self._stopped: Load[None] | None = None
        self._ended = self._left = False
        self._error: BaseException | None = None
        self.reader: object = None

    @property
    def step(self) -> int:
        """About as many items as make a batch now."""
        settings = self._settings
        size = min(settings.max_size, _LARGEST_STEP, self._window or sys.maxsize)
        if settings.sizer is not None:
            size = min(size, settings.sizer.size)
        if settings.max_weight is not None and self._window is None:
            if not self._queued:
                return min(size, _FIRST_WEIGHED)
            if self._weight * size > settings.max_weight * self._queued:
                size = int(settings.max_weight * self._queued / self._weight) + 1
        return min(size, settings.max_pending or size)

    def wanted(self) -> int:
        """How many items to read now: a whole step, or none."""
        settings, step, window = self._settings, self.step, self._window
        if window is None:
            window = step * max(_BATCHES_AHEAD, 2 * settings.places if settings.capped else 0)
            window = min(window, settings.max_pending or window)
        ahead = self._queued + len(self.read) - self.handed_out
        return step if ahead + step <= window and not self._ended else 0

    def pull(self, source: Iterable[Any], *, quick: bool) -> bool:
        """Read and queue until the window is full. Returns True if time ran out first."""
        end = time.monotonic() + _READING_SECONDS
        self.queue()
        while not self.read and (count := self.wanted()):
            read, late = self.read, False
            try:
                if quick:
                    read.extend(itertools.islice(source, count))
                else:
                    for item in itertools.islice(source, count):
                        read.append(item)
                        if late := time.monotonic() > end:
                            break
            except Exception as error:
                self.end(error)
            if len(read) < count and not late:
                self.end(None)
            self.queue()
            if late:
                return True
        return False

    def end(self, error: BaseException | None) -> None:
        """No more will be read. The error is raised after the results of what was."""
        if not self._ended:
            self._ended, self._error = True, error
            self._bell.ring()

    def queue(self) -> None:
        self.full = None
        if self.read and not self._left:
            try:
                self._context.run(self._queue)
            except Exception as error:  # The batcher is closed.
                self.read.clear()
                self._ended, self._error = True, error
                self._bell.ring()

    def _queue(self) -> None:
        lane = self._lane()
        most = sys.maxsize if self._settings.max_pending is None else lane.most_pending()
        items = self.read[: max(most - lane.pending, 0)]
        if items and (fed := lane.feed(items, self._inbox, self._queued, most)):
            load, weight = fed
            self._loads.add(load)
            del self.read[: len(items)]
            self._queued += len(items)
            self._weight += weight
            load.add_done_callback(self._answered)
            lane.send_if_full()
            if self._dispatch is not None:
                self._dispatch(lane)
        if self.read:
            self.full = lane

    def _answered(self, load: Load[None]) -> None:
        self._loads.discard(load)
        if load.cancelled() or load.exception() is not None:
            self._stopped = load
            self._bell.ring()

    def take(self) -> list[Any] | None:
        """The next results, which may be none so far; or None after the last."""
        if results := self._inbox.take(self.step):
            return results
        if self._stopped is not None:
            self._stopped.result()
        if not self._ended or self.read or self.handed_out < self._queued:
            return []
        if self._error is not None:
            raise self._error
        return None

    def withdraw(self, _: object = None) -> None:
        self._left = True
        for load in self._loads.copy():
            load.cancel()
        if self.full is not None:
            self.full.made_room()


def blocking_results(
    stream: Stream, bell: ThreadBell, items: Iterable[Any]
) -> Generator[Any, None, None]:
    def results(source: Iterable[Any]) -> Generator[Any, None, None]:
        try:
            while True:
                late = stream.pull(source, quick=isinstance(items, Sequence))
                if (ready := stream.take()) is None:
                    return
                if ready:
                    yield from ready
                    stream.handed_out += len(ready)
                elif stream.full is not None:
                    with stream.full.awaiting_room(bell.ring):
                        bell.wait(LOOK_AGAIN_SECONDS)
                elif not late:
                    bell.wait()
        finally:
            stream.withdraw()

    return results(iter(items))


def awaited_results(
    stream: Stream, bell: LoopBell, items: Iterable[Any] | AsyncIterable[Any]
) -> AsyncGenerator[Any, None]:
    async def results(source: Any) -> AsyncGenerator[Any, None]:
        feeder, moved = None, asyncio.Event()
        try:
            if isinstance(items, AsyncIterable):
                feeder = asyncio.create_task(_feed(stream, bell, source, moved))
            while True:
                if feeder is None:
                    late = stream.pull(source, quick=isinstance(items, Sequence))
                else:
                    late = False
                    stream.queue()
                if (ready := stream.take()) is None:
                    return
                if ready:
                    for result in ready:
                        yield result
                    stream.handed_out += len(ready)
                    moved.set()
                elif stream.full is not None:
                    with stream.full.awaiting_room(bell.ring) as seconds:
                        await bell.wait(seconds)
                else:
                    await (asyncio.sleep(0) if late else bell.wait())
        finally:
            stream.withdraw()
            if feeder is not None and feeder.cancel():
                await asyncio.wait([feeder])

    generator = results(items if isinstance(items, AsyncIterable) else iter(items))
    # After a `break`, asyncio closes the generator only some turns later, and batches would leave.
    stream.reader = weakref.ref(generator, stream.withdraw)
    return generator


async def _feed(
    stream: Stream, bell: LoopBell, source: AsyncIterable[Any], moved: asyncio.Event
) -> None:
    """Reads in a task of its own, so that a source that waits holds no result back."""

    def queue() -> None:
        stream.queue()
        if stream.full is not None:
            bell.ring()

    loop, read, wanted = asyncio.get_running_loop(), stream.read, stream.wanted()
    try:
        async for item in source:
            if not read:
                loop.call_soon(queue)  # which is as soon as the source waits
            read.append(item)
            if not (wanted := wanted - 1):
                queue()
                while not (wanted := stream.wanted()):
                    moved.clear()
                    await moved.wait()
    except BaseException as error:
        stream.end(error)
        if not isinstance(error, Exception):
            raise
    else:
        stream.end(None)
