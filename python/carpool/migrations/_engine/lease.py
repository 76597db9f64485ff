"""The lease that makes a run the only one."""

import asyncio
import contextlib
import logging
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from carpool._core.signal import Signal
from carpool.migrations._engine.state import load_record
from carpool.migrations._model.errors import RunCancelled
from carpool.migrations._model.state import Record
from carpool.migrations._model.stored import Stored
from carpool.migrations.stores._protocol import StateStore
from carpool.migrations.stores._registry import Address

LEASE_SECONDS = 8.0
_RENEWALS_PER_LEASE = 8

# The values of the record's `cancelled`. The second is from a runner to its shards.
CANCEL_ASKED, SHARDS_CALLED_OFF = 1, 2

_log = logging.getLogger("carpool")


class LeaseLost(RunCancelled):
    def __str__(self) -> str:
        return "was taken over by another process"


@dataclass
class Lease:
    name: str
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    seconds: float = field(default_factory=lambda: LEASE_SECONDS)
    _renewed_at: float = field(default_factory=time.monotonic)

    def owns(self, token: str | None) -> bool:
        """Whether a stored token is this run's."""
        return token == self.token

    async def take(self, store: StateStore, seen: Stored, values: Record, now: int) -> bool:
        """Write our token and `values`, unless the record has changed since it was `seen`."""
        values = values | {"token": self.token, "lease_expires": self._expiry(now)}
        if seen.record is not None:
            return await change_if_unchanged(store, seen.record, values)
        if await store.load("migrations", name=self.name):
            return False
        await store.add("migrations", {"name": self.name} | values)
        return True

    async def check(self, store: StateStore) -> Record:
        """The migration's record, if this run still holds the lease."""
        record = await load_record(store, self.name)
        if record is None or not self.owns(record["token"]):
            raise LeaseLost
        return record

    async def note(self, store: StateStore, **values: object) -> None:
        """Write to the migration's record, unless it is now another run's."""
        await store.change("migrations", values, name=self.name, token=self.token)

    @property
    def is_fresh(self) -> bool:
        """Whether it was renewed so lately that a quick batch need not spend a statement on it."""
        return time.monotonic() < self._renewed_at + self._interval / 10

    async def renew(self, store: StateStore) -> None:
        await self.note(store, lease_expires=self._expiry(await store.now()))
        self._renewed_at = time.monotonic()

    def kept(self, address: Address, stop: Signal) -> contextlib.AbstractAsyncContextManager[None]:
        """Renew the lease, and abort `stop` once it is lost or somebody asks to cancel."""

        async def tick(store: StateStore) -> None:
            if (await self.check(store))["cancelled"] == CANCEL_ASKED:
                stop.abort()
            # With a single writer the batches renew, and we stay out of their gaps.
            overdue = time.monotonic() > self._renewed_at + 2 * self._interval
            if overdue or not store.single_writer:
                await self.renew(store)

        return self._in_background(address, stop, tick)

    def watched(
        self, address: Address, stop: Signal
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """For a shard: abort `stop` once the run that it is a part of is to end."""

        async def tick(store: StateStore) -> None:
            if await self.has_ended(store, await self.check(store)):
                stop.abort()

        return self._in_background(address, stop, tick)

    @staticmethod
    async def has_ended(store: StateStore, record: Record) -> bool:
        """Nobody renews the lease of a dead runner, and its shards must not carry on alone."""
        return bool(record["cancelled"]) or record["lease_expires"] <= await store.now()

    @property
    def _interval(self) -> float:
        return self.seconds / _RENEWALS_PER_LEASE

    def _expiry(self, now: int) -> int:
        return now + round(self.seconds * 1000)

    @contextlib.asynccontextmanager
    async def _in_background(
        self,
        address: Address,
        stop: Signal,
        tick: Callable[[StateStore], Coroutine[Any, Any, None]],
    ) -> AsyncIterator[None]:
        """Call `tick` from a thread and a connection of their own, which no batch can hold up."""
        over = threading.Event()

        def repeat() -> None:
            if over.wait(self._interval):
                return
            store = address.store()
            with asyncio.Runner() as runner:
                while not over.is_set():
                    try:
                        runner.run(tick(store))
                    except LeaseLost as lost:
                        if not over.is_set():
                            stop.abort(lost)
                        break
                    except Exception as error:
                        reason = address.mask(str(error))
                        _log.debug("the lease of %r is out of reach: %s", self.name, reason)
                        runner.run(store.close())
                    over.wait(self._interval)
                runner.run(store.close())

        thread = threading.Thread(target=repeat, name="carpool-lease", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            await asyncio.to_thread(thread.join, 1)


async def change_if_unchanged(store: StateStore, seen: Record, values: Record) -> bool:
    """Write to a migration's record, unless its lease was taken, renewed or given back since."""
    unchanged = {field: seen[field] for field in ("name", "token", "lease_expires")}
    return bool(await store.change("migrations", values, **unchanged))
