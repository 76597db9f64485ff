"""A bulk call on its way to an executor, and how many of them that executor runs at once."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

from carpool._native import reordered
from carpool.batching import _forks
from carpool.batching._buffers import detached

# What a bulk call returned, and whether it changed the order of its list.
Called = tuple[Any, bool]


class Deserted(BaseException):
    """Every caller left before the call. Strategies neither retry, count nor replace this."""


def _call(bulk: Callable[[list[Any]], Any], items: list[Any]) -> Called:
    """Runs in the worker, whose next job may overwrite this one's results."""
    given = items.copy()
    return detached(bulk(given), kept=True), reordered(items, given)


class Job:
    """Asks for its items only when a worker is free, so that callers can leave until then."""

    def __init__(self, bulk: Callable[[list[Any]], Any], board: Callable[[], list[Any]]) -> None:
        self._bulk = bulk
        self._board = board
        self._context = contextvars.copy_context()

    def __call__(self) -> Called | None:
        return self._context.run(self._boarded())

    def __reduce__(self) -> tuple[Any, ...]:
        """A process pool pickles a job as it hands it over. The context stays behind."""
        return functools.partial, (self._boarded(),)

    def _boarded(self) -> Callable[[], Called | None]:
        items = self._board()
        return functools.partial(_call, self._bulk, items) if items else _nothing


def _nothing() -> None:
    """The job of a batch that its callers have left, and of a probe."""


class Workers:
    """An executor does not say how many workers it has, so `probe` finds that out."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._used_in: int | None = None
        self.known = 1

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        if self._used_in not in (None, _forks.generation):
            # A forked child has none of the executor's workers, and would wait for ever.
            self._executor = ThreadPoolExecutor(self.known)
        self._used_in = _forks.generation
        return self._executor.submit(job)

    def probe(self, ahead: list[Future[Any]], done: Callable[[], object]) -> None:
        """Queue an empty job. Those `ahead` of it that outlast it had a worker each, as it did."""

        def count(probe: Future[Any]) -> None:
            if not probe.cancelled():
                self.known = max(self.known, 1 + sum(not each.done() for each in ahead))
            done()

        self.submit(_nothing).add_done_callback(count)
