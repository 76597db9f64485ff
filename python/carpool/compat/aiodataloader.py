"""`aiodataloader.DataLoader`, on `carpool.Batcher`."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Callable, Coroutine, Iterable, MutableMapping
from typing import Any, Generic, Self, TypeVar, Unpack

from carpool._core.options import is_kind
from carpool._native import Batch, identity, load_cached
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

__all__ = ["DataLoader"]

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

# Only asyncio's knows its own mark, which asgiref's `sync_to_async` and autospecs carry.
_is_async = (inspect if sys.version_info >= (3, 14) else asyncio).iscoroutinefunction


class _Lane(LoaderLane):
    @staticmethod
    async def fetch(loader: Any, keys: list[Any]) -> list[Any]:
        return listed(await loader.batch_load_fn(keys))

    def _max_batch_size(self) -> Any:
        return self.loader.max_batch_size if self.loader.batch else 1

    def _reject(self, batch: Batch, error: BaseException) -> None:
        """One key's error is cached. A whole batch's is not."""
        try:
            for key in batch.items():
                self.loader.clear(key)
        finally:
            super()._reject(batch, error)


class DataLoader(BaseLoader, Generic[_Key, _Value]):
    """Batches and caches loads. A subclass may give any argument as an attribute or method.

    Unlike the original, each caller has its own future, so cancelling one leaves the others
    waiting. Beyond the original's arguments it takes `max_wait`, `pipeline`, `lock`, `name`,
    `context` and `cancel_abandoned`, which `carpool.Batcher` describes. Without `max_wait`, keys
    are collected for two turns of the loop.
    """

    batch: bool = True
    max_batch_size: int | None = None
    cache: bool | None = True
    batch_load_fn: Callable[..., Coroutine[Any, Any, list[_Value]]]
    get_cache_key: Callable[..., Any]

    def __init__(
        self,
        batch_load_fn: Callable[[list[_Key]], Coroutine[Any, Any, list[_Value]]] | None = None,
        batch: bool | None = None,
        max_batch_size: int | None = None,
        cache: bool | None = None,
        get_cache_key: Callable[[_Key], Any] | None = None,
        cache_map: MutableMapping[Any, asyncio.Future[_Value]] | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
        *,
        lock: Lock | None = None,
        **options: Unpack[LoaderOptions],
    ) -> None:
        self._loop = loop
        if batch_load_fn is not None:
            self.batch_load_fn = batch_load_fn
        if batch is not None:
            self.batch = batch
        if max_batch_size is not None:
            self.max_batch_size = max_batch_size
        if cache is not None:
            self.cache = cache
        if get_cache_key is not None or not hasattr(self, "get_cache_key"):
            self.get_cache_key = get_cache_key or identity
        if not (_is_async(self.batch_load_fn) or is_kind(_is_async, self.batch_load_fn)):
            # The type that the original raises.
            raise AssertionError(
                f"batch_load_fn must be coroutine function (async def), not {self.batch_load_fn!r}"
            )
        name = type(self).__name__ if batch_load_fn is None else name_of(batch_load_fn)
        self._carpool = LoaderBatcher(self, _Lane, name, False, lock, options)
        self._cache = {} if cache_map is None else cache_map

    def load(self, key: _Key) -> asyncio.Future[_Value]:
        """A future of the value for `key`, from the cache or from the next batch."""
        if key is None:
            raise TypeError("load() must be called with a key, not None")
        if not self.cache:
            return self._carpool.load(key)
        return load_cached(self._carpool, key, self.get_cache_key, self._cache)

    def load_many(self, keys: Iterable[_Key]) -> asyncio.Future[list[_Value]]:
        """A future of the values for `keys`, in the same order."""
        if not isinstance(keys, Iterable):
            raise TypeError(f"load_many() must be called with an iterable of keys, not {keys!r}")
        return gathered(map(self.load, keys))

    def clear(self, key: _Key) -> Self:
        """Drop `key` from the cache, if it is there."""
        self._cache.pop(self.get_cache_key(key), None)
        return self

    def clear_all(self) -> Self:
        """Empty the cache."""
        self._cache.clear()
        return self

    def prime(self, key: _Key, value: _Value | Exception) -> Self:
        """Cache `value`, unless `key` is cached already. An exception makes its loads fail."""
        cache_key = self.get_cache_key(key)
        if cache_key not in self._cache or not is_usable(self._cache[cache_key], self.loop):
            self._cache[cache_key] = finished(self.loop, value, isinstance(value, Exception))
        return self
