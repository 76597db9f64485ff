"""How threads wait for a load."""

from __future__ import annotations

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from typing import Any, Self

from carpool._native import Load, error_of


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
        self._load.add_done_callback(lambda _: fn(self))

    def result(self, timeout: float | None = None) -> Any:
        self._wait(timeout)
        return self._load.result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return self._load.exception()

    def _wait(self, timeout: float | None) -> None:
        if not self._load.done() and not wait(self._load, timeout):
            raise TimeoutError
        if self._load.cancelled():
            raise concurrent.futures.CancelledError

    def _settle(self, load: Load[Any]) -> None:
        if load.cancelled():
            super().cancel()
        if self.set_running_or_notify_cancel():
            if (error := error_of(load)) is None:
                self.set_result(load.result())
            else:
                self.set_exception(error)
