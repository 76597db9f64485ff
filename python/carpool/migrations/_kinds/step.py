"""A migration whose batches are calls to a system that runs its own transactions."""

import asyncio
import inspect
import json
import math
from collections.abc import Callable
from typing import Any

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.protocol import Batch, Kind, Request, Result
from carpool.migrations._model.errors import (
    FatalError,
    LimitExceededError,
    RefusedError,
    raise_if_ours,
    shown,
)
from carpool.migrations._model.plan import Plan
from carpool.migrations._model.specs import Progress
from carpool.migrations.stores._protocol import Store


class StepKind(Kind):
    """A position here is the step's cursor as JSON text, out of reach of later edits to it."""

    transactional = False
    can_dry_run = False

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._last: _Step | None = None

    async def open(self, store: Store) -> None:
        pass

    def plan(self) -> Plan:
        return Plan("step")

    def batch(self, request: Request) -> Batch:
        # Losing our own connection before the checkpoint must not repeat a call that succeeded.
        if self._last is None or not self._last.answers(request):
            self._last = _Step(self._fn, request)
        return self._last

    async def locate(self, request: Request) -> tuple[object, str]:
        return _place(request)


class _Step(Batch):
    def __init__(self, fn: Callable[..., Any], request: Request) -> None:
        self._fn, self._request = fn, request
        self._meter = Meter({}, None)
        self._usage: dict[str, float] = {}
        self._result: Result | None = None

    def answers(self, request: Request) -> bool:
        return self._result is not None and self._request.number == request.number

    def usage(self) -> dict[str, float]:
        return self._usage or {"time": self._meter.usage()["time"]}

    async def prepare(self) -> None:
        try:
            self._result = self._result or await self._call()
        except LimitExceededError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            raise_if_ours(error)
            raise FatalError.of(error, *_place(self._request)) from error

    async def apply(self) -> Result:
        assert self._result is not None
        return self._result

    async def _call(self) -> Result:
        before = self._request.after or "null"
        self._meter.start()
        progress = self._fn(json.loads(before), self._request.size)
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
        usage = self.usage() | reported
        self._usage = {metric: used for metric, used in usage.items() if math.isfinite(used)}
        return Result(position=position, done=bool(progress.done), scanned=progress.processed)


def _place(request: Request) -> tuple[object, str]:
    cursor = json.loads(request.after or "null")
    return cursor, f"cursor {shown(cursor)}"
