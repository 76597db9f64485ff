"""The course of a run: from taking the lease, through its passes, to giving the lease back."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

from carpool.migrations._engine.blocking import cancellation, within_grace
from carpool.migrations._engine.checkpoints import Superseded
from carpool.migrations._engine.database import POLL_SECONDS
from carpool.migrations._engine.dry_run import DryRun
from carpool.migrations._engine.lease import change_if_unchanged
from carpool.migrations._engine.loop import BatchLoop
from carpool.migrations._engine.run import OBSERVERS, Run
from carpool.migrations._engine.shards import Shards
from carpool.migrations._engine.start import (
    Start,
    choose_start,
    compare_finished,
    defined_clauses,
    edited_plan,
    refuse_undoing,
)
from carpool.migrations._engine.state import load_stored, set_controls
from carpool.migrations._engine.throttle import Check, Throttle, lag_check, user_check
from carpool.migrations._kinds.protocol import RemoteKind
from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.errors import (
    FatalError,
    MigrationFailedError,
    RunCancelled,
    RunningElsewhere,
    SetupError,
    Stopped,
    UnreachableError,
    storable,
)
from carpool.migrations._model.plan import Plan
from carpool.migrations._model.state import CANCEL_ASKED, FORMAT_VERSION, Record
from carpool.migrations._model.status import State, Status
from carpool.migrations._model.stored import Stored
from carpool.migrations.stores._protocol import ErrorClass

_log = logging.getLogger("carpool")

# The lease lapses by itself, so giving it back is not worth a long wait.
_RELEASE_SECONDS = 10


class Ending(NamedTuple):
    status: Status
    unfinished: str | None = None  # why, though it did not fail. It reads on from "it"


class Runner:
    """`stopped` is what has stopped the series: the migration may be found done, and no more."""

    def __init__(self, run: Run, stopped: Stopped | None = None) -> None:
        self._run, self._stopped = run, stopped
        self._cleanup = contextlib.AsyncExitStack()

    async def run(self) -> Ending:
        """Raises `SetupError` with nothing written, or `MigrationFailedError`."""
        run = self._run
        async with self._cleanup:
            self._cleanup.push_async_callback(run.close)
            try:
                async with within_grace(run.database.stop, run.timings.grace):
                    await run.load()
                    if await self._is_left_alone():
                        return Ending(await self._status())
                    if self._stopped is not None:
                        raise self._stopped
                    if not await self._open():
                        return Ending(await self._status())
                    checks = await self._checks()
                    if run.options.dry_run:
                        return Ending(await self._dry_run(checks))
                    shards = Shards.if_wanted(run)
                    if not await self._acquire():
                        return Ending(await self._status())
            except RunCancelled as error:
                return self._cancelled(await self._status(), self._cause(error))
            except SetupError:
                raise
            except Exception as error:
                database = run.database
                if isinstance(error, FatalError) or database.classify(error) != ErrorClass.FATAL:
                    await self._fail(error)
                reason = database.address.mask(str(error))
                raise SetupError(f"{run.name} cannot start: {reason}") from error
            return await self._run_leased(checks, shards)

    async def _is_left_alone(self) -> bool:
        run = self._run
        refuse_undoing(run)
        if run.options.restart or not await self._is_done():
            return False
        if not run.recipe.settings.recurring or run.options.only_if_empty:
            return True
        run.options = replace(run.options, reset=True)  # a new round
        return False

    async def _is_done(self) -> bool:
        run, options = self._run, self._run.options
        if not run.stored.done:
            return False
        found = await compare_finished(
            run.database, run.recipe, run.stored, accept_edit=options.accept_edit
        )
        if run.recipe.settings.recurring:
            return True
        if found.edits and not found.unverified and not options.dry_run and not self._stopped:
            await self._record_edit()
        return not found.unverified

    async def _record_edit(self) -> None:
        """It needs no lease, and no table: a finished migration's may be gone."""
        run, record = self._run, self._run.stored.record
        assert record is not None
        values = {"plan": edited_plan(run.recipe, run.stored)}
        if not await run.database.write(lambda: change_if_unchanged(run.store, record, values)):
            raise RunningElsewhere
        _log.info("%s stays done, with its new definition.", run.name)
        await run.load()

    async def _open(self) -> bool:
        """False if it was only to be marked as done, and has rows to scan or is marked already."""
        run = self._run
        if not run.options.only_if_empty:
            await run.open()
            return True
        try:
            await run.open()
        except SetupError as error:
            if isinstance(error, UnreachableError) or not await self._mark_empty_table_done():
                raise
            return False
        uppers = await run.uppers()
        return bool(uppers) and all(upper is None for upper in uppers)

    async def _mark_empty_table_done(self) -> bool:
        """A table that cannot be scanned, as for want of a key, needs no scan if it is empty."""
        run, store = self._run, self._run.store
        if run.stored.checkpoints or (name := run.recipe.table()) is None:
            return False
        table = await run.database.read(lambda: store.table(name))
        if not await run.database.read(table.is_empty):
            return False
        verify = run.recipe.settings.verify
        run.plan = Plan(table=table.name, verify=verify, **defined_clauses(run.recipe))
        parts = [0] if verify is None else [0, -1]
        added = [Checkpoint(part=part, range_index=0, upper=None, done=True) for part in parts]
        await self._take(Start(added=added), 0)
        await self._release("done", None, None)
        return True

    async def _choose_start(self) -> Start | None:
        """None if another process has left nothing to do."""
        return await choose_start(self._run)

    async def _total(self) -> int | None:
        return await self._run.total()

    def _controls(self) -> Record:
        """What to record in `controls`, with the lease."""
        settings = self._run.recipe.settings
        return {
            "recurring": int(settings.recurring),
            "reversible": int(settings.reversible),
            "undoing": 0,
        }

    async def _status(self) -> Status:
        return self._run.stored.status()

    async def _checks(self) -> list[Check]:
        run, options, checks = self._run, self._run.options, []
        if options.throttle is not None:
            checks.append(user_check(run.name, options.throttle))
        if options.max_lag is not None:
            lag = lag_check(run.database, options.max_lag, options.replicas)
            checks.append(await self._cleanup.enter_async_context(lag))
        return checks

    async def _dry_run(self, checks: Sequence[Check]) -> Status:
        run, start, before = self._run, await self._choose_start(), await self._status()
        assert start is not None  # Only an undo has none, and that has no dry run.
        retries = start.keeps_skipped and not start.accepts_skipped
        revisit = await run.skipped(accepted=False) if retries else []
        stored = run.stored
        run.stored = replace(stored, checkpoints=start.checkpoints(stored))
        try:
            return await DryRun(run, Throttle(run, None, checks), before).status(revisit)
        finally:
            run.stored = stored

    async def _acquire(self) -> bool:
        """Take the lease, waiting out a dead holder's. False if another has finished the work."""
        run, seen = self._run, None
        while True:
            record = run.stored.record or {}
            holder = record.get("token"), record.get("lease_expires")
            if holder[0] == run.lease.token:
                return True
            if run.stored.done and not run.options.restart and await self._is_done():
                return False
            if seen not in (None, holder):
                raise RunningElsewhere  # its holder shows a sign of life
            if run.stored.leased:
                if seen is None:
                    _log.info("%s is leased. Waiting to see if its runner is alive.", run.name)
                await run.database.wait(min(POLL_SECONDS, run.timings.lease / 8))
            elif (start := await self._choose_start()) is None:
                return False
            else:
                await self._take(start, await self._total())
            seen = holder
            await run.load()

    async def _take(self, start: Start, total: int | None) -> None:
        """Take the lease, upgrade the state and set the checkpoints, all in one transaction.

        So a runner that is killed leaves either the old format or the new.
        """
        run, store, stored = self._run, self._run.store, self._run.stored
        processed = sum(each.processed for each in start.checkpoints(stored))

        async def take() -> None:
            now, plan = await store.now(), replace(run.plan, state_id=await store.state_id())
            values = {
                "format_version": FORMAT_VERSION,
                "state": "running",
                "plan": plan.dumps(),
                "limits": json.dumps(dict(run.limits)),
                "error": None,
                "ended_at": None,
                "cancelled": 0,
                "throttled": 0,
            }
            if not start.keeps_scan:
                values["started_at"] = now
            if not await run.lease.take(store, stored, values, now):
                return
            await start.clear(store, stored)
            await store.change("checkpoints", {"token": run.lease.token}, name=run.name)
            await run.checkpoints.add([replace(each, updated_at=now) for each in start.added])
            await store.add("runs", run.new_record(now, processed, total))
            await set_controls(store, run.name, stopped_by=None, **self._controls())

        await run.database.retrying(store.create_state)
        await run.database.write(take)

    async def _run_leased(self, checks: Sequence[Check], shards: Shards | None) -> Ending:
        run, stop = self._run, self._run.database.stop
        throttle = Throttle(run, run.read_requests, checks)
        run.start_reporting()
        # An interrupt, which no clause here catches, leaves these as they are.
        state, failure = "cancelled", None
        cancelled: RunCancelled | None = Stopped("signal")
        try:
            async with (
                run.lease.kept(run.database.address, stop),
                within_grace(stop, run.timings.grace),
            ):
                await self._passes(throttle, shards)
            state, cancelled = "partial", None
        except RunCancelled as error:
            cancelled = self._cause(error)
        except Exception as error:
            state, failure, cancelled = "failed", error, None
        finally:
            await self._release(state, failure, cancelled)
            OBSERVERS.notify(run.stored.status())
        if failure is not None:
            await self._fail(failure)
        status = await self._status()
        if finished := self._ending(status):
            return finished
        if cancelled is not None or not status.skipped:
            return self._cancelled(status, cancelled or RunCancelled())
        left = status.skipped - run.stored.accepted
        return Ending(status, self._unfinished(f"{left:,} row{'s' * (left != 1)}"))

    async def _passes(self, throttle: Throttle, shards: Shards | None) -> None:
        run, loop = self._run, BatchLoop(self._run, throttle)
        await _retry_skipped(run, loop)
        await (_scan(run, loop) if shards is None else shards.scan(throttle))
        await _verify(run, loop)

    def _ending(self, status: Status) -> Ending | None:
        """None unless the work is finished."""
        if status.state != "done":
            return None
        # A cancel that was too late for this migration still stops the series.
        too_late = (self._run.stored.record or {}).get("cancelled") == CANCEL_ASKED
        return Ending(replace(status, stopped_by="cancel") if too_late else status)

    def _unfinished(self, rows: str) -> str:
        return f"has {rows} that it skipped or that failed verify"

    async def _note_end(self, stored: Stored, state: str, error: str | None) -> bool:
        """In the transaction that gives the lease back. False if there is no record of ours."""
        return await self._run.lease.note(
            self._run.store, state=state, error=error, ended_at=stored.now, token=None
        )

    async def _release(
        self, state: str, failure: Exception | None, cancelled: RunCancelled | None
    ) -> None:
        """`state` is what to store, unless the checkpoints say that it is done."""
        run, store = self._run, self._run.store
        stopped_by = cancelled.by if isinstance(cancelled, Stopped) else None

        async def release() -> None:
            run.stored = stored = await load_stored(store, run.name)
            error = None if failure is None or stored.done else self._message(failure)
            still_held = await self._note_end(stored, "done" if stored.done else state, error)
            if still_held and stopped_by and not stored.done:
                await set_controls(store, run.name, stopped_by=stopped_by)

        database = run.database.hurried()
        try:
            async with asyncio.timeout(_RELEASE_SECONDS):
                await database.write(release)
                run.stored = await database.load(run.name)
        except Exception as error:
            reason = database.address.mask(str(error))
            _log.warning("the lease of %r is left to lapse: %s", run.name, reason)
            ended = (run.stored.record or {}) | {"state": state, "token": None}
            run.stored = replace(run.stored, record=ended, leased=False)

    def _cause(self, error: RunCancelled) -> RunCancelled:
        """A kind raises a bare one for our stop, and for a cancel in the system that it drives."""
        if type(error) is not RunCancelled:
            return error
        stop = self._run.database.stop
        if stop.aborted:
            return cancellation(stop)
        return error if error.args else Stopped("cancel")

    def _cancelled(self, status: Status, error: RunCancelled) -> Ending:
        if isinstance(error, RunningElsewhere):
            return Ending(status, f"is being run by another process. {error}".rstrip(". "))
        if isinstance(error, Stopped):
            status = replace(status, stopped_by=error.by)
        if error is self._stopped:
            return Ending(status, f"was not begun, since the series {error}")
        return Ending(status, str(error) or "was cancelled")

    def _message(self, error: Exception) -> str:
        failure, database = FatalError.of(error), self._run.database
        reason = failure.reason
        if database.store.classify(error) is ErrorClass.RECONNECT:
            reason = f"the database is out of reach, busy or read-only: {reason}"
        elif database.classify(error) is ErrorClass.RECONNECT:
            reason = str(error)
        if database.classify(failure.__cause__ or error) in (ErrorClass.RECONNECT, ErrorClass.HALT):
            reason = database.address.mask(reason)
        count, is_undo = self._run.stored.processed, self._run.options.undo
        subject = f"the undo of {self._run.name}" if is_undo else self._run.name
        advice = failure.advice or "Remove the cause and run again to resume."
        advice = advice.replace("un again", "un the undo again") if is_undo else advice
        return storable(
            f"{subject} stopped{failure.place and ' at '}{failure.place}: {reason}\n"
            f"{count:,} {'row is' if count == 1 else 'rows are'} done. {advice}"
        )

    async def _fail(self, error: Exception) -> NoReturn:
        message, failure = self._message(error), FatalError.of(error)
        status = await self._status()
        state: State = "undoing" if status.state == "undoing" else "failed"
        status = replace(status, state=state, error=message)
        raise MigrationFailedError(message, status, failure.key) from failure.__cause__


class RemoteRunner(Runner):
    """For a migration whose checkpoint another system keeps. What that says always prevails."""

    _found_done: Status | None = None

    @property
    def _kind(self) -> RemoteKind:
        assert isinstance(self._run.kind, RemoteKind)
        return self._run.kind

    async def _is_done(self) -> bool:
        kind, run = self._kind, self._run
        status = await run.database.retrying(lambda: kind.status(run.stored.status()))
        is_done = status.state == "done"
        self._found_done = status if is_done and not run.recipe.settings.recurring else None
        return is_done

    async def _open(self) -> bool:
        if self._run.options.max_rows is not None:
            raise SetupError(
                f"{self._run.name} runs in another system, which cannot stop at an exact row, so "
                "max_rows does not apply. Try it with a dry run."
            )
        return await super()._open()

    async def _choose_start(self) -> Start:
        kind, stored, options = self._kind, self._run.stored, self._run.options
        if options.restart:
            await self._run.database.retrying(lambda: kind.rewind(options.cursor))
        elif stored.is_remote and not stored.scanned:
            return Start(keeps_scan=True)
        size = None if options.restart else stored.batch_size
        return Start(added=[Checkpoint(part=0, range_index=0, upper=None, batch_size=size)])

    async def _status(self) -> Status:
        kind, stored = self._kind, self._run.stored.status()
        if self._found_done is None:
            # How the run ended matters more than the word of a system that is down.
            with contextlib.suppress(Exception):
                return await self._run.database.hurried().retrying(lambda: kind.status(stored))
        return self._found_done or stored

    async def _fail(self, error: Exception) -> NoReturn:
        if isinstance(error, SetupError):
            raise error
        await super()._fail(error)


# The passes of a run, in order. Each resumes one that an earlier run began.


async def _retry_skipped(run: Run, loop: BatchLoop) -> None:
    """It needs no position of its own: a row leaves the list in the commit that mends it."""
    left = await run.skipped(accepted=False)
    while left:
        _, result = await loop.advance(run.stored.checkpoints[0], revisit=left)
        del left[: result.scanned]
        await run.reload()


async def _scan(run: Run, loop: BatchLoop) -> None:
    while current := run.stored.to_scan():
        await _finish(run, loop, current[0], frozenset())


async def _verify(run: Run, loop: BatchLoop) -> None:
    while current := run.stored.current():
        if current[0].upper is None:
            await _set_upper(run, current[0])
        else:
            listed = frozenset(skip.row_id for skip in await run.skipped(accepted=True))
            await _finish(run, loop, current[0], listed)


async def _finish(run: Run, loop: BatchLoop, at: Checkpoint, skipped: frozenset[str]) -> None:
    while not at.done:
        at, result = await loop.advance(at, skipped=skipped)
        kept = sum(map(len, result.deltas))
        await (run.reload() if result.skipped else run.saved(at, undoable=kept))


async def _set_upper(run: Run, checkpoint: Checkpoint) -> None:
    upper = (await run.uppers())[checkpoint.range_index]
    bounded = replace(checkpoint, upper=upper, done=upper is None)
    try:
        checkpoint = await run.database.write(lambda: run.checkpoints.save(bounded))
    except Superseded:
        checkpoint = await run.database.retrying(lambda: run.checkpoints.reload(bounded))
    await run.saved(checkpoint)
