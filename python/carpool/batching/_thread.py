"""The batcher for threaded code with no event loop."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextvars
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, Self, TypeVar, Unpack, overload

from carpool._core.durations import Duration, to_seconds
from carpool._core.signal import Signal
from carpool._native import Load
from carpool.batching._base import BaseBatcher, BatcherStats
from carpool.batching._errors import BatcherClosedError
from carpool.batching._settings import Options, Results, Settings
from carpool.batching._submitted import Submitted, wait
from carpool.batching._workers import INLINE, BlockingLane, InlineLane, ThreadLane

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# How long the interpreter's exit waits for all batchers together.
_EXIT_SECONDS = 5.0
_POLL_SECONDS = 0.001

_LANES: weakref.WeakSet[ThreadLane] = weakref.WeakSet()
_AFTER_FORK: weakref.WeakKeyDictionary[Any, weakref.WeakMethod[Any]] = weakref.WeakKeyDictionary()

_log = logging.getLogger("carpool")


class _Core(BaseBatcher[Any, Any]):
    """A batcher's state in one process. It has one lane with threads, made by the first load."""

    def __init__(
        self, run: Callable[[list[Any]], Any], settings: Settings, context: contextvars.Context
    ) -> None:
        self._run, self._settings, self._context = run, settings, context
        self._lane: ThreadLane | None = None
        self._once = threading.RLock()

    def lane(self) -> BlockingLane:
        """The lane for a new load, which must then be passed to `dispatch`."""
        if self._closed:
            self._check_open()
        if INLINE.get():
            return self._new_lane(InlineLane, None, self._run)
        return self._lane or self._start()

    def dispatch(self, lane: BlockingLane) -> None:
        if isinstance(lane, InlineLane):
            lane.drain()
        elif self._closed:
            # The load got in while the batcher was closing, and the threads may have ended.
            self.close(wait=False)

    def flush(self) -> None:
        if self._lane is not None:
            self._lane.flush()

    def close(self, *, wait: bool) -> None:
        self._close()
        if self._lane is not None:
            # A batch that closes its own batcher cannot wait for itself.
            self._lane.close(wait=wait and not self._is_reentered())

    def forked(self) -> _Core:
        """A child has none of the threads, and the waiting items are the parent's to send."""
        if self._settings.holders is not None:
            self._settings.holders.clear()
        core = _Core(self._run, self._settings, self._context)
        if self._closed:
            core.close(wait=False)
        return core

    def _start(self) -> ThreadLane:
        with self._once:
            if self._lane is None:
                lane = self._new_lane(ThreadLane, None, self._run)
                _LANES.add(lane)
                self._lane = lane
            return self._lane


class ThreadBatcher(Generic[_Item, _Result]):
    """`Batcher` for threads: it takes the same arguments, and its loads block.

    `run` is a plain function, and `lock` a plain context manager. `run` is called on the batcher's
    own threads, so it is never part of a caller's transaction. There are `max_concurrency` of them
    (one by default), and more for loads made inside a batch. With `max_wait=0` a batch leaves as
    soon as one is free. A thread cannot be cancelled, so `cancel_abandoned` only aborts the
    batch's signal.
    """

    def __init__(
        self,
        run: Callable[[list[_Item]], Results[_Result]],
        *,
        max_size: int,
        max_wait: Duration,
        **options: Unpack[Options],
    ) -> None:
        settings = Settings(run, True, max_size=max_size, max_wait=max_wait, **options)
        self._core = _Core(run, settings, settings.batch_context())
        _AFTER_FORK[self] = weakref.WeakMethod(self._start_afresh)

    @property
    def name(self) -> str:
        """What errors, logs, thread names and metrics call this batcher."""
        return self._core.name

    def load(
        self, item: _Item, *, signal: Signal | None = None, timeout: Duration | None = None
    ) -> _Result:
        """Queue `item` and block for its result.

        After `timeout`, in real time, the load gives up with `TimeoutRejectedError`.
        """
        seconds, lane = _patience(timeout), self._core.lane()
        result: _Result = self._result(lane, lane.load(item, signal, None), seconds)
        return result

    @overload
    def load_many(
        self,
        items: Iterable[_Item],
        *,
        signal: Signal | None = None,
        timeout: Duration | None = None,
        return_exceptions: Literal[False] = False,
    ) -> list[_Result]: ...
    @overload
    def load_many(
        self,
        items: Iterable[_Item],
        *,
        signal: Signal | None = None,
        timeout: Duration | None = None,
        return_exceptions: bool,
    ) -> list[_Result | BaseException]: ...
    def load_many(
        self,
        items: Iterable[_Item],
        *,
        signal: Signal | None = None,
        timeout: Duration | None = None,
        return_exceptions: bool = False,
    ) -> Any:
        """Queue all of `items` and block for their results, in the same order."""
        seconds, lane = _patience(timeout), self._core.lane()
        return self._result(lane, lane.load_many(items, signal, return_exceptions), seconds)

    def submit(
        self, item: _Item, *, signal: Signal | None = None, timeout: Duration | None = None
    ) -> concurrent.futures.Future[_Result]:
        """Queue `item` and return at once. Cancelling the future gives the load up.

        After `timeout`, by the batcher's clock, the load gives up with `TimeoutRejectedError`.
        """
        lane = self._core.lane()
        future = Submitted(lane.load(item, signal, timeout))
        self._core.dispatch(lane)
        return future

    def flush(self) -> None:
        """Send what is waiting, without waiting for `max_wait`."""
        self._core.flush()

    def stats(self) -> BatcherStats:
        """A snapshot of the counts."""
        return self._core.stats()

    def close(self) -> None:
        """Send what is waiting and wait for every batch. Later loads raise `BatcherClosedError`."""
        self._core.close(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _result(self, lane: BlockingLane, load: Load[Any], seconds: float | None) -> Any:
        try:
            self._core.dispatch(lane)
            if not wait(load, seconds):
                lane.time_out(load, seconds or 0)
        except BaseException:
            load.cancel()
            raise
        return load.result()

    def _start_afresh(self) -> None:
        self._core = self._core.forked()


def _patience(timeout: Duration | None) -> float | None:
    return None if timeout is None else to_seconds(timeout, "timeout")


@atexit.register
def _send_at_exit() -> None:
    end = time.monotonic() + _EXIT_SECONDS
    # A batch may submit to another batcher, so a chain of them needs a round for each. There are
    # no more rounds than that, or daemon threads that go on loading would hold the exit up.
    for _ in range(len(_AFTER_FORK) + len(_LANES)):
        finished = {lane: lane.watch() for lane in list(_LANES)}
        while time.monotonic() < end and (
            busy := [lane for lane, is_finished in finished.items() if not is_finished()]
        ):
            for lane in busy:
                lane.flush()
            time.sleep(_POLL_SECONDS)
    for lane in list(_LANES):
        name = lane.settings.name
        error = BatcherClosedError(f"the process ended before {name!r} could send this load")
        if count := lane.drop_unsent(error):
            _log.error(
                "the batcher %r could not send %d items before exit, and dropped them. "
                "Call its close() first, which waits for them all.",
                name,
                count,
            )


def _after_fork() -> None:
    _LANES.clear()
    for method in list(_AFTER_FORK.values()):
        if (start_afresh := method()) is not None:
            start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
