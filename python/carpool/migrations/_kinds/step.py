"""A migration whose batches are calls to a system that runs its own transactions."""

import asyncio
import inspect
import json
import math
from collections.abc import Callable
from typing import Any

from carpool.migrations._engine.state import Part
from carpool.migrations._kinds.protocol import Attempt, Work
from carpool.migrations._model.errors import (
    Failure,
    LimitExceededError,
    RefusedError,
    raise_if_ours,
    shown,
)
from carpool.migrations._model.specs import Progress
from carpool.migrations.stores._protocol import Store


class StepWork(Work):
    """A position here is the step's cursor as JSON text, out of reach of later edits to it."""

    transactional = False

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._usage: dict[str, float] = {}
        # Kept so that losing our own connection before the checkpoint does not repeat the call.
        self._last: tuple[int, Progress, str] | None = None

    async def open(self, store: Store) -> str:
        return json.dumps({"step": True})

    async def fresh_parts(self) -> list[Part]:
        return [Part(part=0, range_index=0, upper=None)]

    def usage(self, attempt: Attempt) -> dict[str, float]:
        return self._usage or {"time": attempt.meter.usage()["time"]}

    async def blame_next(self, part: Part) -> tuple[object, str]:
        return _place(part)

    async def run(self, attempt: Attempt) -> None:
        part = attempt.part
        if self._last is None or self._last[0] != part.batches:
            self._usage = {}
            try:
                self._last = part.batches, *await self._call(attempt)
            except LimitExceededError:
                raise
            except (Exception, asyncio.CancelledError) as error:
                raise_if_ours(error)
                raise Failure.of(error, *_place(part)) from error
        _, progress, attempt.position = self._last
        attempt.scanned, attempt.done = progress.processed, bool(progress.done)

    async def _call(self, attempt: Attempt) -> tuple[Progress, str]:
        before = attempt.position or "null"
        progress = self._fn(json.loads(before), attempt.size)
        if inspect.isawaitable(progress):
            progress = await progress
        if not isinstance(progress, Progress):
            raise RefusedError(f"the step returned {shown(progress)}. It must return a Progress.")
        try:
            position = json.dumps(progress.cursor, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise RefusedError(f"the step's cursor must be a JSON value: {error}") from None
        if position == before and not progress.processed and not progress.done:
            raise RefusedError(
                "the step processed nothing, kept its cursor and is not done, so it would never end"
            )
        reported = {str(metric): float(used) for metric, used in progress.usage.items()}
        usage = {"time": attempt.meter.usage()["time"]} | reported
        self._usage = {metric: used for metric, used in usage.items() if math.isfinite(used)}
        return progress, position


def _place(part: Part) -> tuple[object, str]:
    cursor = json.loads(part.position or "null")
    return cursor, f"cursor {shown(cursor)}"
