"""The two ends of a chain of strategies: opening an execution, and calling the user's function."""

import inspect
import math
from collections.abc import Callable
from types import CoroutineType
from typing import Any

from carpool._clock import Clock
from carpool._context import AMBIENT, Execution, live_ambient
from carpool._errors import CarpoolError
from carpool._signal import obeyed_signal
from carpool.resilience._events import Event
from carpool.resilience._strategy import CANCELLATIONS, StrategyContext


class NeedsLoopError(CarpoolError, TypeError):
    """A blocking call met something that only an event loop can run."""


class Misuse(BaseException):
    """Carries a `NeedsLoopError` past strategies that would retry or hide it."""


class Stopped(RuntimeError):
    """Stands in for its cause, a StopIteration, which cannot leave a coroutine."""


def original(error: Exception) -> Exception:
    """The error as the user's function raised it."""
    cause = error.__cause__
    return cause if type(error) is Stopped and isinstance(cause, StopIteration) else error


def needs_a_loop(fn: object) -> NeedsLoopError:
    name = getattr(fn, "__qualname__", None) or repr(fn)
    return NeedsLoopError(
        f"{name} is a coroutine function or returns a coroutine, which a blocking call cannot "
        "await. Use `await pipeline.execute(...)` or `await pipeline.settle(...)`."
    )


def open_execution(
    call: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]],
    clock: Clock,
    on_event: Callable[[Event], object] | None,
    blocking: bool,
) -> StrategyContext:
    """The root context of a new execution. Raises if the caller has already given up."""
    execution = Execution()
    execution.call = call
    execution.calls_made = 0
    execution.clock = clock
    execution.on_event = on_event
    execution.blocking = blocking
    execution.enclosing = None
    root = StrategyContext()
    root._execution = execution
    root._deadline = math.inf
    root._ended = False
    root._parent = root._attempt = root._reason = root._signal = root._obeyed = None
    ambient = AMBIENT.get()
    if ambient is not None:
        root._parent = ambient = live_ambient(ambient)
        execution.enclosing = enclosing = obeyed_signal(ambient)
        if enclosing is not None:
            enclosing.raise_if_aborted()
            if enclosing._sources:
                # A retired signal goes on following its sources only while it has a listener.
                root._make_signal()
    return root


async def invoke(
    context: StrategyContext,
    call: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None = None,
) -> Any:
    """Make the execution's next attempt, or else `call`, with `context` as the current one."""
    execution = context._execution
    if call is None:
        call = execution.call or context._call()
        context._attempt = execution.calls_made
        execution.calls_made += 1
    fn, args, kwargs = call
    token = AMBIENT.set(context)
    try:
        result = fn(*args, **kwargs)
        if type(result) is CoroutineType:
            if not execution.blocking:
                return await result
            result.close()
            raise Misuse(needs_a_loop(fn))
        if not execution.blocking and inspect.isawaitable(result):
            return await result
        return result
    except StopIteration as stop:
        raise Stopped("the call raised StopIteration") from stop
    finally:
        try:  # noqa: SIM105 - suppress() would cost every call more than the rest of this function
            AMBIENT.reset(token)
        except ValueError:
            pass  # An abandoned coroutine is closed in whichever context the collector runs in.


async def invoke_in_branch(
    context: StrategyContext,
    call: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None = None,
) -> Any:
    """`invoke`, where `context` may serve other attempts too."""
    branch = context._branch()
    try:
        return await invoke(branch, call)
    except CANCELLATIONS:
        branch._abandon()
        raise
    finally:
        branch._end()
