"""Reading a migration's stored state, and writing its controls and skipped rows."""

import datetime
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import numpy.typing as npt

from carpool.migrations._kinds.protocol import Skip
from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.errors import SetupError, storable
from carpool.migrations._model.state import (
    ACCEPTED,
    DEPARTED,
    FORMAT_VERSION,
    KEEPING,
    STATE_FIELDS,
    UNVERIFIED,
    Record,
)
from carpool.migrations._model.stored import Stored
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


async def load_stored(store: StateStore, name: str) -> Stored:
    record, controls = await load_record(store, name), await load_controls(store, name)
    while record is not None:
        checkpoints = await load_checkpoints(store, name)
        skipped, accepted, runs = 0, 0, []
        if record["format_version"] > 1:
            skipped, accepted = await _count_skipped(store, record)
            runs = await store.load("runs", name=name)
        totals = (
            await store.load("undo_totals", name=name)
            if controls.get("reversible") == KEEPING
            else []
        )
        # The reads are separate, and a reset among them could make a partial migration look done.
        first, record = record, await load_record(store, name)
        if record is not None and all(record[f] == first[f] for f in ("token", "started_at")):
            now = await store.now()
            leased = bool(record["token"]) and record["lease_expires"] > now
            run = next(iter(runs), None)
            kept = sum(each["count"] for each in totals)
            return Stored(
                name, record, checkpoints, skipped, accepted, run, controls, now, leased, kept
            )
        controls = await load_controls(store, name)
    return Stored(name, controls=controls)


async def _count_skipped(store: StateStore, record: Record) -> tuple[int, int]:
    """All of them, and those that are accepted. Format 2 accepted all at once, by its state."""
    skipped = await store.count("skipped", name=record["name"])
    if not skipped or record["state"] == "done":
        return skipped, skipped
    return skipped, await store.count("skipped", name=record["name"], unverified=ACCEPTED)


async def load_names(store: StateStore) -> list[str]:
    """The migrations that have started, oldest first, then those that are only paused.

    It refuses a newer format.
    """
    records = sorted(await _load_records(store), key=lambda each: each["started_at"])
    records += await store.load("controls", paused=1)
    return list(dict.fromkeys(each["name"] for each in records))


async def load_record(store: StateStore, name: str) -> Record | None:
    return next(iter(await _load_records(store, name=name)), None)


async def load_checkpoints(store: StateStore, name: str, **equal: object) -> tuple[Checkpoint, ...]:
    checkpoints = map(Checkpoint.of, await store.load("checkpoints", name=name, **equal))
    return tuple(sorted(checkpoints, key=lambda each: (each.turn, each.part)))


async def load_controls(store: StateStore, name: str) -> Record:
    return next(iter(await store.load("controls", name=name)), {})


async def set_controls(store: StateStore, name: str, **values: object) -> None:
    if not await store.change("controls", values, name=name):
        unset = dict.fromkeys(STATE_FIELDS["controls"])
        await store.add("controls", unset | values | {"name": name})


async def _load_records(store: StateStore, **equal: object) -> list[Record]:
    records = await store.load("migrations", **equal)
    for record in records:
        if record["format_version"] > FORMAT_VERSION:
            raise SetupError(
                f"the migration state in this database has format version "
                f"{record['format_version']}, which is newer than the {FORMAT_VERSION} that this "
                "release reads. Upgrade carpool."
            )
    return records


async def load_history(store: StateStore, stored: Stored, length: int) -> npt.NDArray[np.void]:
    records = await store.load("history", name=stored.name)
    records.sort(key=lambda each: (each["part"], each["attempt"]))
    # Times are only as exact as a round trip, so within a part the numbers decide.
    for before, record in itertools.pairwise(records):
        if before["part"] == record["part"]:
            record["started_at"] = max(record["started_at"], before["started_at"])
    records = sorted(records, key=lambda each: each["started_at"])[-length:]
    usages = [json.loads(record["usage"]) for record in records]
    metrics = list(dict.fromkeys([*(m for usage in usages for m in usage), *stored.limits]))
    fields: list[Any] = [("size", "i8"), ("rows", "i8")]
    fields += [(_field(metric), "f8") for metric in metrics]
    rows = [
        (record["size"], record["rows"], *(usage.get(m, 0) for m in metrics), record["outcome"])
        for record, usage in zip(records, usages, strict=True)
    ]
    return np.array(rows, dtype=[*fields, ("outcome", "U16")])


def _field(metric: str) -> str:
    """A step's metrics are named by its author, and may clash with the fields of our own."""
    return f"usage_{metric}" if metric in ("size", "rows", "outcome", "") else metric


async def add_skipped(store: StateStore, name: str, skips: Sequence[Skip], now: int) -> None:
    """Store rows that are not stored yet."""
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
