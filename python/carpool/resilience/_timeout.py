"""Give up on a call at a deadline."""

from __future__ import annotations

from asyncio import CancelledError, Task, current_task, get_running_loop
from typing import Any

from carpool._durations import Duration, to_seconds
from carpool._errors import TimeoutRejectedError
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

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        execution = context._execution
        clock = execution.clock
        if execution.blocking:
            task = None
            timers = clock._thread_timers()
        else:
            loop = get_running_loop()
            task = current_task(loop)
            timers = clock._timers(loop)
        cancelling = 0 if task is None else task.cancelling()
        branch = context._branch()
        branch._deadline = clock.now() + self._seconds
        alarm = _Alarm()
        alarm.branch = branch
        alarm.task = task
        alarm.seconds = self._seconds
        timer = timers.start(self._seconds, _Alarm.ring, alarm)
        try:
            return await call(branch)
        except BaseException as error:
            if alarm.error is not None and alarm.explains(error, cancelling):
                context._raise_if_aborted()
                if error is not alarm.error:
                    raise alarm.error.with_traceback(None) from error
            if isinstance(error, CANCELLATIONS):
                branch._abandon()
            raise
        finally:
            timers.stop(timer)
            branch._end()
            if alarm.error is not None:
                if task is not None and alarm.cancelled:
                    task.uncancel()
                context.emit(Event("timeout", self, outcome=Failure(alarm.error)))


class _Alarm:
    """What the timer of one call does."""

    branch: StrategyContext
    task: Task[Any] | None
    seconds: float
    error: TimeoutRejectedError | None = None
    cancelled = False

    def ring(self) -> None:
        if self.branch._ended:
            return
        self.error = TimeoutRejectedError(f"the call timed out after {self.seconds:g} s")
        self.cancel()
        self.branch._give_up(self.error)

    def cancel(self) -> None:
        if self.task is None or self.branch._ended:
            return
        loop = self.task.get_loop()
        if current_task(loop) is self.task:
            # The call itself moved a fake clock. Cancelling a running task takes effect at its
            # next suspension, which may come after the call has returned.
            loop.call_soon(self.cancel)
        else:
            self.cancelled = self.task.cancel()

    def explains(self, error: BaseException, cancelling: int) -> bool:
        """Whether the call's `error` is down to the deadline, given the task's earlier count of
        cancellations. Any late failure is: it may come from a callback that closed a socket.
        """
        if isinstance(error, CancelledError) and self.task is not None:
            return self.cancelled and self.task.cancelling() <= cancelling + 1
        return isinstance(error, Exception)
