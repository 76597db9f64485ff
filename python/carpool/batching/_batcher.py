"""The batcher for asyncio."""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Self, TypeVar, Unpack

from carpool._core.clock import call_on
from carpool._core.durations import Duration
from carpool._core.options import flag, function
from carpool.batching._base import BaseBatcher
from carpool.batching._lane import BaseLane
from carpool.batching._nesting import Run
from carpool.batching._settings import AsyncResults, Options, Settings, batch_context

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# How often `aclose` looks at the batches of another thread's loop.
_POLL_SECONDS = 0.002


class LoopLane(BaseLane):
    """Runs each batch as a task."""

    _to_untangle: frozenset[Run] = frozenset()

    def __init__(
        self,
        batcher: BaseBatcher[Any, Any],
        settings: Settings,
        loop: asyncio.AbstractEventLoop,
        timers: Any,
    ) -> None:
        super().__init__(batcher, settings, loop, timers)
        self.loop = loop
        # A loop holds its tasks weakly, and the batcher holds this lane weakly. Kept on the loop,
        # a running batch lives even when nothing else refers to it, and no longer than the loop.
        self._tasks: set[asyncio.Task[None]] = vars(loop).setdefault("_carpool_batches", set())

    def _expire_soon(self, batch: int) -> None:
        self.loop.call_soon(self._expire, batch, context=contextvars.Context())

    def _launch(self, run: Run) -> asyncio.Task[None]:
        # Not `create_task`: an eager task factory would run the bulk call inside `load()`.
        context = self._context.copy()
        task = asyncio.Task(
            self._execute(run), loop=self.loop, name="carpool batch", context=context
        )
        self._tasks.add(task)
        task.add_done_callback(functools.partial(self._ended, run), context=context)
        return task

    def _ended(self, run: Run, task: asyncio.Task[None]) -> None:
        """Runs however the task ended, even if it was cancelled before its first step."""
        self._tasks.discard(task)
        try:
            task.result()
        except BaseException as error:
            if task.cancelled() and task.cancelling():
                while run.parts:
                    run.parts.pop().cancel()
            self._fail(run, error)
        self._finish(run)

    def _through_pipeline(self, attempt: Callable[..., Any], items: list[Any]) -> Awaitable[Any]:
        return self.settings.pipeline.execute(attempt, items)

    def _new_lock(self) -> asyncio.Lock:
        return asyncio.Lock()

    def _holding(self, lock: Any) -> Any:
        return lock

    def cancel(self) -> None:
        self.drop_waiting()
        for task in list(self.runs.values()):
            task.cancel()

    def _waits_anew(self, run: Run) -> None:
        if run not in self._to_untangle:
            self._to_untangle |= {run}
            self.loop.call_soon(self._untangle_from, run, context=contextvars.Context())

    def _untangle_from(self, run: Run) -> None:
        self._to_untangle -= {run}
        for lane in {each.lane for each in run.reach()}:
            if isinstance(lane, LoopLane):
                lane.on_own_loop(lane._untangle)

    def _untangle(self) -> None:
        """Look again at who may borrow what, since a batch has begun to wait for a running one."""
        self._pump()
        if (holders := self.settings.holders) is None:
            return
        for run, task in self.runs.copy().items():
            if run.answer is not None and holders.lender_to(run) not in (None, *run.earlier):
                # The lock cannot be left first, since its borrower waits for these answers.
                answer, run.answer = run.answer, None
                answer()
            elif run.wanted is not None and not run.redirected:
                lender = holders.lender_to(run)
                if lender is not None and lender.loan is not run.wanted:
                    run.redirected = task.cancel()

    def on_own_loop(self, action: Callable[[], object]) -> None:
        if asyncio._get_running_loop() is self.loop:
            action()
        else:
            call_on(self.loop, action)

    async def drained(self) -> None:
        """Wait, on any loop, until no batch is running."""
        if asyncio.get_running_loop() is self.loop:
            while self.runs:
                await asyncio.wait(self.runs.values())
            return
        # That loop may stop at any moment, and would then never report back.
        while (self.pending or self.runs) and self.loop.is_running():
            await asyncio.sleep(_POLL_SECONDS)


class Batcher(BaseBatcher[_Item, _Result], Generic[_Item, _Result]):
    """Turns many `load()` calls into one call of `run(items)`.

    A batch leaves when it has `max_size` items, or when its oldest has waited `max_wait`. `run`
    returns a sequence in the order of its items, or a mapping by `key`. Each event loop that uses
    the batcher has batches of its own.

    Options:
        key: items with equal keys are fetched once; `carpool.identity` if each is its own key.
        pipeline: wraps each call of `run`, so a batch is retried or timed out as one call.
        default, default_factory: the result for a key that a returned mapping lacks.
        results: False ignores what `run` returns, and gives every caller None.
        weight, max_weight: a second cap, on the sum of `weight(item)`.
        partition: items with different `partition(item)` never share a batch.
        max_concurrency: the most batches that run at once. The others wait, and keep filling.
        lock: an async context manager that is held around each batch.
        max_pending: the most unanswered loads; more fail with `QueueFullError`.
        sizer: a `BatchSizer` that sets the size from each batch's `time` and `weight`.
        split_on: errors on which the batch's halves are run in its place.
        clock: a `carpool.testing.FakeClock`, in tests.
    """

    def __init__(
        self,
        run: Callable[[list[_Item]], AsyncResults[_Result]],
        *,
        max_size: int,
        max_wait: Duration,
        **options: Unpack[Options],
    ) -> None:
        self._run = function(run, "run")
        self._settings = Settings(False, max_size=max_size, max_wait=max_wait, **options)
        self._context = batch_context()

    def flush(self) -> None:
        """Send what is waiting, without waiting for `max_wait`."""
        for lane in self._lanes():
            lane.on_own_loop(lane.flush)

    async def aclose(self, *, cancel: bool = False) -> None:
        """Send what is waiting and wait for every batch. Later loads raise `BatcherClosedError`.

        With `cancel`, cancel the waiting loads and the running batches, and wait for those to end.
        """
        self._cancelled |= flag(cancel, "cancel")
        self._close()
        lanes: list[LoopLane] = self._lanes()
        # A batch that closes its own batcher cannot wait for itself.
        reentered = self._is_reentered()
        for lane in lanes:
            lane.on_own_loop(lane.cancel if cancel else lane.flush)
        if not reentered:
            for lane in lanes:
                await lane.drained()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            await self.aclose(cancel=isinstance(error, asyncio.CancelledError))
        except asyncio.CancelledError:
            await self.aclose(cancel=True)
            raise

    def _lane_for(self, loop: asyncio.AbstractEventLoop | None) -> LoopLane:
        if loop is None:
            raise RuntimeError(
                "a Batcher can only load while an event loop is running. "
                "In threaded code, use carpool.ThreadBatcher."
            )
        settings = self._settings
        timers = settings.clock.timers(loop) if settings.max_wait else None
        return self._adopt(LoopLane(self, settings, loop, timers))
