"""The reads of `ctx`. Among rows that run at once, they share queries and answers."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from carpool._core.options import wrong_type
from carpool.batching import Batcher, identity
from carpool.migrations._kinds.rows.turns import Turns
from carpool.migrations._model.errors import RefusedError, shown
from carpool.migrations._model.values import Row, own_copy
from carpool.migrations.stores._protocol import Found, Key, Table

# The most calls that share one query.
BULK_CALLS = 32_000
# Keys that need none of the checks which others get.
_PLAIN_KEYS = int, str
_FLAT_VALUES = frozenset({int, float, bool, str, bytes, type(None)})
# How much of what one kind of lookup has found is kept, whatever the limits allow.
_KEPT_ROWS = 32_000
_KEPT_BYTES = 4 << 20


class Lookups:
    def __init__(self, turns: Turns, *, shared: bool) -> None:
        self._turns, self._shared = turns, shared
        self._tables: dict[str, Table] = {}
        self._describing: dict[str, asyncio.Event] = {}
        self._loaders: dict[tuple[object, ...], _Loader] = {}
        self._by_plain_key: dict[str, _Loader] = {}

    async def close(self) -> None:
        for loader in self._loaders.values():
            await loader.close()

    def forget(self, table: Table | None) -> None:
        """Drop what was found in a table that has been written to, or with None in any."""
        for loader in self._loaders.values():
            if table is None or table.entangled or loader.table is table:
                loader.forget()

    async def table(self, name: str) -> Table:
        if not isinstance(name, str):
            raise wrong_type("table", "a table's name", name)
        # A wave's rows wait together. Queueing for their turns would string their calls out.
        while name not in self._tables:
            if name in self._describing:
                await self._describing[name].wait()
                continue
            self._describing[name] = asyncio.Event()
            try:
                describe = functools.partial(self._turns.store.table, name)
                self._tables[name] = await self._turns.call(describe, flush=False)
            finally:
                self._describing.pop(name).set()
        return self._tables[name]

    def known(self, name: str, key: Any) -> Row | None:
        """What `get` would give, if that is a row which the batch has already read."""
        if type(key) in _PLAIN_KEYS and (loader := self._by_plain_key.get(name)) is not None:
            copy = loader.copiers.get(key)
            return None if copy is None else copy()
        return None

    async def get(self, name: str, key: Any) -> Row | None:
        if type(key) in _PLAIN_KEYS and (loader := self._by_plain_key.get(name)) is not None:
            rows = loader.found.get((key,))
            if rows is None:
                rows = await loader.load((key,))
            elif rows:
                loader.prepare_copies(key, rows[0])
        else:
            table = await self.table(name)
            values = key_of(table, key)
            if self._shared and len(values) == 1:
                self._by_plain_key[name] = self._loader(table, table.key)
            rows = await self._look_up(table, table.key, values) if None not in values else []
        return own_copy(rows[0]) if rows else None

    async def find(self, name: str, equal: Row) -> list[Row]:
        table = await self.table(name)
        return list(map(own_copy, await self._look_up(table, tuple(equal), tuple(equal.values()))))

    async def query(self, sql: Any, params: Any) -> Found:
        async def query() -> Found:
            found = await self._turns.store.raw(sql, params, self._turns.meter.room())
            self._turns.meter.add_found(found)
            return found

        return await self._turns.call(query)

    async def _look_up(self, table: Table, columns: tuple[str, ...], values: Key) -> list[Row]:
        """Callers with equal values may be given the same rows, so each must copy them."""
        if not self._shared or not _hashable(values):
            return (await _find(self._turns, table, columns, [values])).groups[0]
        # True equals 1 in Python, but not in every database, so they never share a query.
        types = tuple(map(type, values)) if bool in map(type, values) else ()
        loader = self._loader(table, columns, types)
        rows = loader.found.get(values)
        return await loader.load(values) if rows is None else rows

    def _loader(self, table: Table, columns: tuple[str, ...], types: object = ()) -> "_Loader":
        if (loader := self._loaders.get(kind := (table, columns, types))) is None:
            loader = self._loaders[kind] = _Loader(self._turns, table, columns)
        return loader


class _Loader:
    """The lookups in one table by the same columns."""

    def __init__(self, turns: Turns, table: Table, columns: tuple[str, ...]) -> None:
        self._turns, self.table, self._columns = turns, table, columns
        self._batcher: Batcher[Key, list[Row]] = Batcher(
            self._find, max_size=BULK_CALLS, max_wait=0, max_concurrency=1, key=identity
        )
        self.load: Callable[[Key], Awaitable[list[Row]]] = self._batcher.load
        self.found: dict[Key, list[Row]] = {}
        self.copiers: dict[object, Callable[[], Row]] = {}  # for the plain keys that repeat
        self._nbytes = 0

    async def close(self) -> None:
        await self._batcher.aclose()
        self.forget()

    def forget(self) -> None:
        self.found, self.copiers, self._nbytes = {}, {}, 0

    def prepare_copies(self, key: object, row: Row) -> None:
        flat = _FLAT_VALUES.issuperset(map(type, row.values()))
        self.copiers[key] = row.copy if flat else functools.partial(own_copy, row)

    async def _find(self, wanted: Sequence[Key]) -> list[list[Row]]:
        found = await _find(self._turns, self.table, self._columns, wanted)
        # No write has had its turn since the query, because nothing has been awaited.
        if not self._turns.sees_patches(self.table):
            if len(self.found) > _KEPT_ROWS or self._nbytes > _KEPT_BYTES:
                self.forget()
            self.found.update(zip(wanted, found.groups, strict=True))
            self._nbytes += found.nbytes
        return found.groups


async def _find(
    turns: Turns, table: Table, columns: tuple[str, ...], wanted: Sequence[Key]
) -> Found:
    async def find() -> Found:
        found = await table.find(columns, wanted, turns.meter.room())
        turns.meter.add_found(found)
        return found

    return await turns.call_for_many(find, len(wanted), flush=turns.sees_patches(table))


def key_of(table: Table, key: Any) -> Key:
    values = key if isinstance(key, tuple) else (key,)
    if not table.key:
        raise RefusedError(f"table {table.name!r} has no primary key to find a row by")
    if len(values) != len(table.key):
        raise RefusedError(
            f"the key of table {table.name!r} is ({', '.join(table.key)}), which {shown(key)} "
            "does not fit. A composite key is a tuple."
        )
    return values


def _hashable(values: Key) -> bool:
    try:
        hash(values)
    except TypeError:
        return False
    return True
