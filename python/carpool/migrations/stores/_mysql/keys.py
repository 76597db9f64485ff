"""The values of an index's columns: read without loss, and compared so that the index seeks.

An exact value is an integer, a float, text or bytes.
"""

import calendar
import operator
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from carpool.migrations._model.errors import SetupError, shown
from carpool.migrations.stores._mysql.columns import MysqlColumn
from carpool.migrations.stores._mysql.session import Session
from carpool.migrations.stores._mysql.zone import spans

_EXACT = {
    # Ordered by their numbers, though compared with text as text.
    **dict.fromkeys(["enum", "set", "bit"], "CAST({} AS UNSIGNED)"),
    # The text of a FLOAT has only six digits.
    **dict.fromkeys(["float", "double"], "({} + 0e0)"),
    **dict.fromkeys(["decimal", "date", "datetime", "time"], "CAST({} AS CHAR)"),
    "timestamp": "CAST(UNIX_TIMESTAMP({}) AS CHAR)",
}
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_MOST_LISTED = 1024


class _Near(NamedTuple):
    """A value that no literal names. It lies from `low` to `high`, and `measure` is `number`."""

    low: str | None
    high: str | None
    measure: str
    number: str


def exact(column: MysqlColumn) -> str:
    """SQL for the column's exact value."""
    form = "CAST({} AS BINARY)" if column.recoded else _EXACT.get(column.kind, "{}")
    return form.format(column.sql)


def condition(session: Session, column: MysqlColumn, symbol: str, value: Any) -> str:
    """SQL that compares the column with an exact value, in the order of its index."""
    if column.kind in ("enum", "set") and symbol != "=":
        return _among(session, column, symbol, value)
    return _compared(column, symbol, *_literals(session, column, [value]))


def user_condition(session: Session, column: MysqlColumn, symbol: str, text: str) -> str:
    """SQL that compares the column with a user's value, as the encoder gave it."""
    if column.kind in ("int", "decimal", "year", "bit"):
        literal = _number(text)
    elif column.kind in ("float", "double", "time"):
        literal = str(_literals(session, column, [text])[0])
    elif column.kind in ("binary", "vector"):
        literal = f"_binary X'{text}'"
    elif column.kind in ("date", "datetime", "timestamp") and re.fullmatch(r"[0 :.-]+", text):
        literal = "0"  # Strict mode reads the zero date only as this.
    else:
        literal = session.syntax.string(text)
    return f"{column.sql} {symbol} {literal}"


def matching(
    session: Session, columns: Sequence[MysqlColumn], values: Sequence[Sequence[Any]]
) -> str:
    """SQL that is true of the rows with these exact values, given as a list for each column."""
    literals = [_literals(session, *pair) for pair in zip(columns, values, strict=True)]
    if len(columns) == 1 and _Near not in map(type, literals[0]):
        return f"{columns[0].sql} IN ({', '.join(map(str, literals[0]))})"
    rows = (
        " AND ".join(
            _compared(column, "=", each) for column, each in zip(columns, row, strict=True)
        )
        for row in zip(*literals, strict=True)
    )
    return f"({' OR '.join(rows)})"


def joinable(session: Session, column: MysqlColumn, values: Sequence[Any]) -> Sequence[Any]:
    """Exact values as items of JSON for `joined`, with None for each that only `matching` finds."""
    if column.kind == "binary" or column.recoded:
        return [value.hex() for value in values]
    if column.kind in ("date", "datetime", "timestamp"):
        literals = _literals(session, column, values)
        return [each[1:-1] if isinstance(each, str) and each != "0" else None for each in literals]
    if column.kind == "set":
        return [
            each if isinstance(each, str) else None for each in _literals(session, column, values)
        ]
    if column.kind == "text" or (column.kind == "int" and max(values) < 2**63):
        return values
    return [str(value) for value in values]


def joined(column: MysqlColumn, item: str) -> str:
    """SQL that gives an item of `joinable` the column's type, so that its index finds it."""
    if column.recoded:
        return column.collated(f"UNHEX({item})")
    return f"CAST({item} AS UNSIGNED)" if column.kind in ("enum", "set") else typed(column, item)


def typed(column: MysqlColumn, text: str) -> str:
    """SQL for text that the column could hold, in a form that compares exactly with the column."""
    if column.collation:
        return column.collated(text)
    return {
        "int": f"CAST({text} AS {'UNSIGNED' if column.unsigned else 'SIGNED'})",
        "decimal": f"CAST({text} AS DECIMAL({column.length}, {column.scale}))",
        **dict.fromkeys(["year", "bit"], f"CAST({text} AS UNSIGNED)"),
        **dict.fromkeys(["float", "double"], f"({text} + 0e0)"),
        **dict.fromkeys(["binary", "vector"], f"UNHEX({text})"),
        "time": f"CAST({text} AS TIME(6))",
        "json": f"CAST({text} AS JSON)",
    }.get(column.kind, text)


def compare(session: Session, column: MysqlColumn, one: Any, other: Any) -> int:
    """The sign of two exact values' order."""
    if column.kind in ("text", "time", "other"):
        cast = f"CAST({{}} AS {column.declared})" if column.kind == "other" else "{}"
        left, right = (cast.format(each) for each in _literals(session, column, [one, other]))
        left = column.collated(left) if column.collation else left
        return int(session.rows(f"SELECT ({left} > {right}) - ({left} < {right})")[0][0])
    if column.kind in ("decimal", "timestamp"):
        one, other = Decimal(_number(one)), Decimal(_number(other))
    return int(one > other) - int(one < other)


def _number(value: Any) -> str:
    """Checked, since a position can come from a cursor that somebody typed."""
    if not _NUMBER.fullmatch(text := str(value)):
        raise SetupError(f"the position holds {shown(value)} where the key has a number")
    return text


def _literals(
    session: Session, column: MysqlColumn, values: Sequence[Any]
) -> Sequence[str | _Near]:
    kind, string = column.kind, session.syntax.string
    if kind == "binary" or column.recoded:
        return [f"_{column.charset or 'binary'} X'{value.hex()}'" for value in values]
    if kind in ("text", "other"):
        return [string(value) for value in values]
    if kind in ("float", "double"):
        return [f"{float(value):.17e}" for value in values]
    if kind == "time":
        return [typed(column, string(value)) for value in values]
    if kind in ("date", "datetime"):
        return [_date(column, value, string) for value in values]
    if kind == "set":
        return [_set(column, int(_number(value))) for value in values]
    if kind == "timestamp":
        return _moments(session, column, [_number(value) for value in values])
    return list(map(str if set(map(type, values)) == {int} else _number, values))


def _set(column: MysqlColumn, number: int) -> str | _Near:
    """It is compared with a number as a double."""
    return str(number) if number < 2**53 else _Near(None, None, exact(column), str(number))


def _date(column: MysqlColumn, text: str, string: Callable[[str], str]) -> str | _Near:
    """Old data holds dates such as 2020-00-00 and 2021-02-30, which strict mode will not read."""
    number = _number(re.sub(r"[- :]", "", text))
    year, month, day = int(number[:4]), int(number[4:6]), int(number[6:8])
    if not Decimal(number):
        return "0"
    if year and month and 1 <= day <= calendar.monthrange(year, month)[1]:
        return string(text)
    low = f"'{year - 1:04}-12-31'" if year > 1 else None
    high = f"'{year + 1:04}-01-01'" if year < 9999 else None
    return _Near(low, high, f"{column.sql} + 0", number)


def _moments(session: Session, column: MysqlColumn, seconds: list[str]) -> list[str | _Near]:
    measure = f"UNIX_TIMESTAMP({column.sql})"
    literals: list[str | _Near] = []
    for number, (low, high) in zip(seconds, spans(session, seconds), strict=True):
        if not Decimal(number):
            literals.append("0")
        else:
            near = _Near(f"'{low}'", f"'{high}'", measure, number)
            literals.append(f"'{low}'" if low == high else near)
    return literals


def _compared(column: MysqlColumn, symbol: str, literal: str | _Near) -> str:
    if isinstance(literal, str):
        return f"{column.sql} {symbol} {literal}"
    tests = [f"{literal.measure} {symbol} {literal.number}"]
    if literal.low and "<" not in symbol:
        tests.append(f"{column.sql} >= {literal.low}")
    if literal.high and ">" not in symbol:
        tests.append(f"{column.sql} <= {literal.high}")
    return " AND ".join(tests)


def _among(session: Session, column: MysqlColumn, symbol: str, value: Any) -> str:
    """The index of an ENUM or a SET seeks only to values that are listed."""
    count = len(column.members) + 1 if column.kind == "enum" else 2 ** len(column.members)
    bound = int(_number(value))
    if count > _MOST_LISTED:
        return f"{exact(column)} {symbol} {bound}"
    numbers = [str(each) for each in range(count) if _OPERATORS[symbol](each, bound)]
    if len(numbers) == 1:
        # A list of one is taken for "=", and then ORDER BY sorts the run. This matches nothing.
        numbers.append(str(count) if session.is_mariadb else "NULL")
    return f"{column.sql} IN ({', '.join(numbers)})" if numbers else "FALSE"
