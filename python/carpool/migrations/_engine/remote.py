"""Migrations whose checkpoint another system keeps. What that system says always prevails."""

import contextlib
from dataclasses import replace
from typing import NoReturn

from carpool.migrations._engine.opened import Opened
from carpool.migrations._engine.recipe import Recipe
from carpool.migrations._engine.runner import Runner
from carpool.migrations._engine.session import Session
from carpool.migrations._engine.start import Start
from carpool.migrations._kinds.protocol import Kind, RemoteKind
from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.errors import SetupError, UnreachableError
from carpool.migrations._model.status import Status
from carpool.migrations.stores._protocol import ErrorClass


async def remote_status(session: Session, recipe: Recipe, stored: Status) -> Status:
    """For asking outside a run, which does not wait long for a system that is down."""
    kind = _remote(recipe.kind())
    try:
        return await replace(session.hurried(), kind=kind).retrying(lambda: kind.status(stored))
    except Exception as error:
        if kind.classify(error) is ErrorClass.RECONNECT:
            raise UnreachableError(str(error)) from None
        raise
    finally:
        await kind.close()


class RemoteRunner(Runner):
    _found_done: Status | None = None

    async def _is_done(self) -> bool:
        kind = _remote(self._kind())
        status = await self._session.retrying(lambda: kind.status(self._stored.status()))
        self._found_done = status if status.state == "done" else None
        return self._found_done is not None

    async def _choose_start(self, opened: Opened) -> Start:
        kind, stored, options = _remote(opened.kind), self._stored, self._options
        if options.restart:
            await self._session.retrying(lambda: kind.rewind(options.cursor))
        elif stored.is_remote and not stored.scanned:
            return Start(resumed=stored.record)
        size = None if options.restart else stored.batch_size
        return Start(added=[Checkpoint(part=0, range_index=0, upper=None, batch_size=size)])

    async def _status(self) -> Status:
        kind, stored = _remote(self._kind()), self._stored.status()
        if self._found_done is None:
            # How the run ended matters more than a last word from a system that is down.
            with contextlib.suppress(Exception):
                return await self._session.hurried().retrying(lambda: kind.status(stored))
        return self._found_done or stored

    async def _fail(self, error: Exception) -> NoReturn:
        if isinstance(error, SetupError):
            raise error
        await super()._fail(error)


def _remote(kind: Kind) -> RemoteKind:
    assert isinstance(kind, RemoteKind)
    return kind
