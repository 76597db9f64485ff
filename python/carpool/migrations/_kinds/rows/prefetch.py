"""Preparing the next batch on a second connection, while the last one is being written."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

from carpool.migrations._kinds.rows.answers import Answers
from carpool.migrations._kinds.rows.function import Function
from carpool.migrations._kinds.rows.prepared import Prepared
from carpool.migrations._kinds.scan.job import Job
from carpool.migrations._kinds.scan.reader import in_short_transaction
from carpool.migrations.stores._protocol import ErrorClass, Scan, Selection, Store

# Work that is done ahead is wasted on a stop, so it is done only where it saves much: for a large
# batch, whose function does not take far longer than its write.
_FEWEST_ROWS = 1000
_SLOWEST_FUNCTION = 4
# After a longer wait, too many of the rows may have changed.
_OLDEST_SECONDS = 1
_LONGEST_DELAY = 0.01
_CLOSING_SECONDS = 0.5

_log = logging.getLogger("carpool")


class Prefetcher:
    """If the database allows no second connection, it does nothing."""

    def __init__(
        self, store: Store, selection: Selection, function: Function, answers: Answers
    ) -> None:
        self._store, self._selection = store.another(), selection
        self._function, self._answers = function, answers
        self._opening: asyncio.Task[None] | None = None
        self._scans: Sequence[Scan] = ()
        self._next: tuple[Prepared, asyncio.Task[bool]] | None = None
        # The last batch's rows take milliseconds to free, which can wait until the server is busy.
        self._spent: Prepared | None = None
        self.write_seconds = 0.0  # for each row, in the last batch

    def start(self, job: Job, last: Prepared) -> None:
        """`last` is about to be written."""
        request, reader = job.request, last.reader
        is_plain = job.listed is None and not (request.verifying or job.findings.has_faults)
        if not (self._store and request.more_to_come and is_plain and job.scan.selects_by_row):
            return
        if reader.available is not None or reader.position == request.upto or self._answers:
            return
        if self._opening is None and reader.scanned >= _FEWEST_ROWS / 10:
            self._opening = asyncio.create_task(self._open(self._store))
        write_seconds = self.write_seconds * reader.scanned
        is_quick = last.seconds < _SLOWEST_FUNCTION * write_seconds
        if self._scans and is_quick and reader.scanned >= _FEWEST_ROWS and not request.stop.aborted:
            following = replace(
                job,
                store=self._store,
                scan=self._scans[request.range_index],
                request=replace(request, after=reader.position, number=request.number + 1),
                findings=job.findings.following(request.number + 1),
            )
            prepared = Prepared(following, self._function, self._answers)
            spare = max(write_seconds - last.seconds, 0)
            self._next = prepared, asyncio.create_task(self._run(prepared, spare / 2))

    async def take(self, job: Job, spent: Prepared | None) -> Prepared | None:
        """What has been prepared for this very batch. Anything else is given up."""
        self._spent = None
        if self._next is None:
            return None
        (prepared, task), self._next = self._next, None
        succeeded, made_for, wanted = await task, prepared.job.request, job.request
        is_fresh = prepared.meter.clock() < prepared.finished_at + _OLDEST_SECONDS
        fits = wanted.more_to_come and made_for.size <= 2 * wanted.size
        is_same = made_for == replace(wanted, size=made_for.size)
        if succeeded and is_fresh and fits and is_same:
            self._spent = spent
            return prepared
        if job.external:
            prepared.keep_answers(stored=False)
        return None

    async def close(self) -> None:
        tasks = [task for task in (self._opening, self._next and self._next[1]) if task]
        self._next, self._scans, self._spent = None, (), None
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._store is not None:
            # A driver's thread cannot be called back from connecting. It closes once it gives up.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._store.close(), _CLOSING_SECONDS)

    async def _open(self, store: Store) -> None:
        try:
            await store.connect()
            scans = await in_short_transaction(store, None, lambda: store.scans(self._selection))
            self._scans = scans
        except Exception as error:
            _log.debug("no second connection, so no reading ahead: %s", type(error).__name__)
            await store.close()

    async def _run(self, prepared: Prepared, delay: float) -> bool:
        """After any error the batch is prepared again in its turn, and may then fail for good.

        The `delay` leaves the GIL to the write until the server is at work, and the rows fresher.
        """
        await asyncio.sleep(min(delay, _LONGEST_DELAY))
        self._spent = None
        try:
            await prepared.run()
        except Exception as error:
            store = prepared.job.store
            if store.classify(error) is ErrorClass.RECONNECT:
                self._opening, self._scans = None, ()
                await store.close()
            return False
        return not prepared.is_too_large
