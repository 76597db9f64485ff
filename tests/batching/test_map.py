"""`map`, and `retry_items`."""

import asyncio
import collections
import contextlib
import itertools
import threading
import time
import weakref

import pytest

from carpool import (
    AbortedError,
    Batcher,
    BatcherClosedError,
    BatchSizer,
    Signal,
    ThreadBatcher,
    current_context,
    identity,
)
from carpool.resilience import Pipeline, Retry
from carpool.testing import inline
from tests.batching.either import Held, either, until
from tests.batching.support import Backend, outcomes, turns


async def listed(results):
    return [each async for each in results]


async def slowly(items):
    for item in items:
        yield item


@either
@pytest.mark.parametrize("count", [0, 1, 10, 35])
@pytest.mark.parametrize("shape", [list, iter])
async def test_results_come_in_order_from_full_batches(kind, count, shape, monkeypatch):
    # On a busy machine, any source can pass for a slow one.
    monkeypatch.setattr("carpool.batching._stream._READING_SECONDS", 3600)
    sizes = []
    async with kind(lambda items: sizes.append(len(items)) or items, max_size=10) as batcher:
        assert await listed(batcher.map(shape(range(count)))) == list(range(count))
    assert sum(sizes) == count
    assert len(sizes) == -(-count // 10)


@either
@pytest.mark.parametrize(
    ("options", "window", "most"),
    [
        ({"max_size": 5}, None, 20),
        ({"max_size": 5}, 7, 7),
        ({}, 1, 1),
        ({"max_pending": 3}, None, 3),
        ({"max_pending": 3}, 50, 50),
        ({"weight": lambda _: 10, "max_weight": 30}, None, 16),
        ({"sizer": BatchSizer({"time": 3600}, initial=2, max_size=2)}, None, 8),
    ],
)
async def test_an_endless_source_is_read_only_a_window_ahead(kind, options, window, most):
    read = []
    source = (read.append(item) or item for item in itertools.count())
    async with kind(list, **options) as batcher:
        async with contextlib.aclosing(batcher.map(source, window=window)) as results:
            async for result in results:
                assert len(read) - result <= most
                if result == 60:
                    break
        assert batcher.stats().failed == 0


async def test_an_async_source_is_read_only_a_window_ahead_and_makes_full_batches():
    read, batcher = [], Batcher(backend := Backend(), max_size=5)
    source = slowly(read.append(item) or item for item in range(100))
    async for result in batcher.map(source):
        assert len(read) - result // 10 <= 20
    assert {len(batch) for batch in backend.batches} == {5}


async def test_a_source_that_waits_holds_no_result_back():
    answered = asyncio.Queue()

    async def source():
        for item in range(3):
            yield item
            assert await answered.get() == item

    async for result in Batcher(list).map(source()):
        answered.put_nowait(result)
    assert result == 2


def test_a_slow_blocking_source_does_not_hold_results_for_a_whole_batch():
    def source():
        for item in itertools.count():
            time.sleep(0.01)
            read.append(item)
            yield item

    read = []
    with ThreadBatcher(list, max_size=100_000) as batcher:
        assert next(batcher.map(source())) == 0
    assert len(read) < 100_000


async def test_unordered_results_pass_a_slow_batch():
    gate = asyncio.Event()

    async def run(items):
        if 0 in items:
            await gate.wait()
        return items

    results = []
    async for result in Batcher(run, partition=bool, max_wait=0).map([0, 1, 2], ordered=False):
        results.append(result)
        gate.set()
    assert results == [1, 2, 0]


@either
async def test_an_items_error_comes_in_its_place(kind):
    def run(items):
        return [OSError(item) if item == 3 else item for item in items]

    async with kind(run, max_size=2, key=lambda item: 1 // (item - 5) and item) as batcher:
        results = await listed(batcher.map([2, 3, 4, 5, 6], return_exceptions=True))
        assert list(map(type, results)) == [int, OSError, int, ZeroDivisionError, int]
        results = []
        with pytest.raises(OSError, match="3"):
            async for result in batcher.map(range(5)):
                results.append(result)
        assert results == [0, 1, 2]


def failing():
    yield from range(7)
    raise KeyError("source")


@pytest.mark.parametrize("return_exceptions", [False, True])
@either
async def test_an_error_in_the_source_comes_after_the_results_before_it(kind, return_exceptions):
    async with kind(list, max_size=3) as batcher:
        for source in [failing(), slowly(failing())] if kind is Batcher else [failing()]:
            results = []
            with pytest.raises(KeyError, match="source"):
                async for result in batcher.map(source, return_exceptions=return_exceptions):
                    results.append(result)
            assert results == list(range(7))


async def test_it_shares_batches_and_keys_with_loads():
    batcher = Batcher(backend := Backend(), key=identity, max_wait="1h", max_size=3)
    load = batcher.load(1)
    mapped = asyncio.create_task(listed(batcher.map([1, 2, 2])))
    await turns()
    batcher.flush()
    assert (await mapped, await load, backend.batches) == ([10, 20, 20], 10, [[1, 2]])


@pytest.mark.parametrize("source", [itertools.count, lambda: slowly(itertools.count())])
async def test_a_break_withdraws_what_was_not_sent_at_once(source):
    batcher = Batcher(backend := Backend(), max_size=2, max_concurrency=1)
    async for _ in batcher.map(source()):
        break
    sent = len(backend.batches)
    assert batcher.stats().pending == 0
    await turns()
    assert len(backend.batches) == sent < 4
    assert asyncio.all_tasks() == {asyncio.current_task()}


def test_a_break_withdraws_in_threads_too():
    batches, gate = [], threading.Event()

    def run(items):
        batches.append(items)
        return items if len(batches) == 1 or gate.wait() else None

    with ThreadBatcher(run, max_size=2) as batcher:
        for _ in batcher.map(itertools.count()):
            break
        gate.set()
    assert batches in ([[0, 1]], [[0, 1], [2, 3]])


@either
async def test_it_waits_for_the_room_that_others_take(kind):
    held = Held(kind)
    async with kind(held.run, max_pending=2) as batcher:
        loads = [batcher.load(8), batcher.load(9)]
        mapped = asyncio.create_task(listed(batcher.map(range(5))))
        await until(lambda: held.batches)
        await turns()
        held.gate.set()
        assert await outcomes(mapped, *loads) == [[0, 1, 2, 3, 4], 8, 9]


async def test_a_bulk_function_can_map_on_its_own_full_batcher():
    async def run(items):
        return [
            await listed(batcher.map(item)) if isinstance(item, list) else item for item in items
        ]

    batcher = Batcher(run, max_pending=1, max_concurrency=1)
    assert await batcher.load([1, 2, 3]) == [1, 2, 3]


async def test_a_signal_and_a_close_end_it():
    batcher = Batcher(backend := Backend(held=True), max_size=1)
    with (signal := Signal()).scope():
        mapped = asyncio.create_task(listed(batcher.map(range(99))))
    await turns()
    signal.abort()
    with pytest.raises(AbortedError):
        await mapped
    backend.gate.set()
    results = batcher.map(range(99))
    assert await anext(results) == 0
    await batcher.aclose()
    assert [await anext(results) for _ in range(3)] == [10, 20, 30]
    with pytest.raises(BatcherClosedError):
        await anext(results)


async def test_nothing_is_kept_of_what_has_been_read():
    class Item:
        pass

    alive = weakref.WeakSet()
    source = (alive.add(item := Item()) or item for _ in range(5_000))
    async for _ in Batcher(list, max_size=10).map(source):
        assert len(alive) <= 100


@pytest.mark.parametrize("kind", [Batcher, ThreadBatcher])
def test_bad_arguments_are_refused_at_the_call(kind):
    for options, error in [({"window": 0}, ValueError), ({"ordered": None}, TypeError)]:
        with pytest.raises(error, match=next(iter(options))):
            kind(list).map([], **options)
    with pytest.raises(TypeError, match="not iterable"):
        kind(list).map(5)
    with pytest.raises(TypeError, match="retry_items must be a Retry"):
        kind(list, retry_items=3)


class Flaky:
    """Fails each item as many times as its value."""

    def __init__(self):
        self.batches, self.tries = [], collections.Counter()

    def __call__(self, items):
        self.batches.append(items)
        self.tries.update(items)
        return [KeyError() if i < 0 else OSError(i) if self.tries[i] <= i else i for i in items]


@either
async def test_only_the_items_that_failed_are_sent_again(kind):
    retry = Retry(max_retries=2, delay="1ms", on=OSError)
    async with kind(flaky := Flaky(), retry_items=retry, key=identity) as batcher:
        results = await batcher.load_many([0, 1, 2, 2, 9, -1], return_exceptions=True)
    assert results[:4] == [0, 1, 2, 2]
    assert list(map(type, results[4:])) == [OSError, KeyError]
    assert flaky.batches == [[0, 1, 2, 9, -1], [1, 2, 9], [2, 9]]
    stats = batcher.stats()
    assert (stats.loads, stats.failed, stats.deduplicated, stats.pending) == (6, 2, 1, 0)


async def test_a_retry_joins_later_loads_and_is_not_shed(clock):
    retry = Retry(delay="10s", jitter=False)
    options = {"max_wait": "1s", "max_queue_time": "2s", "clock": clock}
    batcher = Batcher(flaky := Flaky(), retry_items=retry, **options)
    load = batcher.load(1)
    await clock.advance("11s")
    other = batcher.load(0)
    await clock.advance("1s")
    assert (await load, await other, flaky.batches) == (1, 0, [[1], [1, 0]])


async def test_new_callers_of_a_key_do_not_renew_the_retries_of_old_ones(clock):
    retry = Retry(max_retries=1, delay="1s", jitter=False)
    batcher = Batcher(Flaky(), retry_items=retry, key=identity, max_wait="2s", clock=clock)
    old = batcher.load(99)
    await clock.advance("2s")
    new = batcher.load(99)
    await clock.advance("2s")
    assert (type(old.exception()), new.done()) == (OSError, False)
    new.cancel()
    await batcher.aclose()


@either
async def test_a_close_waits_for_retries_but_not_for_callers_who_left(kind):
    async with kind(flaky := Flaky(), retry_items=Retry(delay="1ms"), results=False) as batcher:
        await batcher.put(2)
    assert flaky.batches == [[2]] * 3
    retry = Retry(delay="1h", max_delay="1h", jitter=False)
    async with kind(flaky := Flaky(), retry_items=retry) as batcher:
        load = batcher.load(1)
        await until(lambda: flaky.batches)
        load.cancel()
    assert flaky.batches == [[1]]


@either
async def test_a_call_that_forbids_repeats_has_no_item_retried(kind):
    def run(items):
        current_context().set_repeatable(False)
        return flaky(items)

    flaky = Flaky()
    async with kind(run, retry_items=Retry(delay=0)) as batcher:
        with pytest.raises(OSError, match="1"):
            await batcher.load(1)


async def test_a_step_that_happens_once_forbids_a_retry_only_if_it_is_in_doubt():
    def post(items):
        current_context().set_repeatable(False)
        if items == [5]:
            raise TimeoutError
        return flaky(items)

    def run(items):
        calls.append(items)
        try:
            return Pipeline().execute_sync(post, items)
        except TimeoutError as error:
            return [error]

    calls, flaky, batcher = [], Flaky(), Batcher(run, retry_items=Retry(delay=0))
    assert await batcher.load(1) == 1
    with pytest.raises(TimeoutError):
        await batcher.load(5)
    assert calls == [[1], [1], [5]]


async def test_a_retry_can_use_the_place_of_the_batch_that_waits_for_it():
    async def run(items):
        return [await batcher.load(2)] if items == ["outer"] else flaky(items)

    flaky, batcher = Flaky(), Batcher(run, max_concurrency=1, retry_items=Retry(delay="1ms"))
    assert await batcher.load("outer") == 2


def test_everything_works_inline():
    lost = []
    batcher = ThreadBatcher(
        Flaky(),
        retry_items=Retry(delay=0, on=OSError),
        on_error=lambda items, _: lost.extend(items),
    )
    with inline():
        assert list(batcher.map(iter(range(3)))) == [0, 1, 2]
        batcher.put(-1)
        assert lost == [-1]
