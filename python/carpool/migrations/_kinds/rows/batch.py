"""A batch that calls a function for each row, inside its transaction."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

from carpool.migrations._kinds.rows.calls import Services
from carpool.migrations._kinds.rows.function import RowFunction
from carpool.migrations._kinds.rows.guard import Guard
from carpool.migrations._kinds.rows.lookups import Foresight, Lookups
from carpool.migrations._kinds.rows.loop import Hooks, RowLoop
from carpool.migrations._kinds.rows.patches import Patches
from carpool.migrations._kinds.rows.turns import SharedTransaction
from carpool.migrations._kinds.rows.writes import Writes
from carpool.migrations._kinds.scan.batch import ChunkBatch, Job
from carpool.migrations._kinds.scan.faults import RowError, blaming
from carpool.migrations._model.errors import LimitExceededError
from carpool.migrations.stores._protocol import Ref

# How long rows that never wait may keep the event loop from its other work.
_BUSY_SECONDS = 0.02


class RowBatch(ChunkBatch):
    def __init__(self, job: Job, function: RowFunction, guard: Guard) -> None:
        super().__init__(job)
        store, scan, meter = self._store, self._scan, self._meter
        self._one_by_one = job.findings.one_by_one
        self._in_order = self._one_by_one or function.width == 1
        self._loop = RowLoop(function.call, 1 if self._in_order else function.width, meter.clock)
        self._patches = Patches(store, scan, guard, meter, self._preview)
        self._transaction = transaction = SharedTransaction(
            store,
            scan.table,
            self._patches,
            meter,
            one_by_one=self._one_by_one,
            on_event=self._loop.interrupt,
        )
        shared = not self._in_order
        foresight = Foresight(function.references, self._loop.outlook)
        self._lookups = Lookups(
            transaction, function.name_table, shared=shared, foresight=foresight
        )
        self._writes = Writes(transaction, self._lookups, guard, self._preview, shared=shared)
        self._stale = False
        self._busy_since, self._calls_seen = meter.clock(), 0

    async def _walk(self) -> None:
        try:
            await super()._walk()
            await self._check_deferred([])
        finally:
            await self._transaction.close()
            await self._lookups.close()
            await self._writes.close()
        self._transaction.raise_if_failed()
        self._changed = self._patches.written

    async def _handle(self, rows: Sequence[Any], refs: Sequence[Ref]) -> int:
        services = Services(self._lookups, self._writes, self._transaction.fail)
        hooks = Hooks(services, self._patches.add, self._failed, self._pace, self._deadline)
        self._stale = False
        foreseen = await self._lookups.read_ahead(rows)
        # The last chunk's last patches were kept for now, when there is work to do meanwhile.
        if self._patches.fill():
            await self._transaction.send()
        count = await self._loop.run(rows, refs, hooks, will_wait=not foreseen)
        self._look()
        return count

    async def _settle(self) -> None:
        await self._transaction.settle()

    async def _flush(self) -> None:
        self._transaction.raise_if_failed()
        await self._transaction.send()
        await self._transaction.settle()

    async def _finish(self) -> None:
        self._transaction.raise_if_failed()
        await self._transaction.send()
        self._lookups.forget(None)  # now, while the server is writing
        await self._transaction.settle()

    def _is_stale(self) -> bool:
        return self._stale

    def _failed(self, error: BaseException, ref: Ref, left_no_trace: bool) -> None:
        """The function raised. If that is not from `ctx`, it says nothing about our database."""
        if self._transaction.failed:
            return
        if isinstance(error, LimitExceededError):
            self._transaction.abort(error)
        elif left_no_trace and self._transaction.is_intact and self._job.findings.may_skip(error):
            self._skipped.append(self._skip(ref, error))
        else:
            self._transaction.abort(RowError(error, ref))

    def _deadline(self) -> float:
        meter = self._meter
        if self._one_by_one:
            return -math.inf
        self._patches.set_marks()
        halfway = meter.started + meter.used["time"] + meter.left("time") / 2
        return min(halfway, self._busy_since + _BUSY_SECONDS)

    async def _pace(self, ref: Ref) -> None:
        transaction, clock = self._transaction, self._meter.clock
        transaction.raise_if_failed()
        if self._one_by_one:
            await self._flush()
            await self._check_deferred([ref])
        elif self._patches.fill() >= 1 and self._loop.unstarted:
            await transaction.send()
        # A call to the store has let the event loop turn.
        if transaction.calls == self._calls_seen and clock() > self._busy_since + _BUSY_SECONDS:
            await asyncio.sleep(0)
            self._busy_since = clock()
        elif transaction.calls != self._calls_seen:
            self._busy_since, self._calls_seen = clock(), transaction.calls
        self._look()

    def _look(self) -> None:
        """Attend to errors and limits, and halt the loop if no more of this chunk may start."""
        self._transaction.raise_if_failed()
        self._patches.meter()
        self._full = self._full or self._meter.is_full()
        # Rows that run at once are independent, so none writes a row that was read for another.
        self._stale = (self._transaction.take_stale() and self._in_order) or self._stale
        if self._full or self._stale:
            self._loop.halt()

    async def _check_deferred(self, refs: Sequence[Ref]) -> None:
        """Fail now, when a row can still be named, and not at the commit."""
        if self._meter.used["rows_written"]:
            with blaming(self._store, refs):
                await self._store.check_deferred()
