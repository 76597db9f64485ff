"""A run's progress: a bar on a terminal, and a plain line now and then elsewhere."""

import time
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from carpool.cli import _report
from carpool.cli._terminal import Terminal, printable
from carpool.migrations import Status

_SECONDS_BETWEEN_LINES = 5


class Display:
    def __init__(self, terminal: Terminal, name: str) -> None:
        self._terminal, self._status = terminal, Status(name=name)
        self._next_line = 0.0
        self._live = Live(
            console=terminal.out, transient=True, refresh_per_second=10, get_renderable=self._render
        )

    def __enter__(self) -> Self:
        if self._terminal.out.is_interactive:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

    def begin(self, status: Status) -> None:
        self._status, self._next_line = status, 0

    def update(self, status: Status) -> None:
        if status.name != self._status.name:
            self._next_line = 0
        self._status = status
        if not self._terminal.out.is_interactive and (now := time.monotonic()) >= self._next_line:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            self._terminal.say(f"{printable(status.name)}: {_report.rows(status)}, {_pace(status)}")

    def _render(self) -> Group:
        status = self._status
        line = Table.grid(padding=(0, 1), expand=True)
        line.add_column(no_wrap=True, max_width=self._terminal.out.width // 3)
        line.add_column(ratio=1)
        line.add_column(no_wrap=True)
        line.add_row(
            Text(printable(status.name), "bold"),
            ProgressBar(status.total or None, status.processed),
            Text(_report.rows(status) if status.batches else "starting"),
        )
        return Group(line, Text(_pace(status) if status.batches else "", "dim"))


def _pace(status: Status) -> str:
    parts = [f"batch size {status.batch_size or 0:,}"]
    if status.limiting is not None:
        parts.append(f"limited by {printable(status.limiting)}")
    return ", ".join([*parts, *_report.speed(status)])
