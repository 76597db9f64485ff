"""What the function returned for its rows, on its way to the database in bulk."""

import math
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.rows.guard import Guard, read_back
from carpool.migrations._kinds.scan.faults import RowError, blaming, public_key
from carpool.migrations._kinds.scan.preview import rows_by_key
from carpool.migrations._model.errors import RefusedError, shown
from carpool.migrations._model.status import Change
from carpool.migrations._model.values import DELETE, Row, own_copy, size_of
from carpool.migrations.stores._protocol import Connection, Ref, Scan, Write

# The most that one statement writes, however few its rows.
_SLICE_BYTES = 4 << 20


def as_write(result: object) -> Any:
    """What a function returned, as a dict of our own, DELETE or None."""
    if type(result) is dict or isinstance(result, Mapping):
        return own_copy(result if type(result) is dict else {**result}) or None
    if result is not None and result is not DELETE:
        raise RefusedError(
            f"the function returned {shown(result)}. It must return a dict of the columns to "
            "change, None for no change, or DELETE."
        )
    return result


class _Sent(NamedTuple):
    strayed: Awaitable[bool]
    refs: list[Ref]
    writes: list[Write]
    moved: list[Ref]


class Patches:
    """`send` and `settle` use the store, so their caller must hold the turn."""

    def __init__(
        self,
        store: Connection,
        scan: Scan,
        guard: Guard,
        meter: Meter,
        preview: list[Change] | None,
    ) -> None:
        self._store, self._scan, self._guard = store, scan, guard
        self._meter, self._preview = meter, preview
        # Side by side: a pair for each row would keep the garbage collector busy.
        self._refs: list[Ref] = []
        self._writes: list[Write] = []
        self._nbytes = 0
        self._metered = 0, 0
        self._row_mark, self._byte_mark = math.inf, math.inf
        self._sent: _Sent | None = None
        self.written = 0

    def add(self, ref: Ref, result: Any) -> bool:
        """Keep a row's result. True once the marks of `set_marks` are reached."""
        if type(result) is not dict and (result is None or (result := as_write(result)) is None):
            return False
        nbytes = self._nbytes
        if result is not DELETE:
            if not result:
                return False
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
            self._nbytes = nbytes
        self._refs.append(ref)
        self._writes.append(result)
        return len(self._refs) >= self._row_mark or nbytes > self._byte_mark

    def fill(self) -> float:
        """How much of a statement is waiting: 1 is a full one."""
        return max(len(self._refs) / self._store.slice_rows, self._nbytes / _SLICE_BYTES)

    def meter(self) -> None:
        """Count what was added since the last time."""
        (rows, nbytes), self._metered = self._metered, (len(self._refs), self._nbytes)
        self._meter.add(rows_written=len(self._refs) - rows, bytes_written=self._nbytes - nbytes)

    def set_marks(self) -> None:
        """Have `add` speak up at a full statement, or half-way to a limit."""
        meter, (rows, nbytes) = self._meter, self._metered
        self._row_mark = min(rows + meter.left("rows_written") / 2, self._store.slice_rows)
        self._byte_mark = min(nbytes + meter.left("bytes_written") / 2, _SLICE_BYTES)

    def must_settle(self) -> bool:
        """False if nothing follows from the last statement, so the next may queue behind it."""
        if self._sent is None:
            return False
        checked = self._sent.moved or self._guard.derived()
        return bool(checked) or self._scan.table.has_side_effects or self._preview is not None

    async def send(self) -> None:
        """Start to write what is waiting."""
        if not self._refs:
            return
        self.meter()
        refs, writes = self._refs, self._writes
        self._refs, self._writes, self._nbytes, self._metered = [], [], 0, (0, 0)
        self.written += len(refs)
        moved = self._moved(self._guard.suspects(refs, writes))
        self._meter.add(queries=1)
        if self._preview is not None:
            self._preview += await self._changes(refs, writes)
        # An error may still be the last statement's.
        with blaming(self._store, refs if self._sent is None else ()):
            self._sent = _Sent(await self._scan.start_write(refs, writes), refs, writes, moved)

    async def settle(self) -> bool:
        """Wait for what was sent. True if it may have changed other rows of the table too."""
        if self._sent is None:
            return False
        (pending, refs, writes, moved), self._sent = self._sent, None
        scan = self._scan
        with blaming(self._store, refs):
            strayed = await pending
        if derived := self._guard.derived():
            patched = [ref for ref, write in zip(refs, writes, strict=True) if write is not DELETE]
            now = await read_back(scan.table, list(map(scan.key, patched)), derived, self._meter)
            moved += self._moved(zip(patched, now, strict=True))
        for ref in moved:
            with blaming(self._store, [ref]):
                await self._guard.check_moved(scan.key(ref))
        return strayed

    def _moved(self, patches: Iterable[tuple[Ref, Row]]) -> list[Ref]:
        """The rows that these patches may move into a later range. Raises if one is refused."""
        moved = []
        for ref, patch in patches:
            try:
                if self._guard.check(self._scan.original(ref), patch):
                    moved.append(ref)
            except Exception as error:
                raise RowError(error, ref) from error
        return moved

    async def _changes(self, refs: Sequence[Ref], writes: Sequence[Write]) -> list[Change]:
        table, keys = self._scan.table, list(map(self._scan.key, refs))
        return [
            Change("patch", table.name, public_key(key), write, before)
            if isinstance(write, dict)
            else Change("delete", table.name, public_key(key), None, before)
            for key, write, before in zip(keys, writes, await rows_by_key(table, keys), strict=True)
        ]
