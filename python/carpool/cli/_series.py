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
    observe_progress,
)


def run_command(
    found: Sequence[Migrations], names: Sequence[str] | None, *, as_json: bool, **options: Any
) -> Exit:
    """Run the named migrations, or all. `options` are those of `Migrations.run`."""
    chosen = chosen_to_run(found, names, options)
    with stdout_to_stderr(as_json), asyncio.Runner() as runner:
        series = _Series(Terminal(found), chosen, options)
        if options.get("max_rows") and len(series.groups) > 1:
            raise SetupError("--max-rows needs migrations of one Migrations object, so name them")
        try:
            outcome = runner.run(series.run())
            if as_json:
                runner.run(series.look_up_the_rest())
        finally:
            # Closing waits for the loop's executor, where a cancelled `to_thread` may still block.
            runner.get_loop().set_default_executor(ThreadPoolExecutor())
    if as_json and (statuses := series.statuses()):
        print(_report.as_json(statuses))
    return outcome


def chosen_to_run(
    found: Sequence[Migrations], names: Sequence[str] | None, options: dict[str, Any]
) -> list[tuple[Migrations, str]]:
    if options.get("reset") and not names:
        raise SetupError("--reset needs the names of the migrations to start over")
    if options.get("accept_edit") and not names:
        raise SetupError("--accept-edit needs the names of the migrations whose edits are right")
    if not (chosen := to_run(found, names or ())):
        raise SetupError("there is no migration to run")
    if options.get("cursor") is not None and len(chosen) != 1:
        raise SetupError("--cursor belongs to one migration, so name exactly one")
    return chosen


class _Series:
    """Each `Migrations` object runs its part in one call, and so on one connection."""

    def __init__(
        self, terminal: Terminal, chosen: list[tuple[Migrations, str]], options: dict[str, Any]
    ) -> None:
        self._terminal, self._options = terminal, options
        self.groups = [
            (migrations, [name for _, name in group])
            for migrations, group in itertools.groupby(chosen, itemgetter(0))
        ]
        self._modules = {migrations.definitions[name].__module__ for migrations, name in chosen}
        self._started = time.monotonic()
        self._statuses: list[list[Status]] = []  # for each group that has ended

    def statuses(self) -> list[Status]:
        return list(itertools.chain.from_iterable(self._statuses))

    async def look_up_the_rest(self) -> None:
        with contextlib.suppress(SetupError):
            for migrations, names in self.groups[len(self._statuses) :]:
                self._statuses.append(await migrations.status(*names))

    async def run(self) -> Exit:
        try:
            with stopped_by_signals(self._terminal) as stop, logging_to(self._terminal) as logged:
                for migrations, names in self.groups:
                    if self._statuses and (holder := self._held_back_by()):
                        self._terminal.complain(f"{names[0]} was not begun, since {holder}.")
                        return Exit.NOT_FINISHED
                    if outcome := await self._call(migrations, names, stop, logged):
                        return outcome
        except SetupError as error:
            return self._terminal.refuse(error)
        return Exit.DONE

    def _held_back_by(self) -> str | None:
        """A request that came too late for its own migration still holds for those after it."""
        for status in () if self._options.get("dry_run") else self._statuses[-1]:
            if status.stopped_by or status.waiting_for:
                return f"{status.name} {'was cancelled' if status.stopped_by else 'is paused'}"
        return None

    async def _call(
        self, migrations: Migrations, names: list[str], stop: Signal, logged: set[str]
    ) -> Exit:
        outcome, complaint = Exit.DONE, ""
        display = Display(self._terminal, names[0])
        teller, is_dry = _Teller(self._terminal, display, names), self._options.get("dry_run")
        try:
            with display, teller.observing():
                on_batch = display.update if is_dry else None
                statuses = await migrations.run(
                    *names, signal=stop, on_batch=on_batch, **self._remaining_options()
                )
        except MigrationFailedError as error:
            statuses, outcome = error.statuses, Exit.FAILED
            complaint = own_traceback(error.__cause__, self._modules) + str(error)
        except MigrationIncompleteError as error:
            statuses, outcome, complaint = error.statuses, Exit.NOT_FINISHED, str(error)
        except SystemExit as error:
            # Passing its status on could tell a deploy script that all is done.
            statuses, outcome = await migrations.status(*names), Exit.FAILED
            label = printable(teller.current or " or ".join(names))
            complaint = own_traceback(error, self._modules)
            complaint += f"{label} is not finished: it raised {error!r}"
        if not outcome and any(status.failures for status in statuses):
            outcome = Exit.FAILED
        self._statuses.append(statuses)
        if is_dry:
            teller.tell_dry_runs(statuses, logged)
        elif (last := teller.tell_the_rest(statuses)) and last.state == "partial":
            self._terminal.say("\n".join(_report.skipped_rows(await migrations.skipped(last.name))))
        if complaint:
            self._terminal.complain(complaint)
        return outcome

    def _remaining_options(self) -> dict[str, Any]:
        """`max_time` is for the whole series."""
        if (max_time := self._options.get("max_time")) is None:
            return self._options
        left = max_time - (time.monotonic() - self._started)
        return self._options | {"max_time": max(left, 0)}


class _Teller:
    """Says what becomes of each migration of one call. One that never starts was done already."""

    def __init__(self, terminal: Terminal, display: Display, names: Sequence[str]) -> None:
        self._say, self._display, self._names = terminal.say, display, names
        self._places = {name: place for place, name in enumerate(names)}
        self._told = self._batches = 0
        self.current: str | None = None

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        remove = observe_progress(self._observe)
        try:
            yield
        finally:
            remove()

    def _observe(self, status: Status) -> None:
        if (place := self._places.get(status.name, -1)) < self._told:
            return
        if status.name != self.current:
            self._tell_done_already(place)
            self.current = status.name
            self._display.begin(status)
        elif status.batches > self._batches:
            self._display.update(status)
        self._batches = status.batches
        if status.state == "done":
            self._tell(status)

    def tell_the_rest(self, statuses: Sequence[Status]) -> Status | None:
        """Returns the one at which the series ended, if it did so early."""
        for place, status in enumerate(statuses):
            if place >= self._told and (status.state != "done" or status.name == self.current):
                self._tell_done_already(place)
                if status.state != "failed":
                    self._tell(status)
                if status.state != "done":
                    return status
        self._tell_done_already(len(statuses))
        return None

    def tell_dry_runs(self, statuses: Sequence[Status], logged: set[str]) -> None:
        for status in statuses:
            if status.preview is None:
                if status.state == "done":
                    self._say(f"{printable(status.name)}: already done")
            elif status.note not in logged:
                self._say("\n".join(_report.dry_run(status)))

    def _tell_done_already(self, end: int) -> None:
        if names := self._names[self._told : end]:
            self._say("\n".join(f"{printable(name)}: already done" for name in names))
        self._told = end

    def _tell(self, status: Status) -> None:
        line = f"{printable(status.name)}: {status.state}, {_report.summary(status)}"
        self._say(line, _report.style(status))
        self._told += 1


@contextlib.contextmanager
def stopped_by_signals(terminal: Terminal) -> Iterator[Signal]:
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
def logging_to(terminal: Terminal) -> Iterator[set[str]]:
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
