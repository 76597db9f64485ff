"""A batch: read, transform, write."""

import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import replace

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.protocol import Batch, Result
from carpool.migrations._kinds.scan.faults import BulkError, RowError, fatal_at, skip_of
from carpool.migrations._kinds.scan.job import Changes, Job, Transform
from carpool.migrations._kinds.scan.reader import Reader
from carpool.migrations._kinds.scan.writer import Writer
from carpool.migrations._model.errors import FatalError
from carpool.migrations._model.specs import METRICS
from carpool.migrations._model.values import DELETE
from carpool.migrations.stores._protocol import Page, Write

# Unless it is reversible, no value passes through carpool, so there are no bytes to count.
STATEMENT_METRICS = "rows_read", "rows_written", "time", "lock_time"


async def read_transform_write(
    reader: Reader, transform: Transform, write: Callable[[Changes], Awaitable[Page]]
) -> None:
    while (page := await reader.read()) is not None:
        changes = await transform(page)
        if changes.error is not None:
            raise changes.error
        reader.advance(page, await write(changes))


@contextlib.contextmanager
def learning_from_faults(job: Job, reader: Reader) -> Iterator[None]:
    """Turn a fault of some row into the end of the run, or into a replay that knows more."""
    scan, findings = job.scan, job.findings
    try:
        yield
    except BulkError as error:
        raise findings.replay_one_by_one(error) from error.__cause__
    except RowError as failed:
        row_id = scan.row_id(failed.ref)
        if failed.count == 1 and findings.may_skip(failed.error):
            reason = FatalError.of(failed.error).reason
            skip = skip_of(scan, job.request.range_index, failed.ref, reason)
            raise findings.replay_without(skip) from None
        # The calls for the rows before it have been paid for.
        if job.external and row_id not in (scan.row_id(reader.first), findings.ends_before):
            raise findings.replay_up_to(row_id) from None
        raise fatal_at(scan, failed) from failed.error


class StatementBatch(Batch):
    """A batch with no function: it gives each row the same `write`, or with None only checks it."""

    only_writes = True

    def __init__(self, job: Job, write: Write | None, metrics: Collection[str]) -> None:
        self._job, self._write = job, write
        self._metrics = METRICS if job.request.reversible else metrics
        self._meter = Meter(job.request.limits, job.request.stop_share)

    def usage(self) -> dict[str, float]:
        return self._meter.usage_of(self._metrics)

    async def apply(self) -> Result:
        job, meter = self._job, self._meter
        meter.take_locks(job.lock_allowance)
        reader, writer = Reader(job, meter), Writer(job, meter)
        with learning_from_faults(job, reader):
            if self._write is None or self._must_see_rows():
                try:
                    await read_transform_write(reader, self._transform, writer.write)
                finally:
                    self.available = reader.available
            else:
                await self._write_unread(writer, self._write)
            result = await writer.finish()
        return result if self._write is not None else replace(result, selected=0)

    def _must_see_rows(self) -> bool:
        job, request = self._job, self._job.request
        if job.scan.table.has_triggers or (self._write is not DELETE and job.guard.unnamed()):
            return True
        is_counted = request.preview or request.reversible or request.most_selected is not None
        return bool(is_counted or job.verification or job.findings.has_faults or job.listed)

    async def _transform(self, page: Page) -> Changes:
        if self._write is None:
            return Changes(page)
        self._meter.add(rows_written=len(page.refs))
        return Changes(page, dict.fromkeys(range(len(page.refs)), self._write))

    async def _write_unread(self, writer: Writer, write: Write) -> None:
        request = self._job.request
        size = int(min(request.size, self._job.findings.most_rows))
        window = await self._job.scan.window(request.after, request.upto, size)
        if window.scanned < size:
            self.available = window.scanned
        self._meter.add(rows_read=window.scanned)
        await writer.write_window(window, write)
