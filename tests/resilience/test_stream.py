import asyncio
import contextlib

import pytest

from carpool import current_context
from carpool.resilience import (
    Cache,
    CircuitBreaker,
    ConcurrencyLimit,
    ConcurrencyRejectedError,
    Fallback,
    Hedging,
    NotRepeatableError,
    Pipeline,
    Retry,
    Timeout,
)
from tests.resilience.helpers import Slow, finish


class Source:
    """Each attempt goes through the steps of the next script, and yields what they return."""

    def __init__(self, rig, *attempts):
        self.rig, self.attempts, self.opened, self.closed = rig, attempts, 0, 0

    @contextlib.contextmanager
    def _steps(self):
        self.opened += 1
        try:
            yield map(self.rig.script, self.attempts[min(self.opened, len(self.attempts)) - 1])
        finally:
            self.closed += 1

    def blocking(self):
        with self._steps() as steps:
            yield from (step.blocking() for step in steps)

    async def awaiting(self):
        with self._steps() as steps:
            for step in steps:
                yield await step.awaiting()


def consume(pipeline, source, each=lambda _: None):
    """The items, and then the type of any error. It closes the stream when `each` is true."""
    rig, seen = source.rig, []

    async def awaiting():
        async with contextlib.aclosing(pipeline.stream(source.awaiting)) as items:
            async for item in items:
                seen.append(item)
                if each(item):
                    break

    try:
        if rig.blocking:
            with contextlib.closing(pipeline.stream_sync(source.blocking)) as items:
                for item in items:
                    seen.append(item)
                    if each(item):
                        break
        else:
            asyncio.run(finish(rig.clock, awaiting()))
    except (OSError, KeyError, NotRepeatableError) as error:
        seen.append(type(error))
    assert source.closed == source.opened
    return seen


def test_it_is_protected_until_the_first_item_and_never_repeats_one(rig):
    source = Source(rig, [OSError], [Slow(2)], [1, None, Slow(5, 3), KeyError], [4])
    pipeline = rig.pipeline(Fallback(value=[0]), Timeout(4), Retry(delay=0), Timeout(1))
    assert consume(pipeline, source) == [1, None, 3, KeyError]
    assert rig.kinds() == ["retry", "timeout", "retry"]


def test_an_own_strategy_cannot_repeat_items_either(rig):
    class Twice:
        async def run(self, call, context):
            await call(context)
            await call(context)

    assert consume(rig.pipeline(Twice()), Source(rig, [1])) == [1, NotRepeatableError]


@pytest.mark.parametrize("fallback", [{"value": [7, 8]}, {"action": lambda _: iter([7, 8])}])
def test_a_fallback_gives_the_items(rig, fallback):
    assert consume(rig.pipeline(Fallback(**fallback)), Source(rig, [OSError])) == [7, 8]
    with pytest.raises(TypeError, match="its items"):
        consume(rig.pipeline(Fallback(value="text")), Source(rig, [OSError]))


def test_results_are_neither_judged_nor_cached(rig):
    pipeline, source = rig.pipeline(Cache(9), Retry(on_result=pytest.fail)), Source(rig, [], [1])
    assert [consume(pipeline, source) for _ in range(2)] == [[], [1]]


@pytest.mark.parametrize("leaves", [False, True])
def test_a_limit_holds_until_it_ends_or_is_closed(rig, leaves):
    pipeline = rig.pipeline(ConcurrencyLimit(1))

    def each(_):
        assert current_context() is None
        with pytest.raises(ConcurrencyRejectedError):
            pipeline.execute_sync(int)
        return leaves

    assert consume(pipeline, Source(rig, [1, 2]), each) == ([1] if leaves else [1, 2])
    assert pipeline.execute_sync(int) == 0


def test_the_breaker_counts_how_it_ends(rig):
    breaker = CircuitBreaker(min_calls=1, break_for=0)
    assert consume(rig.pipeline(breaker), Source(rig, [1, OSError])) == [1, OSError]
    consume(rig.pipeline(breaker), Source(rig, [1, OSError]), bool)
    assert rig.kinds() == ["open", "half_open", "closed"]


def test_the_generator_runs_only_on_demand_and_in_its_context(rig):
    def describe():
        return current_context().attempt, current_context().remaining

    source = Source(rig, [OSError], [describe, describe, pytest.fail])
    pipeline = rig.pipeline(Retry(), Timeout(9))
    assert consume(pipeline, source, lambda item: item[1] is None) == [(1, 9), (1, None)]


async def test_the_first_hedge_to_give_an_item_streams_alone(arig):
    source = Source(arig, [Slow(9, "slow")], [1, Slow(9, 2), OSError], ["third"])
    items = arig.pipeline(Hedging(max_hedges=2)).stream(source.awaiting)
    assert (await finish(arig.clock, anext(items)), source.closed) == (1, 1)
    assert await finish(arig.clock, anext(items)) == 2
    with pytest.raises(OSError):
        await anext(items)
    assert (source.opened, source.closed) == (2, 2)


async def test_a_stream_that_is_dropped_frees_its_place(arig):
    pipeline, source = arig.pipeline(ConcurrencyLimit(1)), Source(arig, [1, 2])
    assert next(pipeline.stream_sync(source.blocking)) == 1
    assert await anext(pipeline.stream(source.awaiting)) == 1
    await arig.clock.advance(0)
    assert (await pipeline.execute(int), source.closed) == (0, 2)


async def test_a_function_may_connect_and_then_return_the_stream(arig):
    async def connect():
        return Source(arig, [1, 2]).awaiting()

    assert [item async for item in Pipeline().stream(connect)] == [1, 2]


async def test_each_mix_up_points_to_the_right_method(arig):
    pipeline, source = Pipeline(Fallback(value=[])), Source(arig, [1])
    for fn in source.awaiting, source.blocking:
        for run in pipeline.execute, pipeline.settle:
            with pytest.raises(TypeError, match=r"pipeline\.stream"):
                await run(fn)
        with pytest.raises(TypeError, match="stream_sync"):
            pipeline.settle_sync(fn)
    with pytest.raises(TypeError, match="`stream_sync`"):
        await anext(pipeline.stream(source.blocking))
    with pytest.raises(TypeError, match="`stream`"):
        next(pipeline.stream_sync(source.awaiting))
    assert list(pipeline.execute_sync(lambda: (n for n in [1]))) == [1]
