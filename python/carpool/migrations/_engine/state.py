"""A migration's stored state, apart from its checkpoints' writes and its skipped rows."""

import itertools
import json
from typing import Any

import numpy as np
import numpy.typing as npt

from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.errors import SetupError
from carpool.migrations._model.state import ACCEPTED, FORMAT_VERSION, STATE_FIELDS, Record
from carpool.migrations._model.stored import Stored
from carpool.migrations.stores._protocol import StateStore


async def load_stored(store: StateStore, name: str) -> Stored:
    record, controls = await load_record(store, name), await load_controls(store, name)
    while record is not None:
        checkpoints = await load_checkpoints(store, name)
        skipped, accepted, runs = 0, 0, []
        if record["format_version"] > 1:
            skipped, accepted = await _count_skipped(store, record)
            runs = await store.load("runs", name=name)
        # The reads are separate, and a reset among them could make a partial migration look done.
        first, record = record, await load_record(store, name)
        if record is not None and all(record[f] == first[f] for f in ("token", "started_at")):
            now = await store.now()
            leased = bool(record["token"]) and record["lease_expires"] > now
            run = next(iter(runs), None)
            return Stored(name, record, checkpoints, skipped, accepted, run, controls, now, leased)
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
