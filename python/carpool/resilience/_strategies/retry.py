"""Try again after a delay."""

import contextlib
import math
import random
import time
from collections.abc import Callable
from datetime import UTC, timedelta
from typing import Any, Literal

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import ErrorFilter, flag, plain_function, whole_number, wrong_type
from carpool.resilience._errors import CircuitOpenError
from carpool.resilience._events import Event
from carpool.resilience._invoke import original
from carpool.resilience._judge import Judging, ResultFilter
from carpool.resilience._outcome import Failure, Outcome, Success
from carpool.resilience._strategy import SLACK, Call, StrategyContext

_GROWTH: dict[str, Callable[[int], float]] = {
    "exponential": lambda retry: 2.0 ** min(retry, 1023),  # the largest power that a float holds
    "linear": lambda retry: retry + 1,
    "constant": lambda retry: 1,
}


class Retry(Judging):
    """Calls again after a failure, up to `max_retries` times (`math.inf`: no bound).

    The wait starts at `delay`, grows by `backoff` and is capped at `max_delay`; `jitter` picks
    a random part of it. It is never shorter than `delay_for(outcome)`, or else the error's
    `retry_after`. Retrying ends when that asks for more than `max_retry_after`, or when the next
    attempt would start after `max_elapsed`. The last error or result is then passed on as it is.
    Unless `on` says so, `CircuitOpenError` is not retried.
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
    ) -> None:
        super().__init__(_unless_circuit_open if on is None else on, on_result)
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
        self._growth = _GROWTH[backoff]
        self._max_delay = to_seconds(max_delay, "max_delay")
        self._jitter = flag(jitter, "jitter")
        self._max_elapsed = None if max_elapsed is None else to_seconds(max_elapsed, "max_elapsed")
        self._delay_for = plain_function(delay_for, "delay_for")
        self._max_retry_after = to_seconds(max_retry_after, "max_retry_after")

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        latest = None if self._max_elapsed is None else context.now() + self._max_elapsed + SLACK
        retry = 0
        while True:
            try:
                result = await call(context)
            except Exception as error:
                if not self._acts_on(error, context):
                    raise
                if not await self._back_off(context, Failure(original(error)), retry, latest):
                    raise
            else:
                if self._on_result is None or not self._on_result(result):
                    return result
                context._raise_if_aborted()
                if not await self._back_off(context, Success(result), retry, latest):
                    return result
            retry += 1

    def _is_dormant(self) -> bool:
        return type(self) is Retry and self._on_result is None and self._max_elapsed is None

    async def _back_off(
        self, context: StrategyContext, outcome: Outcome[Any], retry: int, latest: float | None
    ) -> bool:
        """Wait for the retry after `outcome`. False if there is to be none."""
        if retry >= self._max_retries:
            return False
        asked = self._asked_delay(outcome)
        if asked > self._max_retry_after or asked == math.inf:
            return False
        delay = min(self._delay * self._growth(retry), self._max_delay)
        delay = max(asked, random.uniform(0, delay) if self._jitter else delay)
        if latest is not None and context.now() + delay > latest:
            return False
        context.emit(Event("retry", self, outcome=outcome, attempt=retry + 1, delay=delay))
        await context.sleep(delay)
        # A busy loop or machine may have made the wait longer than planned.
        return latest is None or context.now() <= latest

    def _asked_delay(self, outcome: Outcome[Any]) -> float:
        if self._delay_for is not None and (asked := self._delay_for(outcome)) is not None:
            return _read_delay(asked, "the result of delay_for")
        if isinstance(outcome, Failure):
            # Any library's error may have an attribute of this name, holding anything.
            with contextlib.suppress(TypeError, ValueError):
                return _read_delay(getattr(outcome.error, "retry_after", 0), "retry_after")
        return 0.0


def _unless_circuit_open(error: BaseException) -> bool:
    return not isinstance(error, CircuitOpenError)


def _read_delay(value: object, name: str) -> float:
    """A duration, or the text of a Retry-After header. A time now past is zero."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, OverflowError):
            value = _read_header(value)
    elif isinstance(value, timedelta):
        value = value.total_seconds()
    return 0.0 if isinstance(value, int | float) and value < 0 else to_seconds(value, name)


def _read_header(text: str) -> float:
    """The seconds that a Retry-After header asks for, as a number or as a date."""
    with contextlib.suppress(ValueError):
        return float(text)
    from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

    moment = parsedate_to_datetime(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
