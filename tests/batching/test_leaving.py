"""Loads that leave before their answer: by their own deadline, by the batcher's, or together."""

import asyncio
import time
import weakref

import pytest

from carpool import QueueTimeoutError, Signal, TimeoutRejectedError, current_context, identity
from carpool.resilience import (
    CircuitBreaker,
    ConcurrencyLimit,
    Fallback,
    Pipeline,
    RateLimit,
    Retry,
)
from tests.batching.support import Backend, make, outcomes, turns


async def held_up(how, clock):
    """Options under which a batch leaves its queue but is not sent, and what lets it go."""
    if how == "lock":
        await (lock := asyncio.Lock()).acquire()
        return {"lock": lock}, lock.release
    if how == "rate":
        pipeline = Pipeline(RateLimit(1, per="1m", max_wait="1h"), clock=clock)
        await pipeline.execute(list)
        return {"pipeline": pipeline}, lambda: clock.advance_sync("1m")
    pipeline, gate = Pipeline(ConcurrencyLimit(1, max_queued=9)), asyncio.Event()
    other = asyncio.create_task(pipeline.execute(gate.wait))
    await turns()
    return {"pipeline": pipeline}, lambda: (gate.set(), other)


HOLD_UPS = pytest.mark.parametrize("how", ["lock", "rate", "concurrency"])


@HOLD_UPS
@pytest.mark.parametrize(("gone", "sent"), [([0], [[1, 2]]), ([0, 1, 3], [[1, 2]]), (range(4), [])])
async def test_an_item_can_leave_until_the_bulk_function_is_called(how, gone, sent, clock):
    options, let_go = await held_up(how, clock)
    batcher = make(backend := Backend(), key=identity, **options)
    loads = [batcher.load(0), batcher.load(1), batcher.load_many([1, 2]), batcher.load(2)]
    await turns()
    for which in gone:
        loads[which].cancel()
    let_go()
    await batcher.aclose()
    assert (backend.batches, batcher.stats().items) == (sent, sum(map(len, sent)))
    assert loads[2].cancelled() or loads[2].result() == [10, 20]


async def test_an_item_can_leave_a_full_batch_before_its_task_starts():
    batcher = make(backend := Backend(), max_size=2)
    gone, kept = batcher.load(1), batcher.load(2)
    gone.cancel()
    assert (await kept, backend.batches) == (20, [[2]])


async def test_an_item_can_leave_a_half_that_has_not_run_yet():
    def run(items):
        calls.append(items)
        loads[3].cancel()
        return items if len(items) < 4 else 1 / 0

    batcher, calls = make(run, split_on=ZeroDivisionError), []
    loads = [batcher.load(item) for item in range(4)]
    assert (await asyncio.gather(*loads[:3]), calls) == ([0, 1, 2], [[0, 1, 2, 3], [0, 1], [2]])


async def test_every_attempt_gets_the_items_of_the_first(clock):
    def run(items):
        calls.append(items)
        loads[1].cancel()
        raise OSError

    limit, calls = RateLimit(1, per="1m", max_wait="1h"), []
    await Pipeline(limit, clock=clock).execute(list)
    fallback = Fallback(value=[-1, -2])
    pipeline = Pipeline(fallback, limit, Retry(max_retries=1, delay=0), clock=clock)
    batcher = make(run, pipeline=pipeline)
    loads = [batcher.load(item) for item in range(3)]
    await turns()
    loads[0].cancel()
    await clock.advance("1m")
    assert (await loads[2], calls) == (-2, [[1, 2]] * 2)


async def test_a_batch_that_everybody_left_is_nothing_to_a_breaker(clock):
    limit, breaker = RateLimit(1, per="1m", max_wait="1h"), CircuitBreaker(min_calls=1)
    await Pipeline(limit, clock=clock).execute(list)
    load = make(backend := Backend(), pipeline=Pipeline(breaker, limit, clock=clock)).load(1)
    await turns()
    load.cancel()
    await clock.advance("1m")
    assert (backend.batches, breaker.state) == ([], "closed")


@pytest.mark.parametrize("cancel_abandoned", [False, True])
async def test_a_batch_whose_callers_have_all_left(cancel_abandoned, clock):
    async def run(items):
        signals.append(current_context().signal)
        return await backend(items)

    backend, signals, signal = Backend(held=True), [], Signal()
    batcher = make(run, key=identity, cancel_abandoned=cancel_abandoned, clock=clock)
    loads = [batcher.load(1), batcher.load(1, timeout=1), batcher.load_many([2, 3], signal=signal)]
    await turns()
    loads[0].cancel()
    await clock.advance(1)
    assert (backend.running, signals[0].aborted) == (1, False)
    await asyncio.to_thread(signal.abort)
    await outcomes(*loads)
    await turns()
    assert (backend.running == 0, signals[0].aborted) == (cancel_abandoned, cancel_abandoned)
    backend.gate.set()
    assert await batcher.load(1) == 10


async def test_a_load_many_that_has_failed_does_not_abandon_its_other_items():
    async def run(items):
        return [OSError()] if items == [0] else await backend(items)

    backend = Backend(held=True)
    batcher = make(run, max_size=2, partition=bool, cancel_abandoned=True)
    many, other = batcher.load_many([0, 1]), batcher.load(2)
    await outcomes(many)
    other.cancel()
    await turns()
    assert backend.running == 1


@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize("sent", [False, True])
async def test_a_timeout_is_one_callers_own(many, sent, clock):
    batcher = make(backend := Backend(held=True), max_wait="1h", key=identity, clock=clock)
    load = batcher.load_many([1, 2], timeout="5ms") if many else batcher.load(2, timeout="5ms")
    patient = batcher.load(1, timeout="1h")
    if sent:
        batcher.flush()
    await clock.advance("4ms")
    assert not load.done()
    await clock.advance("1ms")
    with pytest.raises(TimeoutRejectedError, match=r"'Backend' had no answer within 0\.005 s"):
        await load
    backend.gate.set()
    await batcher.aclose()
    assert (await patient, 2 in backend.batches[0]) == (10, sent)
    assert len(clock.timers(asyncio.get_running_loop())) == 0


@pytest.mark.parametrize(("timeout", "error"), [("soon", ValueError), (True, TypeError)])
async def test_a_bad_timeout_queues_nothing(timeout, error):
    with pytest.raises(error, match="timeout"):
        (batcher := make(list)).load(1, timeout=timeout)
    assert batcher.stats().loads == 0


@HOLD_UPS
async def test_a_load_is_stale_wherever_it_waits_to_be_sent(how, clock):
    options, let_go = await held_up(how, clock)
    batcher = make(backend := Backend(), max_queue_time="1s", clock=clock, **options)
    load = batcher.load(1)
    await clock.advance("999ms")
    assert not load.done()
    await clock.advance("1ms")
    assert type(load.exception()) is QueueTimeoutError
    let_go()
    await batcher.aclose()
    assert (backend.batches, batcher.stats().failed) == ([], 1)


async def test_only_the_items_that_were_not_sent_are_stale(clock):
    options = {"max_size": 2, "max_concurrency": 1, "max_queue_time": "1s", "clock": clock}
    batcher = make(backend := Backend(held=True), **options)
    load = batcher.load_many([1, 2, 3], return_exceptions=True)
    await clock.advance("1h")
    backend.gate.set()
    *sent, stale = await load
    assert (sent, type(stale), backend.batches) == ([10, 20], QueueTimeoutError, [[1, 2]])


async def test_a_loop_that_was_too_busy_for_its_timers_sends_nothing_stale():
    def run(items):
        batches.append(items)
        time.sleep(0.06)
        return items

    batches = []
    batcher = make(run, max_size=1, max_queue_time="50ms")
    results = await outcomes(*map(batcher.load, range(5)))
    assert batches in ([], [[0]])
    assert {type(each) for each in results[1:]} == {QueueTimeoutError}


@pytest.mark.parametrize("through", ["max_concurrency", "lock"])
async def test_overload_keeps_waiting_time_and_memory_bounded(through, clock):
    """Ten loads arrive in each tick, and the model serves four in every two."""

    class Request:
        def __init__(self):
            self.made = clock.now()
            alive.add(self)

    async def model(requests):
        waits.extend(clock.now() - each.made for each in requests)
        clock.timers(asyncio.get_running_loop()).start(
            2, asyncio.Event.set, done := asyncio.Event()
        )
        await done.wait()
        return [None] * len(requests)

    alive, waits, most = weakref.WeakSet(), [], 0
    options = {through: asyncio.Lock() if through == "lock" else 1, "clock": clock}
    batcher = make(model, max_size=4, max_queue_time=5, **options)
    for _ in range(100):
        for _ in range(10):
            batcher.load(Request()).add_done_callback(outcomes)
        await clock.advance(1)
        most = max(most, len(alive), batcher.stats().pending)
    await batcher.aclose(cancel=True)
    assert max(waits) < 5
    assert most <= 10 * 5 + 4
    assert 190 <= len(waits) <= 204
