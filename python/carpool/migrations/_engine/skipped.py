"""The rows that a migration left out, as they are stored."""

import datetime
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any
from uuid import UUID

from carpool.migrations._kinds.protocol import Skip
from carpool.migrations._model.errors import storable
from carpool.migrations._model.state import ACCEPTED, DEPARTED, UNVERIFIED
from carpool.migrations.stores._protocol import StateStore

# The types of keys that JSON lacks: each one's tag, and the way to text and back.
_KEY_TYPES: dict[str, tuple[type, Callable[[Any], str], Callable[[str], object]]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "datetime": (datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "time": (datetime.time, str, datetime.time.fromisoformat),
}


async def add_skipped(store: StateStore, name: str, skips: Sequence[Skip], now: int) -> None:
    """Store these rows, in place of whatever is stored of them."""
    await remove_skipped(store, name, skips)
    records = {
        skip.row_id: {
            "name": name,
            "id": _id(skip),
            "row_id": skip.row_id,
            "range_index": skip.range_index,
            "ordinal": ordinal,
            "row_key": json.dumps(_encode(skip.key)),
            "error": storable(skip.error),
            "unverified": DEPARTED if skip.departed else UNVERIFIED * skip.unverified,
        }
        for ordinal, skip in enumerate(skips, now << 20)
    }
    await store.add("skipped", *records.values())


async def remove_skipped(store: StateStore, name: str, skips: Iterable[Skip]) -> None:
    for skip in skips:
        await store.remove("skipped", name=name, id=_id(skip))


async def load_skipped(store: StateStore, name: str, *, accepted: bool = True) -> list[Skip]:
    """Range by range, in the order that they were met."""
    records = await store.load("skipped", name=name)
    records.sort(key=lambda each: (each["range_index"], each["ordinal"]))
    return [
        Skip(
            each["row_id"],
            each["range_index"],
            _decode(json.loads(each["row_key"])),
            each["error"],
            unverified=each["unverified"] in (UNVERIFIED, DEPARTED),
            departed=each["unverified"] == DEPARTED,
        )
        for each in records
        if accepted or each["unverified"] != ACCEPTED
    ]


def _id(skip: Skip) -> str:
    """A row's own id may be too long for an index."""
    return hashlib.sha256(skip.row_id.encode(errors="surrogatepass")).hexdigest()


def _encode(key: object) -> object:
    """A key as JSON. One of a type that is not known here comes back as its text."""
    if type(key).__module__.startswith("bson.") or isinstance(key, dict):
        from bson import json_util

        return {"bson": json_util.dumps(key, json_options=_bson_options())}
    if isinstance(key, int | float | str | None):
        return key
    if isinstance(key, tuple):
        return list(map(_encode, key))
    for tag, (kind, to_text, _) in _KEY_TYPES.items():
        if isinstance(key, kind):
            return {tag: to_text(key)}
    return str(key)


def _decode(value: object) -> object:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    ((tag, text),) = value.items()
    if tag == "bson":
        from bson import json_util

        return json_util.loads(text, json_options=_bson_options())
    return _KEY_TYPES[tag][2](text)


def _bson_options() -> Any:
    from bson import DatetimeConversion, UuidRepresentation, json_util

    return json_util.RELAXED_JSON_OPTIONS.with_options(
        uuid_representation=UuidRepresentation.STANDARD,
        datetime_conversion=DatetimeConversion.DATETIME_AUTO,
    )
