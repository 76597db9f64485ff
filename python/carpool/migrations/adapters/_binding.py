"""A definition and what its table stands for, as a kind that knows only names and stored values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from carpool.migrations._kinds.protocol import Kind
from carpool.migrations._model.definition import Definition
from carpool.migrations._model.errors import SetupError
from carpool.migrations._model.specs import CALLS
from carpool.migrations._model.values import DELETE
from carpool.migrations.adapters._adapter import Adapter, Database
from carpool.migrations.adapters._context import Resolved
from carpool.migrations.adapters._functions import Presenter, converting, with_models
from carpool.migrations.adapters._model import Model
from carpool.migrations.adapters._tables import ModelTables
from carpool.migrations.stores._protocol import Selection, Store


@dataclass(frozen=True)
class Binding:
    definition: Definition
    model: Model | str
    adapter: Adapter
    database: Database

    @property
    def table(self) -> str:
        return self.model if isinstance(self.model, str) else self.model.table

    @property
    def where(self) -> Any:
        """The model's own condition, and the definition's."""
        given = self.definition.settings.selection.where
        if isinstance(self.model, str) or self.model.where is None:
            return given
        if not isinstance(given, str):
            return given or self.model.where
        return f"({self.model.where}) AND ({given.strip().removesuffix(';')}\n)"

    @property
    def deletes_by_row(self) -> bool:
        """One statement cannot delete from several tables."""
        is_delete = self.definition.settings.make_row_kind is not None
        return is_delete and isinstance(self.model, Model) and bool(self.model.parents)

    @property
    def _is_external(self) -> bool:
        return CALLS in self.definition.settings.limits

    def portable(self) -> Model | str:
        """Without the ORM's classes, unless the function is given instances of them."""
        if isinstance(model := self.model, str):
            return model
        parents = [
            each._replace(model=replace(each.model, defaults=None)) for each in model.parents
        ]
        instances = model.instances if self.definition.settings.instances else None
        return replace(model, parents=tuple(parents), defaults=None, instances=instances)

    def kind(self) -> Kind:
        settings, function = self.definition.settings, self.definition.function
        selection: Selection = replace(settings.selection, table=self.table, where=self.where)
        tables = None if isinstance(self.model, str) else ModelTables(self.model)
        self._check(selection, tables)
        if tables is not None:
            parents = tables.model.parents if tables.model.where else ()
            selection = replace(
                selection,
                to_stored=tables.converter.store_value,
                parts=tuple(parent.model.table for parent in parents),
                on_open=partial(self._check_deletes, tables),
            )
        make_kind = settings.make_kind
        if self.deletes_by_row and settings.make_row_kind is not None:
            make_kind, function = settings.make_row_kind, _delete
            selection = replace(selection, columns=())
        elif function is not None:
            function = self._adapted(function)
        if tables is not None and function is not None:
            instances = tables.model.instances if settings.instances else None
            presenter = Presenter(tables, instances, selection.columns)
            convert = partial(
                converting, presenter=presenter, bulk=settings.bulk, external=self._is_external
            )
            if settings.frames:
                retyped = tables.converter.loaded_columns | tables.inherited
                make_kind = partial(make_kind, around=convert, retyped=retyped)
            else:
                function = convert(function)
            selection = replace(selection, columns=_own_columns(tables, selection))
        kind: Kind = make_kind(selection, **{} if function is None else {"fn": function})
        return kind

    async def _check_deletes(self, tables: ModelTables, store: Store) -> None:
        """A function is refused only once it deletes."""
        is_delete = self.definition.settings.make_row_kind is not None
        if is_delete or self.definition.function is not None:
            await tables.check_foreign_keys(store)
        if is_delete and (reason := tables.orphans()):
            raise SetupError(reason)

    def _adapted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if type(self.adapter) is Adapter:
            return function
        function = self.adapter.wrap(function, self.database, external=self._is_external)
        return with_models(function, Resolved(self.adapter, self.database))

    def _check(self, selection: Selection, tables: ModelTables | None) -> None:
        name, settings = self.definition.name, self.definition.settings
        if settings.instances and (tables is None or tables.model.instances is None):
            raise SetupError(f"{name} has instances=True, so its table must be a model")
        if settings.make_row_kind is not None:
            is_chosen = tables is not None and (tables.model.is_query or not tables.is_simple)
            if selection.where is None and not is_chosen:
                raise SetupError(
                    f"{name} would delete every row of {self.table!r}. Give it a where or a query."
                )
        if tables is not None and (
            hidden := tables.converter.hidden & {*(selection.columns or ())}
        ):
            raise SetupError(tables.converter.cannot_convert(min(hidden)))


def _delete(ctx: object, row: object) -> object:
    return DELETE


def _own_columns(tables: ModelTables, selection: Selection) -> tuple[str, ...] | None:
    """What to read of the scanned table: also what leads to the parents, and tells the class."""
    if selection.columns is None:
        return None
    links = [name for parent in tables.model.parents for name in parent.link]
    wanted = dict.fromkeys([*selection.columns, *links])
    return tuple(name for name in wanted if name not in tables.inherited)
