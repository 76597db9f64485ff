"""`@batched`: a bulk function, called one item at a time."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Iterable
from typing import Any, Protocol, Self, TypeVar, Unpack, overload

from carpool._core.durations import Duration
from carpool._core.options import function
from carpool.batching._base import BatcherStats
from carpool.batching._batcher import Batcher
from carpool.batching._settings import MAX_SIZE, AsyncResults, Options, Settings
from carpool.batching._variables import BatchContexts

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Self = TypeVar("_Self")
_Item_contra = TypeVar("_Item_contra", contravariant=True)
_Result_co = TypeVar("_Result_co", covariant=True)
_Self_contra = TypeVar("_Self_contra", contravariant=True)

# The signature and annotations of the function for one item are not the bulk function's.
_COPIED = ("__module__", "__name__", "__qualname__", "__doc__")


class BatchedFunction(Protocol[_Item_contra, _Result_co]):
    __name__: str

    def __call__(self, item: _Item_contra) -> Coroutine[Any, Any, _Result_co]: ...
    def stats(self) -> BatcherStats: ...
    def flush(self) -> None: ...
    def map(
        self,
        items: Iterable[_Item_contra] | AsyncIterable[_Item_contra],
        *,
        ordered: bool = True,
        return_exceptions: bool = False,
        window: int | None = None,
    ) -> AsyncGenerator[_Result_co, None]: ...
    async def put(self, item: _Item_contra) -> None: ...
    async def aclose(self, *, cancel: bool = False, timeout: Duration | None = None) -> None: ...


class BatchedMethod(Protocol[_Self_contra, _Item_contra, _Result_co]):
    def __call__(
        self, instance: _Self_contra, /, item: _Item_contra
    ) -> Coroutine[Any, Any, _Result_co]: ...
    @overload
    def __get__(self, instance: None, owner: type | None = None, /) -> Self: ...
    @overload
    def __get__(
        self, instance: object, owner: type | None = None, /
    ) -> BatchedFunction[_Item_contra, _Result_co]: ...


class _Decorator(Protocol):
    @overload
    def __call__(
        self, run: Callable[[list[_Item]], AsyncResults[_Result]], /
    ) -> BatchedFunction[_Item, _Result]: ...
    @overload
    def __call__(
        self, run: Callable[[_Self, list[_Item]], AsyncResults[_Result]], /
    ) -> BatchedMethod[_Self, _Item, _Result]: ...


@overload
def batched(
    run: Callable[[list[_Item]], AsyncResults[_Result]], /
) -> BatchedFunction[_Item, _Result]: ...
@overload
def batched(
    run: Callable[[_Self, list[_Item]], AsyncResults[_Result]], /
) -> BatchedMethod[_Self, _Item, _Result]: ...
@overload
def batched(
    *, max_size: int = MAX_SIZE, max_wait: Duration = "auto", **options: Unpack[Options]
) -> _Decorator: ...
def batched(
    run: Any = None,
    /,
    *,
    max_size: int = MAX_SIZE,
    max_wait: Duration = "auto",
    **options: Unpack[Options],
) -> Any:
    """Turn a function of a list of items into a coroutine function of one item.

    Use it bare, or with the arguments of `Batcher`. On a method, each instance has its own batcher.
    The function, or the bound method, has that batcher's `map`, `put`, `stats`, `flush` and
    `aclose`.
    """
    settings_for = functools.partial(Settings, max_size=max_size, max_wait=max_wait, **options)
    settings_for(list, False)  # A bad option is refused here, where it was written.

    def decorate(run: Any, /) -> Any:
        if isinstance(run, staticmethod):
            return staticmethod(decorate(run.__func__))
        if isinstance(run, classmethod):
            return _Method(run.__func__, settings_for(run.__func__, False), of_class=True)
        if _takes_self(function(run, "run")):
            return _Method(run, settings_for(run, False), of_class=False)
        return _function(run, Batcher(run, max_size=max_size, max_wait=max_wait, **options))

    return decorate if run is None else decorate(run)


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


def _name_after(run: object, *wrappers: object) -> None:
    for wrapper in wrappers:
        vars(wrapper).update(getattr(run, "__dict__", {}))
        vars(wrapper).pop("__wrapped__", None)
        for name in _COPIED:
            if hasattr(run, name):
                setattr(wrapper, name, getattr(run, name))


def _function(run: Callable[..., Any], batcher: Batcher[Any, Any]) -> Any:
    async def load(item: Any) -> Any:
        return await batcher.load(item)

    _name_after(run, load)
    for name in ("map", "put", "stats", "flush", "aclose"):
        setattr(load, name, getattr(batcher, name))
    return load


class _InstanceBatcher(Batcher[Any, Any]):
    """Only a busy lane holds the instance, so the batcher can be kept for as long as that lives."""

    def __init__(
        self,
        method: Callable[..., Any],
        instance: Callable[[], object],
        settings: Settings,
        contexts: BatchContexts,
    ) -> None:
        self._method, self._instance = method, instance
        self._set_up(settings, contexts)

    def _bulk(self) -> Callable[[list[Any]], Any]:
        return types.MethodType(self._method, self._instance())


class _Batchers:
    """One method's batchers. Nothing is stored on an instance, so it may be frozen or pickled."""

    def __init__(self, method: Callable[..., Any], settings: Settings) -> None:
        self._method, self._settings = method, settings
        self._contexts = BatchContexts.here(settings.context, settings.carry)
        self._kept: dict[int, _InstanceBatcher] = {}
        # Nothing tells when an instance with no `__weakref__` slot is freed. So its batcher holds
        # it, and lives only while it has loads.
        self._busy: weakref.WeakValueDictionary[int, _InstanceBatcher] = (
            weakref.WeakValueDictionary()
        )

    def of(self, instance: object) -> Batcher[Any, Any]:
        address, kept = id(instance), self._kept
        if (batcher := kept.get(address) or self._busy.get(address)) is not None:
            return batcher
        try:
            reference = weakref.ref(instance, lambda _: kept.pop(address, None))
        except TypeError:
            return self._busy.setdefault(address, self._make(lambda: instance))
        return kept.setdefault(address, self._make(reference))

    def kept_for(self, instance: object) -> Batcher[Any, Any]:
        batcher = self.of(instance)
        if id(instance) not in self._kept:
            raise TypeError(
                f"{self._settings.name} cannot keep counts or stay closed for a "
                f"{type(instance).__name__}: add '__weakref__' to the class's __slots__"
            )
        return batcher

    def _make(self, instance: Callable[[], object]) -> _InstanceBatcher:
        return _InstanceBatcher(self._method, instance, self._settings, self._contexts)


class _Method(functools.partial[Any]):
    """A `partial` of a coroutine function passes for one, and can be a descriptor too."""

    _batchers: _Batchers
    _of_class: bool

    def __new__(cls, run: Callable[..., Any], settings: Settings, *, of_class: bool) -> Self:
        batchers = _Batchers(run, settings)

        async def load(self: object, item: Any) -> Any:
            return await batchers.of(self).load(item)

        method = super().__new__(cls, load)
        _name_after(run, load, method)
        vars(method).update(_batchers=batchers, _of_class=of_class)
        return method

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self._of_class:
            instance = owner or type(instance)
        if instance is None:
            return self.func
        bound = _Bound(self.func)
        vars(bound).update(vars(self), _instance=instance)
        return types.MethodType(bound, instance)


class _Bound(functools.partial[Any]):
    """What a bound method calls, and so where it finds its attributes."""

    _batchers: _Batchers
    _instance: object

    def stats(self) -> BatcherStats:
        return self._batchers.kept_for(self._instance).stats()

    def flush(self) -> None:
        self._batchers.of(self._instance).flush()

    async def map(self, items: Any, **options: Any) -> AsyncGenerator[Any, None]:
        # A generator of its own, which keeps the instance alive as a batcher does not.
        stream = self._batchers.of(self._instance).map(items, **options)
        async with contextlib.aclosing(stream):
            async for result in stream:
                yield result

    async def put(self, item: Any) -> None:
        await self._batchers.of(self._instance).put(item)

    async def aclose(self, *, cancel: bool = False, timeout: Duration | None = None) -> None:
        await self._batchers.kept_for(self._instance).aclose(cancel=cancel, timeout=timeout)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bound) and other.func is self.func

    def __hash__(self) -> int:
        return hash(self.func)
