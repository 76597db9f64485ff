"""Asking after a migration, and steering its run, from any process."""

from dataclasses import replace

from carpool.migrations._engine.lease import CANCEL_ASKED, change_if_unchanged
from carpool.migrations._engine.recipe import Recipe
from carpool.migrations._engine.remote import remote_status
from carpool.migrations._engine.session import Session
from carpool.migrations._engine.start import is_still_done
from carpool.migrations._model.errors import SetupError
from carpool.migrations._model.state import STATE_FIELDS
from carpool.migrations._model.status import Status


async def status_of(session: Session, name: str, recipe: Recipe | None) -> Status:
    """`recipe` is None for a migration that is only stored."""
    stored = await session.load(name)
    if recipe is not None and recipe.settings.remote:
        return await remote_status(session, recipe, stored.status())
    if stored.is_remote:
        note = "this is as of its last run from here. Only its definition can ask its own system"
        return replace(stored.status(), note=note)
    return stored.status()


async def trusted_status(session: Session, name: str, recipe: Recipe | None) -> Status:
    """Like `status_of`, but raises `SetupError` rather than give a `done` that may be false."""
    stored = await session.load(name)
    if recipe is None and stored.is_remote:
        raise SetupError(
            f"{name} keeps its progress in another system, which only its definition can ask. "
            "Define it here, or pass the file that does (--file)."
        )
    if recipe is not None and recipe.settings.remote:
        return await remote_status(session, recipe, stored.status())
    if recipe is not None and stored.done and not await is_still_done(session, recipe, stored):
        note = "its verify was given after it had finished. Run it again to have that checked"
        return replace(stored.status(), state="partial", finished_at=None, note=note)
    return stored.status()


async def cancel(session: Session, name: str) -> None:
    record = (await session.load(name)).record
    if record is not None and (token := record["token"]):
        values = {"cancelled": CANCEL_ASKED}
        await session.write(
            lambda: session.store.change("migrations", values, name=name, token=token)
        )


async def set_paused(session: Session, name: str, paused: bool) -> None:
    stored = await session.load(name)
    # Also if the lease has lapsed: a runner that was only held up renews it, and must be told.
    if stored.record is None or not stored.record["token"]:
        return
    if stored.record["format_version"] == 1:
        if not stored.leased:
            return
        raise SetupError(
            f"{name} is being run by an older release of carpool, which cannot pause. "
            "Cancel it, and run it again with this release."
        )
    values, token = {"state": "paused" if paused else "running"}, stored.record["token"]
    await session.write(lambda: session.store.change("migrations", values, name=name, token=token))


async def forget(session: Session, name: str) -> None:
    store = session.store
    while (stored := await session.load(name)).record is not None:
        if stored.leased:
            raise SetupError(
                f"{name} is running, so it cannot be forgotten. Cancel it first. If its runner "
                "has just died, try again in a few seconds."
            )

        async def remove() -> None:
            # The write keeps a rival from taking the lease until all of it is gone.
            assert stored.record is not None
            if await change_if_unchanged(store, stored.record, {"token": None}):
                for table in STATE_FIELDS:
                    await store.remove(table, name=name)

        await session.write(remove)
