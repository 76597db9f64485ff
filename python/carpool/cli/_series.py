"""`carpool run`: migrations one after another, with what becomes of each said as it happens."""

import asyncio
import contextlib
import logging
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

from rich.console import Console

from carpool import MigrationFailedError, MigrationIncompleteError, Signal
from carpool.cli import _report
from carpool.cli._loading import own_frames
from carpool.cli._progress import Display
from carpool.cli._terminal import Exit, console, count, printable, say
from carpool.migrations import Migrations, Status
from carpool.migrations._model.errors import SetupError, UnreachableError, missing_extra

# The bar does without a total rather than keep the migration, or a SQLite writer, waiting.
_COUNTING_SECONDS = 2
_CONNECT_SECONDS = 10


async def run_shown(migrations: Migrations, name: str, out: Console, **options: Any) -> Status:
    """Run one migration under a progress display."""
    counted = False

    async def on_batch(status: Status) -> None:
        nonlocal counted
        if not counted and status.state == "running":
            counted = True
            with contextlib.suppress(Exception):
                async with asyncio.timeout(_COUNTING_SECONDS):
                    display.total = await migrations._estimate(name)
        display.update(status)

    with Display(out, name) as display:
        (status,) = await migrations.run(name, on_batch=on_batch, **options)
    return status


async def run_series(
    migrations: Migrations, names: Sequence[str], **options: Any
) -> tuple[list[Status], Exit]:
    out, errors = console(sys.stdout), console(sys.stderr)
    statuses = await migrations.status(*names)
    again = options["reset"] or options["cursor"] is not None
    with _stopped_by_signals(out) as stop, _logging_to(out) as logged:
        for place, name in enumerate(names):
            label = printable(name)
            if statuses[place].state == "done" and not again:
                say(out, f"{label}: already done")
                continue
            try:
                status = await run_shown(migrations, name, out, signal=stop, **options)
            except MigrationFailedError as error:
                statuses[place] = error.status
                say(errors, _traceback(error.__cause__) + str(error))
                return statuses, Exit.FAILED
            except MigrationIncompleteError as error:
                (status,) = statuses[place : place + 1] = error.statuses
                say(out, f"{label}: {status.state}, {_report.summary(status)}", "yellow")
                say(errors, str(error))
                return statuses, Exit.NOT_FINISHED
            except SetupError as error:
                say(errors, f"carpool: {error}")
                return statuses, Exit.of(error)
            except SystemExit as error:
                # Passing its status on could tell a deploy script that all is done.
                statuses[place : place + 1] = await migrations.status(name)
                say(errors, f"{_traceback(error)}{label} is not finished: it raised {error!r}")
                return statuses, Exit.FAILED
            statuses[place] = status
            if status.preview is None:
                say(out, f"{label}: done, {_report.summary(status)}", "green")
            elif status.note not in logged:
                scanned = count(status.processed, "row")
                say(out, f"{status.note}: {scanned} scanned, {status.changed:,} changed")
                for line in _report.preview(status.preview):
                    say(out, line)
    return statuses, Exit.DONE


def _traceback(cause: BaseException | None) -> str:
    """Where the user's function raised. The message that follows says what."""
    frames = [] if cause is None else own_frames(cause)
    lines = ["Traceback (most recent call last):\n", *traceback.format_list(frames)]
    notes = [f"{note}\n" for note in getattr(cause, "__notes__", ())]
    return "".join((lines if frames else []) + notes)


@contextlib.contextmanager
def _stopped_by_signals(out: Console) -> Iterator[Signal]:
    """The first Ctrl-C or SIGTERM stops at a batch boundary, and a Ctrl-C after that at once."""
    loop, stop = asyncio.get_running_loop(), Signal()

    def announce() -> None:
        if not stop.aborted:
            stop.abort()
            say(out, "Stopping after this batch. Press Ctrl-C to roll it back.")

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        loop.call_soon_threadsafe(announce)

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Notices(logging.Handler):
    """Says what the run is waiting for."""

    def __init__(self, out: Console) -> None:
        super().__init__()
        self._out = out
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        self.said.add(message := record.getMessage())
        say(self._out, message, "yellow")


@contextlib.contextmanager
def _logging_to(out: Console) -> Iterator[set[str]]:
    logger, notices = logging.getLogger("carpool"), _Notices(out)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(notices)
    try:
        yield notices.said
    finally:
        logger.removeHandler(notices)


@contextlib.contextmanager
def cluster(address: str) -> Iterator[tuple[Executor, int]]:
    """The executor of a Dask cluster, and how many workers that has."""
    try:
        from distributed import Client
        from distributed.comm.addressing import resolve_address
    except ImportError as error:
        raise missing_extra("dask", "--scheduler") from error
    connect: Any = Client
    try:
        # Given an address that it cannot read, a client takes 20 s to clean up after itself.
        resolve_address(address := address.strip())
        client = connect(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        kind = UnreachableError if isinstance(error, OSError) else SetupError
        raise kind(f"cannot connect to the Dask scheduler at {address}: {error}") from None
    with client:
        yield client.get_executor(), len(client.nthreads())
