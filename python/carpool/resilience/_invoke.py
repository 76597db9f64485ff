"""The inner end of a chain of strategies: calling the user's function."""

import asyncio
import inspect
from collections.abc import Awaitable
from types import CoroutineType
from typing import Any

from carpool._core.context import Invocation, set_ambient
from carpool._core.errors import CarpoolError
from carpool._native import running_loop
from carpool.resilience._cancellation import current_task, review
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
        f"{name} gives a coroutine or a future, which a blocking call cannot await. "
        "Use `await pipeline.execute(...)`, or decorate an `async def` function."
    )


def invoke(context: StrategyContext, instead: Invocation | None = None) -> Awaitable[Any]:
    """Start the execution's next attempt, or `instead`. `context` must be the ambient one."""
    root: Any = context if context._root is None else context._root
    if instead is None:
        fn, args, kwargs = root._invocation() if root._call is None else root._call
        attempt = root._attempt
        if attempt > 0:
            context._raise_if_aborted()  # whether or not the strategy that repeats it has looked
        root._attempt = attempt + 1
        context._attempt = attempt  # last, since the context may be its own root
    else:
        fn, args, kwargs = instead
    try:
        result = fn(*args, **kwargs) if kwargs else fn(*args)
    except StopIteration as stop:
        raise Stopped("the call raised StopIteration") from stop
    if not root._blocking:
        if type(result) is CoroutineType or inspect.isawaitable(result):
            return result
    elif type(result) is CoroutineType:
        result.close()
        raise Misuse(needs_a_loop(fn))
    elif asyncio.isfuture(result):
        raise Misuse(needs_a_loop(fn))
    return _ready(result)


async def _ready(result: object) -> object:
    return result


async def invoke_in_branch(
    context: StrategyContext,
    branch: StrategyContext | None = None,
    instead: Invocation | None = None,
) -> Any:
    """`invoke`, in a context of its own: `branch`, or a new one."""
    loop = running_loop()
    task = None if loop is None else current_task(loop)
    cancelling = 0 if task is None else task.cancelling()
    if branch is None:
        branch = context._branch()
    entered = set_ambient(branch)
    try:
        return await invoke(branch, instead)
    except CANCELLATIONS:
        branch._abandon()
        raise
    except Exception as error:
        if task is not None:
            review(branch, error, task, cancelling)
        raise
    finally:
        branch._end(entered)
