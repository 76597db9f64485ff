"""The function that a batch's pipeline is given: one attempt at the bulk call."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from carpool._core.context import ExecutionContext, current_context
from carpool._native import Batch, reordered
from carpool.batching._buffers import detached
from carpool.batching._errors import stale
from carpool.batching._executor import Called, Deserted, Job
from carpool.batching._settings import Settings


class Attempts:
    """Call it with the batch's items. It notes what the lane must know once the pipeline ends."""

    # When the last attempt began.
    started: float | None = None
    reordered = False
    context: ExecutionContext | None = None

    def __init__(
        self,
        bulk: Callable[[list[Any]], Any],
        offload: Callable[[Job], Any],
        batch: Batch,
        settings: Settings,
    ) -> None:
        self._bulk, self._offload, self._batch, self._settings = bulk, offload, batch, settings
        # Events name the function.
        self.__name__ = self.__qualname__ = settings.name
        # Any strategy could start two attempts at once, and the lock guards what only one may use.
        self._turn = contextlib.nullcontext() if settings.lock is None else asyncio.Lock()

    def __call__(self, items: list[Any]) -> Any:
        return self._noted(self._start(items)) if self._settings.blocking else self._await(items)

    async def _await(self, items: list[Any]) -> Any:
        async with self._turn:
            called = self._start(items)
            return self._noted(await called if inspect.isawaitable(called) else called)

    def _start(self, items: list[Any]) -> Called | Awaitable[Called | None] | None:
        if self._settings.retry_items is not None:
            self.context = current_context()
        if self._settings.workers is not None:
            job = Job(self._bulk, functools.partial(self._board, items))
            return self._offload(job)  # type: ignore[no-any-return]
        if not (given := self._board(items).copy()):
            return None
        results = self._bulk(given)
        if not self._settings.blocking and inspect.isawaitable(results):
            return self._finish(results, items, given)
        return detached(results, kept=True), reordered(items, given)

    async def _finish(self, results: Awaitable[Any], items: list[Any], given: list[Any]) -> Called:
        return detached(await results, kept=True), reordered(items, given)

    def _noted(self, called: Any) -> Any:
        if called is None:
            raise Deserted
        self.reordered |= called[1]
        return called[0]

    def _board(self, items: list[Any]) -> list[Any]:
        """A strategy or the executor may have kept the batch waiting, while callers left."""
        batch, settings = self._batch, self._settings
        if not batch.sent:
            if settings.max_queue_time is not None:
                batch.shed(stale(settings.name, settings.max_queue_time))
            # In place, because later attempts are given this same list.
            items[:] = batch.send()
        self.started = settings.clock.now()
        return items
