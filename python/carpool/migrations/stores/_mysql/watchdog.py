"""A thread that acts when a statement takes too long, while another waits for its answer."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import TypeAlias

# Seconds from now, and what to do then.
Alarm: TypeAlias = tuple[float, Callable[[], None]]


class Watchdog:
    """Nothing that was set for one statement runs after `clear`, so none can hit the next."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._alarms: list[Alarm] | None = None  # by the time they are due; None while idle
        self._wakes_at = math.inf
        self._acting = self._closed = False
        threading.Thread(target=self._watch, name="carpool-watchdog", daemon=True).start()

    def set(self, alarms: Iterable[Alarm]) -> None:
        """A statement begins."""
        with self._changed:
            self._schedule(alarms)

    def replace(self, alarms: Iterable[Alarm]) -> None:
        """Set other alarms for the statement that is running, if one is. From any thread."""
        with self._changed:
            if self._alarms is not None:
                self._schedule(alarms)

    def clear(self) -> None:
        """The statement has ended. Waits for an action that has already begun."""
        with self._changed:
            self._alarms = None
            while self._acting:
                self._changed.wait()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _schedule(self, alarms: Iterable[Alarm]) -> None:
        now = time.monotonic()
        self._alarms = [(now + seconds, action) for seconds, action in alarms]
        # The thread is usually asleep until an earlier statement's alarm, and can be left so.
        if self._alarms and self._alarms[0][0] < self._wakes_at:
            self._changed.notify_all()

    def _watch(self) -> None:
        while action := self._next_due():
            try:
                action()
            finally:
                with self._changed:
                    self._acting = False
                    self._changed.notify_all()

    def _next_due(self) -> Callable[[], None] | None:
        with self._changed:
            while not self._closed:
                self._wakes_at = self._alarms[0][0] if self._alarms else math.inf
                if self._alarms and self._wakes_at <= time.monotonic():
                    self._acting = True
                    return self._alarms.pop(0)[1]
                self._changed.wait(min(self._wakes_at - time.monotonic(), threading.TIMEOUT_MAX))
            return None
