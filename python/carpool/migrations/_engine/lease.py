"""The lease that makes a run the only one."""

import asyncio
import contextlib
import logging
import secrets
import threading
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from carpool.migrations._engine.state import load_record
from carpool.migrations._model.errors import Stopped
from carpool.migrations.stores._protocol import Record, Store
from carpool.migrations.stores._urls import Address

LEASE_SECONDS = 8.0
_RENEWALS_PER_LEASE = 8

_log = logging.getLogger("carpool")


class LeaseLost(Stopped):
    """Another run has taken the migration over."""


@dataclass
class Lease:
    name: str
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    seconds: float = field(default_factory=lambda: LEASE_SECONDS)
    renewed_at: float = field(default_factory=time.monotonic)

    def expiry(self, now: int) -> int:
        return now + round(self.seconds * 1000)

    async def check(self, store: Store) -> Record:
        """The migration's record, if this run is still to go on."""
        record = await load_record(store, self.name)
        if record is None or record["token"] != self.token:
            raise LeaseLost
        if record["cancelled"]:
            raise Stopped
        return record

    async def note(self, store: Store, **values: object) -> None:
        """Write to the migration's record, unless it is now another run's."""
        await store.change("migrations", values, name=self.name, token=self.token)

    async def renew(self, store: Store) -> None:
        await self.note(store, lease_expires=self.expiry(await store.now()))
        self.renewed_at = time.monotonic()

    @contextlib.asynccontextmanager
    async def kept(self, address: Address) -> AsyncIterator[None]:
        """Renew from a thread and a connection of their own, which no batch can hold up."""
        over = threading.Event()
        thread = threading.Thread(
            target=self._keep, args=(address, over), name="carpool-lease", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            over.set()
            await asyncio.to_thread(thread.join, 1)

    def _keep(self, address: Address, over: threading.Event) -> None:
        interval, store = self.seconds / _RENEWALS_PER_LEASE, address.store()
        if over.wait(interval):
            return
        with asyncio.Runner() as runner:
            while not over.is_set():
                # With a single writer the batches renew, and we stay out of their gaps.
                if not store.single_writer or time.monotonic() > self.renewed_at + 2 * interval:
                    try:
                        runner.run(self.renew(store))
                    except Exception as error:
                        _log.debug("the lease of %r was not renewed: %s", self.name, error)
                        runner.run(store.close())
                over.wait(interval)
            runner.run(store.close())
