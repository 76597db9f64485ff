"""Many small loads, sent as one bulk call."""

from carpool._native import identity
from carpool.batching._base import BatcherStats
from carpool.batching._batcher import Batcher
from carpool.batching._decorator import batched
from carpool.batching._errors import (
    BatcherClosedError,
    BatchResultError,
    BatchSizeExhaustedError,
    MissingResultError,
    QueueFullError,
)
from carpool.batching._simulate import Simulation, simulate
from carpool.batching._sizer import BatchSizer
from carpool.batching._thread import ThreadBatcher

__all__ = [
    "BatchResultError",
    "BatchSizeExhaustedError",
    "BatchSizer",
    "Batcher",
    "BatcherClosedError",
    "BatcherStats",
    "MissingResultError",
    "QueueFullError",
    "Simulation",
    "ThreadBatcher",
    "batched",
    "identity",
    "simulate",
]
