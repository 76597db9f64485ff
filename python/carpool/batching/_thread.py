"""The batcher for threaded code with no event loop."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextvars
import inspect
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, Self, TypeVar, Unpack, overload

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import function, is_kind
from carpool._core.signal import Signal
from carpool.batching._base import BaseBatcher, BatcherStats
from carpool.batching._settings import Options, Results, Settings, batch_context
from carpool.batching._workers import ThreadLane
from carpool.resilience._errors import TimeoutRejectedError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# How long the interpreter's exit waits for all batchers together.
_EXIT_SECONDS = 5.0

_BATCHERS: weakref.WeakSet[ThreadBatcher[Any, Any]] = weakref.WeakSet()
_LANES: weakref.WeakSet[ThreadLane] = weakref.WeakSet()


class _Core(BaseBatcher[Any, Any]):
    """A batcher's state in one process. It has one lane, made by the first load."""

    def __init__(
        self, run: Callable[[list[Any]], Any], settings: Settings, context: contextvars.Context
    ) -> None:
        self._run, self._settings, self._context = run, settings, context
        self._lane: ThreadLane | None = None
        self._once = threading.RLock()

    def _lane_for(self, _loop: object) -> ThreadLane:
        with self._once:
            if self._lane is None:
                timers = self._settings.clock.thread_timers() if self._settings.max_wait else None
                self._lane = self._adopt(ThreadLane(self, self._settings, None, timers))
                _LANES.add(self._lane)
            return self._lane


class _Submitted(concurrent.futures.Future[Any]):
    """Stays pending until it is answered, so that its caller can always give up."""

    def __init__(self, load: Any) -> None:
        super().__init__()
        self._load = load
        load.add_done_callback(self._settle)

    def cancel(self) -> bool:
        cancelled = super().cancel()
        if cancelled:
            self._load.cancel()
        return cancelled

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        # Raised by the load, a shared error's traceback does not grow with each caller.
        return self._load.result()

    def _settle(self, load: Any) -> None:
        if self.set_running_or_notify_cancel():
            if (error := load.exception()) is None:
                self.set_result(load.result())
            else:
                self.set_exception(error)


class ThreadBatcher(Generic[_Item, _Result]):
    """`Batcher` for threads: it takes the same options, and its loads block.

    `run` is a plain function. It is called on the batcher's own threads, of which there are
    `max_concurrency` (one by default), and `lock` is a plain context manager. With `max_wait=0` a
    batch leaves as soon as one of those threads is free.
    """

    def __init__(
        self,
        run: Callable[[list[_Item]], Results[_Result]],
        *,
        max_size: int,
        max_wait: Duration,
        **options: Unpack[Options],
    ) -> None:
        if is_kind(inspect.iscoroutinefunction, function(run, "run")):
            raise TypeError("run must be a plain function; for `async def`, use carpool.Batcher")
        settings = Settings(True, max_size=max_size, max_wait=max_wait, **options)
        self._core = _Core(run, settings, batch_context())
        self._closed = False
        _BATCHERS.add(self)

    def load(
        self, item: _Item, *, signal: Signal | None = None, timeout: Duration | None = None
    ) -> _Result:
        """Queue `item` and block for its result. After `timeout`, give up with `TimeoutError`."""
        seconds = _patience(timeout)
        result: _Result = _wait(self._core.load(item, signal=signal), seconds)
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
        seconds = _patience(timeout)
        load = self._core.load_many(items, signal=signal, return_exceptions=return_exceptions)
        return _wait(load, seconds)

    def submit(
        self, item: _Item, *, signal: Signal | None = None
    ) -> concurrent.futures.Future[_Result]:
        """Queue `item` and return at once. Cancelling the future gives the load up."""
        return _Submitted(self._core.load(item, signal=signal))

    def flush(self) -> None:
        """Send what is waiting, without waiting for `max_wait`."""
        for lane in self._core._lanes():
            lane.flush()

    def stats(self) -> BatcherStats:
        """A snapshot of the counts."""
        return self._core.stats()

    def close(self) -> None:
        """Send what is waiting and wait for every batch. Later loads raise `BatcherClosedError`."""
        self._closed = True
        self._core._close()
        for lane in self._core._lanes():
            # A batch that closes its own batcher cannot wait for itself.
            lane.close(wait=not self._core._is_reentered())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _patience(timeout: Duration | None) -> float:
    return -1 if timeout is None else min(to_seconds(timeout, "timeout"), threading.TIMEOUT_MAX)


def _wait(load: Any, seconds: float) -> Any:
    gate = threading.Lock()
    gate.acquire()
    try:
        load.add_done_callback(lambda _: gate.release())
        if not gate.acquire(timeout=seconds):
            load._abort(TimeoutRejectedError(f"the load had no answer within {seconds:g} s"))
    except BaseException:
        load.cancel()
        raise
    return load.result()


@atexit.register
def _send_at_exit() -> None:
    end = time.monotonic() + _EXIT_SECONDS
    # A batch may submit to another batcher, so a chain of them needs a round for each. There are
    # no more rounds than that, or daemon threads that go on loading would hold the exit up.
    for _ in range(len(_BATCHERS) + len(_LANES)):
        lanes = [lane for lane in list(_LANES) if lane.pending or lane.runs]
        for lane in lanes:
            lane.flush()
        for lane in lanes:
            lane.drain(end - time.monotonic())
        if not lanes or time.monotonic() >= end:
            return


def _start_afresh() -> None:
    """A forked child has none of the threads, and the waiting items are the parent's to send."""
    _LANES.clear()
    for batcher in _BATCHERS:
        old = batcher._core
        if old._settings.holders is not None:
            old._settings.holders.clear()
        batcher._core = _Core(old._run, old._settings, old._context)
        if batcher._closed:
            batcher._core._close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
