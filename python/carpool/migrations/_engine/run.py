"""One run of one migration in this process: all that it knows, and whom it tells."""

import contextlib
import inspect
import logging
import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from carpool._core.observers import Observers
from carpool.migrations._engine.checkpoints import CheckpointWriter
from carpool.migrations._engine.database import Database, Operation
from carpool.migrations._engine.lease import Lease
from carpool.migrations._engine.options import RunOptions
from carpool.migrations._engine.recipe import Recipe
from carpool.migrations._engine.state import load_controls, load_skipped
from carpool.migrations._kinds.protocol import Kind, RemoteKind, Skip, TableKind
from carpool.migrations._model.checkpoint import Checkpoint, Position
from carpool.migrations._model.errors import (
    FatalError,
    SchemaChanged,
    SetupError,
    Stopped,
    storable,
)
from carpool.migrations._model.plan import Plan
from carpool.migrations._model.specs import CALLS
from carpool.migrations._model.state import Record
from carpool.migrations._model.status import Status
from carpool.migrations._model.stored import Stored
from carpool.migrations.stores._protocol import ErrorClass

_T = TypeVar("_T")

# How often in a row the schema may turn out to have changed.
MOST_SCHEMA_CHANGES = 20
# The waits that somebody at a terminal would wonder about, as `Status.waiting_for` calls them.
PAUSED, THROTTLE, LAG = _LOGGED_WAITS = "resume", "the throttle", "replica lag"
# Lag may come and go with each batch.
_QUIET_MILLISECONDS = 10_000
# The rate is taken since a mark that is between one and two of these old.
_MARK_MILLISECONDS = 30_000
# The status does without a total rather than keep the migration waiting.
_COUNTING_SECONDS = 2
# When a batch that has no time limit counts as stuck.
_STUCK_SECONDS = 60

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


class Run:
    """It owns a run's state. The runner, the batch loop and the shards work on it."""

    plan: Plan  # once it is open

    def __init__(
        self, database: Database, recipe: Recipe, options: RunOptions, lease: Lease | None = None
    ) -> None:
        self.database, self.store = database, database.store
        self.recipe, self.name = recipe, recipe.name
        self.options, self.timings = options, options.timings
        self.lease = lease or Lease(self.name, self.timings)
        max_skipped = None if options.undo else recipe.settings.max_skipped
        self.checkpoints = CheckpointWriter(
            self.store, self.lease, max_skipped, self.timings.history_length
        )
        self.stored = Stored(self.name)
        self.rows_left = options.max_rows
        self._is_reporting = self._was_paused = False
        self._reported_batches = 0
        self._next_mark: Record = {}
        self._logged_at: dict[str | None, int] = {}

    # The kind, which stays true to its plan as the schema changes.

    @property
    def kind(self) -> Kind:
        """Made only when it is needed, since a finished migration's table may be gone."""
        if (kind := self.database.kind) is None:
            self.database = replace(self.database, kind=(kind := self.recipe.kind()))
        return kind

    async def close(self) -> None:
        if self.database.kind is not None:
            await self.kind.close()

    async def open(self) -> None:
        kind = self.kind
        attempt = partial(look_up, self.database) if kind.transactional else self.database.retrying
        await attempt(lambda: kind.open(self.store))
        self.plan = await self._current_plan()

    async def reopen(self) -> None:
        """Look the table up again, after `SchemaChanged`."""
        try:
            await look_up(self.database, lambda: self.kind.open(self.store))
        except SetupError as error:
            raise FatalError(f"the schema changed during the run: {error}") from error
        require_same_scan(self.plan, await self._current_plan())

    async def check_table_id(self) -> None:
        """In a batch's transaction. Only SQLite needs asking, since a VACUUM alters no column."""
        table, known = self.plan.table, self.plan.table_id
        if (
            table
            and known
            and self.store.single_writer
            and await self.store.table_id(table) != known
        ):
            raise SchemaChanged

    async def _current_plan(self) -> Plan:
        """The kind's plan, with the ids that its table and the stored state have at this moment."""
        plan = self.kind.plan()
        if (table := plan.table) is None:
            return plan

        async def identified() -> Plan:
            table_id = await self.store.table_id(table)
            return replace(plan, table_id=table_id, state_id=await self.store.state_id())

        return await self.database.read(identified)

    @property
    def limits(self) -> Mapping[str, float]:
        """What to size by."""
        kind = self.kind
        return kind.limits if isinstance(kind, RemoteKind) else self.recipe.settings.limits

    @property
    def time_limit(self) -> float | None:
        """How long a transaction may take. Another system's calls are only sized by their time."""
        return self.limits.get("time") if self.kind.transactional else None

    @property
    def ends_in_time(self) -> bool:
        """Whether the time limit covers all of a batch, with no calls outside its transaction."""
        return self.time_limit is not None and CALLS not in self.limits

    async def read(self, operation: Operation[_T], time_limit: float | None = None) -> _T:
        """Ask the kind something between batches."""
        for _ in range(MOST_SCHEMA_CHANGES):
            try:
                return await self.database.read(operation, time_limit)
            except SchemaChanged:
                await self.reopen()
        return await self.database.read(operation, time_limit)

    async def uppers(self) -> list[Position | None]:
        """Where each range now ends. A kind that walks no table has no ranges."""
        return await self.read(self.kind.uppers) if isinstance(self.kind, TableKind) else []

    async def total(self) -> int | None:
        """About how many rows there are to scan."""
        if not isinstance(self.kind, TableKind):
            return None
        try:
            return await self.read(self.kind.estimate, _COUNTING_SECONDS)
        except Exception as error:
            if self.database.classify(error) not in (ErrorClass.TIMEOUT, ErrorClass.CONFLICT):
                raise
            return None

    # The stored state.

    async def load(self) -> None:
        self.stored = await self.database.load(self.name)

    async def skipped(self, *, accepted: bool) -> list[Skip]:
        if not self.stored.skipped:
            return []
        return await self.database.retrying(
            lambda: load_skipped(self.store, self.name, accepted=accepted)
        )

    async def read_requests(self) -> str | None:
        """What others ask of the lease's holder. One statement, unless it is paused."""
        record = await self.lease.check(self.store)
        if record["cancelled"]:
            raise Stopped("cancel")
        if self._was_paused or record["state"] == "paused":
            self._was_paused = bool((await load_controls(self.store, self.name)).get("paused"))
        return PAUSED if self._was_paused else None

    # Progress, for the caller, the observers and other processes.

    def new_record(self, now: int, processed: int, total: int | None) -> Record:
        """The record in `runs`, for the transaction that takes the lease."""
        margin = self.timings.stuck_margin if self.ends_in_time else _STUCK_SECONDS
        patience = self.options.pause + self.limits.get("time", 0) + margin
        return {
            "name": self.name,
            "token": self.lease.token,
            "runner": storable(f"{socket.gethostname()}:{os.getpid()}"),
            "waiting_for": None,
            "total": total,
            "mark_at": now,
            "mark_processed": processed,
            "busy_since": now,
            "stuck_after": int(min(1000 * patience, 2**62)),
        }

    def start_reporting(self) -> None:
        """Called once the lease is held. A shard and a dry run report nothing."""
        self._is_reporting, self._was_paused = True, self.stored.paused
        self._reported_batches, self._next_mark = self.stored.batches, self._mark()
        OBSERVERS.notify(self.stored.status())

    async def saved(self, checkpoint: Checkpoint, *, undoable: int = 0) -> None:
        """`undoable` is what its batch has added to that count."""
        stored = self.stored.after(checkpoint)
        self.stored = replace(stored, undoable=stored.undoable + undoable) if undoable else stored
        await self._report()

    async def reload(self) -> None:
        """Catch up with the skipped rows, and with what shards have saved."""
        await self.load()
        await self._report()

    async def keep_lease(self) -> None:
        """For a wait, in which no batch renews it."""
        if self._is_reporting and self.lease.is_overdue:
            await self.database.write(lambda: self.lease.renew_if_due(self.store))

    async def set_waiting_for(self, reason: str | None) -> None:
        if not self._is_reporting:
            return
        if reason == (before := (self.stored.run or {}).get("waiting_for")):
            return
        now = await self.database.retrying(self.store.now)
        self.stored = replace(self.stored, now=now)
        values: Record = {"waiting_for": reason, "busy_since": now}
        if before == PAUSED:
            # Other waits will recur, and so belong in the rate.
            await self.load()
            self._next_mark = self._mark()
            values |= self._next_mark
        await self._note(values)
        if reason in _LOGGED_WAITS and now > self._logged_at.get(reason, 0) + _QUIET_MILLISECONDS:
            self._logged_at[reason] = now
            _log.info("%s is waiting for %s.", self.name, reason)

    async def call_on_batch(self, status: Callable[[], Status]) -> None:
        if (on_batch := self.options.on_batch) is not None:
            try:
                await call_hook(on_batch, status())
            except Exception as error:
                raise FatalError(f"on_batch raised {type(error).__name__}: {error}") from error

    def _mark(self) -> Record:
        return {"mark_at": self.stored.now, "mark_processed": self.stored.processed}

    async def _note(self, values: Record) -> None:
        await self.database.write(
            lambda: self.store.change("runs", values, name=self.name, token=self.lease.token)
        )
        self.stored = replace(self.stored, run=self.stored.run and self.stored.run | values)

    async def _report(self) -> None:
        if self.stored.batches <= self._reported_batches:
            return
        self._reported_batches = self.stored.batches
        if self.stored.now > self._next_mark["mark_at"] + _MARK_MILLISECONDS:
            mark, self._next_mark = self._next_mark, self._mark()
            await self._note(mark)
        if OBSERVERS:
            OBSERVERS.notify(self.stored.status())
        await self.call_on_batch(self.stored.status)


async def call_hook(function: Callable[..., Any], *arguments: object) -> Any:
    """Call a function of the user's, which may be async."""
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result


async def look_up(database: Database, operation: Operation[_T]) -> _T:
    """Describe a table, and start over if it is altered meanwhile."""
    for _ in range(MOST_SCHEMA_CHANGES):
        with contextlib.suppress(SchemaChanged):
            return await database.read(operation)
    raise FatalError("the table's schema keeps changing.")


def require_same_scan(began: Plan, now: Plan) -> None:
    """Raise unless positions in the plan that a run `began` with still mean what they did."""
    if now.scan_digest != began.scan_digest:
        raise FatalError(
            f"the key or index that the scan of {began.table!r} follows was changed during the "
            "run, so its checkpoint no longer applies.",
            advice="Restore it and run again, or reset the migration to start over.",
        )
    if now.table_id != began.table_id:
        raise FatalError(
            f"the table {began.table!r} was replaced by another of that name during the run, "
            "or a VACUUM gave its rows new rowids.",
            advice="Run again to see the ways to go on.",
        )
