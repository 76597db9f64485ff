"""The one batch loop: run a batch, checkpoint it, and decide what a failure calls for."""

import asyncio
import contextlib
import random
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

from carpool.migrations._engine.checkpoints import Attempt, Superseded, TooManySkipped
from carpool.migrations._engine.database import HELD_UP, POLL_SECONDS, Database, transaction
from carpool.migrations._engine.lease import LeaseLost
from carpool.migrations._engine.run import MOST_SCHEMA_CHANGES, Run
from carpool.migrations._engine.sizing import Sizing
from carpool.migrations._engine.throttle import Throttle
from carpool.migrations._kinds.protocol import (
    Batch,
    RemoteKind,
    Replay,
    Request,
    Result,
    Skip,
    TableKind,
    Unreadable,
)
from carpool.migrations._kinds.undo.log import UndoLog
from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.errors import (
    FatalError,
    LimitExceededError,
    OverLimit,
    RunCancelled,
    SchemaChanged,
    Stopped,
)
from carpool.migrations._model.specs import METRICS, Limits
from carpool.migrations.stores._protocol import Connection, ErrorClass, Mode

# How many batches after a conflict lock what they read.
_LOCKING_BATCHES = 8


class _OutOfTime(TimeoutError):
    """We cancelled the batch at its time limit."""


class FirstRowFails(FatalError):
    """The row after the checkpoint does not go through, even in a batch of its own."""


class _FailedAttempt(NamedTuple):
    error: Exception
    error_class: ErrorClass
    metric: str | None = None  # the limit that is to blame

    @property
    def halves(self) -> bool:
        """Whether fewer rows may go through, or at least bring the culprit to the front."""
        narrowed = isinstance(self.error, Unreadable | TooManySkipped)
        return narrowed or self.error_class in (
            ErrorClass.TIMEOUT,
            ErrorClass.TOO_LARGE,
            ErrorClass.CONFLICT,
        )

    @property
    def outcome(self) -> str:
        """What the history calls it."""
        if isinstance(self.error, Replay | SchemaChanged):
            return "replayed"
        return "error" if self.error_class is ErrorClass.HALT else self.error_class.value


class Advance(NamedTuple):
    checkpoint: Checkpoint
    result: Result


async def commit_together(
    store: Connection,
    mode: Mode,
    time_limit: float | None,
    apply: Callable[[], Awaitable[Result]],
    save: Callable[[Result], Awaitable[Advance]],
) -> Advance:
    """A batch and its checkpoint land together or not at all, so no row is changed twice."""
    async with transaction(store, mode, time_limit):
        return await save(await apply())


class BatchLoop:
    """Runs the batches of one migration in one process. In a dry run, each is rolled back."""

    def __init__(self, run: Run, throttle: Throttle, size: int | None = None) -> None:
        self._run, self._throttle = run, throttle
        self._kind, self._database = run.kind, run.database
        settings, fixed = run.recipe.settings, run.options.fixed_batch_size
        size = size or run.stored.batch_size or settings.initial_batch_size
        self._sizing = Sizing(run.limits, size, settings.target, fixed, run.kind.width)
        self._number = self._locking_batches = 0
        self._must_reopen = False
        # After any failure the checkpoint is read again, since a commit may have landed unseen.
        self._in_doubt = False
        self._unsaved: list[Attempt] = []

    async def advance(
        self,
        checkpoint: Checkpoint,
        *,
        skipped: Set[str] = frozenset(),
        revisit: Sequence[Skip] = (),
        preview: bool = False,
    ) -> Advance:
        """Try until one batch from this checkpoint has gone through.

        The keywords are those of a `Request`. A batch takes only the first of `revisit`.
        """
        run = self._run
        if run.rows_left == 0:
            raise Stopped("max_rows")
        self._checkpoint = checkpoint
        self._skipped, self._revisit, self._preview = skipped, revisit, preview
        self._conflicts = self._schema_changes = 0
        # That of the last attempt to reach its commit. A shard's dead forerunner leaves none.
        self._committing = Result(position=None, done=False, scanned=0)
        self._number += 1
        advance = None
        while advance is None:
            await self._throttle.wait()
            advance = await self._database.retrying(self._attempt)
        self._locking_batches = max(self._locking_batches - 1, 0)
        result = advance.result
        if advance.checkpoint.batches > checkpoint.batches:
            self._throttle.rest(max(run.options.pause, result.rest))
        if run.rows_left is not None:
            handed = result.selected if isinstance(self._kind, TableKind) else result.scanned
            run.rows_left = max(run.rows_left - handed, 0)
        return advance

    async def _attempt(self) -> Advance | None:
        """Only a lost connection, or what ends the run, is raised."""
        if self._in_doubt and await self._reread_checkpoint():
            return Advance(self._checkpoint, self._committing)
        request, started, batch = self._request(), time.monotonic(), None
        try:
            if self._must_reopen:
                await self._run.reopen()
                self._must_reopen = False
            batch = self._kind.batch(request)
            return await self._run_batch(batch, request, started)
        except Superseded:
            self._in_doubt = True
        except RunCancelled:
            raise
        except Exception as error:
            self._in_doubt = True
            failed = _classified(self._database, error)
            if batch is not None:
                usage = dict(batch.usage())
                self._unsaved.append(Attempt(started, request.size, 0, usage, failed.outcome))
            try:
                await self._recover(failed, request, batch)
            except FatalError:
                await self._before_failing()
                raise
        return None

    async def _before_failing(self) -> None:
        """Store the failed attempts. An error after a takeover may be the rival's doing."""
        try:
            await self._reread_checkpoint()
        except LeaseLost:
            raise
        except Exception:
            return

    def _request(self) -> Request:
        run, checkpoint, sizing = self._run, self._checkpoint, self._sizing
        options, size = run.options, sizing.size
        if run.rows_left is not None and (self._revisit or not isinstance(self._kind, TableKind)):
            size = min(size, run.rows_left)  # since every one of these counts as selected
        first = self._revisit[:size]
        revisit = [skip for skip in first if skip.range_index == first[0].range_index]
        return Request(
            range_index=revisit[0].range_index if revisit else checkpoint.range_index,
            after=checkpoint.position,
            upto=checkpoint.upper,
            uppers=run.stored.uppers(),
            size=len(revisit) or size,
            number=self._number,
            limits=sizing.limits,
            stop_share=sizing.stop_share,
            stop=self._database.stop,
            dry_run=bool(options.dry_run),
            skipped=self._skipped,
            verifying=checkpoint.verifying,
            revisit=revisit,
            skip_any=options.dry_run == "all" and isinstance(self._kind, TableKind),
            preview=self._preview,
            reversible=run.recipe.settings.reversible,
            most_selected=run.rows_left,
            more_to_come=not (options.dry_run or options.pause) and run.rows_left is None,
        )

    async def _run_batch(self, batch: Batch, request: Request, started: float) -> Advance:
        store, limit = self._run.store, self._run.time_limit
        optimistic = self._kind.reads_first and not self._locking_batches
        mode = Mode.OPTIMISTIC if optimistic else Mode.LOCKING

        async def apply() -> Result:
            await self._run.check_table_id()
            result: Result = await timed(batch.apply())
            return result

        async def save(result: Result) -> Advance:
            size, usage = batch.size or request.size, dict(batch.usage())
            saved = await self._save(request, result, Attempt(started, size, 0, usage, "committed"))
            self._committing = result
            return Advance(saved, result)

        async def transact() -> Advance:
            if not request.dry_run:
                return await commit_together(store, mode, limit, apply, save)
            async with transaction(store, mode, limit, commit=False):
                return await save(await apply())

        async with _time_limit(limit) as timed:
            await (timed(batch.prepare()) if self._run.ends_in_time else batch.prepare())
            if not batch.only_writes:
                return await transact()
            batch.prefetch()
            return await store.hand_over(transact())

    async def _save(self, request: Request, result: Result, attempt: Attempt) -> Checkpoint:
        """Write what a batch did, in its transaction. It awaits nothing but the store."""
        old, transactional = self._checkpoint, self._kind.transactional
        rows, counted = result.scanned - result.repeats, result.scanned > 0 or not transactional
        new = replace(old, changed=old.changed + result.changed, batches=old.batches + counted)
        if not request.revisit:
            if transactional and result.position == old.position and not result.done:
                raise FatalError("the scan did not advance, so it would never end")
            processed = old.processed + (0 if request.verifying else rows)
            processed = processed if result.total is None else result.total
            new = replace(new, position=result.position, done=result.done, processed=processed)
        self._sizing.follow(self._run.limits)
        self._sizing.succeeded(result.scanned, attempt.usage)
        if request.dry_run:
            return self._sized(new)
        writer = self._run.checkpoints
        new = await writer.save(self._sized(new), [attempt._replace(rows=rows)] if counted else [])
        if result.deltas:
            await UndoLog(self._run.store, self._run.name).append(new.part, result.deltas)
        if request.revisit:
            tried = request.revisit[: result.scanned]
            verification = [each.part for each in self._run.stored.checkpoints if each.verifying]
            await writer.revisited(tried, result.skipped, verification, new.updated_at)
        elif result.skipped:
            await writer.skip(result.skipped, result.scanned, new.updated_at)
        return new

    def _sized(self, checkpoint: Checkpoint) -> Checkpoint:
        return replace(checkpoint, batch_size=self._sizing.size, limiting=self._sizing.limiting)

    async def _reread_checkpoint(self) -> bool:
        """Read the checkpoint, and add the failed attempts to it. True if a batch had landed."""
        store, writer, old = self._run.store, self._run.checkpoints, self._checkpoint
        new = old
        while not self._run.options.dry_run:
            new = await writer.reload(old)
            if new.version != old.version:
                self._unsaved = []
            if not self._unsaved:
                break
            retries = new.retries + sum(each.outcome != "error" for each in self._unsaved)
            try:
                async with transaction(store, Mode.LOCKING):
                    failed = self._sized(replace(new, retries=retries))
                    new = await writer.save(failed, self._unsaved)
                break
            except Exception as error:
                if not isinstance(error, Superseded) and store.classify(error) not in HELD_UP:
                    raise
                await self._database.wait(POLL_SECONDS / 10)
        self._checkpoint, self._in_doubt, self._unsaved = new, False, []
        return new.batches > old.batches or new.done > old.done

    async def _recover(self, failed: _FailedAttempt, request: Request, batch: Batch | None) -> None:
        """Prepare the next attempt after a failed one, or raise."""
        error, conflict = failed.error, failed.error_class is ErrorClass.CONFLICT
        backoff = self._run.timings.conflict_backoff
        self._sizing.follow(self._run.limits)
        if isinstance(error, Replay):
            return
        if isinstance(error, SchemaChanged):
            self._must_reopen = True
            self._schema_changes += 1
            if self._schema_changes > MOST_SCHEMA_CHANGES:
                raise FatalError("the table's schema keeps changing.")
            return
        if failed.error_class is ErrorClass.RECONNECT:
            raise error
        if not failed.halves:
            raise FatalError.of(error)
        if conflict:
            self._locking_batches = _LOCKING_BATCHES
            self._sizing.conflicted()
        count = 1 if batch is None else min(request.size, batch.available or request.size)
        if isinstance(error, TooManySkipped):
            count = error.scanned
        if count > 1:
            self._sizing.failed(count, failed.metric)
        elif conflict and self._conflicts < len(backoff):
            self._throttle.rest(backoff[self._conflicts] * random.uniform(0.75, 1.25))
            self._conflicts += 1
        else:
            raise await _final_error(self._run, failed, request)


@contextlib.asynccontextmanager
async def _time_limit(limit: float | None) -> AsyncIterator[Callable[[Awaitable[Any]], Any]]:
    """Gives a function that awaits a step, on any thread, and cancels the block if that is slow.

    It is for a batch whose function awaits for ever, or whose server has fallen silent.
    """
    loop, deadline = asyncio.get_running_loop(), asyncio.timeout(None)
    is_open, home = True, threading.current_thread()

    def set_deadline(when: float | None) -> None:
        if threading.current_thread() is not home:
            loop.call_soon_threadsafe(set_deadline, when)
        elif is_open and not deadline.expired():
            deadline.reschedule(when)

    async def timed(step: Awaitable[Any]) -> Any:
        if limit is None:
            return await step
        # A little later than the server and the meter, whose errors say more.
        set_deadline(loop.time() + limit + min(limit / 10, 0.25))
        try:
            return await step
        finally:
            set_deadline(None)

    try:
        async with deadline:
            yield timed
    except Exception:
        if deadline.expired():
            raise _OutOfTime("the batch was cancelled at its time limit") from None
        raise
    finally:
        is_open = False


def _classified(database: Database, error: Exception) -> _FailedAttempt:
    if isinstance(error, LimitExceededError):
        return _FailedAttempt(error, ErrorClass.TOO_LARGE, error.metric)
    error_class = ErrorClass.TIMEOUT if isinstance(error, _OutOfTime) else database.classify(error)
    return _FailedAttempt(error, error_class, "time" if error_class is ErrorClass.TIMEOUT else None)


async def _final_error(run: Run, failed: _FailedAttempt, request: Request) -> FatalError:
    """The failure for a batch of one that still does not go through."""
    error = failed.error
    if isinstance(error, TooManySkipped):
        most, skip = run.recipe.settings.max_skipped, error.skip
        return FatalError(
            f"{skip.error}\nSkipping this row would be one more than max_skipped={most:,}.",
            skip.key,
            skip.place,
            "Remove the cause or raise max_skipped, and run again to resume.",
        )
    if isinstance(run.kind, RemoteKind):
        failure = run.kind.too_much(error)
    else:
        key, place = None, ""
        with contextlib.suppress(Exception):
            key, place = await run.read(lambda: run.kind.locate(request), run.time_limit)
        if isinstance(error, Unreadable):
            return FirstRowFails.of(error.__cause__ or error, key, place)
        reason, advice = _too_much(run, failed)
        failure = FirstRowFails(reason, key, place, advice)
    if isinstance(error, OverLimit | _OutOfTime):
        error = LimitExceededError(failed.metric, str(error)).with_traceback(error.__traceback__)
    failure.__cause__ = error
    return failure


def _too_much(run: Run, failed: _FailedAttempt) -> tuple[str, str]:
    """The reason, and the advice."""
    error, error_class, metric = failed
    detail = str(error).partition("\n")[0]
    if error_class is ErrorClass.CONFLICT:
        reason = f"this row kept conflicting with another transaction ({detail})."
        return reason, "Run again to resume once that is over."
    if not run.kind.transactional:
        return f"a step of one item is still too much: {detail}.", ""
    if error_class is ErrorClass.TIMEOUT and run.time_limit is not None:
        detail = f"takes longer than the time limit of {Limits.format('time', run.time_limit)}"
    elif not isinstance(error, OverLimit):
        detail = f"is too much: {detail}"
    advice = f"Raise Limits({metric}=...) and run again to resume." if metric in METRICS else ""
    return f"this row alone {detail}.", advice
