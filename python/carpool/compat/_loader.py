"""What the two drop-in loaders share."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import math
import sys
import weakref
from collections.abc import Awaitable, ItemsView, Iterable, KeysView, Mapping, Sequence, Set
from contextlib import AbstractAsyncContextManager
from types import MethodType
from typing import Any, TypedDict, TypeVar

from carpool._core.clock import call_on
from carpool._core.durations import Duration
from carpool._core.options import wrong_type
from carpool._native import Batch, Load, answer_hits, gather, running_loop
from carpool.batching._batcher import Batcher
from carpool.batching._errors import BatchResultError
from carpool.batching._loop import LoopLane, pause
from carpool.batching._nesting import Run
from carpool.batching._settings import Follows, Settings
from carpool.batching._variables import BatchContexts
from carpool.resilience import Pipeline

_T = TypeVar("_T")

Lock = AbstractAsyncContextManager[Any]


class LoaderOptions(TypedDict, total=False):
    """What the drop-ins take, beside `lock`, and the originals do not."""

    max_wait: Duration
    pipeline: Pipeline | None
    name: str | None
    context: contextvars.Context | None
    cancel_abandoned: bool


class BaseLoader:
    """A subclass keeps one shared load for each key in its cache, and hands out followers.

    Users' subclasses were written for the originals, so what those lack has a `carpool` name.
    """

    _carpool: LoaderBatcher
    _loop: asyncio.AbstractEventLoop | None = None

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The running loop; failing that, the one that the loader was given."""
        return running_loop() or self._loop or asyncio.get_event_loop()

    @loop.setter
    def loop(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    async def aclose(self, *, cancel: bool = False, timeout: Duration | None = None) -> None:
        """Finish every load within `timeout`, or `cancel` them. Later ones are refused."""
        await self._carpool.aclose(cancel=cancel, timeout=timeout)


class LoaderLane(LoopLane):
    """A subclass says how its kind of loader fetches, sizes and fails."""

    loader: Any
    outlasts_callers = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # Cache hits are answered along with the misses beside them. If they resumed their callers
        # sooner, the next level of a query would come in two batches.
        self.hits: list[object] = []
        self._hits_of: dict[Run, list[object]] = {}

    @staticmethod
    async def fetch(loader: Any, keys: list[Any]) -> list[Any]:
        raise NotImplementedError

    def _max_batch_size(self) -> Any:
        raise NotImplementedError

    def _first_hit(self) -> None:
        # Misses are collected for two turns.
        call_on(self.loop, functools.partial(call_on, self.loop, self._answer_lone_hits))

    def _answer_lone_hits(self, _: object = None) -> None:
        if not self.hits:
            return
        if self.has_waiting:
            # Its batch will take the hits along, unless all its callers leave.
            self.waiting()[0][1].add_done_callback(self._answer_lone_hits)
        else:
            hits, self.hits = self.hits, []
            answer_hits(self, hits)

    def _enter(self, batch: Batch, place: list[Run]) -> Run:
        run = super()._enter(batch, place)
        if self.hits:
            self._hits_of[run], self.hits = self.hits, []
        return run

    def _leave(self, run: Run) -> None:
        super()._leave(run)
        if self._hits_of and (hits := self._hits_of.pop(run, None)):
            answer_hits(self, hits)

    def _context_of(self, run: Run | None) -> contextvars.Context:
        """As in the originals, a batch has the variables of the load that opened it."""
        context = None if run is None else run.parts[-1].origin()
        if context is None:
            context = self.opener
        return self.contexts.new(None) if context is None else context.copy()

    def _expire_soon(self, batch: int) -> None:
        # The originals collect keys for two turns of the loop, and resolvers rely on it. The
        # second turn is the first of the task that will run the batch.
        self.loop.call_soon(self._start_collecting, batch, context=contextvars.Context())

    def _start_collecting(self, batch: int) -> None:
        self._spawn(self._collect(batch), self._context_of(None))

    async def _collect(self, batch: int) -> None:
        try:
            await pause()
        except asyncio.CancelledError:
            self._tasks.discard(asyncio.current_task())
            for waiting in self.take_all():
                waiting.cancel()
            raise
        task = asyncio.current_task(self.loop)
        self._make_due(batch)
        if limited := self._max_batch_size():
            self._size_batches()
        run = self._claim()
        if limited:
            self._fill_places()
        if run is None:
            self._tasks.discard(task)
        else:
            run.handle = task
            await self._serve(run, paused=False)

    def _fill_places(self) -> None:
        self._size_batches()
        super()._fill_places()
        self.resize(sys.maxsize)

    def _size_batches(self) -> None:
        """As in the originals, keys are cut into batches only as they leave. Until then they can
        be primed, and the size can change. Zero means no limit, as None does.
        """
        if not (size := self._max_batch_size()):
            return
        try:
            self.resize(math.ceil(min(max(size, 1), sys.maxsize)))
        except (TypeError, ValueError):
            while (batch := self.take()) is not None:
                self._reject(batch, wrong_type("max_batch_size", "a number or None", size))


# Loaders are made for every request, and most have no options.
@functools.lru_cache(maxsize=1024)
def _usual_settings(name: str, cancel_abandoned: bool, follows: Follows) -> Settings:
    return _settings(None, follows, name=name, cancel_abandoned=cancel_abandoned)


def _settings(
    lock: Lock | None, follows: Follows, /, max_wait: Duration = 0, **options: Any
) -> Settings:
    if unknown := options.keys() - LoaderOptions.__annotations__:
        raise TypeError(f"DataLoader() got an unexpected keyword argument {min(unknown)!r}")
    return Settings(
        list, False, follows, max_size=sys.maxsize, max_wait=max_wait, lock=lock, **options
    )


class LoaderBatcher(Batcher[Any, Any]):
    """Has no `key`, since the cache deduplicates. Only a busy lane keeps the loader alive, so a
    request's loaders and their caches are freed with it, not by the garbage collector.
    """

    def __init__(
        self,
        loader: BaseLoader,
        kind: type[LoaderLane],
        name: str,
        cancel_abandoned: bool,
        lock: Lock | None,
        options: LoaderOptions,
        follows: Follows = "opener",
    ) -> None:
        self._loader = weakref.ref(loader)
        self._kind = kind
        if options or lock is not None:
            given: dict[str, Any] = {"cancel_abandoned": cancel_abandoned, **options}
            settings = _settings(lock, follows, **given | {"name": options.get("name") or name})
        else:
            settings = _usual_settings(name, cancel_abandoned, follows)
        self._settings = settings
        self._contexts = BatchContexts(settings.context, {})

    def holds(self, cached: object) -> bool:
        """Whether this is a load whose key has not left yet."""
        return isinstance(cached, Load) and any(lane.holds(cached) for lane in self._lanes())

    def waiting(self) -> list[tuple[Any, asyncio.Future[Any]]]:
        """Each key that has not left yet, with its load."""
        return [each for lane in self._lanes() for each in lane.waiting()]

    def _own_future(self, cached: asyncio.Future[_T]) -> asyncio.Future[_T] | None:
        """A caller's future of a cached one that is not a load: a primed one, or the user's own."""
        loop = self._owner().loop
        if not is_usable(cached, loop):
            return None
        if not cached.done():
            return asyncio.shield(cached)
        if cached.get_loop() is loop:
            return cached
        # It belongs to an earlier loop, which `asyncio.gather` would refuse.
        error = cached.exception()
        return finished(loop, cached.result() if error is None else error, error is not None)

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
        lane = self._new_lane(self._kind, loop, MethodType(self._kind.fetch, loader))
        lane.loader = loader
        return lane


def is_usable(cached: asyncio.Future[Any], loop: asyncio.AbstractEventLoop) -> bool:
    """A future that waits on another loop may never end, so its key is loaded again."""
    return not cached.cancelled() if cached.done() else cached.get_loop() is loop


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
    """The originals take any iterable. A mapping gives its keys, and a set any order."""
    if type(values) is list:
        return values
    is_ordered = isinstance(values, Sequence | KeysView | ItemsView)
    if (isinstance(values, Mapping | Set) and not is_ordered) or not isinstance(values, Iterable):
        raise BatchResultError(
            "the load function must return an iterable of values in the order of its keys, "
            f"not {type(values).__name__}"
        )
    return list(values)
