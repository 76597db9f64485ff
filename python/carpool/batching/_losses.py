"""Tells `on_error`, or else the log, of the items that were put and not stored."""

from __future__ import annotations

import asyncio
import collections
import contextvars
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from carpool._core.errors import AbortedError
from carpool._native import running_loop
from carpool.batching._settings import Settings
from carpool.batching._variables import Carried

# Whether this code runs in an `on_error`, which must not wait for its own end.
TELLING = contextvars.ContextVar("carpool.on_error", default=False)
# An async `on_error` whose own loop is closed runs on the loop that noticed, which holds it weakly.
_ELSEWHERE: set[asyncio.Task[None]] = set()

_log = logging.getLogger("carpool")


class Loss(NamedTuple):
    items: list[Any]
    error: BaseException
    carried: Carried | None


class Losses:
    """Items are added one by one as their loads fail, and told together afterwards."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._new: collections.deque[tuple[Any, BaseException | None, Carried | None]] = (
            collections.deque()
        )
        self._being_told = 0
        self._taking = threading.RLock()

    def __len__(self) -> int:
        """The items that have not been told yet. They still take room, so they cannot pile up."""
        return len(self._new) + self._being_told

    def add(self, item: object, error: BaseException | None, carried: Carried | None) -> None:
        self._new.append((item, error, carried))

    def tell(self, context_for: Callable[[Carried | None], contextvars.Context]) -> None:
        """Tell them all in this thread, which has no loop of the batcher's to await on."""
        for loss in self._each():
            try:
                context = context_for(loss.carried)
                if inspect.isawaitable(telling := context.run(self._call, loss)):
                    context.run(self._await_elsewhere, telling, loss)
            except BaseException as error:
                self._log_failure(loss, error)

    async def tell_on_loop(
        self,
        context_for: Callable[[Carried | None], contextvars.Context],
        spawn: Callable[[Any, contextvars.Context], Awaitable[None]],
    ) -> None:
        for loss in self._each():
            context = context_for(loss.carried)
            try:
                if inspect.isawaitable(telling := context.run(self._call, loss)):
                    await spawn(self._await(telling, loss), context)
            except (Exception, asyncio.CancelledError) as error:
                self._log_failure(loss, error)

    def _each(self) -> Iterator[Loss]:
        while self._new:
            with self._taking:
                losses = self._take()[::-1]
            try:
                while losses:
                    yield losses[-1]
                    self._told(losses.pop())
            finally:
                for loss in losses:
                    self._log(loss)
                    self._told(loss)

    def _told(self, loss: Loss) -> None:
        with self._taking:
            self._being_told -= len(loss.items)

    def _take(self) -> list[Loss]:
        cancelled = AbortedError(
            f"the batcher {self._settings.name!r} was cancelled before it had stored this item"
        )
        losses: dict[object, Loss] = {}
        while self._new:
            item, error, carried = self._new[0]
            error = cancelled if error is None else error
            # The log gets one line for a batch whose items each have an error of their own.
            same = type(error) if self._settings.on_error is None else (id(error), carried)
            if (loss := losses.get(same)) is None:
                loss = losses[same] = Loss([], error, carried)
            loss.items.append(item)
            self._being_told += 1
            self._new.popleft()
        return list(losses.values())

    def _call(self, loss: Loss) -> object:
        if self._settings.on_error is None:
            self._log(loss)
            return None
        TELLING.set(True)
        return self._settings.on_error(loss.items.copy(), loss.error)

    async def _await(self, telling: Awaitable[object], loss: Loss) -> None:
        try:
            await telling
        except (Exception, asyncio.CancelledError) as error:
            self._log_failure(loss, error)

    def _await_elsewhere(self, telling: Awaitable[object], loss: Loss) -> None:
        if (loop := running_loop()) is not None:
            _ELSEWHERE.add(task := loop.create_task(self._await(telling, loss)))
            task.add_done_callback(_ELSEWHERE.discard)
            return
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(self._await(telling, loss))

    def _log(self, loss: Loss) -> None:
        _log.error(
            "the batcher %r did not store %d items that were put: %r",
            self._settings.name,
            len(loss.items),
            loss.error,
            exc_info=loss.error,
        )

    def _log_failure(self, loss: Loss, error: BaseException) -> None:
        _log.error("on_error of the batcher %r failed", self._settings.name, exc_info=error)
        self._log(loss)
