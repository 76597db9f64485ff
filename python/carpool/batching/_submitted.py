"""How threads wait for a load."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

from carpool._native import Load, error_of
from carpool.batching import _forks
from carpool.batching._errors import BatcherClosedError

_log = logging.getLogger("carpool")


class _Deferred(threading.local):
    calls: list[Callable[[], object]] | None = None


_DEFERRED = _Deferred()


@contextlib.contextmanager
def user_code_aside() -> Iterator[None]:
    """For the thread of all the timers, which a callback that waits for a load would freeze."""
    calls: list[Callable[[], object]] = []
    _DEFERRED.calls = calls
    try:
        yield
    finally:
        _DEFERRED.calls = None
        if calls:
            name = "carpool: callbacks"
            try:
                threading.Thread(target=_call_each, args=[calls], name=name, daemon=True).start()
            except RuntimeError:  # With no thread to be had, late beats never.
                _call_each(calls)


def call_user_code(call: Callable[[], object]) -> None:
    if _DEFERRED.calls is None:
        call()
    else:
        _DEFERRED.calls.append(call)


def _call_each(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        try:
            call()
        except Exception:
            _log.exception("a load's callback failed")


def wait(load: Load[Any], seconds: float | None) -> bool:
    """Block until the load ends (True), or for that long in real time (False)."""
    gate = threading.Lock()
    gate.acquire()
    # Whichever thread ends the load calls this. It is all C, so no interrupt there can lose it.
    release = functools.partial(gate.__exit__, None, None)
    load.add_done_callback(release)
    if gate.acquire(timeout=-1 if seconds is None else min(max(seconds, 0), threading.TIMEOUT_MAX)):
        return True
    load.remove_done_callback(release)
    return False


class Submitted(concurrent.futures.Future[Any]):
    """Stays pending until it is answered, so that its caller can always give up.

    Its methods ask the load. The base class's state serves `concurrent.futures.wait`: its lock
    could be left held by an interrupted caller, and the batcher's thread would then wait for ever.
    """

    def __init__(self, load: Load[Any]) -> None:
        super().__init__()
        self._load = load
        self._generation = _forks.generation
        self._settling, self._settled = threading.Lock(), False
        load.add_done_callback(self._settle)

    def cancel(self) -> bool:
        return self._load.cancel() or self._load.cancelled()

    def cancelled(self) -> bool:
        return self._load.cancelled()

    def running(self) -> bool:
        return False

    def done(self) -> bool:
        return self._load.done()

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        def tell(load: Load[Any]) -> None:
            # From Python 3.15, `asyncio.wrap_future` reads the base class's state, and not through
            # these methods. So that has to be ready, and an error counts as retrieved.
            self._settle(load)
            if not load.cancelled():
                load.exception()
            call_user_code(functools.partial(fn, self))

        self._load.add_done_callback(tell)

    def result(self, timeout: float | None = None) -> Any:
        self._wait(timeout)
        return self._load.result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return self._load.exception()

    def _wait(self, timeout: float | None) -> None:
        if self._generation != _forks.generation and not self._load.done():
            raise BatcherClosedError("this item was submitted before a fork, and is the parent's")
        if not self._load.done() and not wait(self._load, timeout):
            raise TimeoutError
        if self._load.cancelled():
            raise concurrent.futures.CancelledError

    def _settle(self, load: Load[Any]) -> None:
        with self._settling:
            if self._settled:
                return
            self._settled = True
            if load.cancelled():
                super().cancel()
            if self.set_running_or_notify_cancel():
                if (error := error_of(load)) is None:
                    self.set_result(load.result())
                else:
                    self.set_exception(error)
