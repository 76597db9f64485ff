"""Running the intervals of a range at once: the parent's side, and then a worker's."""

import asyncio
import contextlib
import functools
import importlib
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Self

import cloudpickle  # type: ignore[import-untyped]

from carpool.migrations._engine.blocking import block_on, within_grace
from carpool.migrations._engine.checkpoints import Superseded
from carpool.migrations._engine.database import POLL_SECONDS, Database
from carpool.migrations._engine.lease import Lease, LeaseLost
from carpool.migrations._engine.loop import BatchLoop
from carpool.migrations._engine.options import RunOptions
from carpool.migrations._engine.recipe import Recipe
from carpool.migrations._engine.run import Run, require_same_scan
from carpool.migrations._engine.throttle import CUTTING, Throttle
from carpool.migrations._kinds.protocol import TableKind
from carpool.migrations._model.checkpoint import Checkpoint, Position
from carpool.migrations._model.errors import FatalError, RunCancelled, SetupError
from carpool.migrations._model.plan import Plan
from carpool.migrations._model.state import SHARDS_CALLED_OFF
from carpool.migrations.stores._protocol import Window
from carpool.migrations.stores._registry import Address
from carpool.resilience import Retry

# How often workers may die, with no batch committed in between, before the migration fails.
_MOST_DEATHS = 3
_PICKLING = threading.Lock()


class Shards:
    """The parent's side. It holds the lease, and talks to its workers through the stored state."""

    def __init__(self, run: Run, kind: TableKind) -> None:
        self._run, self._kind, self._database = run, kind, run.database
        self._count, self._given = run.options.shards, run.options.executor
        self._held = False
        self._job = _Job.of(run).pack()

    @classmethod
    def if_wanted(cls, run: Run) -> Self | None:
        """Raises `SetupError` if the migration cannot be sent to workers."""
        elsewhere = run.options.executor is not None and not run.store.single_writer
        if (run.options.shards > 1 or elsewhere) and isinstance(run.kind, TableKind):
            return cls(run, run.kind)
        return None

    async def scan(self, throttle: Throttle) -> None:
        """Finish the first pass, on a new pool of workers whenever one has died."""
        run, deaths = self._run, 0
        while run.stored.to_scan():
            batches = run.stored.batches
            try:
                async with self._executor() as executor:
                    while current := run.stored.to_scan():
                        if self._count > 1 and not run.stored.is_cut(current[0]):
                            await self._cut(current[0])
                        await self._run_range(executor, throttle)
            except BrokenExecutor as error:
                await run.reload()
                deaths = deaths + 1 if run.stored.batches == batches else 1
                if self._given is not None or deaths >= _MOST_DEATHS:
                    raise FatalError(
                        "the shards' worker processes keep dying. A script that runs shards "
                        'must do so under `if __name__ == "__main__":`.'
                    ) from error

    @contextlib.asynccontextmanager
    async def _executor(self) -> AsyncIterator[Executor]:
        if self._given is not None:
            yield self._given
            return
        # Forking is unsafe in a process that has threads, and this one does.
        context = multiprocessing.get_context("spawn")
        theirs, ours = context.Pipe(duplex=False)
        pool = ProcessPoolExecutor(self._count, context, _become_worker, (theirs,))
        with theirs, ours:
            try:
                yield pool
            except BaseException:
                ours.close()  # which ends even a worker whose function blocks
                raise
            finally:
                await asyncio.to_thread(pool.shutdown, cancel_futures=True)

    async def _cut(self, whole: Checkpoint) -> None:
        """Divide what is left of a range into intervals that hold equally many rows."""
        run = self._run
        await run.set_waiting_for(CUTTING)
        ends = [*await self._cuts(whole), whole.upper]
        first = max(each.part for each in run.stored.checkpoints) + 1
        added = [
            Checkpoint(part=number, range_index=whole.range_index, position=after, upper=upper)
            for number, (after, upper) in enumerate(itertools.pairwise(ends), first)
        ]

        async def save() -> None:
            await run.checkpoints.save(replace(whole, upper=ends[0]))
            await run.checkpoints.add(added)

        with contextlib.suppress(Superseded):
            await self._database.write(save)
        await run.reload()

    async def _cuts(self, whole: Checkpoint) -> list[Position]:
        async def window(after: Position | None, count: int) -> Window:
            self._database.check_stop()
            await self._run.keep_lease()
            return await self._run.read(
                lambda: self._kind.window(whole.range_index, after, whole.upper, count)
            )

        length = self._run.timings.shard_stretch
        marks, total = [whole.position], 0
        while total == (len(marks) - 1) * length:
            found = await window(marks[-1], length)
            marks.append(found.end)
            total += found.scanned
        cuts: list[tuple[int, Position]] = []
        for offset in sorted({total * n // self._count for n in range(1, self._count)} - {0}):
            stretch, within = divmod(offset - 1, length)
            # Each cut is found from the one before, so they ascend even while rows come and go.
            after, count = marks[stretch], within + 1
            if cuts and cuts[-1][0] > stretch * length:
                after, count = cuts[-1][1], offset - cuts[-1][0]
            if (found := await window(after, count)).scanned < count:
                break
            cuts.append((offset, found.end))
        return [end for _, end in cuts]

    async def _run_range(self, executor: Executor, throttle: Throttle) -> None:
        """Run the current range's shards, at most `shards` at a time, until each has returned."""
        run = self._run
        waiting = [each.part for each in run.stored.to_scan()]
        running: set[Future[bytes | None]] = set()
        try:
            while waiting or running:
                await self._relay(await throttle.look() is not None)
                while waiting and len(running) < self._count:
                    running.add(executor.submit(_work_on, self._job, waiting.pop(0)))
                await self._database.wait(POLL_SECONDS / 2)
                for future in [each for each in running if each.done()]:
                    running.remove(future)
                    if (packed := future.result()) is not None:
                        raise _unpack_failure(packed)
                await run.reload()
        except BrokenExecutor:
            raise
        except BaseException:
            await self._call_off(running)
            raise

    async def _relay(self, held: bool) -> None:
        """Pass on to the workers whether they are to wait."""
        if held != self._held:
            store = self._database.store
            await self._database.write(lambda: self._run.lease.note(store, throttled=int(held)))
            self._held = held

    async def _call_off(self, running: set[Future[bytes | None]]) -> None:
        """Have the workers stop at their next batch boundary, and wait until they have."""
        database = self._database.hurried()
        try:
            with contextlib.suppress(Exception):
                async with asyncio.timeout(self._run.timings.grace):
                    await database.write(
                        lambda: self._run.lease.note(database.store, cancelled=SHARDS_CALLED_OFF)
                    )
                    # Not `Future.cancel`: a Dask future takes that even when its task is running.
                    while not all(future.done() for future in running):
                        await asyncio.sleep(POLL_SECONDS / 2)
        finally:
            for future in running:
                future.cancel()


@dataclass(frozen=True, kw_only=True)
class _Job:
    recipe: Recipe
    plan: Plan
    address: Address
    reconnect: Retry
    token: str
    options: RunOptions

    @classmethod
    def of(cls, run: Run) -> Self:
        given = run.options
        return cls(
            recipe=run.recipe,
            plan=run.plan,
            address=run.database.address,
            reconnect=run.database.reconnect,
            token=run.lease.token,
            options=RunOptions(
                fixed_batch_size=given.fixed_batch_size, pause=given.pause, timings=given.timings
            ),
        )

    def pack(self) -> bytes:
        """Pickle it with the code of the function's module, which a worker may not have."""
        original = self.recipe.definition
        module = _home_of(original.function)
        name = getattr(original.function, "__qualname__", "")

        def dumps(definition: object) -> bytes:
            recipe = self.recipe.portable(definition)
            return bytes(cloudpickle.dumps(replace(self, recipe=recipe)))  # type: ignore[arg-type]

        try:
            try:
                with _PICKLING, contextlib.ExitStack() as undo:
                    by_value = cloudpickle.list_registry_pickle_by_value()
                    if module and module.__name__ not in by_value:
                        cloudpickle.register_pickle_by_value(module)
                        undo.callback(cloudpickle.unregister_pickle_by_value, module)
                    return dumps(replace(original, table=None))
            except Exception:
                # It uses something that cannot travel, such as a lock. Workers then make their own.
                if not (module and module.__spec__ and getattr(module, name, None) is original):
                    raise
                return dumps(_Call(_imported, module.__name__, name))
        except Exception as error:
            raise SetupError(
                f"{original.name} cannot be sent to the shards' workers: {error}. Create such "
                "objects inside the function, or define it in a module that workers can import."
            ) from error


def _home_of(function: object) -> ModuleType | None:
    """The module with its code, unless that is one of Python's own, which every worker has."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__module__", None) or ""
    return None if name.partition(".")[0] in sys.stdlib_module_names else sys.modules.get(name)


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._reduced


def _imported(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


def _become_worker(lifeline: Connection) -> None:
    """Leave Ctrl-C to the parent, and end as soon as that closes the pipe, or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        with contextlib.suppress(OSError):
            lifeline.poll(None)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _work_on(packed: bytes, part: int) -> bytes | None:
    """Run one shard, in a worker. Returns its failure, if it had one."""
    job: _Job = pickle.loads(packed)
    try:
        block_on(_run_shard(job, part))
    except RunCancelled:
        return None
    except (Exception, SystemExit) as error:
        failure = FatalError.of(error)
        if not isinstance(error, FatalError):
            failure = FatalError.of(RuntimeError(job.address.mask(failure.reason)))
        return _pack_failure(failure)
    return None


async def _run_shard(job: _Job, part: int) -> None:
    store, name, timings = job.address.store(), job.recipe.name, job.options.timings
    lease = Lease(name, timings, borrowed=job.token)
    run = Run(Database(store, job.address, job.reconnect), job.recipe, job.options, lease)
    stop = run.database.stop

    async def requests() -> str | None:
        record = await lease.check(store)
        if await lease.has_ended(store, record):
            raise RunCancelled
        return "the runner" if record["throttled"] or record["state"] == "paused" else None

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(store.close)
        stack.push_async_callback(run.close)
        await run.open()
        require_same_scan(job.plan, run.plan)
        if not run.ends_in_time:
            # It costs a connection, which a batch that ends by itself does not need.
            await stack.enter_async_context(lease.watched(job.address, stop))
            await stack.enter_async_context(within_grace(stop, timings.grace))
        await run.load()
        checkpoint = next((each for each in run.stored.checkpoints if each.part == part), None)
        if checkpoint is None or not lease.owns(checkpoint.token):
            raise LeaseLost
        loop = BatchLoop(run, Throttle(run, requests), checkpoint.batch_size)
        while not checkpoint.done:
            checkpoint, _ = await loop.advance(checkpoint)


def _pack_failure(failure: FatalError) -> bytes:
    cause = failure.__cause__
    trace = "".join(traceback.format_exception(cause or failure))
    try:
        pickle.loads(cloudpickle.dumps(cause))
    except Exception:
        cause = None
    return bytes(cloudpickle.dumps((failure, cause, trace)))


def _unpack_failure(packed: bytes) -> FatalError:
    unpacked: tuple[FatalError, BaseException | None, str] = pickle.loads(packed)
    failure, cause, trace = unpacked
    failure.__cause__ = cause or RuntimeError(failure.reason)
    failure.__cause__.add_note(f"In the shard's worker:\n{trace}")
    return failure
