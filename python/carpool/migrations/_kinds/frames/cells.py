"""A returned column on its way out of a frame: which values differ, and what to write for them."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from decimal import Decimal
from types import NoneType
from typing import Any

from carpool.migrations._kinds.frames.columns import (
    EXACT_IN_FLOAT,
    FREE_SCALE,
    JSON,
    Column,
    places_of,
)
from carpool.migrations._model.errors import RefusedError, shown
from carpool.migrations._model.types import ValueType
from carpool.migrations._model.values import same

_SIMPLE = {"int": int, "uint": int, "bool": bool, "text": str, "bytes": bytes}
_NUMBERS = frozenset({bool, int, float, Decimal})


def is_simple(type_: ValueType, values: list[Any]) -> bool:
    """Whether `==` compares these exactly with a column's own, and they are written as they are."""
    return type_.name in _SIMPLE and set(map(type, values)) <= {_SIMPLE[type_.name], NoneType}


def differing(column: Column, values: list[Any], *, is_typed: bool) -> Iterator[bool]:
    """Only a column with a type of its own stores 1, 1.0 and True alike."""
    if is_simple(column.type, values):
        return map(operator.ne, column.shown, values)
    if column.type.name in ("object", "json"):
        return map(operator.not_, map(_is_same_object, column.shown, values))
    return map(operator.not_, map(_is_equal, column.shown, values, itertools.repeat(is_typed)))


def _is_equal(old: Any, new: Any, is_typed: bool) -> bool:
    if type(old) is type(new) is float:
        return same(old, new)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_is_equal, old, new, itertools.repeat(is_typed)))
    if not is_typed and type(old) is not type(new) and type(old) in _NUMBERS:
        return False
    return (old == new) is True


def _is_same_object(old: Any, new: Any) -> bool:
    if same(old, new):
        return True
    # A copy of an object that has no repr of its own.
    has_state = type(old) is type(new) and bool(getattr(old, "__dict__", None))
    return has_state and repr(old) == object.__repr__(old) and same(vars(old), vars(new))


def copied(value: Any, place: int, sources: Sequence[Column]) -> Any:
    """What the row holds, if this is how the frame showed it. So a copy of "1 mon" is a month."""
    for source in sources:
        digits = source.type.digits
        if _is_equal(source.shown[place], value, False) and (
            digits is None or digits[1] == places_of(value)
        ):
            return source.stored[place]
    return value


def to_store(name: str, type_: ValueType, old: Any, value: Any) -> Any:
    """A frame's value as a patch holds it. `old` is what it replaces, if that is known."""
    if type(value) is str and (parse := JSON.loads if type_.name == "json" else type_.parse):
        try:
            return parse(value)
        except Exception as error:
            what = "JSON text" if type_.name == "json" else f"the text of a {parse.__name__}"
            raise ValueError(f"column {name!r} takes {what}, not {shown(value)}") from error
    if type(value) is float and value.is_integer():
        is_for_integer = type_.name in ("int", "uint")
        if abs(value) < EXACT_IN_FLOAT:
            was_integer = type_.name == "float" and isinstance(old, int)
            return int(value) if was_integer else value
        if is_for_integer:
            raise RefusedError(
                f"column {name!r} holds integers, and came back with the float {value!r}, which "
                "may have lost digits. Keep the column's integer type, or cast it back to that."
            )
    if type(value) is Decimal and places_of(value) >= FREE_SCALE:
        whole, _, fraction = f"{value:f}".partition(".")
        kept = places_of(old) if type(old) is Decimal else 0
        return Decimal(f"{whole}.{fraction.rstrip('0').ljust(kept, '0')}")
    if type(value) is list and type_.item and type_.item.name not in ("float", *_SIMPLE):
        return [to_store(name, type_.item, None, item) for item in value]
    return value
