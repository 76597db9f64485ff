"""A user's value as the text that its column reads, or an error if the column would alter it.

Strict mode refuses what is too long or out of range. But it rounds numbers and times, pads BINARY,
trims CHAR, and takes digits for the position of an ENUM's member, all without a word.
"""

import datetime
import itertools
import json
import math
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import pymysql

from carpool.migrations._model.errors import shown
from carpool.migrations._model.values import JSON_NULL, UNSET
from carpool.migrations.stores._mysql.columns import MysqlColumn
from carpool.migrations.stores._mysql.connection import MysqlConnection
from carpool.migrations.stores._mysql.zone import are_repeated, local_times
from carpool.migrations.stores._sql.altered import NO_TEXT, from_numpy, is_missing

_TRUNCATED = 1265
_FRACTION = re.compile(r"(?::\d+|\d{6})\.(\d+)")
_LONG_NUMBER = re.compile(r"\d[\d.]{15}|\d[eE]-?\d{3}")
_USE_UTC = (
    "The session's time zone has no one name for that moment. Add time_zone=%2B00:00 to the URL."
)
_LARGEST_EXPONENT = 400  # beyond any column, and cheap to write out
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class AlteredError(pymysql.DataError):
    """The column would not hold the value as it is. `text` is the value, for a comparison."""

    def __init__(self, *args: object, text: str = "") -> None:
        super().__init__(*args)
        self.text = text


def _altered(column: MysqlColumn, value: Any, text: str, advice: str) -> AlteredError:
    message = f"column {column.name!r} is {column.declared}, which would alter {shown(value)}"
    return AlteredError(_TRUNCATED, f"{message}. {advice}", text=text)


def _cannot_hold(column: MysqlColumn, value: Any) -> TypeError:
    what = "JSON_NULL" if value is JSON_NULL else f"a {type(value).__name__}"
    return TypeError(
        f"column {column.name!r} has the type {column.declared}, which cannot hold {what}"
    )


def shortest_float32(number: float) -> float:
    """0.1 for the FLOAT that 0.1 is stored as. It is stored as that FLOAT again."""
    return float(str(np.float32(number)))


class Encoder:
    """The text of a binary value is hexadecimal."""

    def __init__(self, connection: MysqlConnection) -> None:
        self._connection, self._json = connection, connection.json

    def text(self, column: MysqlColumn, value: Any) -> str | None:
        if value is None or value is UNSET:
            return None
        if column.kind == "json":
            return self._document(column, value)
        if (value := from_numpy(value)) is None:
            return None
        if column.kind in ("text", "other", "enum", "set") and is_missing(value):
            raise _altered(column, value, str(value), NO_TEXT)
        if _is_aware(value) and column.kind in ("date", "datetime", "timestamp"):
            (value,) = self._localized(column, [value])
        return _BY_KIND[column.kind](column, value)

    def comparable(self, column: MysqlColumn, value: Any) -> str | None:
        """`text`, for a value that need not fit: 1.5 is a fine bound on integers."""
        try:
            return self.text(column, value)
        except AlteredError as error:
            return error.text

    def items(self, column: MysqlColumn, values: Sequence[Any]) -> Sequence[Any]:
        """The `text` of each, or the values themselves where JSON writes them as that."""
        kinds = set(map(type, values)) - {type(None)}
        if column.kind == "int" and kinds <= {int}:
            if max(map(abs, filter(None, values)), default=0) < 2**63:
                return values
        elif column.kind == "text" and kinds <= {str} and not column.trims:
            return values
        elif column.kind in ("date", "datetime", "timestamp"):
            values = self._localized(column, values)
        return [self.text(column, value) for value in values]

    def sought(self, column: MysqlColumn, values: Sequence[Any]) -> Sequence[Any]:
        """`items`, with None for each value that the column cannot hold, and so does not."""
        try:
            return self.items(column, values)
        except AlteredError:
            return [self._if_held(column, value) for value in values]

    def _if_held(self, column: MysqlColumn, value: Any) -> str | None:
        try:
            # Trailing spaces count for nothing where they are dropped.
            is_padded = column.trims and isinstance(value, str)
            return self.text(column, value.rstrip(" ") if is_padded else value)
        except AlteredError:
            return None

    def check_moments(self, column: MysqlColumn, values: Sequence[Any]) -> None:
        """A time that was read in the hour that comes twice does not say which of them it is."""
        session = self._connection.session
        if column.kind != "timestamp" or session.is_utc:
            return
        naive = [v for v in values if isinstance(v, datetime.datetime) and not _is_aware(v)]
        for value in itertools.compress(naive, are_repeated(session, naive) if naive else ()):
            raise _altered(column, value, str(value), _USE_UTC)

    def _localized(self, column: MysqlColumn, values: Sequence[Any]) -> Sequence[Any]:
        """With each aware datetime as the session's clock would show it."""
        if not (aware := [value for value in values if _is_aware(value)]):
            return values
        local = iter(local_times(self._connection.session, aware))
        shown_as = [next(local) if _is_aware(value) else (value, True) for value in values]
        for value, (time, is_unique) in zip(values, shown_as, strict=True):
            if value is not None and (
                time is None or (column.kind == "timestamp" and not is_unique)
            ):
                raise _altered(column, value, str(time or value.replace(tzinfo=None)), _USE_UTC)
        return [time for time, _ in shown_as]

    def _document(self, column: MysqlColumn, value: Any) -> str:
        text = self._json.dumps(value)
        # MariaDB keeps a document's text. MySQL keeps its numbers as 64-bit integers or doubles.
        if column.declared == "json" and _LONG_NUMBER.search(text):

            def check(number: str) -> None:
                fits = number.lstrip("-").isdigit() and -(2**63) <= Decimal(number) < 2**64
                if not fits and Decimal(repr(float(number))) != Decimal(number):
                    raise _altered(column, Decimal(number), text, "Store that number as a string.")

            json.loads(text, parse_float=check, parse_int=check)
        return text


def _is_aware(value: Any) -> bool:
    return isinstance(value, datetime.datetime) and value.utcoffset() is not None


def _number(column: MysqlColumn, value: Any) -> Decimal:
    if not isinstance(value, int | float | Decimal | str):
        raise _cannot_hold(column, value)
    try:
        number = Decimal(float.__repr__(value) if isinstance(value, float) else value)
    except InvalidOperation:
        number = Decimal("NaN")
    if not number.is_finite() or (number and abs(number.adjusted()) > _LARGEST_EXPONENT):
        raise pymysql.DataError(
            _TRUNCATED,
            f"column {column.name!r} is {column.declared}, which cannot hold {shown(value)}",
        )
    return number or Decimal(0)


def _places(number: Decimal) -> int:
    return len(f"{number:f}".partition(".")[2].rstrip("0"))


def _fixed_point(column: MysqlColumn, value: Any) -> str:
    number = _number(column, value)
    if _places(number) > (column.scale or 0):
        raise _altered(column, value, f"{number:f}", "Round it first, or widen the column.")
    return f"{number:.{column.scale or 0}f}"


def _within_range(column: MysqlColumn, value: Any) -> str:
    """The server would refuse to store one that is not, but a lookup's cast would clip it."""
    text = _fixed_point(column, value)
    if column.kind == "decimal":
        fits = Decimal(text).copy_abs() < 10 ** ((column.length or 0) - (column.scale or 0))
    else:
        fits = 0 <= int(text) < 2**64 if column.unsigned else -(2**63) <= int(text) < 2**63
    if not fits:
        raise _altered(column, value, text, "It is out of the column's range.")
    return text


def _floating_point(column: MysqlColumn, value: Any) -> str:
    number = _number(column, value)
    stored = spelled = float(number)
    if column.kind == "float" and abs(stored) <= _LARGEST_FLOAT * (1 + 2**-25):
        stored, spelled = float(np.float32(stored)), shortest_float32(stored)
    same = number in (Decimal(repr(spelled)), Decimal(repr(stored)), Decimal(stored))
    if column.scale is not None and math.isfinite(stored):
        same = same and _places(Decimal(repr(spelled))) <= column.scale
    if not same:
        way = "numpy.float32" if column.kind == "float" else "float"
        way = way if column.scale is None else "round"
        raise _altered(
            column, value, f"{number:f}", f"Pass it through {way}(), or widen the column."
        )
    return repr(stored)


def _year(column: MysqlColumn, value: Any) -> str:
    text = _fixed_point(column, value)
    if 0 < int(text) < 100:
        raise _altered(column, value, text, "Write the year with four digits.")
    return text.zfill(4)


def _bits(column: MysqlColumn, value: Any) -> str:
    number = int.from_bytes(value) if isinstance(value, bytes | bytearray) else value
    text = _fixed_point(column, number)
    if not 0 <= int(text) < 2 ** (column.length or 1):
        raise _altered(column, value, text, "It does not fit in that many bits.")
    return text


def _string(column: MysqlColumn, value: Any) -> str:
    if isinstance(value, str):
        text = "".join(value) if type(value) is not str else value  # an enum's value, not its name
    elif isinstance(value, bytes | bytearray | memoryview):
        text = bytes(value).decode()
    elif isinstance(value, uuid.UUID):
        text = value.hex if column.length == len(value.hex) else str(value)
    elif isinstance(value, int):
        text = str(int(value))
    elif isinstance(value, float | Decimal | datetime.date | datetime.time) or not column.collation:
        text = str(value)
    else:
        raise _cannot_hold(column, value)
    if column.trims and text.endswith(" "):
        raise _altered(column, value, text, "Strip its trailing spaces, or use VARCHAR.")
    return text


def _member(column: MysqlColumn, value: Any) -> str:
    if column.kind == "set" and isinstance(value, set | frozenset | list | tuple):
        given = {_string(column, each) for each in value}
        # In the column's own order, as which the server compares it.
        known = [member for member in column.members if member in given]
        value = ",".join([*known, *sorted(given.difference(known))])
    text = _string(column, value)
    if re.fullmatch(r"\s*[+-]?\d+", text) and text not in column.members:
        raise _altered(column, value, text, "That is not one of its members.")
    return text


def _binary(column: MysqlColumn, value: Any) -> str:
    if isinstance(value, uuid.UUID):
        value = value.bytes if column.length == len(value.bytes) else str(value)
    if not isinstance(value, str | bytes | bytearray | memoryview):
        raise _cannot_hold(column, value)
    data = value.encode() if isinstance(value, str) else bytes(value)
    if column.declared.startswith("binary") and len(data) < (column.length or 1):
        raise _altered(column, value, data.hex(), "Pad it with zero bytes, or use VARBINARY.")
    return data.hex()


def _vector(column: MysqlColumn, value: Any) -> str:
    if not isinstance(value, list | tuple):
        return _binary(column, value)
    given = np.asarray(value, dtype=float)
    stored = given.astype("<f4")
    if not ((stored == given) | (stored.astype(str).astype(float) == given)).all():
        raise _altered(column, value, "", "Pass it through numpy.float32().")
    return stored.tobytes().hex()


def _duration(value: datetime.timedelta) -> str:
    minutes, seconds = divmod(abs(value) // datetime.timedelta(seconds=1), 60)
    sign = "-" * (value < datetime.timedelta(0))
    return f"{sign}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}.{abs(value).microseconds:06}"


def _temporal(column: MysqlColumn, value: Any) -> str:
    if isinstance(value, str):
        text = value
    elif column.kind != "time" and isinstance(value, datetime.date):
        text = str(value)
    elif column.kind == "time" and isinstance(value, datetime.timedelta):
        text = _duration(value)
    elif column.kind == "time" and isinstance(value, datetime.time) and value.tzinfo is None:
        text = str(value)
    else:
        raise _cannot_hold(column, value)
    if column.kind == "date" and re.search(r"[ T].*[1-9]", text.strip()):
        raise _altered(column, value, text, "Give it only the date.")
    if (fraction := _FRACTION.search(text)) and len(fraction[1].rstrip("0")) > (column.scale or 0):
        advice = "Round its fraction of a second first, or widen the column."
        raise _altered(column, value, text, advice)
    return text


_BY_KIND: Mapping[str, Callable[[MysqlColumn, Any], str]] = {
    **dict.fromkeys(["int", "decimal"], _within_range),
    **dict.fromkeys(["float", "double"], _floating_point),
    **dict.fromkeys(["text", "other"], _string),
    **dict.fromkeys(["enum", "set"], _member),
    **dict.fromkeys(["date", "datetime", "timestamp", "time"], _temporal),
    "year": _year,
    "bit": _bits,
    "binary": _binary,
    "vector": _vector,
}
