"""The middle part of a batch: from a page to its changes, by calling the user's function."""

import asyncio
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.rows.calling import call_for_lists, call_for_rows
from carpool.migrations._kinds.rows.calls import Calls
from carpool.migrations._kinds.rows.function import Function
from carpool.migrations._kinds.rows.lookups import Lookups
from carpool.migrations._kinds.rows.references import Progress
from carpool.migrations._kinds.rows.row_context import Services
from carpool.migrations._kinds.rows.writes import Writes
from carpool.migrations._kinds.scan.faults import RowError
from carpool.migrations._kinds.scan.job import Changes, Job
from carpool.migrations._kinds.scan.writer import Writer
from carpool.migrations._model.specs import CALLS
from carpool.migrations._model.values import Row

# How long the outside calls in flight have to end, once the run is told to stop.
_GRACE_SECONDS = 1


async def transform(
    job: Job, function: Function, meter: Meter, writer: Writer | None, changes: Changes
) -> None:
    """Call for the `unanswered` rows, from the first, and fill in their outcomes.

    `changes` is true however this ends. With a `writer`, the calls are part of its transaction.
    """
    todo = _to_call(job, changes)
    page, step = changes.page, function.rows_per_call
    rows = page.rows if len(todo) == len(page.rows) else [page.rows[at] for at in todo]
    starts = iter(range(0, len(todo), step or 1))
    calls = Calls(job, function, meter, writer, changes, starts)
    is_shared = step is not None or not calls.in_order
    progress = None if step else functools.partial(_progress, calls, rows)
    lookups = Lookups(calls.access, function, shared=is_shared, progress=progress)
    writes = Writes(calls.access, lookups, shared=is_shared)
    services = Services(lookups, writes, calls.ctx_failed, function.threads is not None)
    queue: Iterator[Any]
    if step is None:
        queue = zip(map(todo.__getitem__, starts), rows, strict=False)
        call = functools.partial(call_for_rows, function.call, calls, services)
    else:
        queue = ((todo[at : at + step], rows[at : at + step]) for at in starts)
        call = functools.partial(call_for_lists, function, job.findings, calls, services)
    work = functools.partial(call, queue)
    if function.threads is not None:
        work = functools.partial(_on_thread, function.threads, call, _Shared(queue, calls))
    changes.unanswered.difference_update(todo)
    try:
        with _outside_calls(job, calls, meter) if job.external else contextlib.nullcontext():
            foreseen = await lookups.read_ahead(rows)
            calls.set_marks()
            await calls.workers.run(work, will_wait=not foreseen)
    finally:
        unstarted = todo[next(starts, len(todo)) :]
        changes.unanswered.update(unstarted, calls.running.copy())
        # A thread that was left behind may still add to the first.
        changes.writes = changes.writes.copy()
        await calls.access.close()
        await lookups.close()
        await writes.close()
    for place in sorted(changes.failures):
        changes.writes.pop(place, None)
        if changes.error is None and not job.findings.may_skip(error := changes.failures[place]):
            changes.error = RowError(error, page.refs[place])
    if changes.error is None:
        calls.access.check()
        calls.count()
    if writer is not None:
        writer.outdated_rows = False


def _to_call(job: Job, changes: Changes) -> Sequence[int]:
    """None after a row that is already known to stop the run."""
    if len(changes.unanswered) == len(changes.page.refs):
        return range(len(changes.page.refs))
    fatal = (at for at, error in changes.failures.items() if not job.findings.may_skip(error))
    end = min(fatal, default=len(changes.page.refs))
    return sorted(place for place in changes.unanswered if place < end)


def _progress(calls: Calls, rows: Sequence[Row]) -> Progress:
    """The rows that are running are taken to be the last ones to start."""
    started = len(rows) - calls.workers.unstarted
    return Progress(rows[max(started - calls.workers.running, 0) : started], rows[started:])


@contextlib.contextmanager
def _outside_calls(job: Job, calls: Calls, meter: Meter) -> Iterator[None]:
    """No time limit bounds them, so they heed a stop themselves."""
    loop = asyncio.get_running_loop()

    def stop() -> None:
        calls.stop(None)
        loop.call_later(_GRACE_SECONDS, calls.workers.abandon)

    calls.workers.halted = job.request.stop.aborted
    remove = job.request.stop.add_callback(lambda: loop.call_soon_threadsafe(stop))
    meter.time_as(CALLS)
    try:
        yield
    finally:
        remove()
        meter.time_as("time")


class _Shared:
    """A queue that several threads take from."""

    def __init__(self, queue: Iterator[Any], calls: Calls) -> None:
        self._queue, self._calls, self._lock = queue, calls, threading.Lock()

    def __iter__(self) -> Iterator[Any]:
        workers, running = self._calls.workers, self._calls.running
        while True:
            with self._lock:
                if workers.halted or (item := next(self._queue, None)) is None:
                    return
                place = item[0] if isinstance(item[0], int) else None
                running.update(() if place is None else (place,))
            try:
                yield item
            finally:
                running.discard(place)


async def _on_thread(
    threads: Executor, call: Callable[[Iterable[Any]], Coroutine[Any, Any, None]], queue: _Shared
) -> None:
    def work() -> None:
        with contextlib.suppress(StopIteration):
            call(queue).send(None)

    await asyncio.wrap_future(threads.submit(contextvars.copy_context().run, work))
