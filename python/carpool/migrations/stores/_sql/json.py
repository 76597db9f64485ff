"""JSON that keeps every number as it was written."""

import json
import sys
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from carpool.migrations._model.values import JSON_NULL, UNSET, same
from carpool.migrations._model.verbatim import JsonArray, JsonObject, JsonString, plain

_VERBATIM: dict[type, Any] = {dict: JsonObject, list: JsonArray, str: JsonString}
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


class _Spelled(float):
    """A number such as 10.50, which a float holds but would write back as 10.5."""

    text: str


class JsonCodec:
    # Of all connections, since one may read what another writes.
    _seen_spelled = False

    def __init__(self) -> None:
        self._decode = json.JSONDecoder(parse_float=self._number).decode

    def _number(self, text: str) -> float | Decimal:
        number = float(text)
        if (shortest := repr(number)) == text:
            return number
        if Decimal(shortest) != Decimal(text):
            return Decimal(text)
        spelled = _Spelled(number)
        spelled.text = text
        JsonCodec._seen_spelled = True
        return spelled

    def loads(self, text: str) -> Any:
        """A document that is just `null` gives JSON_NULL, since None stands for SQL's NULL."""
        try:
            value = self._decode(text)
        except ValueError:  # an integer with more digits than `int` will read
            value = json.loads(text, parse_float=self._number, parse_int=_integer)
        return JSON_NULL if value is None else value

    def loads_verbatim(self, text: str) -> Any:
        """For a column that keeps a document's text. `dumps` gives that until it is edited."""
        value = self.loads(text)
        if type(value) not in _VERBATIM or self.dumps(value) == text:
            return value
        document = _VERBATIM[type(value)](value)
        document.text = text
        return document

    def dumps(self, value: Any) -> str:
        is_verbatim = isinstance(value, JsonObject | JsonArray | JsonString) and value.text
        if is_verbatim and same(plain(value), self.loads(value.text)):
            return str(value.text)
        # The standard encoder is much faster, but cannot be told how to write a number.
        if self._seen_spelled:
            return _exactly(value)
        try:
            return _encode(value)
        except TypeError:
            return _exactly(value)


def _integer(text: str) -> int | Decimal:
    return int(text) if len(text) <= sys.get_int_max_str_digits() else Decimal(text)


def _exactly(value: Any) -> str:
    if isinstance(value, _Spelled):
        return value.text
    if isinstance(value, str | int | float):
        return _encode(value)
    if isinstance(value, Mapping):
        members = (
            f"{_encode(key if isinstance(key, str) else _exactly(key))}: {_exactly(item)}"
            for key, item in value.items()
            if item is not UNSET
        )
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_exactly, value))}]"
    if isinstance(value, Decimal) and value.is_finite():
        return str(value)
    if isinstance(value, np.generic | np.ndarray):
        return _exactly(value.tolist())
    return _encode(None if value is JSON_NULL else value)
