"""The lane of a `ThreadBatcher`: runs batches on threads of its own."""

from __future__ import annotations

import contextlib
import contextvars
import queue
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from carpool._native import Timers
from carpool.batching._base import BaseBatcher
from carpool.batching._lane import BaseLane
from carpool.batching._nesting import Run
from carpool.batching._settings import Settings

_Inbox = queue.SimpleQueue["Callable[[], None] | None"]


def _work(inbox: _Inbox) -> None:
    """Holds nothing but its inbox between batches, so that an unused batcher can be freed."""
    while job := inbox.get():
        job()
        del job


def _dismiss(inbox: _Inbox, threads: list[threading.Thread]) -> None:
    for _ in threads:
        inbox.put(None)


class _Held:
    """`async with` for a blocking context manager. It never suspends."""

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self._lock = lock

    async def __aenter__(self) -> object:
        return self._lock.__enter__()

    async def __aexit__(self, *error: Any) -> bool | None:
        return self._lock.__exit__(*error)


class ThreadLane(BaseLane):
    def __init__(
        self, batcher: BaseBatcher[Any, Any], settings: Settings, loop: None, timers: Timers | None
    ) -> None:
        super().__init__(batcher, settings, loop, timers)
        # Guards `runs`, `places` and the threads. No bulk call or callback runs under it.
        self._changed = threading.Condition()
        self._inbox: _Inbox = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closing = False
        weakref.finalize(self, _dismiss, self._inbox, self._threads).atexit = False
        # Newer Pythons start no threads during exit, which is when the first batch may leave.
        self._hire()

    def _hire(self) -> None:
        thread = threading.Thread(target=_work, args=[self._inbox], name="carpool", daemon=True)
        contextvars.Context().run(thread.start)
        self._threads.append(thread)

    def _expire_soon(self, batch: int) -> None:
        self._expire(batch)

    def _pump(self) -> None:
        with self._changed:
            super()._pump()

    def _launch(self, run: Run) -> None:
        if len(self.runs) > len(self._threads):
            # When no more threads can start, the batch waits for one that has.
            with contextlib.suppress(RuntimeError):
                self._hire()
        self._inbox.put(lambda: self._serve(run))

    def _serve(self, run: Run) -> None:
        context = self._context.copy()
        try:
            # Blocking waits never suspend the coroutine, so one step takes it to its end.
            context.run(self._execute(run).send, None)
        except StopIteration:
            pass
        except BaseException as error:
            # The callers' callbacks run here, and their loads need this run's place.
            context.run(self._fail, run, error)
        with self._changed:
            self._finish(run)
            self._dismiss_if_done()
            self._changed.notify_all()

    async def _through_pipeline(self, attempt: Callable[..., Any], items: list[Any]) -> Any:
        return self.settings.pipeline.execute_sync(attempt, items)

    def _new_lock(self) -> object:
        return threading.Lock()

    def _holding(self, lock: Any) -> Any:
        return _Held(lock)

    def _dismiss_if_done(self) -> None:
        if self._closing and not self.runs:
            _dismiss(self._inbox, self._threads)
            self._threads.clear()

    def drain(self, timeout: float | None = None) -> None:
        """Send what is waiting, and wait until no batch is running."""
        self.flush()
        with self._changed:
            self._changed.wait_for(lambda: not self.runs, timeout)

    def close(self, *, wait: bool) -> None:
        with self._changed:
            self.flush()
            threads = self._threads.copy()
            self._closing = True
            self._dismiss_if_done()
        if wait:
            self.drain()
            for thread in threads:
                thread.join()
