"""A user's function on a model, as one that is given stored rows and returns stored patches."""

import asyncio
import functools
import inspect
import operator
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence, Set
from typing import Any

from carpool._core.options import is_kind
from carpool.migrations._kinds.rows.context import MigrationContext
from carpool.migrations._model.errors import RefusedError, shown
from carpool.migrations._model.values import DELETE, Row, own_copy
from carpool.migrations.adapters._context import ModelContext, Resolved
from carpool.migrations.adapters._model import Instances
from carpool.migrations.adapters._tables import ModelTables
from carpool.migrations.adapters._values import IMMUTABLE, same

_Function = Callable[..., Any]


def with_models(function: _Function, resolved: Resolved) -> _Function:
    """Its `ctx` takes models."""
    if is_kind(inspect.iscoroutinefunction, function):

        async def awaiting(ctx: MigrationContext, given: Any) -> Any:
            return await function(ModelContext(ctx, resolved), given)

        return awaiting
    return lambda ctx, given: function(ModelContext(ctx, resolved), given)


class Presenter:
    """What the function is given for a stored row, and the write that its result stands for."""

    def __init__(
        self, tables: ModelTables, instances: Instances | None, columns: Collection[str] | None
    ) -> None:
        self.tables, self._converter, self._instances = tables, tables.converter, instances
        self._key = frozenset(tables.model.key)
        keys = {name for each in tables.model.parents for name in (*each.link, *each.model.key)}
        # A parent's row is read whole, whatever the definition asks for.
        self._left_out = () if columns is None else tables.inherited.difference(columns, keys)
        self.show: Callable[[Row], Any] = self._converter.load
        if instances is not None or self._left_out:
            self.show = self._show

    def _show(self, stored: Row) -> Any:
        # The stored row must stay as it is, to tell what the function has changed.
        row = self._converter.load(own_copy(stored))
        for name in self._left_out:
            row.pop(name, None)
        return row if self._instances is None else self._instances.make(row)

    def write(self, stored: Row, given: Any, result: Any) -> Any:
        if type(result) is dict or isinstance(result, Mapping):
            if self._key.isdisjoint(result):
                return self._converter.store(result)
            return self._converter.store_edited(result, stored)
        if result is DELETE:
            self.tables.refuse_orphans()
        elif self._instances is not None and not isinstance(result, BaseException | None):
            if result is not given:
                raise RefusedError(
                    f"the function returned {shown(result)}. With instances=True it must return "
                    "the instance that it was given, None for no change, or DELETE."
                )
            return self._changes(stored, self._instances.values(result)) or None
        return result

    def _changes(self, stored: Row, now: Mapping[str, Any]) -> Row:
        converter, patch = self._converter, {}
        for name, value in now.items():
            if name not in stored:
                patch[name] = converter.store_value(name, value)
            elif value is stored[name] and type(value) in IMMUTABLE:
                continue
            elif not same(converter.load_value(name, stored[name]), value):
                # Django wraps some values as they are read, such as a file's name.
                new = converter.store_value(name, value)
                if not same(stored[name], new):
                    patch[name] = new
        return patch


class _Page:
    """A `Presenter` for a list of rows."""

    def __init__(self, presenter: Presenter) -> None:
        self._presenter = presenter

    def show(self, stored: Sequence[Row]) -> "_Given":
        return _Given(map(self._presenter.show, stored))

    def write(self, stored: Sequence[Row], given: "_Given", results: Any) -> Any:
        if len(given) != len(stored) or not all(map(operator.is_, given, given.at_first)):
            raise RefusedError(
                "the function reordered or resized its list of rows, so its results cannot be "
                "matched to them. Work on a copy, such as sorted(rows)."
            )
        if isinstance(results, Mapping | Set | str | bytes) or not isinstance(results, Iterable):
            return results  # for the caller to refuse, as is a wrong length
        results = list(results)
        if len(results) != len(stored):
            return results
        return list(map(self._write_one, stored, given, results))

    def _write_one(self, stored: Row, given: Any, result: Any) -> Any:
        try:
            return self._presenter.write(stored, given, result)
        except Exception as error:
            return error


class _Given(list[Any]):
    def __init__(self, rows: Any) -> None:
        super().__init__(rows)
        self.at_first = tuple(self)


def converting(
    function: _Function, presenter: Presenter, *, bulk: bool, external: bool
) -> _Function:
    """The function on stored rows. A plain one stays plain, unless the model has two tables."""
    pages = _Page(presenter)
    show: _Function = pages.show if bulk else presenter.show
    write: _Function = pages.write if bulk else presenter.write

    async def finish(stored: Any, given: Any, result: Awaitable[Any]) -> Any:
        return write(stored, given, await result)

    def plain(ctx: MigrationContext, stored: Any) -> Any:
        result = function(ctx, given := show(stored))
        if type(result) is not dict and result is not given and inspect.isawaitable(result):
            return finish(stored, given, result)
        return write(stored, given, result)

    async def awaiting(ctx: MigrationContext, stored: Any) -> Any:
        return write(stored, given := show(stored), await function(ctx, given))

    on_whole_rows = awaiting if is_kind(inspect.iscoroutinefunction, function) else plain
    if not presenter.tables.model.parents:
        return on_whole_rows
    return _across_tables(on_whole_rows, presenter.tables, bulk=bulk, external=external)


def _across_tables(
    function: _Function, tables: ModelTables, *, bulk: bool, external: bool
) -> _Function:
    may_block = external and not inspect.iscoroutinefunction(function)

    async def whole(ctx: MigrationContext, own: Row) -> Row:
        if (row := await tables.whole(ctx, own)) is None:
            raise RefusedError(f"this row of {tables.model.label} has no row in its parent's table")
        return row

    async def call(ctx: MigrationContext, given: Any) -> Any:
        result = (
            await asyncio.to_thread(function, ctx, given) if may_block else function(ctx, given)
        )
        return await result if inspect.isawaitable(result) else result

    async def spread(ctx: MigrationContext, row: Row, write: Any) -> Any:
        """Write the parents' part, and return the rest."""
        is_patch = isinstance(write, dict)
        if external and (write is DELETE or (is_patch and tables.parents_part(row, write))):
            raise RefusedError(
                f"with external=True only one table is written, and this result reaches a parent "
                f"of {tables.model.label}. Define the migration on a query of that parent."
            )
        if write is DELETE:
            await tables.delete(ctx, row)
        if not (write and is_patch):
            return write
        await tables.patch_parents(ctx, row, write)
        # With only its key, the patch writes nothing, but the row counts as changed.
        return tables.own(write) or {name: row[name] for name in tables.model.key}

    async def by_row(ctx: MigrationContext, own: Row) -> Any:
        row = await whole(ctx, own)
        return await spread(ctx, row, await call(ctx, own_copy(row)))

    async def by_page(ctx: MigrationContext, owns: list[Row]) -> Any:
        rows = await _together(whole(ctx, own) for own in owns)
        writes = await call(ctx, own_copy(rows))
        if not isinstance(writes, list) or len(writes) != len(rows):
            return writes
        return await _together(map(functools.partial(spread, ctx), rows, writes))

    return by_page if bulk else by_row


async def _together(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """So that they share their queries. All have ended before one's error is raised."""
    tasks = list(map(asyncio.ensure_future, calls))
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
