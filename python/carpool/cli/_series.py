"""`carpool run`: migrations one after another, with what becomes of each said as it happens."""

import asyncio
import contextlib
import itertools
import logging
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any

from carpool import Signal
from carpool.cli import _report
from carpool.cli._choosing import to_run
from carpool.cli._frames import own_traceback
from carpool.cli._progress import Display
from carpool.cli._terminal import Exit, Terminal, printable, stdout_to_stderr
from carpool.migrations import (
    MigrationFailedError,
    MigrationIncompleteError,
    Migrations,
    SetupError,
    Status,
)


def run_command(
    found: Sequence[Migrations], names: Sequence[str] | None, *, as_json: bool, **options: Any
) -> Exit:
    """Run the named migrations, or all. `options` are those of `Migrations.run`."""
    if options.get("reset") and not names:
        raise SetupError("--reset needs the names of the migrations to start over")
    if not (chosen := to_run(found, names or ())):
        raise SetupError("there is no migration to run")
    if options.get("cursor") is not None and len(chosen) != 1:
        raise SetupError("--cursor belongs to one migration, so name exactly one")
    with stdout_to_stderr(as_json), asyncio.Runner() as runner:
        series = _Series(Terminal(found), chosen, options)
        try:
            outcome = runner.run(series.run())
        finally:
            # Closing waits for the loop's executor, where a cancelled `to_thread` may still block.
            runner.get_loop().set_default_executor(ThreadPoolExecutor())
    if as_json and series.statuses:
        print(_report.as_json(list(series.statuses.values())))
    return outcome


class _Series:
    def __init__(
        self, terminal: Terminal, chosen: list[tuple[Migrations, str]], options: dict[str, Any]
    ) -> None:
        self._terminal, self._options = terminal, options
        self._groups = [
            (migrations, [name for _, name in group])
            for migrations, group in itertools.groupby(chosen, itemgetter(0))
        ]
        self._modules = {migrations.definitions[name].__module__ for migrations, name in chosen}
        self._started = time.monotonic()
        self.statuses: dict[tuple[Migrations, str], Status] = {}

    async def run(self) -> Exit:
        try:
            for migrations, names in self._groups:
                self._keep(migrations, await migrations.status(*names))
            with _stopped_by_signals(self._terminal) as stop, _logging_to(self._terminal) as logged:
                for migrations, names in self._calls():
                    if outcome := await self._call(migrations, names, stop, logged):
                        return outcome
        except SetupError as error:
            return self._terminal.refuse(error)
        return Exit.DONE

    def _calls(self) -> list[tuple[Migrations, list[str]]]:
        """One at a time, except that a dry run must know whose changes it is running without."""
        if self._options.get("dry_run"):
            return self._groups
        return [(migrations, [name]) for migrations, names in self._groups for name in names]

    async def _call(
        self, migrations: Migrations, names: list[str], stop: Signal, logged: set[str]
    ) -> Exit:
        outcome, complaint = Exit.DONE, ""
        try:
            with Display(self._terminal, names[0]) as display:
                statuses = await migrations.run(
                    *names, signal=stop, on_batch=display.update, **self._remaining_options()
                )
        except MigrationFailedError as error:
            statuses, outcome = error.statuses, Exit.FAILED
            complaint = own_traceback(error.__cause__, self._modules) + str(error)
        except MigrationIncompleteError as error:
            statuses, outcome, complaint = error.statuses, Exit.NOT_FINISHED, str(error)
        except SystemExit as error:
            # Passing its status on could tell a deploy script that all is done.
            statuses, outcome = await migrations.status(*names), Exit.FAILED
            label = " or ".join(map(printable, names))
            complaint = own_traceback(error, self._modules)
            complaint += f"{label} is not finished: it raised {error!r}"
        if not outcome and any(status.failures for status in statuses):
            outcome = Exit.FAILED
        for status in statuses:
            await self._tell(migrations, status, logged)
        self._keep(migrations, statuses)
        if complaint:
            self._terminal.complain(complaint)
        return outcome

    def _remaining_options(self) -> dict[str, Any]:
        """`max_time` is for the whole series."""
        if (max_time := self._options.get("max_time")) is None:
            return self._options
        left = max_time - (time.monotonic() - self._started)
        return self._options | {"max_time": max(left, 0)}

    def _keep(self, migrations: Migrations, statuses: Sequence[Status]) -> None:
        self.statuses |= {(migrations, status.name): status for status in statuses}

    async def _tell(self, migrations: Migrations, status: Status, logged: set[str]) -> None:
        say, label = self._terminal.say, printable(status.name)
        if status.preview is not None:
            if status.note not in logged:
                say("\n".join(_report.dry_run(status)))
        elif status.state == "done" and status == self.statuses[migrations, status.name]:
            say(f"{label}: already done")
        elif status.state != "failed" and not self._options.get("dry_run"):
            say(f"{label}: {status.state}, {_report.summary(status)}", _report.style(status))
            if status.state == "partial":
                say("\n".join(_report.skipped_rows(await migrations.skipped(status.name))))


@contextlib.contextmanager
def _stopped_by_signals(terminal: Terminal) -> Iterator[Signal]:
    """The first Ctrl-C or SIGTERM stops at a batch boundary, and a Ctrl-C after that at once."""
    loop, stop = asyncio.get_running_loop(), Signal()

    def announce() -> None:
        if not stop.aborted:
            terminal.say("Stopping after this batch. Press Ctrl-C to roll it back.")
            stop.abort()

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        loop.call_soon_threadsafe(announce)

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                restore.callback(signal.signal, number, signal.signal(number, handle))
        yield stop


class _Notices(logging.Handler):
    """Says what the run is waiting for."""

    def __init__(self, terminal: Terminal) -> None:
        super().__init__()
        self._terminal = terminal
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        self.said.add(message := record.getMessage())
        self._terminal.say(message, "yellow")


@contextlib.contextmanager
def _logging_to(terminal: Terminal) -> Iterator[set[str]]:
    logger, notices = logging.getLogger("carpool"), _Notices(terminal)
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(notices)
    try:
        yield notices.said
    finally:
        logger.removeHandler(notices)
        logger.setLevel(level)
        logger.propagate = propagate
