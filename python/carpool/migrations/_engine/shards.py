"""Running the intervals of a range at once, on an executor."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import cloudpickle  # type: ignore[import-untyped]

from carpool._core.signal import Signal
from carpool.migrations._engine.blocking import block_on
from carpool.migrations._engine.lease import Lease, LeaseLost
from carpool.migrations._engine.loop import POLL_SECONDS, Runner
from carpool.migrations._engine.session import Session
from carpool.migrations._engine.sizing import Sizing
from carpool.migrations._engine.state import Part, Stored, load_parts
from carpool.migrations._kinds.protocol import TableWork
from carpool.migrations._model.definition import Recipe
from carpool.migrations._model.errors import Failure, SetupError, Stopped
from carpool.migrations.stores._protocol import Position, Scan
from carpool.migrations.stores._urls import Address, scrub
from carpool.resilience import Retry

if TYPE_CHECKING:
    from carpool.migrations._engine.run import Options

# Keys are counted in stretches of this many, each in a short transaction.
_STRETCH = 100_000
# How often workers may die, with no batch committed in between, before the migration fails.
_MOST_DEATHS = 3

_PICKLING = threading.Lock()


@dataclass(frozen=True)
class _Job:
    address: Address
    recipe: bytes
    reconnect: Retry
    lease: Lease
    fixed_batch_size: int | None
    pause: float
    has_throttle: bool


class Shards:
    """The parent's side. It holds the lease, and talks to its workers through the stored state."""

    def __init__(
        self, session: Session, address: Address, recipe: Recipe, lease: Lease, options: Options
    ) -> None:
        self._session, self._store, self._lease = session, session.store, lease
        self._count, self._given = options.shards, options.executor
        self._pool: ProcessPoolExecutor | None = None
        job = _Job(
            address,
            _pack(recipe),
            session.reconnect,
            lease,
            options.fixed_batch_size,
            options.pause,
            options.throttle is not None,
        )
        self._job: bytes = cloudpickle.dumps(job)

    async def run(
        self,
        work: TableWork,
        stored: Stored,
        throttled: Callable[[], Awaitable[bool]],
        report: Callable[[], Awaitable[None]],
    ) -> None:
        self._stored, self._throttled, self._report = stored, throttled, report
        self._held = False
        deaths = 0
        try:
            while current := stored.current():
                index = current[0].range_index
                if sum(part.range_index == index for part in stored.parts) == 1 < self._count:
                    await self._cut(work.scans[index], current[0])
                batches = stored.status().batches
                try:
                    await self._run_range()
                except BrokenExecutor as error:
                    deaths = deaths + 1 if stored.status().batches == batches else 1
                    if self._given is not None or deaths >= _MOST_DEATHS:
                        raise Failure(
                            "the shards' worker processes keep dying. A script that runs shards "
                            'must do so under `if __name__ == "__main__":`.'
                        ) from error
                    await self._close_pool()
        finally:
            await self._close_pool()

    async def _cut(self, scan: Scan, part: Part) -> None:
        """Divide what is left of a range into intervals that hold equally many rows."""

        async def skip(after: Position | None, count: int) -> tuple[int, Position]:
            self._session.check_stop()
            window = await self._session.read(lambda: scan.window(after, part.upper, count))
            return window.scanned, window.end

        marks, total = [part.position], 0
        while total == (len(marks) - 1) * _STRETCH:
            scanned, end = await skip(marks[-1], _STRETCH)
            marks.append(end)
            total += scanned
        ends: list[tuple[int, Position]] = []
        for offset in sorted({total * n // self._count for n in range(1, self._count)} - {0}):
            stretch, within = divmod(offset - 1, _STRETCH)
            # Each cut is found from the one before, so they ascend even while rows come and go.
            after, count = marks[stretch], within + 1
            if ends and ends[-1][0] > stretch * _STRETCH:
                after, count = ends[-1][1], offset - ends[-1][0]
            scanned, end = await skip(after, count)
            if scanned < count:
                break
            ends.append((offset, end))
        cuts = [end for _, end in ends] + [part.upper]
        first = max(each.part for each in self._stored.parts) + 1
        added = [
            Part(part=number, range_index=part.range_index, position=after, upper=upper)
            for number, (after, upper) in enumerate(itertools.pairwise(cuts), first)
        ]

        async def save() -> None:
            store, name, token = self._store, self._lease.name, self._lease.token
            record = replace(part, upper=cuts[0], version=part.version + 1).record()
            fence = {"name": name, "part": part.part, "token": token, "version": part.version}
            if await store.change("checkpoints", record, **fence):
                for each in added:
                    await store.add(
                        "checkpoints", replace(each, token=token).record() | {"name": name}
                    )

        await self._session.write(save)
        await self._session.retrying(self._reload)

    async def _reload(self) -> None:
        self._stored.parts = await load_parts(self._store, self._lease.name)

    def _executor(self) -> Executor:
        if self._given is None and self._pool is None:
            # Forking is unsafe in a process that has threads, and this one does.
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(self._count, context, _become_worker)
        executor = self._given or self._pool
        assert executor is not None
        return executor

    async def _close_pool(self) -> None:
        if self._pool is not None:
            pool, self._pool = self._pool, None
            await asyncio.to_thread(pool.shutdown, cancel_futures=True)

    async def _run_range(self) -> None:
        """Run the current range's parts, at most `shards` at a time, until each has returned."""
        waiting = [part.part for part in self._stored.current()]
        running: set[Future[bytes | None]] = set()
        try:
            while waiting or running:
                await self._session.retrying(self._oversee)
                while waiting and len(running) < self._count:
                    running.add(self._executor().submit(_work_on, self._job, waiting.pop(0)))
                await self._session.wait(POLL_SECONDS / 2)
                for future in [each for each in running if each.done()]:
                    running.remove(future)
                    if (packed := future.result()) is not None:
                        raise _unpack_failure(packed)
            await self._session.retrying(self._oversee)
        except BrokenExecutor:
            await self._session.retrying(self._reload)
            raise
        except BaseException:
            await self._call_off(running)
            raise

    async def _oversee(self) -> None:
        await self._reload()
        await self._report()
        self._session.check_stop()
        await self._lease.check(self._store)
        if (held := await self._throttled()) != self._held:
            await self._lease.note(self._store, throttled=int(held))
            self._held = held

    async def _call_off(self, running: set[Future[bytes | None]]) -> None:
        """Have the workers stop at their next batch boundary, and wait until they have."""
        with contextlib.suppress(Exception):
            await self._lease.note(self._store, cancelled=1)
            # Not `Future.cancel`: a Dask future takes that even when its task is running.
            async with asyncio.timeout(self._lease.seconds):
                while not all(future.done() for future in running):
                    await asyncio.sleep(POLL_SECONDS / 2)
        for future in running:
            future.cancel()


def _pack(recipe: Recipe) -> bytes:
    """Pickle a migration with the code of its module, which a worker may be unable to import."""
    fn = getattr(recipe.work, "keywords", {}).get("fn")
    module = sys.modules.get(getattr(fn, "__module__", ""))
    with _PICKLING, contextlib.ExitStack() as undo:
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(recipe))
        except Exception as error:
            # It uses something that cannot travel, such as a lock. Workers then make their own.
            name = getattr(fn, "__qualname__", "")
            if (
                module
                and module.__spec__
                and getattr(getattr(module, name, None), "_recipe", None) is recipe
            ):
                return pickle.dumps(_Imported(module.__name__, name))
            raise SetupError(
                f"{recipe.name} cannot be sent to the shards' workers: {error}. Create such "
                "objects inside the function, or define it in a module that workers can import."
            ) from error


@dataclass(frozen=True)
class _Imported:
    module: str
    name: str

    def __reduce__(self) -> tuple[Callable[[str, str], Recipe], tuple[str, str]]:
        return _import_recipe, (self.module, self.name)


def _import_recipe(module: str, name: str) -> Recipe:
    recipe: Recipe = getattr(importlib.import_module(module), name)._recipe
    return recipe


def _become_worker() -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _work_on(packed: bytes, number: int) -> bytes | None:
    """Run one part, in a worker. Returns its failure, if it had one."""
    job: _Job = pickle.loads(packed)
    try:
        block_on(_run_part(job, number))
    except Stopped:
        return None
    except (Exception, SystemExit) as error:
        failure = Failure.of(error)
        if not isinstance(error, Failure):
            failure = Failure.of(RuntimeError(scrub(failure.reason, job.address.url)))
        return _pack_failure(failure)
    return None


async def _run_part(job: _Job, number: int) -> None:
    recipe: Recipe = pickle.loads(job.recipe)
    store, work, lease = job.address.store(), recipe.work(), job.lease
    session = Session(store, job.reconnect, Signal())

    async def throttled() -> bool:
        return bool((await session.retrying(lambda: lease.check(store)))["throttled"])

    try:
        await session.read(lambda: work.open(store))
        stored = await session.retrying(lambda: Stored.load(store, lease.name))
        part = next((p for p in stored.parts if (p.part, p.token) == (number, lease.token)), None)
        if part is None:
            raise LeaseLost
        work.uppers = stored.uppers()
        size = part.batch_size or stored.batch_size() or recipe.initial_batch_size
        sizing = Sizing(recipe.limits, size, recipe.target, job.fixed_batch_size)
        held = throttled if job.has_throttle else None
        runner = Runner(
            session, recipe, work, sizing, lease, pause=job.pause, throttled=held, is_shard=True
        )
        await runner.run(part)
    finally:
        await store.close()


def _pack_failure(failure: Failure) -> bytes:
    cause = failure.__cause__
    trace = "".join(traceback.format_exception(cause or failure))
    try:
        pickle.loads(cloudpickle.dumps(cause))
    except Exception:
        cause = None
    return bytes(cloudpickle.dumps((failure, cause, trace)))


def _unpack_failure(packed: bytes) -> Failure:
    unpacked: tuple[Failure, BaseException | None, str] = pickle.loads(packed)
    failure, cause, trace = unpacked
    failure.__cause__ = cause or RuntimeError(failure.reason)
    failure.__cause__.add_note(f"In the shard's worker:\n{trace}")
    return failure
