"""What a run knows of its own progress, and tells its caller, observers and other processes."""

import logging
import os
import socket
from collections.abc import Callable
from dataclasses import replace

from carpool._core.observers import Observers
from carpool.migrations._engine.gate import LAG, PAUSED, THROTTLE, call_hook
from carpool.migrations._engine.lease import Lease
from carpool.migrations._engine.session import Session
from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.errors import FatalError, storable
from carpool.migrations._model.state import Record
from carpool.migrations._model.status import Status
from carpool.migrations._model.stored import Stored

# The rate is taken since a mark that is between one and two of these old.
_MARK_MILLISECONDS = 30_000
# The waits that somebody at a terminal would wonder about. Lag may come and go with each batch.
_LOGGED_WAITS = PAUSED, THROTTLE, LAG
_QUIET_MILLISECONDS = 10_000

OBSERVERS = Observers[Status]()

_log = logging.getLogger("carpool")


def observe_progress(observer: Callable[[Status], object]) -> Callable[[], None]:
    """Call `observer` with the status of any migration that this process runs, for metrics.

    It is called when a run starts, after each batch, and when the run ends, but not in a dry run.
    It must be quick and not async. An error in it is logged.

    Returns:
        A function that removes the observer.
    """
    return OBSERVERS.add(observer)


async def call_on_batch(on_batch: Callable[[Status], object], status: Status) -> None:
    try:
        await call_hook(on_batch, status)
    except Exception as error:
        raise FatalError(f"on_batch raised {type(error).__name__}: {error}") from error


def new_run(lease: Lease, now: int, processed: int, total: int | None, patience: float) -> Record:
    """The record in `runs` of a run that is stuck once no attempt has ended for `patience`."""
    return {
        "name": lease.name,
        "token": lease.token,
        "runner": storable(f"{socket.gethostname()}:{os.getpid()}"),
        "waiting_for": None,
        "total": total,
        "mark_at": now,
        "mark_processed": processed,
        "busy_since": now,
        "stuck_after": int(min(1000 * patience, 2**62)),
    }


class Tracker:
    """Keeps `stored` up to date while the lease is held."""

    def __init__(
        self,
        session: Session,
        lease: Lease,
        stored: Stored,
        on_batch: Callable[[Status], object] | None,
    ) -> None:
        self._session, self._lease, self._on_batch = session, lease, on_batch
        self.stored = stored
        self._reported = stored.batches
        self._next_mark = self._mark()
        self._waiting_for: str | None = None
        self._logged: dict[str | None, int] = {}

    async def saved(self, checkpoint: Checkpoint, *, skips_changed: bool = False) -> None:
        self.stored = self.stored.after(checkpoint)
        if skips_changed:
            await self.reload()
        else:
            await self._report()

    async def reload(self) -> None:
        """Catch up with what others, such as shards, have saved."""
        self.stored = await self._session.load(self._lease.name)
        await self._report()

    async def waiting_for(self, reason: str | None) -> None:
        if reason == self._waiting_for:
            return
        before, self._waiting_for = self._waiting_for, reason
        now = await self._session.retrying(self._session.store.now)
        self.stored = replace(self.stored, now=now)
        values: Record = {"waiting_for": reason, "busy_since": now}
        if before == PAUSED:
            # Other waits will recur, and so belong in the rate.
            self._next_mark = self._mark()
            values |= self._next_mark
        await self._write(values)
        if reason in _LOGGED_WAITS and now > self._logged.get(reason, 0) + _QUIET_MILLISECONDS:
            self._logged[reason] = now
            _log.info("%s is waiting for %s.", self._lease.name, reason)

    def _mark(self) -> Record:
        return {"mark_at": self.stored.now, "mark_processed": self.stored.processed}

    async def _write(self, values: Record) -> None:
        store, lease = self._session.store, self._lease
        await self._session.write(
            lambda: store.change("runs", values, name=lease.name, token=lease.token)
        )
        self.stored = replace(self.stored, run=self.stored.run and self.stored.run | values)

    async def _report(self) -> None:
        if self.stored.batches <= self._reported:
            return
        self._reported = self.stored.batches
        if self.stored.now > self._next_mark["mark_at"] + _MARK_MILLISECONDS:
            mark, self._next_mark = self._next_mark, self._mark()
            await self._write(mark)
        if OBSERVERS:
            OBSERVERS.notify(self.stored.status())
        if self._on_batch is not None:
            await call_on_batch(self._on_batch, self.stored.status())
