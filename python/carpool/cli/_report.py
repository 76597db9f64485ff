"""Statuses as lines, a table or JSON."""

import array
import dataclasses
import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from datetime import date, time, timedelta
from typing import Any

import numpy as np
from rich.console import Group
from rich.table import Table
from rich.text import Text

from carpool.cli._terminal import count, printable
from carpool.migrations import Change, ChangeCount, SkippedRow, Status

_STYLES = {"not_started": "", "done": "green", "running": "cyan", "failed": "red"}
_LISTED = 20

_short = reprlib.Repr()
_short.maxstring = _short.maxother = _short.maxlong = 200
short = _short.repr


def style(status: Status) -> str:
    return _STYLES.get(status.state, "yellow")


def summary(status: Status) -> str:
    retries = f", {count(status.retries, 'retry', 'retries')}" if status.retries else ""
    return f"{_counts(status)}, in {count(status.batches, 'batch', 'batches')}{retries}"


def _counts(status: Status) -> str:
    skipped = f", {status.skipped:,} skipped" if status.skipped else ""
    changed = "" if status.changed is None else f", {status.changed:,} changed"
    return f"{count(status.processed, 'row')} scanned{changed}{skipped}"


def rows(status: Status) -> str:
    if not status.total or status.processed > status.total:
        return count(status.processed, "row")
    return f"{status.processed:,} of {count(status.total, 'row')} ({_share(status)})"


def _share(status: Status) -> str:
    """The total is an estimate, so it can be passed, or not reached."""
    if status.state == "done":
        return "100%"
    return f"{min(100 * status.processed // status.total, 100)}%" if status.total else ""


def speed(status: Status) -> list[str]:
    parts = [f"{status.rate:,.{0 if status.rate >= 10 else 1}f} rows/s"] if status.rate else []
    if status.eta:
        parts.append(f"{timedelta(seconds=round(status.eta.total_seconds()))} left")
    return parts


def dry_run(status: Status) -> list[str]:
    lines = [f"{printable(status.note or status.name)}: {_counts(status)}"]
    lines += _some([_change(change) for change in status.preview or ()], "--json")
    if status.failures:
        lines.append(f"{count(max(status.skipped, len(status.failures)), 'row')} would fail:")
        lines += _some([*map(skipped_row, status.failures)], "--json")
    return lines


def skipped_row(row: SkippedRow) -> str:
    return printable(f"{row.key!r}: {row.error}")


def skipped_rows(skipped: Sequence[SkippedRow]) -> list[str]:
    return _some([*map(skipped_row, skipped)], "the skipped command")


def _some(lines: Sequence[str], lister: str) -> list[str]:
    more = [f"and {len(lines) - _LISTED:,} more, which {lister} lists"] * (len(lines) > _LISTED)
    return [f"  {line}" for line in [*lines[:_LISTED], *more]]


def _change(change: Change) -> str:
    def assignment(name: str, value: object) -> str:
        before = change.before or {}
        was = f" (was {short(before[name])})" if name in before else ""
        return f"{name} = {short(value)}{was}"

    row = [] if change.table is None else [change.table, short(change.key)]
    values = ", ".join(assignment(*each) for each in (change.values or {}).items())
    return printable(" ".join([change.action, *row]) + (f": {values}" if values else ""))


def table(statuses: Sequence[Status], width: int) -> Group:
    if not statuses:
        return Group(Text("No migration has started in this database."))
    grid = Table(box=None, pad_edge=False)
    grid.add_column("migration", overflow="fold")
    grid.add_column("state", no_wrap=True)
    for heading in "scanned", "changed", "batches", "retries", "size", "progress":
        grid.add_column(heading, justify="right", no_wrap=True)
    for heading, least_width in ("limited by", 105), ("started", 125):
        if width >= least_width:
            grid.add_column(heading, no_wrap=True)
    for status in statuses:
        counts = status.processed, status.changed, status.batches, status.retries, status.batch_size
        cells = [
            Text(printable(status.name)),
            Text(status.state, style(status)),
            *(Text("" if number is None else f"{number:,}") for number in counts),
            Text(_share(status)),
            Text(printable(status.limiting or "")),
            Text(f"{status.started_at.astimezone():%Y-%m-%d %H:%M}" if status.started_at else ""),
        ]
        grid.add_row(*cells[: len(grid.columns)])
    notes = [Text("\n" + note) for status in statuses for note in _notes(status)]
    return Group(grid, *notes)


def _notes(status: Status) -> list[str]:
    """What does not fit in a row: how a run is getting on, and what went wrong."""
    parts = []
    if status.runner:
        parts += [rows(status), *speed(status)]
    if status.skipped:
        parts.append(f"{count(status.skipped, 'row')} skipped")
    if status.undoable:
        parts.append(f"{count(status.undoable, 'change')} kept for undo")
    if status.runner:
        parts.append(f"run by {status.runner}")
    if status.stopped_by:
        parts.append(f"stopped by {status.stopped_by}")
    if status.waiting_for:
        parts.append(f"waiting for {status.waiting_for}")
    notes = [printable(f"{status.name}: {', '.join(parts)}")] if parts else []
    return [*notes, printable(status.error, keep="\n")] if status.error else notes


def as_json(items: Sequence[Status | SkippedRow]) -> str:
    return json.dumps(plain(items))


def plain(value: Any) -> Any:
    """What strict JSON can hold. A preview may have any of a driver's types."""
    if isinstance(value, Status) and value.eta is not None:
        return plain(dataclasses.replace(value, eta=None)) | {"eta": value.eta.total_seconds()}
    if isinstance(value, Status | Change | ChangeCount | SkippedRow):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, np.ndarray | np.generic | array.array):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes | bytearray | memoryview):
        return value.hex()
    if isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
