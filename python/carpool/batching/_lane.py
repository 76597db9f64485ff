"""Sees each batch through its lock, pipeline and bulk call. Subclasses add only how to wait."""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from carpool._core.context import RUNNING
from carpool._core.signal import AMBIENT
from carpool._native import Batch, BatcherCore, Load, Options, Timers
from carpool.batching import _forks
from carpool.batching._attempts import Attempts
from carpool.batching._buffers import detached
from carpool.batching._errors import QueueFullError, seal, stale
from carpool.batching._executor import Deserted, Job
from carpool.batching._keeping import KeepingLane
from carpool.batching._nesting import Holders, Run
from carpool.batching._observers import OBSERVERS, observed
from carpool.batching._results import Reordered, for_callers, for_one_caller, line_up
from carpool.batching._settings import Settings
from carpool.batching._split import Passing
from carpool.batching._variables import BatchContexts
from carpool.resilience import TimeoutRejectedError


class BaseLane(KeepingLane):
    def __init__(
        self,
        _batcher: BatcherCore[Any, Any],
        _options: Options,
        loop: Any,
        timers: Timers,
        settings: Settings,
        bulk: Callable[[list[Any]], Any],
        contexts: BatchContexts,
    ) -> None:
        self.contexts = contexts
        self.loop = loop
        self.timers = timers
        self.settings = settings
        self.generation = _forks.generation
        self.runs = {}
        self.waiting_runs = {}
        self.resting = {}
        self.free = settings.places
        self.holders = settings.holders
        self._bulk = bulk
        if settings.sizer is not None:
            self.resize(settings.sizer.size)

    def _through_pipeline(self, attempt: Callable[..., Any], items: list[Any]) -> Awaitable[Any]:
        raise NotImplementedError

    def _offload(self, run: Run, job: Job) -> Any:
        """Run the job in the executor, as an attempt of the pipeline."""
        raise NotImplementedError

    async def _outlast_strays(self, run: Run) -> None:
        """Wait until the run's calls in the executor have really ended."""

    def _new_lock(self) -> object:
        raise NotImplementedError

    def _holding(self, lock: Any) -> AbstractAsyncContextManager[object]:
        raise NotImplementedError

    def _context_of(self, run: Run) -> contextvars.Context:
        carried = None if self.settings.carry is None else run.parts[-1].partition[0]
        return self.contexts.new(carried)

    def _enter(self, batch: Batch, place: list[Run]) -> Run:
        run = super()._enter(batch, place)
        if self.settings.max_wait is None:
            run.started = self.note_start(run.serial)
        return run

    def _leave(self, run: Run) -> None:
        super()._leave(run)
        if run.started is not None:
            self.note_end(run.serial, run.started)

    def _waits_anew(self, run: Run) -> None:
        """`run` now waits for a batch that has left already, and that may need what `run` holds.

        A thread that waits for a lock cannot be sent to another, so only loops act on this.
        """

    def _refusal(self, count: int) -> QueueFullError:
        most = self.settings.max_pending
        assert most is not None
        asked = f"more than {most:,}" if count > most else f"{count:,} more"
        return QueueFullError(
            f"the batcher {self.settings.name!r} has {self.pending:,} unanswered loads and cannot "
            f"take {asked}: max_pending is {most:,}. Shed this load, or try again later."
        )

    def time_out(self, load: Load[Any], seconds: float) -> None:
        message = f"a load from {self.settings.name!r} had no answer within {seconds:g} s"
        self.give_up(load, TimeoutRejectedError(message))

    def _timed_out(self, timer: tuple[Load[Any], float]) -> None:
        self.time_out(*timer)

    def _overdue(self, timer: tuple[Load[Any], float]) -> None:
        error = stale(self.settings.name, timer[1])
        for serial in self.shed(timer[0], error):
            if (run := self.runs.get(serial)) is not None:
                for part in run.parts.copy():
                    part.shed(error)

    def _lost_caller(self, serial: int) -> None:
        # A part with no items is being halved, on another thread, and its callers are moving.
        run = self.runs.get(serial)
        if run is not None and all(not part.wanted and len(part) for part in run.parts.copy()):
            self._abandon(run)

    def _fail(self, run: Run, error: BaseException) -> None:
        """Answer whoever is left, after something other than a call's error ended the run."""
        error = for_callers(error, self.settings.name)
        while run.parts:
            self._reject(run.parts.pop(), error)

    def _resolve(self, run: Run, batch: Batch, results: Any) -> None:
        try:
            if results is None:
                # Whoever puts an item wants no result.
                batch.answer_puts(None)
            entries = line_up(results, batch, self.settings)
            if self.settings.retry_items is not None:
                self._hold_back(run, batch, entries)
            batch.resolve(entries, self._for_one_caller)
        except Exception as error:
            self._reject(batch, error)

    def _for_one_caller(self, entry: BaseException) -> Any:
        return for_one_caller(entry, self.settings.name)

    def _reject(self, batch: Batch, error: BaseException) -> None:
        batch.fail(seal(error) if len(batch.callers()) > 1 else error)

    async def _execute(self, run: Run) -> None:
        RUNNING.set(run)
        if AMBIENT.get() is not None:
            AMBIENT.set(None)
        too_large: list[int] = []
        try:
            await self._settle(run, too_large)
        finally:
            while run.withheld:
                answer, run.withheld = run.withheld[0], run.withheld[1:]
                answer()
        if (sizer := self.settings.sizer) is not None:
            for count in sorted(too_large, reverse=True):
                self.resize(sizer.record_failure(count))

    async def _settle(self, run: Run, too_large: list[int]) -> bool:
        """Answer the callers of the run's next part. Returns whether an item failed alone.

        Such an item explains why the parts around it failed. The sizes of those that failed with
        no such excuse go in `too_large`.
        """
        batch, holders, split_on = run.parts[-1], self.holders, self.settings.split_on
        try:
            call = self._call(run, batch) if holders is None else self._call_locked(run, holders)
            results = await call
        except Exception as error:
            count = len(batch)
            if count <= 1 or split_on is None or not split_on(error):
                self._answer_part(run, self._reject, batch, error)
                return count == 1
        else:
            self._answer_part(run, self._resolve, run, batch, results)
            return False
        run.parts[-1:] = reversed(batch.halve())
        poisoned = await self._settle(run, too_large) | await self._settle(run, too_large)
        if not poisoned:
            too_large.append(count)
        return poisoned

    def _answer_part(self, run: Run, answer: Callable[..., None], *arguments: Any) -> None:
        if len(run.parts) > 1 and run.place[0] is not run:
            # Its lender would go on with that answer, while the other halves still use its place.
            kept = (*arguments[:-1], detached(arguments[-1], kept=True))
            run.withheld += (functools.partial(answer, *kept),)
        else:
            answer(*arguments)
        run.parts.pop()

    async def _call(self, run: Run, batch: Batch) -> Any:
        """The bulk call's results, or no results if no caller is left for it."""
        if not self.settings.plain or OBSERVERS:
            return await self._call_in_attempts(run, batch)
        if not (items := batch.send()):
            return []
        results = await self._through_pipeline(self._bulk, items)
        results = detached(results, kept=self.holders is not None)
        return Reordered(results) if batch.reordered(items) and results is not None else results

    async def _call_in_attempts(self, run: Run, batch: Batch) -> Any:
        if not batch.trim():
            return []
        settings = self.settings
        attempts = Attempts(self._bulk, functools.partial(self._offload, run), batch, settings)
        with observed(batch, settings.name) if OBSERVERS else nullcontext():
            try:
                results = await self._through_pipeline(attempts, batch.items())
            except Deserted:
                return []
            except Passing as passing:
                error = passing.error
            else:
                # Only the last attempt is timed: delays and waits say nothing about the size.
                if settings.sizer is not None and attempts.started is not None:
                    usage = {
                        "time": settings.clock.now() - attempts.started,
                        "weight": batch.weight,
                    }
                    measured = {metric: usage[metric] for metric in settings.sizer.limits}
                    self.resize(settings.sizer.record(len(batch), measured))
                run.context = attempts.context
                return Reordered(results) if attempts.reordered and results is not None else results
            raise error

    async def _call_locked(self, run: Run, holders: Holders) -> Any:
        """Callers are answered after the lock is left, so an error in leaving it reaches them."""
        while run.parts[-1].trim():
            lender = holders.lender_to(run)
            run.wanted = self.settings.lock if lender is None else lender.loan
            try:
                async with self._holding(run.wanted):
                    run.wanted = None
                    if lender is not None and lender not in holders:
                        continue
                    try:
                        return await self._call_holding(run, holders)
                    except BaseException as error:
                        swallowed = error
                        raise
            except asyncio.CancelledError:
                redirected, run.redirected = run.redirected, False
                if not redirected or run.handle.uncancel():
                    raise
                continue
            finally:
                run.wanted = None
            # Whatever the lock makes of the error, the call has failed.
            raise swallowed
        return []

    async def _call_holding(self, run: Run, holders: Holders) -> Any:
        run.loan = self._new_lock()
        run.earlier = tuple(holders)
        holders.append(run)
        batch = run.parts[-1]
        try:
            results = await self._call(run, batch)
            run.answer = functools.partial(self._resolve, run, batch, results)
            return results
        except Exception as error:
            if self.settings.split_on is None or len(batch) == 1:
                run.answer = functools.partial(self._reject, batch, error)
                if run.strays:
                    run.answer()
            raise
        finally:
            try:
                await self._outlast_strays(run)
            finally:
                await self._stop_holding(run, holders)

    async def _stop_holding(self, run: Run, holders: Holders) -> None:
        holders.remove(run)
        try:
            if run.loan.locked():
                self._waits_anew(run)
                async with self._holding(run.loan):
                    pass
        finally:
            run.answer, run.earlier = None, ()
