"""The errors that strategies raise."""

from carpool._core.errors import CarpoolError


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
