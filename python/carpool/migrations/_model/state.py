"""The stored state's schema: one declaration, from which every store creates its tables."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

StateTable: TypeAlias = Literal["migrations", "checkpoints", "history", "runs", "skipped"]
Record: TypeAlias = dict[str, Any]

FORMAT_VERSION = 2

# The records of each live in `carpool_<name>`. Values are text, 64-bit integers or None.
# A new format adds tables and alters none, so that it locks nothing that an older runner uses.
STATE_FIELDS: Mapping[StateTable, Mapping[str, type]] = {
    "migrations": {
        "name": str,
        "format_version": int,
        "state": str,
        "plan": str,
        "limits": str,
        "error": str,
        "started_at": int,
        "ended_at": int,
        "token": str,
        "lease_expires": int,
        "cancelled": int,
        "throttled": int,
    },
    "checkpoints": {
        "name": str,
        "part": int,
        "range_index": int,
        "token": str,
        "version": int,
        "position": str,
        "upper": str,
        "done": int,
        "processed": int,
        "changed": int,
        "batches": int,
        "retries": int,
        "batch_size": int,
        "limiting": str,
        "updated_at": int,
    },
    "history": {
        "name": str,
        "part": int,
        "attempt": int,
        "started_at": int,
        "size": int,
        "rows": int,
        "usage": str,
        "outcome": str,
    },
    "runs": {
        "name": str,
        "token": str,
        "runner": str,
        "waiting_for": str,
        "total": int,
        "mark_at": int,
        "mark_processed": int,
        "busy_since": int,
        "stuck_after": int,
    },
    "skipped": {
        "name": str,
        "id": str,
        "row_id": str,
        "range_index": int,
        "ordinal": int,
        "row_key": str,
        "error": str,
        "unverified": int,
    },
}
# Text in a key is at most 255 characters, and is compared exactly.
STATE_KEYS: Mapping[StateTable, tuple[str, ...]] = {
    "migrations": ("name",),
    "checkpoints": ("name", "part"),
    "history": ("name", "part", "attempt"),
    "runs": ("name",),
    "skipped": ("name", "id"),
}
