"""Durations as people write them."""

import functools
import numbers
import re
import reprlib
from datetime import timedelta
from decimal import Decimal
from typing import TypeAlias

Duration: TypeAlias = float | timedelta | str

_UNITS = {
    name: Decimal(seconds)
    for seconds, names in {
        "1e-9": "ns nanosecond nanoseconds",
        "1e-6": "us \N{GREEK SMALL LETTER MU}s usec microsecond microseconds",
        "1e-3": "ms msec msecs milli millis millisecond milliseconds",
        "1": "s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hr hrs hour hours",
        "86400": "d day days",
    }.items()
    for name in names.split()
}
_PART = re.compile(r"((?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,3})?)\s*([^\W\d_]*)\s*")
_LONGEST_TEXT = 100


def to_seconds(value: object, name: str) -> float:
    """Read the argument `name` as seconds. Zero and `math.inf` are durations too."""
    if isinstance(value, str):
        try:
            return _parse(value)
        except ValueError as why:
            raise ValueError(
                f"{name}={reprlib.repr(value)} is not a duration: {why}. "
                "Write it like '5ms', '1.5s', '2m' or '1h 30m'."
            ) from None
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float | Decimal | numbers.Real) and not isinstance(value, bool):
        try:
            seconds = float(value)
        except OverflowError:
            raise ValueError(f"{name} is too large to be a duration") from None
    else:
        raise TypeError(
            f"{name} must be seconds, a timedelta or text such as '5ms', not {reprlib.repr(value)}"
        )
    if not seconds >= 0:
        raise ValueError(f"{name} must be a duration of zero or more, not {value!r}")
    return seconds


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> float:
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"it is longer than {_LONGEST_TEXT} characters")
    rest = text.strip().casefold().removeprefix("+")
    if rest.startswith("-"):
        raise ValueError("it is negative")
    if "," in rest:
        raise ValueError("a comma is ambiguous, so use a point for fractions")
    total = Decimal(0)
    while True:
        part = _PART.match(rest)
        if part is None:
            raise ValueError(f"{rest!r} does not start with a number")
        number, unit = part.groups()
        if unit not in _UNITS:
            raise ValueError(f"the unit {unit!r} is unknown" if unit else "it needs a unit")
        total += Decimal(number) * _UNITS[unit]
        rest = rest[part.end() :]
        if not rest:
            return float(total)
