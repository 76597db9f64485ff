"""A migration that calls a function for each row."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from carpool.migrations._kinds.protocol import Batch, Request
from carpool.migrations._kinds.rows.batch import RowBatch
from carpool.migrations._kinds.rows.function import NameTable, RowFunction, width_of
from carpool.migrations._kinds.rows.guard import Guard
from carpool.migrations._kinds.rows.references import References
from carpool.migrations._kinds.scan.batch import Job
from carpool.migrations._kinds.scan.faults import SkipOn
from carpool.migrations._kinds.scan.kind import ScanKind
from carpool.migrations.stores._protocol import Selection, Store


class RowKind(ScanKind):
    action = "define"
    reads_first = True

    def __init__(
        self,
        selection: Selection,
        fn: Callable[..., Any],
        *,
        parallelize: bool | int,
        idempotent: bool,
        skip_on: SkipOn | None,
        name_table: NameTable,
    ) -> None:
        super().__init__(selection, idempotent=idempotent, skip_on=skip_on)
        self._function = RowFunction(fn, width_of(parallelize), name_table)

    async def open(self, store: Store) -> None:
        await super().open(store)
        self._function = replace(self._function, references=References())

    def _handling(self, job: Job) -> Batch:
        return RowBatch(job, self._function, self._guard(job.request))

    def _guard(self, request: Request) -> Guard:
        if self._idempotent:
            return Guard(self._scans[0].table)
        return Guard.of(self._scans, request.uppers, request.range_index)
