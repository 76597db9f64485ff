"""One run of one migration: from taking its lease to giving it back."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

from carpool.migrations._engine.dry_run import DryRun
from carpool.migrations._engine.gate import PAUSED, Gate, Hold, lag_hold, throttle_hold
from carpool.migrations._engine.lease import Lease
from carpool.migrations._engine.ledger import Ledger
from carpool.migrations._engine.opened import Opened
from carpool.migrations._engine.options import RunOptions
from carpool.migrations._engine.passes import Passes
from carpool.migrations._engine.progress import OBSERVERS, Tracker, new_run
from carpool.migrations._engine.recipe import Recipe
from carpool.migrations._engine.session import POLL_SECONDS, Session
from carpool.migrations._engine.shards import Shards
from carpool.migrations._engine.skipped import load_skipped
from carpool.migrations._engine.start import Start, choose_start, is_still_done
from carpool.migrations._engine.state import load_stored
from carpool.migrations._engine.stopping import cancellation, within_grace
from carpool.migrations._kinds.protocol import Kind
from carpool.migrations._model.errors import (
    FatalError,
    MigrationFailedError,
    RunCancelled,
    RunningElsewhere,
    SetupError,
    storable,
)
from carpool.migrations._model.state import FORMAT_VERSION
from carpool.migrations._model.status import Status
from carpool.migrations._model.stored import Stored
from carpool.migrations.stores._protocol import ErrorClass

_log = logging.getLogger("carpool")

# The lease lapses by itself, so giving it back is not worth a long wait.
_RELEASE_SECONDS = 10
# When a batch counts as stuck: this long after its time limit, or after this long if it has none.
_STUCK_MARGIN_SECONDS = 2
_STUCK_SECONDS = 60


class Ending(NamedTuple):
    status: Status
    unfinished: str | None = None  # why, though it did not fail. It reads on from "it"


class Runner:
    def __init__(self, session: Session, recipe: Recipe, options: RunOptions) -> None:
        self._session, self._store = session, session.store
        self._recipe, self._options, self._name = recipe, options, recipe.name
        self._lease = Lease(recipe.name)
        self._stored = Stored(recipe.name)
        self._cleanup = contextlib.AsyncExitStack()

    async def run(self) -> Ending:
        """Raises `SetupError` with nothing written, or `MigrationFailedError`."""
        async with self._cleanup:
            try:
                async with within_grace(self._session.stop):
                    self._stored = await self._session.load(self._name)
                    if not self._options.restart and await self._is_done():
                        return Ending(await self._status())
                    opened = await Opened.open(self._session, self._recipe, self._kind())
                    if self._options.only_if_empty and not await opened.is_empty():
                        return Ending(await self._status())
                    holds = await self._holds()
                    if self._options.dry_run:
                        return Ending(await self._dry_run(opened, holds))
                    shards = Shards.if_wanted(opened, self._lease, self._options)
                    if not await self._acquire(opened):
                        return Ending(await self._status())
            except RunCancelled as error:
                return Ending(await self._status(), self._why_cancelled(error))
            except SetupError:
                raise
            except Exception as error:
                if (
                    isinstance(error, FatalError)
                    or self._session.classify(error) != ErrorClass.FATAL
                ):
                    await self._fail(error)
                reason = self._session.address.mask(str(error))
                raise SetupError(f"{self._name} cannot start: {reason}") from error
            return await self._run_leased(opened, holds, shards)

    def _kind(self) -> Kind:
        """Made only when it is needed, since a finished migration's table may be gone."""
        if (kind := self._session.kind) is None:
            kind = self._recipe.kind()
            self._session = replace(self._session, kind=kind)
            self._cleanup.push_async_callback(kind.close)
        return kind

    async def _is_done(self) -> bool:
        return self._stored.done and await is_still_done(self._session, self._recipe, self._stored)

    async def _choose_start(self, opened: Opened) -> Start:
        return await choose_start(opened, self._stored, self._options)

    async def _status(self) -> Status:
        return self._stored.status()

    async def _holds(self) -> list[Hold]:
        options, holds = self._options, []
        if options.throttle is not None:
            holds.append(throttle_hold(self._name, options.throttle))
        if options.max_lag is not None:
            lag = lag_hold(self._session, options.max_lag, options.replicas)
            holds.append(await self._cleanup.enter_async_context(lag))
        return holds

    async def _dry_run(self, opened: Opened, holds: Sequence[Hold]) -> Status:
        start, revisit = await self._choose_start(opened), []
        stored = replace(self._stored, checkpoints=start.checkpoints(self._stored))
        if start.keeps_skipped and stored.skipped and not self._options.accept_skipped:
            revisit = await self._session.retrying(lambda: load_skipped(self._store, self._name))
        gate = Gate(self._session, None, holds, pause=self._options.pause)
        return await DryRun(
            opened, gate, self._options, stored, revisit, await self._status()
        ).run()

    async def _acquire(self, opened: Opened) -> bool:
        """Take the lease, waiting out a dead holder's. False if another has finished the work."""
        seen = None
        while True:
            record = self._stored.record or {}
            holder = record.get("token"), record.get("lease_expires")
            if holder[0] == self._lease.token:
                return True
            if self._stored.done and not self._options.restart and await self._is_done():
                return False
            if seen not in (None, holder):
                raise RunningElsewhere  # its holder shows a sign of life
            if self._stored.leased:
                if seen is None:
                    _log.info("%s is leased. Waiting to see if its runner is alive.", self._name)
                await self._session.wait(min(POLL_SECONDS, self._lease.seconds / 8))
            else:
                await self._take(opened)
            seen = holder
            self._stored = await self._session.load(self._name)

    async def _take(self, opened: Opened) -> None:
        """Take the lease, upgrade the state and set the checkpoints, all in one transaction."""
        store, lease, stored = self._store, self._lease, self._stored
        start, total = await self._choose_start(opened), await opened.total()
        processed = sum(each.processed for each in start.checkpoints(stored))

        async def take() -> None:
            now, plan = await store.now(), replace(opened.plan, state_id=await store.state_id())
            values = (start.resumed or {"format_version": FORMAT_VERSION, "started_at": now}) | {
                "state": "running",
                "plan": plan.dumps(),
                "limits": json.dumps(dict(opened.limits)),
                "error": None,
                "ended_at": None,
                "cancelled": 0,
                "throttled": 0,
            }
            if not await lease.take(store, stored, values, now):
                return
            await start.clear(store, stored)
            await store.change("checkpoints", {"token": lease.token}, name=self._name)
            await self._ledger().add([replace(each, updated_at=now) for each in start.added])
            await store.add("runs", new_run(lease, now, processed, total, self._patience(opened)))

        await self._session.retrying(store.create_state)
        await self._session.write(take)

    def _patience(self, opened: Opened) -> float:
        """How long after one attempt the next has surely ended."""
        margin = _STUCK_MARGIN_SECONDS if opened.ends_in_time else _STUCK_SECONDS
        return self._options.pause + opened.limits.get("time", 0) + margin

    def _ledger(self) -> Ledger:
        return Ledger(self._store, self._lease, self._recipe.settings.max_skipped)

    async def _control(self) -> str | None:
        """What others have asked of this run, through the stored state."""
        record = await self._lease.check(self._store)
        if record["cancelled"]:
            raise RunCancelled
        return PAUSED if record["state"] == "paused" else None

    async def _run_leased(
        self, opened: Opened, holds: Sequence[Hold], shards: Shards | None
    ) -> Ending:
        session, options = self._session, self._options
        tracker = Tracker(session, self._lease, self._stored, options.on_batch)
        gate = Gate(
            session, self._control, holds, pause=options.pause, announce=tracker.waiting_for
        )
        OBSERVERS.notify(self._stored.status())
        state, failure, cancelled = "cancelled", None, None
        try:
            async with self._lease.kept(session.address, session.stop), within_grace(session.stop):
                ledger = self._ledger()
                passes = Passes(opened, gate, ledger, tracker, options.fixed_batch_size)
                if not options.accept_skipped:
                    await passes.revisit()
                await (passes.scan() if shards is None else shards.scan(gate, ledger, tracker))
                await passes.verify()
            state = "done" if options.accept_skipped else "partial"
        except RunCancelled as error:
            cancelled = error
        except Exception as error:
            state, failure = "failed", error
        finally:
            self._stored = tracker.stored
            await self._release(state, failure)
            OBSERVERS.notify(self._stored.status())
        if failure is not None:
            await self._fail(failure)
        status = await self._status()
        if status.state == "done":
            return Ending(status)
        if cancelled is not None or not status.skipped:
            return Ending(status, self._why_cancelled(cancelled or RunCancelled()))
        rows = f"{status.skipped:,} row{'s' * (status.skipped != 1)}"
        return Ending(status, f"has {rows} that it skipped or that failed verify")

    async def _release(self, state: str, failure: Exception | None) -> None:
        """`state` is what to store, unless the checkpoints say that it is done."""
        store, name = self._store, self._name

        async def release() -> None:
            self._stored = stored = await load_stored(store, name)
            await self._lease.note(
                store,
                state="done" if stored.done else state,
                error=None if failure is None or stored.done else self._message(failure),
                ended_at=stored.now,
                token=None,
            )

        session = self._session.hurried()
        try:
            async with asyncio.timeout(_RELEASE_SECONDS):
                await session.write(release)
                self._stored = await session.load(name)
        except Exception as error:
            reason = session.address.mask(str(error))
            _log.warning("the lease of %r is left to lapse: %s", name, reason)
            # Skipped rows are not accepted until that is stored.
            ended = {"state": "partial" if state == "done" else state, "token": None}
            self._stored = replace(self._stored, record=(self._stored.record or {}) | ended)

    def _why_cancelled(self, error: RunCancelled) -> str:
        if isinstance(error, RunningElsewhere):
            return f"is being run by another process. {error}".rstrip(". ")
        return str(error) or str(cancellation(self._session.stop)) or "was cancelled"

    def _message(self, error: Exception) -> str:
        failure, session = FatalError.of(error), self._session
        reason = failure.reason
        if self._store.classify(error) is ErrorClass.RECONNECT:
            reason = f"the database is out of reach, busy or read-only: {reason}"
        elif session.classify(error) is ErrorClass.RECONNECT:
            reason = str(error)
        if session.classify(failure.__cause__ or error) in (ErrorClass.RECONNECT, ErrorClass.HALT):
            reason = session.address.mask(reason)
        count = self._stored.processed
        return storable(
            f"{self._name} stopped{failure.place and ' at '}{failure.place}: {reason}\n"
            f"{count:,} {'row is' if count == 1 else 'rows are'} done. "
            f"{failure.advice or 'Remove the cause and run again to resume.'}"
        )

    async def _fail(self, error: Exception) -> NoReturn:
        message, failure = self._message(error), FatalError.of(error)
        status = replace(await self._status(), state="failed", error=message)
        raise MigrationFailedError(message, status, failure.key) from failure.__cause__
