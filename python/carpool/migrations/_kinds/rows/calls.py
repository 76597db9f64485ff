"""The calls for one page: what they return or raise, and when to start no more of them."""

import asyncio
import math
from collections.abc import Awaitable, Iterator, Mapping
from typing import Any

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.rows.access import Access, SharedTransaction, ShortTransactions
from carpool.migrations._kinds.rows.function import Function
from carpool.migrations._kinds.rows.workers import Workers
from carpool.migrations._kinds.scan.faults import RowError, is_rows_fault
from carpool.migrations._kinds.scan.job import Changes, Job
from carpool.migrations._kinds.scan.writer import Writer
from carpool.migrations._model.errors import LimitExceededError, RefusedError, shown
from carpool.migrations._model.values import DELETE, own_copy, size_of_all

# The results of one page, whatever the limits allow.
_MOST_BYTES = 4 << 20
# How long calls that never wait may keep the event loop, and the GIL, from the last page's write.
_BUSY_SECONDS = 0.001


class Calls:
    """Without a `writer`, they are made before the batch's transaction begins."""

    def __init__(
        self,
        job: Job,
        function: Function,
        meter: Meter,
        writer: Writer | None,
        changes: Changes,
        items: Iterator[Any],
    ) -> None:
        self._job, self._meter, self._writer, self.changes = job, meter, writer, changes
        self.in_order = job.findings.one_by_one or function.width == 1
        self.workers = Workers(1 if self.in_order else function.width, items)
        self.access: Access = ShortTransactions(job, function, meter)
        if writer is not None:
            self.access = SharedTransaction(job, function, meter, writer, self._flush)
        self._on_threads, self._loop = function.threads is not None, asyncio.get_running_loop()
        self.running: set[int] = set()
        self._counted = 0, 0
        self._busy_since, self._calls_seen = meter.clock(), 0
        # After a call, any of these asks for a `pace`.
        self.clock, self.deadline = meter.clock, -math.inf
        self.row_mark, self.byte_mark = math.inf, math.inf

    def keep(self, place: int, result: object) -> None:
        """Take what was returned for a row. It is copied, as the function may use it again."""
        if isinstance(result, Mapping):
            if patch := own_copy(dict(result)):
                self.changes.writes[place] = patch
                self.changes.nbytes += size_of_all(patch.values())
        elif result is DELETE:
            self.changes.writes[place] = DELETE
        elif result is not None:
            raise RefusedError(
                f"the function returned {shown(result)}. It must return a dict of the columns to "
                "change, None for no change, or DELETE."
            )

    def raised(self, error: BaseException, place: int, *, left_no_trace: bool) -> None:
        """The function raised. If that is not from `ctx`, it says nothing about our database."""
        # The wrappers that a framework's adapter adds are of no interest to whoever reads it.
        while (first := error.__traceback__) and (second := first.tb_next):
            if not second.tb_frame.f_globals.get("__name__", "").startswith("carpool."):
                break
            error.__traceback__ = second
        self._fail(error, place, isinstance(error, LimitExceededError), left_no_trace)

    def ctx_failed(self, error: BaseException, place: int) -> None:
        """A call of `ctx` has raised, whether or not the function catches that."""
        self._fail(error, place, self.is_no_fault(error), False)

    def is_no_fault(self, error: BaseException) -> bool:
        """Whether an error of `ctx` calls for another attempt, and not for a row to blame."""
        return not is_rows_fault(self._job.store, error)

    def _fail(self, error: BaseException, place: int, retry: bool, left_no_trace: bool) -> None:
        changes = self.changes
        self.deadline = -math.inf
        if self.workers.abandoned or place in changes.failures or place in changes.unanswered:
            return
        if retry:
            changes.unanswered.add(place)
            self.stop(error)
        elif self._writer is None or (left_no_trace and self.access.breakage is None):
            changes.failures[place] = error
            if not self._job.findings.may_skip(error):
                self.stop(None)
        else:
            self.stop(RowError(error, changes.page.refs[place]))

    def stop(self, error: BaseException | None) -> None:
        """An outside call that has started is paid for, and so is left to end."""
        self.changes.error = self.changes.error or error
        self.workers.halted, self.deadline = True, -math.inf
        if not self._job.external:
            self.workers.abandon()

    async def outcome_of(self, call: Awaitable[Any]) -> Any:
        """On a thread, nothing may suspend."""

        async def awaited() -> Any:
            return await call

        if self._on_threads:
            return asyncio.run_coroutine_threadsafe(awaited(), self._loop).result()
        return await call

    async def pace(self) -> bool:
        """Between calls: count the results, and say whether to go on. Raises at a limit."""
        workers, meter, writer = self.workers, self._meter, self._writer
        try:
            self.count()
        except LimitExceededError as error:
            self.stop(error)
        # Rows that run at once are independent, so none writes a row that was read for another.
        is_outdated = writer is not None and writer.outdated_rows and self.in_order
        if meter.is_full() or is_outdated or self.changes.nbytes > _MOST_BYTES:
            workers.halted = True
        if not (workers.halted or self._on_threads):
            await self._share_the_loop()
        self.set_marks()
        return not workers.halted

    async def _share_the_loop(self) -> None:
        if self.access.calls == self._calls_seen:  # A call to the store has let it turn.
            if self.clock() < self._busy_since + _BUSY_SECONDS:
                return
            await self.workers.let_others_run()
        self._busy_since, self._calls_seen = self.clock(), self.access.calls

    def set_marks(self) -> None:
        """Ask for a `pace` half-way to any limit."""
        meter, (rows, nbytes) = self._meter, self._counted
        self.row_mark = rows + meter.left("rows_written") / 2
        self.byte_mark = min(nbytes + meter.left("bytes_written") / 2, _MOST_BYTES)
        seconds = min(meter.seconds_left() / 2, _BUSY_SECONDS)
        self.deadline = -math.inf if self.workers.halted else self.clock() + seconds

    def count(self) -> None:
        """Count what has been returned since the last time."""
        now = len(self.changes.writes), self.changes.nbytes
        (rows, nbytes), self._counted = self._counted, now
        self._meter.add(rows_written=now[0] - rows, bytes_written=now[1] - nbytes)

    async def _flush(self) -> None:
        """Write what has been returned, so that the next call of `ctx` sees it."""
        assert self._writer is not None
        self.count()
        changes = self.changes
        writes, changes.nbytes, self._counted = changes.writes.copy(), 0, (0, 0)
        changes.writes.clear()
        await self._writer.write_rows(changes.page.refs, writes)
