"""The reads of `ctx`."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import Any

from carpool._core.options import wrong_type
from carpool.migrations._kinds.rows.access import Access
from carpool.migrations._kinds.rows.function import Function
from carpool.migrations._kinds.rows.loaders import (
    PLAIN_KEYS,
    GroupLoader,
    KeyLoader,
    Loader,
    Sought,
    find,
)
from carpool.migrations._kinds.rows.references import Progress, infer
from carpool.migrations._model.errors import RefusedError, shown
from carpool.migrations._model.values import Row, own_copy
from carpool.migrations.stores._protocol import Found, Key, Table


class Lookups:
    """With `shared`, rows run at once, and their lookups go through loaders.

    With `progress` too, it reads ahead of the function. What it finds is kept for one page: a
    later page's rows may be newer.
    """

    def __init__(
        self,
        access: Access,
        function: Function,
        *,
        shared: bool,
        progress: Callable[[], Progress] | None,
    ) -> None:
        self._access, self._shared = access, shared
        self._references, self._progress = function.references, progress if shared else None
        self._tables: dict[object, Table] = {}
        self._describing: dict[object, asyncio.Event] = {}
        self._by_key: dict[object, KeyLoader] = {}
        self._by_columns: dict[tuple[object, ...], GroupLoader] = {}

    def _loaders(self) -> list[Loader[Any, Any]]:
        return [*self._by_key.values(), *self._by_columns.values()]

    async def close(self) -> None:
        for name, keys in self._by_key.items():
            if 2 * keys.hits < keys.foreseen:
                self._references.pop(name, None)
        for loader in self._loaders():
            await loader.close()
        self._progress = None  # It leads back here, and would keep the page until a collection.

    def forget(self, table: Table | None) -> None:
        """Drop what was found in a table that has been written to, or with None in any."""
        for loader in self._loaders():
            if table is None or table.has_side_effects or loader.table is table:
                loader.forget()

    async def table(self, name: object) -> Table:
        if not isinstance(name, str):
            raise wrong_type("table", "a name", name)
        # A wave's rows wait together. Queueing for their turns would string their calls out.
        while name not in self._tables:
            if name in self._describing:
                await self._describing[name].wait()
                continue
            self._describing[name] = asyncio.Event()
            try:
                describe = functools.partial(self._access.store.table, name)
                table = await self._access.call(describe, flush=False)
                if self._access.sees_patches(table):
                    self._access.use_transaction()
                self._tables[name] = table
            finally:
                self._describing.pop(name).set()
        return self._tables[name]

    def known(self, name: object, key: Any) -> Row | None:
        """What `get` would give, if that is a row which the batch has already read."""
        loader = self._by_key.get(name)
        if loader is not None and type(key) in loader.key_types and (row := loader.kept.get(key)):
            loader.hits += 1
            return loader.as_row(row)
        return None

    async def get(self, name: object, key: Any) -> Row | None:
        loader = self._by_key.get(name)
        if loader is None or type(key) not in loader.key_types:
            table = await self.table(name)
            values = key_of(table, key)
            if None in values:
                return None
            if not (self._shared and type(key) in PLAIN_KEYS):
                rows = await self._look_up(table, table.key, values)
                return own_copy(rows[0]) if rows else None
            loader = self._key_loader(name, table)
            loader.key_types.add(type(key))
        row = loader.kept[key] if key in loader.kept else await loader.load(key)
        return None if row is None else loader.as_row(row)

    def _key_loader(self, name: object, table: Table) -> KeyLoader:
        if name not in self._by_key:
            learn = functools.partial(self._learn, name)
            self._by_key[name] = KeyLoader(self._access, table, learn)
        return self._by_key[name]

    async def _learn(self, name: object, asked: Sequence[Any], nbytes: int) -> None:
        if self._progress is not None:
            loader, (running, coming) = self._by_key[name], self._progress()
            if reference := infer(running, asked, loader.kept.keys(), nbytes / len(asked)):
                self._references[name] = reference
                await loader.read_ahead(reference.keys_in(coming), reference.row_bytes)

    async def read_ahead(self, rows: Sequence[Row]) -> bool:
        """Read what these rows are known to refer to. False if nothing is known."""
        names = list(self._references) if self._progress else []
        for name in names:
            reference = self._references.pop(name)  # for good, if reading it fails
            loader = self._key_loader(name, await self.table(name))
            await loader.read_ahead(reference.keys_in(rows), reference.row_bytes)
            self._references[name] = reference
        return bool(names)

    async def find(self, name: object, equal: Row) -> list[Row]:
        table = await self.table(name)
        return list(map(own_copy, await self._look_up(table, tuple(equal), tuple(equal.values()))))

    async def query(self, sql: Any, params: Any) -> Found:
        async def query() -> Found:
            found = await self._access.store.raw(sql, params, self._access.meter.budget())
            self._access.meter.add_found(found)
            return found

        self._access.use_transaction()
        return await self._access.call(query)

    async def _look_up(self, table: Table, columns: tuple[str, ...], values: Key) -> list[Row]:
        if not self._shared:
            return (await find(self._access, table, columns, [values])).groups[0]
        # A driver may take a query's values for those of one type.
        kind = table, columns, tuple(map(type, values)) if bool in map(type, values) else ()
        if (loader := self._by_columns.get(kind)) is None:
            loader = self._by_columns[kind] = GroupLoader(self._access, table, columns)
        sought = Sought(values)
        return loader.kept[sought] if sought in loader.kept else await loader.load(sought)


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
