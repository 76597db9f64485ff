"""The reads of `ctx`."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from carpool.migrations._kinds.rows.function import NameTable
from carpool.migrations._kinds.rows.loaders import GroupLoader, KeyLoader, Loader, find
from carpool.migrations._kinds.rows.references import Outlook, References, infer
from carpool.migrations._kinds.rows.turns import Turns
from carpool.migrations._model.errors import RefusedError, shown
from carpool.migrations._model.values import Row, own_copy
from carpool.migrations.stores._protocol import Found, Key, Table


class Foresight(NamedTuple):
    """What it takes to read ahead of the function."""

    references: References
    outlook: Callable[[], Outlook]


class Lookups:
    """With `shared`, rows run at once, and their lookups go through loaders."""

    def __init__(
        self,
        turns: Turns,
        name_table: NameTable,
        *,
        shared: bool,
        foresight: Foresight | None = None,
    ) -> None:
        self._turns, self._name_table, self._shared = turns, name_table, shared
        self._foresight = foresight if shared else None
        self._tables: dict[object, Table] = {}
        self._describing: dict[object, asyncio.Event] = {}
        self._by_key: dict[object, KeyLoader] = {}
        self._by_columns: dict[tuple[object, ...], GroupLoader] = {}

    def _loaders(self) -> list[Loader[Any, Any]]:
        return [*self._by_key.values(), *self._by_columns.values()]

    async def close(self) -> None:
        for loader in self._loaders():
            await loader.close()

    def forget(self, table: Table | None) -> None:
        """Drop what was found in a table that has been written to, or with None in any."""
        for loader in self._loaders():
            if table is None or table.has_side_effects or loader.table is table:
                loader.forget()

    async def table(self, name: object) -> Table:
        # A wave's rows wait together. Queueing for their turns would string their calls out.
        while name not in self._tables:
            if name in self._describing:
                await self._describing[name].wait()
                continue
            self._describing[name] = asyncio.Event()
            try:
                describe = functools.partial(self._turns.store.table, self._name_table(name))
                self._tables[name] = await self._turns.call(describe, flush=False)
            finally:
                self._describing.pop(name).set()
        return self._tables[name]

    def known(self, name: object, key: Any) -> Row | None:
        """What `get` would give, if that is a row which the batch has already read."""
        loader = self._by_key.get(name)
        if loader is not None and type(key) in loader.key_types and (row := loader.kept.get(key)):
            return loader.copy(row)
        return None

    async def get(self, name: object, key: Any) -> Row | None:
        loader = self._by_key.get(name)
        if loader is None or type(key) not in loader.key_types:
            table = await self.table(name)
            values = key_of(table, key)
            if None in values:
                return None
            if not (self._shared and _hashable(values)) or isinstance(key, tuple | bool):
                rows = await self._look_up(table, table.key, values)
                return own_copy(rows[0]) if rows else None
            loader = self._key_loader(name, table)
            loader.key_types.add(type(key))
        row = loader.kept[key] if key in loader.kept else await loader.load(key)
        return None if row is None else loader.copy(row)

    def _key_loader(self, name: object, table: Table) -> KeyLoader:
        if name not in self._by_key:
            learn = functools.partial(self._learn, name)
            self._by_key[name] = KeyLoader(self._turns, table, learn)
        return self._by_key[name]

    async def _learn(self, name: object, asked: Sequence[Any], nbytes: int) -> None:
        if self._foresight is not None:
            loader, (running, coming) = self._by_key[name], self._foresight.outlook()
            if reference := infer(running, asked, loader.kept.keys(), nbytes / len(asked)):
                self._foresight.references.add(name, reference)
                await loader.read_ahead(reference.keys_in(coming), reference.row_bytes)

    async def read_ahead(self, rows: Sequence[Row]) -> bool:
        """Read what these rows are known to refer to. False if nothing is known."""
        known = False
        for name, reference in self._foresight.references.for_chunk() if self._foresight else ():
            loader, known = self._key_loader(name, await self.table(name)), True
            await loader.read_ahead(reference.keys_in(rows), reference.row_bytes)
        return known

    async def find(self, name: object, equal: Row) -> list[Row]:
        table = await self.table(name)
        return list(map(own_copy, await self._look_up(table, tuple(equal), tuple(equal.values()))))

    async def query(self, sql: Any, params: Any) -> Found:
        async def query() -> Found:
            found = await self._turns.store.raw(sql, params, self._turns.meter.room())
            self._turns.meter.add_found(found)
            return found

        return await self._turns.call(query)

    async def _look_up(self, table: Table, columns: tuple[str, ...], values: Key) -> list[Row]:
        if not (self._shared and _hashable(values)):
            return (await find(self._turns, table, columns, [values])).groups[0]
        # True equals 1 in Python, but not in every database, so they never share a query.
        kind = table, columns, tuple(map(type, values)) if bool in map(type, values) else ()
        if (loader := self._by_columns.get(kind)) is None:
            loader = self._by_columns[kind] = GroupLoader(self._turns, table, columns)
        return loader.kept[values] if values in loader.kept else await loader.load(values)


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
