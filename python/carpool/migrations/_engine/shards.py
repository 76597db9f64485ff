"""Running the intervals of a range at once, on an executor."""

import asyncio
import contextlib
import itertools
import multiprocessing
from collections.abc import AsyncIterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from dataclasses import replace
from typing import Self

from carpool.migrations._engine.checkpoints import Superseded
from carpool.migrations._engine.database import POLL_SECONDS
from carpool.migrations._engine.run import Run
from carpool.migrations._engine.throttle import CUTTING, Throttle
from carpool.migrations._engine.worker import Job, become_worker, unpack_failure, work_on
from carpool.migrations._kinds.protocol import TableKind
from carpool.migrations._model.checkpoint import Checkpoint, Position
from carpool.migrations._model.errors import FatalError
from carpool.migrations._model.state import SHARDS_CALLED_OFF
from carpool.migrations.stores._protocol import Window

# How often workers may die, with no batch committed in between, before the migration fails.
_MOST_DEATHS = 3


class Shards:
    """The parent's side. It holds the lease, and talks to its workers through the stored state."""

    def __init__(self, run: Run, kind: TableKind) -> None:
        self._run, self._kind, self._database = run, kind, run.database
        self._count, self._given = run.options.shards, run.options.executor
        self._held = False
        self._job = Job.of(run).pack()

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
        pool = ProcessPoolExecutor(self._count, context, become_worker, (theirs,))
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
                    running.add(executor.submit(work_on, self._job, waiting.pop(0)))
                await self._database.wait(POLL_SECONDS / 2)
                for future in [each for each in running if each.done()]:
                    running.remove(future)
                    if (packed := future.result()) is not None:
                        raise unpack_failure(packed)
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
