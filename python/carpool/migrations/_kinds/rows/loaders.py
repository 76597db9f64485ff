"""Lookups that rows which run at once share: one query for many, and none for a repeated key."""

import itertools
import uuid
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from carpool.batching import Batcher, identity
from carpool.migrations._kinds.rows.access import Access
from carpool.migrations._model.values import Row, own_copy
from carpool.migrations.stores._protocol import Found, Key, ReadBudget, Table

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")

# Two of these are equal in Python only if they are the same value.
PLAIN_KEYS = frozenset({int, str, bytes, uuid.UUID, type(None)})
# The most calls that share one query.
BULK_CALLS = 32_000
# How much of what a loader has found it keeps, whatever the limits allow.
_KEPT_ROWS = 32_000
_KEPT_BYTES = 4 << 20


async def find(
    access: Access, table: Table, columns: Sequence[str], wanted: Sequence[Key]
) -> Found:
    async def query() -> Found:
        found = await table.find(columns, wanted, access.meter.budget())
        access.meter.add_found(found)
        return found

    return await access.call_for_many(query, len(wanted), flush=access.sees_patches(table))


class Loader(Generic[_K, _V]):
    """Callers with equal keys are given the same rows, so each must copy them."""

    def __init__(
        self, access: Access, table: Table, fetch: Callable[[list[_K]], Awaitable[list[_V]]]
    ) -> None:
        self._access, self.table = access, table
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
        if not self._access.sees_patches(self.table):
            if len(self.kept) > _KEPT_ROWS or self._nbytes > _KEPT_BYTES:
                self.forget()
            self.kept.update(zip(keys, values, strict=True))
            self._nbytes += nbytes


class Sought:
    """Values to look for, equal to others only if any database would find them so.

    Python's `==` says that True is 1, and that the two 02:30s of a night in autumn are one time.
    """

    __slots__ = "_token", "values"

    def __init__(self, values: Key) -> None:
        self.values = values
        self._token: Hashable = values
        if not PLAIN_KEYS.issuperset(map(type, values)):
            is_hashable = all(isinstance(value, Hashable) for value in values)
            self._token = (*map(type, values), repr(values)) if is_hashable else id(self)

    def __hash__(self) -> int:
        return hash(self._token)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sought) and self._token == other._token


class GroupLoader(Loader[Sought, list[Row]]):
    """The rows that have given values in the same columns."""

    def __init__(self, access: Access, table: Table, columns: Sequence[str]) -> None:
        super().__init__(access, table, self._fetch)
        self._columns = columns

    async def _fetch(self, wanted: Sequence[Sought]) -> list[list[Row]]:
        values = [each.values for each in wanted]
        found = await find(self._access, self.table, self._columns, values)
        self._keep(wanted, found.groups, found.nbytes)
        return found.groups


class KeyLoader(Loader[Any, Any]):
    """Rows by a key of one column. `fetched` hears of each query's keys and their rows' size."""

    def __init__(
        self, access: Access, table: Table, fetched: Callable[[Sequence[Any], int], Awaitable[None]]
    ) -> None:
        super().__init__(access, table, self._fetch)
        self._fetched = fetched
        self.key_types: set[type] = set()  # those that have passed the checks of `Lookups.get`
        self.foreseen = self.hits = 0  # rows that were read ahead, and calls that found one kept
        self.as_row: Callable[[Any], Row] = own_copy  # makes each caller's own of what is kept

    async def _fetch(self, keys: Sequence[Any]) -> list[Any]:
        access = self._access
        rows, nbytes = await access.call_for_many(
            lambda: self._get(keys, access.meter.budget()),
            len(keys),
            flush=access.sees_patches(self.table),
        )
        self._keep(keys, rows, nbytes)
        await self._fetched(keys, nbytes)
        return rows

    async def read_ahead(self, keys: Iterable[Any], row_bytes: float) -> None:
        """Read as many of these as take half of what is left, so that a guess fills no batch."""
        access, left = self._access, self._access.meter.left
        budget = ReadBudget(left("rows_read") / 2, min(left("bytes_read"), _KEPT_BYTES) / 2)
        most = int(max(min(budget.rows, budget.nbytes / max(row_bytes, 1)), 0))
        wanted = list(itertools.islice(itertools.filterfalse(self.kept.__contains__, keys), most))
        if not wanted:
            return
        # No row asked for these, so none is to blame for an error.
        rows, nbytes = await access.call_for_many(lambda: self._get(wanted, budget), 0, flush=False)
        access.meter.begin_step()
        if nbytes > budget.nbytes:
            # Reading may have stopped short, so that a row is missing says nothing.
            wanted, rows = list(itertools.compress(wanted, rows)), list(filter(None, rows))
        self.foreseen += len(rows) - rows.count(None)
        self._keep(wanted, rows, nbytes)

    async def _get(self, keys: Sequence[Any], budget: ReadBudget) -> tuple[list[Any], int]:
        found, self.as_row, nbytes = await self.table.get_many(keys, budget)
        rows = len(found) - found.count(None)
        self._access.meter.add(queries=1, rows_read=rows, bytes_read=nbytes)
        return found, nbytes
