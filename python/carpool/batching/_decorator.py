"""`@batched`: a bulk function, called one item at a time."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar, Unpack, overload

from carpool._core.durations import Duration
from carpool._core.options import function
from carpool.batching._batcher import Batcher
from carpool.batching._settings import AsyncResults, Options, Settings, batch_context

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Self = TypeVar("_Self")


class _Decorator(Protocol):
    @overload
    def __call__(
        self, run: Callable[[list[_Item]], AsyncResults[_Result]], /
    ) -> Callable[[_Item], Coroutine[Any, Any, _Result]]: ...
    @overload
    def __call__(
        self, run: Callable[[_Self, list[_Item]], AsyncResults[_Result]], /
    ) -> Callable[[_Self, _Item], Coroutine[Any, Any, _Result]]: ...


def batched(*, max_size: int, max_wait: Duration, **options: Unpack[Options]) -> _Decorator:
    """Turn a function of a list of items into a coroutine function of one item.

    It takes the options of `Batcher`. On a method, each instance has its own batcher.
    """
    settings = Settings(False, max_size=max_size, max_wait=max_wait, **options)

    def decorate(run: Any, /) -> Any:
        if isinstance(run, staticmethod | classmethod):
            return type(run)(decorate(run.__func__))
        make = functools.partial(Batcher._of, settings=settings, context=batch_context())
        one = _method(run, make) if _takes_self(function(run, "run")) else _function(make(run))
        # Its signature and annotations stay its own: they are not the bulk function's.
        functools.update_wrapper(one, run, ("__module__", "__name__", "__qualname__", "__doc__"))
        del one.__wrapped__
        return one

    return decorate


def _takes_self(run: Callable[..., Any]) -> bool:
    signature = inspect.signature(run)
    for count in (1, 2):
        try:
            signature.bind(*[None] * count)
        except TypeError:
            continue
        return count == 2
    raise TypeError(
        f"@batched needs a function of (items) or a method of (self, items), not one of {signature}"
    )


def _function(batcher: Batcher[Any, Any]) -> Any:
    async def load(item: Any) -> Any:
        return await batcher.load(item)

    return load


def _method(run: Callable[..., Any], make: Callable[[Any], Batcher[Any, Any]]) -> Any:
    # An instance's batcher lives only while it has loads, and keeps the instance alive that long.
    # Nothing is stored on the instance, so it may be frozen, slotted, copied or pickled.
    batchers: weakref.WeakValueDictionary[int, Batcher[Any, Any]] = weakref.WeakValueDictionary()

    async def load(self: object, item: Any) -> Any:
        batcher = batchers.get(id(self))
        if batcher is None:
            batcher = batchers.setdefault(id(self), make(types.MethodType(run, self)))
        return await batcher.load(item)

    return load
