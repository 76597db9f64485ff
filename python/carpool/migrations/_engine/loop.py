"""The one batch loop: run a batch, checkpoint it, and decide what a failure calls for."""

import asyncio
import contextlib
import random
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from carpool.migrations._engine.gate import Gate
from carpool.migrations._engine.history import Attempt
from carpool.migrations._engine.ledger import Ledger, Superseded, TooManySkipped
from carpool.migrations._engine.opened import MOST_SCHEMA_CHANGES, Opened
from carpool.migrations._engine.session import HELD_UP, POLL_SECONDS, transaction
from carpool.migrations._engine.sizing import Sizing
from carpool.migrations._engine.verdicts import OutOfTime, Setback, judge, last_word
from carpool.migrations._kinds.protocol import Batch, Replay, Request, Result, Skip
from carpool.migrations._model.checkpoint import Checkpoint, Position
from carpool.migrations._model.errors import FatalError, RunCancelled, SchemaChanged
from carpool.migrations.stores._protocol import Connection, ErrorClass, Mode

CONFLICT_BACKOFF = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
# How many batches after a conflict lock what they read.
_LOCKING_BATCHES = 8


@dataclass(frozen=True, kw_only=True)
class Scope:
    """What a `Request` holds beyond a position and a size."""

    uppers: Sequence[Position | None]
    skipped: Set[str] = frozenset()
    revisit: Sequence[Skip] = ()  # range by range. A batch takes the first of them
    skip_any: bool = False
    preview: bool = False


class Advance(NamedTuple):
    checkpoint: Checkpoint
    result: Result | None  # None if the commit's answer was lost, and only the checkpoint tells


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
    """Runs the batches of one migration in one process. With no ledger, each is rolled back."""

    def __init__(
        self, opened: Opened, gate: Gate, ledger: Ledger | None, size: int | None, fixed: int | None
    ) -> None:
        self._opened, self._session, self._kind = opened, opened.session, opened.kind
        self._gate, self._ledger = gate, ledger
        settings = opened.recipe.settings
        size = size or settings.initial_batch_size
        self._sizing = Sizing(opened.limits, size, settings.target, fixed, opened.kind.width)
        self._number = self._locking_batches = 0
        self._conflicts = self._schema_changes = 0  # since the last batch that went through
        self._must_reopen = False
        # After any failure the checkpoint is read again, since a commit may have landed unseen.
        self._in_doubt = False
        self._unsaved: list[Attempt] = []

    async def advance(self, checkpoint: Checkpoint, scope: Scope) -> Advance:
        """Try until one batch from this checkpoint has gone through."""
        self._checkpoint, self._scope = checkpoint, scope
        self._conflicts = self._schema_changes = 0
        self._number += 1
        advance = None
        while advance is None:
            await self._gate.wait()
            advance = await self._session.retrying(self._attempt)
        self._locking_batches = max(self._locking_batches - 1, 0)
        if advance.checkpoint.batches > checkpoint.batches:
            self._gate.close_after_batch(advance.result.rest if advance.result else 0)
        return advance

    async def _attempt(self) -> Advance | None:
        """Only a lost connection, or what ends the run, is raised."""
        if self._in_doubt and await self._settle():
            return Advance(self._checkpoint, None)
        request, started, batch = self._request(), time.monotonic(), None
        try:
            if self._must_reopen:
                await self._opened.reopen()
                self._must_reopen = False
            batch = self._kind.batch(request)
            return await self._run(batch, request, started)
        except Superseded:
            self._in_doubt = True
        except RunCancelled:
            raise
        except Exception as error:
            self._in_doubt = True
            setback = judge(self._session, error)
            if batch is not None:
                usage = dict(batch.usage())
                self._unsaved.append(Attempt(started, request.size, 0, usage, setback.outcome))
            try:
                await self._recover(setback, request, batch)
            except FatalError:
                with contextlib.suppress(Exception):
                    await self._settle()
                raise
        return None

    def _request(self) -> Request:
        checkpoint, scope, sizing = self._checkpoint, self._scope, self._sizing
        first = scope.revisit[: sizing.size]
        revisit = [skip for skip in first if skip.range_index == first[0].range_index]
        return Request(
            range_index=revisit[0].range_index if revisit else checkpoint.range_index,
            after=checkpoint.position,
            upto=checkpoint.upper,
            uppers=scope.uppers,
            size=len(revisit) or sizing.size,
            number=self._number,
            limits=sizing.limits,
            stop_share=sizing.stop_share,
            stop=self._session.stop,
            dry_run=self._ledger is None,
            skipped=scope.skipped,
            verifying=checkpoint.verifying,
            revisit=revisit,
            skip_any=scope.skip_any,
            preview=scope.preview,
            more_to_come=self._ledger is not None and not self._gate.rests,
        )

    async def _run(self, batch: Batch, request: Request, started: float) -> Advance:
        store, limit = self._session.store, self._opened.time_limit
        optimistic = self._kind.reads_first and not self._locking_batches
        mode = Mode.OPTIMISTIC if optimistic else Mode.LOCKING

        async def transact() -> Advance:
            async def apply() -> Result:
                result: Result = await timed(batch.apply())
                return result

            async def save(result: Result) -> Advance:
                size, usage = batch.size or request.size, dict(batch.usage())
                attempt = Attempt(started, size, 0, usage, "committed")
                return Advance(await self._save(request, result, attempt), result)

            if self._ledger is not None:
                return await commit_together(store, mode, limit, apply, save)
            async with transaction(store, mode, limit, commit=False):
                return await save(await apply())

        async with _time_limit(limit) as timed:
            await (timed(batch.prepare()) if self._opened.ends_in_time else batch.prepare())
            if not batch.only_writes:
                return await transact()
            batch.prefetch()
            return await store.hand_over(transact())

    async def _save(self, request: Request, result: Result, attempt: Attempt) -> Checkpoint:
        """Write what a batch did, in its transaction."""
        old, transactional = self._checkpoint, self._kind.transactional
        rows, counted = result.scanned - result.repeats, result.scanned > 0 or not transactional
        new = replace(old, changed=old.changed + result.changed, batches=old.batches + counted)
        if not request.revisit:
            if transactional and result.position == old.position and not result.done:
                raise FatalError("the scan did not advance, so it would never end")
            processed = old.processed + (0 if request.verifying else rows)
            processed = processed if result.total is None else result.total
            new = replace(new, position=result.position, done=result.done, processed=processed)
        self._sizing.follow(self._opened.limits)
        self._sizing.succeeded(result.scanned, attempt.usage)
        if self._ledger is None:
            return self._sized(new)
        attempts = [attempt._replace(rows=rows)] if counted else []
        new = await self._ledger.save(self._sized(new), attempts)
        if request.revisit:
            tried = request.revisit[: result.scanned]
            await self._ledger.revisited(tried, result.skipped, new.updated_at)
        elif result.skipped:
            await self._ledger.skip(result.skipped, result.scanned, new.updated_at)
        return new

    def _sized(self, checkpoint: Checkpoint) -> Checkpoint:
        return replace(checkpoint, batch_size=self._sizing.size, limiting=self._sizing.limiting)

    async def _settle(self) -> bool:
        """Read the checkpoint, and add the failed attempts to it. True if a batch had landed."""
        store, ledger, old = self._session.store, self._ledger, self._checkpoint
        new = old
        while ledger is not None:
            new = await ledger.reload(old)
            if new.version != old.version:
                self._unsaved = []
            if not self._unsaved:
                break
            retries = new.retries + sum(each.outcome != "error" for each in self._unsaved)
            try:
                async with transaction(store, Mode.LOCKING):
                    failed = self._sized(replace(new, retries=retries))
                    new = await ledger.save(failed, self._unsaved)
                break
            except Exception as error:
                if not isinstance(error, Superseded) and store.classify(error) not in HELD_UP:
                    raise
                await self._session.wait(POLL_SECONDS / 10)
        self._checkpoint, self._in_doubt, self._unsaved = new, False, []
        return new.batches > old.batches or new.done > old.done

    async def _recover(self, setback: Setback, request: Request, batch: Batch | None) -> None:
        """Prepare the next attempt after a failed one, or raise."""
        error, verdict = setback.error, setback.verdict
        self._sizing.follow(self._opened.limits)
        if isinstance(error, Replay):
            return
        if isinstance(error, SchemaChanged):
            self._must_reopen = True
            self._schema_changes += 1
            if self._schema_changes > MOST_SCHEMA_CHANGES:
                raise FatalError("the table's schema keeps changing.")
            return
        if verdict is ErrorClass.RECONNECT:
            raise error
        if not setback.halves:
            raise FatalError.of(error)
        if verdict is ErrorClass.CONFLICT:
            self._locking_batches = _LOCKING_BATCHES
        count = 1 if batch is None else min(request.size, batch.available or request.size)
        if isinstance(error, TooManySkipped):
            count = error.scanned
        if count > 1:
            self._sizing.failed(count, setback.metric)
        elif verdict is ErrorClass.CONFLICT and self._conflicts < len(CONFLICT_BACKOFF):
            self._gate.close_for(CONFLICT_BACKOFF[self._conflicts] * random.uniform(0.75, 1.25))
            self._conflicts += 1
        else:
            raise await last_word(self._opened, setback, request)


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
            raise OutOfTime("the batch was cancelled at its time limit") from None
        raise
    finally:
        is_open = False
