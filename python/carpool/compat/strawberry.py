"""`strawberry.dataloader.DataLoader`, on `carpool.Batcher`. It does not need Strawberry."""

from __future__ import annotations

import abc
import asyncio
import sys
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar, Unpack

from carpool._native import identity, load_cached
from carpool.batching._settings import name_of
from carpool.compat._loader import (
    BaseLoader,
    LoaderBatcher,
    LoaderLane,
    LoaderOptions,
    Lock,
    finished,
    gathered,
    is_usable,
    listed,
)

__all__ = ["AbstractCache", "DataLoader", "DefaultCache"]

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class AbstractCache(abc.ABC, Generic[_Key, _Value]):
    """Where a loader keeps its futures. Subclasses of Strawberry's own work too."""

    @abc.abstractmethod
    def get(self, key: _Key) -> asyncio.Future[_Value] | None:
        """The future for `key`, or None."""

    @abc.abstractmethod
    def set(self, key: _Key, value: asyncio.Future[_Value]) -> None:
        """Keep the future for `key`."""

    @abc.abstractmethod
    def delete(self, key: _Key) -> None:
        """Forget `key`."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Forget every key."""


class DefaultCache(AbstractCache[_Key, _Value]):
    """A dictionary, by `cache_key_fn(key)`. Deleting a key that it lacks is a `KeyError`."""

    def __init__(self, cache_key_fn: Callable[[_Key], Hashable] | None = None) -> None:
        self.cache_key_fn: Callable[[_Key], Any] = cache_key_fn or identity
        self.cache_map: dict[Hashable, asyncio.Future[_Value]] = {}

    def get(self, key: _Key) -> asyncio.Future[_Value] | None:
        return self.cache_map.get(self.cache_key_fn(key))

    def set(self, key: _Key, value: asyncio.Future[_Value]) -> None:
        self.cache_map[self.cache_key_fn(key)] = value

    def delete(self, key: _Key) -> None:
        self.cache_map.pop(self.cache_key_fn(key))

    def clear(self) -> None:
        self.cache_map.clear()


class _AsMapping:
    """Any other cache, as native code asks for it."""

    def __init__(self, cache: AbstractCache[Any, Any]) -> None:
        self._cache = cache
        self.get = cache.get

    def __setitem__(self, key: object, value: asyncio.Future[Any]) -> None:
        self._cache.set(key, value)


class _Lane(LoaderLane):
    @staticmethod
    async def fetch(loader: Any, keys: list[Any]) -> list[Any]:
        count = len(keys)
        values = listed(await loader.load_fn(keys))
        # Code that catches Strawberry's error for this has imported it.
        if len(values) != count and (errors := sys.modules.get("strawberry.exceptions")):
            raise errors.WrongNumberOfResultsReturned(expected=count, received=len(values))
        return values

    def _max_batch_size(self) -> Any:
        return self.loader.max_batch_size


class DataLoader(BaseLoader, Generic[_Key, _Value]):
    """Batches and caches loads. Errors are cached too, until they are cleared.

    Beyond the original's arguments it takes `max_wait`, `pipeline`, `lock`, `name`, `context` and
    `cancel_abandoned`, which `carpool.Batcher` describes. Without `max_wait`, keys are collected
    for two turns of the loop. As in the original, a batch whose callers have all left is
    cancelled, unless `cancel_abandoned` is False.
    """

    cache: bool = False
    cache_map: AbstractCache[_Key, _Value]
    # Whether a load may be waiting that the cache has forgotten, and priming must search for.
    _carpool_cleared = False

    def __init__(
        self,
        load_fn: Callable[[list[_Key]], Awaitable[Sequence[_Value | BaseException]]],
        max_batch_size: int | None = None,
        cache: bool = True,
        loop: asyncio.AbstractEventLoop | None = None,
        cache_map: AbstractCache[_Key, _Value] | None = None,
        cache_key_fn: Callable[[_Key], Hashable] | None = None,
        *,
        lock: Lock | None = None,
        **options: Unpack[LoaderOptions],
    ) -> None:
        self._loop = loop
        self._carpool = LoaderBatcher(
            self,
            _Lane,
            name_of(load_fn),
            True,
            lock,
            options,
            "first" if max_batch_size else "opener",
        )
        self.load_fn = load_fn
        self.max_batch_size = max_batch_size
        self.cache = cache
        if cache:
            self.cache_map = DefaultCache(cache_key_fn) if cache_map is None else cache_map

    def load(self, key: _Key) -> Awaitable[_Value]:
        """A future of the value for `key`, from the cache or from the next batch."""
        if not self.cache:
            return self._carpool.load(key)
        cache = self.cache_map
        if type(cache) is DefaultCache:
            return load_cached(self._carpool, key, cache.cache_key_fn, cache.cache_map)
        return load_cached(self._carpool, key, identity, _AsMapping(cache))

    def load_many(self, keys: Iterable[_Key]) -> Awaitable[list[_Value]]:
        """A future of the values for `keys`, in the same order."""
        return gathered(map(self.load, keys))

    def clear(self, key: _Key) -> None:
        """Drop `key` from the cache."""
        self.clear_many([key])

    def clear_many(self, keys: Iterable[_Key]) -> None:
        """Drop each of `keys` from the cache."""
        self._carpool_cleared = True
        for key in keys if self.cache else ():
            self.cache_map.delete(key)

    def clear_all(self) -> None:
        """Empty the cache."""
        self._carpool_cleared = True
        if self.cache:
            self.cache_map.clear()

    def prime(self, key: _Key, value: _Value, force: bool = False) -> None:
        """`prime_many` for one key."""
        self.prime_many({key: value}, force)

    def prime_many(self, data: Mapping[_Key, _Value], force: bool = False) -> None:
        """Cache these values, over cached ones only with `force`. Loads of their keys that have
        not been sent yet are answered at once, and leave their batch.
        """
        answers: dict[asyncio.Future[_Value], _Value] = {}
        for key, value in data.items() if self.cache else ():
            cached = self.cache_map.get(key)
            # Of equal keys, the cache keeps the last if forced, and otherwise the first.
            if cached is not None and self._carpool.holds(cached):
                if force or cached not in answers:
                    answers[cached] = value
            elif force or cached is None or not is_usable(cached, self.loop):
                self.cache_map.set(key, finished(self.loop, value))
        for load, value in answers.items():
            load.set_result(value)
        if data and (self._carpool_cleared or not self.cache):
            self._carpool_answer_uncached(data, force)

    def _carpool_answer_uncached(self, data: Mapping[_Key, _Value], force: bool) -> None:
        waiting = self._carpool.waiting()
        if not waiting:
            self._carpool_cleared = False
            return
        cache_key = (self.cache and getattr(self.cache_map, "cache_key_fn", None)) or identity
        pairs = [(cache_key(key), value) for key, value in data.items()]
        primed = dict(pairs if force else reversed(pairs))
        for key, load in waiting:
            if cache_key(key) in primed:
                load.set_result(primed[cache_key(key)])
