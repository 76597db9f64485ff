"""Carries a `split_on` error out of a pipeline, unseen by its strategies."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any


class Passing(BaseException):
    """Strategies neither retry, count nor replace what is not an `Exception`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class PassBy:
    """A strategy that goes just inside each of the user's."""

    def __init__(self, splits: Callable[[BaseException], object]) -> None:
        self._splits = splits

    async def run(self, call: Callable[[Any], Awaitable[Any]], context: Any, /) -> Any:
        try:
            return await call(context)
        except Exception as error:
            if self._splits(error):
                raise Passing(error) from None
            raise
