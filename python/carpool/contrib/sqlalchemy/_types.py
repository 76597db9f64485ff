"""How columns' types convert values, and what columns default to."""

import datetime
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import sqlalchemy as sa
from sqlalchemy.types import TypeEngine

from carpool.contrib._driver_values import (
    in_turn,
    is_vector,
    unwrapped,
    vector_text,
    without_json_null,
)
from carpool.migrations import JSON_NULL, RefusedError, SetupError
from carpool.migrations.adapters import Conversion

# carpool's own drivers, whose values are the ones to convert, whichever the application uses.
_DRIVERS = {"postgresql": "psycopg", "mysql": "pymysql", "sqlite": "pysqlite"}
# PostgreSQL's ids of two types, which a numeric type asks for.
_DOUBLE, _NUMERIC = 701, 1700


@dataclass(frozen=True)
class Types:
    """For one kind of database, and the engine's own way with JSON."""

    vendor: str
    dumps: Callable[[Any], Any] = json.dumps
    loads: Callable[[Any], Any] = json.loads

    def __post_init__(self) -> None:
        if self.vendor not in _DRIVERS:
            raise SetupError(f"SQLAlchemy's models do not describe a {self.vendor} database")

    @property
    def dialect(self) -> sa.Dialect:
        return _dialect(self.vendor, self.dumps, self.loads)

    def conversions(self, types: Mapping[str, TypeEngine[Any]]) -> dict[str, Conversion]:
        return {name: self._conversion(name, type_) for name, type_ in types.items()}

    def _conversion(self, name: str, type_: TypeEngine[Any]) -> Conversion:
        dialect = self.dialect
        base = outer = type_.dialect_impl(dialect)
        while isinstance(base, sa.TypeDecorator):
            base = base.impl_instance
        load: Any = outer.result_processor(
            dialect, _DOUBLE if isinstance(base, sa.Float) else _NUMERIC
        )
        bind = outer.bind_processor(dialect)
        is_json = isinstance(base, sa.JSON) and self.vendor != "sqlite"
        if is_json and self.vendor == "postgresql":
            load = in_turn(without_json_null, load)
        elif load and hasattr(base, "get_col_spec") and is_vector(base.get_col_spec()):
            load = in_turn(vector_text, load)

        def store(value: Any) -> Any:
            if isinstance(value, sa.sql.ClauseElement):
                if isinstance(value, sa.Null):
                    return None
                raise RefusedError(
                    f"{name!r} was given the expression {value}. Give it a value, or use update() "
                    "with SQL."
                )
            return self.plain(value if bind is None else bind(value))

        if is_json and self.vendor == "postgresql":
            return Conversion(load, in_turn(store, _document))
        return Conversion(load, store, bind is None, is_json)

    def plain(self, value: Any) -> Any:
        if self.vendor == "mysql" and isinstance(value, datetime.datetime):
            return value.replace(tzinfo=None)  # as MySQL's drivers write it
        return unwrapped(value, self.dumps)

    def is_converted_in_sql(self, column: sa.ColumnClause[Any]) -> bool:
        type_ = column.type.dialect_impl(self.dialect)
        bound = sa.bindparam("value", type_=type_)
        return any(
            each is not None and not isinstance(each, sa.Cast | sa.TypeCoerce)
            for each in (type_.bind_expression(bound), type_.column_expression(column))
        )

    def compiled(
        self, query: sa.sql.ClauseElement, schemas: Mapping[Any, Any]
    ) -> tuple[str, list[Any]]:
        """Its SQL, and its parameters as they are stored."""
        translating: Any = {"schema_translate_map": schemas, "render_schema_translate": True}
        compiled: Any = query.compile(dialect=self.dialect, **translating if schemas else {})
        expanded = compiled.construct_expanded_state(escape_names=False)
        processors = dict(expanded.processors)
        for bound, name in compiled.bind_names.items():
            if name in expanded.parameters and name not in processors:
                processors[name] = bound.type.dialect_impl(self.dialect).bind_processor(
                    self.dialect
                )
        values = [(processors.get(n), expanded.parameters[n]) for n in expanded.positiontup]
        return expanded.statement, [self.plain(bind(v) if bind else v) for bind, v in values]

    def sql_defaults(self, columns: Sequence[sa.ColumnClause[Any]]) -> dict[str, str]:
        found = {}
        for column in columns:
            default: Any = getattr(column, "default", None)
            if default is None or getattr(default, "optional", False):
                continue
            if default.is_clause_element:
                found[column.name] = default.arg
            elif isinstance(default, sa.Sequence) and self.vendor == "postgresql":
                found[column.name] = default.next_value()
        literally = {"dialect": self.dialect, "compile_kwargs": {"literal_binds": True}}
        return {name: str(sql.compile(**literally)) % () for name, sql in found.items()}


def json_functions(dialect: sa.Dialect) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """The `dumps` and `loads` of an engine."""
    plain: Any = sa.JSON()
    loads = None if dialect.name == "postgresql" else plain.result_processor(dialect, None)
    return plain.bind_processor(dialect) or json.dumps, loads or json.loads


def defaults(
    columns: Sequence[sa.ColumnClause[Any]], fixed: Mapping[str, Any], row: Mapping[str, Any]
) -> dict[str, Any]:
    """What the ORM would insert for the columns that `row` leaves out."""
    found = {**fixed, **row}
    context = SimpleNamespace(current_parameters=found, get_current_parameters=lambda **_: found)
    for column in columns:
        default: Any = getattr(column, "default", None)
        if column.name not in found and default is not None:
            if default.is_callable:
                found[column.name] = default.arg(context)
            elif default.is_scalar:
                found[column.name] = default.arg
    return found


def _document(text: str | None) -> Any:
    if text is None:
        return None
    return JSON_NULL if (document := json.loads(text)) is None else document


@functools.lru_cache(maxsize=16)
def _dialect(vendor: str, dumps: object, loads: object) -> sa.Dialect:
    kind: Any = sa.make_url(f"{vendor}+{_DRIVERS[vendor]}://").get_dialect()
    codec = {} if vendor == "postgresql" else {"json_serializer": dumps, "json_deserializer": loads}
    dialect: sa.Dialect = kind(dbapi=kind.import_dbapi(), paramstyle="format", **codec)
    return dialect
