"""Answer with something else when a call fails."""

import functools
from collections.abc import Callable
from typing import Any, cast

from carpool._core.options import ErrorFilter, function
from carpool.resilience._attempt import call_function, run_in
from carpool.resilience._errors import original
from carpool.resilience._frame import Frame
from carpool.resilience._judge import Judge, ResultFilter
from carpool.resilience._outcome import Failure, Outcome, Success
from carpool.resilience._strategy import Call, Discard, Event, FastPath, StrategyContext

_NOT_GIVEN: Any = object()


class Fallback:
    """Replaces a failure with another answer. It emits `"fallback"`.

    Args:
        value: The answer. Give this or `action`.
        action: Gets the `Outcome`, and returns the answer or raises. It may be async, unless the
            caller is blocking.
        on: The errors to replace: exception types, or a predicate. By default, every `Exception`.
        on_result: A predicate that picks results to replace.
        on_discard: Releases a result that was replaced, once `action` has seen it. It may be
            async, unless the caller is blocking.
    """

    def __init__(
        self,
        *,
        value: object = _NOT_GIVEN,
        action: Callable[[Outcome[Any]], object] | None = None,
        on: ErrorFilter | None = None,
        on_result: ResultFilter | None = None,
        on_discard: Discard | None = None,
    ) -> None:
        self._judge = Judge(on, on_result)
        if (value is _NOT_GIVEN) == (action is None):
            raise TypeError("Fallback takes exactly one of value= and action=")
        self._value = value
        self._action = None if action is None else function(action, "action")
        self._on_discard = None if on_discard is None else function(on_discard, "on_discard")

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        try:
            result = await call(context)
        except Exception as error:
            if not self._judge.acts_on(error, context):
                raise
            return await self._replace(Failure(original(error)), context)
        answer = _NOT_GIVEN
        try:
            if self._judge.rejects(result, context):
                context.raise_if_aborted()
                answer = await self._replace(Success(result), context)
            else:
                answer = result
            return answer
        finally:
            if answer is not result:
                await context.discard(result, self._on_discard)

    def fast_path(self) -> FastPath | None:
        return None if self._judge.reads_results else FastPath()

    async def _replace(self, outcome: Outcome[Any], context: StrategyContext) -> Any:
        context.emit(Event("fallback", self, outcome=outcome))
        if self._action is None:
            return self._value
        action = functools.partial(call_function, call=(self._action, (outcome,), {}))
        return await run_in(cast("Frame", context).branch(), action)
