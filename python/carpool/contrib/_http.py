"""The rules that httpx and requests share: what may be sent again, and what is a failure."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from carpool import current_context
from carpool.resilience import Pipeline, StrategyContext, Success

TRANSIENT_STATUSES = frozenset([408, 429, 502, 503, 504])
_IDEMPOTENT = frozenset(["GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"])

# A socket gets a moment more than the pipeline has, so that the error is the pipeline's timeout.
GRACE = 0.01


class Attempt:
    """One sending of a request. It tells the pipelines around it whether another may follow."""

    def __init__(
        self,
        method: str,
        headers: Mapping[str, Any],
        is_in_memory: bool,
        close: Callable[[Any], object],
    ) -> None:
        self.context = cast("StrategyContext", current_context())
        self.context.on_discard(close)
        self.is_in_memory = is_in_memory
        is_idempotent = method.upper() in _IDEMPOTENT or bool(headers.get("Idempotency-Key"))
        self._is_banned = not (is_idempotent and is_in_memory)
        if self._is_banned:
            self.context.set_repeatable(False)

    def had_no_effect(self) -> None:
        if self._is_banned:
            self._is_banned = False
            self.context.set_repeatable(True)

    def answered(self, response: Any) -> None:
        """The headers have come."""
        self.context.report_retry_after(Success(response))
        if response.status_code == 429 and self.is_in_memory:
            self.had_no_effect()

    def capped(self, seconds: float | None) -> float | None:
        """A timeout that does not outlast the deadline."""
        if (remaining := self.context.remaining) is None:
            return seconds
        return remaining + GRACE if seconds is None else min(seconds, remaining + GRACE)


def check_pipeline(pipeline: Pipeline) -> Pipeline:
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"pipeline must be a Pipeline, not {type(pipeline).__name__}")
    return pipeline


def not_a_response(answer: object, kind: str) -> TypeError:
    return TypeError(
        f"a strategy answered with {type(answer).__name__}: "
        f"a fallback for a request must be a {kind}.Response"
    )
