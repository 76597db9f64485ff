"""Many small loads, sent as one bulk call."""

from carpool._native import Load, identity
from carpool.batching._base import BatcherStats
from carpool.batching._batcher import Batcher
from carpool.batching._decorator import batched
from carpool.batching._errors import (
    BatcherClosedError,
    BatchResultError,
    BatchSizeExhaustedError,
    MissingResultError,
    QueueFullError,
    QueueTimeoutError,
)
from carpool.batching._observers import BatchInfo, observe_batches
from carpool.batching._simulate import Simulation, simulate
from carpool.batching._sizer import BatchSizer
from carpool.batching._thread import ThreadBatcher

__all__ = [
    "BatchInfo",
    "BatchResultError",
    "BatchSizeExhaustedError",
    "BatchSizer",
    "Batcher",
    "BatcherClosedError",
    "BatcherStats",
    "Load",
    "MissingResultError",
    "QueueFullError",
    "QueueTimeoutError",
    "Simulation",
    "ThreadBatcher",
    "batched",
    "identity",
    "observe_batches",
    "simulate",
]
