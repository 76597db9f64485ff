"""One migration's progress: a bar on a terminal, and a plain line now and then elsewhere."""

import time
from datetime import timedelta
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from carpool.cli._terminal import count, printable, say
from carpool.migrations import Status

_SECONDS_BETWEEN_LINES = 5


class Display:
    def __init__(self, console: Console, name: str) -> None:
        self._console, self._name = console, printable(name)
        self.total: int | None = None
        self._status: Status | None = None
        self._first: tuple[float, int] | None = None
        self._rate = self._next_line = 0.0
        self._live = Live(
            console=console, transient=True, refresh_per_second=10, get_renderable=self._render
        )

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

    def update(self, status: Status) -> None:
        now = time.monotonic()
        # From the first batch on, so that neither earlier runs nor a wait for the lease count.
        since, before = self._first = self._first or (now, status.processed)
        self._rate = (status.processed - before) / (now - since) if now > since else 0.0
        self._status = status
        if not self._console.is_interactive and now >= self._next_line:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            say(self._console, f"{self._name}: {self._rows(status)}, {self._pace(status)}")

    def _rows(self, status: Status) -> str:
        if not self.total or status.processed > self.total:
            return count(status.processed, "row")
        share = 100 * status.processed // self.total
        return f"{status.processed:,} of {count(self.total, 'row')} ({share}%)"

    def _pace(self, status: Status) -> str:
        parts = [f"{self._rate:,.0f} rows/s"] if self._rate else []
        if self._rate and (left := (self.total or 0) - status.processed) > 0:
            parts.append(f"{timedelta(seconds=round(left / self._rate))} left")
        parts.append(f"batch size {status.batch_size or 0:,}")
        if status.limiting is not None:
            parts.append(f"limited by {printable(status.limiting)}")
        return ", ".join(parts)

    def _render(self) -> Group:
        status = self._status
        line = Table.grid(padding=(0, 1), expand=True)
        line.add_column(no_wrap=True, max_width=self._console.width // 3)
        line.add_column(ratio=1)
        line.add_column(no_wrap=True)
        line.add_row(
            Text(self._name, "bold"),
            ProgressBar(self.total or None, status.processed if status else 0),
            Text(self._rows(status) if status else "starting"),
        )
        return Group(line, Text(self._pace(status) if status else "", "dim"))
