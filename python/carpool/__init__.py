"""carpool makes many small pieces of work travel together.

`Batcher` is here. See also `carpool.resilience`, `carpool.migrations` and `carpool.testing`.
"""

from carpool._context import ExecutionContext, current_context
from carpool._errors import (
    AbortedError,
    BatcherClosedError,
    BatchResultError,
    BatchSizeExhaustedError,
    CarpoolError,
    CircuitOpenError,
    ConcurrencyRejectedError,
    LimitExceededError,
    MigrationFailedError,
    MigrationIncompleteError,
    MissingResultError,
    QueueFullError,
    RateLimitRejectedError,
    RejectedError,
    TimeoutRejectedError,
)
from carpool._signal import Signal
from carpool.batching import (
    Batcher,
    BatcherStats,
    BatchSizer,
    Simulation,
    ThreadBatcher,
    batched,
    identity,
    simulate,
)

__all__ = [
    "AbortedError",
    "BatchResultError",
    "BatchSizeExhaustedError",
    "BatchSizer",
    "Batcher",
    "BatcherClosedError",
    "BatcherStats",
    "CarpoolError",
    "CircuitOpenError",
    "ConcurrencyRejectedError",
    "ExecutionContext",
    "LimitExceededError",
    "MigrationFailedError",
    "MigrationIncompleteError",
    "MissingResultError",
    "QueueFullError",
    "RateLimitRejectedError",
    "RejectedError",
    "Signal",
    "Simulation",
    "ThreadBatcher",
    "TimeoutRejectedError",
    "batched",
    "current_context",
    "identity",
    "simulate",
]
