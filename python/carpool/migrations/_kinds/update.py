"""A migration in which the database applies `set`, with no Python for each row."""

from collections.abc import Sequence

from carpool.migrations._kinds.protocol import Batch
from carpool.migrations._kinds.scan.batch import ChunkBatch, Job
from carpool.migrations._kinds.scan.faults import blaming, public_key
from carpool.migrations._kinds.scan.kind import ScanKind
from carpool.migrations._kinds.scan.preview import rows_by_key
from carpool.migrations._kinds.scan.windows import WINDOW_METRICS, WindowBatch
from carpool.migrations._model.status import Change
from carpool.migrations._model.values import UNSET, Row
from carpool.migrations.stores._protocol import Key, Position, Ref, Table


class UpdateKind(ScanKind):
    action = "update"
    metrics = WINDOW_METRICS

    def _handling(self, job: Job) -> Batch:
        return _UpdateListed(job) if job.request.verifying or job.request.revisit else _Update(job)


class _Update(WindowBatch):
    async def _write(self, after: Position | None, upto: Position) -> int:
        return await self._scan.update(after, upto)

    async def _changes(self, keys: Sequence[Key], before: Sequence[Row]) -> list[Change]:
        return await _patches(self._scan.table, keys, before)


class _UpdateListed(ChunkBatch):
    """Applies `set` to the rows that were read: those that miss `verify`, or were skipped."""

    async def _handle(self, rows: Sequence[Row], refs: Sequence[Ref]) -> int:
        step = 1 if self._job.findings.one_by_one else len(refs)
        keys = [] if self._preview is None else list(map(self._scan.key, refs))
        before = [row or {} for row in await rows_by_key(self._scan.table, keys)]
        count = 0
        while count < len(refs) and not self._full:
            some = refs[count : count + step]
            with blaming(self._store, some):
                written = await self._scan.update_rows(some)
                await self._store.check_deferred()
            self._meter.add(rows_written=written)
            self._changed += written
            self._full = self._meter.is_full()
            count += step
        if self._preview is not None:
            self._preview += await _patches(self._scan.table, keys[:count], before[:count])
        return count


async def _patches(table: Table, keys: Sequence[Key], before: Sequence[Row]) -> list[Change]:
    changes = []
    for key, old, now in zip(keys, before, await rows_by_key(table, keys), strict=True):
        new = old if now is None else dict.fromkeys(old, UNSET) | now
        values = {name: value for name, value in new.items() if old.get(name, UNSET) != value}
        changes.append(Change("patch", table.name, public_key(key), values, old))
    return changes
