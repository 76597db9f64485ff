"""A batch that reads its rows a chunk at a time, hands them on, and checks them afterwards."""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.protocol import Batch, Request, Result, Skip
from carpool.migrations._kinds.scan.faults import BulkError, Findings, RowError, fatal_at, skip_of
from carpool.migrations._kinds.scan.readers import Reader
from carpool.migrations._kinds.scan.verification import Verification
from carpool.migrations._model.errors import FatalError
from carpool.migrations._model.status import Change
from carpool.migrations._model.values import Row
from carpool.migrations.stores._protocol import Page, Ref, Store

# What is read ahead, at most.
_CHUNK_ROWS = 8192
_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that one attempt at a batch works with."""

    store: Store
    request: Request
    reader: Reader
    findings: Findings
    verification: Verification | None  # if the rows are to be checked once they are handled
    passed_over: Set[str]  # the ids of rows to neither handle nor check


class ChunkBatch(Batch):
    """By itself it only checks. A subclass says in `_handle` what is done to the rows."""

    def __init__(self, job: Job) -> None:
        self._job, self._store, self._scan = job, job.store, job.reader.scan
        self._meter = Meter(job.request.limits, job.request.stop_share)
        self._skipped: list[Skip] = []
        self._preview: list[Change] | None = [] if job.request.preview else None
        self._changed = 0
        self._full = False

    def usage(self) -> dict[str, float]:
        return self._meter.usage()

    async def apply(self) -> Result:
        findings, reader = self._job.findings, self._job.reader
        self._meter.start()
        try:
            await self._walk()
        except BulkError as error:
            raise findings.replay_one_by_one(error) from error.__cause__
        except RowError as failed:
            if findings.may_skip(failed.error):
                raise findings.replay_without(self._skip(failed.ref, failed.error)) from None
            raise self._stop_at(failed) from failed.error
        finally:
            self.available = reader.available
        return Result(
            position=reader.position,
            done=reader.done,
            scanned=reader.scanned,
            repeats=reader.repeats,
            changed=self._changed,
            skipped=self._skipped,
            preview=self._preview or (),
        )

    async def _handle(self, rows: Sequence[Row], refs: Sequence[Ref]) -> int:
        """Handle at least the first of these rows, and return how many."""
        self._full = self._meter.is_full()
        return len(rows)

    async def _settle(self) -> None:
        """Wait for a write that `_handle` left running."""

    async def _flush(self) -> None:
        """Finish writing the rows that were handled."""

    async def _finish(self) -> None:
        """`_flush`, when no more rows will be handled."""

    def _is_stale(self) -> bool:
        """Whether the last `_handle` may have changed rows that were read ahead."""
        return False

    def _stop_at(self, failed: RowError) -> Exception:
        return fatal_at(self._scan.table, self._scan.key(failed.ref), failed.error)

    def _skip(self, ref: Ref, error: BaseException) -> Skip:
        return skip_of(self._scan, self._job.request.range_index, ref, FatalError.of(error).reason)

    async def _walk(self) -> None:
        reader, meter, size = self._job.reader, self._meter, self._job.request.size
        # A quarter of a limit at a time, so that reading ahead leaves room for lookups.
        most_rows = math.ceil(min(_CHUNK_ROWS, meter.limits["rows_read"] / 4))
        most_bytes = min(_CHUNK_BYTES, meter.limits["bytes_read"] / 4)
        ahead = most_rows
        while reader.scanned < size and not (reader.done or self._full):
            limit = int(min(size - reader.scanned, ahead, meter.before_stop("rows_read")))
            if reader.scanned and limit < 1:
                break
            room = meter.before_stop("bytes_read")
            await self._settle()
            chunk = await reader.read(max(limit, 1), min(most_bytes, room))
            if reader.scanned and chunk.nbytes > room:
                break
            meter.read_ahead(chunk.scanned, chunk.nbytes)
            used, stale = await self._use(chunk)
            self._advance(chunk, used, stale=stale)
            # A function that keeps writing to this table would waste whatever we read ahead.
            ahead = used if stale else 2 * ahead
            # So would rows as large as these, beyond what a chunk holds.
            fitting = 0.9 * most_bytes * chunk.scanned / max(chunk.nbytes, 1)
            ahead = max(int(min(ahead, most_rows, fitting)), 1)
            del chunk  # now, while the server may still be writing
        await self._finish()
        meter.add()

    async def _use(self, chunk: Page) -> tuple[int, bool]:
        """How many of a chunk's rows were dealt with, and whether the rest must be read again."""
        rows, refs, job = chunk.rows, chunk.refs, self._job
        places: Sequence[int] = range(len(rows))
        end, bad = len(rows), None
        if job.passed_over or job.findings.bad:
            row_ids = list(map(self._scan.row_id, refs))
            end = next((at for at in places if row_ids[at] in job.findings.bad), end)
            bad = job.findings.bad[row_ids[end]] if end < len(rows) else None
            places = [at for at in range(end) if row_ids[at] not in job.passed_over]
            rows, refs = [rows[at] for at in places], [refs[at] for at in places]
        if rows:
            count = await self._handle_and_check(rows, refs)
            if (stale := self._is_stale()) or count < len(rows):
                return places[count - 1] + 1, stale
        else:
            self._full = self._meter.is_full()
        if bad is None:
            return end, False
        self._skipped.append(bad)
        self._full = True
        return end + 1, False

    async def _handle_and_check(self, rows: Sequence[Row], refs: Sequence[Ref]) -> int:
        before, verification = len(self._skipped), self._job.verification
        count = await self._handle(rows, refs)
        if verification is None and len(self._skipped) == before:
            return count
        order = {self._scan.row_id(ref): at for at, ref in enumerate(refs[:count])}
        if verification is not None:
            failed = {skip.row_id for skip in self._skipped[before:]}
            await self._check(verification, [each for each in order if each not in failed])
        self._skipped[before:] = sorted(self._skipped[before:], key=lambda s: order[s.row_id])
        return count

    async def _check(self, verification: Verification, row_ids: Sequence[str]) -> None:
        await self._flush()
        self._meter.add(queries=1)
        self._skipped += await verification.failing(row_ids, self._job.request)

    def _advance(self, chunk: Page, used: int, *, stale: bool) -> None:
        if used == len(chunk.rows) and not stale:
            self._job.reader.advance(chunk, None)
            return
        self._job.reader.advance(chunk, used)
        unused = chunk.scanned - chunk.offsets[used - 1]
        self._meter.add(rows_read=-unused, bytes_read=-self._scan.nbytes(chunk.refs[used:]))
