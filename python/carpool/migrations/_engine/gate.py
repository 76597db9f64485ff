"""What holds a run back between two batches. No lock is held meanwhile."""

import contextlib
import inspect
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from carpool.migrations._engine.session import POLL_SECONDS, Operation, Session, connected
from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._protocol import ErrorClass
from carpool.migrations.stores._registry import Address

# Gives what the run has to wait for, or None if it may go on.
Hold: TypeAlias = Operation[str | None]

# What `Status.waiting_for` calls them.
PAUSED, THROTTLE, LAG = "resume", "the throttle", "replica lag"
RESTING, CUTTING = "the pause between batches", "the cutting of shards"

# A shorter rest is not worth a line in the status.
_NOTABLE_REST_SECONDS = 1

_log = logging.getLogger("carpool")


class Gate:
    """`control` is asked at every look, and raises if the run is to end. `holds` may be slow."""

    def __init__(
        self,
        session: Session,
        control: Hold | None = None,
        holds: Sequence[Hold] = (),
        *,
        pause: float = 0,
        announce: Callable[[str | None], Awaitable[None]] | None = None,
    ) -> None:
        self._session, self._control, self._holds = session, control, holds
        self._pause, self._announce = pause, announce
        self._opens_at = 0.0

    @property
    def rests(self) -> bool:
        """Whether there is a pause after each batch."""
        return self._pause > 0

    def close_for(self, seconds: float) -> None:
        self._opens_at = time.monotonic() + seconds

    def close_after_batch(self, at_least: float) -> None:
        self.close_for(max(self._pause, at_least))

    async def wait(self) -> None:
        """Return once the next batch may start."""
        while (rest := self._opens_at - time.monotonic()) > 0:
            if (reason := await self._ask_control()) or rest > _NOTABLE_REST_SECONDS:
                await self._say(reason or RESTING)
            await self._session.wait(min(rest, 2 * POLL_SECONDS))
        while await self.look():
            await self._session.wait(POLL_SECONDS)

    async def look(self) -> str | None:
        """What the run has to wait for at this moment."""
        reason = await self._ask_control()
        for hold in self._holds:
            reason = reason or await hold()
        await self._say(reason)
        self._session.check_stop()
        return reason

    async def _ask_control(self) -> str | None:
        self._session.check_stop()
        return None if self._control is None else await self._session.retrying(self._control)

    async def _say(self, reason: str | None) -> None:
        if self._announce is not None:
            await self._announce(reason)


async def call_hook(function: Callable[..., Any], *arguments: object) -> Any:
    """Call a function of the user's, which may be async."""
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result


def throttle_hold(name: str, throttle: Callable[[], object]) -> Hold:
    warned = False

    async def hold() -> str | None:
        nonlocal warned
        try:
            held, warned = bool(await call_hook(throttle)), False
        except Exception as error:
            if not warned:
                _log.warning("%r waits, because its throttle raised %r", name, error)
            held = warned = True
        return THROTTLE if held else None

    return hold


@contextlib.asynccontextmanager
async def lag_hold(
    session: Session, max_lag: float, replicas: Sequence[Address]
) -> AsyncIterator[Hold]:
    """Raises `SetupError` on entering, if the lag cannot be known."""
    async with contextlib.AsyncExitStack() as stack:
        stores = [await stack.enter_async_context(connected(each)) for each in replicas]

        async def lag() -> float:
            if not stores:
                return await session.retrying(session.store.replica_lag)
            lags = []
            for store in stores:
                try:
                    lags.append(await store.own_lag())
                except Exception as error:
                    if isinstance(error, SetupError) or store.classify(error) is ErrorClass.FATAL:
                        raise
                    # A replica that is down is falling behind.
                    await store.close()
                    return float("inf")
            return max(lags)

        async def hold() -> str | None:
            return LAG if await lag() > max_lag else None

        await lag()
        yield hold
