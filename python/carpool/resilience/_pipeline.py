"""Strategies, composed around a call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, TypeVar, cast, overload

from carpool._core.clock import Clock, check_clock
from carpool._core.context import AMBIENT
from carpool._core.options import function, is_kind, plain_function, wrong_type
from carpool._core.signal import obeyed_signal
from carpool.resilience._chain import Chain
from carpool.resilience._events import Event
from carpool.resilience._invoke import NeedsLoopError, needs_a_loop, original
from carpool.resilience._outcome import Failure, Outcome, Success
from carpool.resilience._strategies.circuit_breaker import CircuitBreaker
from carpool.resilience._strategy import Strategy

_P = ParamSpec("_P")
_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])


class Pipeline:
    """Runs calls through `strategies`, the first outermost.

    It can be shared between tasks, threads and event loops, and used as a decorator.
    """

    __slots__ = ("__weakref__", "_chain", "_clock", "_on_event", "_strategies")

    def __init__(
        self,
        *strategies: Strategy,
        clock: Clock | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        self._strategies = tuple(map(check_strategy, strategies))
        self._clock = check_clock(clock)
        self._on_event = plain_function(on_event, "on_event")
        self._chain = Chain(self._strategies, self._clock, self._on_event)
        for strategy in strategies:
            if on_event is not None and isinstance(strategy, CircuitBreaker):
                strategy._join(self)

    @overload
    async def execute(
        self, fn: Callable[_P, Awaitable[_T]], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> _T: ...
    @overload
    async def execute(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T: ...
    async def execute(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn(*args, **kwargs)` under the strategies, and await it if it is awaitable."""
        if not callable(fn):
            raise _not_a_function(fn)
        return await self._chain.execute((fn, args, kwargs), False)

    def execute_sync(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """`execute` for blocking code. It waits in the calling thread, with no event loop."""
        self._check_blocking(fn)
        return cast("_T", self._chain.drive((fn, args, kwargs)))

    @overload
    async def settle(
        self, fn: Callable[_P, Awaitable[_T]], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Outcome[_T]: ...
    @overload
    async def settle(
        self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Outcome[_T]: ...
    async def settle(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Outcome[Any]:
        """`execute`, returning `Success(value)` or `Failure(error)`.

        Cancellation and the caller's own abort are neither, and are raised.
        """
        if not callable(fn):
            raise _not_a_function(fn)
        try:
            return Success(await self.execute(fn, *args, **kwargs))
        except Exception as error:
            if _is_the_callers_own(error):
                raise
            return Failure(original(error))

    def settle_sync(
        self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Outcome[_T]:
        """`settle` for blocking code."""
        self._check_blocking(fn)
        try:
            return Success(self._chain.drive((fn, args, kwargs)))
        except Exception as error:
            if _is_the_callers_own(error):
                raise
            return Failure(error)

    def __call__(self, fn: _F, /) -> _F:
        """Decorate a function or method, async or blocking, so that every call is an execution."""
        if isinstance(fn, staticmethod | classmethod):
            return cast("_F", type(fn)(self(fn.__func__)))
        function(fn, "the decorated object")
        if is_kind(inspect.isgeneratorfunction, fn) or is_kind(inspect.isasyncgenfunction, fn):
            raise TypeError(
                f"a pipeline cannot wrap the generator function {fn!r}: its body runs after the "
                "call has returned. Decorate the calls that it makes."
            )
        chain = self._chain
        if is_kind(inspect.iscoroutinefunction, fn):

            async def awaiting(*args: Any, **kwargs: Any) -> Any:
                return await chain.execute((fn, args, kwargs), False)

            return cast("_F", functools.wraps(fn)(awaiting))

        def blocking(*args: Any, **kwargs: Any) -> Any:
            return chain.drive((fn, args, kwargs))

        self._check_blocking(fn)
        return cast("_F", functools.wraps(fn)(blocking))

    def __repr__(self) -> str:
        return f"<Pipeline {[type(strategy).__name__ for strategy in self._strategies]}>"

    def _with_each(self, strategy: Strategy) -> Pipeline:
        """This pipeline, with `strategy` just inside each of its own."""
        woven = (each for own in self._strategies for each in (own, strategy))
        return Pipeline(*woven, clock=self._clock, on_event=self._on_event)

    def _check_blocking(self, fn: object) -> None:
        if not callable(fn):
            raise _not_a_function(fn)
        if inspect.iscoroutinefunction(fn):
            raise needs_a_loop(fn)


def check_strategy(strategy: Strategy) -> Strategy:
    if isinstance(strategy, type):
        raise TypeError(f"a strategy must be an instance: write {strategy.__name__}(...)")
    if isinstance(strategy, Pipeline):
        raise TypeError(
            "a Pipeline is not a strategy: nest it, as outer.execute(inner.execute, fn)"
        )
    if not callable(getattr(strategy, "run", None)):
        raise wrong_type("a strategy", "an object with `async def run(call, context)`", strategy)
    return strategy


def _not_a_function(fn: object) -> TypeError:
    if inspect.iscoroutine(fn):
        fn.close()
        return TypeError(
            "fn must be a function, so that it can be called again, not a coroutine: "
            f"write execute({fn.__name__}, ...), not execute({fn.__name__}(...))"
        )
    return wrong_type("fn", "callable", fn)


def _is_the_callers_own(error: Exception) -> bool:
    """Whether this is the caller's abort or mistake, and so no outcome of the call."""
    signal = obeyed_signal(AMBIENT.get())
    return isinstance(error, NeedsLoopError) or (signal is not None and error is signal.reason)
