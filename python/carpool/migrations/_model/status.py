"""What users are told about a migration."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypeAlias

State: TypeAlias = Literal["not_started", "running", "done", "failed", "cancelled", "interrupted"]


@dataclass(frozen=True)
class Change:
    """One write of a dry run.

    `values` is what would be written, and for an `"execute"` holds `sql` and `params`.
    """

    action: Literal["patch", "insert", "delete", "execute"]
    table: str | None
    key: Any
    values: dict[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class Status:
    """Where a migration stands.

    `processed` counts the rows scanned, and `changed` those patched or deleted. `retries` counts
    the attempts that were rolled back and run again. `batch_size` is the next batch's, and
    `limiting` the metric that decided it. `cursor` is for `run(cursor=...)`. Only a dry run has a
    `preview`, and a `note` that says what it did or left out.
    """

    name: str
    state: State = "not_started"
    processed: int = 0
    changed: int = 0
    batches: int = 0
    retries: int = 0
    batch_size: int | None = None
    limiting: str | None = None
    range_index: int = 0
    cursor: str | None = None
    error: str | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    preview: list[Change] | None = None
    note: str | None = None
