"""Answer with something else when a call fails."""

from collections.abc import Callable
from typing import Any

from carpool._core.options import ErrorFilter, function
from carpool.resilience._events import Event
from carpool.resilience._invoke import invoke_in_branch, original
from carpool.resilience._judge import Judging, ResultFilter
from carpool.resilience._outcome import Failure, Outcome, Success
from carpool.resilience._strategy import Call, StrategyContext

_NOT_GIVEN: Any = object()


class Fallback(Judging):
    """Replaces a failure with `value`, or with what `action(outcome)` returns or raises.

    The action may be async, unless the caller is blocking.
    """

    def __init__(
        self,
        *,
        value: object = _NOT_GIVEN,
        action: Callable[[Outcome[Any]], object] | None = None,
        on: ErrorFilter | None = None,
        on_result: ResultFilter | None = None,
    ) -> None:
        super().__init__(on, on_result)
        if (value is _NOT_GIVEN) == (action is None):
            raise TypeError("Fallback takes exactly one of value= and action=")
        self._value = value
        self._action = None if action is None else function(action, "action")

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        try:
            result = await call(context)
        except Exception as error:
            if not self._acts_on(error, context):
                raise
            return await self._replace(Failure(original(error)), context)
        if self._on_result is None or not self._on_result(result):
            return result
        context._raise_if_aborted()
        return await self._replace(Success(result), context)

    def _is_dormant(self) -> bool:
        return type(self) is Fallback and self._on_result is None

    async def _replace(self, outcome: Outcome[Any], context: StrategyContext) -> Any:
        context.emit(Event("fallback", self, outcome=outcome))
        if self._action is None:
            return self._value
        return await invoke_in_branch(context, instead=(self._action, (outcome,), {}))
