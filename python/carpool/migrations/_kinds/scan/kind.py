"""A kind that walks a `Selection`: its first pass, its verify pass, and its skipped rows."""

import itertools
import time
from abc import abstractmethod
from collections.abc import Collection
from operator import attrgetter
from typing import ClassVar

from carpool.migrations._kinds.protocol import Batch, Request, TableKind
from carpool.migrations._kinds.scan.batch import StatementBatch
from carpool.migrations._kinds.scan.faults import Findings, SkipOn, place_of, public_key
from carpool.migrations._kinds.scan.guard import Guard, check_statement
from carpool.migrations._kinds.scan.job import Job
from carpool.migrations._kinds.scan.verification import Verification
from carpool.migrations._model.errors import shown
from carpool.migrations._model.plan import Action, Plan
from carpool.migrations.stores._protocol import Position, Scan, Selection, Store, Window

# About as many as a batch of one row makes while it holds its locks.
_ROUND_TRIPS = 8


class ScanKind(TableKind):
    action: ClassVar[Action]
    metrics: Collection[str]

    def __init__(
        self, selection: Selection, *, idempotent: bool = False, skip_on: SkipOn | None = None
    ) -> None:
        self._selection, self._idempotent, self._skip_on = selection, idempotent, skip_on
        self._may_leave_range = idempotent and bool(selection.ranges)
        self._findings: Findings | None = None

    @abstractmethod
    def _handling(self, job: Job) -> Batch:
        """A batch that does this kind's work on the job's rows."""

    async def open(self, store: Store) -> None:
        self._store = store
        self._scans = await store.scans(self._selection)
        if not self._idempotent:
            check_statement(self._scans[0], deletes=self.action == "delete")
        if self._selection.on_open is not None:
            await self._selection.on_open(store)
        self._verifications = list(map(self._verification, self._scans))
        self._lock_allowance = await lock_allowance(store)

    def _verification(self, scan: Scan) -> Verification | None:
        if (verify := self._selection.verify) is None:
            return None
        complaint = f"does not meet verify={shown(verify)}"
        every = scan.anywhere().misses()
        return Verification(scan.misses(), every, complaint, self._may_leave_range)

    def plan(self) -> Plan:
        selection = self._selection
        return Plan.of_table(
            self.action,
            self._scans[0].table.name,
            ranges=selection.ranges,
            order=[scan.ordered_by for scan in self._scans],
            sorting=[scan.sortings for scan in self._scans],
            where=selection.where,
            set=selection.set,
            verify=selection.verify,
        )

    async def uppers(self) -> list[Position | None]:
        return [await scan.last() for scan in self._scans]

    async def window(
        self, range_index: int, after: Position | None, upto: Position, count: int
    ) -> Window:
        return await self._scans[range_index].window(after, upto, count)

    async def estimate(self) -> int:
        return sum([await scan.estimate() for scan in self._scans])

    async def locate(self, request: Request) -> tuple[object, str]:
        if request.revisit:
            return request.revisit[0].key, request.revisit[0].place
        scan = self._scans[request.range_index]
        key = await scan.key_after(request.after, request.upto)
        return (None, "") if key is None else (public_key(key), place_of(scan.table, key))

    def batch(self, request: Request) -> Batch:
        index, revisit = request.range_index, request.revisit
        if self._findings is None:
            self._findings = Findings(request.number, self._skip_on, request.skip_any)
        elif self._findings.number != request.number:
            self._findings = self._findings.following(request.number)
        # Whether the rows may have been handled before, and are only suspected of missing `verify`.
        again = revisit[0].unverified if revisit else request.verifying
        scan, verification = self._scans[index], self._verifications[index]
        if again and verification:
            scan = verification.every if revisit and revisit[0].departed else verification.selected
        listed = None
        if revisit:
            alike = next(itertools.groupby(revisit, attrgetter("unverified", "departed")))[1]
            listed = [skip.row_id for skip in alike]
        elif not again:
            may_depart = self._selection.where is not None or self._may_leave_range
            verification = verification if may_depart and not request.dry_run else None
        guard = Guard(scan.table)
        if not self._idempotent:
            guard = Guard.of(self._scans, request.uppers, index)
        job = Job(
            store=self._store,
            scan=scan,
            request=request,
            guard=guard,
            listed=listed,
            lock_allowance=self._lock_allowance,
            findings=self._findings,
            verification=verification,
            passed_over=request.skipped if again and not revisit else frozenset(),
        )
        # Once `verify` is taken off the definition, the rows that missed it need nothing more.
        if again and not (self._idempotent and verification):
            return StatementBatch(job, None, self.metrics)
        return self._handling(job)


async def lock_allowance(store: Store) -> float:
    """The seconds for which even a batch of one row would hold its locks."""
    return _ROUND_TRIPS * min([await _round_trip(store) for _ in range(3)])


async def _round_trip(store: Store) -> float:
    started = time.perf_counter()
    await store.now(fresh=True)
    return time.perf_counter() - started
