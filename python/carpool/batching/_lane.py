"""Starts due batches and sees each through. Subclasses add only how to wait."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from carpool._core.errors import AbortedError
from carpool._native import Batch, Lane, Timers
from carpool.batching._base import BaseBatcher
from carpool.batching._errors import QueueFullError
from carpool.batching._nesting import RUNNING, Holders, Run
from carpool.batching._results import line_up
from carpool.batching._settings import Settings
from carpool.batching._split import Passing

# Raised in a caller, these would look like its own cancellation or the program's end.
_NOT_FOR_CALLERS = (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit)


class BaseLane(Lane):
    def __init__(
        self,
        batcher: BaseBatcher[Any, Any],
        settings: Settings,
        _loop: asyncio.AbstractEventLoop | None,
        _timers: Timers | None,
    ) -> None:
        self.settings = settings
        self.runs: dict[Run, Any] = {}
        self.places: dict[int, list[Run]] = {}
        self._bulk = batcher._run
        self._context = batcher._context
        if settings.sizer is not None:
            self.resize(settings.sizer.size)

    def _launch(self, run: Run) -> object:
        """Have `_execute(run)` start soon and `_finish(run)` follow it. Returns a handle."""
        raise NotImplementedError

    def _through_pipeline(self, attempt: Callable[..., Any], items: list[Any]) -> Awaitable[Any]:
        raise NotImplementedError

    def _new_lock(self) -> object:
        raise NotImplementedError

    def _holding(self, lock: Any) -> AbstractAsyncContextManager[object]:
        raise NotImplementedError

    def _waits_anew(self, run: Run) -> None:
        """`run` now waits for a batch that has left already, and that may need what `run` holds.

        A thread that waits for a lock cannot be sent to another, so only loops act on this.
        """

    def _refusal(self, count: int) -> QueueFullError:
        most = self.settings.max_pending
        assert most is not None
        asked = f"more than {most:,}" if count > most else f"{count:,} more"
        return QueueFullError(
            f"the batcher has {self.pending:,} unanswered loads and cannot take {asked}: "
            f"max_pending is {most:,}. Shed this load, or try again later."
        )

    def _pump(self) -> None:
        """Start every due batch that there is a place for."""
        if self.settings.sizer is not None:
            self.resize(self.settings.sizer.size)
        while len(self.places) < self.settings.places:
            if (batch := self.take()) is None:
                return
            self._start(batch, [])
        for place in list(self.places.values()):
            if place and (place[-1].loads or self.settings.holders):
                self._lend(place)

    def _lend(self, place: list[Run]) -> None:
        for load in place[-1].awaited_loads():
            if (batch := self.take(load)) is not None:
                return self._start(batch, place)

    def _start(self, batch: Batch, place: list[Run]) -> None:
        run = Run(self, batch, place)
        place.append(run)
        self.places[id(place)] = place
        # Listed first, because a thread may start on it before `_launch` returns.
        self.runs[run] = None
        self.runs[run] = self._launch(run)

    def _finish(self, run: Run) -> None:
        del self.runs[run]
        run.place.remove(run)
        if not run.place:
            del self.places[id(run.place)]
        self._pump()

    def _fail(self, run: Run, error: BaseException) -> None:
        """Answer whoever is left, after something other than an `Exception` ended the run."""
        if isinstance(error, _NOT_FOR_CALLERS):
            cause, error = error, AbortedError(f"the bulk call raised {type(error).__name__}")
            error.__cause__ = cause
        while run.parts:
            self._reject(run.parts.pop(), error)

    def _resolve(self, batch: Batch, results: Any) -> None:
        try:
            batch.resolve(line_up(results, batch, self.settings))
        except Exception as error:
            self._reject(batch, error)

    def _reject(self, batch: Batch, error: BaseException) -> None:
        batch.fail(error)

    async def _execute(self, run: Run) -> None:
        RUNNING.set(run)
        parts, holders = run.parts, self.settings.holders
        while parts:
            batch = parts[-1]
            try:
                call = self._call(batch) if holders is None else self._call_locked(run, holders)
                results = await call
            except Exception as error:
                parts[-1:] = reversed(self._split_or_fail(batch, error))
                continue
            self._resolve(batch, results)
            parts.pop()

    def _split_or_fail(self, batch: Batch, error: Exception) -> tuple[Batch, ...]:
        """Returns what is to run in the batch's place."""
        split_on, sizer = self.settings.split_on, self.settings.sizer
        if len(batch) == 1 or split_on is None or not split_on(error):
            self._reject(batch, error)
            return ()
        if sizer is not None:
            self.resize(sizer.record_failure(len(batch)))
        return batch.halve()

    async def _call(self, batch: Batch) -> Any:
        settings = self.settings
        started = None

        def attempt(items: list[Any]) -> Any:
            nonlocal started
            started = settings.clock.now()
            return self._bulk(items.copy())

        try:
            results = await self._through_pipeline(attempt, list(batch.items))
        except Passing as passing:
            error = passing.error
        else:
            # Only the last attempt is timed: delays and waits say nothing about the size.
            if settings.sizer is not None and started is not None:
                usage = {"time": settings.clock.now() - started, "weight": batch.weight}
                measured = usage.keys() & settings.sizer.limits
                self.resize(settings.sizer.record(len(batch), {m: usage[m] for m in measured}))
            return results
        raise error

    async def _call_locked(self, run: Run, holders: Holders) -> Any:
        """Callers are answered after the lock is left, so an error in leaving it reaches them."""
        while True:
            lender = holders.lender_to(run)
            run.wanted = self.settings.lock if lender is None else lender.loan
            try:
                async with self._holding(run.wanted):
                    run.wanted = None
                    if lender is not None and lender not in holders:
                        continue
                    return await self._call_holding(run, holders)
            except asyncio.CancelledError:
                redirected, run.redirected = run.redirected, False
                if not redirected or self.runs[run].uncancel():
                    raise
                continue
            finally:
                run.wanted = None
            # The lock swallowed the bulk call's error.
            return None

    async def _call_holding(self, run: Run, holders: Holders) -> Any:
        run.loan = self._new_lock()
        run.earlier = tuple(holders)
        holders.append(run)
        batch = run.parts[-1]
        try:
            results = await self._call(batch)
            run.answer = functools.partial(self._resolve, batch, results)
            return results
        except Exception as error:
            if self.settings.split_on is None or len(batch) == 1:
                run.answer = functools.partial(self._reject, batch, error)
            raise
        finally:
            holders.remove(run)
            try:
                if run.loan.locked():
                    self._waits_anew(run)
                    async with self._holding(run.loan):
                        pass
            finally:
                run.answer, run.earlier = None, ()
