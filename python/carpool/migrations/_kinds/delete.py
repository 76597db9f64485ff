"""A migration in which the database deletes what `where` selects, with no Python for each row."""

from collections.abc import Sequence

from carpool.migrations._kinds.protocol import Batch
from carpool.migrations._kinds.scan.batch import Job
from carpool.migrations._kinds.scan.faults import public_key
from carpool.migrations._kinds.scan.kind import ScanKind
from carpool.migrations._kinds.scan.windows import WINDOW_METRICS, WindowBatch
from carpool.migrations._model.status import Change
from carpool.migrations._model.values import Row
from carpool.migrations.stores._protocol import Key, Position


class DeleteKind(ScanKind):
    action = "delete"
    metrics = WINDOW_METRICS

    def _handling(self, job: Job) -> Batch:
        return _Delete(job)


class _Delete(WindowBatch):
    async def _write(self, after: Position | None, upto: Position) -> int:
        return await self._scan.delete(after, upto)

    async def _changes(self, keys: Sequence[Key], before: Sequence[Row]) -> list[Change]:
        name, rows = self._scan.table.name, zip(keys, before, strict=True)
        return [Change("delete", name, public_key(key), None, row) for key, row in rows]
