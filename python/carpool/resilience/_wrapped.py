"""A plain function that wraps an `async def`: it may pass the coroutine on, or run it itself."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from carpool._core.options import is_kind
from carpool._native import running_loop
from carpool.resilience._errors import NeedsLoopError


def wraps_kind(kind: Callable[[object], bool], fn: Any) -> bool:
    """`is_kind`, for `fn` or anything that it wraps."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if is_kind(kind, fn):
        return True
    return is_kind(kind, inspect.unwrap(fn, stop=functools.partial(is_kind, kind)))


class _GaveAwaitable(BaseException):
    """Ends a blocking execution, past its strategies."""


class _Trial:
    """Stands for `fn` in the one call that shows which kind it is."""

    def __init__(self, fn: Callable[..., Any], spare: Callable[[], None]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._spare = fn, spare
        self.was_called = self.has_returned = self.is_async = False
        self.unused: Any = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_async:
            result, self.unused = self.unused, None
            return self._fn(*args, **kwargs) if result is None else result
        self.was_called = True
        result = self._fn(*args, **kwargs)
        if inspect.isawaitable(result):
            self.is_async, self.unused = True, result
            self._spare()
            raise _GaveAwaitable
        self.has_returned = True
        return result

    # A `Cache` keeps results by function.
    def __eq__(self, other: object) -> bool:
        return self._fn == other

    def __hash__(self) -> int:
        return hash(self._fn)


def either_kind(
    fn: Callable[..., Any],
    execute: Callable[..., Awaitable[Any]],
    execute_sync: Callable[..., Any],
    spare: Callable[[], None],
) -> Callable[..., Any]:
    """Protect `fn` as what it turns out to be. On a loop, which it could not run, that is async."""
    is_async: bool | None = None

    async def go_on(trial: _Trial, args: Any, kwargs: Any) -> Any:
        try:
            return await execute(trial, *args, **kwargs)
        finally:
            if inspect.iscoroutine(trial.unused):
                trial.unused.close()

    def protected(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_async
        if is_async is False:
            return execute_sync(fn, *args, **kwargs)
        if is_async or running_loop() is not None:
            return execute(fn, *args, **kwargs)
        trial = _Trial(fn, spare)
        try:
            result = execute_sync(trial, *args, **kwargs)
        except _GaveAwaitable:
            is_async = True
            return go_on(trial, args, kwargs)
        except NeedsLoopError:
            if trial.was_called:
                raise
            return execute(fn, *args, **kwargs)  # a strategy serves only async calls
        if trial.has_returned:
            is_async = False
        return result

    return protected
