"""Calling the function, and making sense of how it ended."""

import asyncio
import contextlib
import inspect
import math
import threading
from collections.abc import Awaitable
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from carpool._core.signal import AMBIENT
from carpool.resilience._deadline import Expiry, stems_from_cancellation
from carpool.resilience._errors import (
    Misuse,
    Stopped,
    TimeoutRejectedError,
    needs_a_loop,
    needs_a_stream,
    sign,
)
from carpool.resilience._execution import Invocation
from carpool.resilience._frame import CANCELLATIONS, Frame
from carpool.resilience._outcome import Failure
from carpool.resilience._repeats import MARKS as MARKS
from carpool.resilience._strategy import Event, Strategy
from carpool.resilience._wrapped import wraps_kind

# Calling a method of an imported name binds it anew each time.
get_ambient, set_ambient, reset_ambient = AMBIENT.get, AMBIENT.set, AMBIENT.reset

_GENERATORS = frozenset([GeneratorType, AsyncGeneratorType])


class TimeLimit:
    """How long the work in a frame may take, and the strategy that says so."""

    def __init__(self, seconds: float, strategy: Strategy) -> None:
        self.seconds = seconds
        self.strategy = strategy
        self.on_timer = self._on_timer  # bound once

    def expire(self, frame: Frame) -> None:
        if frame.deadline is not None and not frame.ended and frame.is_live():
            error = TimeoutRejectedError(f"the call timed out after {self.seconds:g} s")
            sign(error, self.strategy, frame.mode.name)
            frame.expiry = expiry = Expiry(error, frame.task)
            expiry.cancel()
            frame.give_up(expiry.error)

    def _on_timer(self, frame: Frame) -> None:
        """The signal's callbacks are user code, so they stay off the thread of all the timers."""
        if frame.blocking and frame.mode.is_real_time and frame.deadline is not None:
            thread = threading.Thread(
                target=self.expire, args=[frame], name="carpool-timeout", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # with no thread to be had, late beats never
                return thread.start()
        self.expire(frame)

    def report(self, frame: Frame, expiry: Expiry) -> None:
        """The work has ended, after its deadline."""
        expiry.undo()
        frame.emit(Event("timeout", self.strategy, outcome=Failure(expiry.error)))


def review(frame: Frame, limit: TimeLimit | None, error: BaseException) -> None:
    """The work raised `error`. Raise the timeout if that is the cause, or note a cancellation."""
    if MARKS.is_on(error, (frame.root or frame).marks_before) and not frame.noted().vouched:
        frame.ban(math.inf)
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
            raise frame.refusal()
    root.calls = number + 1
    frame.number = number
    frame.start_call()
    pump = frame.mode.pump
    return call_function(frame, call) if pump is None else pump(frame, call)


def call_function(frame: Frame, call: Invocation) -> Awaitable[Any]:
    fn, args, kwargs = call
    try:
        result = fn(*args, **kwargs) if kwargs else fn(*args)
    except StopIteration as stop:
        raise Stopped("the call raised StopIteration") from stop
    return as_awaitable(frame, fn, result)


def as_awaitable(frame: Frame, fn: object, result: object) -> Awaitable[Any]:
    """What to await for the value of `result`, which `fn` returned."""
    if not frame.mode.blocking:
        if type(result) is CoroutineType or inspect.isawaitable(result):
            return result
    elif type(result) is CoroutineType:
        result.close()
        raise Misuse(needs_a_loop(fn))
    elif asyncio.isfuture(result):
        raise Misuse(needs_a_loop(fn))
    if type(result) in _GENERATORS and not frame.streaming and wraps_kind(is_generator, fn):
        raise Misuse(needs_a_stream(fn))
    return _ready(result)


def is_generator(fn: object) -> bool:
    return inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn)


async def _ready(result: object) -> object:
    return result
