"""The errors of batchers and sizers."""

from carpool._core.errors import CarpoolError


class BatchResultError(CarpoolError, ValueError, TypeError):
    """What the bulk call returned cannot be matched to its items."""


class MissingResultError(CarpoolError, KeyError):
    """The mapping that the bulk call returned has no entry for `key`."""

    batcher: str | None = None

    def __init__(self, key: object, batcher: str | None = None) -> None:
        super().__init__(key)
        self.key = key
        self.batcher = batcher

    def __str__(self) -> str:
        batch = "the batch" if self.batcher is None else f"the batch of {self.batcher!r}"
        return (
            f"{batch} returned no result for key {self.key!r}. "
            "Give the batcher a default= if that is expected."
        )


class QueueFullError(CarpoolError, RuntimeError):
    """A load was refused because the batcher is at `max_pending`."""


class QueueTimeoutError(CarpoolError, TimeoutError):
    """A load was not sent within the batcher's `max_queue_time`, and never will be."""


class BatcherClosedError(CarpoolError, RuntimeError):
    """A load was made after the batcher was closed, or could not be sent before exit."""


class BatchSizeExhaustedError(CarpoolError, RuntimeError):
    """A batch of one item failed, so there is nothing left to halve."""

    def __init__(self, metric: str | None = None) -> None:
        cause = "failed" if metric is None else f"crossed the {metric!r} limit"
        super().__init__(f"a batch of one item {cause}, and no batch is smaller")
        self.metric = metric
