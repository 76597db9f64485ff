"""Callers leave at arbitrary points, on arbitrary threads, and nothing is left behind."""

import asyncio
import contextlib
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool import AbortedError, Signal, current_context
from carpool.resilience import (
    AdaptiveConcurrency,
    Cache,
    CircuitBreaker,
    CircuitOpenError,
    ConcurrencyLimit,
    Fallback,
    Hedging,
    PerKey,
    Pipeline,
    RateLimit,
    RejectedError,
    Retry,
    RetryBudget,
    Success,
    Timeout,
)
from carpool.testing import Chaos
from tests.resilience.helpers import Rig, Slow, finish, pause

MAKERS = {
    "retry": lambda n: Retry(max_retries=2, delay=n - 1, jitter=False),
    "timeout": Timeout,
    "breaker": lambda n: CircuitBreaker(min_calls=1, break_for=n - 1),
    "rate": lambda n: RateLimit(1, burst=n, max_wait=3),
    "quota": lambda n: RateLimit(n, max_wait=3, actual_cost=lambda _: 1),
    "bulkhead": lambda n: ConcurrencyLimit(n, max_queued=2),
    "hedging": lambda n: Hedging(delay=n - 1),
    "fallback": lambda _: Fallback(value=["spare"]),
    "budget": lambda n: Retry(delay=n - 1, jitter=False, budget=RetryBudget(n / 3, 0)),
    "hedging budget": lambda n: Hedging(delay=n - 1, budget=RetryBudget(n / 3, 0)),
    "adaptive": lambda n: AdaptiveConcurrency(n, max_queued=2, on=OSError),
    "per key": lambda n: PerKey(lambda: ConcurrencyLimit(1, max_queued=2), key=int, max_keys=n),
    "cache": lambda n: Cache(n - 1, max_size=1, stale_on_error=n),
    "chaos": lambda n: Chaos(0.5, error=OSError if n > 1 else None, latency=n % 3, seed=n),
}
small = st.integers(1, 3)
endings = st.sampled_from(["ok", OSError])
steps = st.lists(endings | st.builds(Slow, small, endings), min_size=1, max_size=4)
# "tick" fires timers but runs no task, so a cancellation can land between the two.
moves = st.sampled_from(["start", "stream", "cancel", "abort", "turn", "turn", "tick", "advance"])


@settings(max_examples=500)
@given(
    layers=st.lists(st.tuples(st.sampled_from(sorted(MAKERS)), small), min_size=1, max_size=4),
    steps=steps,
    moves=st.lists(st.tuples(moves, st.integers(0, 7)), min_size=5, max_size=30),
)
def test_arbitrary_cancellation_leaks_nothing(layers, steps, moves):
    asyncio.run(churn([MAKERS[name](n) for name, n in layers], steps, moves))


async def churn(strategies, steps, moves):
    rig, lasting, callers, complaints = Rig(), Signal(), [], []
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(lambda _, details: complaints.append(details))
    pipeline, script = rig.pipeline(*strategies), rig.script(*steps * 20)
    cancellations = {}

    async def generate(key):
        for _ in range(2):
            yield await script.awaiting(key)

    async def stream(key):
        async with contextlib.aclosing(pipeline.stream(generate, key)) as items:
            async for _ in items:
                if not key:
                    break
                await pause(rig.clock, 1)

    async def caller(signal, move, key):
        with lasting.scope(), signal.scope():
            with contextlib.suppress(OSError, RejectedError, AbortedError):
                await (stream(key) if move == "stream" else pipeline.execute(script.awaiting, key))
            assert current_context() is None

    for move, n in [("start", 0), *moves]:
        if move in ("start", "stream"):
            signal = Signal()
            callers.append((asyncio.create_task(caller(signal, move, n % 3)), signal))
        task, signal = callers[n % len(callers)]
        if move == "cancel" and task.cancel():
            cancellations[task] = cancellations.get(task, 0) + 1
        elif move == "abort":
            signal.abort()
        elif move == "turn":
            await asyncio.sleep(0)
        elif move == "tick":
            rig.clock.advance_sync(1)
        elif move == "advance":
            await rig.clock.advance(1)
    await finish(rig.clock, asyncio.wait([task for task, _ in callers]))

    for task, _ in callers:
        assert task.cancelling() == cancellations.get(task, 0)
        assert task.cancelled() if task in cancellations else task.result() is None
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert (len(rig.clock.timers(loop)), complaints) == (0, [])
    await rig.clock.advance(10)
    for strategy in strategies:
        if isinstance(strategy, ConcurrencyLimit):
            assert (len(strategy._state.holders), len(strategy._state.queue)) == (0, 0)
        if isinstance(strategy, AdaptiveConcurrency):
            assert not strategy._state.places.holders and not strategy._state.places.queue
        if isinstance(strategy, Cache):
            assert (strategy._state.flights, len(strategy._state.entries) <= 1) == ({}, True)
        if isinstance(strategy, PerKey):
            keys = strategy._state
            assert (keys.busy, set(keys.idle)) == ({}, set(keys.strategies))
            assert len(keys.strategies) <= strategy._max_keys
            assert not any(each._state.holders for each in keys.strategies.values())
        if isinstance(strategy, CircuitBreaker | RateLimit):
            assert await rig.pipeline(strategy).settle(int) == Success(0)
        if isinstance(strategy, RateLimit):
            assert not strategy._state.queue
            assert strategy.forgettable_at(0) == pytest.approx(rig.clock.now() + 1)


@pytest.fixture
def hasty_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def everywhere(pipeline, blocking, awaiting):
    """The outcomes of 600 calls, from three plain threads and three loops."""

    async def on_a_loop():
        return await asyncio.gather(*(pipeline.settle(awaiting) for _ in range(100)))

    def work(n):
        if n % 2:
            return asyncio.run(on_a_loop())
        return [pipeline.settle_sync(blocking) for _ in range(100)]

    with ThreadPoolExecutor(6) as pool:
        return [outcome for outcomes in pool.map(work, range(6)) for outcome in outcomes]


def test_threads_and_loops_share_a_breaker_and_limiters(hasty_threads):
    breaker = CircuitBreaker(failure_ratio=1 / 601, min_calls=601, window="1h", break_for="1h")
    rate = RateLimit(20_000, burst=1, max_wait=math.inf)
    pipeline = Pipeline(breaker, rate, ConcurrencyLimit(3, max_queued=None), Timeout("1m"))
    places = threading.BoundedSemaphore(3)

    def blocking():
        assert places.acquire(blocking=False)
        places.release()

    async def awaiting():
        assert places.acquire(blocking=False)
        await asyncio.sleep(0)
        places.release()

    assert everywhere(pipeline, blocking, awaiting) == [Success(None)] * 600
    # One failure opens the circuit only if exactly 600 successes were counted.
    pipeline.settle_sync(lambda: 1 / 0)
    with pytest.raises(CircuitOpenError):
        pipeline.execute_sync(int)


def test_threads_and_loops_get_exactly_the_burst(hasty_threads):
    outcomes = everywhere(Rig().pipeline(RateLimit(250)), int, int)
    assert outcomes.count(Success(0)) == 250
