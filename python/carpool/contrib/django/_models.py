"""What a model or a QuerySet means: its tables, its rows, and what a delete would reach."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from django.apps import apps as installed_apps
from django.apps.registry import Apps
from django.core.exceptions import EmptyResultSet
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper

from carpool.contrib._driver_values import unwrapped
from carpool.contrib.django._fields import Field, defaults, is_converted_in_sql
from carpool.migrations import SetupError
from carpool.migrations.adapters import Conversion, Dependent, Model, Parent, filter_of

ModelClass: TypeAlias = type[models.Model]
_Convert: TypeAlias = Callable[[Sequence[Field]], Mapping[str, Conversion]]


def model_of(table: object, apps: Apps) -> ModelClass | None:
    """The model in `apps` that `table` is or names. A class that it lacks stands for itself."""
    if isinstance(table, models.QuerySet | models.Manager):
        table = table.model
    given = table if isinstance(table, type) and issubclass(table, models.Model) else None
    label = table if given is None else given._meta.label
    try:
        return apps.get_model(label) if isinstance(label, str) else None
    except (LookupError, ValueError):
        return given


def describe(
    table: object, model: ModelClass, connection: BaseDatabaseWrapper, convert: _Convert
) -> Model:
    """`model` may be a migration's copy of the one that `table` means, without its methods."""
    label, current = model._meta.label, model_of(model, installed_apps) or model
    if model._meta.abstract or model._meta.swapped:
        raise SetupError(f"{label} has no table: it is abstract, or swapped for another model")
    concrete = model._meta.concrete_model
    assert concrete is not None
    fields = list(model._meta.concrete_fields)
    if len({field.column for field in fields}) < len(fields):
        raise SetupError(f"{label} has two fields with one column's name. Give a table's name.")
    where = None
    if isinstance(table, models.QuerySet | models.Manager):
        where = _where(table.all(), connection)
    elif (
        current._meta.proxy
        and (manager := current._meta.default_manager)
        and _filters(manager.all())
    ):
        raise SetupError(
            f"{label} is a proxy whose manager leaves rows out, so it could mean those or the "
            f"whole table. Give a QuerySet, such as {current.__name__}.{manager.name}.all(), or "
            f"{concrete._meta.label}."
        )
    return Model(
        label=label,
        **_table(concrete, convert),
        where=where,
        is_query=isinstance(table, models.QuerySet | models.Manager),
        parents=tuple(_parents(concrete, convert)),
        dependents=tuple(_dependents(concrete, current)),
        defaults=functools.partial(defaults, fields),
        instances=_Instances(current, fields, connection.alias),
    )


def _table(model: ModelClass, convert: _Convert) -> dict[str, Any]:
    fields: list[Field] = list(model._meta.local_concrete_fields)
    key = getattr(model._meta, "pk_fields", [model._meta.pk])
    return {
        "table": _name(model),
        "key": tuple(field.column for field in key),
        "columns": [field.column for field in fields],
        "conversions": functools.partial(convert, fields),
        "converted_in_sql": [field.column for field in fields if is_converted_in_sql(field)],
    }


def _name(model: ModelClass) -> str:
    # A table in another schema is spelled '"schema"."table"'.
    return model._meta.db_table.replace('"."', ".").replace("`.`", ".").strip('"`')


def _parents(model: ModelClass, convert: _Convert) -> Iterator[Parent]:
    link: Field
    for parent, link in model._meta.parents.items():
        if link is not None:
            yield Parent(Model(label=parent._meta.label, **_table(parent, convert)), (link.column,))
            yield from _parents(parent, convert)


def _dependents(model: ModelClass, current: ModelClass) -> Iterator[Dependent]:
    relation: Any
    for relation in model._meta.get_fields(include_hidden=True):
        if relation.auto_created and not relation.concrete and not relation.many_to_many:
            field, other = relation.field, relation.related_model
            if relation.on_delete is not models.DO_NOTHING:
                has_key = getattr(field, "db_constraint", False) if other._meta.managed else None
                target = _name(field.foreign_related_fields[0].model)
                yield Dependent(f"{other._meta.label}.{field.name}", _name(other), target, has_key)
    # A migration's models have no generic relations.
    for relation in current._meta.private_fields:
        if hasattr(relation, "bulk_related_objects"):
            name = f"{current._meta.label}.{relation.name}"
            yield Dependent(name, _name(relation.related_model), _name(model), False)


def _filters(rows: models.QuerySet[Any]) -> bool:
    return bool(rows.query.where) or rows.query.is_sliced or bool(rows.query.combinator)


def _where(rows: models.QuerySet[Any], connection: BaseDatabaseWrapper) -> str | None:
    # Django's guide to several databases documents this attribute.
    if (alias := rows._db) not in (None, connection.alias):  # type: ignore[attr-defined] # noqa: SLF001
        raise SetupError(
            f"the QuerySet is for the database {alias!r}, and the migration runs on "
            f"{connection.alias!r}. Use Migrations(using={alias!r})."
        )
    query = rows.query.clone()
    query.clear_ordering(force=True)
    query.select_related = query.select_for_update = False
    # With all of its columns, a child is always joined to its parents.
    query.clear_deferred_loading()
    query.default_cols = True
    try:
        sql, params = query.get_compiler(connection=connection).as_sql()
    except EmptyResultSet:
        return "1 = 0"
    values = [*map(unwrapped, params)]
    return filter_of(sql, values, table=_name(rows.model), vendor=connection.vendor)


class _Instances:
    def __init__(self, model: ModelClass, fields: Sequence[Field], alias: str) -> None:
        self._model, self._alias = model, alias
        self._columns = {field.attname: field.column for field in fields}
        own = [field.attname for field in model._meta.concrete_fields]
        self._own = {name: self._columns.get(name, "") for name in own}
        # Those that the model has lost since the migration that runs the backfill.
        self._removed = {name: column for name, column in self._columns.items() if name not in own}

    def make(self, row: Mapping[str, Any]) -> models.Model:
        loaded = {name: row[column] for name, column in self._own.items() if column in row}
        instance = self._model.from_db(self._alias, list(loaded), list(loaded.values()))
        for name, column in self._removed.items():
            if column in row:
                setattr(instance, name, row[column])
        return instance

    def values(self, instance: models.Model) -> dict[str, Any]:
        held = vars(instance)
        return {column: held[name] for name, column in self._columns.items() if name in held}
