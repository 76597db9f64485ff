"""Values on their way to SQLite, which has only numbers, text and blobs."""

import datetime
import math
import re
import sqlite3
import uuid
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from carpool.migrations._model.values import JSON_NULL, UNSET
from carpool.migrations.stores._sql.altered import from_numpy, is_missing, would_alter
from carpool.migrations.stores._sql.json import JsonCodec
from carpool.migrations.stores._sql.schema import Column

_NATIVE = frozenset({int, float, str, bytes, bool, type(None)})
# The types that a column of each affinity stores just as they are.
_KEPT = {"text": _NATIVE - {float}, "number": _NATIVE - {float, str}, "": _NATIVE - {float}}
_REAL = re.compile("^(?!.*INT).*(REAL|FLOA|DOUB)")
# Any other type has numeric affinity too, such as STRING or UUID, though it is meant for text.
_FOR_NUMBERS = re.compile("INT|REAL|FLOA|DOUB|NUM|DEC|BOOL|MONEY")
_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*", re.ASCII)


def encode(value: Any, json: JsonCodec) -> Any:
    if (value := from_numpy(value)) is UNSET:
        return None
    if value is JSON_NULL or isinstance(value, Mapping | list | tuple):
        return json.dumps(value)
    if isinstance(value, Decimal | uuid.UUID | datetime.date | datetime.time):
        return str(value)
    return value


def encode_all(values: Sequence[Any], json: JsonCodec) -> Sequence[Any]:
    if _NATIVE.issuperset(map(type, values)):
        return values
    return [encode(value, json) for value in values]


def storable(column: Column, values: Sequence[Any], json: JsonCodec) -> Sequence[Any]:
    """`encode_all`, or an error for a value that the column's affinity would make another."""
    is_real = bool(_REAL.match(column.type))
    kinds = set(map(type, values))
    if kinds <= (_KEPT[column.kind] - {int} if is_real else _KEPT[column.kind]):
        return values
    are_floats = column.kind != "text" and kinds <= {float, type(None)}
    if are_floats and not math.isnan(sum(filter(None, values))):
        return values
    return [_storable(column, is_real, value, json) for value in values]


def _storable(column: Column, is_real: bool, value: Any, json: JsonCodec) -> Any:
    if type(value) is str and not _NUMBER.fullmatch(value):
        return value
    if is_missing(value := from_numpy(value)):
        raise sqlite3.DataError(
            would_alter(column, value, "SQLite has no such value. Write None for a missing one.")
        )
    encoded = encode(value, json)
    if column.kind == "text" and isinstance(encoded, float):
        return float.__repr__(encoded)  # SQLite would keep 15 digits.
    if is_real and isinstance(encoded, int) and float(encoded) != encoded:
        raise sqlite3.DataError(would_alter(column, value, "Pass it through float()."))
    if column.kind != "number" or not (isinstance(encoded, str) and _NUMBER.fullmatch(encoded)):
        return encoded
    number = _number(encoded)
    if isinstance(value, str) and not _FOR_NUMBERS.search(column.type):
        is_kept = str(number) == encoded
    else:
        is_kept = is_real or (math.isfinite(number) and Decimal(str(number)) == Decimal(encoded))
    if not is_kept:
        raise sqlite3.DataError(
            would_alter(
                column, value, "It would be stored as a number. Use a TEXT column, or round it."
            )
        )
    return number


def _number(text: str) -> int | float:
    """What numeric affinity makes of it."""
    number = float(text)
    if not (number.is_integer() and abs(number) <= 2**63):
        return number
    exact = Decimal(text)
    return int(exact) if exact == int(exact) and -(2**63) <= exact < 2**63 else number
