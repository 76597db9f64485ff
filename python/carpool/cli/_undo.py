"""`carpool diff` and `carpool undo`."""

import asyncio
import itertools
import json
from collections.abc import Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from carpool.cli import _report
from carpool.cli._progress import Display
from carpool.cli._series import logging_to, stopped_by_signals
from carpool.cli._terminal import Exit, Terminal, count, printable, stdout_to_stderr
from carpool.migrations import (
    Change,
    ChangeCount,
    MigrationFailedError,
    MigrationIncompleteError,
    Migrations,
    Status,
)

_PAST = {"patch": "patched", "insert": "inserted", "delete": "deleted"}


def diff_command(owners: Sequence[Migrations], name: str, limit: int, *, as_json: bool) -> None:
    changes = [change for each in owners for change in each.diff_sync(name, limit=limit)]
    counts = [counted for each in owners for counted in each.diff_counts_sync(name)]
    terminal = Terminal(owners)
    if as_json:
        print(json.dumps(_report.plain({"changes": changes, "counts": counts})))
    elif not changes:
        terminal.say(f"{printable(name)} keeps no old values")
    else:
        terminal.out.print(_table(changes))
        if more := max(sum(each.count for each in counts if each.column is None) - len(changes), 0):
            terminal.say(f"and {more:,} more, which --limit lists")
        terminal.say("\n" + "\n".join(_counts(counts)))


def _table(changes: Sequence[Change]) -> Table:
    """A line for each column of a patch, and for each whole row."""
    grid = Table(box=None, pad_edge=False)
    for heading in "table", "key", "column", "old", "new":
        grid.add_column(heading, overflow="fold")
    for change in changes:
        old, new = change.before or {}, change.values or {}
        lines = [(f"({_PAST[change.action]})", _row(old), _row(new))]
        if change.action == "patch":
            lines = [(name, _value(old, name), _value(new, name)) for name in old | new]
        for column, was, now in lines:
            cells = change.table or "", _report.short(change.key), column
            grid.add_row(
                *(Text(printable(cell)) for cell in cells),
                Text(printable(was), "red"),
                Text(printable(now), "green"),
            )
    return grid


def _value(row: dict[str, Any], name: str) -> str:
    return _report.short(row[name]) if name in row else ""


def _row(row: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {_value(row, name)}" for name in row)


def _counts(counts: Sequence[ChangeCount]) -> list[str]:
    lines = []
    for (table, action), group in itertools.groupby(counts, lambda c: (c.table, c.action)):
        rows, *columns = group
        each = ", ".join(f"{counted.column} {counted.count:,}" for counted in columns)
        line = f"{table}: {count(rows.count, 'row')} {_PAST[action]}"
        lines.append(printable(f"{line} ({each})" if each else line))
    return lines


def undo_command(owners: Sequence[Migrations], name: str, *, as_json: bool, **options: Any) -> Exit:
    """`options` are those of `Migrations.undo`."""
    statuses, outcome = [], Exit.DONE
    with stdout_to_stderr(as_json):
        terminal = Terminal(owners)
        for migrations in owners:
            status, outcome = asyncio.run(_undo(terminal, migrations, name, options))
            statuses.append(status)
            if outcome:
                break
    if as_json:
        print(_report.as_json(statuses))
    return outcome


async def _undo(
    terminal: Terminal, migrations: Migrations, name: str, options: dict[str, Any]
) -> tuple[Status, Exit]:
    (before,) = await migrations.status(name)
    restored = 0

    def on_batch(status: Status) -> None:
        nonlocal restored
        restored = before.undoable - status.undoable
        display.update(status)

    try:
        with (
            stopped_by_signals(terminal) as stop,
            logging_to(terminal),
            Display(terminal, name) as display,
        ):
            status = await migrations.undo(name, signal=stop, on_batch=on_batch, **options)
    except MigrationFailedError as error:
        terminal.complain(str(error))
        return error.status, Exit.FAILED
    except MigrationIncompleteError as error:
        (status,) = error.statuses
        summary = f"{count(restored, 'change')} taken back, {status.undoable:,} left"
        lines = (
            _report.skipped_rows(await migrations.skipped(name))
            if status.state == "undoing"
            else []
        )
        terminal.say("\n".join([f"{printable(name)}: {status.state}, {summary}", *lines]), "yellow")
        terminal.complain(str(error))
        return status, Exit.NOT_FINISHED
    given_up = before.undoable - restored
    summary = f"{count(restored, 'change')} taken back" + f", {given_up:,} left" * (given_up > 0)
    terminal.say(f"{printable(name)}: undone, {summary}. It is now not started.", "green")
    return status, Exit.DONE
