"""How a model's fields convert values, and what they default to."""

import datetime
import json
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

from django.conf import settings
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.fields import NOT_PROVIDED

from carpool.contrib._driver_values import (
    in_turn,
    is_vector,
    unwrapped,
    vector_text,
    without_json_null,
)
from carpool.migrations import RefusedError
from carpool.migrations.adapters import Conversion

Field: TypeAlias = Any

# These store a plain value as it is.
_ORDINARY = (
    models.CharField,
    models.TextField,
    models.IntegerField,
    models.FloatField,
    models.BooleanField,
)
_PREPARING = "get_prep_value", "get_db_prep_value", "get_db_prep_save", "to_python"
_IN_SQL = "get_placeholder", "get_placeholder_sql", "select_format"


def conversion_of(field: Field, connection: BaseDatabaseWrapper) -> Conversion:
    target = _target(field)
    sql_type = target.db_type(connection) or ""
    is_json = sql_type in ("json", "jsonb") and connection.vendor != "sqlite"
    is_stock = not (_overrides(field, _PREPARING) or _overrides(target, _PREPARING))

    def store(value: Any) -> Any:
        if hasattr(value, "resolve_expression"):
            raise RefusedError(
                f"{field.column!r} was given the expression {value!r}. Give it a value, or use "
                "update() with SQL."
            )
        if field.is_relation and isinstance(value, models.Model):
            value = getattr(value, field.target_field.attname)
        return unwrapped(field.get_db_prep_save(value, connection))

    if is_json and is_stock and _is_plain_json(target):
        return Conversion(without_json_null)
    load = in_turn(_as_its_driver_reads(target, sql_type, connection), *_loads(field, connection))
    return Conversion(load, store, is_stock and isinstance(target, _ORDINARY), is_json)


def is_converted_in_sql(field: Field) -> bool:
    return _overrides(_target(field), _IN_SQL)


def defaults(fields: Sequence[Field], row: Mapping[str, Any]) -> dict[str, Any]:
    """What `save()` would insert for the fields that `row` leaves out."""
    found = {}
    for field in fields:
        if field.column in row or getattr(field, "generated", False):
            continue
        if getattr(field, "auto_now", False) or getattr(field, "auto_now_add", False):
            found[field.column] = field.pre_save(SimpleNamespace(), True)
        elif field.has_default() or getattr(field, "db_default", NOT_PROVIDED) is NOT_PROVIDED:
            value = field.get_default()
            if value is not None or field.has_default():
                found[field.column] = value
    return found


def _target(field: Field) -> Field:
    """The field whose values it holds."""
    while field.is_relation:
        field = field.target_field
    return getattr(field, "output_field", field) if getattr(field, "generated", False) else field


def _overrides(field: Field, methods: Sequence[str]) -> bool:
    ours = "django.db.", "django.contrib.postgres."
    others = [each for each in type(field).__mro__ if not each.__module__.startswith(ours)]
    return any(name in vars(each) for each in others for name in methods)


def _is_plain_json(field: Field) -> bool:
    return type(field) is models.JSONField and not (field.encoder or field.decoder)


def _loads(field: Field, connection: BaseDatabaseWrapper) -> list[Callable[[Any], Any]]:
    column = field.get_col(field.model._meta.db_table)
    converters = connection.ops.get_db_converters(column) + column.get_db_converters(connection)

    def bound(converter: Callable[..., Any]) -> Callable[[Any], Any]:
        return lambda value: converter(value, column, connection)

    return [*map(bound, converters)]


def _as_its_driver_reads(
    field: Field, sql_type: str, connection: BaseDatabaseWrapper
) -> Callable[[Any], Any] | None:
    """Django sets its driver up to read some types in another way than carpool's."""
    if connection.vendor == "mysql" and sql_type.partition("(")[0] == "time":
        return lambda span: span if span is None else (datetime.datetime.min + span).time()
    if connection.vendor != "postgresql":
        return None
    if is_vector(sql_type):
        return vector_text
    read: Callable[[Any], Any]
    match sql_type.partition("[")[0]:
        case "inet" | "cidr":
            read = str
        case "timestamp with time zone" if not settings.USE_TZ:
            read = _naive
        case "jsonb" if "[" in sql_type:
            read = _json_text
        case _:
            return None

    def at_any_depth(value: Any, depth: int = sql_type.count("[")) -> Any:
        if value is None:
            return None
        return [at_any_depth(each, depth - 1) for each in value] if depth else read(value)

    return at_any_depth


def _naive(moment: Any) -> Any:
    return moment.replace(tzinfo=None) if isinstance(moment, datetime.datetime) else moment


def _json_text(document: Any) -> str:
    return json.dumps(without_json_null(document), default=float)
