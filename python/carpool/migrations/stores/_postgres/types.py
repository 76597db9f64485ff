"""The types of the values that a PostgreSQL table's columns give."""

import re

from carpool.migrations._model.types import TypeName, ValueType
from carpool.migrations.stores._postgres.connection import PostgresConnection

# Each column's type under any domains.
_TYPES = """
WITH RECURSIVE based (name, typid, typmod) AS (
  SELECT attname, atttypid, atttypmod FROM pg_catalog.pg_attribute
  WHERE attrelid = {oid} AND attnum > 0 AND NOT attisdropped
  UNION ALL
  SELECT name, typbasetype, typtypmod FROM based JOIN pg_catalog.pg_type t ON t.oid = typid
  WHERE typtype = 'd')
SELECT name, t.typcategory = 'A', format_type(typid, typmod), own.typname, own.typtype
FROM based JOIN pg_catalog.pg_type t ON t.oid = typid AND t.typtype <> 'd'
JOIN pg_catalog.pg_type own ON own.oid = CASE t.typcategory WHEN 'A' THEN t.typelem ELSE t.oid END
"""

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
    "object": "timetz hstore",
}
_NAMES = {own: name for name, group in _GROUPS.items() for own in group.split()}
_DIGITS = re.compile(r"numeric\((\d+),(-?\d+)\)")


def value_types(connection: PostgresConnection, oid: int) -> dict[str, ValueType]:
    types = {}
    for column, is_array, *facts in connection.seek(_TYPES.format(oid=oid)):
        own = _value_type(*facts)
        types[column] = ValueType("list", item=own) if is_array and own.name != "object" else own
    return types


def _value_type(declared: str, name: str, sort: str) -> ValueType:
    if sort != "b":
        # An enum; a domain, as an array's item; or else a composite or a range.
        return ValueType("text" if sort == "e" else "null" if sort == "d" else "object")
    if name == "vector":
        return ValueType("list", item=ValueType("float"))
    if digits := _DIGITS.match(declared):
        return ValueType("decimal", (int(digits[1]), int(digits[2])))
    return ValueType(_NAMES.get(name, "text"))
