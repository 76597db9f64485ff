"""A migration that calls a function, and its batches."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.protocol import Batch, Conflict, Replay, Result
from carpool.migrations._kinds.rows.access import NeedsTransaction
from carpool.migrations._kinds.rows.answers import Answers
from carpool.migrations._kinds.rows.function import Function
from carpool.migrations._kinds.rows.prefetch import Prefetcher
from carpool.migrations._kinds.rows.prepared import Prepared
from carpool.migrations._kinds.rows.transform import transform
from carpool.migrations._kinds.scan.batch import learning_from_faults, read_transform_write
from carpool.migrations._kinds.scan.faults import SkipOn
from carpool.migrations._kinds.scan.job import Changes, Job, Transform
from carpool.migrations._kinds.scan.kind import ScanKind
from carpool.migrations._kinds.scan.reader import Reader
from carpool.migrations._kinds.scan.writer import Writer
from carpool.migrations._model.specs import CALLS, METRICS
from carpool.migrations.stores._protocol import ErrorClass, Page, Selection, Store

# A function for a list, with no `max_size`, is called once for each page.
_WHOLE_PAGE = 1 << 30


class FunctionKind(ScanKind):
    action = "define"

    def __init__(
        self,
        selection: Selection,
        fn: Callable[..., Any],
        *,
        parallelize: bool | int,
        idempotent: bool,
        external: bool,
        skip_on: SkipOn | None,
        takes_list: bool = False,
        max_size: int | None = None,
        only_reads: bool = False,
    ) -> None:
        selection = replace(selection, watches_hidden=external)
        super().__init__(selection, idempotent=idempotent, skip_on=skip_on)
        self._function = Function(
            fn,
            parallelize=parallelize,
            external=external,
            rows_per_call=(max_size or _WHOLE_PAGE) if takes_list else None,
            only_reads=only_reads,
        )
        self._max_size = max_size
        self.width = self._function.width * (max_size or 1)
        self.metrics = (*METRICS, CALLS) if external else METRICS
        # After an outside call, waiting a moment for a row's lock beats calling again.
        self.reads_first = not external
        self._carried: _Carried | None = None

    async def open(self, store: Store) -> None:
        await super().open(store)
        # Nothing that was read under another schema can be used.
        await self._drop_carried()
        self._function.references.clear()
        self._carried = _Carried(store, self._selection, self._function)

    async def close(self) -> None:
        self._function.close()
        await self._drop_carried()

    async def _drop_carried(self) -> None:
        if self._carried is not None:
            await self._carried.prefetcher.close()

    def _handling(self, job: Job) -> Batch:
        assert self._carried is not None
        request = job.request
        if self._max_size and request.size > self._max_size and request.stop_share is not None:
            request = replace(request, size=request.size - request.size % self._max_size)
        job = replace(job, request=request, by_function=True, external=self._function.external)
        return _FunctionBatch(job, self._function, self._carried, self.metrics)


class _Carried:
    """What one attempt leaves to the next."""

    def __init__(self, store: Store, selection: Selection, function: Function) -> None:
        self.answers = Answers()
        self.prefetcher = Prefetcher(store, selection, function, self.answers)
        self.last: Prepared | None = None


class _FunctionBatch(Batch):
    """If the function can do without the transaction, it is called before that begins."""

    def __init__(
        self, job: Job, function: Function, carried: _Carried, metrics: Collection[str]
    ) -> None:
        self._job, self._function, self._carried, self._metrics = job, function, carried, metrics
        self._meter = Meter(job.request.limits, job.request.stop_share)
        self._prepared: Prepared | None = None

    def usage(self) -> dict[str, float]:
        return self._meter.usage_of(self._metrics)

    async def prepare(self) -> None:
        job, carried = self._job, self._carried
        last, carried.last = carried.last, None
        if last is not None:
            last.keep_answers(stored=last.job.request.number != job.request.number)
        early = await carried.prefetcher.take(job, last)
        del last
        if not self._runs_outside():
            carried.answers.clear()
            return
        prepared = carried.last = early or Prepared(job, self._function, carried.answers)
        self._meter, self.size = prepared.meter, prepared.job.request.size
        try:
            with self._attempt(prepared.reader):
                if early is None:
                    await prepared.run()
            self._prepared, self.only_writes = prepared, not prepared.is_too_large
        except NeedsTransaction:
            self._meter = Meter(job.request.limits, job.request.stop_share)

    def _runs_outside(self) -> bool:
        findings = self._job.findings
        # Under its locks, a busy row stays still, and each row shows what triggers did before it.
        needs_locks = findings.is_contended or findings.changes_other_rows
        return self._job.external or (self._function.uses_transaction is False and not needs_locks)

    def prefetch(self) -> None:
        assert self._prepared is not None
        self._carried.prefetcher.start(self._job, self._prepared)

    async def apply(self) -> Result:
        self._meter.take_locks(self._job.lock_allowance)
        if self._prepared is None:
            return await self._apply_whole()
        return await self._write(self._prepared)

    async def _apply_whole(self) -> Result:
        job, function, meter = self._job, self._function, self._meter
        reader, writer = Reader(job, meter), Writer(job, meter)

        with self._attempt(reader):
            await read_transform_write(reader, self._transform(writer), writer.write)
            result = await writer.finish()
        if result.selected and function.uses_transaction is None:
            function.uses_transaction = False
        return result

    def _transform(self, writer: Writer) -> Transform:
        async def in_transaction(page: Page) -> Changes:
            changes = Changes(page, unanswered=set(range(len(page.refs))))
            await transform(self._job, self._function, self._meter, writer, changes)
            return changes

        return in_transaction

    async def _write(self, prepared: Prepared) -> Result:
        writer, started = Writer(self._job, self._meter), self._meter.clock()
        with self._attempt(prepared.reader):
            for changes in prepared.changes:
                prepared.written.append(len((await writer.write(changes)).refs))
                if prepared.written[-1] < changes.count or writer.outdated_rows:
                    break
            else:
                if prepared.is_too_large:
                    prepared.reader.go_on_inside()
                    await read_transform_write(
                        prepared.reader, self._transform(writer), writer.write
                    )
            result = await writer.finish()
        seconds = self._meter.clock() - started
        self._carried.prefetcher.write_seconds = seconds / max(result.scanned, 1)
        return result

    @contextlib.contextmanager
    def _attempt(self, reader: Reader) -> Iterator[None]:
        job, carried = self._job, self._carried
        try:
            with learning_from_faults(job, reader):
                yield
        except BaseException as error:
            is_conflict = job.store.classify(error) is ErrorClass.CONFLICT
            job.findings.conflicts += is_conflict or isinstance(error, Conflict)
            if is_conflict and self._prepared is None:  # Even to read, it has to wait its turn.
                job.findings.conflicts += 1
            # The time limit is on the function too, so its answers outlast only a replay.
            if not (job.external or isinstance(error, Replay)):
                carried.answers.clear()
                carried.last = None
            raise
        finally:
            self.available = reader.available or (reader.scanned if self._prepared else None)
