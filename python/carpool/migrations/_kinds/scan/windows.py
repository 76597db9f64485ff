"""A batch that the database carries out by itself, with one statement for a window of keys."""

import json
import math
from abc import abstractmethod
from collections.abc import Sequence

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.protocol import Batch, Result, Skip
from carpool.migrations._kinds.scan.batch import Job
from carpool.migrations._kinds.scan.faults import BulkError, fatal_at, is_rows_fault
from carpool.migrations._kinds.scan.preview import rows_by_key
from carpool.migrations._model.status import Change
from carpool.migrations._model.values import Row
from carpool.migrations.stores._protocol import Key, Position, Ref, Window

# No value passes through carpool, so there are no bytes to count.
WINDOW_METRICS = "rows_read", "rows_written", "time"


class WindowBatch(Batch):
    def __init__(self, job: Job) -> None:
        self._store, self._scan = job.store, job.reader.scan
        self._request, self._findings = job.request, job.findings
        self._meter = Meter(job.request.limits, job.request.stop_share)
        self._verification = job.verification
        self._preview: list[Change] = []
        self._unverified: list[Skip] = []

    @abstractmethod
    async def _write(self, after: Position | None, upto: Position) -> int:
        """Run the statement, and return how many rows it wrote."""

    @abstractmethod
    async def _changes(self, keys: Sequence[Key], before: Sequence[Row]) -> list[Change]:
        """What the statement has just done to these rows."""

    def usage(self) -> dict[str, float]:
        usage = self._meter.usage()
        return {metric: usage[metric] for metric in WINDOW_METRICS}

    async def apply(self) -> Result:
        request, findings, meter = self._request, self._findings, self._meter
        step = 1 if findings.one_by_one or findings.bad else request.size
        position, done, bad = request.after, False, None
        scanned = repeats = changed = 0
        meter.start()
        while scanned < request.size and not done:
            window = await self._scan.window(position, request.upto, step)
            if window.scanned < step:
                self.available = scanned + window.scanned
            meter.add(rows_read=window.scanned)
            if (bad := findings.bad.get(json.dumps(window.end))) is None:
                written = await self._write_window(position, window)
                meter.add(rows_written=written)
                changed += written
            scanned += window.scanned
            repeats += window.repeats
            position = window.end
            done = window.scanned < step or position == request.upto
            if bad or meter.is_full():
                break
        return Result(
            position=position,
            done=done,
            scanned=scanned,
            repeats=repeats,
            changed=changed,
            skipped=[bad] if bad else self._unverified,
            preview=self._preview,
        )

    async def _write_window(self, after: Position | None, window: Window) -> int:
        scan = self._scan
        # Asked first, since a transaction may answer nothing after an error.
        key = await scan.key_after(after, window.end) if window.scanned == 1 else None
        refs: Sequence[Ref] = ()
        if self._request.preview or self._verification:
            refs = (await scan.read(after, window.end, max(window.scanned, 1), math.inf)).refs
        keys = list(map(scan.key, refs)) if self._request.preview else []
        before = await rows_by_key(scan.table, keys)
        try:
            written = await self._write(after, window.end)
            await self._store.check_deferred()
        except Exception as error:
            if not is_rows_fault(self._store, error) or (key is None and window.scanned <= 1):
                raise
            raise self._after_refusal(error, window, key) from error
        self._preview += await self._changes(keys, [row or {} for row in before])
        if self._verification:
            row_ids = list(map(scan.row_id, refs))
            self._unverified += await self._verification.failing(row_ids, self._request)
        return written

    def _after_refusal(self, error: Exception, window: Window, key: Key | None) -> Exception:
        if key is None:
            return self._findings.replay_one_by_one(BulkError())
        fatal = fatal_at(self._scan.table, key, error)
        if not self._findings.may_skip(error):
            return fatal
        # Only a dry run skips here. It stores nothing, so a position will do as the row's id.
        row_id, index = json.dumps(window.end), self._request.range_index
        skip = Skip(row_id, index, fatal.key, fatal.reason, place=fatal.place)
        return self._findings.replay_without(skip)
