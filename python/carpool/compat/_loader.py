"""What the two drop-in loaders share."""

from __future__ import annotations

import asyncio
import contextvars
import math
import sys
import weakref
from collections.abc import Awaitable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from carpool._core.options import wrong_type
from carpool._native import Batch, gather, running_loop
from carpool.batching._batcher import Batcher, LoopLane
from carpool.batching._errors import BatchResultError
from carpool.batching._settings import Settings, batch_context

_T = TypeVar("_T")

Lock = AbstractAsyncContextManager[Any]


class BaseLoader:
    """A subclass keeps one shared load for each key in its cache, and hands out followers.

    Users' subclasses were written for the originals, so what those lack has a `_carpool` name.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop | None, lock: Lock | None) -> None:
        self._loop = loop
        self._carpool = _LoaderBatcher(self, lock)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The running loop; failing that, the one that the loader was given."""
        return running_loop() or self._loop or asyncio.get_event_loop()

    @loop.setter
    def loop(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    async def aclose(self, *, cancel: bool = False) -> None:
        """Finish every load, or `cancel` them. Later loads raise `BatcherClosedError`."""
        await self._carpool.aclose(cancel=cancel)

    async def _carpool_fetch(self, keys: list[Any]) -> Any:
        raise NotImplementedError

    def _carpool_size(self) -> int | None:
        raise NotImplementedError

    def _carpool_failed(self, keys: Iterable[Any]) -> None:
        pass


def is_usable(cached: asyncio.Future[Any], loop: asyncio.AbstractEventLoop) -> bool:
    """A future that waits on another loop may never end, so its key is loaded again."""
    return not cached.cancelled() if cached.done() else cached.get_loop() is loop


def own_future(cached: asyncio.Future[_T], loop: asyncio.AbstractEventLoop) -> asyncio.Future[_T]:
    """`follow`, for a cached future that is not a load: a primed one, or the user's own."""
    if not cached.done():
        return asyncio.shield(cached)
    if cached.get_loop() is loop:
        return cached
    # It belongs to an earlier loop, which `asyncio.gather` would refuse.
    error = cached.exception()
    return finished(loop, cached.result() if error is None else error, error is not None)


def finished(
    loop: asyncio.AbstractEventLoop, value: Any, failed: bool = False
) -> asyncio.Future[Any]:
    future = loop.create_future()
    (future.set_exception if failed else future.set_result)(value)
    return future


def gathered(futures: Iterable[Awaitable[_T]]) -> asyncio.Future[list[_T]]:
    every = tuple(futures)
    return gather(every) or asyncio.gather(*every)


def listed(values: Any) -> list[Any]:
    """The originals take any iterable. A mapping would give callers its keys, so it is refused."""
    if type(values) is list:
        return values
    if isinstance(values, Mapping) or not isinstance(values, Iterable):
        raise BatchResultError(
            "the load function must return an iterable of values in the order of its keys, "
            f"not {type(values).__name__}"
        )
    return list(values)


def _size_of(loader: BaseLoader) -> int:
    """Zero means no limit, as None does."""
    size = loader._carpool_size() or sys.maxsize
    try:
        return math.ceil(min(max(size, 1), sys.maxsize))
    except (TypeError, ValueError):
        raise wrong_type("max_batch_size", "a number or None", size) from None


class _LoaderLane(LoopLane):
    loader: BaseLoader

    def _expire_soon(self, batch: int) -> None:
        # The originals collect keys for two turns of the loop, and resolvers rely on it.
        self.loop.call_soon(super()._expire_soon, batch, context=contextvars.Context())

    def _pump(self) -> None:
        # As in the originals, keys are cut into batches only as they leave. Until then they can
        # be primed, and the size can change.
        try:
            self.resize(_size_of(self.loader))
        except TypeError as error:
            while (batch := self.take()) is not None:
                self._reject(batch, error)
        super()._pump()
        self.resize(sys.maxsize)

    def _reject(self, batch: Batch, error: BaseException) -> None:
        try:
            self.loader._carpool_failed(batch.items)
        finally:
            super()._reject(batch, error)


def _settings(lock: Lock | None) -> Settings:
    return Settings(False, max_size=sys.maxsize, max_wait=0, lock=lock)


# Loaders are made for every request, and most have no lock.
_UNLOCKED = _settings(None)


class _LoaderBatcher(Batcher[Any, Any]):
    """Has no `key`, since the cache deduplicates. Only a busy lane keeps the loader alive, so a
    request's loaders and their caches are freed with it, not by the garbage collector.
    """

    def __init__(self, loader: BaseLoader, lock: Lock | None) -> None:
        self._loader = weakref.ref(loader)
        self._settings = _UNLOCKED if lock is None else _settings(lock)
        self._context = batch_context()

    @property
    def _run(self) -> Any:  # type: ignore[override]
        return self._owner()._carpool_fetch

    def _owner(self) -> BaseLoader:
        loader = self._loader()
        assert loader is not None, "only the loader loads"
        return loader

    def _lane_for(self, loop: asyncio.AbstractEventLoop | None) -> LoopLane:
        loader = self._owner()
        if loop is None:
            # A loader may be given keys before its loop runs.
            loop = loader.loop
            if lanes := [lane for lane in self._lanes() if lane.loop is loop]:
                return lanes[0]  # type: ignore[no-any-return]
        lane = self._adopt(_LoaderLane(self, self._settings, loop, None))
        lane.loader = loader
        return lane
