"""Running the intervals of a range at once, on an executor."""

import asyncio
import contextlib
import itertools
import multiprocessing
from collections.abc import AsyncIterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from dataclasses import replace
from typing import Self

from carpool.migrations._engine.gate import CUTTING, Gate
from carpool.migrations._engine.lease import SHARDS_CALLED_OFF, Lease
from carpool.migrations._engine.ledger import Ledger, Superseded
from carpool.migrations._engine.opened import Opened
from carpool.migrations._engine.options import RunOptions
from carpool.migrations._engine.progress import Tracker
from carpool.migrations._engine.session import POLL_SECONDS
from carpool.migrations._engine.stopping import GRACE_SECONDS
from carpool.migrations._engine.worker import Job, become_worker, unpack_failure, work_on
from carpool.migrations._kinds.protocol import TableKind
from carpool.migrations._model.checkpoint import Checkpoint, Position
from carpool.migrations._model.errors import FatalError
from carpool.migrations.stores._protocol import Window

# Keys are counted in stretches of this many, each in a short transaction.
_STRETCH = 100_000
# How often workers may die, with no batch committed in between, before the migration fails.
_MOST_DEATHS = 3


class Shards:
    """The parent's side. It holds the lease, and talks to its workers through the stored state."""

    def __init__(self, opened: Opened, kind: TableKind, lease: Lease, options: RunOptions) -> None:
        self._opened, self._session, self._kind, self._lease = opened, opened.session, kind, lease
        self._count, self._given = options.shards, options.executor
        self._held = False
        self._job = Job(
            recipe=opened.recipe,
            plan=opened.plan,
            address=opened.session.address,
            reconnect=opened.session.reconnect,
            lease=lease,
            fixed_batch_size=options.fixed_batch_size,
            pause=options.pause,
        ).pack()

    @classmethod
    def if_wanted(cls, opened: Opened, lease: Lease, options: RunOptions) -> Self | None:
        """Raises `SetupError` if the migration cannot be sent to workers."""
        elsewhere = options.executor is not None and not opened.session.store.single_writer
        if (options.shards > 1 or elsewhere) and isinstance(opened.kind, TableKind):
            return cls(opened, opened.kind, lease, options)
        return None

    async def scan(self, gate: Gate, ledger: Ledger, tracker: Tracker) -> None:
        """Finish the first pass, on a new pool of workers whenever one has died."""
        deaths = 0
        while tracker.stored.to_scan():
            batches = tracker.stored.batches
            try:
                async with self._executor() as executor:
                    while current := tracker.stored.to_scan():
                        if self._count > 1 and not tracker.stored.is_cut(current[0]):
                            await self._cut(current[0], ledger, tracker)
                        await self._run_range(executor, gate, tracker)
            except BrokenExecutor as error:
                await tracker.reload()
                deaths = deaths + 1 if tracker.stored.batches == batches else 1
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

    async def _cut(self, whole: Checkpoint, ledger: Ledger, tracker: Tracker) -> None:
        """Divide what is left of a range into intervals that hold equally many rows."""
        await tracker.waiting_for(CUTTING)
        ends = [*await self._cuts(whole), whole.upper]
        first = max(each.part for each in tracker.stored.checkpoints) + 1
        added = [
            Checkpoint(part=number, range_index=whole.range_index, position=after, upper=upper)
            for number, (after, upper) in enumerate(itertools.pairwise(ends), first)
        ]

        async def save() -> None:
            await ledger.save(replace(whole, upper=ends[0]))
            await ledger.add(added)

        with contextlib.suppress(Superseded):
            await self._session.write(save)
        await tracker.reload()

    async def _cuts(self, whole: Checkpoint) -> list[Position]:
        async def window(after: Position | None, count: int) -> Window:
            self._session.check_stop()
            return await self._opened.read(
                lambda: self._kind.window(whole.range_index, after, whole.upper, count)
            )

        marks, total = [whole.position], 0
        while total == (len(marks) - 1) * _STRETCH:
            found = await window(marks[-1], _STRETCH)
            marks.append(found.end)
            total += found.scanned
        cuts: list[tuple[int, Position]] = []
        for offset in sorted({total * n // self._count for n in range(1, self._count)} - {0}):
            stretch, within = divmod(offset - 1, _STRETCH)
            # Each cut is found from the one before, so they ascend even while rows come and go.
            after, count = marks[stretch], within + 1
            if cuts and cuts[-1][0] > stretch * _STRETCH:
                after, count = cuts[-1][1], offset - cuts[-1][0]
            if (found := await window(after, count)).scanned < count:
                break
            cuts.append((offset, found.end))
        return [end for _, end in cuts]

    async def _run_range(self, executor: Executor, gate: Gate, tracker: Tracker) -> None:
        """Run the current range's shards, at most `shards` at a time, until each has returned."""
        waiting = [each.part for each in tracker.stored.to_scan()]
        running: set[Future[bytes | None]] = set()
        try:
            while waiting or running:
                await self._relay(await gate.look() is not None)
                while waiting and len(running) < self._count:
                    running.add(executor.submit(work_on, self._job, waiting.pop(0)))
                await self._session.wait(POLL_SECONDS / 2)
                for future in [each for each in running if each.done()]:
                    running.remove(future)
                    if (packed := future.result()) is not None:
                        raise unpack_failure(packed)
                await tracker.reload()
        except BrokenExecutor:
            raise
        except BaseException:
            await self._call_off(running)
            raise

    async def _relay(self, held: bool) -> None:
        """Pass on to the workers whether the gate is closed."""
        if held != self._held:
            store = self._session.store
            await self._session.write(lambda: self._lease.note(store, throttled=int(held)))
            self._held = held

    async def _call_off(self, running: set[Future[bytes | None]]) -> None:
        """Have the workers stop at their next batch boundary, and wait until they have."""
        session = self._session.hurried()
        try:
            with contextlib.suppress(Exception):
                async with asyncio.timeout(GRACE_SECONDS):
                    await session.write(
                        lambda: self._lease.note(session.store, cancelled=SHARDS_CALLED_OFF)
                    )
                    # Not `Future.cancel`: a Dask future takes that even when its task is running.
                    while not all(future.done() for future in running):
                        await asyncio.sleep(POLL_SECONDS / 2)
        finally:
            for future in running:
                future.cancel()
