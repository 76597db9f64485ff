"""Keeps every item until it is stored or somebody is told: puts, retries of items, and endings."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from carpool._core.context import RUNNING
from carpool._native import Batch, Timers
from carpool.batching._errors import BatcherClosedError
from carpool.batching._losses import TELLING, Losses
from carpool.batching._nesting import LendingLane, Run, reach
from carpool.batching._room import LOOK_AGAIN_SECONDS, Line
from carpool.batching._settings import Settings
from carpool.batching._variables import BatchContexts, Carried
from carpool.resilience._items import may_resend
from carpool.resilience._strategies.retry import plan_items

_log = logging.getLogger("carpool")


class KeepingLane(LendingLane):
    contexts: BatchContexts
    settings: Settings
    timers: Timers
    _bulk: Callable[[list[Any]], Any]
    # Items that wait to be sent again, with the timer that will queue them.
    resting: dict[Batch, list[int]]
    # Both are made by the first `put` or wait, since most lanes have neither.
    losses: Losses | None = None
    _line: Line | None = None
    # Held to look at the queue and the runs together, where other threads change them.
    _guard: AbstractContextManager[Any] = contextlib.nullcontext()

    def _abandon(self, run: Run) -> None:
        """Stop a run that has no callers left. Any thread may call this."""
        raise NotImplementedError

    def _queued_by_a_batch(self) -> None:
        raise NotImplementedError

    def _lost(self) -> None:
        """An item has been added to `losses`, in the middle of answering its batch."""

    def _rested(self) -> None:
        """A batch has left `resting`."""

    def drop_if_stranded(self) -> None:
        """Tell of the items that can no longer be sent, because their loop is closed."""

    @property
    def can_send(self) -> bool:
        return True

    def send_now(self) -> None:
        """`flush`, from any thread."""
        self.flush()

    @property
    def is_busy(self) -> bool:
        return bool(self.pending or self.runs or self.losses)

    # Putting

    def offer(self, item: object) -> bool:
        """Put the item, if there is room."""
        if self.losses is None:
            with self._guard:
                if self.losses is None:
                    self.losses = Losses(self.settings)
        carry = self.settings.carry
        lose = self._lose if carry is None else functools.partial(self._lose, carried=carry.here())
        most = self.most_pending()
        if self.pending >= most or not self.put(item, lose, most):
            return False
        self.send_if_full()
        return True

    def send_if_full(self) -> None:
        """Those who wait for room would otherwise wait for `max_wait` too."""
        if self._line and self.pending >= self.settings.most_put - len(self.losses or ()):
            self.flush()

    def most_pending(self) -> int:
        """Where `put` and `map` must wait. Nobody waits for room that only it could make."""
        most = self.settings.most_put
        if self.losses is not None and (untold := len(self.losses)):
            if TELLING.get():
                return sys.maxsize
            most = max(most - untold, 0)
        here = RUNNING.get() if self.pending >= most else None
        is_awaited = here is not None and here in reach(self.runs.copy().values(), set())
        return sys.maxsize if is_awaited else most

    @contextlib.contextmanager
    def awaiting_room(
        self, ring: Callable[[], None], *, again: bool = False
    ) -> Iterator[float | None]:
        """Has `ring` called once there is room. Gives the longest that one should wait for it."""
        with self._guard:
            if self._line is None:
                self._line = Line()
        with self._line.joined(self, ring, again=again):
            self.watch_room(self.made_room)
            self.send_if_full()
            self.made_room()
            yield None if RUNNING.get() is None else LOOK_AGAIN_SECONDS

    def made_room(self) -> None:
        room = self.settings.most_put - self.pending - len(self.losses or ())
        if self._line:
            self._line.wake(room)
        if not self._line:
            self.watch_room(None)

    def _lose(
        self, item: object, error: BaseException | None, carried: Carried | None = None
    ) -> None:
        assert self.losses is not None
        self.losses.add(item, error, carried)
        self._lost()

    def tell_here(self, run: Run | None = None) -> None:
        """Call `on_error` in this thread, as part of the `run` that has just failed, if any."""

        def context_for(carried: Carried | None) -> contextvars.Context:
            context = self.contexts.new(carried)
            context.run(RUNNING.set, run)
            return context

        if self.losses is not None:
            self.losses.tell(context_for)
            self.made_room()

    # Retrying items

    def _hold_back(self, run: Run, batch: Batch, entries: list[Any]) -> None:
        assert self.settings.retry_items is not None
        callers = batch.callers()
        # The callers of one item count as one, unless they have come different ways.
        asked = {
            each[:2]: (entries[each[0]], *each[1:])
            for each in callers
            if each is not None and may_resend(run.context, entries[each[0]])
        }
        planned = plan_items(
            self.settings.retry_items, self.settings.clock, asked.values(), self._bulk
        )
        if not (delays := sorted({delay for delay in planned if delay is not None})):
            return
        numbers: dict[float | None, int] = {delay: at for at, delay in enumerate(delays)}
        number_of = dict(zip(asked, map(numbers.get, planned), strict=True))
        held = batch.hold_back(
            [None if each is None else number_of.get(each[:2]) for each in callers]
        )
        for part, delay in zip(held, delays, strict=False):
            self._rest(part, delay)

    def _rest(self, batch: Batch, delay: float) -> None:
        # Listed first, as another thread may fire the timer at once.
        timer = self.resting[batch] = []
        timer.append(self.timers.start(delay, self._queue_again, batch))

    def _queue_again(self, batch: Batch) -> None:
        try:
            is_awaited = batch.makers()
            batch.requeue()
            if is_awaited and self.settings.queues:
                self._queued_by_a_batch()
        finally:
            self.resting.pop(batch, None)
            self._rested()

    def _take_resting(self) -> list[Batch]:
        resting = self.resting.copy()
        for batch, timers in resting.items():
            self.resting.pop(batch, None)
            for timer in timers:
                self.timers.stop(timer)
        return list(resting)

    # Ending

    def watch(self) -> Callable[[], bool]:
        """A test of whether all that the lane has now, waiting or running, is finished."""
        if self.settings.retry_items is not None:
            return lambda: not self.is_busy
        with self._guard:
            loads = [load for _, load in self.waiting()]
            runs = list(self.runs)

        def is_finished() -> bool:
            nonlocal runs
            with self._guard:
                while loads and not self.holds(loads[-1]):
                    loads.pop()
                    runs = list(self.runs)
                return not (loads or self.losses or any(serial in self.runs for serial in runs))

        return is_finished

    def drop(self, event: str, *, logged: bool) -> None:
        """Fail all that is unanswered, as `event` has come. The caller sees that losses are told.

        With `logged`, the loads' number is logged, since nobody is left to read their errors.
        """
        with self._guard:
            batches = self.take_all() + self._take_resting()
            runs = list(self.runs.values())
            batches += [part for run in runs for part in run.parts.copy()]
        name, counts = self.settings.name, {False: 0, True: 0}
        errors = {
            False: BatcherClosedError(f"{name!r} could not send this item before {event}"),
            True: BatcherClosedError(
                f"the bulk call of {name!r} had not returned before {event}, so it may or may not "
                "have stored this item"
            ),
        }
        for batch in batches:
            sent = batch.sent
            batch.answer_puts(errors[sent])
            counts[sent] += sum(each is not None for each in batch.callers())
            batch.fail(errors[sent], quietly=logged)
        if logged and counts[False]:
            _log.error(
                "the batcher %r could not send %d items before %s, and dropped them. "
                "Close it first, which waits for them all.",
                name,
                counts[False],
                event,
            )
        if logged and counts[True]:
            _log.error(
                "the batcher %r had no answer for %d items before %s, so they may be lost. "
                "Close it first, which waits for them all.",
                name,
                counts[True],
                event,
            )
