"""Calling a function outside any transaction, and keeping what it answered until that is stored."""

import asyncio
import contextvars
import inspect
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.rows.calls import Services
from carpool.migrations._kinds.rows.context import MigrationContext
from carpool.migrations._kinds.rows.function import RowFunction
from carpool.migrations._kinds.rows.lookups import Lookups
from carpool.migrations._kinds.rows.loop import Hooks, RowLoop
from carpool.migrations._kinds.rows.patches import as_write
from carpool.migrations._kinds.rows.turns import ShortTransactions
from carpool.migrations._kinds.scan.batch import Job
from carpool.migrations._kinds.scan.faults import is_rows_fault
from carpool.migrations._model.errors import LimitExceededError
from carpool.migrations._model.specs import CALLS
from carpool.migrations._model.values import Row, size_of
from carpool.migrations.stores._protocol import Ref, Scan, Write

# What the answers of one batch may weigh, whatever the limits allow.
_MOST_BYTES = 8 << 20
# How long the calls in flight have to end once the run is told to stop.
_GRACE_SECONDS = 1


@dataclass(slots=True)
class Answer:
    """What the function made of a row, as that was at `ref`."""

    row_id: str
    ref: Ref
    write: Write | None = None
    error: BaseException | None = None
    finished: bool = False

    def holds_for(self, scan: Scan, ref: Ref) -> bool:
        """Whether a later reading of the row leaves it true."""
        patched = self.write.keys() if isinstance(self.write, dict) else ()
        return self.finished and not scan.differs(self.ref, ref, patched)

    def outcome(self) -> Write | None:
        if self.error is not None:
            raise self.error
        return self.write


def on_threads(fn: Callable[..., Any], threads: Executor) -> Callable[..., Any]:
    """An async function that does what a plain one does, without holding up the event loop."""

    def call(ctx: MigrationContext, row: Row) -> tuple[Any, Exception | None]:
        # An asyncio future cannot carry every exception: StopIteration would never arrive.
        try:
            result = fn(ctx, row)
            return result if inspect.isawaitable(result) else as_write(result), None
        except Exception as error:
            return None, error

    async def on_thread(ctx: MigrationContext, row: Row) -> Any:
        job = threads.submit(contextvars.copy_context().run, call, ctx, row)
        result, error = await asyncio.wrap_future(job)
        if error is not None:
            raise error
        return await result if inspect.isawaitable(result) else result

    return on_thread


class Caller:
    """The calls of one attempt. None that has started is cut short, except by a stop."""

    def __init__(self, job: Job, function: RowFunction) -> None:
        self._job, self._function = job, function
        limits, adaptive = job.request.limits, job.request.stop_share is not None
        self._most_seconds = limits.get(CALLS, math.inf) / 2 if adaptive else math.inf
        self._most_bytes = min(limits.get("bytes_written", math.inf) / 2, _MOST_BYTES)
        self._meter = Meter({}, None)
        self._loop = RowLoop(self._call, function.width, self._meter.clock)
        self._retry: BaseException | None = None
        self._nbytes = 0
        # Until the last call began. Counting its wait too would size a batch of slow calls below
        # `parallelize`, and then down to one row, with none of them any quicker.
        self.seconds = 0.0

    async def run(self, rows: Sequence[Row], answers: Sequence[Answer]) -> None:
        """Fill in the first answers. Raises only what calls for another attempt."""
        job, loop = self._job, asyncio.get_running_loop()
        turns = ShortTransactions(job.store, job.request.limits)
        lookups = Lookups(turns, self._function.name_table, shared=not job.findings.one_by_one)
        services = Services(lookups, None, self._ctx_failed)
        hooks = Hooks(services, self._keep, self._failed, self._pace, self._deadline)
        stopping = job.request.stop.add_callback(lambda: loop.call_soon_threadsafe(self._stop))
        self._meter.start()
        try:
            await self._loop.run(rows, answers, hooks)
        finally:
            stopping()
            await turns.close()
            await lookups.close()
        if self._retry is not None:
            raise self._retry

    def _call(self, ctx: MigrationContext, row: Row) -> Any:
        self.seconds = self._meter.clock() - self._meter.started
        return self._function.call(ctx, row)

    def _stop(self) -> None:
        self._loop.halt()
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._loop.abandon)

    def _deadline(self) -> float:
        return self._meter.started + self._most_seconds

    async def _pace(self, answer: Answer) -> None:
        if self._meter.clock() > self._deadline() or self._nbytes > self._most_bytes:
            self._loop.halt()

    def _keep(self, answer: Answer, result: object) -> bool:
        answer.write = as_write(result)
        answer.finished = self._retry is None or answer.error is not self._retry
        self._nbytes += size_of(answer.write)
        return self._nbytes > self._most_bytes

    def _ctx_failed(self, error: BaseException, answer: Answer) -> None:
        self._note(error, answer, retry=not is_rows_fault(self._job.store, error))

    def _failed(self, error: BaseException, answer: Answer, left_no_trace: bool) -> None:
        self._note(error, answer, retry=isinstance(error, LimitExceededError))
        answer.finished = answer.error is not self._retry

    def _note(self, error: BaseException, answer: Answer, *, retry: bool) -> None:
        if answer.error is not None:
            return
        if retry:
            error = self._retry = self._retry or error
            answer.finished = False
        answer.error = error
        if retry or not self._job.findings.may_skip(error):
            self._loop.halt()
