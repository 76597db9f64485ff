"""The caller's task, and what to make of a failure when its count of cancellations has risen."""

from __future__ import annotations

import asyncio
import sys
from asyncio import AbstractEventLoop, CancelledError, Task
from collections.abc import Callable
from typing import Any

from carpool.resilience._strategy import StrategyContext

current_task: Callable[[AbstractEventLoop], Task[Any] | None]
if sys.version_info >= (3, 12):
    current_task = asyncio.current_task
else:
    # There `asyncio.current_task` is this look-up, behind a Python call that triples its cost.
    current_task = asyncio.tasks._current_tasks.get  # type: ignore[attr-defined]


def review(context: StrategyContext, error: Exception, task: Task[Any], before: int) -> None:
    """The call in `context` raised `error`. `before` is `task.cancelling()` from its start."""
    if task.cancelling() <= before:
        return
    if stems_from_cancellation(error):
        # A failed clean-up took the place of the CancelledError. Retrying would defeat the caller.
        (context._root or context)._interruption = error
        context._abandon()
    elif not context._is_aborted():
        # Before Python 3.13 a TaskGroup whose child fails leaves the count up. The timeouts that
        # are still running must not take that for somebody's cancellation.
        node = context._parent
        while node is not None:
            if isinstance(node, StrategyContext) and node._task is task:
                node._cancelling = task.cancelling()
            node = node._parent


def stems_from_cancellation(error: BaseException | None) -> bool:
    """Whether `error` arose while a CancelledError was on its way out."""
    seen = set()
    # A TimeoutError is where some timeout took its own cancellation back.
    while error is not None and not isinstance(error, TimeoutError) and id(error) not in seen:
        if isinstance(error, CancelledError):
            return True
        if isinstance(error, BaseExceptionGroup):
            return all(map(stems_from_cancellation, error.exceptions))
        seen.add(id(error))
        error = error.__context__
    return False
