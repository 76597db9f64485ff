"""The attempts of a migration, as `Migrations.history` gives them."""

import itertools
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.stored import Stored
from carpool.migrations.stores._protocol import StateStore

HISTORY_LENGTH = 1000


class Attempt(NamedTuple):
    started: float  # by `time.monotonic`
    size: int
    rows: int
    usage: Mapping[str, float]
    outcome: str


async def add_attempts(
    store: StateStore, name: str, saved: Checkpoint, attempts: Sequence[Attempt]
) -> None:
    """Add the attempts that led to a checkpoint. Each has taken one of its versions."""
    here, first = {"name": name, "part": saved.part}, saved.version - len(attempts)
    for number, attempt in enumerate(attempts, first):
        record = {
            "attempt": number,
            "started_at": saved.updated_at - round(1000 * (time.monotonic() - attempt.started)),
            "size": attempt.size,
            "rows": attempt.rows,
            "usage": json.dumps(attempt.usage),
            "outcome": attempt.outcome,
        }
        await store.add("history", here | record)
        if number >= HISTORY_LENGTH:
            await store.remove("history", **here, attempt=number - HISTORY_LENGTH)


async def load_history(store: StateStore, stored: Stored) -> npt.NDArray[np.void]:
    records = await store.load("history", name=stored.name)
    records.sort(key=lambda each: (each["part"], each["attempt"]))
    # Times are only as exact as a round trip, so within a part the numbers decide.
    for before, record in itertools.pairwise(records):
        if before["part"] == record["part"]:
            record["started_at"] = max(record["started_at"], before["started_at"])
    records = sorted(records, key=lambda each: each["started_at"])[-HISTORY_LENGTH:]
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
