"""The batcher for asyncio."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from typing import Any, Generic, Literal, Self, TypeVar, Unpack, overload

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import flag
from carpool.batching._base import BaseBatcher
from carpool.batching._endings import watch_loop
from carpool.batching._loop import LoopLane
from carpool.batching._room import LoopBell
from carpool.batching._settings import MAX_SIZE, AsyncResults, Options, Settings
from carpool.batching._stream import Stream, awaited_results
from carpool.batching._variables import BatchContexts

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
            leaves once the loop has run what is ready now. With `"auto"` so does that of an idle
            batcher. While a batch runs the next one fills, until the running one ends or for as
            long as calls have lately taken (50 ms before the first has ended).

    Other Args:
        key (Callable): Items with equal `key(item)` are fetched once for all their callers. Use
            `carpool.identity`, which costs no call, if each item is its own key. Without a key,
            items are never hashed or compared. Writes are merged only if the items are equal too.
        default (Any): The result for a key that a returned mapping lacks. Without a default, that
            load fails with `MissingResultError`. Each caller gets its own list, dict or set.
        default_factory (Callable): Makes a new default for each such caller, as `list` does.
        results (bool): `False` is for writes: callers get `None`, or an exception that `run`
            returns for their item.
        on_error (Callable): Gets `(items, error)` for all that were `put` and not stored. It may be
            async. Without it, their number and the error are logged.
        name (str): What errors, logs, task names and metrics call the batcher. By default, the
            name of `run`.
        context (contextvars.Context): Each batch runs in a copy of this. By default it has the
            variables of the place where the batcher was made, each until the first caller who does
            not hold the same value. A batch never sees its callers' deadlines or signals.
        carry (list[ContextVar]): Variables that travel with a load. Callers with different values
            never share a batch or a key, and the batch sees theirs.
        pipeline (Pipeline): Wraps each call of `run`, so that a batch is retried, timed out or
            rate limited as one call. Each attempt gets its own list of the same items.
        retry_items (Retry): Sends again, in later batches, each item whose own result is an error
            that it matches. An error that `run` raises is for `pipeline`. It heeds
            `set_repeatable(False)`. After a POST it resends only for errors that `run` made from
            the answer, not for those that it caught.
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
            blocking driver does not stall the loop. Without `max_concurrency`, batches keep filling
            until it has a free worker. A call that was given up keeps its place and its `lock`
            until it really ends.
        lock (AbstractAsyncContextManager): Held around each batch, for batchers that share a
            database session. Callers are answered after it is left. It rules out `Hedging`.
        max_pending (int): The most unanswered loads on a loop. Past it a load fails with
            `QueueFullError`, and a `load_many` fails whole. `put` and `map` wait instead, and
            without it `put` waits at 10,000.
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
        max_size: int = MAX_SIZE,
        max_wait: Duration = "auto",
        **options: Unpack[Options],
    ) -> None:
        settings = Settings(run, False, max_size=max_size, max_wait=max_wait, **options)
        self._run = run
        self._set_up(settings, BatchContexts.here(settings.context, settings.carry))

    @overload
    def map(
        self,
        items: Iterable[_Item] | AsyncIterable[_Item],
        *,
        ordered: bool = True,
        return_exceptions: Literal[False] = False,
        window: int | None = None,
    ) -> AsyncGenerator[_Result, None]: ...
    @overload
    def map(
        self,
        items: Iterable[_Item] | AsyncIterable[_Item],
        *,
        ordered: bool = True,
        return_exceptions: bool,
        window: int | None = None,
    ) -> AsyncGenerator[_Result | BaseException, None]: ...
    def map(
        self,
        items: Iterable[_Item] | AsyncIterable[_Item],
        *,
        ordered: bool = True,
        return_exceptions: bool = False,
        window: int | None = None,
    ) -> AsyncGenerator[Any, None]:
        """Iterate over the results of `items`, however many there are, with `async for`.

        They share batches with other loads. Leaving early withdraws what was not sent. An error in
        the source is raised after the results of the items before it.

        Args:
            items: Any iterable. An async one is read in a task of its own.
            ordered: `False` gives each result as soon as it comes.
            return_exceptions: `True` gives an item's error in its place. By default it is raised.
            window: The most items to read ahead of the results. By default four batches' worth,
                or twice `max_concurrency` if that is more.
        """
        bell = LoopBell()
        stream = Stream(
            self._settings, self._lane_here, None, bell, ordered, return_exceptions, window
        )
        return awaited_results(stream, bell, items)

    async def put(self, item: _Item) -> None:
        """Queue `item` and return, once there is room under `max_pending`.

        From then on it obeys no caller's deadline or signal. If it is not stored, for whatever
        reason, it goes to `on_error`. If `put` raises, the item was not taken.
        """
        lane, again = self._lane_here(), False
        try:
            while not lane.offer(item):
                bell = LoopBell()
                with lane.awaiting_room(bell.ring, again=again) as seconds:
                    await bell.wait(seconds)
                lane, again = self._lane_here(), True
        except BaseException:
            lane.made_room()  # This caller may have been woken for room that it will not use.
            raise

    def flush(self) -> None:
        """Send what is waiting, without waiting for `max_wait`."""
        for lane in self._own_lanes():
            lane.send_now()

    async def aclose(self, *, cancel: bool = False, timeout: Duration | None = None) -> None:
        """Send what is waiting and wait for every batch. Later loads raise `BatcherClosedError`,
        until `async with` opens the batcher again.

        Args:
            cancel: Cancel the waiting loads and the running batches, and wait for those to end.
            timeout: After this long, in real time, the batches are cancelled and whatever is
                unanswered fails with `BatcherClosedError`.
        """
        seconds = None if timeout is None else to_seconds(timeout, "timeout")
        self._cancelled |= flag(cancel, "cancel")
        self._closed = True
        lanes: list[LoopLane] = self._own_lanes()
        # A batch that closes its own batcher cannot wait for itself.
        reentered = self._is_reentered()
        for lane in lanes:
            lane.on_own_loop(lane.cancel if cancel else lane.flush)
        start = time.monotonic()
        for lane in () if reentered else lanes:
            left = None if seconds is None else max(seconds - (time.monotonic() - start), 0)
            await lane.drain(left, "aclose() timed out")

    async def __aenter__(self) -> Self:
        self._closed = self._cancelled = False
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
        watch_loop(loop)
        return self._new_lane(LoopLane, loop, self._bulk())

    def _bulk(self) -> Callable[[list[Any]], Any]:
        return self._run
