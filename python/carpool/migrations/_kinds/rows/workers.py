"""Several tasks that work through one queue, and end together."""

import asyncio
import operator
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from carpool.migrations._model.errors import FatalError

# How long a function that was cancelled has to end, before it is left behind.
_CLEANUP_SECONDS = 1


class Workers:
    """Up to `width` tasks, each of which takes the next item as soon as its last has ended.

    One makes the items run in order. With many, those that one lookup wakes make the next wave.
    """

    def __init__(self, width: int, items: Iterator[Any]) -> None:
        self._width, self._items = width, items
        self.halted = False  # start no more items
        self.abandoned = False  # and take no result of those that are running
        self._over = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._escaped: list[BaseException] = []
        self._yielding = False
        self.running = 0

    @property
    def unstarted(self) -> int:
        return operator.length_hint(self._items)

    def abandon(self) -> None:
        self.halted = self.abandoned = True
        self._over.set()

    async def run(self, work: Callable[[], Awaitable[None]], *, will_wait: bool) -> None:
        """Without `will_wait`, one task has the items to itself until one of them does wait."""
        self._work = work
        try:
            self._recruit(self._width if will_wait else 1)
            self._recruit_on_wait()
            if self.running:
                await self._over.wait()
        finally:
            self.abandon()
            del self._work  # It leads back here, and would keep the rows until a collection.
            if self.running:
                for task in self._tasks:
                    task.cancel()
                await asyncio.wait(self._tasks, timeout=_CLEANUP_SECONDS)
        if self._escaped:
            raise self._escaped.pop()

    async def let_others_run(self) -> None:
        """Give the event loop a turn, which is no reason to start more tasks."""
        self._yielding = True
        await asyncio.sleep(0)
        self._yielding = False
        self._recruit_on_wait()

    def _recruit_on_wait(self) -> None:
        if self.running < self._width:
            asyncio.get_running_loop().call_soon(self._recruit, self._width)

    def _recruit(self, width: int) -> None:
        if not (self.halted or self._yielding):
            count = min(width - self.running, self.unstarted)
            self.running += count
            self._tasks += [asyncio.create_task(self._worker()) for _ in range(count)]

    async def _worker(self) -> None:
        try:
            if self.unstarted and not self.halted:
                await self._work()
        except BaseException as error:
            # Leaving a task, even KeyboardInterrupt would not reach the batch.
            if not self.abandoned:
                cancelled = isinstance(error, asyncio.CancelledError)
                self._escaped.append(FatalError.of(error) if cancelled else error)
                self.abandon()
        self.running -= 1
        if not self.running:
            self._over.set()
