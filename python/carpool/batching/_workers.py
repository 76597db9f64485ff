"""The lanes of a `ThreadBatcher`: one with threads of its own, and one that borrows its caller's.

Ctrl-C can land between any two steps of a caller's Python code. So a caller only queues its load,
which is native, and knocks on the workers' inbox, which is one call into C. The workers take the
batches and keep the books. They share a plain lock with callers, and never a `Condition`, whose
methods are Python code that an interrupt could leave half done.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from carpool._core.clock import SYSTEM_CLOCK
from carpool._core.signal import Signal
from carpool._native import Batch, Load
from carpool.batching._executor import Called, Job
from carpool.batching._lane import BaseLane
from carpool.batching._losses import TELLING
from carpool.batching._nesting import Run
from carpool.batching._room import LOOK_AGAIN_SECONDS
from carpool.batching._submitted import call_user_code, user_code_aside

# Whether a `ThreadBatcher` runs its batches in its caller's thread.
INLINE = contextvars.ContextVar("carpool.inline", default=False)

_POLL_SECONDS = 0.001


class _Held:
    """`async with` for a blocking context manager. It never suspends."""

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self._lock = lock

    async def __aenter__(self) -> object:
        return self._lock.__enter__()

    async def __aexit__(self, *error: Any) -> bool | None:
        return self._lock.__exit__(*error)


class BlockingLane(BaseLane):
    _inline: bool

    def _serve(self, run: Run) -> BaseException | None:
        """Answer the run's callers. Returns what stopped it, if something did."""
        context = self._context_of(run)
        context.run(INLINE.set, self._inline)
        try:
            # Blocking waits never suspend the coroutine, so one step takes it to its end.
            context.run(self._execute(run).send, None)
        except StopIteration:
            pass
        except BaseException as error:
            # The callers' callbacks run here, and their loads need this run's place.
            context.run(self._fail, run, error)
            return error
        finally:
            self.tell_here(run)
        return None

    def _timed_out(self, timer: tuple[Load[Any], float]) -> None:
        self._on_timer(super()._timed_out, timer)

    def _overdue(self, timer: tuple[Load[Any], float]) -> None:
        self._on_timer(super()._overdue, timer)

    def _on_timer(self, fail: Callable[[Any], None], timer: object) -> None:
        is_shared = self.settings.clock is SYSTEM_CLOCK
        with user_code_aside() if is_shared else contextlib.nullcontext():
            fail(timer)
            if self.losses:
                call_user_code(self.tell_here)

    def _enter(self, batch: Batch, place: list[Run]) -> Run:
        run = super()._enter(batch, place)
        if self.settings.cancel_abandoned:
            run.handle = Signal()
        return run

    def _call(self, run: Run, batch: Batch) -> Any:
        return super()._call(run, batch) if run.handle is None else self._call_until(run, batch)

    async def _call_until(self, run: Run, batch: Batch) -> Any:
        with run.handle.scope():
            return await super()._call(run, batch)

    def _abandon(self, run: Run) -> None:
        # A run that has no signal yet has not been sent, and now has nothing to send.
        if run.handle is not None:
            run.handle.abort(f"every caller of this batch of {self.settings.name!r} has left")

    async def _through_pipeline(self, attempt: Callable[..., Any], items: list[Any]) -> Any:
        return self.settings.pipeline.execute_sync(attempt, items)

    def _offload(self, run: Run, job: Job) -> Called | None:
        assert self.settings.workers is not None
        try:
            future = self.settings.workers.submit(job)
        except RuntimeError as error:
            # Python stops every executor before `atexit`, which is when the last batches leave.
            if threading.main_thread().is_alive() and "interpreter shutdown" not in str(error):
                raise
        else:
            called: Called | None = future.result()
            return called
        return job()

    def _new_lock(self) -> object:
        return threading.Lock()

    def _holding(self, lock: Any) -> Any:
        return _Held(lock)


class InlineLane(BlockingLane):
    """Holds the items of one call, until that call runs them itself."""

    _inline = True

    def drain(self) -> None:
        self.flush()
        while (run := self._claim()) is not None:
            stop = self._serve(run)
            self._leave(run)
            if isinstance(stop, KeyboardInterrupt):
                raise stop
            self.flush()

    def _rest(self, batch: Batch, delay: float) -> None:
        self.settings.clock.wait_sync(threading.Event(), delay)
        batch.requeue()

    def reconsider(self, runs: list[Run]) -> None:
        """No batch here waits for a place, so there is nothing to decide."""

    def _pump(self) -> None:
        """Nothing leaves before `drain`."""

    def _expire_soon(self, batch: int) -> None:
        """`drain` makes every batch due."""

    def _queued_by_a_batch(self) -> None:
        """The lane is this one call's, so its place is free."""


def _work(inbox: queue.SimpleQueue[object], _lane: weakref.ref[ThreadLane]) -> None:
    """Holds its lane only weakly between batches, so that an unused batcher can be freed."""
    while isinstance(knock := inbox.get(), ThreadLane):
        if not knock.work():
            return
        del knock
    inbox.put(knock)


class ThreadLane(BlockingLane):
    _inline = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # Guards the runs, the places and the threads. No bulk call or callback runs under it.
        self._guard = threading.RLock()
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._retired: list[threading.Thread] = []
        self._closing = False
        self._pump = functools.partial(self._inbox.put, self)
        # Newer Pythons start no threads during exit, which is when the first batch may leave.
        self._hire()

    def work(self) -> bool:
        """Run batches while there are any to take. Returns whether this thread is still needed."""
        run = None
        while True:
            with self._guard:
                if run is not None:
                    self._leave(run)
                if (run := self._next()) is None:
                    return not self._retire()
            self._serve(run)

    def close(self) -> None:
        """Send what is waiting, and have the threads end when nothing is left."""
        with self._guard:
            self._closing = True
            if self.has_waiting and not self._threads:
                self._hire()
            self.flush()

    def reopen(self) -> None:
        with self._guard:
            self._closing = False
            self._retired.clear()
            if not self._threads:
                self._hire()

    def join(self, seconds: float) -> bool:
        """Wait for the threads of a closed lane to end, and return whether they did in time."""
        end = time.monotonic() + seconds
        while self._closing and (self._threads or (self.losses and not TELLING.get())):
            if (left := end - time.monotonic()) <= 0:
                return False
            if threads := self._threads.copy():
                threads.pop().join(min(left, LOOK_AGAIN_SECONDS))
                if self.resting:  # Nothing else tells the threads if its callers have left.
                    self._pump()
            else:
                self.tell_here()
                time.sleep(min(left, _POLL_SECONDS))
        # A thread leaves the set just before it ends.
        for thread in self._retired.copy():
            thread.join()
        if self._closing:
            self._take_resting()
        return True

    def cut_off(self) -> None:
        self.drop("close() timed out", logged=False)
        for run in self.runs.copy().values():
            self._abandon(run)
        self._pump()
        self.tell_here()

    def reconsider(self, runs: list[Run]) -> None:
        self._pump()

    def _rested(self) -> None:
        self._pump()

    def _next(self) -> Run | None:
        if self.settings.sizer is not None:
            self.resize(self.settings.sizer.size)
        run = self._claim() or next(self._borrow(self._lenders()), None)
        if run is not None:
            self._keep_one_idle()
            if self.has_due and len(self._threads) > len(self.runs):
                self._pump()
        return run

    def _retire(self) -> bool:
        if not self._closing or self.runs or self.has_waiting or (self.resting and self.pending):
            return False
        self._retired.append(threading.current_thread())
        self._threads.discard(threading.current_thread())
        if self._threads:
            self._pump()
        return True

    def _keep_one_idle(self) -> None:
        """Only an idle thread hears a knock, so one must be there while a batch could leave."""
        if len(self._threads) <= len(self.runs) and (self.free or self._lenders()):
            # When no more threads can start, the batch waits for one that has.
            with contextlib.suppress(RuntimeError):
                self._hire()

    def _hire(self) -> None:
        # When the lane is freed, the reference puts itself in the inbox, and that ends the thread.
        arguments = (self._inbox, weakref.ref(self, self._inbox.put))
        name = f"carpool: {self.settings.name}"
        thread = threading.Thread(target=_work, args=arguments, name=name, daemon=True)
        contextvars.Context().run(thread.start)
        self._threads.add(thread)

    def _expire_soon(self, batch: int) -> None:
        self._expire(batch)

    def _queued_by_a_batch(self) -> None:
        with self._guard:
            self.awaited = True
            self._keep_one_idle()
            if self.has_due:
                self._pump()
