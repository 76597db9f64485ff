"""The one batch loop: run a batch, checkpoint it, and decide what a failure calls for."""

import contextlib
import json
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from carpool.migrations._engine.lease import Lease, LeaseLost
from carpool.migrations._engine.session import Session, transaction
from carpool.migrations._engine.sizing import Sizing
from carpool.migrations._engine.state import HISTORY_LENGTH, Part, load_parts
from carpool.migrations._kinds.meter import Meter, amount
from carpool.migrations._kinds.protocol import Attempt, Work
from carpool.migrations._model.definition import Recipe
from carpool.migrations._model.errors import (
    Failure,
    LimitExceededError,
    Replay,
    Stopped,
    Unreadable,
)
from carpool.migrations._model.specs import METRICS
from carpool.migrations._model.status import Change
from carpool.migrations.stores._protocol import Mode, Record, Verdict

POLL_SECONDS = 0.1
CONFLICT_BACKOFF = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
# How many batches after a conflict lock what they read.
_LOCKING_BATCHES = 8


class _Superseded(Exception):
    """The checkpoint is no longer the one that this batch started from."""


class Runner:
    """Runs batches under `lease`. With none it is a dry run, which saves nothing."""

    def __init__(
        self,
        session: Session,
        recipe: Recipe,
        work: Work,
        sizing: Sizing,
        lease: Lease | None,
        *,
        pause: float = 0,
        throttled: Callable[[], Awaitable[bool]] | None = None,
        on_commit: Callable[[Part], Awaitable[None]] | None = None,
        is_shard: bool = False,
    ) -> None:
        self._session, self._store = session, session.store
        self._recipe, self._work, self._sizing, self._lease = recipe, work, sizing, lease
        self._pause, self._throttled, self._on_commit = pause, throttled, on_commit
        self._is_shard = is_shard
        self._resume_at = 0.0
        self._locking_batches = self._conflicts = 0
        self._one_by_one = False
        # After any failure the checkpoint is read again, since a commit may have landed unseen.
        self._in_doubt = False
        self._unsaved: list[Record] = []
        self.preview: list[Change] | None = None

    async def run(self, part: Part) -> Part:
        """Finish a part; or in a dry run, do one batch of it."""
        self._part = part
        while not self._part.done and self.preview is None:
            batches = self._part.batches
            await self._rest()
            await self._session.retrying(self._advance)
            if self._part.batches > batches:
                self._resume_at = time.monotonic() + self._pause
            if self._on_commit is not None and (self._part.batches > batches or self._part.done):
                await self._on_commit(self._part)
        return self._part

    async def _rest(self) -> None:
        while (left := self._resume_at - time.monotonic()) > 0:
            await self._wait(min(left, 2 * POLL_SECONDS))
        while self._throttled is not None and await self._throttled():
            await self._wait(POLL_SECONDS)

    async def _wait(self, seconds: float) -> None:
        await self._session.wait(seconds)
        await self._session.retrying(self._check)

    async def _check(self) -> int:
        """Raise unless this run is to go on. Returns the database's time."""
        self._session.check_stop()
        now = await self._store.now()
        if self._lease is not None:
            record = await self._lease.check(self._store)
            # Nobody renews the lease of a dead parent, and its shards must not carry on alone.
            if self._is_shard and record["lease_expires"] <= now:
                raise Stopped
        self._session.check_stop()
        return now

    async def _advance(self) -> None:
        """One attempt. Only a lost connection, or what ends the run, is raised."""
        if self._in_doubt:
            batches = self._part.batches
            await self._settle()
            if self._part.batches > batches or self._part.done:
                return
        self._attempt: Attempt | None = None
        try:
            self._part = await self._batch()
        except _Superseded:
            self._in_doubt = True
        except Stopped:
            raise
        except Exception as error:
            self._in_doubt = True
            try:
                await self._recover(error)
            except Failure:
                with contextlib.suppress(Exception):
                    await self._settle()
                raise
        else:
            self._one_by_one, self._conflicts = False, 0
            self._locking_batches = max(self._locking_batches - 1, 0)

    async def _batch(self) -> Part:
        work, store, part = self._work, self._store, self._part
        optimistic = work.reads_first and not self._locking_batches
        limit = self._recipe.limits.get("time") if work.transactional else None
        mode = Mode.OPTIMISTIC if optimistic else Mode.LOCKING
        if not work.transactional:
            attempt = await self._run_work()
        async with transaction(store, mode, limit, commit=self._lease is not None):
            if work.transactional:
                attempt = await self._run_work()
                if attempt.position == part.position and not attempt.done:
                    raise Failure("the scan did not advance, so it would never end")
            self._sizing.succeeded(attempt.scanned, self._usage)
            counted = attempt.scanned > 0 or not work.transactional
            new = replace(
                part,
                position=attempt.position,
                done=attempt.done,
                processed=part.processed + attempt.scanned - attempt.repeats,
                changed=part.changed + attempt.changed,
                batches=part.batches + counted,
            )
            new = await self._save(new, [self._entry(attempt, "committed")] if counted else [])
        self.preview = attempt.preview
        return new

    async def _run_work(self) -> Attempt:
        self._started_at = await self._check()
        sizing, part = self._sizing, self._part
        meter = Meter(self._recipe.limits if self._work.transactional else {}, sizing.stop_share)
        preview: list[Change] | None = None if self._lease else []
        attempt = Attempt(part, sizing.size, meter, self._one_by_one, preview, part.position)
        self._attempt = attempt
        try:
            await self._work.run(attempt)
        finally:
            self._usage = dict(self._work.usage(attempt))
        return attempt

    def _entry(self, attempt: Attempt, outcome: str) -> Record:
        return {
            "started_at": self._started_at,
            "size": attempt.size,
            "rows": attempt.scanned - attempt.repeats if outcome == "committed" else 0,
            "usage": json.dumps(self._usage),
            "outcome": outcome,
        }

    async def _save(self, part: Part, entries: list[Record]) -> Part:
        """Write the checkpoint and its history, in the caller's transaction."""
        store, lease, old = self._store, self._lease, self._part
        new = replace(
            part,
            version=old.version + max(len(entries), 1),
            batch_size=self._sizing.size,
            limiting=self._sizing.limiting,
            updated_at=await store.now(),
        )
        if lease is None:
            return new
        here = {"name": lease.name, "part": old.part}
        fence = here | {"token": lease.token, "version": old.version}
        if not await store.change("checkpoints", new.record(), **fence):
            raise _Superseded
        for number, entry in enumerate(entries, old.version):
            await store.add("history", here | entry | {"attempt": number})
        for number in range(max(old.version, HISTORY_LENGTH), new.version):
            await store.remove("history", **here, attempt=number - HISTORY_LENGTH)
        if store.single_writer:
            await lease.renew(store)
        return new

    async def _settle(self) -> None:
        """Read the checkpoint, and add the failed attempts to it."""
        store, lease = self._store, self._lease
        while lease is not None:
            found = await load_parts(store, lease.name, part=self._part.part)
            if not found or found[0].token != lease.token:
                raise LeaseLost
            if found[0].version != self._part.version:
                self._part, self._unsaved = found[0], []
            if not self._unsaved:
                break
            retries = sum(entry["outcome"] != Verdict.FATAL.value for entry in self._unsaved)
            try:
                async with transaction(store, Mode.LOCKING):
                    new = replace(self._part, retries=self._part.retries + retries)
                    new = await self._save(new, self._unsaved)
            except Exception as error:
                if not isinstance(error, _Superseded) and store.verdict(error) != Verdict.CONFLICT:
                    raise
                await self._session.wait(POLL_SECONDS / 10)
            else:
                self._part = new
                break
        self._in_doubt, self._unsaved = False, []

    async def _recover(self, error: Exception) -> None:
        """Prepare the next attempt after a failed one, or raise."""
        attempt, verdict = self._attempt, self._store.verdict(error)
        if attempt is None and verdict is Verdict.TIMEOUT:
            verdict = Verdict.CONFLICT  # no row was read yet, so none is to blame
        metric = "time" if verdict is Verdict.TIMEOUT else None
        if isinstance(error, LimitExceededError):
            verdict, metric = Verdict.TOO_LARGE, error.metric
        if attempt is not None:
            outcome = "replayed" if isinstance(error, Replay) else verdict.value
            self._unsaved.append(self._entry(attempt, outcome))
        if isinstance(error, Replay):
            self._one_by_one = True
            return
        if verdict is Verdict.RECONNECT:
            raise error
        if verdict is Verdict.FATAL and not isinstance(error, Unreadable):
            raise Failure.of(error)
        if verdict is Verdict.CONFLICT:
            self._locking_batches = _LOCKING_BATCHES
        count = min(attempt.size, attempt.available or attempt.size) if attempt else 1
        if count > 1:
            self._sizing.failed(count, metric)
        elif verdict is Verdict.CONFLICT and self._conflicts < len(CONFLICT_BACKOFF):
            delay = CONFLICT_BACKOFF[self._conflicts] * random.uniform(0.75, 1.25)
            self._resume_at = time.monotonic() + delay
            self._conflicts += 1
        else:
            cause = error.__cause__ if isinstance(error, Unreadable) else error
            raise await self._too_much(error, verdict, metric) from cause

    async def _too_much(self, error: Exception, verdict: Verdict, metric: str | None) -> Failure:
        """The failure for a batch of one that still does not go through."""
        key, place, limits = None, "", self._recipe.limits
        with contextlib.suppress(Exception):
            async with transaction(self._store, Mode.READ, limits.get("time"), commit=False):
                key, place = await self._work.blame_next(self._part)
        if isinstance(error, Unreadable):
            return Failure.of(error.__cause__ or error, key, place)
        detail = str(error).partition("\n")[0]
        if verdict is Verdict.CONFLICT:
            reason = f"this row kept conflicting with another transaction ({detail})."
            return Failure(reason, key, place, "Run again to resume once that is over.")
        if not self._work.transactional:
            return Failure(f"a step of one item is still too much: {detail}.", key, place)
        if verdict is Verdict.TIMEOUT and "time" in limits:
            detail = f"takes longer than the time limit of {amount('time', limits['time'])}"
        elif "over the" not in detail:
            detail = f"is too much: {detail}"
        advice = f"Raise Limits({metric}=...) and run again to resume." if metric in METRICS else ""
        return Failure(f"this row alone {detail}.", key, place, advice)
