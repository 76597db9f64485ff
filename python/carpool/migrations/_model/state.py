"""The stored state's schema: one declaration, from which every store creates its tables."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

StateTable: TypeAlias = Literal[
    "migrations", "checkpoints", "history", "runs", "skipped", "controls", "undo", "undo_totals"
]
Record: TypeAlias = dict[str, Any]

FORMAT_VERSION = 3

# The values of `cancelled` in `migrations`. The second is from a runner to its shards.
CANCEL_ASKED, SHARDS_CALLED_OFF = 1, 2
# The values of `unverified` in `skipped`, beside 0 for a row that met an error.
UNVERIFIED, DEPARTED, ACCEPTED = 1, 2, 3
# The values of `reversible` in `controls`, beside 0. The second is from the start of a `finalize`.
KEEPING, DROPPING = 1, 2

# The records of each live in `carpool_<name>`. Values are text, 64-bit integers, bytes or None.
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
    "controls": {
        "name": str,
        "paused": int,
        "stopped_by": str,
        "recurring": int,
        "reversible": int,
        "undoing": int,
    },
    "undo": {
        "name": str,
        "sequence": int,
        "part": int,
        "count": int,
        "changes": bytes,
    },
    "undo_totals": {
        "name": str,
        "part": int,
        "latest": int,
        "count": int,
        "counts": str,
    },
}
# SQLite's, which shows whether rows have been renumbered.
VACUUMS_TABLE = "carpool_vacuums"
STATE_TABLES = frozenset({VACUUMS_TABLE, *(f"carpool_{table}" for table in STATE_FIELDS)})
"""The names of the tables that carpool may create."""

# Text in a key is at most 255 characters, and is compared exactly.
STATE_KEYS: Mapping[StateTable, tuple[str, ...]] = {
    "migrations": ("name",),
    "checkpoints": ("name", "part"),
    "history": ("name", "part", "attempt"),
    "runs": ("name",),
    "skipped": ("name", "id"),
    "controls": ("name",),
    "undo": ("name", "sequence"),
    "undo_totals": ("name", "part"),
}
