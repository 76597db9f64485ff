"""A page's column on its way into a frame: the type that holds all its values without loss."""

import datetime
import itertools
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from types import NoneType
from typing import Any, NamedTuple

from carpool.migrations._model.types import TypeName, ValueType
from carpool.migrations.stores._sql.json import JsonCodec

OBJECT, NULL = ValueType("object"), ValueType("null")
JSON = JsonCodec()
# For a decimal with no fixed scale. It leaves Arrow the digits that a sum of three takes.
FREE_PRECISION, FREE_SCALE = 36, 18
EXACT_IN_FLOAT = 2**53

_LONGEST = datetime.timedelta(microseconds=2**63 - 1)
_RANGES = {"int": range(-(2**63), 2**63), "uint": range(2**64)}
_PLAIN = {"bool": bool, "text": str, "bytes": bytes, "date": datetime.date}
# The types that may hold a class's values, best first. By name, so that bson is not imported.
_CANDIDATES: dict[str, tuple[TypeName, ...]] = {
    "builtins.int": ("int", "uint"),
    "bson.int64.Int64": ("int",),
    "builtins.float": ("float",),
    "builtins.bool": ("bool",),
    "builtins.str": ("text",),
    "builtins.bytes": ("bytes",),
    "builtins.list": ("list",),
    "decimal.Decimal": ("decimal",),
    "bson.decimal128.Decimal128": ("decimal",),
    "datetime.date": ("date",),
    "datetime.time": ("time",),
    "datetime.datetime": ("datetime", "instant"),
    "datetime.timedelta": ("duration",),
    "uuid.UUID": ("label",),
    "bson.objectid.ObjectId": ("label",),
}


class Column(NamedTuple):
    type: ValueType
    stored: list[Any]  # as the rows hold them
    shown: list[Any]  # as the frame does. The same list, if they need no conversion


def column_of(values: list[Any], expected: ValueType, most_digits: int) -> Column:
    """Of the expected type if that holds every value, or else of one that the values suggest."""
    return (
        _fitted(values, expected, most_digits)
        or _inferred(values, most_digits)
        or Column(OBJECT, values, values)
    )


def _classes(values: list[Any]) -> set[type]:
    return set(map(type, values)) - {NoneType}


def _present(values: list[Any]) -> list[Any]:
    return [value for value in values if value is not None]


def _each(convert: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    return [None if value is None else convert(value) for value in values]


def _candidates(class_: type) -> tuple[TypeName, ...]:
    return _CANDIDATES.get(f"{class_.__module__}.{class_.__name__}", ())


def _inferred(values: list[Any], most_digits: int) -> Column | None:
    classes = _classes(values)
    for name in sorted({name for each in classes for name in _candidates(each)}, key=_floats_last):
        type_ = ValueType(name, item=NULL if name == "list" else None)
        if name == "label":
            if len(classes) > 1:
                return None
            type_ = replace(type_, parse=next(iter(classes)))
        if column := _fitted(values, type_, most_digits):
            return column
    return None


def _floats_last(name: str) -> tuple[bool, str]:
    return name == "float", name


def _fitted(values: list[Any], type_: ValueType, most_digits: int) -> Column | None:
    if type_.name == "decimal":
        return _decimals(values, type_, most_digits)
    if type_.name == "list":
        return _lists(values, type_, most_digits)
    shown = _shown(values, type_.name)
    return None if shown is None else Column(type_, values, shown)


def _shown(values: list[Any], name: TypeName) -> list[Any] | None:
    """None if this type cannot hold them all."""
    classes = _classes(values)
    if not classes or name == "object":
        return values
    if name in _PLAIN:
        return values if classes == {_PLAIN[name]} else None
    if name in _RANGES:
        return _integers(values, classes, _RANGES[name])
    if name == "float":
        return values if classes == {float} else _floats(values, classes)
    if name in ("json", "label"):
        return _each(JSON.dumps if name == "json" else str, values)
    if name == "duration" and all(issubclass(each, datetime.timedelta) for each in classes):
        return values if max(map(abs, _present(values))) < _LONGEST else None
    if name == "null" or classes != {datetime.time if name == "time" else datetime.datetime}:
        return None
    if {value.tzinfo is not None for value in _present(values)} != {name == "instant"}:
        return None
    try:
        return _each(_in_utc, values) if name == "instant" else values
    except OverflowError:
        return None


def _in_utc(moment: datetime.datetime) -> datetime.datetime:
    return moment.astimezone(datetime.UTC)


def _integers(values: list[Any], classes: set[type], bounds: range) -> list[Any] | None:
    if not all("int" in _candidates(each) for each in classes):
        return None
    shown = values if classes == {int} else _each(int, values)
    numbers = list(filter(None, shown)) or [0]
    return shown if min(numbers) in bounds and max(numbers) in bounds else None


def _floats(values: list[Any], classes: set[type]) -> list[Any] | None:
    if not all(each is float or "int" in _candidates(each) for each in classes):
        return None
    is_exact = all(abs(value) < EXACT_IN_FLOAT for value in values if isinstance(value, int))
    return _each(float, values) if is_exact else None


def _decimals(values: list[Any], type_: ValueType, most_digits: int) -> Column | None:
    classes = _classes(values)
    if not all("decimal" in _candidates(each) for each in classes):
        return None
    shown = values if classes <= {Decimal} else _each(lambda value: Decimal(str(value)), values)
    if not all(map(Decimal.is_finite, numbers := _present(shown))):
        return None
    precision, scale = type_.digits or (FREE_PRECISION, FREE_SCALE)
    if type_.digits and 0 <= scale <= precision <= most_digits:
        return Column(type_, values, shown)
    # PostgreSQL allows a negative scale, and one above the precision.
    precision = min(max(precision - min(scale, 0), scale), most_digits)
    scale = min(max(scale, 0), precision)
    whole = max((each.adjusted() + 1 for each in numbers if each), default=0)
    places = max(map(places_of, numbers), default=0)
    if whole > precision - scale or places > scale:
        precision, scale = most_digits, places
    if max(whole, 0) + scale > precision:
        return None
    # A copy of the list says that the frame pads them with zeros.
    return Column(ValueType("decimal", (precision, scale)), values, shown.copy())


def places_of(number: Decimal) -> int:
    """The digits after its point."""
    exponent = number.as_tuple().exponent
    return max(-exponent, 0) if isinstance(exponent, int) else 0


def _lists(values: list[Any], type_: ValueType, most_digits: int) -> Column | None:
    assert type_.item is not None
    if not all(issubclass(each, list) for each in _classes(values)):
        return None
    flat = list(itertools.chain.from_iterable(filter(None, values)))
    items = _fitted(flat, type_.item, most_digits)
    if items is None and type_.item == NULL:
        items = _inferred(flat, most_digits)
    # A list is written whole, so the integers in a list of floats would become floats.
    if items is None or (items.type.name == "float" and items.shown is not flat):
        return None
    shown, rest = values, iter(items.shown)
    if items.shown is not flat:
        shown = _each(lambda each: list(itertools.islice(rest, len(each))), values)
    return Column(ValueType("list", item=items.type), values, shown)
