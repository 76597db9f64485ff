"""BSON values: encoding them without loss, and finding them by dotted paths."""

import base64
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import bson
import numpy as np
from bson.codec_options import CodecOptions, DatetimeConversion, TypeRegistry
from bson.errors import InvalidBSON
from bson.raw_bson import RawBSONDocument

from carpool.migrations._model.errors import RefusedError, shown
from carpool.migrations._model.values import JSON_NULL, UNSET, Row
from carpool.migrations.stores._protocol import Position

_CONTAINERS = dict, list, bson.DBRef


def _encodable(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        # In nanoseconds, numpy would give a time as a bare number.
        kind = value.dtype.kind
        return (value.astype(f"{kind}8[us]") if kind in "mM" else value).tolist()
    if isinstance(value, Decimal):
        return bson.Decimal128(value)
    if value is UNSET:
        raise RefusedError('UNSET removes a field by its path, as in {"address.fax": UNSET}')
    return None if value is JSON_NULL else value


class Codec:
    """The URL's choices, such as `tz_aware`, and dates of any year."""

    def __init__(self, given: CodecOptions[Any]) -> None:
        self.options: CodecOptions[Row] = given.with_options(
            datetime_conversion=DatetimeConversion.DATETIME_AUTO,
            type_registry=TypeRegistry(fallback_encoder=_encodable),
        )
        self.raw = self.options.with_options(document_class=RawBSONDocument)

    def encode(self, document: Mapping[str, Any]) -> bytes:
        return bson.encode(document, False, self.options)

    def decode(self, raw: bytes) -> Row:
        return bson.decode(raw, self.options)

    def decode_all(self, raws: Sequence[bytes]) -> list[Row]:
        try:
            return bson.decode_all(b"".join(raws), self.options)
        except InvalidBSON:
            return list(map(self._decode_or_name, raws))

    def _decode_or_name(self, raw: bytes) -> Row:
        try:
            return self.decode(raw)
        except InvalidBSON as error:
            lenient = self.options.with_options(unicode_decode_error_handler="replace")
            key = bson.decode(raw, lenient).get("_id")
            raise RefusedError(
                f"the document with _id {shown(key)} cannot be read: {error}. "
                "Repair it, or leave it out with where or columns."
            ) from error

    def id_of(self, value: Any) -> bytes:
        """An `_id` in a form that can be hashed, and that tells 1 from True."""
        return self.encode({"_id": value})

    def same(self, one: Any, other: Any) -> bool:
        return self.encode({"": one}) == self.encode({"": other})

    def position(self, values: Sequence[Any]) -> Position:
        return base64.b64encode(self.encode({"": values})).decode()

    def values(self, position: Position) -> list[Any]:
        values: list[Any] = self.decode(base64.b64decode(position))[""]
        return values


def is_plain(name: object) -> bool:
    """Whether an update's operators and a pipeline both take this for one top-level field."""
    return isinstance(name, str) and name != "" and "." not in name and name[0] != "$"


def is_within(path: str, outer: str) -> bool:
    return path == outer or path.startswith(outer + ".")


def at_path(value: Any, path: str) -> Any:
    """What lies at a dotted path, or None. An array on the way is returned in its place."""
    for name in path.split(".") if path else ():
        if isinstance(value, list | tuple):
            break
        if isinstance(value, bson.DBRef):
            value = value.as_doc()
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def projection(paths: Iterable[str]) -> dict[str, int]:
    """The server refuses a path beside one that contains it."""
    wanted = dict.fromkeys(["_id", *paths], 1)
    return {p: 1 for p in wanted if not any(is_within(p, o) for o in wanted if o != p)}


def projected(value: Any, paths: Collection[str]) -> Any:
    """What the server's `$project` of these paths would leave of a document or an array."""
    if isinstance(value, list):
        return [projected(item, paths) for item in value if isinstance(item, _CONTAINERS)]
    kept = {}
    for name, item in (value.as_doc() if isinstance(value, bson.DBRef) else value).items():
        if "." in name:
            continue
        inner = [path[len(name) + 1 :] for path in paths if path.startswith(f"{name}.")]
        if name in paths:
            kept[name] = item
        elif inner and isinstance(item, _CONTAINERS):
            kept[name] = projected(item, inner)
    return kept
