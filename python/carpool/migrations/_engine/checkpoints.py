"""Saving a checkpoint, with the history and the skipped rows that belong to it."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from carpool.migrations._engine.lease import Lease, LeaseLost
from carpool.migrations._engine.state import add_skipped, load_checkpoints, remove_skipped
from carpool.migrations._kinds.protocol import Skip
from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.state import Record
from carpool.migrations.stores._protocol import StateStore

# The history is pruned whenever it has grown by this share of its length.
_HISTORY_SLACK = 0.25


class Attempt(NamedTuple):
    started: float  # by `time.monotonic`
    size: int
    rows: int
    usage: Mapping[str, float]
    outcome: str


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
class CheckpointWriter:
    """Every method that writes is called in a transaction."""

    store: StateStore
    lease: Lease
    max_skipped: int | None  # None for an undo, which leaves any number of rows, each once
    history_length: int

    async def reload(self, checkpoint: Checkpoint) -> Checkpoint:
        found = await load_checkpoints(self.store, self.lease.name, part=checkpoint.part)
        if not found or not self.lease.owns(found[0].token):
            raise LeaseLost
        return found[0]

    async def save(self, new: Checkpoint, attempts: Sequence[Attempt] = ()) -> Checkpoint:
        """Replace the stored checkpoint that has `new`'s version. Returns it as it is stored."""
        store, name = self.store, self.lease.name
        version = new.version + max(len(attempts), 1)
        saved = replace(new, version=version, updated_at=max(await store.now(), new.updated_at))
        matching = {"name": name, "part": new.part} | fence(self.lease, new)
        if not await store.change("checkpoints", saved.record(), **matching):
            raise Superseded
        if attempts:
            await self.add_history(saved, attempts)
        await self.lease.renew_if_due(store)
        return saved

    async def add_history(self, saved: Checkpoint, attempts: Sequence[Attempt]) -> None:
        """Add the attempts that led to a checkpoint. Each has taken one of its versions."""
        here, first = {"name": self.lease.name, "part": saved.part}, saved.version - len(attempts)
        records = [
            here
            | {
                "attempt": number,
                "started_at": saved.updated_at - round(1000 * (time.monotonic() - attempt.started)),
                "size": attempt.size,
                "rows": attempt.rows,
                "usage": json.dumps(attempt.usage),
                "outcome": attempt.outcome,
            }
            for number, attempt in enumerate(attempts, first)
        ]
        await self.store.add("history", *records)
        too_old, step = saved.version - self.history_length, _HISTORY_SLACK * self.history_length
        if too_old > 0 and first // step != saved.version // step:
            await self.store.remove("history", **here, attempt=range(too_old))

    async def add(self, checkpoints: Sequence[Checkpoint]) -> None:
        owned = {"name": self.lease.name, "token": self.lease.token}
        if checkpoints:
            await self.store.add("checkpoints", *(each.record() | owned for each in checkpoints))

    async def skip(self, skips: Sequence[Skip], scanned: int, now: int) -> None:
        """Store the rows that a batch of the scan left out."""
        if self.max_skipped is None:
            return await add_skipped(self.store, self.lease.name, skips, now)
        if len(skips) <= self.max_skipped:
            await remove_skipped(self.store, self.lease.name, skips)
            await add_skipped(self.store, self.lease.name, skips, now)
            if await self.store.count("skipped", name=self.lease.name) <= self.max_skipped:
                return
        raise TooManySkipped(skips[0], scanned)

    async def revisited(
        self, tried: Sequence[Skip], failing: Sequence[Skip], verification: Sequence[int], now: int
    ) -> None:
        """Of the stored rows that were tried again, keep only those that are still `failing`.

        A row that leaves the list may only have changed its key, so the parts of the `verification`
        then start again.
        """
        store, name, kept = self.store, self.lease.name, {skip.row_id for skip in failing}
        if gone := [skip for skip in tried if skip.row_id not in kept]:
            await remove_skipped(store, name, gone)
            for part in verification:
                afresh = {"position": "null", "upper": "null", "done": 0}
                await store.change("checkpoints", afresh, name=name, part=part)
        if failing:
            await remove_skipped(store, name, failing)
            await add_skipped(store, name, failing, now)
