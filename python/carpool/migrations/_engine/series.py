"""Migrations one after another, until one of them does not finish."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace

from carpool._core.signal import Signal
from carpool.migrations._engine.control import status_of
from carpool.migrations._engine.options import RunOptions
from carpool.migrations._engine.recipe import Recipe
from carpool.migrations._engine.remote import RemoteRunner
from carpool.migrations._engine.runner import Ending, Runner
from carpool.migrations._engine.session import Session, connected
from carpool.migrations._engine.state import load_names
from carpool.migrations._engine.stopping import within_grace
from carpool.migrations._model.errors import (
    MigrationFailedError,
    MigrationIncompleteError,
    RunCancelled,
    SetupError,
)
from carpool.migrations._model.status import Status
from carpool.migrations.stores._registry import Address
from carpool.resilience import Retry

# The statuses of those that were not reached are not worth a long wait.
_LAST_LOOK_SECONDS = 5


async def run_series(
    address: Address, reconnect: Retry, stop: Signal, recipes: Sequence[Recipe], options: RunOptions
) -> list[Status]:
    """Raises `MigrationFailedError` or `MigrationIncompleteError`, with a status for each."""
    async with contextlib.AsyncExitStack() as cleanup:
        if options.max_time is not None:
            reason, loop = RunCancelled("reached max_time"), asyncio.get_running_loop()
            cleanup.callback(loop.call_later(options.max_time, stop.abort, reason).cancel)
        try:
            async with within_grace(stop):
                store = await cleanup.enter_async_context(connected(address))
                session = Session(store, address, reconnect, stop)
                with session.explained():
                    await session.retrying(lambda: load_names(store))
        except RunCancelled:
            note = f"the run was stopped before {address} had answered"
            unknown = [Status(name=recipe.name, note=note) for recipe in recipes]
            raise MigrationIncompleteError(f"{note}.", unknown) from None
        if options.shards > 1 and store.single_writer:
            raise SetupError("shards do not work on SQLite, which has one writer at a time")
        return await _run_each(session, recipes, options)


async def _run_each(
    session: Session, recipes: Sequence[Recipe], options: RunOptions
) -> list[Status]:
    statuses: list[Status] = []
    for place, recipe in enumerate(recipes, 1):
        try:
            status, unfinished = await _run_one(session, recipe, options, statuses)
        except MigrationFailedError as error:
            error.statuses = [*statuses, error.status, *await _look(session, recipes[place:])]
            raise
        statuses.append(status)
        if unfinished:
            message = f"{recipe.name} is not finished: it {unfinished}. {_advice(status)}"
            statuses += await _look(session, recipes[place:])
            raise MigrationIncompleteError(message, statuses)
    return statuses


async def _run_one(
    session: Session, recipe: Recipe, options: RunOptions, earlier: Sequence[Status]
) -> Ending:
    # Only a dry run leaves a preview.
    undone = tuple(status.name for status in earlier if status.preview is not None)
    runner = RemoteRunner if recipe.settings.remote else Runner
    try:
        return await runner(session, recipe, replace(options, undone=undone)).run()
    except (MigrationFailedError, SetupError) as error:
        if undone:
            excuse = (
                f"In this dry run, {recipe.name} ran without the changes of {', '.join(undone)}. "
                "If it needs them, run those for real first."
            )
            error.args = (f"{error}\n{excuse}",)
            if isinstance(error, MigrationFailedError):
                error.status = replace(error.status, error=str(error), note=excuse)
        raise


def _advice(status: Status) -> str:
    if status.state != "partial":
        return "Run again to go on."
    return (
        "List them with skipped() or `carpool skipped`. Mend them and run again, or finish "
        "without them with accept_skipped=True (--accept-skipped)."
    )


async def _look(session: Session, recipes: Sequence[Recipe]) -> list[Status]:
    statuses = [Status(name=recipe.name) for recipe in recipes]
    with contextlib.suppress(Exception):
        async with asyncio.timeout(_LAST_LOOK_SECONDS):
            for place, recipe in enumerate(recipes):
                statuses[place] = await status_of(session.hurried(), recipe.name, recipe)
    return statuses
