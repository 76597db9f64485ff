"""What holds a run back between two batches. No lock is held meanwhile."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeAlias

from carpool.migrations._engine.database import POLL_SECONDS, Database, Operation, connected
from carpool.migrations._engine.run import LAG, THROTTLE, Run, call_hook
from carpool.migrations.stores._lag import LagWatch
from carpool.migrations.stores._registry import Address

# Gives what the run has to wait for, or None if it may go on.
Check: TypeAlias = Operation[str | None]

# What `Status.waiting_for` calls them.
RESTING, CUTTING = "the pause between batches", "the cutting of shards"

# A shorter rest is not worth a line in the status.
_NOTABLE_REST_SECONDS = 1

_log = logging.getLogger("carpool")


class Throttle:
    """`requests` reads what others ask of the run, and raises if it is to end.

    It awaits only the store, and is called at every look. The other `checks` may be slow.
    """

    def __init__(self, run: Run, requests: Check | None, checks: Sequence[Check] = ()) -> None:
        self._run, self._database = run, run.database
        self._requests, self._checks = requests, checks
        self._rests_until = 0.0

    def rest(self, seconds: float) -> None:
        self._rests_until = time.monotonic() + seconds

    async def wait(self) -> None:
        """Return once the next batch may start."""
        while (rest := self._rests_until - time.monotonic()) > 0:
            if (reason := await self._read_requests()) or rest > _NOTABLE_REST_SECONDS:
                await self._run.set_waiting_for(reason or RESTING)
            await self._database.wait(min(rest, 2 * POLL_SECONDS))
        while await self.look():
            await self._database.wait(POLL_SECONDS)

    async def look(self) -> str | None:
        """What the run has to wait for at this moment."""
        reason = await self._read_requests()
        if not reason and self._checks:
            started = time.monotonic()
            for check in self._checks:
                reason = reason or await check()
            if not reason and time.monotonic() > started + POLL_SECONDS:
                reason = await self._read_requests()
        await self._run.set_waiting_for(reason)
        self._database.check_stop()
        return reason

    async def _read_requests(self) -> str | None:
        self._database.check_stop()
        if (requests := self._requests) is None:
            return None
        reason = await self._database.retrying(lambda: self._run.store.hand_over(requests()))
        await self._run.keep_lease()
        return reason


def user_check(name: str, throttle: Callable[[], object]) -> Check:
    warned = False

    async def check() -> str | None:
        nonlocal warned
        try:
            held, warned = bool(await call_hook(throttle)), False
        except Exception as error:
            if not warned:
                _log.warning("%r waits, because its throttle raised %r", name, error)
            held = warned = True
        return THROTTLE if held else None

    return check


@contextlib.asynccontextmanager
async def lag_check(
    database: Database, max_lag: float, replicas: Sequence[Address]
) -> AsyncIterator[Check]:
    """Raises `SetupError` on entering, if the lag cannot be known."""
    async with contextlib.AsyncExitStack() as stack:
        stores = [await stack.enter_async_context(connected(each)) for each in replicas]
        watch = LagWatch(database.store, stores)

        async def check() -> str | None:
            return LAG if await database.retrying(watch.lag) > max_lag else None

        await check()
        yield check
