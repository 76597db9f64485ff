"""A migration that calls a function for each row."""

import asyncio
import bisect
import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from types import CoroutineType
from typing import Any

from carpool.migrations._kinds.protocol import Attempt, TableWork
from carpool.migrations._kinds.rows.access import WAVE_ROWS, Access
from carpool.migrations._kinds.rows.context import MigrationContext
from carpool.migrations._kinds.rows.guard import Guard
from carpool.migrations._model.errors import LimitExceededError, RefusedError, raise_if_ours, shown
from carpool.migrations._model.values import DELETE, Row, own_copy, size_of
from carpool.migrations.stores._protocol import Chunk, Ref, Scan, Selection, Write

# What is read ahead, and what waits to be written, at most.
_CHUNK_ROWS = 4096
_CHUNK_BYTES = 4 << 20
_FLUSH_ROWS = 4096
_FLUSH_BYTES = 4 << 20
# How long a plain function may keep the event loop from its other work.
_SLICE_SECONDS = 0.02


class RowWork(TableWork):
    reads_first = True

    def __init__(
        self, selection: Selection, fn: Callable[..., Any], *, parallelize: bool, idempotent: bool
    ) -> None:
        super().__init__(selection)
        self._fn, self._parallelize, self._idempotent = fn, parallelize, idempotent

    def usage(self, attempt: Attempt) -> dict[str, float]:
        return attempt.meter.usage()

    async def run(self, attempt: Attempt) -> None:
        index = attempt.part.range_index
        scan = self.scans[index]
        guard = Guard(scan.table) if self._idempotent else Guard.of(self.scans, self.uppers, index)
        waves = self._parallelize and not attempt.one_by_one
        access = Access(self.store, scan, guard, attempt, batched=waves)
        try:
            await _Batch(self._fn, scan, access, attempt, waves=waves).run()
        finally:
            await access.close()
        if access.error is not None:
            raise access.error


def _context(access: Access, ref: Ref) -> MigrationContext:
    ctx = MigrationContext()
    ctx._access, ctx._ref, ctx._calls, ctx._ended = access, ref, [], False
    return ctx


def _as_write(result: object) -> Any:
    """What a function returned, as a dict of our own, DELETE or None."""
    if type(result) is dict or isinstance(result, Mapping):
        return own_copy(result if type(result) is dict else {**result})
    if result is not None and result is not DELETE:
        raise RefusedError(
            f"the function returned {shown(result)}. It must return a dict of the columns to "
            "change, None for no change, or DELETE."
        )
    return result


class _Batch:
    def __init__(
        self, fn: Callable[..., Any], scan: Scan, access: Access, attempt: Attempt, *, waves: bool
    ) -> None:
        self._fn, self._scan, self._access, self._attempt = fn, scan, access, attempt
        self._meter = attempt.meter
        self._handle = self._in_waves if waves else self._in_order
        self._full = False
        self._flushed_bytes = 0.0
        self._yielded_at = perf_counter()

    async def run(self) -> None:
        attempt, meter, access = self._attempt, self._meter, self._access
        # A quarter of a limit at a time, so that reading ahead leaves room for lookups.
        most_rows = math.ceil(min(_CHUNK_ROWS, meter.limits["rows_read"] / 4))
        most_bytes = min(_CHUNK_BYTES, meter.limits["bytes_read"] / 4)
        ahead, held = most_rows, 0
        while attempt.scanned < attempt.size and not (attempt.done or self._full):
            limit = int(min(attempt.size - attempt.scanned, ahead, meter.before_stop("rows_read")))
            if attempt.scanned and limit < 1:
                break
            room = meter.before_stop("bytes_read")
            chunk = await access.read(max(limit, 1), min(most_bytes, room))
            if attempt.scanned and chunk.nbytes > room:
                break
            if chunk.exhausted:
                attempt.available = attempt.scanned + chunk.scanned
            meter.read_ahead(chunk.scanned, chunk.nbytes)
            access.stale = False
            handled = await self._handle(chunk.rows, chunk.refs)
            self._advance(chunk, handled)
            # A waiting patch keeps its row in memory.
            if (held := held + chunk.nbytes) > _FLUSH_BYTES:
                held = 0
                await access.flush()
            # A function that keeps writing to this table would waste whatever we read ahead.
            ahead = handled if access.stale else 2 * ahead
            # So would rows as large as these, beyond what a chunk holds.
            fitting = 0.9 * most_bytes * chunk.scanned / max(chunk.nbytes, 1)
            ahead = max(int(min(ahead, most_rows, fitting)), 1)
        await access.flush()
        await access.check_deferred()
        meter.add()

    def _advance(self, chunk: Chunk, handled: int) -> None:
        attempt, scan = self._attempt, self._scan
        if handled == len(chunk.rows) and not self._access.stale:
            scanned, position, exhausted = chunk.scanned, chunk.end, chunk.exhausted
        else:
            scanned, exhausted = chunk.offsets[handled - 1], False
            position = scan.position(chunk.refs[handled - 1])
            unused = scan.nbytes(chunk.refs[handled:])
            self._meter.add(rows_read=scanned - chunk.scanned, bytes_read=-unused)
        attempt.scanned += scanned
        attempt.repeats += bisect.bisect_right(chunk.repeated, scanned)
        if scanned:
            attempt.position = position
        attempt.done = exhausted or attempt.position == attempt.part.upper

    async def _in_order(self, rows: Sequence[Row], refs: Sequence[Ref]) -> int:
        """Handle rows until there is a reason to stop, and return how many."""
        count = 0
        while count < len(rows):
            count += await self._stretch(rows, refs, count)
            stop = await self._look()
            if self._attempt.one_by_one:
                await self._access.check_deferred(refs[count - 1 : count])
            if stop:
                break
        return count

    async def _stretch(self, rows: Sequence[Row], refs: Sequence[Ref], start: int) -> int:
        """Handle rows until a look is due. This loop is most of what a row costs."""
        fn, access = self._fn, self._access
        pending, pending_refs = access.pending, access.pending_refs
        deadline, most_rows, most_bytes = self._until_next_look()
        changed = nbytes = 0
        # A plain function can only use its ctx to fail, so one serves until a row is awaited.
        ctx = _context(access, refs[start])
        for at in range(start, min(len(rows), start + most_rows)):
            try:
                result = fn(ctx, rows[at])
                if type(result) is not dict and result is not None:
                    if type(result) is CoroutineType or inspect.isawaitable(result):
                        ctx._ref = refs[at]
                        result = await result
                        if not ctx._calls:
                            ctx._ended, ctx = True, _context(access, refs[at])
                    if type(result) is not dict:
                        result = _as_write(result)
                if result:
                    if result is not DELETE:
                        flat = True
                        for value in result.values():
                            if type(value) is int:
                                nbytes += 8
                            elif type(value) is str and value.isascii():
                                nbytes += len(value)
                            else:
                                nbytes += size_of(value)
                                flat = False
                        # The function may use its dict again, or anything in it.
                        result = result.copy() if flat else own_copy(result)
                    pending.append(result)
                    pending_refs.append(refs[at])
                    changed += 1
            except (Exception, asyncio.CancelledError) as error:
                raise_if_ours(error)
                self._fail(error, refs[at])
            if ctx._calls or access.error or nbytes > most_bytes or perf_counter() > deadline:
                break
        ctx._end(refs[at])
        self._count(changed, nbytes)
        return at + 1 - start

    async def _in_waves(self, rows: Sequence[Row], refs: Sequence[Ref]) -> int:
        count = await _Waves(self, rows, refs).run() if rows else 0
        # The calls are independent, so none has written a row that was read for another.
        self._access.stale = False
        await self._look()
        return count

    def _count(self, changed: int, nbytes: int) -> None:
        used = self._meter.used
        self._attempt.changed += changed
        used["rows_written"] += changed
        used["bytes_written"] += nbytes

    def _fail(self, error: BaseException, ref: Ref) -> None:
        """The function raised. If that is not from `ctx`, it says nothing about our database."""
        access = self._access
        if access.error is None:
            retried = isinstance(error, LimitExceededError)
            access.error = error if retried else access.blame(error, ref)

    def _until_next_look(self) -> tuple[float, int, float]:
        """A moment, a number of rows and of bytes written: whichever comes first."""
        meter, used = self._meter, self._meter.used
        unflushed = 1 if self._attempt.one_by_one else _FLUSH_ROWS - len(self._access.pending)
        byte_mark = min(meter.halfway("bytes_written"), self._flushed_bytes + _FLUSH_BYTES)
        return (
            min(meter.started + meter.halfway("time"), self._yielded_at + _SLICE_SECONDS),
            max(int(min(meter.halfway("rows_written") - used["rows_written"], unflushed)), 1),
            byte_mark - used["bytes_written"],
        )

    async def _look(self) -> bool:
        """Attend to errors, limits and waiting patches. True if no more of this chunk may start."""
        access, meter = self._access, self._meter
        if access.error is not None:
            raise access.error
        meter.add()
        if (
            self._attempt.one_by_one
            or len(access.pending) >= _FLUSH_ROWS
            or meter.used["bytes_written"] > self._flushed_bytes + _FLUSH_BYTES
        ):
            await access.flush()
            self._flushed_bytes = meter.used["bytes_written"]
            meter.add()
        if perf_counter() > self._yielded_at + _SLICE_SECONDS:
            await asyncio.sleep(0)
            self._yielded_at = perf_counter()
        self._full = self._full or meter.is_full()
        return self._full or access.stale


class _Waves:
    """Rows that run at once, so that their lookups travel together.

    Each task takes the next row as soon as its last has ended, which costs far less than a task
    for each row. Those that one lookup wakes therefore make the next wave.
    """

    def __init__(self, batch: _Batch, rows: Sequence[Row], refs: Sequence[Ref]) -> None:
        self._batch, self._rows, self._refs = batch, rows, refs
        self._writes: list[Write | None] = []
        self._running = 0
        self._over = asyncio.Event()
        self._escaped: BaseException | None = None

    async def run(self) -> int:
        """Returns how many rows were started, which are the first ones."""
        self._running = min(WAVE_ROWS, len(self._rows))
        tasks = [asyncio.create_task(self._work()) for _ in range(self._running)]
        try:
            await self._over.wait()
        finally:
            self._over.set()
            if self._running:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
        if self._escaped is not None:
            raise self._escaped
        access = self._batch._access
        access.pending += filter(None, self._writes)
        access.pending_refs += itertools.compress(self._refs, self._writes)
        return len(self._writes)

    async def _work(self) -> None:
        batch, rows, writes, is_over = self._batch, self._rows, self._writes, self._over.is_set
        access, meter, fn = batch._access, batch._meter, batch._fn
        while (place := len(writes)) < len(rows) and not (batch._full or access.error or is_over()):
            writes.append(None)
            ctx = _context(access, ref := self._refs[place])
            try:
                result = fn(ctx, rows[place])
                if type(result) is CoroutineType or inspect.isawaitable(result):
                    result = await result
                if write := _as_write(result):
                    writes[place] = write
                    batch._count(1, 0 if write is DELETE else sum(map(size_of, write.values())))
                if meter.is_past_stop():
                    batch._full = True
            except (Exception, asyncio.CancelledError) as error:
                # Once it is over, that is the batch's own task cancelling the rest.
                if not is_over():
                    batch._fail(error, ref)
            except BaseException as error:
                self._escaped = error
                self._over.set()
            ctx._end(ref)
        self._running -= 1
        if not self._running or access.error:
            self._over.set()
