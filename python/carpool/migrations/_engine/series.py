"""Migrations one after another, until one of them does not finish."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

from carpool._core.signal import Signal
from carpool.migrations._engine.blocking import within_grace
from carpool.migrations._engine.control import status_of
from carpool.migrations._engine.database import POLL_SECONDS, Database, connected
from carpool.migrations._engine.options import RunOptions
from carpool.migrations._engine.recipe import Recipe
from carpool.migrations._engine.run import Run
from carpool.migrations._engine.runner import Ending, RemoteRunner, Runner
from carpool.migrations._engine.state import load_names
from carpool.migrations._engine.undo import UndoRunner
from carpool.migrations._model.errors import (
    MigrationFailedError,
    MigrationIncompleteError,
    RunCancelled,
    SetupError,
    Stopped,
)
from carpool.migrations._model.status import Status
from carpool.migrations.stores._registry import Address
from carpool.resilience import Retry

# The statuses of those that were not reached are not worth a long wait.
_LAST_LOOK_SECONDS = 5

_log = logging.getLogger("carpool")


async def run_series(
    address: Address, reconnect: Retry, stop: Signal, recipes: Sequence[Recipe], options: RunOptions
) -> list[Status]:
    """Raises `MigrationFailedError` or `MigrationIncompleteError`, with a status for each."""
    async with contextlib.AsyncExitStack() as cleanup:
        if options.max_time is not None:
            reason, loop = Stopped("max_time"), asyncio.get_running_loop()
            cleanup.callback(loop.call_later(options.max_time, stop.abort, reason).cancel)
        try:
            async with within_grace(stop, options.timings.grace):
                store = await cleanup.enter_async_context(connected(address))
                database = Database(store, address, reconnect, stop)
                with database.explained():
                    await database.retrying(lambda: load_names(store))
        except Stopped as error:
            note = f"the run was stopped before {address} had answered"
            unknown = [Status(name=each.name, stopped_by=error.by, note=note) for each in recipes]
            raise MigrationIncompleteError(f"{note}.", unknown) from None
        if options.shards > 1 and store.single_writer:
            raise SetupError("shards do not work on SQLite, which has one writer at a time")
        return await _run_each(database, recipes, options)


async def _run_each(
    database: Database, recipes: Sequence[Recipe], options: RunOptions
) -> list[Status]:
    statuses: list[Status] = []
    stopped: Stopped | None = None
    for place, recipe in enumerate(recipes, 1):
        run = Run(database, recipe, options)
        try:
            status, unfinished = await _run_one(run, stopped)
        except MigrationFailedError as error:
            error.statuses = [*statuses, error.status, *await _look(database, recipes[place:])]
            raise
        statuses.append(status)
        if unfinished:
            subject = f"the undo of {recipe.name}" if options.undo else recipe.name
            advice = _undo_advice(run) if options.undo else _advice(status)
            message = f"{subject} is not finished: it {unfinished}. {advice}"
            statuses += await _look(database, recipes[place:])
            raise MigrationIncompleteError(message, statuses)
        options = replace(options, max_rows=run.rows_left)
        if options.dry_run:
            if status.preview is not None:
                options = replace(options, undone=(*options.undone, recipe.name))
        elif status.stopped_by == "cancel":
            stopped = Stopped("cancel")
        elif run.rows_left == 0:
            stopped = stopped or Stopped("max_rows")
        elif run.stored.paused and place < len(recipes) and not stopped:
            stopped = await _wait_for_resume(database, recipe.name)
            statuses[-1] = status if stopped else replace(status, waiting_for=None)
    return statuses


async def _run_one(run: Run, stopped: Stopped | None) -> Ending:
    runner = RemoteRunner if run.recipe.settings.remote else Runner
    try:
        return await (UndoRunner if run.options.undo else runner)(run, stopped).run()
    except (MigrationFailedError, SetupError) as error:
        if undone := run.options.undone:
            excuse = (
                f"In this dry run, {run.name} ran without the changes of {', '.join(undone)}. "
                "If it needs them, run those for real first."
            )
            error.args = (f"{error}\n{excuse}",)
            if isinstance(error, MigrationFailedError):
                error.status = replace(error.status, error=str(error), note=excuse)
        raise


async def _wait_for_resume(database: Database, name: str) -> Stopped | None:
    """A pause that came too late for its migration holds the series. Returns what ends the wait."""
    _log.info("%s is done, and the migrations after it are waiting for its resume.", name)
    try:
        with database.explained():
            while (stored := await database.load(name)).controls.get("stopped_by") is None:
                if not stored.paused:
                    return None
                await database.wait(POLL_SECONDS)
    except RunCancelled as error:
        return error if isinstance(error, Stopped) else Stopped("signal")
    return Stopped("cancel")


def _advice(status: Status) -> str:
    if status.state == "paused":
        return "It is paused, so resume it as well as running it again."
    if status.state != "partial":
        return "Run again to go on."
    return (
        "List them with skipped() or `carpool skipped`. Mend them and run again, or finish "
        "without those that are listed with accept_skipped=True (--accept-skipped)."
    )


def _undo_advice(run: Run) -> str:
    if not (run.stored.undoing and run.stored.scanned):
        return "Undo again to go on."
    return (
        "List them with skipped() or `carpool skipped`, and see their old values with diff. Undo "
        "again to try them once more, or leave them with accept_skipped=True (--accept-skipped)."
    )


async def _look(database: Database, recipes: Sequence[Recipe]) -> list[Status]:
    statuses = [Status(name=recipe.name) for recipe in recipes]
    with contextlib.suppress(Exception):
        async with asyncio.timeout(_LAST_LOOK_SECONDS):
            for place, recipe in enumerate(recipes):
                statuses[place] = await status_of(database.hurried(), recipe.name, recipe)
    return statuses
