"""Types as the catalog describes them, and reading those that psycopg leaves as text."""

import collections
import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import Format

from carpool.migrations._model.verbatim import Numbered
from carpool.migrations.stores._sql.schema import Column

Decoder: TypeAlias = Callable[[str], Any]

_TYPE = """
SELECT typname, typcategory, typbasetype, typelem, typdelim, format_type(oid, -1),
  ARRAY(SELECT ARRAY[attname::text, atttypid::text] FROM pg_catalog.pg_attribute
        WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
FROM pg_catalog.pg_type WHERE oid = {}"""
_QUOTED = r'"(?:[^"\\]|\\.|"")*+"'
_ESCAPE = re.compile(r'\\(.)|"(")', re.DOTALL)
_FIELD = re.compile(rf"[(,]({_QUOTED}|[^,)]*)", re.DOTALL)
_PAIR = re.compile(rf"({_QUOTED})=>({_QUOTED}|NULL)", re.DOTALL)
_START = re.compile(r"\[(-?\d+):")


@dataclass(frozen=True, eq=False)
class Type:
    """What lies under any domains."""

    oid: int
    name: str
    form: Literal["plain", "text", "json", "array", "composite", "hstore", "vector"]
    item: "Type | None" = None
    delimiter: str = ","  # between an array's items
    fields: dict[str, "Type"] = field(default_factory=dict)


@dataclass(frozen=True)
class PostgresColumn(Column):
    described: Type = field(default=Type(0, "", "plain"), compare=False)


def describe(run: Callable[[str], Any], oid: int, name: str = "") -> Type:
    """Asks the server only about a type that is not built in."""
    if (info := psycopg.postgres.types.get(oid)) is not None:
        name = name or info.regtype + "[]" * (oid == info.array_oid)
        if oid == info.array_oid:
            return Type(oid, name, "array", describe(run, info.oid), info.delimiter)
        if info.name in ("json", "jsonb"):
            return Type(oid, name, "json")
        return Type(oid, name, "text" if info.name in ("text", "varchar", "bpchar") else "plain")
    ((bare, category, base, item, delimiter, name, fields),) = run(_TYPE.format(oid))
    if base:
        return describe(run, base)
    if category == "A" and item:
        return Type(oid, name, "array", describe(run, item), delimiter)
    if category == "C":
        return Type(oid, name, "composite", fields={n: describe(run, int(t)) for n, t in fields})
    if bare in ("hstore", "vector", "halfvec"):
        return Type(oid, name, "hstore" if bare == "hstore" else "vector")
    return Type(oid, name, "text" if category == "S" else "plain")


def decoder(driver: psycopg.Connection[Any], type_: Type) -> Decoder | None:
    """What makes a value of its text. None if psycopg has done all there is to do."""
    if type_.form in ("plain", "text") or driver.adapters.get_loader(type_.oid, Format.TEXT):
        return None
    if type_.item is not None:
        return functools.partial(_array, _reader(driver, type_.item), type_.delimiter)
    if type_.form == "composite":
        record = collections.namedtuple("Record", type_.fields, rename=True)  # type: ignore[misc]
        return functools.partial(
            _record, record, [_reader(driver, t) for t in type_.fields.values()]
        )
    return _hstore if type_.form == "hstore" else _vector


def _reader(driver: psycopg.Connection[Any], type_: Type) -> Decoder:
    load = Transformer(driver).get_loader(type_.oid, Format.TEXT).load
    return decoder(driver, type_) or (lambda text: load(text.encode()))


def _unquoted(text: str) -> str:
    return _ESCAPE.sub(r"\1\2", text[1:-1]) if text.startswith('"') else text


def numbered(items: list[Any], bounds: str) -> Numbered:
    """`bounds` is what precedes an array's text, such as "[0:1]"."""
    array = Numbered(items)
    array.starts = tuple(map(int, _START.findall(bounds)))
    return array


def _array(read: Decoder, delimiter: str, text: str) -> list[Any]:
    bounds, brace, rest = text.partition("{")
    lists: list[list[Any]] = [[]]
    pattern = rf"[{{}}]|{_QUOTED}|[^{{}}{re.escape(delimiter)}]+"
    for token in re.findall(pattern, brace + rest, re.DOTALL):
        if token == "{":
            lists.append([])
        elif token == "}":
            inner = lists.pop()
            lists[-1].append(inner)
        else:
            lists[-1].append(None if token == "NULL" else read(_unquoted(token)))
    items: list[Any] = lists[0][0]
    return numbered(items, bounds) if bounds else items


def _record(record: Callable[..., Any], readers: list[Decoder], text: str) -> Any:
    pairs = zip(readers, _FIELD.findall(text) if readers else (), strict=True)
    return record(*(read(_unquoted(each)) if each else None for read, each in pairs))


def _hstore(text: str) -> dict[str, str | None]:
    return {_unquoted(k): None if v == "NULL" else _unquoted(v) for k, v in _PAIR.findall(text)}


def _vector(text: str) -> Any:
    return json.loads(text, parse_int=float)
