"""Values on their way to SQLite, which has only numbers, text and blobs."""

import datetime
import uuid
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from carpool.migrations._model.values import JSON_NULL, UNSET
from carpool.migrations.stores._sql.json import JsonCodec

_NATIVE = frozenset({int, float, str, bytes, bool, type(None)})


def encode(value: Any, json: JsonCodec) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is UNSET:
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
