"""Strategies, composed around a call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Sequence,
)
from typing import Any, ParamSpec, TypeVar, cast, overload

from carpool._core.clock import Clock, check_clock
from carpool._core.context import current_context
from carpool._core.options import function, is_kind, plain_function, wrong_type
from carpool._core.signal import obeyed_signal
from carpool.resilience._attempt import is_generator
from carpool.resilience._chain import Chain, drive
from carpool.resilience._errors import MisuseError, needs_a_loop, needs_a_stream, original
from carpool.resilience._frame import Frame
from carpool.resilience._outcome import Failure, Outcome, Success
from carpool.resilience._strategy import Event, Strategy, check_name, check_strategy
from carpool.resilience._stream import stream, stream_sync
from carpool.resilience._wrapped import either_kind, wraps_kind

_P = ParamSpec("_P")
_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])


class Pipeline:
    """Runs calls through `strategies`, the first outermost.

    It can be shared between tasks, threads and event loops, and used as a decorator. A breaker or
    a limit keeps its state in the strategy object, so pipelines that hold the same object share it.
    So do all its pickled copies in one process. Another process starts with fresh state.

    Args:
        strategies: The rules to apply, from the outside in.
        clock: A `carpool.testing.FakeClock`, for tests.
        on_event: Called with each `Event`. An error in it is logged to `carpool.resilience`, and
            changes nothing.
        name: Tells it from other pipelines, in events, errors, logs and metrics. Each strategy
            takes a `name` too.
    """

    __slots__ = ("__weakref__", "_chain", "_execute", "_execute_sync")

    def __init__(
        self,
        *strategies: Strategy,
        clock: Clock | None = None,
        on_event: Callable[[Event], object] | None = None,
        name: str | None = None,
    ) -> None:
        chain = Chain(
            tuple(map(check_strategy, strategies)),
            check_clock(clock),
            plain_function(on_event, "on_event"),
            check_name(name),
        )
        Pipeline.__setstate__(self, chain)

    @property
    def name(self) -> str | None:
        """The `name` that it was given."""
        return self._chain.name

    def __getstate__(self) -> Chain:
        return self._chain

    def __setstate__(self, chain: Chain) -> None:
        self._chain = chain
        self._execute = chain.protect(None, blocking=False)
        self._execute_sync = chain.protect(None, blocking=True)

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
        return await self._execute(fn, args, kwargs)

    def execute_sync(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """`execute` for blocking code. It waits in the calling thread, with no event loop."""
        self._check_blocking(fn)
        return cast("_T", drive(self._execute_sync, (fn, args, kwargs)))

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
            return Success(drive(self._execute_sync, (fn, args, kwargs)))
        except Exception as error:
            if _is_the_callers_own(error):
                raise
            return Failure(error)

    def stream(
        self,
        fn: Callable[_P, AsyncIterable[_T] | Awaitable[AsyncIterable[_T]]],
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> AsyncGenerator[_T, None]:
        """Iterate over `fn(*args, **kwargs)`, an async generator, under the strategies.

        Retries, hedges, timeouts and fallbacks apply until its first item, so no item is ever
        repeated. A fallback's value is the items to give instead. Limits and breakers hold until
        the stream ends or is closed, so use `contextlib.aclosing` if you may leave it early.
        `on_result` and `Cache` do not apply. The generator runs in a task of its own, and only
        when an item is asked for.
        """
        if not callable(fn):
            raise _not_a_function(fn)
        return stream(self._chain, (fn, args, kwargs))

    def stream_sync(
        self, fn: Callable[_P, Iterable[_T]], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Generator[_T, None, None]:
        """`stream` for a plain generator. It runs in the consumer's thread."""
        self._check_blocking(fn)
        return stream_sync(self._chain, (fn, args, kwargs))

    def __call__(self, fn: _F, /) -> _F:
        """Decorate a function or method, async or blocking, so that every call is an execution."""
        if isinstance(fn, staticmethod | classmethod):
            return cast("_F", type(fn)(self(fn.__func__)))
        function(fn, "the decorated object")
        if is_kind(is_generator, fn):
            raise needs_a_stream(fn)
        if is_kind(inspect.iscoroutinefunction, fn):
            return cast("_F", functools.wraps(fn)(self._chain.protect(fn, blocking=False)))
        if wraps_kind(inspect.iscoroutinefunction, fn):
            protected = either_kind(fn, self.execute, self.execute_sync, _take_back_call)
            return cast("_F", functools.wraps(fn)(protected))

        def blocking(*args: Any, **kwargs: Any) -> Any:
            return drive(self._execute_sync, (fn, args, kwargs))

        return cast("_F", functools.wraps(fn)(blocking))

    def __repr__(self) -> str:
        kinds = [type(strategy).__name__ for strategy in self._chain.strategies]
        return f"<Pipeline {kinds}>" if self.name is None else f"<Pipeline {self.name!r} {kinds}>"

    def _check_blocking(self, fn: object) -> None:
        if not callable(fn):
            raise _not_a_function(fn)
        if inspect.iscoroutinefunction(fn):
            raise needs_a_loop(fn)


def with_each(pipeline: Pipeline, strategy: Strategy) -> Pipeline:
    """A copy of `pipeline`, with `strategy` just inside each of its own."""
    chain = pipeline.__getstate__()
    woven = (each for own in chain.strategies for each in (own, strategy))
    return Pipeline(*woven, clock=chain.clock, on_event=chain.on_event, name=chain.name)


def strategies_of(pipeline: Pipeline) -> Sequence[Strategy]:
    return pipeline.__getstate__().strategies


def _take_back_call() -> None:
    cast("Frame", current_context()).take_back_call()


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
    signal = obeyed_signal()
    return isinstance(error, MisuseError) or (signal is not None and error is signal.reason)
