"""What `Batcher` and `ThreadBatcher` have in common above the native state machine."""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from carpool._native import BatcherCore
from carpool.batching._errors import BatcherClosedError
from carpool.batching._nesting import RUNNING
from carpool.batching._settings import Settings

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True, slots=True)
class BatcherStats:
    """A batcher's counts so far, over all loops. Each item of a `load_many` is one load."""

    loads: int
    batches: int
    items: int
    """The items that were sent, each once however often its batch was retried or split."""
    deduplicated: int
    """The loads that joined the slot of an equal key."""
    cancelled: int
    """The loads whose caller gave up."""
    failed: int
    """The loads that were answered with an error, or refused."""
    pending: int
    """The loads that are unanswered now, waiting or running."""


class BaseBatcher(BatcherCore[_Item, _Result], Generic[_Item, _Result]):
    _run: Callable[[list[Any]], Any]
    _settings: Settings
    _context: contextvars.Context
    _cancelled = False

    @classmethod
    def _of(
        cls, run: Callable[[list[Any]], Any], settings: Settings, context: contextvars.Context
    ) -> Self:
        """A batcher of options that have been checked already."""
        batcher = cls.__new__(cls)
        batcher._run, batcher._settings, batcher._context = run, settings, context
        return batcher

    def stats(self) -> BatcherStats:
        """A snapshot of the counts."""
        return BatcherStats(*self._counts(), sum(lane.pending for lane in self._lanes()))

    def _is_reentered(self) -> bool:
        """Whether this code runs in one of this batcher's batches, or in one that they wait for."""
        here = RUNNING.get()
        return here is not None and any(
            run.waits_for(here) for lane in self._lanes() for run in lane.runs.copy()
        )

    def _check_open(self) -> None:
        """Closing sends what was accepted, so its batches may still load what they need."""
        if self._cancelled or not self._is_reentered():
            raise BatcherClosedError("the batcher is closed, and takes no more loads")
