"""Functions that watch a whole process, for tracing and metrics."""

import logging
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from carpool._core.options import function, plain_function

_T = TypeVar("_T")

_log = logging.getLogger("carpool")


class Observers(Generic[_T]):
    """The functions that want each `_T`. It is false while there are none."""

    def __init__(self) -> None:
        # Any thread may add, remove or read: each is one operation on the dictionary.
        self._functions: dict[object, Callable[[_T], Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._functions)

    def add(self, observer: Callable[[_T], object]) -> Callable[[], None]:
        """Returns a function that removes the observer."""
        token = object()
        self._functions[token] = plain_function(function(observer, "observer"), "observer")

        def remove() -> None:
            self._functions.pop(token, None)

        return remove

    def notify(self, value: _T) -> list[Any]:
        """Call each observer, and return what they return. One that fails is logged."""
        answers = []
        for observer in self._functions.copy().values():
            try:
                answers.append(observer(value))
            except Exception:
                _log.exception("the observer %r failed", observer)
        return answers
