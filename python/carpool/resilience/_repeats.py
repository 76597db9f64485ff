"""What forbids another attempt: a step that must happen once, or an argument that is used up."""

import functools
import inspect
import math
import time
from typing import Any

from carpool._core.values import one_shots_in

_MARK = "_carpool_not_repeatable"


class Bans(dict[int | None, float]):
    """How many things forbid a repeat, by the attempt that they arose in. None is a strategy."""

    def by_another(self, attempt: int | None) -> bool:
        return attempt is not None and any(each not in (None, attempt) for each in self)

    def change(self, attempt: int | None, count: float) -> int:
        """Add `count`, or with minus infinity lift all that `attempt` may lift.

        Returns 1 if that makes the first ban, -1 if it ends the last, and otherwise 0.
        """
        before = bool(self)
        if count == -math.inf:
            for each in list(self) if attempt is None else (None, attempt):
                self.pop(each, None)
        elif (total := self.pop(attempt, 0) + count) > 0:
            self[attempt] = total
        return bool(self) - before


class Marks:
    """Carries a ban on an error, to callers that the context does not reach: those of a batch, or
    of a thread or process pool.

    A mark is a time. An execution heeds only those made since it began, as one exception object
    may be raised again by an unrelated call.
    """

    __slots__ = ("latest",)

    def __init__(self) -> None:
        self.latest = 0

    def put_on(self, error: BaseException) -> None:
        vars(error)[_MARK] = self.latest = max(time.time_ns(), self.latest + 1)

    @staticmethod
    def is_on(error: BaseException, since: int) -> bool:
        errors: list[BaseException | None] = [error]
        seen = set()
        while errors:
            if (each := errors.pop()) is not None and id(each) not in seen:
                if vars(each).get(_MARK, 0) > since:
                    return True
                seen.add(id(each))
                errors += each.__cause__, each.__context__
                if isinstance(each, BaseExceptionGroup):
                    errors += each.exceptions
        return False


MARKS = Marks()


def has_one_shot_argument(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    while isinstance(fn, functools.partial):
        fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords | kwargs
    if args and _is_method_of(args[0], fn):
        args = args[1:]  # an iterator may well retry the fetch of its own next page
    return any(True for _ in one_shots_in(args, kwargs))


def _is_method_of(instance: object, fn: Any) -> bool:
    if not inspect.isfunction(fn):
        return False
    owner = fn.__qualname__.rpartition(".")[0]
    return any(kind.__qualname__ == owner for kind in type(instance).__mro__)
