"""The lease that makes a run the only one."""

import asyncio
import contextlib
import logging
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from carpool._core.signal import Signal
from carpool.migrations._engine.options import Timings
from carpool.migrations._engine.state import load_record
from carpool.migrations._model.errors import RunCancelled, Stopped
from carpool.migrations._model.state import CANCEL_ASKED, Record
from carpool.migrations._model.stored import Stored
from carpool.migrations.stores._protocol import StateStore
from carpool.migrations.stores._registry import Address

_log = logging.getLogger("carpool")


class LeaseLost(RunCancelled):
    def __str__(self) -> str:
        return "was taken over by another process"


class Lease:
    """A shard has `borrowed` its runner's token, and never renews: it must not outlive that."""

    def __init__(self, name: str, timings: Timings, *, borrowed: str | None = None) -> None:
        self.name, self.token = name, borrowed or secrets.token_hex(16)
        self._is_borrowed = borrowed is not None
        self._seconds, self._interval = timings.lease, timings.lease / timings.renewals_per_lease
        self._renewed_at = time.monotonic()

    def owns(self, token: str | None) -> bool:
        """Whether a stored token is this run's."""
        return token == self.token

    async def take(self, store: StateStore, seen: Stored, values: Record, now: int) -> bool:
        """Write our token and `values`, unless the record has changed since it was `seen`."""
        values = values | {"token": self.token, "lease_expires": self._expiry(now)}
        self._renewed_at = time.monotonic()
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

    async def note(self, store: StateStore, **values: object) -> bool:
        """Write to the migration's record. False if it is now another run's."""
        return await store.change("migrations", values, name=self.name, token=self.token) > 0

    async def renew_if_due(self, store: StateStore) -> None:
        """For the run's own connection, which renews where the second one cannot.

        That one is locked out by a single writer, and is refused where only one is allowed.
        """
        is_due = self._is_older_than(0.1) if store.single_writer else self.is_overdue
        if is_due and not self._is_borrowed:
            await self._renew(store)

    @property
    def is_overdue(self) -> bool:
        return self._is_older_than(1.5)

    def _is_older_than(self, intervals: float) -> bool:
        return time.monotonic() > self._renewed_at + intervals * self._interval

    async def _renew(self, store: StateStore) -> None:
        await self.note(store, lease_expires=self._expiry(await store.now()))
        self._renewed_at = time.monotonic()

    def kept(self, address: Address, stop: Signal) -> contextlib.AbstractAsyncContextManager[None]:
        """Renew the lease, and abort `stop` once it is lost or somebody asks to cancel."""

        async def tick(store: StateStore) -> None:
            if (await self.check(store))["cancelled"] == CANCEL_ASKED:
                stop.abort(Stopped("cancel"))
            # With a single writer the batches renew, and we stay out of their gaps.
            if not store.single_writer or self._is_older_than(2):
                await self._renew(store)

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
        return bool(record["cancelled"] or record["lease_expires"] <= await store.now())

    def _expiry(self, now: int) -> int:
        return now + round(self._seconds * 1000)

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
