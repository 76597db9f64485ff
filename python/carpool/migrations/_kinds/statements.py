"""The migrations that the database carries out by itself, with no Python for each row."""

from dataclasses import replace

from carpool.migrations._kinds.protocol import Batch
from carpool.migrations._kinds.scan.batch import STATEMENT_METRICS, StatementBatch
from carpool.migrations._kinds.scan.job import APPLY_SET, Job
from carpool.migrations._kinds.scan.kind import ScanKind
from carpool.migrations._model.values import DELETE


class UpdateKind(ScanKind):
    action, metrics = "update", STATEMENT_METRICS

    def _handling(self, job: Job) -> Batch:
        return StatementBatch(
            replace(job, assignments=self._selection.set), APPLY_SET, self.metrics
        )


class DeleteKind(ScanKind):
    action, metrics = "delete", STATEMENT_METRICS

    def _handling(self, job: Job) -> Batch:
        return StatementBatch(job, DELETE, self.metrics)
