"""A rate limit against plain models, and what it learns from the calls that it lets through."""

import asyncio
import math
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool.resilience import (
    Cache,
    CircuitBreaker,
    ConcurrencyLimit,
    Fallback,
    RateLimit,
    RateLimitRejectedError,
    Retry,
    Success,
    Timeout,
)
from tests.resilience.helpers import Rig, Slow, finish

PERMITS, PER = 6, 12

arrivals = st.lists(st.tuples(st.sampled_from([0, 0, 0, 1, 5, 12]), st.integers(1, 6)), max_size=20)


def fits_window(started, at, cost):
    return cost + sum(n for then, n in started if then > at - PER) <= PERMITS


def fits_bucket(started, at, cost):
    """No run of calls has more than the burst, and what was gained meanwhile."""
    return all(
        cost + sum(n for _, n in started[place:]) <= PERMITS + (at - then) * PERMITS / PER
        for place, (then, _) in enumerate(started)
    )


@settings(max_examples=150)
@given(arrivals, st.sampled_from([0, 7, 30, math.inf]), st.booleans())
def test_each_call_starts_at_its_first_chance_or_is_rejected_at_once(calls, max_wait, is_bucket):
    fits, started, expected, now = fits_bucket if is_bucket else fits_window, [], [], 0
    for gap, cost in calls:
        now += gap
        at = max([now, *(then for then, _ in started)])
        while not fits(started, at, cost):
            at += 1
        if at - now <= max_wait:
            started.append((at, cost))
        expected.append(at if at - now <= max_wait else ("rejected", now, at - now))

    async def play():
        rig, tasks = Rig(), []
        burst = PERMITS if is_bucket else None
        pipeline = rig.pipeline(
            RateLimit(PERMITS, per=PER, burst=burst, max_wait=max_wait, cost=int)
        )

        async def call(cost):
            try:
                return await pipeline.execute(lambda _: round(rig.clock.now(), 4), cost)
            except RateLimitRejectedError as error:
                return "rejected", rig.clock.now(), round(error.retry_after, 4)

        for gap, cost in calls:
            await rig.clock.advance(gap)
            tasks.append(asyncio.create_task(call(cost)))
        return await finish(rig.clock, asyncio.gather(*tasks))

    assert asyncio.run(play()) == expected


@settings(max_examples=100)
@given(arrivals, st.sets(st.integers(0, 19)), st.sampled_from([0, 1, 9]), st.integers(0, 20))
def test_the_window_holds_through_inner_queues_cancellation_and_refunds(
    calls, leavers, queue, takes
):
    async def play():
        rig, tasks, started = Rig(), [], []
        limit = RateLimit(PERMITS, per=PER, max_wait=40, cost=int, actual_cost=lambda n: n - 1)
        pipeline = rig.pipeline(limit, ConcurrencyLimit(1, max_queued=queue))

        async def serve(cost):
            started.append((round(rig.clock.now(), 4), cost - 1))
            return await rig.script(Slow(takes * (cost % 2), cost)).awaiting()

        for place, (gap, cost) in enumerate(calls):
            await rig.clock.advance(gap)
            tasks.append(asyncio.create_task(pipeline.settle(serve, cost)))
            if place in leavers:
                tasks[place // 2].cancel()
        await finish(rig.clock, asyncio.gather(*tasks, return_exceptions=True))
        await rig.clock.advance(PER)
        assert await rig.pipeline(limit).settle(int, PERMITS) == Success(PERMITS)
        return started

    started = asyncio.run(play())
    assert all(fits_window(started[:place], *call) for place, call in enumerate(started))


def test_a_busy_minute_has_no_more_than_the_permits_in_bounded_memory():
    rig, limit = Rig(), RateLimit(3000, per="1m")
    pipeline, starts = rig.pipeline(limit), []
    for _ in range(9000):
        pipeline.settle_sync(lambda: starts.append(rig.clock.now()))
        rig.clock.advance_sync("10ms")
        assert len(limit._state.meter._entries) <= 2001
    assert min(b - a for a, b in zip(starts, starts[3000:], strict=False)) >= 60 - 1e-6
    assert len(starts) > 5980


def test_less_than_one_permit_is_one_for_longer(rig):
    pipeline, script = rig.pipeline(RateLimit(0.5, max_wait=9)), rig.script("ok")
    for _ in range(3):
        rig.execute(pipeline, script)
    assert script.times == [0, 2, 4]


def passing(rig, limit, *args):
    return sum(isinstance(rig.pipeline(limit).settle_sync(str, *args), Success) for _ in range(20))


@pytest.mark.parametrize("burst", [None, 5])
@pytest.mark.parametrize("nested", [False, True])
def test_a_call_that_is_stopped_further_in_gives_its_permits_back(rig, burst, nested):
    limit, isolated, script = (
        RateLimit(5, per="1h", burst=burst),
        CircuitBreaker(),
        rig.script("ok"),
    )
    isolated.isolate()
    for inner in (
        [RateLimit(1, per="1h")],
        [isolated],
        [Cache(9)],
        [Timeout(1), RateLimit(1, per=99, max_wait=99)],
    ):
        for _ in range(4):
            if nested:
                rig.pipeline(limit).settle_sync(rig.pipeline(*inner)(script.blocking))
            else:
                rig.settle(rig.pipeline(limit, *inner), script)
    assert (len(script.times), passing(rig, limit)) == (3, 2)


def test_a_strategy_that_makes_the_call_itself_still_pays():
    class Elsewhere:
        async def run(self, call, context):
            return context.fn(*context.args)

    rig, limit = Rig(), RateLimit(2)
    rig.pipeline(limit, Elsewhere()).execute_sync(int)
    assert passing(rig, limit) == 1


@pytest.mark.parametrize("burst", [None, 10])
@pytest.mark.parametrize(
    ("actual", "left"), [(1, 9), (7, 3), (99, 0), (None, 6), (-1, 6), ("x", 6)]
)
def test_the_actual_cost_corrects_the_estimate(rig, caplog, burst, actual, left):
    limit = RateLimit(
        10, burst=burst, cost=int, actual_cost=lambda result: None if result == "1" else result
    )
    assert rig.execute(rig.pipeline(limit), rig.script(actual), 4) == actual
    assert (passing(rig, limit, 1), "actual_cost" in caplog.text) == (left, actual in (-1, "x"))


async def test_a_waiter_starts_when_a_call_turns_out_cheaper(arig):
    pipeline = arig.pipeline(RateLimit(10, per=60, cost=int, actual_cost=int, max_wait=60))
    script = arig.script(Slow(1, 2))
    tasks = [await arig.start(pipeline, script, 8) for _ in range(2)]
    await finish(arig.clock, asyncio.gather(*tasks))
    assert script.times == [0, 1]


def throttled(seconds=5, **attributes):
    error = OSError()
    vars(error).update(attributes or {"retry_after": seconds})
    return error


def response(status):
    return types.SimpleNamespace(status_code=status, headers={"Retry-After": "5"})


@pytest.mark.parametrize(
    ("outer", "inner", "step", "starts"),
    [
        ([], [], throttled, 5),
        ([], [], throttled(response=response(429)), 5),
        ([], [], throttled(headers={"retry-after": "5"}), 5),
        ([], [], response(503), 5),
        ([], [Retry(jitter=False)], throttled, 5),
        ([], [Fallback(value=0)], throttled, 5),
        ([Retry(max_retries=0, delay_for=lambda _: 5)], [], OSError, 5),
        ([], [], throttled(1e9), 3600),
        ([], [], response(202), 0),
        ([], [], throttled("soon"), 0),
    ],
)
async def test_a_retry_after_holds_the_whole_limit(arig, outer, inner, step, starts):
    limit, other = RateLimit(99, max_wait="1d"), arig.script("ok")
    first = await arig.start(arig.pipeline(*outer, limit, *inner), arig.script(step, "ok"))
    second = await arig.start(arig.pipeline(limit), other)
    await finish(arig.clock, asyncio.gather(first, second, return_exceptions=True))
    assert other.times == [starts]


async def test_a_waiter_whose_turn_a_retry_after_moves_too_far_is_rejected_then(arig):
    pipeline = arig.pipeline(RateLimit(1, per=2, max_wait=4))
    tasks = [await arig.start(pipeline, arig.script(Slow(1, throttled))) for _ in range(3)]
    await arig.clock.advance(1)
    assert [task.exception().retry_after for task in tasks] == [5, 5, 5]
    assert "asked for a pause" in str(tasks[2].exception())


def test_an_inner_limits_rejection_holds_nobody_else(rig):
    limit, inner = RateLimit(5), RateLimit(1, per="1h")
    for _ in range(2):
        rig.settle(rig.pipeline(limit, Retry(max_retries=0), inner), rig.script("ok"))
    assert passing(rig, limit) == 4
