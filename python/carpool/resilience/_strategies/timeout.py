"""Give up on a call at a deadline."""

from __future__ import annotations

import functools
from asyncio import CancelledError, Task, get_running_loop
from typing import Any

from carpool._core.context import set_ambient
from carpool._core.durations import Duration, to_seconds
from carpool._native import running_loop
from carpool.resilience._cancellation import current_task, review, stems_from_cancellation
from carpool.resilience._errors import TimeoutRejectedError
from carpool.resilience._events import Event
from carpool.resilience._outcome import Failure
from carpool.resilience._strategy import CANCELLATIONS, Call, StrategyContext


class Timeout:
    """Cancels a call that takes longer than `duration`, and raises `TimeoutRejectedError`.

    Blocking code cannot be cancelled. Its context's signal aborts at the deadline, and if it
    succeeds all the same, its result is returned.
    """

    def __init__(self, duration: Duration) -> None:
        self._seconds = to_seconds(duration, "duration")
        self._expire = functools.partial(_expire, self._seconds)

    async def run(
        self, call: Call, context: StrategyContext, _branch: StrategyContext | None = None, /
    ) -> Any:
        # On a chain's shortcut, the context to time comes ready made.
        timed: Any = context._branch() if _branch is None else _branch
        clock = timed._clock
        if (timed if timed._root is None else timed._root)._blocking:
            timers = clock._thread_timers()
        else:
            if (loop := running_loop()) is None:
                loop = get_running_loop()  # raises
            timed._task = task = current_task(loop)
            timed._cancelling = 0 if task is None else task.cancelling()
            timers = clock._timers(loop)
        timed._expiry = None
        timed._deadline = deadline = clock.now() + self._seconds
        timer = timers.start_at(deadline, self._expire, timed)
        entered = set_ambient(timed)
        try:
            return await call(timed)
        except BaseException as error:
            if timed.blocking and timed._expiry is None and clock.now() >= deadline:
                # A socket that was given `remaining` races the timer thread, and may have won.
                if timers.stop(timer):
                    self._expire(timed)
                timed.signal.wait()
            if timed._expiry is not None and timed._expiry.explains(error, timed):
                if (source := timed._source()) is not None:
                    source.raise_if_aborted()
                if error is not timed._expiry.error:
                    raise timed._expiry.error.with_traceback(None) from error
            elif isinstance(error, CANCELLATIONS):
                timed._abandon()
            elif isinstance(error, Exception) and timed._task is not None:
                review(timed, error, timed._task, timed._cancelling)
            raise
        finally:
            timers.stop(timer)
            timed._end(entered)
            # The task's variables may lead back here, and must not keep the task alive.
            timed._task = None
            if timed._expiry is not None:
                timed._expiry.undo()
                context.emit(Event("timeout", self, outcome=Failure(timed._expiry.error)))


def _expire(seconds: float, timed: StrategyContext) -> None:
    if not timed._ended:
        error = TimeoutRejectedError(f"the call timed out after {seconds:g} s")
        timed._expiry = expiry = Expiry(error)
        expiry.cancel(timed)
        timed._give_up(error)


class Expiry:
    """A deadline that has passed, and the one cancellation that it is answerable for."""

    def __init__(self, error: TimeoutRejectedError) -> None:
        self.error = error
        self._cancelled: Task[Any] | None = None

    def cancel(self, timed: StrategyContext) -> None:
        task = timed._task
        if task is None:
            return
        if current_task(task.get_loop()) is task:
            # The call itself moved a fake clock. Cancelling a running task takes effect at its
            # next suspension, which may come after the call has returned.
            task.get_loop().call_soon(self.cancel, timed)
        elif task.cancel():
            self._cancelled = task

    def explains(self, error: BaseException, timed: StrategyContext) -> bool:
        """Whether the call's `error` is down to the deadline and to nobody else's cancellation.

        Any late failure is: it may come from a callback that closed a socket.
        """
        task = self._cancelled
        if task is None:
            return isinstance(error, Exception)
        if task.cancelling() > timed._cancelling + 1 and stems_from_cancellation(error):
            return False
        return isinstance(error, Exception | CancelledError)

    def undo(self) -> None:
        if self._cancelled is not None:
            self._cancelled.uncancel()
            self._cancelled = None
