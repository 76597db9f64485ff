"""The lane of a `Batcher`: runs each batch as a task."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import contextvars
import functools
import logging
import math
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any

from carpool._core.clock import call_on
from carpool._native import running_loop
from carpool.batching import _endings, _forks
from carpool.batching._endings import SparedTask
from carpool.batching._executor import Called, Job
from carpool.batching._lane import BaseLane
from carpool.batching._losses import TELLING
from carpool.batching._nesting import LendingLane, Run, reach

# How often `aclose` looks at what has no task here: retries to come, and other loops' batches.
_POLL_SECONDS = 0.002
# How long a batch that was cut off has to clean up.
_CLEAN_UP_SECONDS = 0.1
# How long the end of a loop waits for a call that was running, whose results nobody can use.
_LAST_READ_SECONDS = 0.25

_log = logging.getLogger("carpool")


@types.coroutine
def pause() -> Generator[None, None, None]:
    """Where a coroutine waits for `LoopLane._spawn` to make it a task."""
    yield


class LoopLane(BaseLane):
    loop: asyncio.AbstractEventLoop
    _tasks: set[asyncio.Task[None]]
    # The runs to look at on the next turn, if a look is planned. One serves any number of loads.
    _to_review: set[Run] | None = None
    _teller: asyncio.Task[None] | None = None
    _probing = False
    # Whether its items are still sent, or told of, when the loop ends.
    outlasts_callers = True

    def __del__(self) -> None:
        if self.pending or self.losses:
            self._strand()

    def drop_if_stranded(self) -> None:
        if self.loop.is_closed():
            self._strand()

    def _strand(self) -> None:
        if self.outlasts_callers and self.generation == _forks.generation:
            self.drop("its event loop was closed", logged=True)
            self.tell_here()

    @property
    def can_send(self) -> bool:
        return self.loop.is_running()

    def send_now(self) -> None:
        self.on_own_loop(self.flush)

    def cancel(self) -> None:
        for batch in self.take_all() + self._take_resting():
            batch.cancel()
        for run in list(self.runs.values()):
            run.called_off = True
            run.handle.cancel()

    def on_own_loop(self, action: Callable[[], object]) -> None:
        if running_loop() is self.loop:
            action()
        else:
            call_on(self.loop, action)

    async def drain(self, seconds: float | None, event: str, *, logged: bool = False) -> None:
        """Wait, on any loop, until all is sent and told. After `seconds`, cut off what is left."""
        try:
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                return await self._drained()
        except TimeoutError:
            self.on_own_loop(functools.partial(self._cut_off, event, logged))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLEAN_UP_SECONDS):
                return await self._drained()
        # `on_error` may need longer, to put the items somewhere else.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_endings.GRACE_SECONDS):
                while self.losses and self.loop.is_running():
                    await asyncio.sleep(_POLL_SECONDS)

    async def _drained(self) -> None:
        is_own = asyncio.get_running_loop() is self.loop
        # Another loop may stop at any moment, and would then never report back.
        while (self.pending or self.runs or (self.losses and not TELLING.get())) and self.can_send:
            tasks = []
            if is_own:
                self.flush()
                tasks = [run.handle for run in self.runs.values()]
                if self._teller is not None and not TELLING.get():
                    tasks.append(self._teller)
            await (asyncio.wait(tasks) if tasks else asyncio.sleep(_POLL_SECONDS))
        if is_own:
            self._take_resting()  # whose callers have all left
        self.drop_if_stranded()

    def _cut_off(self, event: str, logged: bool) -> None:
        self.drop(event, logged=logged)
        for run in list(self.runs.values()):
            run.handle.cancel()

    def _on_shutdown(self, task: asyncio.Task[None]) -> None:
        """The loop is ending. A task that somebody still needs gets some time to finish."""
        run = next((run for run in self.runs.values() if run.handle is task), None)
        if run is not None and not any(part.wanted for part in run.parts):
            task.cancel()
            return

        def cut_off() -> None:
            self._cut_off("its event loop ended", logged=True)
            task.cancel()

        may_write = self.losses is not None or not self.settings.results
        if run is None or may_write or not all(part.sent for part in run.parts):
            timer = self.loop.call_later(_endings.GRACE_SECONDS, cut_off)
        else:
            timer = self.loop.call_later(_LAST_READ_SECONDS, task.cancel)
        task.add_done_callback(lambda _: timer.cancel())

    def _lost(self) -> None:
        if self._teller is None and running_loop() is self.loop:
            self._teller = self._spawn(self._tell(), contextvars.Context())

    async def _tell(self) -> None:
        assert self.losses is not None
        try:
            await pause()
            await self.losses.tell_on_loop(self.contexts.new, self._task)
        finally:
            self._tasks.discard(self._teller)
            self._teller = None
            self.tell_here()

    def reconsider(self, runs: list[Run]) -> None:
        self.on_own_loop(functools.partial(self._reconsider, runs))

    def _expire_soon(self, batch: int) -> None:
        self.loop.call_soon(self._expire, batch, context=contextvars.Context())

    def _pump(self) -> None:
        self._fill_places()
        if self.awaited and self.has_due:
            self._review_soon()

    def _fill_places(self) -> None:
        if self.settings.sizer is not None:
            self.resize(self.settings.sizer.size)
        is_paced = self.settings.paced_by_workers and not self.awaited
        while (not is_paced or self._has_worker()) and (run := self._claim()) is not None:
            self._launch(run)

    def _has_worker(self) -> bool:
        """Whether the executor could start another batch. Until then, that batch keeps filling."""
        workers = self.settings.workers
        assert workers is not None
        jobs = [run.job for run in self.runs.values() if run.job is None or not run.job.done()]
        if len(jobs) < workers.known:
            return True
        if self.has_due and not self._probing and None not in jobs:
            # An executor that refuses the probe refuses the batches too, and they say why.
            with contextlib.suppress(RuntimeError):
                done = functools.partial(call_on, self.loop, self._probed)
                workers.probe([job for job in jobs if job is not None], done)
                self._probing = True
        return False

    def _probed(self) -> None:
        self._probing = False
        self._fill_places()

    def _launch(self, run: Run) -> None:
        run.handle = self._spawn(self._serve(run, paused=True), self._context_of(run))

    def _spawn(
        self, work: Coroutine[Any, Any, None], context: contextvars.Context
    ) -> asyncio.Task[None]:
        # Taken to its `pause()`, it can clean up even if it is cancelled before its first turn.
        work.send(None)
        task = self._task(work, context)
        # A loop holds its tasks weakly, and the batcher holds this lane weakly. Kept on the loop,
        # a running batch lives even when nothing else refers to it, and no longer than the loop.
        self._tasks = self.loop.__dict__.setdefault("_carpool_batches", set())
        self._tasks.add(task)
        return task

    def _task(
        self, work: Coroutine[Any, Any, None], context: contextvars.Context
    ) -> asyncio.Task[None]:
        # Not `create_task`: an eager task factory would run the bulk call inside `load()`.
        if not self.outlasts_callers:
            return asyncio.Task(work, loop=self.loop, name=self.settings.task_name, context=context)
        task = SparedTask(work, loop=self.loop, name=self.settings.task_name, context=context)
        task.on_shutdown = self._on_shutdown
        return task

    async def _serve(self, run: Run, *, paused: bool) -> None:
        try:
            if paused:
                await pause()
            await self._execute(run)
        except BaseException as error:
            task = asyncio.current_task(self.loop)
            if task is None or task is not run.handle:
                # The collector is closing what a closed loop left behind.
                run.strays, run.handle = (), None
                raise
            if isinstance(error, asyncio.CancelledError) and task.cancelling():
                self._cancel_parts(run)
                raise
            self._fail(run, error)
            if isinstance(error, KeyboardInterrupt | SystemExit):
                # It stops the loop. The callers have been told, so it need not be logged too.
                task.add_done_callback(asyncio.Task.exception)
                raise
        finally:
            try:
                if run.strays:
                    await self._outlast_strays(run)
            finally:
                if run.handle is not None:
                    self._finish(run)

    def _cancel_parts(self, run: Run) -> None:
        count = sum(each is not None for part in run.parts for each in part.callers())
        if count and self.outlasts_callers and not run.called_off:
            _log.warning(
                "a batch of %r was cancelled, as when its loop ends, with %d items unanswered",
                self.settings.name,
                count,
            )
        while run.parts:
            run.parts.pop().cancel()

    def _finish(self, run: Run) -> None:
        self._tasks.discard(run.handle)
        run.handle = None
        self._leave(run)
        if self.has_due:
            self._fill_places()
            if self.awaited and run.place:
                self._lend([run.place[-1]])

    def _lend(self, lenders: list[Run]) -> None:
        for run in self._borrow(lenders):
            self._launch(run)

    def _abandon(self, run: Run) -> None:
        self.on_own_loop(lambda: run.handle is not None and run.handle.cancel())

    def _through_pipeline(self, attempt: Callable[..., Any], items: list[Any]) -> Awaitable[Any]:
        return self.settings.pipeline.execute(attempt, items)

    async def _offload(self, run: Run, job: Job) -> Called | None:
        # An attempt that timed out may be running still, and it has the batch's place and lock.
        if self.settings.capped or self.holders is not None:
            for stray in run.strays:
                await self._ended(stray)
        assert self.settings.workers is not None
        future = run.job = self.settings.workers.submit(job)
        try:
            if self.settings.paced_by_workers:
                self._fill_places()
            await self._ended(future)
        except asyncio.CancelledError:
            if not future.cancel():
                run.strays += (future,)
            raise
        if self.settings.paced_by_workers:
            # The worker is free, even if this batch now waits to be retried.
            self._fill_places()
        called: Called | None = future.result()
        return called

    async def _outlast_strays(self, run: Run) -> None:
        cancelled = None
        while run.strays:
            try:
                await self._ended(run.strays[0])
                run.strays = run.strays[1:]
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled is not None:
            raise cancelled

    async def _ended(self, future: Future[Any]) -> None:
        # `asyncio.wrap_future` would hang on a StopIteration, and could not outlast a cancellation.
        ended, loop = asyncio.Event(), self.loop
        future.add_done_callback(lambda _: call_on(loop, ended.set))
        await ended.wait()

    def _new_lock(self) -> asyncio.Lock:
        return asyncio.Lock()

    def _holding(self, lock: Any) -> Any:
        return lock

    def _queued_by_a_batch(self) -> None:
        self.awaited = True
        if self._to_review is None and self.has_due:
            self._review_soon()

    def _waits_anew(self, run: Run) -> None:
        self._review_soon().add(run)

    def _review_soon(self) -> set[Run]:
        if self._to_review is None:
            self.loop.call_soon(self._review, context=contextvars.Context())
            self._to_review = set()
        return self._to_review

    def _review(self) -> None:
        runs, self._to_review = self._to_review or (), None
        by_lane: dict[LendingLane, list[Run]] = collections.defaultdict(list, {self: []})
        for run in reach(runs, set()):
            by_lane[run.lane].append(run)
        for lane, reached in by_lane.items():
            lane.reconsider(reached)

    def _reconsider(self, runs: list[Run]) -> None:
        if self.settings.paced_by_workers:
            self._fill_places()
        self._lend(self._lenders())
        if (holders := self.holders) is None:
            return
        for run in runs:
            if run.answer is not None and holders.lender_to(run) not in (None, *run.earlier):
                # The lock cannot be left first, since its borrower waits for these answers.
                answer, run.answer = run.answer, None
                answer()
            elif run.wanted is not None and not run.redirected:
                lender = holders.lender_to(run)
                if lender is not None and lender.loan is not run.wanted:
                    run.redirected = run.handle.cancel()
