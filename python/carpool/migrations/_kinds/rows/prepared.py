"""The reading and transforming of a batch, done before its transaction and with no lock held."""

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.rows.answers import Answers
from carpool.migrations._kinds.rows.function import Function
from carpool.migrations._kinds.rows.transform import transform
from carpool.migrations._kinds.scan.batch import read_transform_write
from carpool.migrations._kinds.scan.job import Changes, Job, first_rows
from carpool.migrations._kinds.scan.reader import Reader
from carpool.migrations._model.errors import RunCancelled
from carpool.migrations.stores._protocol import Page

# What a batch holds in memory. Default limits allow less.
_MOST_ROWS = 64_000
_MOST_BYTES = 32 << 20


class Prepared:
    """The changes of one attempt, which wait here for its `Writer`."""

    def __init__(self, job: Job, function: Function, answers: Answers) -> None:
        self.job, self._function, self._answers = job, function, answers
        self.meter = Meter(job.request.limits, job.request.stop_share)
        self.reader = Reader(job, self.meter, outside=True)
        self.changes: list[Changes] = []  # to be written
        self._asked: list[Changes] = []  # those, and any that an error or a stop cut short
        self.written: list[int] = []  # of each page, how many rows the writer has dealt with
        # Its limits allow more than memory does, so the rest has to be read in its transaction.
        self.is_too_large = False
        self.seconds = 0.0
        self.finished_at = 0.0

    async def run(self) -> None:
        started = self.meter.clock()
        try:
            await read_transform_write(self.reader, self._transform, self._keep)
        finally:
            self.meter.time_as()
            self.finished_at = self.meter.clock()
            self.seconds = self.finished_at - started

    def keep_answers(self, *, stored: bool) -> None:
        """Once the attempt is over. `stored` says that what was written has been committed."""
        written = iter(self.written if stored else ())
        for changes in self._asked:
            self._answers.keep(self.job.scan, changes, next(written, 0))

    async def _transform(self, page: Page) -> Changes:
        self._asked.append(changes := self._answers.known(self.job.scan, page))
        await transform(self.job, self._function, self.meter, None, changes)
        return changes

    async def _keep(self, changes: Changes) -> Page:
        page, count = changes.page, changes.count
        if page.refs and not count:  # Only a stop keeps the first call from ending.
            if not self.changes:
                raise RunCancelled
            self.reader.pause()
            return page._replace(refs=(), scanned=0, nbytes=0, exhausted=False, failing=None)
        changes.page = page._replace(rows=())  # Only the refs are needed from here on.
        self.changes.append(changes)
        held = sum(each.page.nbytes + each.nbytes for each in self.changes)
        if held > _MOST_BYTES or self.reader.scanned > _MOST_ROWS:
            self.is_too_large = not self.job.external
            self.reader.pause()
        if self.job.external and self.job.request.stop.aborted:
            self.reader.pause()
        return first_rows(self.job.scan, page, count)
