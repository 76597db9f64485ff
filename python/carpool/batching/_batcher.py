"""The batcher for asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Generic, Self, TypeVar, Unpack

from carpool._core.durations import Duration
from carpool._core.options import flag
from carpool.batching._base import BaseBatcher
from carpool.batching._loop import LoopLane
from carpool.batching._settings import AsyncResults, Options, Settings

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Batcher(BaseBatcher[_Item, _Result], Generic[_Item, _Result]):
    """Turns many `load()` calls into one call of `run(items)`.

    A batcher can be made at import time, and each event loop that uses it has batches of its own.
    It caches nothing: a key that is loaded after its batch has left is fetched again.

    Args:
        run: The bulk function, plain or async. It gets a list of items, and returns one result for
            each, in order, in anything that has a length and integer indexing (a list, an array, a
            tensor); or a mapping by `key`. An exception as a result fails only that item.
        max_size: A batch leaves as soon as it has this many items.
        max_wait: The longest that a batch's first item waits for company. With `0`, the batch
            leaves once the loop has run what is ready now.

    Other Args:
        key (Callable): Items with equal `key(item)` are fetched once for all their callers. Use
            `carpool.identity`, which costs no call, if each item is its own key. Without a key,
            items are never hashed or compared.
        default (Any): The result for a key that a returned mapping lacks. Without a default, that
            load fails with `MissingResultError`.
        default_factory (Callable): Makes a new default for each such key, as `list` does.
        results (bool): `False` is for writes: callers get `None`, whatever `run` returns.
        name (str): What errors, logs, task names and metrics call the batcher. By default, the
            name of `run`.
        context (contextvars.Context): Each batch runs in a copy of this. By default it is the
            context in which the batcher was made, so one that is made during a request and kept
            should be given `contextvars.Context()`, which is empty. A batch never sees its callers'
            variables, deadlines or signals.
        pipeline (Pipeline): Wraps each call of `run`, so that a batch is retried, timed out or
            rate limited as one call. Each attempt gets its own list of the same items.
        split_on (type | tuple | Callable): Exception types, or a predicate. On such an error the
            batch's halves run in turn, unseen by retries, breakers and fallbacks, so only an item
            that fails alone gets it. The failed call must have changed nothing.
        weight (Callable): Gives an item's cost, such as its bytes or tokens.
        max_weight (float): A cap on a batch's weight. An item over the cap goes alone.
        padded (bool): `True` counts a batch's weight as its heaviest item's times its length, as
            a padded tensor costs. By default it is the sum.
        sizer (BatchSizer): Sets the size, up to `max_size`, from what batches used. Its limits may
            be on `"time"` and, with `weight`, on `"weight"`.
        partition (Callable): Items with different `partition(item)` never share a batch. Each
            partition has its own `max_wait`, and costs nothing while it is empty.
        max_concurrency (int): The most batches that run at once on a loop. The others wait in
            order, and keep filling.
        executor (concurrent.futures.Executor): Runs a plain `run` there, so that a model or a
            blocking driver does not stall the loop. A call that was given up keeps its place under
            `max_concurrency`, and its `lock`, until it really ends.
        lock (AbstractAsyncContextManager): Held around each batch, for batchers that share a
            database session. Callers are answered after it is left.
        max_pending (int): The most unanswered loads on a loop. Past it a load fails with
            `QueueFullError`, and a `load_many` fails whole.
        max_queue_time (Duration): A load that has not been sent by then fails with
            `QueueTimeoutError`, so that overload sheds stale work. It must exceed `max_wait`.
        cancel_abandoned (bool): `True` cancels a running batch, and aborts its signal, once all
            its callers have left. By default it runs to its end, as a write should.
        clock (FakeClock): A clock for tests. Give the pipeline the same one.
    """

    def __init__(
        self,
        run: Callable[[list[_Item]], AsyncResults[_Result]],
        *,
        max_size: int,
        max_wait: Duration,
        **options: Unpack[Options],
    ) -> None:
        self._settings = Settings(run, False, max_size=max_size, max_wait=max_wait, **options)
        self._run = run
        self._context = self._settings.batch_context()

    def flush(self) -> None:
        """Send what is waiting, without waiting for `max_wait`."""
        for lane in self._lanes():
            lane.on_own_loop(lane.flush)

    async def aclose(self, *, cancel: bool = False) -> None:
        """Send what is waiting and wait for every batch. Later loads raise `BatcherClosedError`.

        With `cancel`, cancel the waiting loads and the running batches, and wait for those to end.
        """
        self._cancelled |= flag(cancel, "cancel")
        self._close()
        lanes: list[LoopLane] = self._lanes()
        # A batch that closes its own batcher cannot wait for itself.
        reentered = self._is_reentered()
        for lane in lanes:
            lane.on_own_loop(lane.cancel if cancel else lane.flush)
        if not reentered:
            for lane in lanes:
                await lane.drained()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            await self.aclose(cancel=isinstance(error, asyncio.CancelledError))
        except asyncio.CancelledError:
            await self.aclose(cancel=True)
            raise

    def _lane_for(self, loop: asyncio.AbstractEventLoop | None) -> LoopLane:
        if loop is None:
            raise RuntimeError(
                "a Batcher can only load while an event loop is running. "
                "In threaded code, use carpool.ThreadBatcher."
            )
        return self._new_lane(LoopLane, loop, self._run)
