"""Lookups that rows which run at once share: one query for many, and none for a repeated key."""

import itertools
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from carpool.batching import Batcher, identity
from carpool.migrations._kinds.rows.turns import Turns
from carpool.migrations._model.values import Row, own_copy
from carpool.migrations.stores._protocol import Found, Key, ReadBudget, Table

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")

# The most calls that share one query.
BULK_CALLS = 32_000
# How much of what a loader has found it keeps, whatever the limits allow.
_KEPT_ROWS = 32_000
_KEPT_BYTES = 4 << 20


async def find(turns: Turns, table: Table, columns: Sequence[str], wanted: Sequence[Key]) -> Found:
    async def query() -> Found:
        found = await table.find(columns, wanted, turns.meter.room())
        turns.meter.add_found(found)
        return found

    return await turns.call_for_many(query, len(wanted), flush=turns.sees_patches(table))


class Loader(Generic[_K, _V]):
    """Callers with equal keys are given the same rows, so each must copy them."""

    def __init__(
        self, turns: Turns, table: Table, fetch: Callable[[list[_K]], Awaitable[list[_V]]]
    ) -> None:
        self._turns, self.table = turns, table
        self._batcher: Batcher[_K, _V] = Batcher(
            fetch, max_size=BULK_CALLS, max_wait=0, max_concurrency=1, key=identity
        )
        self.load = self._batcher.load
        self.kept: dict[_K, _V] = {}
        self._nbytes = 0

    async def close(self) -> None:
        await self._batcher.aclose()
        self.forget()

    def forget(self) -> None:
        self.kept, self._nbytes = {}, 0

    def _keep(self, keys: Sequence[_K], values: Sequence[_V], nbytes: int) -> None:
        """Call it with nothing awaited since the query, so that no write has had its turn."""
        if not self._turns.sees_patches(self.table):
            if len(self.kept) > _KEPT_ROWS or self._nbytes > _KEPT_BYTES:
                self.forget()
            self.kept.update(zip(keys, values, strict=True))
            self._nbytes += nbytes


class GroupLoader(Loader[Key, list[Row]]):
    """The rows that have given values in the same columns."""

    def __init__(self, turns: Turns, table: Table, columns: Sequence[str]) -> None:
        super().__init__(turns, table, self._fetch)
        self._columns = columns

    async def _fetch(self, wanted: Sequence[Key]) -> list[list[Row]]:
        found = await find(self._turns, self.table, self._columns, wanted)
        self._keep(wanted, found.groups, found.nbytes)
        return found.groups


class KeyLoader(Loader[Any, Row | None]):
    """Rows by a key of one column. `fetched` hears of each query's keys and their rows' size."""

    def __init__(
        self, turns: Turns, table: Table, fetched: Callable[[Sequence[Any], int], Awaitable[None]]
    ) -> None:
        super().__init__(turns, table, self._fetch)
        self._fetched = fetched
        self.key_types: set[type] = set()  # those that have passed the checks of `Lookups.get`
        self.copy: Callable[[Row], Row] = dict.copy

    async def _fetch(self, keys: Sequence[Any]) -> list[Row | None]:
        turns = self._turns
        rows, nbytes = await turns.call_for_many(
            lambda: self._get(keys, turns.meter.room()),
            len(keys),
            flush=turns.sees_patches(self.table),
        )
        self._keep(keys, rows, nbytes)
        await self._fetched(keys, nbytes)
        return rows

    async def read_ahead(self, keys: Iterable[Any], row_bytes: float) -> None:
        """Read as many of these as take half of what is left, so that a guess fills no batch."""
        turns, left = self._turns, self._turns.meter.left
        room = ReadBudget(left("rows_read") / 2, min(left("bytes_read"), _KEPT_BYTES) / 2)
        most = int(max(min(room.rows, room.nbytes / max(row_bytes, 1)), 0))
        wanted = list(itertools.islice(itertools.filterfalse(self.kept.__contains__, keys), most))
        if not wanted:
            return
        # No row asked for these, so none is to blame for an error.
        rows, nbytes = await turns.call_for_many(lambda: self._get(wanted, room), 0, flush=False)
        turns.meter.begin_step()
        if nbytes > room.nbytes:
            # Reading may have stopped short, so that a row is missing says nothing.
            wanted, rows = list(itertools.compress(wanted, rows)), list(filter(None, rows))
        self._keep(wanted, rows, nbytes)

    async def _get(self, keys: Sequence[Any], room: ReadBudget) -> tuple[list[Row | None], int]:
        rows, nbytes = await self.table.get_many(keys, room)
        found = list(filter(None, rows))
        self._turns.meter.add(queries=1, rows_read=len(found), bytes_read=nbytes)
        # A shallow copy is far quicker, and will do until some value can be changed in place.
        values = list(itertools.chain.from_iterable(map(dict.values, found)))
        samples = (next(v for v in values if type(v) is each) for each in set(map(type, values)))
        if any(own_copy(sample) is not sample for sample in samples):
            self.copy = own_copy
        return rows, nbytes
