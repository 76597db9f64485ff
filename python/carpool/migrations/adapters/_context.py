"""The `ctx` of a function that may name models. It hands on only names and stored values."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from typing import Any, TypeAlias

from carpool.migrations._kinds.rows.context import MigrationContext
from carpool.migrations._model.errors import RefusedError
from carpool.migrations._model.values import Row
from carpool.migrations.adapters._adapter import Adapter, Database
from carpool.migrations.adapters._tables import ModelTables, key_in

_Call: TypeAlias = Coroutine[Any, Any, Any]


class Resolved(dict[object, ModelTables | str]):
    """What each table that `ctx` has been given stands for, for one run."""

    def __init__(self, adapter: Adapter, database: Database) -> None:
        self._adapter, self._database = adapter, database

    def __missing__(self, table: object) -> ModelTables | str:
        found = self._adapter.resolve(table, self._database)
        if not isinstance(found, str) and found.is_query:
            raise TypeError(f"ctx takes a model and not a query. Give it {found.label}.")
        self[table] = resolved = found if isinstance(found, str) else ModelTables(found)
        return resolved


class ModelContext(MigrationContext):
    """Each method starts a call of the inner `ctx` at once, which so notices a missing `await`."""

    __slots__ = ("_ctx", "_resolved")

    def __init__(self, ctx: MigrationContext, resolved: Resolved) -> None:
        self._ctx, self._resolved = ctx, resolved

    def __repr__(self) -> str:
        return repr(self._ctx)

    def query(self, sql: Any, params: Any = None) -> _Call:
        return self._ctx.query(sql, params)

    def execute(self, sql: Any, params: Any = None) -> _Call:
        return self._ctx.execute(sql, params)

    def get(self, table: object, key: Any) -> _Call:
        if isinstance(tables := self._resolved[table], str):
            return self._ctx.get(tables, key)
        own = self._own(tables, key)
        return own if tables.is_simple and tables.converter.shows_stored else self._get(tables, own)

    def _own(self, tables: ModelTables, key: Any) -> _Call:
        return self._ctx.get(tables.model.table, tables.converter.store_key(tables.model.key, key))

    async def _get(self, tables: ModelTables, own: Awaitable[Row | None]) -> Row | None:
        row = await tables.whole(self._ctx, await own)
        return row and tables.converter.load(row)

    def find(self, table: object, /, **equal: Any) -> _Call:
        if isinstance(tables := self._resolved[table], str):
            return self._ctx.find(tables, **equal)
        stored = _sought(tables, equal)
        found = tables.start_find(self._ctx, stored)

        async def finish() -> list[Row]:
            rows = await tables.finish_find(self._ctx, stored, await found)
            return list(map(tables.converter.load, rows))

        return finish()

    def insert(self, table: object, row: Mapping[str, Any]) -> _Call:
        if isinstance(tables := self._resolved[table], str):
            return self._ctx.insert(tables, row)
        model, stored = tables.model, tables.with_defaults(row)
        if model.parents or not stored.keys() >= model.sql_defaults.keys():
            return self._later(lambda: _key(tables, tables.insert(self._ctx, stored)))
        return _key(tables, self._ctx.insert(model.table, stored))

    def upsert(
        self, table: object, row: Mapping[str, Any], *, on: str | Iterable[str] | None = None
    ) -> _Call:
        if isinstance(tables := self._resolved[table], str):
            return self._ctx.upsert(tables, row, on=on)
        model, ctx = tables.model, self._ctx
        columns = [on] if isinstance(on, str) else list(model.key if on is None else on)
        stored, new = tables.converter.store(row), tables.with_defaults(row)
        equal = _sought(tables, {name: row.get(name) for name in columns})
        is_whole = stored.keys() >= {*new, *model.sql_defaults}
        if (tables.is_simple and is_whole) or not equal or None in equal.values():
            return _key(tables, ctx.upsert(model.table, stored, on=on and columns))
        # Defaults are only for a row that is new, and a parent's row is not the model's.
        found = tables.start_find(ctx, equal)

        async def finish() -> Any:
            rows = await tables.finish_find(ctx, equal, await found)
            if not rows and not tables.is_simple:
                return await tables.insert(ctx, new)
            if tables.is_simple:
                values = stored if rows else await tables.with_sql_defaults(ctx, new)
                return await ctx.upsert(model.table, values, on=columns)
            if len(rows) > 1:
                raise RefusedError(f"ctx.upsert() found several {model.label} by {columns}")
            keys = {*model.key, *(name for each in model.parents for name in each.model.key)}
            await self._patch(tables, rows[0], {n: v for n, v in stored.items() if n not in keys})
            return key_in(rows[0], model.key)

        return _key(tables, finish())

    def patch(self, table: object, key: Any, patch: Mapping[str, Any]) -> _Call:
        if isinstance(tables := self._resolved[table], str):
            return self._ctx.patch(tables, key, patch)
        model, stored = tables.model, tables.converter.store(patch)
        if tables.is_simple:
            return self._ctx.patch(model.table, tables.converter.store_key(model.key, key), stored)
        return self._if_found(
            tables, self._own(tables, key), lambda r: self._patch(tables, r, stored)
        )

    async def _patch(self, tables: ModelTables, row: Row, patch: Row) -> None:
        if own := tables.own(patch):
            await self._ctx.patch(tables.model.table, key_in(row, tables.model.key), own)
        await tables.patch_parents(self._ctx, row, patch)

    def delete(self, table: object, key: Any) -> _Call:
        if isinstance(tables := self._resolved[table], str):
            return self._ctx.delete(tables, key)
        tables.refuse_orphans()
        model = tables.model
        if tables.is_simple:
            return self._ctx.delete(model.table, tables.converter.store_key(model.key, key))
        return self._if_found(tables, self._own(tables, key), lambda r: tables.delete(self._ctx, r))

    async def _if_found(
        self,
        tables: ModelTables,
        own: Awaitable[Row | None],
        write: Callable[[Row], Awaitable[None]],
    ) -> bool:
        if (row := await tables.whole(self._ctx, await own)) is not None:
            await write(row)
        return row is not None

    def _later(self, start: Callable[[], Awaitable[Any]]) -> _Call:
        """For work that cannot start without waiting. A trivial query stands in for it."""
        placeholder = self._ctx.query("SELECT 1")

        async def finish() -> Any:
            placeholder.close()
            return await start()

        return finish()


def _sought(tables: ModelTables, equal: Row) -> Row:
    """None stays, to match NULL."""
    store = tables.converter.store_value
    return {name: None if value is None else store(name, value) for name, value in equal.items()}


async def _key(tables: ModelTables, stored: Awaitable[Any]) -> Any:
    return tables.converter.load_key(tables.model.key, await stored)
