"""What users are told about a migration."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal, TypeAlias

State: TypeAlias = Literal[
    "not_started",
    "running",
    "paused",
    "done",
    "partial",
    "failed",
    "cancelled",
    "interrupted",
    "undoing",
]
StoppedBy: TypeAlias = Literal["max_time", "max_rows", "cancel", "signal"]


@dataclass(frozen=True)
class Change:
    """One write that a dry run made and rolled back, or that `Migrations.diff` lists.

    Attributes:
        action: The kind of write.
        table: The table that was written to. None for `"execute"`.
        key: The row's key. None for `"execute"`.
        values: What is written. For `"execute"` it holds `sql` and `params`.
        before: What the row held, or None if there was no such row. In a diff, a patch has only
            the columns that it changed. It is left out of `==`.
    """

    action: Literal["patch", "insert", "delete", "execute"]
    table: str | None
    key: Any
    values: dict[str, Any] | None
    before: dict[str, Any] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class ChangeCount:
    """How many of the changes that a migration keeps are of one kind.

    Attributes:
        table: The table that was written to.
        action: The kind of write.
        column: The column that these patches changed, or None to count every write of the kind.
        count: How many there are.
    """

    table: str
    action: Literal["patch", "insert", "delete"]
    column: str | None
    count: int


@dataclass(frozen=True)
class SkippedRow:
    """A row that a migration or its undo left as it was, or that does not meet its `verify`.

    Attributes:
        key: The row's key. A composite key is a tuple.
        error: The error's type and message, or what `verify` found.
    """

    key: Any
    error: str


@dataclass(frozen=True, kw_only=True)
class Status:
    """Where a migration stands.

    `stopped_by`, `limits`, `total`, `rate`, `eta`, `runner` and `waiting_for` describe the run and
    not its result, so they are left out of `==`.

    Attributes:
        name: The migration's name.
        state: `not_started`, `running`, `paused`, `done`, `partial` (the scan has ended, with
            skipped rows), `failed`, `cancelled`, `interrupted` once the lease of a runner that
            died has lapsed, or `undoing` from the start of an undo until it is complete. The counts
            are then those of the undo.
        stopped_by: What stopped its last run early: `"max_time"`, `"max_rows"`, `"cancel"`,
            `"signal"` (also Ctrl-C) or None. A series that is stopped between two migrations says
            so in the statuses that `run` gives.
        processed: The rows scanned, whether or not `where` selected them.
        changed: The rows patched or deleted. None for Convex, which does not count them.
        skipped: The rows that `Migrations.skipped` lists.
        undoable: The changes whose old values are kept, for `Migrations.undo`.
        batches: The batches committed.
        retries: The attempts that were rolled back and run again.
        batch_size: The size of the next batch.
        limiting: The metric that decided that size.
        limits: The limits that it last ran under, without those that were lifted.
        range_index: Which of its ranges it has come to, from 0.
        cursor: How far it has come, as text for `run(cursor=...)`.
        error: Why it failed.
        started_at: When it first started, by the database's clock.
        finished_at: When it became `done`.
        total: About how many rows it scans in all, if they could be counted quickly.
        rate: The rows scanned in a second, over the last minute or so. None unless it is running.
        eta: About how long the scan will take from now, at that rate.
        runner: The host and process id of its runner, as `host:pid`. None if it has none.
        waiting_for: Why nothing moves: `resume`, `the throttle`, `replica lag`, `the pause between
            batches`, `the cutting of shards`, or text that starts with `a batch that is stuck`.
            Otherwise None.
        preview: After a dry run, the first of its changes: about 16 MiB at most, and with
            `dry_run="all"` 1,000 at most.
        failures: After `dry_run="all"`, the first 1,000 of the rows that would fail.
        note: What a dry run did or left out, or a caveat to the rest.
    """

    name: str
    state: State = "not_started"
    stopped_by: StoppedBy | None = field(default=None, compare=False)
    processed: int = 0
    changed: int | None = 0
    skipped: int = 0
    undoable: int = 0
    batches: int = 0
    retries: int = 0
    batch_size: int | None = None
    limiting: str | None = None
    limits: Mapping[str, float] = field(default_factory=dict, compare=False)
    range_index: int = 0
    cursor: str | None = None
    error: str | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    total: int | None = field(default=None, compare=False)
    rate: float | None = field(default=None, compare=False)
    eta: timedelta | None = field(default=None, compare=False)
    runner: str | None = field(default=None, compare=False)
    waiting_for: str | None = field(default=None, compare=False)
    preview: list[Change] | None = None
    failures: list[SkippedRow] | None = None
    note: str | None = None
