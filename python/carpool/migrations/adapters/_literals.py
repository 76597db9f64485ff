"""A query's parameters as SQL literals, which no setting of the server can read as code."""

import datetime
import math
import re
import uuid
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from carpool.migrations._model.errors import SetupError, shown

_MARK = re.compile(r"%([s%])")
_BETWEEN_ITEMS = re.compile(r"(::[\w \".]+(\([\d, ]+\))?)?, ")


def with_literals(sql: str, params: Sequence[Any], vendor: str) -> str:
    """`sql` has `%s` for each parameter, and `%%` for a percent sign."""
    pieces, texts = _MARK.split(sql), [""]
    for text, mark in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        texts[-1] += text + "%" * (mark == "%")
        if mark == "s":
            texts.append("")
    literals = [_literal(value, vendor) for value in params]
    _sort_lists(texts, literals)
    return "".join(text + literal for text, literal in zip(texts, [*literals, ""], strict=True))


def _sort_lists(texts: Sequence[str], literals: list[str]) -> None:
    """A set's order differs between processes, which would pass for an edit of the migration."""
    for first, text in enumerate(texts[:-1]):
        if text.endswith(" IN ("):
            end = first + 1
            while end < len(literals) and _BETWEEN_ITEMS.fullmatch(texts[end]):
                end += 1
            if re.match(r"(::[^)]*)?\)", texts[end]):
                literals[first:end] = sorted(literals[first:end])


def _literal(value: Any, vendor: str) -> str:
    try:
        return "NULL" if value is None else _BY_VENDOR[vendor](value)
    except Exception as error:
        raise SetupError(f"the query's value {shown(value)} cannot be sent: {error}") from error


def _postgresql(value: Any) -> str:
    from psycopg.sql import Literal

    return Literal(value).as_string(None)


def _mysql(value: Any) -> str:
    if isinstance(value, str) and ("\\" in value or not value.isprintable()):
        return f"_utf8mb4 X'{value.encode().hex()}'"
    if isinstance(value, Decimal) and value.is_finite():
        return f"({value:f})"
    if isinstance(value, uuid.UUID):  # MariaDB has a type for them.
        return f"'{value}'"
    if isinstance(value, datetime.timedelta):
        from pymysql.converters import escape_timedelta

        return escape_timedelta(value)
    return _standard(value)


def _sqlite(value: Any) -> str:
    if isinstance(value, str) and "\0" in value:
        return f"CAST(X'{value.encode().hex()}' AS TEXT)"
    if isinstance(value, float) and not math.isfinite(value):
        return "NULL" if math.isnan(value) else f"({math.copysign(9, value)}e999)"
    return _standard(value)


def _standard(value: Any) -> str:
    if isinstance(value, int | float):
        # With an exponent, MySQL reads a float as a DOUBLE and not as a DECIMAL.
        text = str(int(value)) if isinstance(value, int) else float.__repr__(value)
        text += "e0" * (isinstance(value, float) and "e" not in text)
        return f"({text})" if value < 0 else text
    if isinstance(value, bytes | bytearray | memoryview):
        return f"X'{value.hex()}'"
    if isinstance(value, Decimal | datetime.date | datetime.time):
        value = str(value)
    if not isinstance(value, str):
        raise TypeError(f"this database has no type for a {type(value).__name__}")
    return "'" + value.replace("'", "''") + "'"


_BY_VENDOR: dict[str, Callable[[Any], str]] = {
    "postgresql": _postgresql,
    "mysql": _mysql,
    "sqlite": _sqlite,
}
