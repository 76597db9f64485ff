"""The writes of `ctx`. Among rows that run at once, those of one kind travel together."""

import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from carpool._core.options import wrong_type
from carpool.batching import Batcher
from carpool.migrations._kinds.rows.guard import Guard, read_back
from carpool.migrations._kinds.rows.loaders import BULK_CALLS
from carpool.migrations._kinds.rows.lookups import Lookups, key_of
from carpool.migrations._kinds.rows.turns import SharedTransaction
from carpool.migrations._kinds.scan.faults import public_key
from carpool.migrations._kinds.scan.preview import rows_by_key
from carpool.migrations._model.errors import RefusedError
from carpool.migrations._model.status import Change
from carpool.migrations._model.values import UNSET, Row, own_copy, size_of, size_of_all
from carpool.migrations.stores._protocol import Found, Key, Table

# Takes a table, the columns that a row is found by, and one item for each call.
_Bulk: TypeAlias = Callable[[Table, tuple[str, ...], Sequence[Any]], Awaitable[Sequence[Any]]]


class Writes:
    def __init__(
        self,
        transaction: SharedTransaction,
        lookups: Lookups,
        guard: Guard,
        preview: list[Change] | None,
        *,
        shared: bool,
    ) -> None:
        self._transaction, self._lookups, self._guard = transaction, lookups, guard
        self._meter, self._preview, self._shared = transaction.meter, preview, shared
        self._batchers: dict[tuple[object, ...], Batcher[Any, Any]] = {}

    async def close(self) -> None:
        for batcher in self._batchers.values():
            await batcher.aclose()

    async def insert(self, name: object, row: Mapping[str, Any]) -> Any:
        values = _as_row(row, "row")
        table = await self._lookups.table(name)
        return public_key(await self._submit(self._insert, table, (), values))

    async def upsert(self, name: object, row: Mapping[str, Any], on: object) -> Any:
        values = _as_row(row, "row")
        table = await self._lookups.table(name)
        columns = _unique_columns(table, values, on)
        return public_key(await self._submit(self._upsert, table, columns, values))

    async def patch(self, name: object, key: Any, patch: Mapping[str, Any]) -> bool:
        values = _as_row(patch, "patch")
        table = await self._lookups.table(name)
        return bool(await self._submit(self._patch, table, table.key, (key_of(table, key), values)))

    async def delete(self, name: object, key: Any) -> bool:
        table = await self._lookups.table(name)
        return bool(await self._submit(self._delete, table, table.key, key_of(table, key)))

    async def execute(self, sql: Any, params: Any) -> int:
        async def execute() -> Found:
            return await self._transaction.store.raw(sql, params, None)

        found = await self._transaction.call(execute)
        self._meter.add(queries=1, bytes_written=found.nbytes)
        self.count_statement(found.written or 0, sql, params)
        return found.written or 0

    def count_statement(self, written: int, sql: Any, params: Any) -> None:
        """A statement of the user's own has written, to whichever tables."""
        self._transaction.note_write(None)
        self._lookups.forget(None)
        self._meter.add(rows_written=written, bytes_written=size_of(params or ()))
        if self._preview is not None:
            self._preview.append(Change("execute", None, None, {"sql": sql, "params": params}))

    async def _submit(self, bulk: _Bulk, table: Table, columns: tuple[str, ...], item: Any) -> Any:
        if not self._shared:
            return (await self._in_turn(bulk, table, columns, [item]))[0]
        if (batcher := self._batchers.get(kind := (bulk, table, columns))) is None:
            write = functools.partial(self._in_turn, bulk, table, columns)
            batcher = Batcher(write, max_size=BULK_CALLS, max_wait=0, max_concurrency=1)
            self._batchers[kind] = batcher
        return await batcher.load(item)

    async def _in_turn(
        self, bulk: _Bulk, table: Table, columns: tuple[str, ...], items: Sequence[Any]
    ) -> Sequence[Any]:
        write = functools.partial(bulk, table, columns, items)
        return await self._transaction.call_for_many(write, len(items))

    def _count(self, table: Table, rows: Sequence[Row]) -> None:
        self._transaction.note_write(table)
        self._lookups.forget(table)
        nbytes = size_of_all([value for row in rows for value in row.values()])
        self._meter.add(queries=1, rows_written=len(rows), bytes_written=nbytes)

    def _show(
        self,
        action: Literal["patch", "insert", "delete"],
        table: Table,
        key: Key,
        values: Row | None,
        before: Row | None = None,
    ) -> None:
        if self._preview is not None:
            self._preview.append(Change(action, table.name, public_key(key), values, before))

    async def _before(
        self, table: Table, columns: tuple[str, ...], keys: Sequence[Key], *, guarded: bool
    ) -> Sequence[Row | None]:
        """The rows that are about to be written, if the guard or a preview needs them."""
        if guarded:
            found = await table.find(columns, keys, self._meter.room())
            self._meter.add_found(found)
            return [rows[0] if rows else None for rows in found.groups]
        if self._preview is not None:
            return await rows_by_key(table, keys, columns)
        return [None] * len(keys)

    async def _insert(self, table: Table, _: tuple[str, ...], rows: Sequence[Row]) -> list[Key]:
        self._count(table, rows)
        keys = await table.insert_many(rows)
        for key, row in zip(keys, rows, strict=True):
            if table is self._guard.table:
                await self._guard.check_inserted(key)
            self._show("insert", table, key, row)
        return keys

    async def _upsert(self, table: Table, on: tuple[str, ...], rows: Sequence[Row]) -> list[Key]:
        guard = self._guard.for_other_row(table)
        guarded = bool(guard.ahead)
        wanted = [tuple(row[name] for name in on) for row in rows]
        before = await self._before(table, on, wanted, guarded=guarded)
        self._count(table, rows)
        keys = await table.upsert_many(rows, on)
        patched = []
        for key, row, old in zip(keys, rows, before, strict=True):
            self._show("insert" if old is None else "patch", table, key, row, old)
            if old is None:
                await guard.check_inserted(key)
            elif guarded:
                patch = {name: row[name] for name in row if name not in table.key}
                patched.append((key, old, guard.check(old, patch)))
        await self._check_patched(guard, patched)
        return keys

    async def _patch(
        self, table: Table, _: tuple[str, ...], items: Sequence[tuple[Key, Row]]
    ) -> list[bool]:
        guard = self._guard.for_other_row(table)
        keys, patches = [key for key, _ in items], [patch for _, patch in items]
        guarded = bool(guard.derived() or guard.watches(set().union(*patches)))
        before = await self._before(table, table.key, keys, guarded=guarded)
        patched = [
            (key, old, guard.check(old, patch))
            for key, patch, old in zip(keys, patches, before, strict=True)
            if guarded and old is not None
        ]
        self._count(table, patches)
        found = await table.patch_many(keys, patches)
        await self._check_patched(guard, patched)
        for key, patch, old, there in zip(keys, patches, before, found, strict=True):
            if there:
                self._show("patch", table, key, patch, old)
        return found

    async def _check_patched(self, guard: Guard, patched: Sequence[tuple[Key, Row, bool]]) -> None:
        """Each is a row's key, what it held, and whether its patch may have moved it."""
        derived, keys = guard.derived(), [key for key, _, _ in patched]
        now = await read_back(guard.table, keys, derived, self._meter)
        for (key, old, moved), values in zip(patched, now, strict=True):
            if guard.check(old, values) or moved:
                await guard.check_moved(key)

    async def _delete(self, table: Table, _: tuple[str, ...], keys: Sequence[Key]) -> list[bool]:
        before = await self._before(table, table.key, keys, guarded=False)
        self._count(table, [{}] * len(keys))
        found = await table.delete_many(keys)
        for key, old, there in zip(keys, before, found, strict=True):
            if there:
                self._show("delete", table, key, None, old)
        return found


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
