"""Answer with something else when a call fails."""

import functools
import io
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

from carpool._core.options import ErrorFilter, function
from carpool._core.values import one_shots_in, own_copy
from carpool.resilience._attempt import call_function
from carpool.resilience._errors import original
from carpool.resilience._frame import Frame
from carpool.resilience._judge import Judge, ResultFilter
from carpool.resilience._outcome import Failure, Outcome, Success
from carpool.resilience._running import run_in
from carpool.resilience._strategy import Call, Discard, Event, FastPath, StrategyContext, check_name

_NOT_GIVEN: Any = object()


class Fallback:
    """Replaces a failure with another answer. It emits `"fallback"`.

    Args:
        value: The answer. Give this or `action`. Each caller gets a copy of the lists, dicts, sets
            and arrays in it, and an iterator starts over for each.
        action: Gets the `Outcome`, and returns the answer or raises. It may be async, unless the
            caller is blocking.
        on: The errors to replace: exception types, or a predicate. By default, every `Exception`.
        on_result: A predicate that picks results to replace.
        on_discard: Releases a result that was replaced, once `action` has seen it. It may be
            async, unless the caller is blocking.
        name: Tells it from others, in events, errors and metrics.
    """

    def __init__(
        self,
        *,
        value: object = _NOT_GIVEN,
        action: Callable[[Outcome[Any]], object] | None = None,
        on: ErrorFilter | None = None,
        on_result: ResultFilter | None = None,
        on_discard: Discard | None = None,
        name: str | None = None,
    ) -> None:
        self.name = check_name(name)
        self._judge = Judge(on, on_result)
        if (value is _NOT_GIVEN) == (action is None):
            raise TypeError("Fallback takes exactly one of value= and action=")
        self._value = _reusable(value)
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
                context.report_retry_after(Success(result))
                answer = await self._replace(Success(result), context)
            else:
                answer = result
            return answer
        finally:
            if answer is not result:
                await context.discard(result, self._on_discard)

    def forgettable_at(self, last_call: float) -> float:
        return -math.inf

    def fast_path(self) -> FastPath | None:
        return None if self._judge.reads_results else FastPath()

    async def _replace(self, outcome: Outcome[Any], context: StrategyContext) -> Any:
        context.emit(Event("fallback", self, outcome=outcome))
        if self._action is None:
            return iter(self._value) if isinstance(self._value, _Replay) else own_copy(self._value)
        action = functools.partial(call_function, call=(self._action, (outcome,), {}))
        return await run_in(cast("Frame", context).branch(), action, None)


class _Replay:
    """Gives an iterator's items any number of times, and reads it only as far as is asked."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source = source
        self._items: list[Any] = []
        self._error: Exception | None = None
        self._lock = threading.RLock()

    def __iter__(self) -> Iterator[Any]:
        for place in itertools.count():
            with self._lock:
                if place == len(self._items) and self._error is None:
                    try:
                        self._items.extend(itertools.islice(self._source, 1))
                    except Exception as error:
                        self._error = error
                if place == len(self._items):
                    if self._error is not None:
                        raise self._error.with_traceback(None)
                    return
            yield own_copy(self._items[place])


def _reusable(value: object) -> object:
    for each in one_shots_in(value):
        if each is value and isinstance(each, Iterator) and not isinstance(each, io.IOBase):
            return _Replay(each)
        if type(each) not in (io.BytesIO, io.StringIO):
            raise TypeError(
                f"value has a {type(each).__name__}, which the first caller would use up. "
                "Give action=, a function that makes a new one."
            )
    return value
