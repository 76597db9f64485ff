"""Drives a batcher with arbitrary options through arbitrary steps.

Its batches are compared with the model's until a step that the model knows nothing of: a split, a
retry, a stream, a wait for room, or a load from inside a batch. The caps and the answers are
checked throughout.
"""

import asyncio
import contextlib
import contextvars
import dataclasses
import itertools
import math
from operator import attrgetter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from carpool import (
    AbortedError,
    Batcher,
    BatcherClosedError,
    BatchSizer,
    QueueFullError,
    QueueTimeoutError,
    Signal,
    TimeoutRejectedError,
)
from carpool.resilience import Retry
from carpool.testing import FakeClock
from tests.batching.model import Item, Model
from tests.batching.support import turns

SHAPES = st.tuples(st.integers(0, 4), st.integers(0, 1), st.integers(0, 7))
PICKS = st.integers(0, 100)
SIGNALS = st.sampled_from([None, None, 0, 1])
# In milliseconds. Deadlines fall between the clock's whole steps, so none ties with a flush.
TIMEOUTS = st.sampled_from([None, None, None, 1.5, 6.5])
TENANT = contextvars.ContextVar("tenant", default=0)


class Again(OSError):
    pass


class Split(Exception):
    pass


@dataclasses.dataclass(eq=False)
class Caller:
    items: list
    future: object
    signal: Signal | None
    deadline: float
    stale_at: float
    gave_up: type | None = None
    answers: int = 0


@dataclasses.dataclass(eq=False)
class Call:
    """One call of the bulk function, which does as it is told."""

    items: list
    orders: asyncio.Queue
    nested: object = None

    @property
    def working(self):
        return self.nested is None or self.nested.done()


class BatcherMachine(RuleBasedStateMachine):
    def __init__(self, loop_factory):
        super().__init__()
        self.runner, self.clock = asyncio.Runner(loop_factory=loop_factory), FakeClock()
        self.serials, self.signals = itertools.count(), [Signal(), Signal()]
        self.callers, self.running, self.sent, self.finished = [], [], [], []
        self.batcher, self.draining, self.nested_callers = None, False, []
        # Items that were put, or that a stream has read; those told to `on_error`; and the tasks.
        self.unawaited, self.put_items, self.lost, self.tasks = [], [], [], []
        self.stored, self.retried = [], set()

    @initialize(
        max_size=st.integers(1, 5),
        max_wait=st.sampled_from([0, 3, 10, "auto", "auto"]),
        keyed=st.booleans(),
        partitioned=st.sampled_from([None, "partition", "carry"]),
        max_weight=st.sampled_from([None, 6]),
        padded=st.booleans(),
        patience=st.sampled_from([None, None, 0.5, 4.5]),
        cancel_abandoned=st.booleans(),
        max_concurrency=st.sampled_from([None, 1, 2]),
        max_pending=st.sampled_from([None, None, 6]),
        extra=st.sampled_from([None, None, "lock", "sizer"]),
    )
    def make(
        self,
        max_size,
        max_wait,
        keyed,
        partitioned,
        max_weight,
        padded,
        patience,
        cancel_abandoned,
        max_concurrency,
        max_pending,
        extra,
    ):
        is_auto = max_wait == "auto"
        # An automatic wait is half of `max_queue_time` at most, which is off the clock's steps.
        patience = None if is_auto else patience
        self.model = Model(max_size, max_wait, keyed, max_weight, padded, max_concurrency)
        self.max_queue_time = math.inf if patience is None else max_wait + patience
        self.cancel_abandoned, self.broken = cancel_abandoned, []
        self.exact, self.keyed, self.partitioned = extra is None, keyed, partitioned
        self.most_working = 1 if extra == "lock" else max_concurrency or math.inf
        self.max_pending = max_pending or math.inf
        self.batcher = Batcher(
            self.bulk,
            max_size=max_size,
            max_wait=max_wait if is_auto else f"{max_wait}ms",
            key=attrgetter("key") if keyed else None,
            partition=attrgetter("partition") if partitioned == "partition" else None,
            carry=[TENANT] if partitioned == "carry" else None,
            retry_items=Retry(max_retries=1, delay="2ms", jitter=False, on=Again),
            on_error=lambda items, _: self.lost.extend(items),
            weight=attrgetter("weight"),
            max_weight=max_weight,
            padded=padded,
            max_queue_time=patience and f"{self.max_queue_time}ms",
            cancel_abandoned=cancel_abandoned,
            max_concurrency=max_concurrency,
            max_pending=max_pending,
            lock=asyncio.Lock() if extra == "lock" else None,
            sizer=BatchSizer({"weight": 12}, initial=2) if extra == "sizer" else None,
            split_on=Split,
            clock=self.clock,
        )

    async def bulk(self, items):
        resent = any(items[0] in earlier for earlier in self.sent)
        self.broken += [item for item in items if not self.is_wanted(item, resent)]
        if self.partitioned == "carry" and TENANT.get() != items[0].partition:
            self.broken.append(items)
        self.sent.append(items)
        self.running.append(call := Call(items, asyncio.Queue()))
        try:
            while not self.draining and isinstance(order := await call.orders.get(), tuple):
                call.nested = self.start([order], None, many=False, nested=True).future
                await asyncio.wait([call.nested])
            if not self.draining and order is Split and len(items) > 1:
                raise Split
            if not self.draining and order is Again:
                self.retried.add(items[0])
                self.finished += items[1:]
                self.stored += items[1:]
                return [Again(), *items[1:]]
            self.finished += items
            if not self.draining and order is OSError:
                raise OSError
            self.stored += items
            return items
        except asyncio.CancelledError:
            self.model.finish(items)
            for caller in self.nested_callers:
                if caller.future is call.nested:
                    self.give_up(caller, AbortedError)
            if not self.cancel_abandoned or (self.exact and self.has_callers(call)):
                self.broken.append(call)
            raise
        finally:
            self.running.remove(call)

    def is_wanted(self, item, resent):
        return (
            item in self.unawaited
            or self.is_shared(item)
            or any(
                not caller.future.done()
                and (resent or self.clock.now() * 1000 < caller.stale_at)
                and any(
                    own[1:3] == item[1:3] if self.keyed else own is item for own in caller.items
                )
                for caller in self.callers + self.nested_callers
            )
        )

    def is_shared(self, item):
        return self.keyed and any(own[1:3] == item[1:3] for own in [*self.unawaited, *self.retried])

    def has_callers(self, call):
        return any(
            caller is None or not caller.future.done()
            for caller in self.model.callers[call.items[0]]
        )

    def items(self, shapes):
        """New items. What is carried is the caller's, and so the same for them all."""
        if self.partitioned == "carry" and shapes:
            TENANT.set(shapes[0][1])
            shapes = [(key, shapes[0][1], weight) for key, _, weight in shapes]
        return [Item(next(self.serials), k, p * bool(self.partitioned), w) for k, p, w in shapes]

    def start(self, shapes, signal, many, timeout=None, nested=False):
        items = self.items(shapes)
        pending = self.batcher.stats().pending
        options = {"signal": signal, "timeout": timeout and f"{timeout}ms"}
        if many:
            future = self.batcher.load_many(items, **options, return_exceptions=True)
        else:
            future = self.batcher.load(items[0], **options)
        now = self.clock.now() * 1000
        caller = Caller(
            items, future, signal, now + (timeout or math.inf), now + self.max_queue_time
        )
        future.add_done_callback(lambda _: setattr(caller, "answers", caller.answers + 1))
        if signal is not None and signal.aborted:
            caller.gave_up = AbortedError
        elif pending + len(items) > self.max_pending:
            caller.gave_up = QueueFullError
        for item in items if caller.gave_up is None else []:
            self.model.load(item, caller)
        (self.nested_callers if nested else self.callers).append(caller)
        return caller

    def step(self, action):
        async def settled():
            action()
            await turns(12)

        self.runner.run(settled(), context=contextvars.Context())
        self.model.advance(0)

    def give_up(self, caller, how):
        if not caller.future.done():
            caller.gave_up = how
            self.model.give_up(caller)

    @rule(shapes=st.lists(SHAPES, min_size=1, max_size=3), signal=SIGNALS, timeout=TIMEOUTS)
    def load(self, shapes, signal, timeout):
        signal = None if signal is None else self.signals[signal]
        self.step(lambda: [self.start([shape], signal, False, timeout) for shape in shapes])

    @rule(shapes=st.lists(SHAPES, max_size=8), signal=SIGNALS, timeout=TIMEOUTS)
    def load_many(self, shapes, signal, timeout):
        signal = None if signal is None else self.signals[signal]
        self.step(lambda: self.start(shapes, signal, True, timeout))

    @rule(shape=SHAPES)
    def put(self, shape):
        async def put():
            self.unawaited += (items := self.items([shape]))
            self.exact &= self.batcher.stats().pending < self.max_pending
            self.model.load(items[0], None, is_write=True)
            with contextlib.suppress(BatcherClosedError):
                await self.batcher.put(items[0])
                self.put_items += items

        self.step(lambda: self.tasks.append(asyncio.create_task(put())))

    @precondition(lambda self: len(self.callers) > 2)
    @rule(shapes=st.lists(SHAPES, max_size=12), window=st.integers(1, 6), wanted=PICKS)
    def map(self, shapes, window, wanted):
        async def read():
            items, count = self.items(shapes), 0

            def source():
                for ahead, item in enumerate(items, 1):
                    assert ahead - count <= window
                    self.unawaited.append(item)
                    yield item

            with contextlib.suppress(BatcherClosedError):
                async for answer in self.batcher.map(
                    source(), window=window, return_exceptions=True
                ):
                    assert isinstance(answer, OSError) or self.answers(answer, items[count])
                    if (count := count + 1) == wanted % 16:
                        return
                assert count == len(items)

        self.exact = False
        self.step(lambda: self.tasks.append(asyncio.create_task(read())))

    def answers(self, answer, item):
        return answer[1:3] == item[1:3] if self.keyed else answer is item

    @precondition(lambda self: self.callers)
    @rule(pick=PICKS)
    def cancel(self, pick):
        caller = self.callers[-1 - pick % min(len(self.callers), 6)]
        self.give_up(caller, asyncio.CancelledError)
        self.step(caller.future.cancel)

    @rule(which=st.integers(0, 1), replace=st.booleans())
    def abort(self, which, replace):
        for caller in self.callers:
            if caller.signal is self.signals[which]:
                self.give_up(caller, AbortedError)
        self.step(self.signals[which].abort)
        if replace:
            self.signals[which] = Signal()

    @rule(milliseconds=st.integers(1, 10))
    def advance(self, milliseconds):
        async def tick():
            self.clock.advance_sync("0.5ms")
            for caller in self.callers:
                if min(caller.deadline, caller.stale_at) < self.model.now + 1:
                    self.model.give_up(caller)
            await turns(6)
            self.model.advance(1)
            self.clock.advance_sync("0.5ms")
            await turns(6)

        for _ in range(milliseconds):
            self.runner.run(tick())

    @rule()
    def flush(self):
        self.model.flush()
        self.step(self.batcher.flush)

    def order(self, pick, order):
        working = [call for call in self.running if call.working]
        self.step(lambda: working[pick % len(working)].orders.put_nowait(order))

    @precondition(lambda self: any(call.working for call in self.running))
    @rule(pick=PICKS, how=st.sampled_from([None, None, None, OSError, Split, Again]))
    def finish(self, pick, how):
        self.exact &= how not in (Split, Again)
        working = [call for call in self.running if call.working]
        self.model.finish(working[pick % len(working)].items)
        self.order(pick, how)

    @precondition(lambda self: any(call.working for call in self.running))
    @rule(pick=PICKS, shape=SHAPES)
    def load_from_inside(self, pick, shape):
        self.exact = False
        self.order(pick, shape)

    @invariant()
    def batches_are_the_models(self):
        assert not self.exact or self.sent == self.model.sent

    @invariant()
    def nothing_is_sent_for_nobody_or_cancelled_under_somebody(self):
        assert not self.broken

    @invariant()
    def nobody_waits_past_a_deadline(self):
        assert all(each.future.done() for each in self.callers if each.deadline < self.model.now)

    @invariant()
    def an_abandoned_batch_is_cancelled(self):
        if self.exact and self.cancel_abandoned:
            assert all(map(self.has_callers, self.running))

    @invariant()
    def no_cap_is_exceeded(self):
        assert sum(call.working for call in self.running) <= self.most_working
        for items in self.sent:
            assert 1 <= len(items) <= self.model.max_size
            weight = self.model.weigh([item.weight for item in items])
            assert len(items) == 1 or weight <= self.model.max_weight
            assert len({item.partition for item in items}) == 1
            if self.keyed and not self.unawaited:
                assert len({item.key for item in items}) == len(items)
        assert self.batcher.stats().pending <= self.max_pending

    def teardown(self):
        with self.runner:
            if self.batcher is not None:
                self.runner.run(self.drain())
                for caller in self.callers + self.nested_callers:
                    self.check_answer(caller)
                assert not self.broken
                if not (self.keyed and self.retried):
                    assert len(set(self.finished)) == len(self.finished)
                assert self.retried or len(set().union(*self.sent)) == self.batcher.stats().items
                for item in self.put_items:
                    assert self.stored.count(item) + self.lost.count(item) >= 1
                    assert self.keyed or self.stored.count(item) + self.lost.count(item) == 1
                assert set(self.lost) <= set(self.put_items)

    async def drain(self):
        self.draining = True
        for call in self.running:
            call.orders.put_nowait(None)
        closing = asyncio.create_task(self.batcher.aclose())
        for _ in range(2000):
            await turns(1)
            if self.retried:
                self.clock.advance_sync("1ms")
                self.model.now += 1
                await asyncio.sleep(0.001)
            if closing.done():
                break
        assert closing.done(), "the batcher hangs"
        await asyncio.gather(*self.tasks)
        assert self.batcher.stats().pending == 0
        assert len(self.clock.timers(asyncio.get_running_loop())) == 0

    def check_answer(self, caller):
        assert caller.answers == 1
        if caller.gave_up is asyncio.CancelledError:
            assert caller.future.cancelled()
        elif caller.gave_up is not None:
            assert type(caller.future.exception()) is caller.gave_up
        elif isinstance(caller.future.exception(), TimeoutRejectedError):
            assert caller.deadline < self.model.now
        else:
            result = caller.future.exception() or caller.future.result()
            results = result if isinstance(result, list) else [result]
            for item, answer in zip(caller.items, results, strict=True):
                if isinstance(answer, QueueTimeoutError):
                    assert caller.stale_at < self.model.now
                    assert self.keyed or not any(item in items for items in self.sent)
                elif not isinstance(answer, OSError):
                    assert answer in self.finished
                    assert self.answers(answer, item)


def test_the_batcher_follows_its_model(loop_factory):
    run_state_machine_as_test(
        lambda: BatcherMachine(loop_factory),
        settings=settings(max_examples=80, stateful_step_count=30),
    )
