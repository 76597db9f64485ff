"""The lane of a `Batcher`: runs each batch as a task."""

from __future__ import annotations

import asyncio
import collections
import contextvars
import functools
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any

from carpool._core.clock import call_on
from carpool._native import running_loop
from carpool.batching._executor import Job
from carpool.batching._lane import BaseLane
from carpool.batching._nesting import LendingLane, Run, reach

# How often `aclose` looks at the batches of another thread's loop.
_POLL_SECONDS = 0.002


@types.coroutine
def pause() -> Generator[None, None, None]:
    """Where a coroutine waits for `LoopLane._spawn` to make it a task."""
    yield


class LoopLane(BaseLane):
    loop: asyncio.AbstractEventLoop
    _tasks: set[asyncio.Task[None]]
    # The runs to look at on the next turn, if a look is planned. One serves any number of loads.
    _to_review: set[Run] | None = None

    def cancel(self) -> None:
        for batch in self.take_all():
            batch.cancel()
        for run in list(self.runs.values()):
            run.handle.cancel()

    def on_own_loop(self, action: Callable[[], object]) -> None:
        if running_loop() is self.loop:
            action()
        else:
            call_on(self.loop, action)

    async def drained(self) -> None:
        """Wait, on any loop, until no batch is running."""
        if asyncio.get_running_loop() is self.loop:
            while self.runs:
                await asyncio.wait([run.handle for run in self.runs.values()])
            return
        # That loop may stop at any moment, and would then never report back.
        while (self.pending or self.runs) and self.loop.is_running():
            await asyncio.sleep(_POLL_SECONDS)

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
        while (run := self._claim()) is not None:
            self._launch(run)

    def _launch(self, run: Run) -> None:
        run.handle = self._spawn(self._serve(run, paused=True))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # Taken to its `pause()`, it can clean up even if it is cancelled before its first turn.
        work.send(None)
        # Not `create_task`: an eager task factory would run the bulk call inside `load()`.
        task = asyncio.Task(
            work, loop=self.loop, name=self.settings.task_name, context=self._context.copy()
        )
        # A loop holds its tasks weakly, and the batcher holds this lane weakly. Kept on the loop,
        # a running batch lives even when nothing else refers to it, and no longer than the loop.
        self._tasks = self.loop.__dict__.setdefault("_carpool_batches", set())
        self._tasks.add(task)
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
                while run.parts:
                    run.parts.pop().cancel()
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

    async def _offload(self, run: Run, job: Job) -> Any:
        # An attempt that timed out may be running still, and it has the batch's place and lock.
        if self.settings.capped or self.holders is not None:
            for stray in run.strays:
                await self._ended(stray)
        assert self.settings.executor is not None
        future = self.settings.executor.submit(job)
        try:
            await self._ended(future)
        except asyncio.CancelledError:
            if not future.cancel():
                run.strays += (future,)
            raise
        return job.outcome(future)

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
