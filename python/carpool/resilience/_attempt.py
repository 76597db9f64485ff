"""Running in a frame: under its deadline, as the ambient context, and calling the function."""

import asyncio
import contextlib
import inspect
import threading
from asyncio import current_task, get_running_loop
from collections.abc import Awaitable, Callable
from contextvars import Token
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from carpool._core.clock import SYSTEM_CLOCK
from carpool._core.options import is_kind
from carpool._core.signal import AMBIENT
from carpool.resilience._deadline import Expiry, stems_from_cancellation
from carpool.resilience._errors import (
    Misuse,
    NotRepeatableError,
    Stopped,
    needs_a_loop,
    needs_a_stream,
)
from carpool.resilience._execution import Invocation
from carpool.resilience._frame import CANCELLATIONS, Frame
from carpool.resilience._outcome import Failure
from carpool.resilience._strategy import Event, Strategy

# Calling a method of an imported name binds it anew each time.
get_ambient, set_ambient, reset_ambient = AMBIENT.get, AMBIENT.set, AMBIENT.reset

_GENERATORS = frozenset([GeneratorType, AsyncGeneratorType])


class TimeLimit:
    """How long the work in a frame may take, and the strategy that says so."""

    def __init__(self, seconds: float, strategy: Strategy) -> None:
        self.seconds = seconds
        self.strategy = strategy

    def expire(self, frame: Frame) -> None:
        if frame.deadline is not None and not frame.ended and frame.is_live():
            frame.expiry = expiry = Expiry(self.seconds, frame.task)
            expiry.cancel()
            frame.give_up(expiry.error)

    def expire_blocking(self, frame: Frame) -> None:
        """The signal's callbacks are user code, so they stay off the thread of all the timers."""
        if frame.mode.clock is SYSTEM_CLOCK and frame.deadline is not None:
            thread = threading.Thread(
                target=self.expire, args=[frame], name="carpool-timeout", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # with no thread to be had, late beats never
                return thread.start()
        self.expire(frame)


async def run_in(
    frame: Frame, work: Callable[[Frame], Awaitable[Any]], limit: TimeLimit | None = None
) -> Any:
    """Await `work(frame)` with `frame` as the ambient context, and end the frame."""
    entered = enter(frame, limit)
    try:
        return await work(frame)
    except BaseException as error:
        review(frame, limit, error)
        raise
    finally:
        leave(frame, limit, entered)


def enter(frame: Frame, limit: TimeLimit | None) -> Token[Any]:
    mode = frame.mode
    if not mode.blocking:
        try:
            loop = get_running_loop()
        except RuntimeError:
            if limit is not None:
                raise  # only a deadline needs asyncio
        else:
            frame.task = task = current_task(loop)
            frame.cancelling = 0 if task is None else task.cancelling()
    if limit is not None:
        clock = mode.clock
        frame.deadline = deadline = clock.now() + limit.seconds
        if mode.blocking:
            frame.timers = timers = clock.thread_timers()
            frame.timer = timers.start_at(deadline, limit.expire_blocking, frame)
        else:
            frame.timers = timers = clock.timers(loop)
            frame.timer = timers.start_at(deadline, limit.expire, frame)
    return set_ambient(frame)


def leave(frame: Frame, limit: TimeLimit | None, entered: Token[Any]) -> None:
    if limit is not None:
        frame.timers.stop(frame.timer)
    frame.end()
    try:  # noqa: SIM105 - suppress() would cost more than the rest of this function
        reset_ambient(entered)
    except ValueError:
        pass  # An abandoned coroutine is closed in whichever context the collector runs in.
    if frame.expiry is not None and limit is not None:
        frame.expiry.undo()
        frame.emit(Event("timeout", limit.strategy, outcome=Failure(frame.expiry.error)))


def review(frame: Frame, limit: TimeLimit | None, error: BaseException) -> None:
    """The work raised `error`. Raise the timeout if that is the cause, or note a cancellation."""
    is_overdue = frame.deadline is not None and frame.now() >= frame.deadline
    if limit is not None and frame.blocking and is_overdue and frame.is_live():
        # A socket that was given `remaining` races the timer thread, and may have won.
        if frame.timers.stop(frame.timer):
            limit.expire(frame)
        frame.signal.wait()
    expiry, task = frame.expiry, frame.task
    if expiry is not None and expiry.explains(error, 0 if task is None else frame.cancelling):
        if (source := frame.source()) is not None:
            source.raise_if_aborted()
        frame.noted().record(expiry.error, "timeout")
        if error is not expiry.error:
            raise expiry.error.with_traceback(None) from error
    elif isinstance(error, CANCELLATIONS):
        frame.abandon()
    elif isinstance(error, Exception) and task and task.cancelling() > frame.cancelling:
        if stems_from_cancellation(error):
            # A failed clean-up took the CancelledError's place. Retrying would defeat the caller.
            frame.noted().interruption = error
            frame.abandon()
        elif not frame.is_aborted():
            # Before Python 3.13 a TaskGroup whose child fails leaves the count up. The timeouts
            # that are still running must not take that for somebody's cancellation.
            node = frame.parent
            while node is not None:
                if isinstance(node, Frame) and node.task is task:
                    node.cancelling = task.cancelling()
                node = node.parent


def invoke(frame: Frame) -> Awaitable[Any]:
    """Start the execution's next attempt. `frame` must be the ambient context."""
    root = frame if frame.root is None else frame.root
    call = root.invocation()
    number = root.calls
    if number:
        # Whether or not the strategy that repeats the call has looked.
        frame.raise_if_aborted()
        if not frame.repeatable:
            raise refusal(frame)
    root.calls = number + 1
    frame.number = number
    pump = frame.mode.pump
    return call_function(frame, call) if pump is None else pump(frame, call)


def invoke_in_branch(frame: Frame) -> Awaitable[Any]:
    return run_in(frame.branch(), invoke)


def refusal(frame: Frame) -> NotRepeatableError:
    error = NotRepeatableError("an earlier attempt may have taken effect, so no other is made")
    frame.noted().record(error, "rejection")
    return error


def call_function(frame: Frame, call: Invocation) -> Awaitable[Any]:
    fn, args, kwargs = call
    try:
        result = fn(*args, **kwargs) if kwargs else fn(*args)
    except StopIteration as stop:
        raise Stopped("the call raised StopIteration") from stop
    if type(result) is CoroutineType and not frame.mode.blocking:
        return result
    return as_awaitable(frame, fn, result)


def as_awaitable(frame: Frame, fn: object, result: object) -> Awaitable[Any]:
    """What to await for the value of `result`, which `fn` returned."""
    if not frame.mode.blocking:
        if inspect.isawaitable(result):
            return result
    elif type(result) is CoroutineType:
        result.close()
        raise Misuse(needs_a_loop(fn))
    elif asyncio.isfuture(result):
        raise Misuse(needs_a_loop(fn))
    if type(result) in _GENERATORS and not frame.streaming and is_generator_function(fn):
        raise Misuse(needs_a_stream(fn))
    return _ready(result)


def is_generator_function(fn: object) -> bool:
    return is_kind(inspect.isgeneratorfunction, fn) or is_kind(inspect.isasyncgenfunction, fn)


async def _ready(result: object) -> object:
    return result
