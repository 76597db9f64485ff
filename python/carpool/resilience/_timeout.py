"""Give up on a call at a deadline."""

from __future__ import annotations

from asyncio import CancelledError, Task, current_task, get_running_loop
from typing import Any

from carpool._context import AMBIENT
from carpool._durations import Duration, to_seconds
from carpool._errors import TimeoutRejectedError
from carpool.resilience._events import Event
from carpool.resilience._outcome import Failure
from carpool.resilience._strategy import CANCELLATIONS, Call, StrategyContext


class _Timed(StrategyContext):
    """The context of one call under a `Timeout`."""

    __slots__ = ("_expiry", "_task")

    _task: Task[Any] | None
    _expiry: _Expiry | None


class Timeout:
    """Cancels a call that takes longer than `duration`, and raises `TimeoutRejectedError`.

    Blocking code cannot be cancelled. Its context's signal aborts at the deadline, and if it
    succeeds all the same, its result is returned.
    """

    def __init__(self, duration: Duration) -> None:
        self._seconds = to_seconds(duration, "duration")

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        clock = context._clock
        if (context._root or context)._blocking:
            task = None
            timers = clock._thread_timers()
        else:
            loop = get_running_loop()
            task = current_task(loop)
            timers = clock._timers(loop)
        cancelling = 0 if task is None else task.cancelling()
        timed = context._branch(_Timed())
        timed._task = task
        timed._expiry = None
        timed._deadline = clock.now() + self._seconds
        timer = timers.start(self._seconds, self._expire, timed)
        entered = AMBIENT.set(timed)
        try:
            return await call(timed)
        except BaseException as error:
            if timed._expiry is not None and timed._expiry.explains(error, cancelling):
                context._raise_if_aborted()
                if error is not timed._expiry.error:
                    raise timed._expiry.error.with_traceback(None) from error
            if isinstance(error, CANCELLATIONS):
                timed._abandon()
            raise
        finally:
            timers.stop(timer)
            timed._end(entered)
            # The task's variables may lead back here, and must not keep the task alive.
            timed._task = None
            if timed._expiry is not None:
                timed._expiry.undo()
                context.emit(Event("timeout", self, outcome=Failure(timed._expiry.error)))

    def _expire(self, timed: _Timed) -> None:
        if not timed._ended:
            error = TimeoutRejectedError(f"the call timed out after {self._seconds:g} s")
            timed._expiry = expiry = _Expiry(error)
            expiry.cancel(timed)
            timed._give_up(error)


class _Expiry:
    """A deadline that has passed, and the one cancellation that it is answerable for."""

    def __init__(self, error: TimeoutRejectedError) -> None:
        self.error = error
        self._cancelled: Task[Any] | None = None

    def cancel(self, timed: _Timed) -> None:
        task = timed._task
        if task is None:
            return
        if current_task(task.get_loop()) is task:
            # The call itself moved a fake clock. Cancelling a running task takes effect at its
            # next suspension, which may come after the call has returned.
            task.get_loop().call_soon(self.cancel, timed)
        elif task.cancel():
            self._cancelled = task

    def explains(self, error: BaseException, cancelling: int) -> bool:
        """Whether the call's `error` is down to the deadline, given the task's earlier count of
        cancellations. Any late failure is: it may come from a callback that closed a socket.
        """
        if isinstance(error, CancelledError):
            return self._cancelled is not None and self._cancelled.cancelling() <= cancelling + 1
        return isinstance(error, Exception)

    def undo(self) -> None:
        if self._cancelled is not None:
            self._cancelled.uncancel()
            self._cancelled = None
