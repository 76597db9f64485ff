"""`on=` and `on_result=`: which outcomes a strategy takes for failures."""

from collections.abc import Callable
from typing import Any, TypeAlias

from carpool._core.options import ErrorFilter, ErrorTypes, error_filter, plain_function
from carpool.resilience._errors import RejectedError, original
from carpool.resilience._outcome import Failure
from carpool.resilience._strategy import StrategyContext

ResultFilter: TypeAlias = Callable[[Any], object]


class Judge:
    """Strategies catch `Exception` alone, and no predicate is asked once the caller has given up:
    whatever the call raised then says nothing about the service.
    """

    def __init__(self, on: ErrorFilter | None, on_result: ResultFilter | None) -> None:
        self._on = error_filter(Exception if on is None else on, "on")
        self._on_result = plain_function(on_result, "on_result")

    @property
    def reads_results(self) -> bool:
        return self._on_result is not None

    def rejects(self, result: object, context: StrategyContext) -> bool:
        """Whether `result` is a failure. A stream has no result."""
        if self._on_result is None or context.streaming:
            return False
        return bool(self._on_result(result))

    def acts_on(self, error: Exception, context: StrategyContext) -> bool:
        """Whether to retry or replace `error`. Raises the reason if the context has aborted."""
        context.raise_if_aborted()
        if context.committed or context.origin(error) == "caller":
            return False
        context.report_retry_after(Failure(error))
        return bool(self._on(original(error)))

    def blames(self, error: Exception, context: StrategyContext, spared: bool) -> bool | None:
        """Whether `error` shows that the service is unwell. None if it shows nothing either way."""
        origin = context.origin(error)
        if spared and isinstance(error, RejectedError) and not isinstance(error, TimeoutError):
            origin = "rejection" if origin == "call" else origin  # of a pipeline further in
        if origin == "caller" or (spared and origin != "rejection"):
            return None
        if origin == "call" or not isinstance(self._on, ErrorTypes):
            return bool(self._on(original(error))) or (None if spared else False)
        if origin == "timeout":
            return True
        # The call never reached the service, so it counts only if `on` names rejections.
        named = tuple(kind for kind in self._on.kinds if issubclass(kind, RejectedError))
        return isinstance(error, named) or None
