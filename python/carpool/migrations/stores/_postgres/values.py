"""Values on their way to and from PostgreSQL, so that none changes on a round trip."""

import datetime
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, ClassVar

import numpy as np
import psycopg
from psycopg.abc import AdaptContext, Buffer
from psycopg.adapt import Dumper, Loader, PyFormat, Transformer
from psycopg.pq import Format
from psycopg.types.json import set_json_dumps
from psycopg.types.multirange import Multirange
from psycopg.types.range import Range

from carpool._native import json_array, postgres_array
from carpool.migrations._model.values import JSON_NULL, UNSET
from carpool.migrations._model.verbatim import Numbered
from carpool.migrations.stores._postgres.compound import PostgresColumn, Type, numbered
from carpool.migrations.stores._sql.altered import NO_TEXT, from_numpy, is_missing, would_alter
from carpool.migrations.stores._sql.json import JsonCodec
from carpool.migrations.stores._sql.schema import Column

_TEMPORAL = "date", "time", "timetz", "timestamp", "timestamptz", "interval"
MOMENTS = "date", "timestamp without time zone", "timestamp with time zone"
JSON_KINDS = "json", "jsonb"
_JSON_ARRAYS = [psycopg.postgres.types[name].array_oid for name in JSON_KINDS]
_FLOATS: dict[str, Any] = {"real": np.float32, "double precision": np.float64}
# A list is a further dimension of an array, unless its items are lists. A composite's are tuples.
_DIMENSIONS: dict[str, Any] = {"composite": list, "json": (), "vector": (), "array": ()}
_FRACTION = re.compile(r"\s*[+-]?\d*(\.\d*)?([eE]-\d{1,4})?\s*")
_TIME_OF_DAY = re.compile(r"[ T]\d\d?:[\d:.]+")


class _Interval(datetime.timedelta):
    """A timedelta that remembers whether it was, say, "1 mon" or "30 days"."""

    text: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), vars(self)


class _IntervalDumper(Dumper):
    oid = psycopg.postgres.types["interval"].oid

    def dump(self, obj: _Interval) -> bytes:
        # Arithmetic gives an instance that was never read from the server.
        plain = f"{obj.days} days {obj.seconds:+} seconds {obj.microseconds:+} microseconds"
        return getattr(obj, "text", plain.encode())


class _AroundStandard(Loader):
    """`_load` is psycopg's own for the type."""

    def __init__(self, oid: int, context: AdaptContext | None = None) -> None:
        super().__init__(oid, context)
        standard = psycopg.adapters.get_loader(oid, Format.TEXT)
        assert standard is not None
        self._load = standard(oid, context).load


class _TemporalLoader(_AroundStandard):
    """Gives text for what Python has no value for: infinity, years BC, 24:00.

    So it does for a style that psycopg cannot read, which only the user's RETURNING can bring.
    """

    def load(self, data: Buffer) -> Any:
        try:
            value = self._load(data)
        except (psycopg.DataError, NotImplementedError):
            return bytes(data).decode()
        if type(value) is datetime.timedelta:
            value = _Interval(value.days, value.seconds, value.microseconds)
            value.text = bytes(data)
        return value


class _JsonLoader(Loader):
    codec: ClassVar[JsonCodec]

    def load(self, data: Buffer) -> Any:
        is_json = self.oid == psycopg.postgres.types["json"].oid
        return (self.codec.loads_verbatim if is_json else self.codec.loads)(bytes(data).decode())


class _ArrayLoader(_AroundStandard):
    """Keeps the bounds, which psycopg's own drops."""

    def load(self, data: Buffer) -> Any:
        if data[:2] == b"{{" and self.oid in _JSON_ARRAYS:
            dimensions = len(data) - len(bytes(data).lstrip(b"{"))
            return numbered(self._load(data), "[1:]" * dimensions)
        if data[:1] != b"[":
            return self._load(data)
        return numbered(self._load(data), bytes(data).partition(b"=")[0].decode())


class Encoder:
    """Turns a value into the text that its column's type reads."""

    def __init__(self, connection: psycopg.Connection[Any], codec: JsonCodec) -> None:
        adapters = connection.adapters
        adapters.register_dumper(_Interval, _IntervalDumper)
        for name in _TEMPORAL:
            adapters.register_loader(name, _TemporalLoader)
        for name in "json", "jsonb":
            adapters.register_loader(name, type("JsonLoader", (_JsonLoader,), {"codec": codec}))
        for info in psycopg.postgres.types:
            if adapters.get_loader(info.array_oid, Format.TEXT):
                adapters.register_loader(info.array_oid, _ArrayLoader)
        set_json_dumps(codec.dumps, connection)
        self._json, self._info = codec, connection.info
        self._transformer = Transformer(connection)

    def text(self, column: Column, value: Any, *, stored: bool) -> str | None:
        """A value that is only compared need not fit: 1.5 is a fine bound on integers."""
        assert isinstance(column, PostgresColumn)
        return self._text(column, column.described, value, stored)

    def _text(self, column: Column, type_: Type, value: Any, stored: bool) -> str | None:
        """`type_` is the column's, or that of a part of its value."""
        if value is None or value is UNSET:
            return None
        if type_.form == "json":
            return self._json.dumps(value)
        if (value := from_numpy(value)) is None:
            return None
        if isinstance(value, datetime.datetime) and type_.name in MOMENTS[:2] and is_aware(value):
            value = value.astimezone(self._info.timezone)  # as the server converts a parameter
        if stored and (advice := _alteration(type_, value)):
            raise psycopg.DataError(would_alter(column, value, advice))
        if type(value) is str:
            return value
        if value is JSON_NULL or isinstance(value, Mapping | list | tuple):
            return self._compound(column, type_, value, stored)
        if isinstance(value, bool):
            return "true" if value else "false"
        return self._dumped(value)

    def _compound(self, column: Column, type_: Type, value: Any, stored: bool) -> str:
        is_list = isinstance(value, list | tuple)
        if is_list and type_.form == "array":
            depth = len(value.starts) if isinstance(value, Numbered) else 1
            return _bounds(value) + self._array(column, type_, value, stored, depth)
        if is_list and type_.form == "vector":
            return f"[{','.join(map(str, value))}]"
        if isinstance(value, Mapping) and type_.form == "hstore":
            texts = [[self._text(column, _TEXT, each, stored) for each in p] for p in value.items()]
            return ",".join(f"{_item(key)}=>{_item(text)}" for key, text in texts)
        if value is not JSON_NULL and type_.form == "composite":
            fields = type_.fields
            if len(value) != len(fields) or not (is_list or value.keys() == fields.keys()):
                raise psycopg.DataError(
                    would_alter(column, value, f"Give it just the fields {', '.join(fields)}.")
                )
            pairs = zip(fields.values(), value if is_list else map(value.get, fields), strict=True)
            parts = [self._text(column, field, each, stored) for field, each in pairs]
            return f"({','.join('' if text is None else _item(text) for text in parts)})"
        raise TypeError(
            f"column {column.name!r} has the type {column.type}, which cannot hold "
            + ("JSON_NULL" if value is JSON_NULL else f"a {type(value).__name__}")
        )

    def _array(
        self, column: Column, type_: Type, values: Sequence[Any], stored: bool, depth: int
    ) -> str:
        """It has at least `depth` dimensions."""
        item, comma = type_.item, type_.delimiter
        assert item is not None
        if item.name in _FLOATS and set(map(type, values)) == {float}:  # as an embedding is
            return "{" + ",".join(map(repr, values)) + "}"
        nested = list if depth > 1 else _DIMENSIONS.get(item.form, (list, tuple, np.ndarray))
        if any(isinstance(each, nested) for each in values):
            if not all(isinstance(each, nested) for each in values):
                advice = "Give an array only lists, or no list."
                raise psycopg.DataError(would_alter(column, values, advice))
            inner = (self._array(column, type_, each, stored, depth - 1) for each in values)
            return "{" + comma.join(inner) + "}"
        return array([self._text(column, item, each, stored) for each in values], comma)

    def _texts(self, column: Column, values: Sequence[Any], stored: bool) -> Sequence[str | None]:
        is_literal = column.kind not in (*JSON_KINDS, "int") and column.type != "date"
        if is_literal and set(map(type, values)) <= {str, type(None)}:
            return values
        return [self.text(column, value, stored=stored) for value in values]

    def column(
        self, column: Column, values: Sequence[Any], *, exact: bool, stored: bool = True
    ) -> tuple[str, str, str]:
        """Many values as one array: its text, its type, and the cast that each item then needs."""
        if column.kind == "int" and (integers := postgres_array(values, True)):
            return integers, "bigint[]", ""
        texts = values if exact else self._texts(column, values, stored)
        return array(texts), "text[]", _cast(column)

    def indexed(
        self, column: Column, values: Sequence[Any], param: str, place: str
    ) -> tuple[str, str]:
        """Many values as the text of `param`, and SQL for the one at `place`, counting from 1."""
        # The server finds an item by stepping over all before it, in an array of text or with a
        # NULL in it, but not in jsonb.
        integers = postgres_array(values, True) if column.kind == "int" else None
        if integers and "NULL" not in integers:
            return integers, f"({param}::bigint[])[{place}]"
        texts = json_array([self._texts(column, values, True)])
        return texts, f"({param}::jsonb ->> ({place} - 1)){_cast(column)}"

    def unnest(
        self,
        columns: Sequence[Column],
        lists: Iterable[Sequence[Any]],
        *,
        exact: int = 0,
        stored: bool = True,
    ) -> tuple[str, list[str], list[str]]:
        """A FROM item that gives these lists side by side, SQL for each value, and parameters.

        The first `exact` lists hold exact values, which are not encoded again.
        """
        arrays, values, params = [], [], []
        for at, (column, items) in enumerate(zip(columns, lists, strict=True)):
            param, array_type, cast = self.column(column, items, exact=at < exact, stored=stored)
            params.append(param)
            # The subquery hides the array's length from the planner. Expecting a few rows, it
            # probes the index for each in turn, and never joins them against the whole table.
            arrays.append(f"unnest((SELECT ${at + 1}::{array_type})) AS carpool_{at}")
            values.append(f"carpool_rows.carpool_{at}{cast}")
        # In a select list, unlike in FROM, the server does not copy the rows into a store first.
        return f"(SELECT {', '.join(arrays)}) AS carpool_rows", values, params

    def _dumped(self, value: Any) -> str | None:
        # psycopg takes both bounds for one type, where one may be the text "infinity".
        if isinstance(value, Multirange):
            return "{" + ",".join(str(self._dumped(each)) for each in value) + "}"
        if isinstance(value, Range) and not value.isempty:
            bounds = (b if b is None else self._dumped(b) for b in (value.lower, value.upper))
            inner = ",".join("" if text is None else _item(text) for text in bounds)
            return value.bounds[0] + inner + value.bounds[1]
        dumped = self._transformer.get_dumper(value, PyFormat.TEXT).dump(value)
        return None if dumped is None else bytes(dumped).decode()


_TEXT = Type(0, "text", "text")


def _alteration(type_: Type, value: Any) -> str:
    """What to do instead, if the server would store another value without a word."""
    if type_.form == "text":
        if isinstance(value, bytes | bytearray | memoryview):
            return "Decode it first."
        return NO_TEXT if is_missing(value) else ""
    if type_.name in ("smallint", "integer", "bigint"):
        if isinstance(value, str) and _FRACTION.fullmatch(value) and re.search(r"\d", value):
            value = Decimal(value)
        is_number = isinstance(value, float | Decimal) and math.isfinite(value)
        return "Round it first." if is_number and value != int(value) else ""
    if type_.name in _FLOATS and isinstance(value, int) and abs(value) < 2**127:
        return "Pass it through float()." if int(_FLOATS[type_.name](value)) != value else ""
    if type_.name == "date" and isinstance(value, datetime.datetime | str):
        time = _TIME_OF_DAY.search(str(value))
        return "Give it only the date." if time and time[0].strip(" T0:.") else ""
    if type_.name == "time without time zone" and isinstance(value, datetime.time | datetime.date):
        is_plain = isinstance(value, datetime.time) and value.tzinfo is None
        return "" if is_plain else "Give it only the time of day, with no zone."
    return ""


def _bounds(values: Any) -> str:
    """What precedes the text of an array that was read with other numbers than from 1."""
    bounds = ""
    for start in values.starts if isinstance(values, Numbered) else ():
        if not (isinstance(values, list) and values):
            return ""
        bounds, values = f"{bounds}[{start}:{start + len(values) - 1}]", values[0]
    return bounds and f"{bounds}="


def _cast(column: Column) -> str:
    return "::numeric" if column.kind == "int" else f"::{column.type}"


def is_aware(moment: datetime.datetime) -> bool:
    return moment.utcoffset() is not None


def array(texts: Sequence[str | None], comma: str = ",") -> str:
    if comma == "," and (rendered := postgres_array(texts, False)):
        return rendered
    return "{" + comma.join(map(_item, texts)) + "}"


def _item(text: str | None) -> str:
    if text is None:
        return "NULL"
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
