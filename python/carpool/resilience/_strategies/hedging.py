"""Race a slow call against another attempt at it."""

from __future__ import annotations

import functools
import math
from collections import deque
from typing import Any, cast

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import ErrorFilter, function, whole_number
from carpool.resilience._errands import Errand, see_out
from carpool.resilience._errors import Misuse, NeedsLoopError, NotRepeatableError, original
from carpool.resilience._frame import Frame
from carpool.resilience._hints import asked_delay
from carpool.resilience._judge import Judge, ResultFilter
from carpool.resilience._outcome import Failure, Outcome, Success
from carpool.resilience._strategies.retry_budget import RetryBudget, check_budget
from carpool.resilience._strategy import Call, Discard, Event, StrategyContext, check_name


class Hedging:
    """Starts another attempt when one is slow or fails. The first success wins.

    The other attempts are cancelled and awaited. If all fail, the caller gets the first outcome
    that was not discarded. Each attempt is a task, so this is for async calls only, and only for
    those that are safe to repeat. No hedge follows a `Retry-After`.

    It emits `"hedge"` and `"budget_spent"`.

    Args:
        max_hedges: The most attempts after the first.
        delay: How long to wait for an answer before starting the next attempt.
        on: The errors that another attempt might mend: exception types, or a predicate. By default,
            every `Exception`. Any other error ends the race.
        on_result: A predicate that picks results that are failures.
        on_discard: Releases each result that the caller will not get. A failure is released at
            once if the race goes on, as it may hold what a hedge needs. It may be async.
        budget: A `RetryBudget` that each hedge must fit in.
        name: Tells it from others, in events, errors and metrics.
    """

    def __init__(
        self,
        *,
        max_hedges: int = 1,
        delay: Duration = "2s",
        on: ErrorFilter | None = None,
        on_result: ResultFilter | None = None,
        on_discard: Discard | None = None,
        budget: RetryBudget | None = None,
        name: str | None = None,
    ) -> None:
        self.name = check_name(name)
        self._judge = Judge(on, on_result)
        self._max_hedges = whole_number(max_hedges, "max_hedges", least=0)
        self._delay = to_seconds(delay, "delay")
        self._on_discard = None if on_discard is None else function(on_discard, "on_discard")
        self._budget = check_budget(budget)

    def forgettable_at(self, last_call: float) -> float:
        return -math.inf if self._budget is None else self._budget.forgettable_at(last_call)

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        if context.blocking:
            message = "Hedging runs attempts as tasks, so it needs `await pipeline.execute(...)`"
            cast("Frame", context).spare()
            raise Misuse(NeedsLoopError(message))
        if self._budget is not None:
            self._budget.deposit(context)
        race = _Race(call, cast("Frame", context))
        try:
            try:
                decider = await self._decide(race, context)
            finally:
                race.call_off()
                await see_out(race.attempts)
            await self._discard(race, context, decider)
        except BaseException:
            await self._discard(race, context, None)
            raise
        return decider.unwrap()

    async def _decide(self, race: _Race, context: StrategyContext) -> Errand:
        """The attempt whose result or error the caller gets."""
        race.start()
        hedge_at = context.now() + self._delay
        spare = self._max_hedges
        failures = 0
        failed: list[Errand] = []
        causes: list[Outcome[Any] | None] = []  # of the hedges that are due; None is slowness
        while failures < len(race.attempts):
            attempt = await race.next_to_end(
                hedge_at - context.now() if spare and hedge_at < math.inf else None
            )
            if race.streamer is not None:
                if attempt is race.streamer:
                    return race.streamer
                continue
            if attempt is None:
                causes.append(None)
                hedge_at = math.inf
            elif (outcome := self._failure(attempt, context)) is None:
                return attempt
            else:
                causes.append(outcome)
                failed.append(attempt)
                failures += 1
                if asked_delay(outcome):
                    spare = 0
            # An attempt that has already ended may be the winner, so it is looked at first.
            if race.ended:
                continue
            for cause in causes[: spare if spare and context.repeatable else 0]:
                if self._budget is not None and not self._budget.withdraw(context):
                    context.emit(Event("budget_spent", self, outcome=cause))
                    spare = 0
                    break
                context.emit(Event("hedge", self, outcome=cause, attempt=len(race.attempts)))
                race.start()
                spare -= 1
                hedge_at = context.now() + self._delay
            causes.clear()
            # After a ban, the attempts that still run are refused, and will have no answer.
            while failed and failures < len(race.attempts) and context.repeatable:
                await self._release(failed.pop(), race, context)
        # An attempt that was refused has nothing to say, unless they all were.
        standing = [each for each in race.attempts if each not in race.released]
        return min(standing, key=lambda each: isinstance(each.error, NotRepeatableError))

    def _failure(self, attempt: Errand, context: StrategyContext) -> Outcome[Any] | None:
        """The attempt's outcome, if another attempt might do better."""
        error = attempt.error
        if error is None:
            if not self._judge.rejects(attempt.result, context):
                return None
            context.raise_if_aborted()
            context.report_retry_after(Success(attempt.result))
            return Success(attempt.result)
        if isinstance(error, NotRepeatableError):
            return Failure(error)
        if isinstance(error, Exception) and self._judge.acts_on(error, context):
            return Failure(original(error))
        return None

    async def _discard(self, race: _Race, context: StrategyContext, kept: Errand | None) -> None:
        for attempt in race.attempts:
            if kept is None or kept.error is not None or attempt.result is not kept.result:
                await self._release(attempt, race, context)

    async def _release(self, attempt: Errand, race: _Race, context: StrategyContext) -> None:
        if attempt.error is None and attempt not in race.released and not context.streaming:
            race.released.add(attempt)
            if not await context.discard(attempt.result, self._on_discard):
                race.released.remove(attempt)  # nothing was done to it, so it is still an answer


class _Race:
    """The attempts of one execution."""

    def __init__(self, call: Call, frame: Frame) -> None:
        self._call = call
        self._frame = frame
        self._gate = frame.gate()
        self._running: dict[Errand, Frame] = {}
        self.attempts: list[Errand] = []
        self.released: set[Errand] = set()
        self.ended: deque[Errand] = deque()
        self.streamer: Errand | None = None  # the attempt that has given a stream's first item

    def start(self) -> None:
        branch = self._frame.branch()
        attempt = Errand(functools.partial(self._call, branch))
        self._running[attempt] = branch
        self.attempts.append(attempt)

        def on_commit() -> None:
            self.streamer = attempt
            self.call_off(attempt)

        def on_end(_: object) -> None:
            self._running.pop(attempt, None)
            branch.end()
            self.ended.append(attempt)
            self._gate.open()

        branch.on_commit = on_commit
        attempt.task.add_done_callback(on_end)

    async def next_to_end(self, seconds: float | None) -> Errand | None:
        """The next attempt to end, or None if `seconds` pass first."""
        if not self.ended:
            self._gate = self._frame.gate()
            await self._frame.wait(self._gate, None if seconds is None else max(seconds, 0))
        return self.ended.popleft() if self.ended else None

    def call_off(self, kept: Errand | None = None) -> None:
        """Cancel the attempts that still run, each of them once."""
        for attempt in [each for each in self._running if each is not kept]:
            branch = self._running.pop(attempt)
            if not attempt.task.get_loop().is_closed() and attempt.task.cancel():
                branch.abandon("this hedged attempt is no longer needed")
