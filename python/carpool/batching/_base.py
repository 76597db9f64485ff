"""What `Batcher` and `ThreadBatcher` have in common above the native state machine."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from carpool._core.context import RUNNING
from carpool._native import BatcherCore
from carpool.batching import _forks
from carpool.batching._endings import BATCHERS
from carpool.batching._errors import BatcherClosedError
from carpool.batching._lane import BaseLane
from carpool.batching._nesting import reach
from carpool.batching._settings import Settings
from carpool.batching._variables import BatchContexts

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Lane = TypeVar("_Lane", bound=BaseLane)


@dataclasses.dataclass(frozen=True, slots=True)
class BatcherStats:
    """A batcher's counts so far, over all loops. Each item that is put, mapped or in a
    `load_many` is one load.
    """

    loads: int
    """The loads that were made."""
    batches: int
    """The batches that were sent, each once however often it was retried or split."""
    items: int
    """The items of those batches."""
    deduplicated: int
    """The loads that joined the slot of an equal key."""
    cancelled: int
    """The loads whose caller gave up, by cancellation, a signal or a `timeout`."""
    failed: int
    """The loads that were answered with an error, or refused."""
    pending: int
    """The loads that are unanswered now, waiting or running."""


class BaseBatcher(BatcherCore[_Item, _Result], Generic[_Item, _Result]):
    _run: Callable[[list[Any]], Any]
    _settings: Settings
    _contexts: BatchContexts
    _cancelled = False

    def _set_up(self, settings: Settings, contexts: BatchContexts) -> None:
        self._settings, self._contexts = settings, contexts
        self._inherit(contexts.inherited())
        BATCHERS[id(self)] = self

    @property
    def name(self) -> str:
        """What errors, logs, task names and metrics call this batcher."""
        return self._settings.name

    def stats(self) -> BatcherStats:
        """A snapshot of the counts."""
        lanes = self._own_lanes()
        for lane in lanes:
            lane.drop_if_stranded()
        return BatcherStats(*self._counts(), sum(lane.pending for lane in lanes))

    def _own_lanes(self) -> list[Any]:
        """In a forked child, the parent's lanes are the parent's to send."""
        return [lane for lane in self._lanes() if lane.generation == _forks.generation]

    def _disinherit(self) -> None:
        self._contexts.disinherit()
        self._inherit(self._contexts.inherited())

    def _new_lane(self, kind: type[_Lane], loop: Any, bulk: Callable[[list[Any]], Any]) -> _Lane:
        settings = self._settings
        timers = settings.clock.thread_timers() if loop is None else settings.clock.timers(loop)
        return self._adopt(
            kind(self, settings.native, loop, timers, settings, bulk, self._contexts)
        )

    def _is_reentered(self) -> bool:
        """Whether this code runs in one of this batcher's batches, or in one that they wait for."""
        here = RUNNING.get()
        runs = (run for lane in self._own_lanes() for run in lane.runs.copy().values())
        return here is not None and here in reach(runs, set())

    def _check_open(self) -> None:
        """Closing sends what was accepted, so its batches may still load what they need."""
        if self._cancelled or not self._is_reentered():
            raise BatcherClosedError(
                f"the batcher {self.name!r} is closed, and takes no more loads"
            )
