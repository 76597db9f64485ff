"""Asking after a migration, and steering its run, from any process."""

from dataclasses import replace

from carpool.migrations._engine.database import Database
from carpool.migrations._engine.lease import change_if_unchanged
from carpool.migrations._engine.recipe import Recipe
from carpool.migrations._engine.start import compare_finished, refuse_losing_old_values
from carpool.migrations._engine.state import set_controls
from carpool.migrations._kinds.protocol import RemoteKind
from carpool.migrations._model.errors import SetupError, UnreachableError
from carpool.migrations._model.state import CANCEL_ASKED, STATE_FIELDS, Record
from carpool.migrations._model.status import Status
from carpool.migrations._model.stored import Stored
from carpool.migrations.stores._protocol import ErrorClass


async def status_of(database: Database, name: str, recipe: Recipe | None) -> Status:
    """`recipe` is None for a migration that is only stored."""
    stored = await database.load(name)
    if recipe is not None and recipe.settings.remote:
        return await _remote_status(database, recipe, stored.status())
    if stored.is_remote:
        note = "this is as of its last run from here. Only its definition can ask its own system"
        return replace(stored.status(), note=note)
    return stored.status()


async def trusted_status(database: Database, name: str, recipe: Recipe | None) -> Status:
    """Like `status_of`, but raises `SetupError` rather than give a `done` that may be false."""
    stored = await database.load(name)
    if recipe is None and stored.is_remote:
        raise SetupError(
            f"{name} keeps its progress in another system, which only its definition can ask. "
            "Define it here, or pass the file that does (--file)."
        )
    if recipe is not None and recipe.settings.remote:
        return await _remote_status(database, recipe, stored.status())
    if recipe is not None and stored.done:
        found = await compare_finished(database, recipe, stored)
        if found.edits:  # and so it is recurring
            note = f"in its last round it {found.edits[0]}"
            return Status(name=name, note=note)
        if found.unverified:
            note = "its verify was given after it had finished. Run it again to have that checked"
            return replace(stored.status(), state="partial", finished_at=None, note=note)
    return stored.status()


async def _remote_status(database: Database, recipe: Recipe, stored: Status) -> Status:
    """Outside a run, nobody waits long for a system that is down."""
    kind = recipe.kind()
    assert isinstance(kind, RemoteKind)
    try:
        return await replace(database.hurried(), kind=kind).retrying(lambda: kind.status(stored))
    except Exception as error:
        if kind.classify(error) is ErrorClass.RECONNECT:
            raise UnreachableError(str(error)) from None
        raise
    finally:
        await kind.close()


async def recurring_names(database: Database) -> set[str]:
    records = await database.retrying(lambda: database.store.load("controls", recurring=1))
    return {record["name"] for record in records}


async def cancel(database: Database, name: str) -> Status:
    """A status that says `running` is returned only if that run is sure to get the request."""
    while True:
        stored = await database.load(name)
        if not _token(stored) or await _tell_runner(database, stored, {"cancelled": CANCEL_ASKED}):
            break
    if stored.done and stored.paused:  # its series may be waiting, with no lease
        await database.write(lambda: set_controls(database.store, name, stopped_by="cancel"))
    return stored.status()


async def pause(database: Database, name: str, recipe: Recipe | None) -> None:
    """The pause is stored first, so a run either reads it as it starts or is told to."""
    stored = await database.load(name)
    if stored.leased and stored.record and stored.record["format_version"] == 1:
        raise SetupError(
            f"{name} is being run by an older release of carpool, which cannot pause. "
            "Cancel it, and run it again with this release."
        )
    recurs = stored.controls.get("recurring") if recipe is None else recipe.settings.recurring
    if stored.done and not (recurs or stored.leased):
        return
    await database.retrying(database.store.create_state)
    await database.write(lambda: set_controls(database.store, name, paused=1))
    was_paused, stored = stored.paused, await database.load(name)
    if not await _tell_runner(database, stored, {"state": "paused"}):
        stored = await database.load(name)
        if stored.done and not (recurs or was_paused):
            await resume(database, name)  # it ended first, and its series may have gone on


async def resume(database: Database, name: str) -> None:
    store, stored = database.store, await database.load(name)
    if stored.paused:
        await database.write(lambda: store.change("controls", {"paused": 0}, name=name))
    await _tell_runner(database, stored, {"state": "running"})


def _token(stored: Stored) -> str | None:
    return stored.record["token"] if stored.record else None


async def _tell_runner(database: Database, stored: Stored, values: Record) -> bool:
    """Also if its lease has lapsed: a runner that was only held up renews it, and must be told."""
    if not (token := _token(stored)):
        return False
    assert stored.record is not None
    if stored.record["format_version"] == 1 and "state" in values:
        return False
    store, name = database.store, stored.name
    return (
        await database.write(lambda: store.change("migrations", values, name=name, token=token)) > 0
    )


async def forget(database: Database, name: str) -> None:
    store = database.store
    while (stored := await database.load(name)).record is not None:
        if stored.leased:
            raise SetupError(
                f"{name} is running, so it cannot be forgotten. Cancel it first. If its runner "
                "has just died, try again in a few seconds."
            )
        refuse_losing_old_values(stored, "forgotten")

        async def remove() -> None:
            # The write keeps a rival from taking the lease until all of it is gone.
            assert stored.record is not None
            if await change_if_unchanged(store, stored.record, {"token": None}):
                for table in STATE_FIELDS:
                    await store.remove(table, name=name)

        await database.write(remove)
    if stored.controls:
        await database.write(lambda: store.remove("controls", name=name))
