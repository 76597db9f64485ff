"""What lies between an ORM and carpool's values: the work that the ORM leaves to its driver."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from carpool.migrations import JSON_NULL

_VECTOR = re.compile(r"(vector|halfvec)\b", re.IGNORECASE)


def unwrapped(value: Any, dumps: Callable[[Any], str] = json.dumps) -> Any:
    """The value inside a driver's wrapper or a subclass, such as an enum's. JSON becomes text."""
    kind = type(value)
    if value is None or kind in (str, int, float, bool, bytes):
        return value
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if kind is list:
        return [_item(each, dumps) for each in value]
    if not kind.__module__.startswith("psycopg"):
        return value
    # psycopg calls what it wraps `obj`. psycopg2, which Django may use, has two names for that.
    inner = next(
        (getattr(value, n) for n in ("obj", "adapted", "addr") if hasattr(value, n)), value
    )
    if hasattr(value, "dumps"):
        return (value.dumps or dumps)(inner)
    return value if inner is value else unwrapped(inner)


def _item(value: Any, dumps: Callable[[Any], str]) -> Any:
    if not hasattr(value, "dumps"):
        return unwrapped(value, dumps)
    document = json.loads(unwrapped(value, dumps), parse_float=Decimal)
    return JSON_NULL if document is None else document


def without_json_null(document: Any) -> Any:
    return None if document is JSON_NULL else document


def is_vector(sql_type: str) -> bool:
    return _VECTOR.match(sql_type) is not None


def vector_text(value: Any) -> Any:
    """pgvector's model fields parse the column's text, which carpool has already done."""
    return value if isinstance(value, str | None) else f"[{','.join(map(str, value))}]"


def in_turn(*steps: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
    """One function for those of these that are not None."""
    present = [step for step in steps if step is not None]
    if len(present) < 2:
        return next(iter(present), None)

    def convert(value: Any) -> Any:
        for step in present:
            value = step(value)
        return value

    return convert
