import asyncio
import gc
import math

import pytest

from carpool import AbortedError, Signal
from carpool.resilience import (
    ConcurrencyLimit,
    ConcurrencyRejectedError,
    Pipeline,
    RateLimit,
    RateLimitRejectedError,
    Retry,
    Success,
    Timeout,
    TimeoutRejectedError,
)
from carpool.testing import FakeClock
from tests.resilience.helpers import Rig, Slow, finish


def test_the_bucket_empties_refills_and_never_overflows(rig):
    pipeline, script = rig.pipeline(RateLimit(4, per="2s", burst=2)), rig.script("ok")

    def passing():
        return sum(rig.settle(pipeline, script) == Success("ok") for _ in range(5))

    assert passing() == 2
    rig.clock.advance_sync(0.2)
    assert rig.settle(pipeline, script).error.retry_after == pytest.approx(0.3)
    rig.clock.advance_sync(0.3)
    assert passing() == 1
    rig.clock.advance_sync("1h")
    assert passing() == 2
    assert set(rig.kinds()) == {"rejection"}


def test_calls_wait_up_to_max_wait(rig):
    pipeline, script = rig.pipeline(RateLimit(10, burst=1, max_wait="100ms")), rig.script("ok")
    for _ in range(30):
        rig.execute(pipeline, script)
    assert script.times == [n / 10 for n in range(30)]


def test_cost_comes_from_the_arguments(rig):
    pipeline = rig.pipeline(Retry(delay=0), RateLimit(60, per="1m", cost=len))
    script = rig.script("ok")
    for size in (50, 0, 30):
        rig.execute(pipeline, script, [None] * size)
    assert script.times == [0, 0, 60]
    with pytest.raises(RateLimitRejectedError, match="61 permits, and permits=60"):
        rig.execute(pipeline, script, [None] * 61)
    assert rig.clock.now() == 60


@pytest.mark.parametrize("cost", [-1, math.nan, math.inf, None, "1"])
def test_a_bad_cost_is_named_and_spends_nothing(rig, cost):
    pipeline = rig.pipeline(RateLimit(1, cost=lambda cost: cost))
    with pytest.raises((TypeError, ValueError), match="cost"):
        rig.execute(pipeline, rig.script("ok"), cost)
    assert rig.execute(pipeline, rig.script("ok"), 1) == "ok"


def test_a_wait_that_times_out_spends_nothing(rig):
    limit, script = RateLimit(1, max_wait=5), rig.script("ok")
    rig.execute(rig.pipeline(limit), script)
    with pytest.raises(TimeoutRejectedError):
        rig.execute(rig.pipeline(Timeout(0.5), limit), script)
    rig.execute(rig.pipeline(limit), script)
    assert script.times == [0, 1]


async def test_small_calls_do_not_overtake_a_large_one(arig):
    pipeline = arig.pipeline(RateLimit(1, burst=3, max_wait=5, cost=int))
    scripts = [arig.script("ok") for _ in range(5)]
    tasks = [
        await arig.start(pipeline, s, n) for s, n in zip(scripts, [2, 3, 1, 2, 1], strict=True)
    ]
    await arig.clock.advance(10)
    assert [script.times for script in scripts] == [[0], [2], [3], [5], []]
    assert tasks[-1].exception().retry_after == 6


async def test_waiters_move_up_when_others_leave(arig):
    pipeline, script = arig.pipeline(RateLimit(1, max_wait=math.inf)), arig.script("ok")
    tasks = [await arig.start(pipeline, script) for _ in range(6)]
    tasks[1].cancel()
    tasks[3].cancel()
    await arig.clock.advance(10)
    assert script.times == [0, 1, 2, 3]


def test_a_full_bulkhead_rejects_and_every_ending_frees_a_place(rig):
    pipeline = rig.pipeline(ConcurrencyLimit(1))
    with pytest.raises(ConcurrencyRejectedError):
        rig.execute(pipeline, rig.script(lambda: pipeline.execute_sync(int)))
    assert rig.kinds() == ["rejection"]
    assert rig.execute(pipeline, rig.script("ok")) == "ok"


async def test_the_queue_is_bounded_and_in_order(arig):
    pipeline = arig.pipeline(ConcurrencyLimit(2, max_queued=3))
    scripts = [arig.script(Slow(1 + n / 10)) for n in range(6)]
    tasks = [await arig.start(pipeline, script) for script in scripts]
    await arig.clock.advance(10)
    assert [script.times for script in scripts] == [[0], [0], [1], [1.1], [2.2], []]
    assert isinstance(tasks[-1].exception(), ConcurrencyRejectedError)


@pytest.mark.parametrize("turns", range(4))
async def test_a_waiter_cancelled_around_its_turn_passes_the_place_on(arig, turns):
    pipeline = arig.pipeline(ConcurrencyLimit(1, max_queued=None))
    first, second, third = [await arig.start(pipeline, arig.script(Slow(1))) for _ in range(3)]
    first.cancel()
    for _ in range(turns):
        await asyncio.sleep(0)
    second.cancel()
    await arig.clock.advance(1)
    assert third.result() == "ok"


@pytest.mark.parametrize(
    "make", [lambda: RateLimit(1, max_wait=9), lambda: ConcurrencyLimit(1, max_queued=1)]
)
async def test_an_abort_ends_the_wait(arig, make):
    pipeline = arig.pipeline(make())
    await arig.start(pipeline, arig.script(Slow(1)))
    with Signal().scope() as signal:
        waiter = await arig.start(pipeline, arig.script("ok"))
    signal.abort()
    with pytest.raises(AbortedError):
        await waiter
    script = arig.script("ok")
    await arig.start(pipeline, script)
    await arig.clock.advance(5)
    assert script.times == [1]


@pytest.mark.parametrize(
    "make", [lambda: RateLimit(1, max_wait=9), lambda: ConcurrencyLimit(1, max_queued=2)]
)
def test_a_waiter_on_a_closed_loop_holds_nobody_up(make):
    rig = Rig()
    pipeline = rig.pipeline(make())

    def strand_a_waiter():
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        with Signal().scope():
            loop.run_until_complete(rig.start(pipeline, rig.script("ok")))
        loop.close()

    pipeline.execute_sync(strand_a_waiter)
    assert rig.execute(pipeline, rig.script("ok")) == "ok"
    gc.collect()
    assert rig.execute(pipeline, rig.script("ok")) == "ok"


async def test_after_a_stall_calls_start_at_the_rate_and_in_order(arig):
    pipeline, starts = arig.pipeline(RateLimit(100, burst=1, max_wait=9)), []
    calls = [pipeline.execute(lambda n=n: starts.append((n, arig.clock.now()))) for n in range(30)]
    everyone = asyncio.gather(*calls)
    await arig.clock.advance(0)
    arig.clock.advance_sync(1)
    await finish(arig.clock, everyone)
    assert [n for n, _ in starts] == list(range(30))
    assert [time for _, time in starts[1:]] == pytest.approx([1 + n / 100 for n in range(29)])


def test_a_stopped_loop_holds_nobody_up_and_its_waiters_do_not_start_in_a_heap():
    rig = Rig()
    pipeline, script = rig.pipeline(RateLimit(1, max_wait=99)), rig.script("ok")
    with asyncio.Runner() as runner:
        tasks = [runner.run(rig.start(pipeline, script)) for _ in range(4)]
        pipeline.execute_sync(script.blocking)
        assert 4 <= script.times[1] < 4.5
        rig.clock.advance_sync(20 - rig.clock.now())
        runner.run(finish(rig.clock, asyncio.wait(tasks)))
    assert script.times[2:] == [20, 21, 22]


def test_a_blocking_caller_that_wakes_late_leaves_no_heap_of_permits():
    rig = Rig(blocking=True)
    pipeline, script = rig.pipeline(RateLimit(100, burst=1, max_wait=9)), rig.script("ok")
    rig.clock.thread_timers().start(0.005, rig.clock.advance_sync, 1)
    for _ in range(4):
        rig.execute(pipeline, script)
    assert script.times == [0, 1.005, 1.015, 1.025]


def test_one_caller_reaches_a_rate_above_that_of_the_timers():
    class Coarse(FakeClock):
        def wait_sync(self, event, seconds):
            return super().wait_sync(event, max(seconds, 0.001))

    clock = Coarse()
    pipeline = Pipeline(RateLimit(5000, burst=1, max_wait=1), clock=clock)
    for _ in range(1000):
        pipeline.execute_sync(clock.advance_sync, 0.00001)
    assert clock.now() == pytest.approx(0.2, abs=0.002)
    clock.advance_sync(1)
    starts = [pipeline.execute_sync(clock.now) for _ in range(2)]
    assert starts[1] - starts[0] == pytest.approx(0.001)
