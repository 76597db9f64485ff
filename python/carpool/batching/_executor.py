"""A bulk call on its way to an executor."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Deserted(BaseException):
    """Every caller left before the call. Strategies neither retry, count nor replace this."""


class Job:
    """Asks for its items only when a worker is free, so that callers can leave until then."""

    def __init__(self, bulk: Callable[[list[Any]], Any], board: Callable[[], list[Any]]) -> None:
        self._bulk = bulk
        self._board = board
        self._context = contextvars.copy_context()
        self._deserted = False

    def __call__(self) -> Any:
        return self._context.run(self._boarded())

    def __reduce__(self) -> tuple[Any, ...]:
        """A process pool pickles a job as it hands it over. The context stays behind."""
        return functools.partial, (self._boarded(),)

    def outcome(self, future: Future[Any]) -> Any:
        result = future.result()
        if self._deserted:
            raise Deserted
        return result

    def _boarded(self) -> Callable[[], Any]:
        items = self._board()
        self._deserted = not items
        return functools.partial(self._bulk, items) if items else list
