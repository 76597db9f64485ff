"""Race a slow call against another attempt at it."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from typing import Any

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import ErrorFilter, whole_number
from carpool.resilience._events import Event
from carpool.resilience._gate import LoopGate
from carpool.resilience._invoke import Misuse, NeedsLoopError, original
from carpool.resilience._judge import Judging, ResultFilter
from carpool.resilience._outcome import Failure, Outcome, Success
from carpool.resilience._strategy import Call, StrategyContext


class Hedging(Judging):
    """Starts another attempt after `delay`, or as soon as one fails, up to `max_hedges` times.

    The first success wins, and the other attempts are cancelled and awaited. If all fail, the
    caller gets the first attempt's error. Each attempt is a task, so this is for async calls only.
    """

    def __init__(
        self,
        *,
        max_hedges: int = 1,
        delay: Duration = "2s",
        on: ErrorFilter | None = None,
        on_result: ResultFilter | None = None,
    ) -> None:
        super().__init__(on, on_result)
        self._max_hedges = whole_number(max_hedges, "max_hedges", least=0)
        self._delay = to_seconds(delay, "delay")

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        if context.blocking:
            message = "Hedging runs attempts as tasks, so it needs `await pipeline.execute(...)`"
            raise Misuse(NeedsLoopError(message))
        race = _Race(call, context)
        try:
            decider = await self._decide(race, context)
        finally:
            await race.call_off()
        if decider.error is not None:
            raise decider.error
        return decider.result

    async def _decide(self, race: _Race, context: StrategyContext) -> _Attempt:
        """The attempt whose result or error the caller gets."""
        race.start()
        hedge_at = context.now() + self._delay
        failures = 0
        causes: list[Outcome[Any] | None] = []  # of the hedges that are due; None is slowness
        while failures <= self._max_hedges:
            spare = self._max_hedges + 1 - len(race.attempts)
            attempt = await race.next_to_end(hedge_at - context.now() if spare else math.inf)
            if attempt is None:
                causes.append(None)
            elif (outcome := self._failure(attempt, context)) is None:
                return attempt
            else:
                causes.append(outcome)
                failures += 1
            # An attempt that has already ended may be the winner, so it is looked at first.
            if not race.ended:
                for cause in causes[:spare]:
                    context.emit(Event("hedge", self, outcome=cause, attempt=len(race.attempts)))
                    race.start()
                    hedge_at = context.now() + self._delay
                causes.clear()
        return race.attempts[0]

    def _failure(self, attempt: _Attempt, context: StrategyContext) -> Outcome[Any] | None:
        """The attempt's outcome, if another attempt might do better."""
        error = attempt.error
        if error is None:
            if self._on_result is None or not self._on_result(attempt.result):
                return None
            context._raise_if_aborted()
            return Success(attempt.result)
        if not isinstance(error, Exception):
            return None
        return Failure(original(error)) if self._acts_on(error, context) else None


class _Attempt:
    task: asyncio.Task[None]
    result: Any = None
    error: BaseException | None = None

    def __init__(self, context: StrategyContext) -> None:
        self.context = context

    async def make(self, call: Call) -> None:
        try:
            self.result = await call(self.context)
        except BaseException as error:
            # Kept for the caller's task to raise: in this one, SystemExit would stop the loop.
            self.error = error


class _Race:
    """The attempts of one execution."""

    def __init__(self, call: Call, context: StrategyContext) -> None:
        self._call = call
        self._context = context
        self._gate = LoopGate()
        self.attempts: list[_Attempt] = []
        self.ended: deque[_Attempt] = deque()

    def start(self) -> None:
        attempt = _Attempt(self._context._branch())

        def on_end(task: asyncio.Task[None]) -> None:
            if task.cancelled():  # before its first step
                attempt.error = asyncio.CancelledError()
            attempt.context._end()
            self.ended.append(attempt)
            self._gate.open()

        attempt.task = asyncio.create_task(attempt.make(self._call))
        attempt.task.add_done_callback(on_end)
        self.attempts.append(attempt)

    async def next_to_end(self, seconds: float) -> _Attempt | None:
        """The next attempt to end, or None if `seconds` pass first."""
        if not self.ended:
            self._gate = LoopGate()
            await self._context._wait(self._gate, seconds)
        return self.ended.popleft() if self.ended else None

    async def call_off(self) -> None:
        """Cancel what still runs and see it end, even if the caller is cancelled meanwhile."""
        running = [attempt for attempt in self.attempts if not attempt.task.done()]
        if not running or running[0].task.get_loop().is_closed():
            return
        for attempt in running:
            attempt.task.cancel()
            attempt.context._abandon("this hedged attempt is no longer needed")
        cancellation = None
        while tasks := [attempt.task for attempt in running if not attempt.task.done()]:
            try:
                await asyncio.wait(tasks)
            except asyncio.CancelledError as error:
                cancellation = error
                for task in tasks:
                    task.cancel()
        if cancellation is not None:
            raise cancellation
