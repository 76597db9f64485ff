"""Saving a checkpoint, with the history and the skipped rows that belong to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from carpool.migrations._engine.history import Attempt, add_attempts
from carpool.migrations._engine.lease import Lease, LeaseLost
from carpool.migrations._engine.skipped import add_skipped, remove_skipped
from carpool.migrations._engine.state import load_checkpoints
from carpool.migrations._kinds.protocol import Skip
from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.state import Record
from carpool.migrations.stores._protocol import StateStore


class Superseded(Exception):
    """The stored checkpoint is no longer the one that this write started from."""


class TooManySkipped(Exception):
    """The batch would take the skipped rows past `max_skipped`. Halve it until `skip` is first."""

    def __init__(self, skip: Skip, scanned: int) -> None:
        super().__init__(skip.error)
        self.skip, self.scanned = skip, scanned


def fence(lease: Lease, checkpoint: Checkpoint) -> Record:
    """What the stored checkpoint must still hold. It is all that stops a runner that was frozen."""
    return {"token": lease.token, "version": checkpoint.version}


@dataclass(frozen=True)
class Ledger:
    """Every method that writes is called in a transaction."""

    store: StateStore
    lease: Lease
    max_skipped: int

    async def reload(self, checkpoint: Checkpoint) -> Checkpoint:
        found = await load_checkpoints(self.store, self.lease.name, part=checkpoint.part)
        if not found or not self.lease.owns(found[0].token):
            raise LeaseLost
        return found[0]

    async def save(self, new: Checkpoint, attempts: Sequence[Attempt] = ()) -> Checkpoint:
        """Replace the stored checkpoint that has `new`'s version. Returns it as it is stored."""
        store, name = self.store, self.lease.name
        version = new.version + max(len(attempts), 1)
        saved = replace(new, version=version, updated_at=await store.now())
        matching = {"name": name, "part": new.part} | fence(self.lease, new)
        if not await store.change("checkpoints", saved.record(), **matching):
            raise Superseded
        await add_attempts(store, name, saved, attempts)
        if store.single_writer and not self.lease.is_fresh:
            await self.lease.renew(store)
        return saved

    async def add(self, checkpoints: Sequence[Checkpoint]) -> None:
        owned = {"name": self.lease.name, "token": self.lease.token}
        if checkpoints:
            await self.store.add("checkpoints", *(each.record() | owned for each in checkpoints))

    async def skip(self, skips: Sequence[Skip], scanned: int, now: int) -> None:
        """Store the rows that a batch of the scan left out."""
        if len(skips) <= self.max_skipped:
            await add_skipped(self.store, self.lease.name, skips, now)
            if await self.store.count("skipped", name=self.lease.name) <= self.max_skipped:
                return
        raise TooManySkipped(skips[0], scanned)

    async def revisited(self, tried: Sequence[Skip], failing: Sequence[Skip], now: int) -> None:
        """Of the stored rows that were tried again, keep only those that are still `failing`."""
        kept = {skip.row_id for skip in failing}
        await remove_skipped(
            self.store, self.lease.name, (s for s in tried if s.row_id not in kept)
        )
        if failing:
            await add_skipped(self.store, self.lease.name, failing, now)
