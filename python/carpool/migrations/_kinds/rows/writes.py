"""The writes of `ctx`. Among rows that run at once, those of one kind travel together."""

import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from carpool._core.options import wrong_type
from carpool.batching import Batcher
from carpool.migrations._kinds.rows.access import Access
from carpool.migrations._kinds.rows.loaders import BULK_CALLS
from carpool.migrations._kinds.rows.lookups import Lookups, key_of
from carpool.migrations._kinds.scan.faults import public_key
from carpool.migrations._kinds.scan.writer import Writer
from carpool.migrations._model.errors import RefusedError
from carpool.migrations._model.values import UNSET, Row, own_copy
from carpool.migrations.stores._protocol import Table

# A method of the writer: it takes a table, one item for each call, and maybe more.
_Bulk: TypeAlias = Callable[..., Awaitable[Sequence[Any]]]


class Writes:
    def __init__(self, access: Access, lookups: Lookups, *, shared: bool) -> None:
        self._access, self._lookups, self._shared = access, lookups, shared
        self._batchers: dict[tuple[object, ...], Batcher[Any, Any]] = {}

    async def close(self) -> None:
        for batcher in self._batchers.values():
            await batcher.aclose()

    def writer(self, method: str) -> Writer:
        self._access.use_transaction()
        if self._access.writer is None:
            raise RefusedError(
                f"ctx.{method}() may not write with external=True, since the function runs outside "
                "the transaction. Return a patch, and do other writes in a migration of their own."
            )
        return self._access.writer

    async def insert(self, writer: Writer, name: object, row: Mapping[str, Any]) -> Any:
        values = _as_row(row, "row")
        table = await self._lookups.table(name)
        return public_key(await self._submit(writer.insert, table, values))

    async def upsert(self, writer: Writer, name: object, row: Mapping[str, Any], on: object) -> Any:
        values = _as_row(row, "row")
        table = await self._lookups.table(name)
        columns = _unique_columns(table, values, on)
        return public_key(await self._submit(writer.upsert, table, values, columns))

    async def patch(self, writer: Writer, name: object, key: Any, patch: Mapping[str, Any]) -> bool:
        values = _as_row(patch, "patch")
        table = await self._lookups.table(name)
        return bool(await self._submit(writer.patch, table, (key_of(table, key), values)))

    async def delete(self, writer: Writer, name: object, key: Any) -> bool:
        table = await self._lookups.table(name)
        return bool(await self._submit(writer.delete, table, key_of(table, key)))

    async def execute(self, writer: Writer, sql: Any, params: Any) -> int:
        async def execute() -> int:
            self._lookups.forget(None)
            return await writer.execute(sql, params)

        return await self._access.call(execute)

    async def count_query(self, writer: Writer, written: int, sql: Any, params: Any) -> None:
        """A `ctx.query` has turned out to write."""
        self._lookups.forget(None)
        await self._access.call(lambda: writer.count_statement(written, sql, params), flush=False)

    async def _submit(self, bulk: _Bulk, table: Table, item: Any, *more: object) -> Any:
        if not self._shared:
            return (await self._in_turn(bulk, table, more, [item]))[0]
        if (batcher := self._batchers.get(kind := (bulk, table, more))) is None:
            write = functools.partial(self._in_turn, bulk, table, more)
            batcher = Batcher(write, max_size=BULK_CALLS, max_wait=0, max_concurrency=1)
            self._batchers[kind] = batcher
        return await batcher.load(item)

    async def _in_turn(
        self, bulk: _Bulk, table: Table, more: Sequence[object], items: Sequence[Any]
    ) -> Sequence[Any]:
        async def write() -> Sequence[Any]:
            self._lookups.forget(table)
            return await bulk(table, items, *more)

        return await self._access.call_for_many(write, len(items))


def _as_row(values: object, argument: str) -> Row:
    """A copy, since another row may change the dict while this call waits for its turn."""
    if not isinstance(values, Mapping):
        raise wrong_type(argument, "a dict", values)
    row: Row = own_copy(dict(values))
    return row


def _unique_columns(table: Table, row: Row, on: object) -> tuple[str, ...]:
    columns = table.key
    if on is not None:
        columns = tuple(on) if isinstance(on, Iterable) and not isinstance(on, str) else (on,)  # type: ignore[assignment]
        if not columns or not all(isinstance(name, str) for name in columns):
            raise wrong_type("on", "a column's name or a list of them", on)
    if not columns:
        raise RefusedError(
            f"table {table.name!r} has no primary key, so ctx.upsert() needs on= to name the "
            "columns of a unique index"
        )
    for name in columns:
        if row.get(name) is None or row[name] is UNSET:
            raise RefusedError(
                f"ctx.upsert() finds a row of {table.name!r} by {name!r}, and was given no value "
                "for it. Give one, name other unique columns with on=, or use ctx.insert()."
            )
    return columns
