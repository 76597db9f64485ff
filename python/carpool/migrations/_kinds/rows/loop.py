"""The one loop that calls a migration's function for each row."""

import asyncio
import inspect
import math
import operator
from collections.abc import Awaitable, Callable, Iterator, Sequence
from types import CoroutineType
from typing import Any, NamedTuple

from carpool.migrations._kinds.rows.calls import RowContext, Services
from carpool.migrations._kinds.rows.references import Outlook
from carpool.migrations._model.errors import FatalError
from carpool.migrations.stores._protocol import Ref

# How long a function that was cancelled has to end, before it is left behind.
_CLEANUP_SECONDS = 1


class Hooks(NamedTuple):
    """What a batch does with its rows' outcomes."""

    services: Services
    # Takes what the function returned. True asks for a `pace`.
    keep: Callable[[Ref, Any], bool]
    # Takes what it raised, and whether the row left nothing to undo.
    failed: Callable[[BaseException, Ref, bool], None]
    # Runs between rows, when asked for or once `deadline` has passed. It may `halt` the loop.
    pace: Callable[[Ref], Awaitable[None]]
    deadline: Callable[[], float]


class RowLoop:
    """Up to `width` workers, each of which takes the next row as soon as its last has ended.

    One worker makes the rows run in order. With many, those that one lookup wakes make the next
    wave. A row stays in one task, which it shares with no row that runs at the same time.
    """

    def __init__(self, fn: Callable[..., Any], width: int, clock: Callable[[], float]) -> None:
        self._fn, self._width, self._clock = fn, width, clock
        self._deadline = -math.inf
        self._halted = self._pacing = False
        self._over = asyncio.Event()

    @property
    def unstarted(self) -> int:
        return operator.length_hint(self._refs)

    def outlook(self) -> Outlook:
        """The rows that are running are taken to be the last ones to start."""
        started = len(self._all) - self.unstarted
        return Outlook(self._all[max(started - self._running, 0) : started], self._all[started:])

    def interrupt(self) -> None:
        """Ask for a `pace` when the next row ends."""
        self._deadline = -math.inf

    def halt(self) -> None:
        """Start no more rows."""
        self._halted = True
        self.interrupt()

    def abandon(self) -> None:
        """Cancel the rows that are running, too."""
        self.halt()
        self._over.set()

    async def run(
        self, rows: Sequence[Any], refs: Sequence[Ref], hooks: Hooks, *, will_wait: bool = True
    ) -> int:
        """Returns how many rows were started, which are the first ones. There must be a row.

        Without `will_wait`, one worker has the rows to itself until one of them does wait.
        """
        self._hooks, self._all = hooks, rows
        self._refs: Iterator[Ref] = iter(refs)
        self._queue: Iterator[tuple[Any, Ref]] = zip(rows, self._refs, strict=False)
        self._halted, self._deadline = False, hooks.deadline()
        self._over, self._escaped = asyncio.Event(), list[BaseException]()
        self._workers, self._running = list[asyncio.Task[None]](), 0
        self._recruit(self._width if will_wait else 1)
        self._recruit_on_wait()
        try:
            await self._over.wait()
            started = len(rows) - self.unstarted
        finally:
            self.abandon()
            # The hooks lead back here, and such a cycle would keep the rows until a collection.
            self._refs = self._queue = iter(())
            self._all = ()
            del self._hooks
            if self._running:
                for worker in self._workers:
                    worker.cancel()
                await asyncio.wait(self._workers, timeout=_CLEANUP_SECONDS)
        if self._escaped:
            raise self._escaped.pop()
        return started

    def _recruit_on_wait(self) -> None:
        if self._running < self._width:
            asyncio.get_running_loop().call_soon(self._recruit, self._width)

    def _recruit(self, width: int) -> None:
        if not (self._halted or self._pacing):
            count = min(width - self._running, self.unstarted)
            self._running += count
            self._workers += [asyncio.create_task(self._worker()) for _ in range(count)]

    async def _worker(self) -> None:
        try:
            if self.unstarted and not (self._halted or self._pacing):
                await self._work()
        except BaseException as error:
            # Leaving a task, even KeyboardInterrupt would not reach the batch.
            if not self._over.is_set():
                cancelled = isinstance(error, asyncio.CancelledError)
                self._escaped.append(FatalError.of(error) if cancelled else error)
                self.abandon()
        self._running -= 1
        if not self._running:
            self._over.set()

    async def _work(self) -> None:
        """This is most of what a row costs."""
        fn, clock, over = self._fn, self._clock, self._over
        services, keep, failed, _, _ = self._hooks
        # A plain function can only use its ctx to fail, so one serves until a row is awaited.
        ctx = RowContext(services)
        for row, ref in self._queue:
            awaited = False
            try:
                result = fn(ctx, row)
                if (kind := type(result)) is CoroutineType or (
                    kind is not dict and result is not None and inspect.isawaitable(result)
                ):
                    ctx.ref, awaited = ref, True
                    result = await result
                    if over.is_set():
                        return
                due = keep(ref, result)
            except (Exception, asyncio.CancelledError) as error:
                # Once it is over, that is the batch cancelling its rows, whatever became of it.
                if over.is_set():
                    return
                failed(error, ref, ctx.left_no_trace())
                due = True
            if awaited or ctx.calls:
                ctx.ref = ref
                ctx.end()
                ctx = RowContext(services)
            if (due or clock() > self._deadline) and not await self._pace(ref):
                break
        ctx.ref = ref
        ctx.end()

    async def _pace(self, ref: Ref) -> bool:
        """Whether this worker is to go on.

        While one worker waits in `pace`, the others end with their rows. They are replaced only
        once it waits in a row, so rows that never wait do not pay for idle workers.
        """
        if self._pacing:
            return False
        self._pacing = True
        self.interrupt()
        try:
            await self._hooks.pace(ref)
        finally:
            self._pacing = False
        if self._halted:
            return False
        self._deadline = self._hooks.deadline()
        self._recruit_on_wait()
        return True
