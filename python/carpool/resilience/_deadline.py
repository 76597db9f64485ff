"""A deadline that passes, and how to tell its cancellation from somebody else's."""

from asyncio import CancelledError, Task, current_task
from typing import Any

from carpool.resilience._errors import TimeoutRejectedError


class Expiry:
    """A deadline that has passed, and the one cancellation that it is answerable for."""

    def __init__(self, error: TimeoutRejectedError, task: Task[Any] | None) -> None:
        self.error = error
        self._task = task
        self._cancelled = False

    def cancel(self) -> None:
        task = self._task
        if task is None:
            return
        if current_task(task.get_loop()) is task:
            # The call itself moved a fake clock. Cancelling a running task takes effect at its
            # next suspension, which may come after the call has returned.
            task.get_loop().call_soon(self.cancel)
        else:
            self._cancelled = task.cancel()

    def explains(self, error: BaseException, cancelling: int) -> bool:
        """Whether the call's `error` is down to the deadline and to nobody else's cancellation.

        Any late failure is: it may come from a callback that closed a socket. `cancelling` is the
        task's count of cancellations that are no concern of this call.
        """
        if self._task is None or not self._cancelled:
            return isinstance(error, Exception)
        if self._task.cancelling() > cancelling + 1 and stems_from_cancellation(error):
            return False
        return isinstance(error, Exception | CancelledError)

    def undo(self) -> None:
        if self._task is not None and self._cancelled:
            self._task.uncancel()
        self._task = None


def stems_from_cancellation(error: BaseException | None) -> bool:
    """Whether `error` arose while a CancelledError was on its way out."""
    seen = set()
    # A TimeoutError is where some timeout took its own cancellation back.
    while error is not None and not isinstance(error, TimeoutError) and id(error) not in seen:
        if isinstance(error, CancelledError):
            return True
        if isinstance(error, BaseExceptionGroup):
            return all(map(stems_from_cancellation, error.exceptions))
        seen.add(id(error))
        error = error.__context__
    return False
