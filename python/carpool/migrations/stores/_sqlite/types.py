"""The types that a SQLite table's columns are declared with. Any of them may hold other values."""

import re

from carpool.migrations._model.types import TypeName, ValueType
from carpool.migrations.stores._sqlite.connection import SqliteConnection

# The first four are SQLite's rules of affinity, in its order. The rest are what programs store.
_PATTERNS: list[tuple[str, TypeName]] = [
    ("INT", "int"),
    ("CHAR|CLOB|TEXT", "text"),
    ("BLOB", "bytes"),
    ("REAL|FLOA|DOUB", "float"),
    ("NUM|DEC", "float"),
    ("BOOL", "int"),
    ("DATE|TIME|JSON|UUID", "text"),
]


def value_types(connection: SqliteConnection, table: str) -> dict[str, ValueType]:
    declared = connection.run("SELECT name, upper(type) FROM pragma_table_xinfo(?)", [table])
    return {column: ValueType(_name(type_)) for column, type_ in declared}


def _name(declared: str) -> TypeName:
    return next((name for pattern, name in _PATTERNS if re.search(pattern, declared)), "null")
