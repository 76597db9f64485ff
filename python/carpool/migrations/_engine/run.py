"""One run of one migration: from taking its lease to giving it back."""

import inspect
import json
import logging
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

from carpool._core.signal import Signal
from carpool.migrations._engine.lease import Lease, LeaseLost
from carpool.migrations._engine.loop import POLL_SECONDS, Runner
from carpool.migrations._engine.session import Session
from carpool.migrations._engine.shards import Shards
from carpool.migrations._engine.sizing import Sizing
from carpool.migrations._engine.state import Part, Stored, load_parts, read_cursor
from carpool.migrations._kinds.protocol import TableWork
from carpool.migrations._model.definition import Recipe
from carpool.migrations._model.errors import Failure, MigrationFailedError, SetupError, Stopped
from carpool.migrations._model.status import Status
from carpool.migrations.stores._protocol import FORMAT_VERSION, STATE_FIELDS, Verdict
from carpool.migrations.stores._urls import Address, scrub
from carpool.resilience import Retry

_log = logging.getLogger("carpool")

_LONGEST_ERROR = 4000
# The lease lapses by itself, so giving it back is not worth a long wait.
_RELEASE_RETRY = Retry(max_retries=4, delay="50ms", jitter=False)


@dataclass(frozen=True, kw_only=True)
class Options:
    fixed_batch_size: int | None
    dry_run: bool
    reset: bool
    cursor: str | None
    pause: float
    throttle: Callable[[], object] | None
    shards: int
    executor: Executor | None
    on_batch: Callable[[Status], object] | None


class _GaveWay(Exception):
    """Another runner is alive."""


class Run:
    def __init__(self, session: Session, address: Address, recipe: Recipe, options: Options):
        self._session, self._store, self._address = session, session.store, address
        self._recipe, self._options, self._name = recipe, options, recipe.name
        self._work = recipe.work()
        self._lease = Lease(recipe.name)
        self._restart = options.reset or options.cursor is not None
        self._shards: Shards | None = None
        self._reported = 0
        self._throttle_failed = False
        # Why the migration was left unfinished, though it did not fail.
        self.incomplete: str | None = None

    async def run(self) -> Status:
        """Raises `SetupError` with nothing written, or `MigrationFailedError`."""
        self._stored = Stored(self._name, None, [], 0)
        try:
            await self._load()
            if self._stored.done and not self._restart:
                return self._stored.status()
            self._plan = await self._session.read(lambda: self._work.open(self._store))
            if self._options.dry_run:
                return await self._dry_run()
            elsewhere = self._options.executor is not None and not self._store.single_writer
            if (self._options.shards > 1 or elsewhere) and isinstance(self._work, TableWork):
                self._shards = Shards(
                    self._session, self._address, self._recipe, self._lease, self._options
                )
            await self._acquire()
        except _GaveWay:
            if self._restart or not self._stored.done:
                self.incomplete = "is being run by another process"
            return self._stored.status()
        except Stopped:
            self.incomplete = "was cancelled"
            return self._stored.status()
        except (SetupError, MigrationFailedError):
            raise
        except Exception as error:
            if not isinstance(error, Failure) and self._store.verdict(error) is Verdict.FATAL:
                message = scrub(str(error), self._address.url)
                raise SetupError(f"{self._name} cannot start: {message}") from error
            raise self._failed(error) from _cause(error)
        return await self._leased()

    async def _load(self) -> None:
        self._stored = await self._session.retrying(lambda: Stored.load(self._store, self._name))

    async def _starting_parts(self) -> list[Part] | None:
        """The checkpoints to start from, or None to go on from those that are stored."""
        stored = self._stored
        if stored.record is not None and stored.parts and not self._restart:
            if stored.record["plan"] == self._plan:
                return None
            if any(part.batches for part in stored.parts):
                raise SetupError(
                    f"the table or ranges of {self._name} have changed since it started, so its "
                    "checkpoint does not apply. Restore them, or reset it to start over "
                    "(reset=True, or --reset)."
                )
        parts = await self._session.read(self._work.fresh_parts)
        if self._options.cursor is None:
            return parts
        index, intervals = read_cursor(self._options.cursor, self._plan)
        rest = [
            replace(parts[index], part=number, position=after, upper=upper or parts[index].upper)
            for number, (after, upper) in enumerate(intervals, len(parts))
        ]
        if rest[-1].upper != parts[index].upper:
            # Shards that had finished: the range is still cut, and still ends where it did.
            end = rest[-1].upper
            rest.append(replace(parts[index], part=rest[-1].part + 1, position=end, done=True))
        return [replace(part, done=True) for part in parts[:index]] + rest + parts[index + 1 :]

    async def _acquire(self) -> None:
        """Take the lease, waiting out a dead holder's. Any sign of life ends the wait."""
        seen = None
        while True:
            record = self._stored.record or {}
            holder = record.get("token"), record.get("lease_expires")
            if holder[0] == self._lease.token:
                return
            if (self._stored.done and not self._restart) or seen not in (None, holder):
                raise _GaveWay
            if self._stored.leased:
                if seen is None:
                    _log.info("%s is leased. Waiting to see if its runner is alive.", self._name)
                seen = holder
                await self._session.wait(POLL_SECONDS)
            else:
                parts = await self._starting_parts()
                await self._session.retrying(self._store.create_state)
                await self._session.write(lambda: self._take(parts))  # noqa: B023
                seen = holder
            await self._load()

    async def _take(self, parts: list[Part] | None) -> None:
        """Write our token, unless the record has changed since it was read."""
        store, name, token, old = self._store, self._name, self._lease.token, self._stored.record
        now = await store.now()
        values = {
            "format_version": FORMAT_VERSION,
            "state": "running",
            "plan": self._plan,
            "limits": json.dumps(dict(self._recipe.limits)),
            "error": None,
            "started_at": old["started_at"] if old and parts is None else now,
            "ended_at": None,
            "token": token,
            "lease_expires": self._lease.expiry(now),
            "cancelled": 0,
            "throttled": 0,
        }
        if old is None:
            if await store.load("migrations", name=name):
                return
            await store.add("migrations", {"name": name} | values)
        else:
            unchanged = {field: old[field] for field in ("name", "token", "lease_expires")}
            if not await store.change("migrations", values, **unchanged):
                return
        if parts is None:
            await store.change("checkpoints", {"token": token}, name=name)
            return
        for kind in STATE_FIELDS.keys() - {"migrations"}:
            await store.remove(kind, name=name)
        for part in parts:
            record = replace(part, token=token, updated_at=now).record()
            await store.add("checkpoints", {"name": name} | record)

    async def _leased(self) -> Status:
        state, failure = "cancelled", None
        try:
            async with self._lease.kept(self._address):
                await self._run_parts()
            state = "done"
        except LeaseLost:
            self.incomplete = "was taken over by another process"
        except Stopped:
            self.incomplete = "was cancelled"
        except Exception as error:
            state, failure = "failed", error
        finally:
            await self._release(state, failure)
        if failure is not None:
            raise self._failed(failure) from _cause(failure)
        if self._stored.done:
            self.incomplete = None
        return self._stored.status()

    async def _release(self, state: str, failure: Exception | None) -> None:
        store, stored = self._store, self._stored

        async def release() -> None:
            stored.parts, stored.now = await load_parts(store, self._name), await store.now()
            values = {
                "state": "done" if stored.done else state,
                "error": None if failure is None or stored.done else self._message(failure),
                "ended_at": stored.now,
                "token": None,
            }
            await self._lease.note(store, **values)

        session = Session(store, _RELEASE_RETRY, Signal())
        try:
            await session.write(release)
            self._stored = await session.retrying(lambda: Stored.load(store, self._name))
        except Exception as error:
            message = scrub(str(error), self._address.url)
            _log.warning("the lease of %r is left to lapse: %s", self._name, message)
            stored.record = (stored.record or {}) | {"state": state, "token": None}

    def _runner(self, lease: Lease | None) -> Runner:
        recipe, options = self._recipe, self._options
        self._work.uppers = self._stored.uppers()
        size = self._stored.batch_size() or recipe.initial_batch_size
        sizing = Sizing(recipe.limits, size, recipe.target, options.fixed_batch_size)
        if lease is None:
            return Runner(self._session, recipe, self._work, sizing, None)
        return Runner(
            self._session,
            recipe,
            self._work,
            sizing,
            lease,
            pause=options.pause,
            throttled=self._throttled,
            on_commit=self._committed,
        )

    async def _run_parts(self) -> None:
        self._reported = self._stored.status().batches
        if self._shards is not None:
            assert isinstance(self._work, TableWork)
            await self._shards.run(self._work, self._stored, self._throttled, self._report)
            return
        runner = self._runner(self._lease)
        while current := self._stored.current():
            await runner.run(current[0])

    async def _committed(self, part: Part) -> None:
        self._stored.put(part)
        await self._report()

    async def _report(self) -> None:
        if self._options.on_batch is None:
            return
        status = self._stored.status()
        if status.batches > self._reported:
            self._reported = status.batches
            try:
                await _result(self._options.on_batch(status))
            except Exception as error:
                raise Failure(f"on_batch raised {type(error).__name__}: {error}") from error

    async def _throttled(self) -> bool:
        if self._options.throttle is None:
            return False
        try:
            held = bool(await _result(self._options.throttle()))
        except Exception as error:
            if not self._throttle_failed:
                _log.warning("%r waits, because its throttle raised %r", self._name, error)
            self._throttle_failed = True
            return True
        self._throttle_failed = False
        return held

    async def _dry_run(self) -> Status:
        before = self._stored.status()
        if not self._work.transactional:
            note = f"the dry run skipped {self._name}: a step cannot be rolled back"
            _log.warning("%s", note)
            return replace(before, preview=[], note=note)
        if (parts := await self._starting_parts()) is not None:
            self._stored = replace(self._stored, parts=parts)
        note = f"the dry run rolled back one batch of {self._name}"
        runner = self._runner(None)
        for old in self._stored.current()[:1]:
            new = await runner.run(old)
            before = replace(
                before,
                processed=new.processed - old.processed,
                changed=new.changed - old.changed,
                batch_size=new.batch_size,
                limiting=new.limiting,
            )
        return replace(before, preview=runner.preview or [], note=note)

    def _message(self, error: Exception) -> str:
        failure = Failure.of(error)
        reason = failure.reason[:_LONGEST_ERROR]
        if self._store.verdict(error) is Verdict.RECONNECT:
            reason = scrub(reason, self._address.url)
            reason = f"the database is out of reach, busy or read-only: {reason}"
        count = sum(part.processed for part in self._stored.parts)
        message = (
            f"{self._name} stopped{failure.place and ' at '}{failure.place}: {reason}\n"
            f"{count:,} {'row is' if count == 1 else 'rows are'} done. "
            f"{failure.advice or 'Remove the cause and run again to resume.'}"
        )
        return message.encode(errors="backslashreplace").decode().replace("\0", "\\x00")

    def _failed(self, error: Exception) -> MigrationFailedError:
        message = self._message(error)
        status = replace(self._stored.status(), state="failed", error=message)
        return MigrationFailedError(message, status, Failure.of(error).key)


def _cause(error: Exception) -> BaseException | None:
    return Failure.of(error).__cause__


async def _result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
