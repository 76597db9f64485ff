"""Try again after a delay."""

import contextlib
import math
import random
import time
from collections.abc import Callable
from datetime import UTC, timedelta
from typing import Any, Literal

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import (
    ErrorFilter,
    flag,
    function,
    plain_function,
    whole_number,
    wrong_type,
)
from carpool.resilience._errors import CircuitOpenError, original
from carpool.resilience._judge import Judge, ResultFilter
from carpool.resilience._outcome import Failure, Outcome, Success
from carpool.resilience._strategies.retry_budget import RetryBudget, check_budget
from carpool.resilience._strategy import SLACK, Call, Discard, Event, FastPath, StrategyContext

_GROWTH: dict[str, Callable[[int], float]] = {
    "exponential": lambda retry: 2.0 ** min(retry, 1023),  # the largest power that a float holds
    "linear": lambda retry: retry + 1,
    "constant": lambda retry: 1,
}


class Retry:
    """Calls again after a failure. When it stops, the last error or result is passed on as it is.

    Retry only calls that are safe to repeat: one that timed out may have taken effect. It emits
    `"retry"` and `"budget_spent"`.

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
            error's `retry_after` attribute is used, or the result's `carpool_retry_after`.
        max_retry_after: Retrying ends if that least wait is longer than this.
        on: The errors to retry: exception types, or a predicate. By default, every `Exception`
            but `CircuitOpenError`.
        on_result: A predicate that picks results to retry.
        on_discard: Releases each result that the caller will not get, such as an open response,
            before the wait. It may be async, unless the caller is blocking.
        budget: A `RetryBudget` that each retry must fit in.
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
    ) -> None:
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
                if delay is None or not await _wake_in_time(context, delay, latest):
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
                    return result
            retry += 1

    def fast_path(self) -> FastPath | None:
        is_idle = self._max_elapsed is None and self._budget is None
        return FastPath() if is_idle and not self._judge.reads_results else None

    def _plan(
        self, context: StrategyContext, outcome: Outcome[Any], retry: int, latest: float
    ) -> float | None:
        """Announce the retry after `outcome`, and return its delay. None if there is to be none."""
        if retry >= self._max_retries or not context.repeatable:
            return None
        asked = self._asked_delay(outcome)
        if asked > self._max_retry_after or asked == math.inf:
            return None
        delay = min(self._delay * _GROWTH[self._backoff](retry), self._max_delay)
        delay = max(asked, random.uniform(0, delay) if self._jitter else delay)
        if context.now() + delay > latest + SLACK:
            return None
        if self._budget is not None and not self._budget.withdraw(context):
            context.emit(Event("budget_spent", self, outcome=outcome))
            return None
        context.emit(Event("retry", self, outcome=outcome, attempt=retry + 1, delay=delay))
        return delay

    def _asked_delay(self, outcome: Outcome[Any]) -> float:
        asked = None if self._delay_for is None else _read_hint(self._delay_for(outcome))
        if asked is None:
            # Any library's error may have an attribute of this name, which may do anything.
            with contextlib.suppress(Exception):
                if isinstance(outcome, Failure):
                    asked = _read_hint(getattr(outcome.error, "retry_after", None))
                else:
                    asked = _read_hint(getattr(outcome.value, "carpool_retry_after", None))
        return asked or 0.0


async def _wake_in_time(context: StrategyContext, delay: float, latest: float) -> bool:
    await context.sleep(delay)
    # A busy loop or machine may have made the wait longer than planned.
    return context.now() <= latest + SLACK


def _unless_circuit_open(error: BaseException) -> bool:
    return not isinstance(error, CircuitOpenError)


def _read_hint(hint: object) -> float | None:
    """A duration or a Retry-After header as seconds, zero if past. None if it cannot be read."""
    if isinstance(hint, bytes):
        hint = hint.decode("latin-1")
    if isinstance(hint, str):
        with contextlib.suppress(ValueError, OverflowError):
            hint = _read_header(hint)
    elif isinstance(hint, timedelta):
        hint = hint.total_seconds()
    if isinstance(hint, int | float) and hint < 0:
        return 0.0
    try:
        return to_seconds(hint, "the hint")
    except (TypeError, ValueError):
        return None


def _read_header(text: str) -> float:
    """The seconds that a Retry-After header asks for, as a number or as a date."""
    with contextlib.suppress(ValueError):
        if math.isfinite(seconds := float(text)):
            return seconds
    from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

    moment = parsedate_to_datetime(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
