"""The first part of a batch: its pages, as many and as large as its limits allow."""

import math
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.protocol import Unreadable
from carpool.migrations._kinds.scan.job import Job, ending_at, first_rows
from carpool.migrations._model.values import Row
from carpool.migrations.stores._protocol import Connection, ErrorClass, Mode, Page, Ref

_T = TypeVar("_T")

_PAGE_ROWS = 8192
_PAGE_BYTES = 4 << 20
# Rows that are asked for by id are in memory before their size is known, so few come first.
_FIRST_FETCH = 8


async def in_short_transaction(
    store: Connection, time_limit: float | None, read: Callable[[], Awaitable[_T]]
) -> _T:
    """Read in a transaction that takes no row lock, and is over at once."""

    async def transaction() -> _T:
        try:
            await store.begin(Mode.READ, time_limit)
            return await read()
        finally:
            await store.rollback()

    return await store.hand_over(transaction())


class Reader:
    """With `outside`, each page is read in a short transaction, and not in the batch's."""

    def __init__(self, job: Job, meter: Meter, *, outside: bool = False) -> None:
        self._job, self._scan, self._meter, self._outside = job, job.scan, meter, outside
        self._size = min(job.request.size, job.findings.most_rows)
        self.position, self.scanned, self._selected = job.request.after, 0, 0
        self.first: Ref = None  # the first row that it gave
        self.available: int | None = None  # all the rows there are, once the last has been read
        self._ended = self._paused = False
        # A quarter of a limit at a time, which leaves room for lookups.
        self._most_rows = math.ceil(min(_PAGE_ROWS, meter.limits["rows_read"] / 4))
        self._most_bytes = min(_PAGE_BYTES, meter.limits["bytes_read"] / 4)
        self._rows, self._ids = self._most_rows, _FIRST_FETCH

    async def read(self) -> Page | None:
        """The next page, or None once the batch is complete. Follow each with `advance`."""
        meter, started = self._meter, self.scanned > 0
        limit = int(min(self._size - self.scanned, self._rows, meter.before_stop("rows_read")))
        if self._ended or self._paused or (started and (limit < 1 or meter.is_full())):
            return None
        room = meter.before_stop("bytes_read")
        whole = await self._read(max(limit, 1), min(self._most_bytes, room))
        if whole.exhausted:
            self.available = self.scanned + whole.scanned
        page = self._to_handle(whole)
        if page is None or (started and page.nbytes > room):
            return None
        # What is read ahead says nothing about the cost of handling a row.
        meter.add(queries=1, rows_read=page.scanned, bytes_read=page.nbytes)
        meter.begin_step()
        self._whole = whole
        if self.first is None and page.refs:
            self.first = page.refs[0]
        return page

    def advance(self, page: Page, used: Page) -> None:
        """Move past the part of the last page that was used."""
        self._meter.add(rows_read=used.scanned - page.scanned, bytes_read=used.nbytes - page.nbytes)
        self.scanned += used.scanned
        self._selected += len(used.refs)
        self.position = used.end if used.scanned else self.position
        request, whole = self._job.request, self._whole
        self._ended |= (
            used.exhausted
            or used.failing is not None
            or self._selected == request.most_selected
            or (self._job.listed is None and self.position == request.upto)
        )
        # Reading far ahead is wasted if pages keep being cut short, or if the rows are large.
        rows = 2 * self._rows if used.scanned == whole.scanned else used.scanned
        fitting = 0.9 * self._most_bytes * whole.scanned / max(whole.nbytes, 1)
        self._rows = max(int(min(rows, self._most_rows, fitting)), 1)
        del self._whole

    def pause(self) -> None:
        """Give no more pages, unless it is told to `go_on_inside` the batch's transaction."""
        self._paused = True

    def go_on_inside(self) -> None:
        self._paused = self._outside = False

    async def _read(self, limit: int, max_bytes: float) -> Page:
        self._meter.usage()
        store, request, listed = self._job.store, self._job.request, self._job.listed

        async def read() -> Page:
            self._meter.start()  # Waiting for a transaction to begin is no part of the batch.
            if listed is not None:
                return await self._fetch(listed, limit, max_bytes)
            page = await self._scan.read(self.position, request.upto, limit, max_bytes)
            return page._replace(after=self.position)

        try:
            if self._outside:
                page = await in_short_transaction(store, request.limits.get("time"), read)
                return page._replace(read_outside=True)
            return await read()
        except Exception as error:
            if store.classify(error) is not ErrorClass.FATAL:
                raise
            raise Unreadable from error

    async def _fetch(self, listed: Sequence[str], limit: int, max_bytes: float) -> Page:
        """A listed row that is gone or no longer selected counts as scanned."""
        wanted = listed[self.scanned : self.scanned + limit]
        rows: list[Row] = []
        refs: list[Ref] = []
        offsets: list[int] = []
        scanned = nbytes = 0
        while scanned < len(wanted) and (not scanned or 2 * nbytes < max_bytes):
            some = wanted[scanned : scanned + self._ids]
            fetched = await self._scan.fetch(some)
            rows += fetched.rows
            refs += fetched.refs
            offsets += [scanned + place + 1 for place in fetched.places]
            scanned += len(some)
            nbytes += fetched.nbytes
            fitting = max_bytes / 2 * len(some) / max(fetched.nbytes, 1)
            self._ids = max(int(min(4 * self._ids, len(listed), fitting)), 1)
        exhausted = self.scanned + scanned == len(listed)
        return Page(rows, refs, offsets, (), scanned, None, exhausted, nbytes)

    def _to_handle(self, page: Page) -> Page | None:
        """The part of a page that this batch is to handle. None if it has to end before it."""
        job, scan, findings = self._job, self._scan, self._job.findings
        if job.passed_over:
            kept = [
                at for at, ref in enumerate(page.refs) if scan.row_id(ref) not in job.passed_over
            ]
            page = _with_only(page, kept)
        most = len(page.refs)
        if findings.one_by_one and not self._outside:
            most = 1
        if job.request.most_selected is not None:
            most = min(most, job.request.most_selected - self._selected)
        page = first_rows(scan, page, min(most, len(page.refs)))
        for place, row_id in enumerate(map(scan.row_id, page.refs) if findings.has_faults else ()):
            if row_id in findings.bad:
                page = _with_only(ending_at(scan, page, place), range(place))
                return page._replace(failing=findings.bad[row_id])
            if row_id == findings.ends_before and (place or self.scanned):
                self._ended = True
                return ending_at(scan, page, place - 1) if place else None
        return page


def _with_only(page: Page, places: Sequence[int]) -> Page:
    return page._replace(
        rows=[page.rows[at] for at in places],
        refs=[page.refs[at] for at in places],
        offsets=[page.offsets[at] for at in places],
    )
