"""Where a batch's rows come from, and how far it has come through them."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Sequence

from carpool.migrations._kinds.protocol import Unreadable
from carpool.migrations._model.values import Row
from carpool.migrations.stores._protocol import Connection, ErrorClass, Page, Position, Ref, Scan

# Rows that are asked for by id are in memory before their size is known, so few come first.
_FIRST_FETCH = 8


class Reader(ABC):
    """Reading moves nothing on: the caller says with `advance` how much of a chunk it used."""

    position: Position | None = None

    def __init__(self, store: Connection, scan: Scan) -> None:
        self._store, self.scan = store, scan
        self.scanned = self.repeats = 0
        self.done = False
        self.available: int | None = None  # all the rows there are, once the last has been read

    async def read(self, limit: int, max_bytes: float) -> Page:
        try:
            chunk = await self._read(limit, max_bytes)
        except Exception as error:
            if self._store.classify(error) is not ErrorClass.FATAL:
                raise
            raise Unreadable from error
        if chunk.exhausted:
            self.available = self.scanned + chunk.scanned
        return chunk

    @abstractmethod
    async def _read(self, limit: int, max_bytes: float) -> Page: ...

    def advance(self, chunk: Page, rows: int | None) -> None:
        """Move past the first `rows` of a chunk's rows, or with None past all that it scanned."""
        scanned = chunk.scanned if rows is None else chunk.offsets[rows - 1]
        self.scanned += scanned
        self.repeats += bisect.bisect_right(chunk.repeated, scanned)
        self.done = rows is None and chunk.exhausted


class RangeReader(Reader):
    """The rows of an interval of a scan."""

    def __init__(
        self, store: Connection, scan: Scan, after: Position | None, upto: Position
    ) -> None:
        super().__init__(store, scan)
        self.position, self._upto = after, upto

    async def _read(self, limit: int, max_bytes: float) -> Page:
        return await self.scan.read(self.position, self._upto, limit, max_bytes)

    def advance(self, chunk: Page, rows: int | None) -> None:
        super().advance(chunk, rows)
        if rows is not None:
            self.position = self.scan.position(chunk.refs[rows - 1])
        elif chunk.scanned:
            self.position = chunk.end
        self.done = self.done or self.position == self._upto


class ListReader(Reader):
    """The rows with these ids. One that is gone or no longer selected counts as scanned."""

    def __init__(
        self, store: Connection, scan: Scan, row_ids: Sequence[str], *, first: int = _FIRST_FETCH
    ) -> None:
        super().__init__(store, scan)
        self._row_ids, self._piece = row_ids, first

    async def _read(self, limit: int, max_bytes: float) -> Page:
        wanted = self._row_ids[self.scanned : self.scanned + limit]
        rows: list[Row] = []
        refs: list[Ref] = []
        offsets: list[int] = []
        scanned = nbytes = 0
        while scanned < len(wanted) and (not scanned or 2 * nbytes < max_bytes):
            piece = wanted[scanned : scanned + self._piece]
            fetched = await self.scan.fetch(piece)
            rows += fetched.rows
            refs += fetched.refs
            offsets += [scanned + place + 1 for place in fetched.places]
            scanned += len(piece)
            nbytes += fetched.nbytes
            fitting = max_bytes / 2 * len(piece) / max(fetched.nbytes, 1)
            self._piece = max(int(min(4 * self._piece, len(self._row_ids), fitting)), 1)
        exhausted = self.scanned + scanned == len(self._row_ids)
        return Page(rows, refs, offsets, (), scanned, None, exhausted, nbytes)
