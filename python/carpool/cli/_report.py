"""Statuses as lines, a table or JSON."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from datetime import date, time
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from carpool.cli._terminal import count, printable, without_passwords
from carpool.migrations import Change, Status
from carpool.migrations._model.errors import shown

_STYLES = {
    "done": "green",
    "running": "cyan",
    "failed": "red",
    "cancelled": "yellow",
    "interrupted": "yellow",
}
_PREVIEWED = 20


def summary(status: Status) -> str:
    retries = f", {count(status.retries, 'retry', 'retries')}" if status.retries else ""
    return (
        f"{count(status.processed, 'row')} scanned, {status.changed:,} changed, "
        f"in {count(status.batches, 'batch', 'batches')}{retries}"
    )


def preview(changes: Sequence[Change]) -> list[str]:
    lines = [f"  {_change(change)}" for change in changes[:_PREVIEWED]]
    if (more := len(changes) - _PREVIEWED) > 0:
        lines.append(f"  and {more:,} more, which --json lists")
    return lines


def _change(change: Change) -> str:
    row = [] if change.table is None else [change.table, shown(change.key)]
    values = ", ".join(f"{name} = {shown(value)}" for name, value in (change.values or {}).items())
    return printable(" ".join([change.action, *row]) + (f": {values}" if values else ""))


def table(statuses: Sequence[Status], width: int) -> Group:
    if not statuses:
        return Group(Text("No migration has started in this database."))
    grid = Table(box=None, pad_edge=False)
    grid.add_column("migration", overflow="fold")
    grid.add_column("state", no_wrap=True)
    for heading in "scanned", "changed", "batches", "retries", "size":
        grid.add_column(heading, justify="right", no_wrap=True)
    for heading, least_width in ("limited by", 95), ("started", 115):
        if width >= least_width:
            grid.add_column(heading, no_wrap=True)
    for status in statuses:
        counts = status.processed, status.changed, status.batches, status.retries, status.batch_size
        cells = [
            Text(printable(status.name)),
            Text(status.state, _STYLES.get(status.state, "")),
            *(Text("" if number is None else f"{number:,}") for number in counts),
            Text(printable(status.limiting or "")),
            Text(f"{status.started_at.astimezone():%Y-%m-%d %H:%M}" if status.started_at else ""),
        ]
        grid.add_row(*cells[: len(grid.columns)])
    errors = [Text("\n" + printable(each.error, keep="\n")) for each in statuses if each.error]
    return Group(grid, *errors)


def as_json(statuses: Sequence[Status]) -> str:
    return json.dumps(_plain(statuses))


def _plain(value: Any) -> Any:
    """What strict JSON can hold. A preview may have any of a driver's types."""
    if isinstance(value, Status | Change):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes | bytearray | memoryview):
        return value.hex()
    if isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return without_passwords(str(value))
