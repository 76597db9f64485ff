"""carpool makes many small pieces of work travel together.

`Batcher` is here. See also `carpool.resilience`, `carpool.migrations` and `carpool.testing`.
"""

import typing as _typing

from carpool._core.context import ExecutionContext, current_context
from carpool._core.durations import Duration, to_seconds
from carpool._core.errors import AbortedError, CarpoolError
from carpool._core.exports import publish as _publish
from carpool._core.signal import Signal
from carpool.batching import (
    Batcher,
    BatcherClosedError,
    BatcherStats,
    BatchInfo,
    BatchResultError,
    BatchSizeExhaustedError,
    BatchSizer,
    Load,
    MissingResultError,
    QueueFullError,
    QueueTimeoutError,
    Simulation,
    ThreadBatcher,
    batched,
    identity,
    observe_batches,
    simulate,
)
from carpool.resilience import (
    CircuitOpenError,
    ConcurrencyRejectedError,
    RateLimitRejectedError,
    RejectedError,
    TimeoutRejectedError,
)

if _typing.TYPE_CHECKING:
    from carpool.migrations import (
        LimitExceededError,
        MigrationFailedError,
        MigrationIncompleteError,
    )
else:

    def __getattr__(name: str) -> object:
        # The migrations' errors are fetched on demand, so that a service does not import the rest.
        if name not in __all__:
            raise AttributeError(f"module 'carpool' has no attribute {name!r}")
        import carpool.migrations

        return getattr(carpool.migrations, name)


__all__ = [
    "AbortedError",
    "BatchInfo",
    "BatchResultError",
    "BatchSizeExhaustedError",
    "BatchSizer",
    "Batcher",
    "BatcherClosedError",
    "BatcherStats",
    "CarpoolError",
    "CircuitOpenError",
    "ConcurrencyRejectedError",
    "Duration",
    "ExecutionContext",
    "LimitExceededError",
    "Load",
    "MigrationFailedError",
    "MigrationIncompleteError",
    "MissingResultError",
    "QueueFullError",
    "QueueTimeoutError",
    "RateLimitRejectedError",
    "RejectedError",
    "Signal",
    "Simulation",
    "ThreadBatcher",
    "TimeoutRejectedError",
    "batched",
    "current_context",
    "identity",
    "observe_batches",
    "simulate",
    "to_seconds",
]

_publish(globals())
