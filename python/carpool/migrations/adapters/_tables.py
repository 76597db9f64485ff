"""A model's rows through `ctx`: in stored form, and across all of its tables."""

from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from carpool.migrations._kinds.rows.context import MigrationContext
from carpool.migrations._model.errors import RefusedError, SetupError
from carpool.migrations._model.values import Row
from carpool.migrations.adapters._model import Model, Parent
from carpool.migrations.adapters._values import Converter, same
from carpool.migrations.stores._protocol import Store


def key_in(row: Mapping[str, Any], columns: Sequence[str]) -> Any:
    return row[columns[0]] if len(columns) == 1 else tuple(row[name] for name in columns)


def _by_column(columns: Sequence[str], key: Any) -> Row:
    return dict(zip(columns, [key] if len(columns) == 1 else key, strict=True))


async def _referrers(store: Store, table: str) -> set[str]:
    try:
        return set(map(str.casefold, await store.exact(await store.table(table)).referrers()))
    except SetupError:
        return set()


async def _exists(store: Store, table: str) -> bool:
    """A model may be ahead of the schema."""
    try:
        await store.table(table)
    except SetupError as error:
        return not isinstance(error, LookupError)
    return True


class ModelTables:
    def __init__(self, model: Model) -> None:
        self.model, self.converter = model, Converter(model)
        inherited = {name for parent in model.parents for name in parent.model.columns}
        self.inherited = frozenset(inherited.difference(model.columns))
        # Whether a row of the table is a row of the model, whole.
        self.is_simple = not (model.parents or model.discriminator)
        self._loose = [each.relation for each in model.dependents if not each.has_foreign_key]

    async def check_foreign_keys(self, store: Store) -> None:
        """A model may declare one that the database lacks."""
        referrers: dict[str, set[str]] = {}
        loose = []
        for each in self.model.dependents:
            if each.has_foreign_key is False:
                loose.append(each.relation)
                continue
            if each.target not in referrers:
                referrers[each.target] = await _referrers(store, each.target)
            is_enforced = each.table.rpartition(".")[2].casefold() in referrers[each.target]
            if not is_enforced and await _exists(store, each.table):
                loose.append(each.relation)
        self._loose = loose

    def refuse_orphans(self) -> None:
        if reason := self.orphans():
            raise RefusedError(reason)

    def orphans(self) -> str | None:
        """Why the model's rows must not be deleted, if so."""
        model = self.model
        if loose := self._loose:
            return (
                f"deleting from {model.label} would leave orphans: the ORM follows "
                f"{', '.join(loose)} in Python, and no foreign key stands in for that. Deal with "
                f"those rows first, and then give the table by its name, {model.table!r}."
            )
        return None

    def own(self, values: Row) -> Row:
        """Those that belong in the model's own table."""
        return {name: value for name, value in values.items() if name not in self.inherited}

    async def whole(self, ctx: MigrationContext, own: Row | None) -> Row | None:
        """A row of the model's own table, with its parents' columns. None if it is another's."""
        if (row := own) is None:
            return None
        for parent, link in self.model.parents:
            if (found := await ctx.get(parent.table, key_in(row, link))) is None:
                return None
            row = found | row
        if self.model.discriminator is not None:
            column, values = self.model.discriminator
            if column in row and self.converter.load_value(column, row[column]) not in values:
                return None
        return row

    def parents_part(self, row: Row, patch: Row) -> list[tuple[Parent, Row]]:
        """What a patch changes in each. A row that is returned whole changes little or nothing."""
        changed = {
            name: v for name, v in patch.items() if name not in row or not same(row[name], v)
        }
        parts = (
            (parent, {name: changed[name] for name in changed if name in parent.model.columns})
            for parent in self.model.parents
        )
        return [(parent, values) for parent, values in parts if values]

    async def patch_parents(self, ctx: MigrationContext, row: Row, patch: Row) -> None:
        for (parent, link), values in self.parents_part(row, patch):
            await ctx.patch(parent.table, key_in(row, link), values)

    async def delete(self, ctx: MigrationContext, row: Row) -> None:
        """A child goes before the parent that it refers to."""
        await ctx.delete(self.model.table, key_in(row, self.model.key))
        for parent, link in self.model.parents:
            await ctx.delete(parent.table, key_in(row, link))

    def start_find(self, ctx: MigrationContext, equal: Row) -> Awaitable[list[Row]]:
        """The rows of one table, which `finish_find` makes those of the model."""
        if (table := self._searched(equal)) is self.model:
            return ctx.find(table.table, **self.own(equal))
        return ctx.find(table.table, **{n: equal[n] for n in table.columns if n in equal})

    def _searched(self, equal: Row) -> Model:
        if not equal or not self.inherited.issuperset(equal):
            return self.model
        return next(
            p.model for p in self.model.parents if not equal.keys().isdisjoint(p.model.columns)
        )

    async def finish_find(self, ctx: MigrationContext, equal: Row, found: list[Row]) -> list[Row]:
        tables = [self.model, *(parent.model for parent in self.model.parents)]
        searched = self._searched(equal)
        for at in reversed(range(tables.index(searched))):
            found = await self._children(ctx, at, found)
        rows = [row for each in found if (row := await self.whole(ctx, each)) is not None]
        for parent, link in self.model.parents:
            wanted = {
                name: equal[name] for name in self.inherited & equal.keys() & {*parent.columns}
            }
            if wanted and parent is not searched:
                # Only the database can say which values are equal.
                rows = [
                    row
                    for row in rows
                    if await ctx.find(
                        parent.table, **wanted | _by_column(parent.key, key_in(row, link))
                    )
                ]
        return rows

    async def _children(self, ctx: MigrationContext, at: int, found: list[Row]) -> list[Row]:
        """From rows of the parent at this place, those of the table that refers to it."""
        parent, link = self.model.parents[at]
        tables = [self.model, *(each.model for each in self.model.parents)]
        child = next(table for table in tables[at::-1] if link[0] in table.columns)
        if not found or parent.key[0] not in found[0]:
            return found  # they are already past this table, on another branch
        return [
            row
            for each in found
            for row in await ctx.find(child.table, **_by_column(link, key_in(each, parent.key)))
        ]

    def with_defaults(self, values: Mapping[str, Any]) -> Row:
        """The stored form of a new row, with the defaults that the model applies in Python."""
        defaults = self.model.defaults(values) if self.model.defaults else {}
        return self.converter.store({**defaults, **values})

    async def insert(self, ctx: MigrationContext, row: Row) -> Any:
        """A parent goes before the child that refers to it."""
        row = await self.with_sql_defaults(ctx, row)
        for parent, link in self.model.parents:
            if row.keys() >= set(link):
                row = _by_column(parent.key, key_in(row, link)) | row
        for parent, link in reversed(self.model.parents):
            values = {name: value for name, value in row.items() if name in parent.columns}
            row |= _by_column(link, await ctx.insert(parent.table, values))
        return await ctx.insert(self.model.table, self.own(row))

    async def with_sql_defaults(self, ctx: MigrationContext, row: Row) -> Row:
        row = row.copy()
        for name, sql in self.model.sql_defaults.items():
            if name not in row:
                row[name] = (await ctx.query(f"SELECT {sql} AS v"))[0]["v"]
        return row
