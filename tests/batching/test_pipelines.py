"""Batches under a pipeline, a sizer and `split_on`."""

import asyncio

import pytest

from carpool import BatchSizer, TimeoutRejectedError, current_context, identity
from carpool.resilience import CircuitBreaker, Fallback, Pipeline, RateLimit, Retry, Timeout
from tests.batching.support import Backend, make, outcomes, turns


class TooLarge(Exception):
    pass


async def test_a_batch_is_retried_as_one_call_with_a_list_of_its_own():
    attempts = []

    def run(items):
        attempts.append((current_context().attempt, items.copy()))
        if len(attempts) < 3:
            items.clear()
            raise OSError
        return items

    assert await make(run, pipeline=Pipeline(Retry(delay=0))).load_many([1, 2]) == [1, 2]
    assert attempts == [(0, [1, 2]), (1, [1, 2]), (2, [1, 2])]


async def test_a_batch_times_out_for_all_its_callers(clock):
    batcher = make(Backend(held=True), pipeline=Pipeline(Timeout("1s"), clock=clock))
    loads = outcomes(batcher.load(1), batcher.load(2))
    await clock.advance("1s")
    assert [type(error) for error in await loads] == [TimeoutRejectedError] * 2


async def test_a_rate_limit_counts_batches_or_their_cost(clock):
    limit = RateLimit(6, burst=6, max_wait="1h", cost=sum)
    batcher = make(backend := Backend(), max_size=2, pipeline=Pipeline(limit, clock=clock))
    load = batcher.load_many([2, 3, 1, 3])
    await clock.advance("499ms")
    assert backend.batches == [[2, 3]]
    await clock.advance("1ms")
    assert await load == [20, 30, 10, 30]


async def test_a_load_gives_up_with_its_execution_and_its_batch_goes_on(clock):
    batcher = make(backend := Backend(held=True), max_size=3, max_wait="1h")
    other, loads = batcher.load(1), []

    async def request():
        loads.extend([batcher.load(2), batcher.load(3), batcher.load(4)])
        await asyncio.Event().wait()

    task = asyncio.create_task(Pipeline(Timeout("1s"), clock=clock).execute(request))
    await clock.advance("1s")
    assert {type(error) for error in await outcomes(task, *loads)} == {TimeoutRejectedError}
    backend.gate.set()
    await batcher.aclose()
    assert (await other, backend.batches) == (10, [[1, 2, 3]])


@pytest.mark.parametrize("split_on", [TooLarge, (OSError, TooLarge), lambda error: error.args])
async def test_halves_run_in_turn_and_only_the_poisoned_item_fails(split_on):
    calls = []

    def run(items):
        calls.append(items)
        if 3 in items:
            raise TooLarge("poison")
        return {item: -item for item in items}

    breaker = CircuitBreaker(min_calls=1)
    pipeline = Pipeline(Fallback(value={}), Retry(), breaker)
    batcher = make(run, key=identity, split_on=split_on, pipeline=pipeline)
    results = await outcomes(*map(batcher.load, [1, 2, 3, 4, 3, 5]))
    assert [type(each) if isinstance(each, Exception) else each for each in results] == [
        *(-1, -2, TooLarge, -4, TooLarge, -5)
    ]
    assert calls == [[1, 2, 3, 4, 5], [1, 2], [3, 4, 5], [3], [4, 5]]
    assert (breaker.state, batcher.stats().items) == ("closed", 5)


async def test_other_errors_do_not_split():
    calls = []
    batcher = make(lambda items: calls.append(items) or 1 / 0, split_on=TooLarge)
    with pytest.raises(ZeroDivisionError):
        await batcher.load_many([1, 2])
    assert calls == [[1, 2]]


async def test_an_error_in_the_split_predicate_reaches_the_callers():
    batcher = make(lambda items: 1 / 0, split_on=lambda error: error.status == 413)
    with pytest.raises(AttributeError, match="status"):
        await batcher.load_many([1, 2])


async def test_a_strategys_own_timeout_can_split_unretried(clock):
    calls = []

    async def run(items):
        calls.append(items)
        return items if len(items) == 1 else await asyncio.Event().wait()

    pipeline = Pipeline(Retry(), Timeout("1s"), clock=clock)
    load = make(run, pipeline=pipeline, split_on=TimeoutError).load_many([1, 2])
    await clock.advance("1s")
    assert (await load, calls) == ([1, 2], [[1, 2], [1], [2]])


async def test_a_sizer_resizes_batches_that_are_already_waiting():
    sizer = BatchSizer({"weight": 40}, initial=2)
    batcher = make(
        backend := Backend(), sizer=sizer, weight=identity, max_concurrency=1, max_size=12
    )
    await batcher.load_many([1] * 26 + [4] * 25)
    assert list(map(len, backend.batches)) == [2, 12, 12, 12, 5, 5, 3]


async def test_a_sizer_times_the_last_attempt_only(clock):
    def run(items):
        clock.advance_sync(0.1)
        if current_context().attempt == 0:
            raise OSError
        return items

    sizer = BatchSizer({"time": 1}, initial=10)
    pipeline = Pipeline(Retry(delay=0), clock=clock)
    await make(run, sizer=sizer, pipeline=pipeline, clock=clock).load_many(range(10))
    assert sizer.size == 50


async def test_a_split_informs_the_sizer():
    def run(items):
        if len(items) > 4:
            raise TooLarge
        return items

    batcher = make(run, sizer=(sizer := BatchSizer({"time": "1h"}, initial=8)), split_on=TooLarge)
    await batcher.load_many(range(8))
    assert sizer.size == 4


@pytest.mark.parametrize("places", [1, 4])
@pytest.mark.parametrize(("limit", "size"), [(99, 32), (20, 16)])
async def test_an_item_that_fails_alone_says_nothing_about_size(places, limit, size):
    async def run(items):
        await turns(2)
        if len(items) > limit or any(item % 64 == 5 for item in items):
            raise TooLarge
        return items

    sizer = BatchSizer({"time": "1h"}, initial=32, max_size=32)
    batcher = make(run, sizer=sizer, split_on=TooLarge, max_concurrency=places)
    sizes = []
    for first in range(0, 640, 128):
        results = await batcher.load_many(range(first, first + 128), return_exceptions=True)
        assert [at for at, each in enumerate(results) if isinstance(each, TooLarge)] == [5, 69]
        sizes.append(sizer.size)
    assert min(sizes) >= size * 3 // 4


@pytest.mark.parametrize(
    ("limits", "why"),
    [
        ({"tokens": 100}, "'tokens'"),
        ({"time": 1, "bytes": 9}, "'bytes'"),
        ({"weight": 9}, "weight="),
    ],
)
def test_a_sizer_that_would_never_be_fed_is_refused(limits, why):
    with pytest.raises(ValueError, match=why):
        make(list, sizer=BatchSizer(limits))


async def test_a_sizer_is_given_the_padded_weight():
    sizer = BatchSizer({"weight": 160}, initial=4)
    await make(Backend(), sizer=sizer, weight=identity, padded=True).load_many([1, 1, 10, 1])
    assert sizer.size == 8
