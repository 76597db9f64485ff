"""The batcher for threaded code with no event loop."""

from __future__ import annotations

import atexit
import concurrent.futures
import math
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, Literal, Self, TypeVar, Unpack, overload

from carpool._core.durations import Duration, to_seconds
from carpool._core.signal import Signal
from carpool._native import Load
from carpool.batching._base import BaseBatcher, BatcherStats
from carpool.batching._endings import send_before_exit, watch_worker_process
from carpool.batching._room import LOOK_AGAIN_SECONDS, ThreadBell
from carpool.batching._settings import MAX_SIZE, Options, Results, Settings
from carpool.batching._stream import Stream, blocking_results
from carpool.batching._submitted import Submitted, wait
from carpool.batching._variables import BatchContexts
from carpool.batching._workers import INLINE, BlockingLane, InlineLane, ThreadLane

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# How long the interpreter's exit waits for all batchers together.
_EXIT_SECONDS = 5.0

_AFTER_FORK: weakref.WeakKeyDictionary[Any, weakref.WeakMethod[Any]] = weakref.WeakKeyDictionary()


class _Core(BaseBatcher[Any, Any]):
    """A batcher's state in one process. It has one lane with threads, made by the first load."""

    def __init__(
        self, run: Callable[[list[Any]], Any], settings: Settings, contexts: BatchContexts
    ) -> None:
        self._run = run
        self._set_up(settings, contexts)
        self._lane: ThreadLane | None = None
        self._once = threading.RLock()

    def stream(
        self, bell: ThreadBell, ordered: bool, return_exceptions: bool, window: int | None
    ) -> Stream:
        return Stream(
            self._settings, self.lane, self.dispatch, bell, ordered, return_exceptions, window
        )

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
            with self._once:
                if self._closed and self._lane is not None:
                    self._lane.close()

    def flush(self) -> None:
        if self._lane is not None:
            self._lane.flush()

    def close(self, seconds: float) -> None:
        with self._once:
            self._closed = True
            if (lane := self._lane) is None:
                return
            lane.close()
        # A batch that closes its own batcher cannot wait for itself.
        if not self._is_reentered() and not lane.join(seconds):
            self._cancelled = True
            lane.cut_off()

    def reopen(self) -> None:
        with self._once:
            if self._closed and self._lane is not None:
                self._lane.reopen()
            self._closed = self._cancelled = False

    def forked(self) -> _Core:
        """A child has none of the threads, and the waiting items are the parent's to send."""
        core = _Core(self._run, self._settings, self._contexts)
        core._closed = self._closed
        return core

    def _start(self) -> ThreadLane:
        with self._once:
            if self._lane is None:
                self._lane = self._new_lane(ThreadLane, None, self._run)
                watch_worker_process(_send_at_exit)
            return self._lane


class ThreadBatcher(Generic[_Item, _Result]):
    """`Batcher` for threads: it takes the same arguments, and its loads block.

    `run` and `on_error` are plain functions, and `lock` a plain context manager. `run` is called on
    the batcher's own threads, so it is never part of a caller's transaction. There are
    `max_concurrency` of them (one by default), and more for loads made inside a batch. A thread
    cannot be cancelled, so `cancel_abandoned` only aborts the batch's signal.
    """

    def __init__(
        self,
        run: Callable[[list[_Item]], Results[_Result]],
        *,
        max_size: int = MAX_SIZE,
        max_wait: Duration = "auto",
        **options: Unpack[Options],
    ) -> None:
        settings = Settings(run, True, max_size=max_size, max_wait=max_wait, **options)
        self._core = _Core(run, settings, BatchContexts.here(settings.context, settings.carry))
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
        result: _Result = self._result(lane, lane.load(item, signal, None, False), seconds)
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
        future = Submitted(lane.load(item, signal, timeout, True))
        self._core.dispatch(lane)
        return future

    @overload
    def map(
        self,
        items: Iterable[_Item],
        *,
        ordered: bool = True,
        return_exceptions: Literal[False] = False,
        window: int | None = None,
    ) -> Generator[_Result, None, None]: ...
    @overload
    def map(
        self,
        items: Iterable[_Item],
        *,
        ordered: bool = True,
        return_exceptions: bool,
        window: int | None = None,
    ) -> Generator[_Result | BaseException, None, None]: ...
    def map(
        self,
        items: Iterable[_Item],
        *,
        ordered: bool = True,
        return_exceptions: bool = False,
        window: int | None = None,
    ) -> Generator[Any, None, None]:
        """`Batcher.map`, for a plain `for`. `items` is read in the thread that iterates, so no
        result comes while it waits for its next item.
        """
        bell = ThreadBell()
        stream = self._core.stream(bell, ordered, return_exceptions, window)
        return blocking_results(stream, bell, items)

    def put(self, item: _Item) -> None:
        """`Batcher.put`. It blocks only while there is no room."""
        lane, again = self._core.lane(), False
        while not lane.offer(item):
            bell = ThreadBell()
            with lane.awaiting_room(bell.ring, again=again):
                bell.wait(LOOK_AGAIN_SECONDS)
            lane, again = self._core.lane(), True
        self._core.dispatch(lane)

    def flush(self) -> None:
        """Send what is waiting, without waiting for `max_wait`."""
        self._core.flush()

    def stats(self) -> BatcherStats:
        """A snapshot of the counts."""
        return self._core.stats()

    def close(self, *, timeout: Duration | None = None) -> None:
        """Send what is waiting and wait for every batch. Later loads raise `BatcherClosedError`,
        until `with` opens the batcher again.

        After `timeout`, in real time, whatever is unanswered fails with `BatcherClosedError`. A
        bulk call that is running then is left to its thread.
        """
        self._core.close(math.inf if timeout is None else to_seconds(timeout, "timeout"))

    def __enter__(self) -> Self:
        self._core.reopen()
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
    send_before_exit(_EXIT_SECONDS)


def _after_fork() -> None:
    for method in list(_AFTER_FORK.values()):
        if (start_afresh := method()) is not None:
            start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
