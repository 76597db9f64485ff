"""Values on their way to and from PostgreSQL, so that none changes on a round trip."""

import datetime
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import psycopg
from psycopg.abc import AdaptContext, Buffer
from psycopg.adapt import Dumper, Loader, PyFormat, Transformer
from psycopg.pq import Format
from psycopg.types.json import set_json_dumps
from psycopg.types.multirange import Multirange
from psycopg.types.range import Range

from carpool._native import postgres_array
from carpool.migrations._model.values import JSON_NULL, UNSET
from carpool.migrations.stores._sql.json import JsonCodec
from carpool.migrations.stores._sql.schema import Column

_TEMPORAL = "date", "time", "timetz", "timestamp", "timestamptz", "interval"
MOMENTS = "date", "timestamp without time zone", "timestamp with time zone"
JSON_KINDS = "json", "jsonb"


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


class _TemporalLoader(Loader):
    """Gives text for what Python has no value for: infinity, years BC, 24:00.

    So it does for a style that psycopg cannot read, which only the user's RETURNING can bring.
    """

    def __init__(self, oid: int, context: AdaptContext | None = None) -> None:
        super().__init__(oid, context)
        standard = psycopg.adapters.get_loader(oid, Format.TEXT)
        assert standard is not None
        self._load = standard(oid, context).load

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
        return self.codec.loads(bytes(data).decode())


class Encoder:
    """Turns a value into the text that its column's type reads."""

    def __init__(self, connection: psycopg.Connection[Any], codec: JsonCodec) -> None:
        adapters = connection.adapters
        adapters.register_dumper(_Interval, _IntervalDumper)
        for name in _TEMPORAL:
            adapters.register_loader(name, _TemporalLoader)
        for name in "json", "jsonb":
            adapters.register_loader(name, type("JsonLoader", (_JsonLoader,), {"codec": codec}))
        set_json_dumps(codec.dumps, connection)
        self._json, self._info = codec, connection.info
        self._transformer = Transformer(connection)

    def text(self, column: Column, value: Any) -> str | None:
        if value is None or value is UNSET:
            return None
        if column.kind in JSON_KINDS:
            return self._json.dumps(value)
        if type(value) is str:
            return value
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if isinstance(value, list | tuple) and column.kind == "json[]":
            return array([None if each is None else self._json.dumps(each) for each in value])
        if isinstance(value, list | tuple) and column.kind == "array":
            return self._array(value, ";" if column.type == "box[]" else ",")
        if isinstance(value, datetime.datetime) and column.type in MOMENTS[:2] and is_aware(value):
            value = value.astimezone(self._info.timezone)  # as the server converts a parameter
        if value is JSON_NULL or isinstance(value, Mapping | list | tuple):
            raise TypeError(
                f"column {column.name!r} has the type {column.type}, which cannot hold "
                + ("JSON_NULL" if value is JSON_NULL else f"a {type(value).__name__}")
            )
        if isinstance(value, bool):
            return "true" if value else "false"
        return self._dumped(value)

    def _texts(self, column: Column, values: Sequence[Any]) -> Sequence[str | None]:
        if column.kind not in JSON_KINDS and set(map(type, values)) <= {str, type(None)}:
            return values
        return [self.text(column, value) for value in values]

    def column(self, column: Column, values: Sequence[Any], *, exact: bool) -> tuple[str, str, str]:
        """Many values as one array: its text, its type, and the cast that each item then needs."""
        if column.kind == "int" and (integers := postgres_array(values, True)):
            return integers, "bigint[]", ""
        return array(values if exact else self._texts(column, values)), "text[]", _cast(column)

    def indexed(
        self, column: Column, values: Sequence[Any], param: str, place: str
    ) -> tuple[str, str]:
        """Many values as the text of `param`, and SQL for the one at `place`, counting from 1."""
        # The server finds an item by stepping over all before it, in an array of text or with a
        # NULL in it, but not in jsonb.
        integers = postgres_array(values, True) if column.kind == "int" else None
        if integers and "NULL" not in integers:
            return integers, f"({param}::bigint[])[{place}]"
        texts = json.dumps(self._texts(column, values), ensure_ascii=False)
        return texts, f"({param}::jsonb ->> ({place} - 1)){_cast(column)}"

    def unnest(
        self, columns: Sequence[Column], lists: Iterable[Sequence[Any]], *, exact: int = 0
    ) -> tuple[str, list[str], list[str]]:
        """A FROM item that gives these lists side by side, SQL for each value, and parameters.

        The first `exact` lists hold exact values, which are not encoded again.
        """
        arrays, values, params = [], [], []
        for at, (column, items) in enumerate(zip(columns, lists, strict=True)):
            param, array_type, cast = self.column(column, items, exact=at < exact)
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

    def _array(self, values: Sequence[Any], comma: str) -> str:
        if any(isinstance(each, list | tuple) for each in values):
            return "{" + comma.join(self._array(each, comma) for each in values) + "}"
        return array([None if each is None else self._dumped(each) for each in values], comma)


def _cast(column: Column) -> str:
    return "::numeric" if column.kind == "int" else f"::{column.type}"


def is_aware(moment: datetime.datetime) -> bool:
    return moment.utcoffset() is not None


def array(texts: Sequence[str | None], comma: str = ",") -> str:
    if comma == "," and (rendered := postgres_array(texts, False)):
        return rendered
    return "{" + comma.join(["NULL" if text is None else _item(text) for text in texts]) + "}"


def _item(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
