"""The type of the values that a MySQL column gives."""

from carpool.migrations._model.types import TypeName, ValueType
from carpool.migrations.stores._mysql.columns import MysqlColumn

_BY_KIND: dict[str, TypeName] = {
    "int": "int",
    "year": "int",
    "bit": "bytes",
    "float": "float",
    "double": "float",
    "binary": "bytes",
    "vector": "bytes",
    "date": "date",
    "datetime": "datetime",
    "timestamp": "datetime",
    "time": "duration",
    "json": "json",
}


def value_type(column: MysqlColumn) -> ValueType:
    if column.kind == "decimal":
        return ValueType("decimal", (column.length or 10, column.scale or 0))
    if column.unsigned and column.declared.startswith("bigint"):
        return ValueType("uint")
    return ValueType(_BY_KIND.get(column.kind, "text"))
