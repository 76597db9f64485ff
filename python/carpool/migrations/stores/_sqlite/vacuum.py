"""Noticing that VACUUM, or restoring a dump, has given rows new rowids.

SQLite keeps no record of either. So a table of carpool's holds one row at rowid 2, which becomes
rowid 1 whenever rows are renumbered.
"""

from collections.abc import Callable
from typing import Any

from carpool.migrations._model.state import VACUUMS_TABLE


def _exists(run: Callable[[str], Any]) -> bool:
    return bool(run(f"SELECT 1 FROM sqlite_master WHERE name = '{VACUUMS_TABLE}'").fetchall())


def count(run: Callable[[str], Any]) -> int:
    """It rises when rows are renumbered, if `watch` has been committed since it last rose."""
    rows = run(f"SELECT seen + (rowid = 1) FROM {VACUUMS_TABLE}").fetchall() if _exists(run) else []
    return int(rows[0][0]) if rows else 0


def watch(run: Callable[[str], Any]) -> None:
    """Called in a transaction that writes. It leaves `count` as it is."""
    if not _exists(run):
        run(f"CREATE TABLE {VACUUMS_TABLE} (seen INTEGER NOT NULL)")
    run(f"UPDATE {VACUUMS_TABLE} SET rowid = 2, seen = seen + 1 WHERE rowid = 1")
    run(f"INSERT OR IGNORE INTO {VACUUMS_TABLE} (rowid, seen) VALUES (2, 0)")
