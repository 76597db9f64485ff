"""A migration's stored state, and what can be read from it."""

import base64
import dataclasses
import hashlib
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from carpool.migrations._model.errors import SetupError, shown
from carpool.migrations._model.status import State, Status
from carpool.migrations.stores._protocol import FORMAT_VERSION, Position, Record, Store

HISTORY_LENGTH = 1000

_LONGEST_CURSOR = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Part:
    """A checkpoint: how far one range, or one shard of it, has come on its way to `upper`."""

    part: int
    range_index: int
    upper: Position | None
    position: Position | None = None
    done: bool = False
    token: str | None = None
    version: int = 0  # goes up with every write, so that two writers cannot both succeed
    processed: int = 0
    changed: int = 0
    batches: int = 0
    retries: int = 0
    batch_size: int | None = None
    limiting: str | None = None
    updated_at: int = 0

    @classmethod
    def of(cls, record: Record) -> Self:
        values = {field.name: record[field.name] for field in dataclasses.fields(cls)}
        values |= {name: json.loads(values[name]) for name in ("position", "upper")}
        values["done"] = bool(values["done"])
        return cls(**values)

    def record(self) -> Record:
        encoded = {"position": json.dumps(self.position), "upper": json.dumps(self.upper)}
        return vars(self) | encoded | {"done": int(self.done)}


@dataclass
class Stored:
    """One migration's records as they were at `now`, by the database's clock."""

    name: str
    record: Record | None
    parts: list[Part]
    now: int

    @classmethod
    async def load(cls, store: Store, name: str) -> Self:
        record = await load_record(store, name)
        parts = await load_parts(store, name) if record else []
        return cls(name, record, parts, await store.now())

    @property
    def done(self) -> bool:
        return bool(self.parts) and all(part.done for part in self.parts)

    @property
    def leased(self) -> bool:
        record = self.record
        return record is not None and bool(record["token"]) and record["lease_expires"] > self.now

    @property
    def limits(self) -> dict[str, float]:
        return dict(json.loads(self.record["limits"])) if self.record else {}

    def current(self) -> list[Part]:
        """The unfinished parts of the first range that has any."""
        left = [part for part in self.parts if not part.done]
        return [part for part in left if part.range_index == left[0].range_index]

    def latest(self) -> Part | None:
        """The part whose batch size is the most recent."""
        sized = (part for part in self.parts if part.batch_size is not None)
        return max(sized, key=lambda part: (part.updated_at, part.part), default=None)

    def batch_size(self) -> int | None:
        latest = self.latest()
        return None if latest is None else latest.batch_size

    def uppers(self) -> list[Position | None]:
        """Each range's upper end, which is that of its last part."""
        return list({part.range_index: part.upper for part in self.parts}.values())

    def put(self, new: Part) -> None:
        self.parts = [new if part.part == new.part else part for part in self.parts]

    def status(self) -> Status:
        record, parts = self.record, self.parts
        if record is None or not parts:
            return Status(name=self.name)
        state: State = record["state"]
        ended = record["ended_at"]
        # The last checkpoint is what finishes a migration, whatever became of its runner.
        if self.done:
            state, ended = "done", max(part.updated_at for part in parts)
        elif state == "running" and not self.leased:
            state = "interrupted"
        current, latest = self.current() or parts[-1:], self.latest()
        moved = any(part.position is not None for part in parts)
        return Status(
            name=self.name,
            state=state,
            processed=sum(part.processed for part in parts),
            changed=sum(part.changed for part in parts),
            batches=sum(part.batches for part in parts),
            retries=sum(part.retries for part in parts),
            batch_size=self.batch_size(),
            limiting=None if latest is None else latest.limiting,
            range_index=current[0].range_index,
            cursor=self._cursor(record["plan"], current) if moved else None,
            error=record["error"],
            started_at=_moment(record["started_at"]),
            finished_at=_moment(ended) if state == "done" else None,
        )

    def _cursor(self, plan: str, current: Sequence[Part]) -> str:
        index = current[0].range_index
        # Where a range is cut into shards, the rows between these intervals are done.
        cut = sum(part.range_index == index for part in self.parts) > 1
        intervals = [[part.position, part.upper if cut else None] for part in current]
        text = json.dumps([FORMAT_VERSION, _digest(plan), index, intervals])
        return base64.urlsafe_b64encode(zlib.compress(text.encode())).decode().rstrip("=")


def read_cursor(cursor: str, plan: str) -> tuple[int, list[list[Position | None]]]:
    """The range that a `Status.cursor` is in, and what is left of it: [after, upper] pairs."""
    try:
        inflater = zlib.decompressobj()
        packed = base64.urlsafe_b64decode(cursor.strip()[:_LONGEST_CURSOR] + "==")
        text = inflater.decompress(packed, _LONGEST_CURSOR)
        if not inflater.eof:
            raise ValueError
        _, digest, index, intervals = json.loads(text)
    except (ValueError, TypeError, zlib.error):
        raise SetupError(f"cursor={shown(cursor)} is not a cursor that status gave") from None
    if digest != _digest(plan):
        raise SetupError("cursor comes from a migration with another table or other ranges")
    return index, intervals


def _digest(plan: str) -> str:
    return hashlib.sha256(plan.encode()).hexdigest()[:8]


def _moment(milliseconds: int | None) -> datetime | None:
    return None if milliseconds is None else datetime.fromtimestamp(milliseconds / 1000, UTC)


async def load_records(store: Store, **equal: object) -> list[Record]:
    records = await store.load("migrations", **equal)
    for record in records:
        if record["format_version"] > FORMAT_VERSION:
            raise SetupError(
                f"the migration state in this database has format version "
                f"{record['format_version']}, which is newer than the {FORMAT_VERSION} that this "
                "release reads. Upgrade carpool."
            )
    return records


async def load_record(store: Store, name: str) -> Record | None:
    return next(iter(await load_records(store, name=name)), None)


async def load_parts(store: Store, name: str, **equal: object) -> list[Part]:
    parts = map(Part.of, await store.load("checkpoints", name=name, **equal))
    return sorted(parts, key=lambda part: (part.range_index, part.part))


def history_field(metric: str) -> str:
    """A step's metrics are named by its author, and may clash with the fields of our own."""
    return f"usage_{metric}" if metric in ("size", "rows", "outcome", "") else metric


async def load_history(store: Store, stored: Stored) -> npt.NDArray[np.void]:
    records = await store.load("history", name=stored.name)
    records.sort(key=lambda each: (each["started_at"], each["part"], each["attempt"]))
    records = records[-HISTORY_LENGTH:]
    usages = [json.loads(record["usage"]) for record in records]
    metrics = list(dict.fromkeys([*(m for usage in usages for m in usage), *stored.limits]))
    fields: list[Any] = [("size", "i8"), ("rows", "i8")]
    fields += [(history_field(metric), "f8") for metric in metrics]
    rows = [
        (record["size"], record["rows"], *(usage.get(m, 0) for m in metrics), record["outcome"])
        for record, usage in zip(records, usages, strict=True)
    ]
    return np.array(rows, dtype=[*fields, ("outcome", "U16")])
