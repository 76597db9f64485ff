"""Try again after a delay."""

import math
import random
from collections.abc import Callable, Iterable
from typing import Any, Literal, cast

from carpool._core.clock import Clock
from carpool._core.durations import Duration, to_seconds
from carpool._core.options import (
    ErrorFilter,
    flag,
    function,
    plain_function,
    whole_number,
    wrong_type,
)
from carpool.resilience._chain import drive
from carpool.resilience._errors import CircuitOpenError, original
from carpool.resilience._execution import Mode
from carpool.resilience._hints import asked_delay, read_hint
from carpool.resilience._judge import Judge, ResultFilter
from carpool.resilience._outcome import Failure, Outcome, Success
from carpool.resilience._running import whole_runner
from carpool.resilience._strategies.retry_budget import RetryBudget, check_budget
from carpool.resilience._strategy import (
    SLACK,
    Call,
    Discard,
    Event,
    FastPath,
    StrategyContext,
    check_name,
)

_GROWTH: dict[str, Callable[[int], float]] = {
    "exponential": lambda retry: 2.0 ** min(retry, 1023),  # the largest power that a float holds
    "linear": lambda retry: retry + 1,
    "constant": lambda retry: 1,
}


class Retry:
    """Calls again after a failure. When it stops, the last error or result is passed on as it is.

    Retry only calls that are safe to repeat: one that timed out may have taken effect. A call
    with a generator, a file or another one-shot iterator among its arguments is not repeated,
    unless it says `current_context().set_repeatable(True)`.

    It emits `"retry"`, `"budget_spent"` and `"gave_up"`, whose `reason` is `"max_retries"`,
    `"max_elapsed"`, `"max_retry_after"`, `"budget"` or `"not_repeatable"`.

    Args:
        max_retries: The most attempts after the first. `math.inf` never stops.
        delay: The first wait.
        backoff: `"exponential"` doubles the wait each time, `"linear"` adds `delay` to it, and
            `"constant"` keeps it.
        max_delay: The cap on that wait, the first included.
        jitter: Wait a random time between zero and that, so that callers do not return together.
        max_elapsed: No attempt is planned for later than this after the first. One that wakes
            too late is not made, unless the last result has been discarded by then.
        delay_for: Gets the `Outcome`, and returns the least wait: a duration, or the text of a
            `Retry-After` header. Without it, or if it gives None or something unreadable, the
            error's `retry_after` attribute is used, or the result's `carpool_retry_after`, or the
            header of a response that is the result or belongs to the error. A `RateLimit` that the
            call passes through holds its other calls back for as long.
        max_retry_after: Retrying ends if that least wait is longer than this.
        on: The errors to retry: exception types, or a predicate. By default, every `Exception`
            but `CircuitOpenError`.
        on_result: A predicate that picks results to retry.
        on_discard: Releases each result that the caller will not get, such as an open response,
            before the wait. It may be async, unless the caller is blocking.
        budget: A `RetryBudget` that each retry must fit in.
        name: Tells it from others, in events, errors and metrics.
    """

    def __init__(
        self,
        *,
        max_retries: int | float = 3,
        delay: Duration = "100ms",
        backoff: Literal["exponential", "linear", "constant"] = "exponential",
        max_delay: Duration = "30s",
        jitter: bool = True,
        max_elapsed: Duration | None = None,
        delay_for: Callable[[Outcome[Any]], Duration | None] | None = None,
        max_retry_after: Duration = "5m",
        on: ErrorFilter | None = None,
        on_result: ResultFilter | None = None,
        on_discard: Discard | None = None,
        budget: RetryBudget | None = None,
        name: str | None = None,
    ) -> None:
        self.name = check_name(name)
        self._judge = Judge(_unless_circuit_open if on is None else on, on_result)
        if not isinstance(backoff, str):
            raise wrong_type("backoff", "text", backoff)
        if backoff not in _GROWTH:
            raise ValueError(f"backoff must be one of {list(_GROWTH)}, not {backoff!r}")
        self._max_retries = (
            math.inf
            if max_retries == math.inf
            else whole_number(max_retries, "max_retries", least=0)
        )
        self._delay = to_seconds(delay, "delay")
        self._backoff = backoff
        self._max_delay = to_seconds(max_delay, "max_delay")
        self._jitter = flag(jitter, "jitter")
        self._max_elapsed = None if max_elapsed is None else to_seconds(max_elapsed, "max_elapsed")
        self._delay_for = plain_function(delay_for, "delay_for")
        self._max_retry_after = to_seconds(max_retry_after, "max_retry_after")
        self._on_discard = None if on_discard is None else function(on_discard, "on_discard")
        self._budget = check_budget(budget)

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        if self._budget is not None:
            self._budget.deposit(context)
        latest = math.inf if self._max_elapsed is None else context.now() + self._max_elapsed
        retry = 0
        while True:
            try:
                result = await call(context)
            except Exception as error:
                if not self._judge.acts_on(error, context):
                    raise
                delay = self._plan(context, Failure(original(error)), retry, latest)
                if delay is None:
                    raise
                if not await _wake_in_time(context, delay, latest):
                    self._give_up(context, Failure(original(error)), retry, "max_elapsed")
                    raise
            else:
                try:
                    if not self._judge.rejects(result, context):
                        return result
                    context.raise_if_aborted()
                    if (delay := self._plan(context, Success(result), retry, latest)) is None:
                        return result
                except BaseException:
                    await context.discard(result, self._on_discard)
                    raise
                is_gone = await context.discard(result, self._on_discard)
                if not await _wake_in_time(context, delay, latest) and not is_gone:
                    self._give_up(context, Success(result), retry, "max_elapsed")
                    return result
            retry += 1

    def fast_path(self) -> FastPath | None:
        is_idle = self._max_elapsed is None and self._budget is None
        return FastPath() if is_idle and not self._judge.reads_results else None

    def forgettable_at(self, last_call: float) -> float:
        return -math.inf if self._budget is None else self._budget.forgettable_at(last_call)

    def _plan(
        self,
        context: StrategyContext,
        outcome: Outcome[Any],
        retry: int,
        latest: float,
        share: float | None = None,
    ) -> float | None:
        """Announce the retry after `outcome`, and return its delay. None if there is to be none."""
        asked = None if self._delay_for is None else read_hint(self._delay_for(outcome))
        if asked is None:
            asked = asked_delay(outcome) or 0.0
        context.report_retry_after(outcome, asked)
        delay = min(self._delay * _GROWTH[self._backoff](retry), self._max_delay)
        if self._jitter:
            delay = random.uniform(0, delay) if share is None else share * delay
        delay = max(asked, delay)
        if retry >= self._max_retries:
            reason = "max_retries"
        elif not context.repeatable:
            reason = "not_repeatable"
        elif asked > self._max_retry_after or asked == math.inf:
            reason = "max_retry_after"
        elif context.now() + delay > latest + SLACK:
            reason = "max_elapsed"
        elif self._budget is not None and not self._budget.withdraw(context):
            context.emit(Event("budget_spent", self, outcome=outcome))
            reason = "budget"
        else:
            context.emit(Event("retry", self, outcome=outcome, attempt=retry + 1, delay=delay))
            return delay
        self._give_up(context, outcome, retry, reason)
        return None

    def _give_up(
        self, context: StrategyContext, outcome: Outcome[Any], retry: int, reason: str
    ) -> None:
        context.emit(Event("gave_up", self, outcome=outcome, attempt=retry + 1, reason=reason))

    def _plan_item(
        self, context: StrategyContext, result: object, retries: int, began: float, share: float
    ) -> float | None:
        if self._budget is not None and not retries:
            context.data.pop(self._budget, None)  # each item is a call of its own
            self._budget.deposit(context)
        outcome: Outcome[Any]
        if isinstance(result, Exception) and self._judge.acts_on(result, context):
            outcome = Failure(result)
        elif not isinstance(result, BaseException) and self._judge.rejects(result, context):
            outcome = Success(result)
        else:
            return None
        latest = math.inf if self._max_elapsed is None else began + self._max_elapsed
        return self._plan(context, outcome, retries, latest, share)


def plan_items(
    retry: Retry,
    clock: Clock,
    items: Iterable[tuple[object, int, float]],
    fn: Callable[..., Any] | None = None,
) -> list[float | None]:
    """For each item of a call of `fn`, the wait before it is sent again; or None.

    An item is its result or error, its retries so far, and when it began. All get the same jitter,
    so that those which failed together go together.
    """
    share = random.random()

    async def plan(context: StrategyContext) -> list[float | None]:
        return [retry._plan_item(context, *item, share) for item in items]  # noqa: SLF001

    execute = whole_runner(None, Mode(clock, None, blocking=True), plan)
    return cast("list[float | None]", drive(execute, (fn or plan_items, (), {})))


async def _wake_in_time(context: StrategyContext, delay: float, latest: float) -> bool:
    await context.sleep(delay)
    # A busy loop or machine may have made the wait longer than planned.
    return context.now() <= latest + SLACK


def _unless_circuit_open(error: BaseException) -> bool:
    return not isinstance(error, CircuitOpenError)
