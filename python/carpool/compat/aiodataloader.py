"""`aiodataloader.DataLoader`, on `carpool.Batcher`."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Callable, Coroutine, Iterable, MutableMapping
from typing import Any, Generic, Self, TypeVar

from carpool._core.options import is_kind
from carpool._native import follow, identity
from carpool.compat._loader import (
    BaseLoader,
    Lock,
    finished,
    gathered,
    is_usable,
    listed,
    own_future,
)

__all__ = ["DataLoader"]

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

# Only asyncio's knows its own mark, which asgiref's `sync_to_async` and autospecs carry.
_is_async = (inspect if sys.version_info >= (3, 14) else asyncio).iscoroutinefunction


class DataLoader(BaseLoader, Generic[_Key, _Value]):
    """Batches and caches loads. A subclass may give any argument as an attribute or method.

    Unlike the original, each caller has its own future, so cancelling one leaves the others
    waiting. `lock` is an async context manager that is held around each batch.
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
    ) -> None:
        super().__init__(loop, lock)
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
        if not is_kind(_is_async, self.batch_load_fn):
            # The type that the original raises.
            raise AssertionError(
                f"batch_load_fn must be coroutine function (async def), not {self.batch_load_fn!r}"
            )
        self._cache = {} if cache_map is None else cache_map

    def load(self, key: _Key) -> asyncio.Future[_Value]:
        """A future of the value for `key`, from the cache or from the next batch."""
        if key is None:
            raise TypeError("load() must be called with a key, not None")
        if not self.cache:
            return self._carpool.load(key)
        cache_key = self.get_cache_key(key)
        cached = self._cache.get(cache_key)
        if cached is not None and (own := follow(cached)) is not None:
            return own
        if cached is not None and is_usable(cached, self.loop):
            return own_future(cached, self.loop)
        self._cache[cache_key] = shared = self._carpool._lead(key)
        return follow(shared) or shared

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

    async def _carpool_fetch(self, keys: list[Any]) -> list[Any]:
        return listed(await self.batch_load_fn(keys))

    def _carpool_size(self) -> int | None:
        return self.max_batch_size if self.batch else 1

    def _carpool_failed(self, keys: Iterable[Any]) -> None:
        """One key's error is cached. A whole batch's is not."""
        for key in keys:
            self.clear(key)
