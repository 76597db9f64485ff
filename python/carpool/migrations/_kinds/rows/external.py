"""A migration whose function runs outside the transaction: read, call, then write what holds."""

import inspect
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from carpool.migrations._kinds.protocol import Batch, Conflict, Replay, Result
from carpool.migrations._kinds.rows.answers import Answer, Caller, on_threads
from carpool.migrations._kinds.rows.batch import RowBatch
from carpool.migrations._kinds.rows.function import RowFunction
from carpool.migrations._kinds.rows.guard import Guard
from carpool.migrations._kinds.rows.kind import RowKind
from carpool.migrations._kinds.rows.turns import ShortTransactions
from carpool.migrations._kinds.scan.batch import Job
from carpool.migrations._kinds.scan.faults import BulkError, RowError
from carpool.migrations._kinds.scan.readers import ListReader
from carpool.migrations._model.errors import RunCancelled
from carpool.migrations._model.specs import CALLS, METRICS
from carpool.migrations.stores._protocol import Page, Ref, Selection, Store

# What a batch reads, whatever the limits allow. It is all in memory during the calls.
_MOST_ROWS = 16_000
_MOST_BYTES = 8 << 20
# How often the changed rows of a batch are called again before that counts as a conflict.
_RECALLS = 2


@dataclass
class _Memory:
    """What outlasts an attempt."""

    # By row id. An answer stays until a batch that wrote it has been accepted.
    answers: dict[str, Answer] = field(default_factory=dict)
    # The rest is about the batch of this number.
    number: int | None = None
    written: Sequence[str] = ()
    recalls: int = 0
    refused: str | None = None  # the row that will stop the run, once those before it are stored

    def turn_to(self, number: int) -> None:
        if number != self.number:
            for row_id in self.written:
                self.answers.pop(row_id, None)
            self.number, self.written, self.recalls, self.refused = number, (), 0, None


class ExternalKind(RowKind):
    # The rows are compared under their locks, and waiting a moment beats calling again.
    reads_first = False

    def __init__(self, selection: Selection, fn: Callable[..., Any], **options: Any) -> None:
        super().__init__(replace(selection, whole_refs=True), fn, **options)
        self._threads = ThreadPoolExecutor(self._function.width, "carpool-external")
        if not inspect.iscoroutinefunction(fn):
            self._function = replace(self._function, call=on_threads(fn, self._threads))

    async def open(self, store: Store) -> None:
        await super().open(store)
        # A row cannot be compared with one that was read under another schema.
        self._memory = _Memory()

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _handling(self, job: Job) -> Batch:
        self._memory.turn_to(job.request.number)
        caller = Caller(job, self._function)
        return _ExternalBatch(job, caller, self._guard(job.request), self._memory)


class _ExternalBatch(Batch):
    def __init__(self, job: Job, caller: Caller, guard: Guard, memory: _Memory) -> None:
        self._job, self._caller, self._guard, self._memory = job, caller, guard, memory
        self._ready: list[str] = []
        self._reading = dict.fromkeys(METRICS, 0.0)
        self._writer: Batch | None = None

    def usage(self) -> dict[str, float]:
        """The limits hold for each transaction, so this is the greater use of the two."""
        writing = self._reading if self._writer is None else self._writer.usage()
        usage = {metric: max(used, writing[metric]) for metric, used in self._reading.items()}
        return usage | {CALLS: self._caller.seconds}

    async def prepare(self) -> None:
        self._chunk = chunk = await self._read()
        row_ids = list(map(self._job.reader.scan.row_id, chunk.refs))
        await self._call(chunk, row_ids)
        self._ready = row_ids[: self._count_ready(row_ids)]
        if row_ids and not self._ready:
            raise RunCancelled
        if len(self._ready) < len(row_ids):
            self.available = chunk.offsets[len(self._ready) - 1]
            share = self.available / chunk.scanned
            self._reading = {metric: used * share for metric, used in self._reading.items()}

    async def _read(self) -> Page:
        request, limits = self._job.request, self._job.request.limits
        most = math.ceil(min(request.size, limits.get("rows_read", math.inf) / 2, _MOST_ROWS))
        max_bytes = min(limits.get("bytes_read", math.inf) / 2, _MOST_BYTES)
        turns = ShortTransactions(self._job.store, limits)
        chunk = await turns.call(lambda: self._job.reader.read(most, max_bytes))
        self.available = chunk.scanned
        # A row that is too large fails here, before its call has been paid for.
        turns.meter.read_ahead(chunk.scanned, chunk.nbytes)
        self._reading = turns.meter.used
        return chunk

    async def _call(self, chunk: Page, row_ids: Sequence[str]) -> None:
        job, answers = self._job, self._memory.answers
        # Answers that are in hand are stored first. They would only go stale during new calls.
        end = max((at + 1 for at, each in enumerate(row_ids) if each in answers), default=None)
        rows, asked = [], []
        for row_id, row, ref in zip(row_ids[:end], chunk.rows, chunk.refs, strict=False):
            if row_id in job.passed_over:
                continue
            if row_id in answers and answers[row_id].holds_for(job.reader.scan, ref):
                if self._stops_run(answers[row_id]):
                    break
                continue
            answers.pop(row_id, None)
            rows.append(row)
            asked.append(Answer(row_id, ref))
        if not rows or job.request.stop.aborted:
            return
        try:
            await self._caller.run(rows, asked)
        except BulkError as error:
            raise job.findings.replay_one_by_one(error) from error.__cause__
        finally:
            answers.update((answer.row_id, answer) for answer in asked if answer.finished)

    def _stops_run(self, answer: Answer) -> bool:
        failed = answer.error is not None and not self._job.findings.may_skip(answer.error)
        return failed or answer.row_id == self._memory.refused

    def _count_ready(self, row_ids: Sequence[str]) -> int:
        """How many of the first rows can be written. One that stops the run comes alone."""
        for at, row_id in enumerate(row_ids):
            if row_id not in self._job.passed_over:
                if (answer := self._memory.answers.get(row_id)) is None:
                    return at
                if self._stops_run(answer):
                    return at or 1
        return len(row_ids)

    async def apply(self) -> Result:
        job, reader, ready = self._job, self._job.reader, self._ready
        listed = ListReader(job.store, reader.scan, ready, first=len(ready))
        again = replace(job, reader=listed, request=replace(job.request, size=len(ready)))
        self._writer = _Writer(again, self._guard, self._memory, ready[:1])
        result = await self._writer.apply()
        self._memory.written = ready[: result.scanned]
        whole = result.scanned == len(self._chunk.rows)
        reader.advance(self._chunk, None if whole else result.scanned)
        return replace(
            result,
            position=reader.position,
            done=reader.done,
            scanned=reader.scanned,
            repeats=reader.repeats,
        )


class _Writer(RowBatch):
    """An ordinary batch over the rows as they now are, whose function gives the kept answers."""

    def __init__(self, job: Job, guard: Guard, memory: _Memory, first: Sequence[str]) -> None:
        super().__init__(job, RowFunction(lambda _, answer: answer.outcome(), 1, str), guard)
        self._memory, self._first = memory, first

    async def _handle(self, rows: Sequence[Any], refs: Sequence[Ref]) -> int:
        scan, memory = self._scan, self._memory
        # A row has another id if its key has been spelled anew, in another case for instance.
        answers = [memory.answers.get(scan.row_id(ref)) for ref in refs]
        pairs = zip(answers, refs, strict=True)
        if all(answer is not None and answer.holds_for(scan, ref) for answer, ref in pairs):
            return await super()._handle(answers, refs)
        memory.recalls += 1
        raise Replay if memory.recalls <= _RECALLS else Conflict("it changed during every call")

    def _stop_at(self, failed: RowError) -> Exception:
        if (row_id := self._scan.row_id(failed.ref)) in self._first:
            return super()._stop_at(failed)
        self._memory.refused = row_id
        return Replay()
