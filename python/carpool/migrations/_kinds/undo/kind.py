"""An undo as a kind of migration: its rows are the stored changes, and it walks them backwards."""

import contextlib
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.protocol import Batch, Kind, Replay, Request, Result, Skip
from carpool.migrations._kinds.scan.faults import is_rows_fault, public_key
from carpool.migrations._kinds.scan.kind import lock_allowance
from carpool.migrations._kinds.undo.log import UndoLog, deltas_of
from carpool.migrations._model.deltas import Counts, Delta, counted, split
from carpool.migrations._model.errors import FatalError, SetupError
from carpool.migrations._model.plan import Plan
from carpool.migrations._model.state import Record
from carpool.migrations._model.values import size_of_all
from carpool.migrations.stores._exact import ExactTable
from carpool.migrations.stores._protocol import Position, Store

METRICS = "rows_written", "bytes_written", "time", "lock_time"

_ADVICE = "Put that right and run again, or give the undo up with finalize."
# Each takes two transactions, and so many in a row are hardly the fault of the rows.
_MOST_REFUSALS = 1000


class Place(NamedTuple):
    """How far a pass over the changes has come. As a list, it is the checkpoint's position."""

    # The sequence of the first record that is dealt with. None leaves that to the first batch,
    # which sees even a commit that arrived while the lease was being taken.
    before: int | None
    left: int  # how many of the last changes of the record before that were tried, and are left
    restored: int  # in this pass
    volatile: dict[str, list[str]]  # see `ExactTable.undo`

    @classmethod
    def of(cls, position: Position) -> "Place":
        return cls(*position)

    def again(self) -> "Place":
        """The start of another pass."""
        return Place(None, 0, 0, self.volatile)


@dataclass
class _Findings:
    """What the attempts at one batch have learnt of a change that the database refuses."""

    number: int
    most: float = math.inf  # changes in a batch: halved until the one at fault is alone
    refusal: str | None = None  # of the first change
    refusals: int = 0  # in the batches just before

    def following(self, number: int) -> "_Findings":
        refusals = self.refusals + 1 if self.refusal else 0
        if refusals == _MOST_REFUSALS:
            raise FatalError(f"the database refused {refusals:,} rows in a row: {self.refusal}")
        return _Findings(number, 2 * self.most, None, refusals)


class UndoKind(Kind):
    reads_first = True

    def __init__(self, name: str, plan: Plan) -> None:
        self._name, self._plan = name, plan
        self._findings = _Findings(0)

    async def open(self, store: Store) -> None:
        self._store, self._allowance = store, await lock_allowance(store)
        store.forget_tables()

    def plan(self) -> Plan:
        return self._plan

    def batch(self, request: Request) -> Batch:
        if self._findings.number != request.number:
            self._findings = self._findings.following(request.number)
        log = UndoLog(self._store, self._name)
        return _UndoBatch(self._store, log, request, self._findings, self._allowance)


async def exact_table(store: Store, name: str) -> ExactTable:
    """The table that had this `Table.name` when it was written to."""
    table = await store.table(name)
    if table.name != name:
        raise SetupError(f"this connection finds {table.name!r} in place of the table {name!r}")
    return store.exact(table)


@dataclass
class _UndoBatch(Batch):
    _store: Store
    _log: UndoLog
    _request: Request
    _findings: _Findings
    _lock_allowance: float
    _tables: dict[str, ExactTable] = field(default_factory=dict)
    _skips: dict[str, Skip] = field(default_factory=dict)
    _restored: dict[int, Counts] = field(default_factory=lambda: defaultdict(Counter))  # by part
    _tried: int = 0
    _changed: int = 0

    only_writes = True

    def __post_init__(self) -> None:
        self._meter = Meter(self._request.limits, self._request.stop_share)
        self._start = Place.of(self._request.after)
        self._volatile = defaultdict(set, {k: set(v) for k, v in self._start.volatile.items()})
        self._nbytes = 0

    def usage(self) -> dict[str, float]:
        return self._meter.usage_of(METRICS) | {"bytes_written": self._nbytes}

    async def apply(self) -> Result:
        self._meter.take_locks(self._lock_allowance)
        try:
            before, left, done = await self._walk()
            await self._store.check_deferred()
        except SetupError as error:
            raise FatalError(str(error), advice=_ADVICE) from error
        except Exception as error:
            self.available = self._tried or None
            if not (self._tried and is_rows_fault(self._store, error)) or self._findings.refusal:
                raise
            self._findings.most = max(self._tried // 2, 1)
            if self._tried == 1:
                self._findings.refusal = FatalError.of(error).reason
            raise Replay from error
        for part, counts in self._restored.items():
            await self._log.deduct(part, counts)
        volatile = {table: sorted(names) for table, names in self._volatile.items() if names}
        return Result(
            position=[before, left, self._start.restored + self._changed, volatile],
            done=done,
            scanned=self._tried,
            changed=self._changed,
            skipped=list(self._skips.values()),
        )

    async def _walk(self) -> tuple[int, int, bool]:
        """Returns the `before` and `left` that it has come to, and whether that is the end."""
        before, left = self._start.before, self._start.left
        before = await self._log.end() if before is None else before
        records = self._log.records(range(before), backwards=True)
        async with contextlib.aclosing(records):
            async for record in records:
                # To end inside a record is to write its rest again: not for a few changes.
                if self._room() < max(min(record["count"] - left, self._tried // 4), 1):
                    return before, left, False
                untried, left = await self._undo_record(record, left)
                if untried:
                    return before, left, False
                before, left = record["sequence"], 0
        return 0, 0, True

    def _room(self) -> int:
        """How many more changes this batch may try."""
        limits, room = self._meter.limits, min(self._request.size, self._findings.most)
        if self._tried and (self._meter.is_full() or 2 * self._nbytes > limits["bytes_written"]):
            return 0
        return int(max(min(room, limits["rows_written"]) - self._tried, 0))

    async def _undo_record(self, record: Record, left: int) -> tuple[int, int]:
        """Returns how many of its changes are yet to be tried, and how many were tried and left."""
        untried, kept = split(deltas_of(record), record["count"] - left)
        while untried and (room := self._room()):
            last = untried.pop()
            rest, (delta,) = split([last], max(len(last) - room, 0))
            untried += rest
            self._tried += len(delta)
            reasons = await self._undo(delta)
            if reasons:
                kept.insert(0, delta.only(sorted(reasons)))
                await self._skip(kept[0], [reasons[at] for at in sorted(reasons)])
            restored = (
                delta.only([at for at in range(len(delta)) if at not in reasons])
                if reasons
                else delta
            )
            self._restored[record["part"]] += counted([restored])
            self._changed += len(restored)
        await self._log.replace(record, untried + kept)
        return sum(map(len, untried)), sum(map(len, kept))

    async def _undo(self, delta: Delta) -> dict[int, str]:
        """By their places, the changes that stay, and why."""
        if delta.table not in self._tables:
            self._tables[delta.table] = await exact_table(self._store, delta.table)
        if self._findings.refusal is not None:
            return {0: self._findings.refusal}
        # Once a change to a row has to stay, so have the earlier ones.
        reasons: dict[int, str] = {}
        if self._request.skipped or self._skips:
            for at, row_id in enumerate(delta.row_ids()):
                if row_id in self._request.skipped or row_id in self._skips:
                    reasons[at] = ""
        if places := [at for at in range(len(delta)) if at not in reasons]:
            some = delta.only(places)
            self._nbytes += sum(map(size_of_all, [*some.old, *some.new]))
            self._meter.add(rows_written=len(some))
            left = await self._tables[delta.table].undo(some, self._volatile[delta.table])
            reasons |= {places[at]: reason for at, reason in left.items()}
        return reasons

    async def _skip(self, delta: Delta, reasons: list[str]) -> None:
        bare = Delta("patch", delta.table, delta.key, delta.ids, (), (), ())
        keys, _, _ = await self._tables[delta.table].shown(bare)
        for row_id, key, reason in reversed(list(zip(delta.row_ids(), keys, reasons, strict=True))):
            if row_id not in self._request.skipped:
                error = f"the {delta.action} in {delta.table!r} stays: {reason}"
                self._skips.setdefault(row_id, Skip(row_id, 0, public_key(key), error))
