"""Every public error. Each is also the built-in that a Python programmer would catch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from carpool.migrations import Status


def _rebuild(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    # TimeoutError brings OSError's layout, which only its own __new__ may allocate.
    error = (OSError if issubclass(kind, OSError) else kind).__new__(kind)
    error.args = args
    return error


class CarpoolError(Exception):
    """The base of every error that carpool defines."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Skips __init__, so a subclass survives pickling whatever arguments it takes.
        return _rebuild, (type(self), self.args), self.__dict__


class AbortedError(CarpoolError, RuntimeError):
    """The work was given up: the default reason of a `Signal`."""

    def __init__(self, message: str = "the work was aborted") -> None:
        super().__init__(message)


class BatchResultError(CarpoolError, ValueError, TypeError):
    """What the bulk call returned cannot be matched to its items."""


class MissingResultError(CarpoolError, KeyError):
    """The mapping that the bulk call returned has no entry for `key`."""

    def __init__(self, key: object) -> None:
        super().__init__(key)
        self.key = key

    def __str__(self) -> str:
        return (
            f"the batch returned no result for key {self.key!r}. "
            "Give the batcher a default= if that is expected."
        )


class QueueFullError(CarpoolError, RuntimeError):
    """A load was refused because the batcher is at `max_pending`."""


class BatcherClosedError(CarpoolError, RuntimeError):
    """A load was made after the batcher was closed."""


class BatchSizeExhaustedError(CarpoolError, RuntimeError):
    """A batch of one item failed, so there is nothing left to halve."""

    def __init__(self, metric: str | None = None) -> None:
        cause = "failed" if metric is None else f"crossed the {metric!r} limit"
        super().__init__(f"a batch of one item {cause}, and no batch is smaller")
        self.metric = metric


class RejectedError(CarpoolError, RuntimeError):
    """A strategy refused a call or gave up on it."""


class TimeoutRejectedError(RejectedError, TimeoutError):
    """The call ran past its `Timeout`."""


class _TryLaterError(RejectedError):
    def __init__(self, message: str = "", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class CircuitOpenError(_TryLaterError):
    """The circuit is open. `retry_after` is the seconds until it may let a call through."""


class RateLimitRejectedError(_TryLaterError):
    """The rate limit is spent. `retry_after` is the seconds until there are enough permits."""


class ConcurrencyRejectedError(RejectedError):
    """Every place is taken and the queue is full."""


class LimitExceededError(CarpoolError, RuntimeError):
    """A batch crossed the limit on `metric`. A migration retries it at half the size."""

    def __init__(self, metric: str | None = None, message: str | None = None) -> None:
        limit = "a limit" if metric is None else f"the {metric} limit"
        super().__init__(message or f"the batch crossed {limit}")
        self.metric = metric


class MigrationFailedError(CarpoolError, RuntimeError):
    """A migration stopped on an error. `key` is the row's, where one row is to blame."""

    def __init__(self, message: str, status: Status, key: object = None) -> None:
        super().__init__(message)
        self.status = status
        self.key = key


class MigrationIncompleteError(CarpoolError, RuntimeError):
    """A series stopped at a migration that was cancelled or is running elsewhere."""

    def __init__(self, message: str, statuses: list[Status]) -> None:
        super().__init__(message)
        self.statuses = statuses
