"""`on=` and `on_result=`: which outcomes a strategy takes for failures."""

from collections.abc import Callable
from typing import Any, TypeAlias

from carpool._core.options import ErrorFilter, error_filter, plain_function
from carpool.resilience._invoke import original
from carpool.resilience._strategy import StrategyContext

ResultFilter: TypeAlias = Callable[[Any], object]


class Judging:
    """A base for strategies that act on failures.

    They catch `Exception` alone, and ask nothing here once their context has aborted: whatever
    the call raised then says nothing about the service.
    """

    def __init__(self, on: ErrorFilter | None, on_result: ResultFilter | None) -> None:
        self._on = error_filter(Exception if on is None else on, "on")
        self._on_result = plain_function(on_result, "on_result")

    def _is_dormant(self) -> bool:
        """Whether `run` does nothing at all until the call raises."""
        return False

    def _acts_on(self, error: Exception, context: StrategyContext) -> bool:
        """Whether to retry or replace `error`. Raises the reason if the context has aborted."""
        context._raise_if_aborted()
        return bool(self._handles(error, context))

    def _handles(self, error: Exception, context: StrategyContext) -> bool | None:
        """Whether `error` is a failure. None if it is the caller's cancellation in disguise."""
        if error is (context._root or context)._interruption:
            return None
        return bool(self._on(original(error)))
