"""The types of the values that a PostgreSQL table's columns give."""

import re

from carpool.migrations._model.types import TypeName, ValueType
from carpool.migrations.stores._postgres.connection import PostgresConnection

# Each column's type under any domains. psycopg reads an array only if its items' type is built in.
_TYPES = """
WITH RECURSIVE based (name, typid, typmod) AS (
  SELECT attname, atttypid, atttypmod FROM pg_catalog.pg_attribute
  WHERE attrelid = {oid} AND attnum > 0 AND NOT attisdropped
  UNION ALL
  SELECT name, typbasetype, typtypmod FROM based JOIN pg_catalog.pg_type t ON t.oid = typid
  WHERE typtype = 'd')
SELECT name, typname, format_type(typid, typmod), typnamespace = 'pg_catalog'::regnamespace
FROM based JOIN pg_catalog.pg_type t ON t.oid = typid WHERE typtype <> 'd'"""

_GROUPS: dict[TypeName, str] = {
    "int": "int2 int4 int8 oid",
    "float": "float4 float8",
    "bool": "bool",
    "bytes": "bytea",
    "decimal": "numeric",
    "date": "date",
    "time": "time",
    "datetime": "timestamp",
    "instant": "timestamptz",
    "duration": "interval",
    "json": "json jsonb",
    "label": "uuid inet cidr",
    "object": "timetz",
}
_NAMES = {own: name for name, group in _GROUPS.items() for own in group.split()}
_DIGITS = re.compile(r"numeric\((\d+),(-?\d+)\)")


def value_types(connection: PostgresConnection, oid: int) -> dict[str, ValueType]:
    return {
        column: _value_type(name, declared) if is_built_in else ValueType("text")
        for column, name, declared, is_built_in in connection.seek(_TYPES.format(oid=oid))
    }


def _value_type(name: str, declared: str) -> ValueType:
    if name.startswith("_"):
        item = _value_type(name[1:], declared)
        return item if item.name == "object" else ValueType("list", item=item)
    if digits := _DIGITS.match(declared):
        return ValueType("decimal", (int(digits[1]), int(digits[2])))
    return ValueType("object" if name.endswith("range") else _NAMES.get(name, "text"))
