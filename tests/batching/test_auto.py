"""A batcher with no numbers."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool import Batcher, QueueTimeoutError, ThreadBatcher, batched
from carpool.resilience import Pipeline, Retry
from tests.batching.support import Backend, outcomes, turns


async def test_an_idle_batcher_sends_at_once_in_batches_of_a_thousand(clock):
    batcher = Batcher(backend := Backend(), clock=clock)
    assert await asyncio.gather(batcher.load(1), batcher.load(2)) == [10, 20]
    await batcher.load_many(range(2_500))
    assert [len(batch) for batch in backend.batches] == [2, 1_000, 1_000, 500]


async def test_the_next_batch_fills_until_the_running_one_ends(clock):
    batcher = Batcher(backend := Backend(held=True), clock=clock)
    loads = []
    for item in range(4):
        loads.append(batcher.load(item))
        await turns()
    assert backend.batches == [[0]]
    backend.gate.set()
    await outcomes(*loads)
    assert backend.batches == [[0], [1, 2, 3]]


async def taught(batcher, backend, clock, *durations):
    for duration in durations:
        backend.gate.clear()
        load = batcher.load(0)
        await clock.advance(duration)
        backend.gate.set()
        await load
    backend.gate.clear()
    backend.batches.clear()


async def test_a_slow_call_holds_others_up_no_longer_than_a_usual_one(clock):
    batcher = Batcher(backend := Backend(), clock=clock)
    await taught(batcher, backend, clock, "5ms", "5ms", "1h")
    batcher.load(1)
    await turns()
    batcher.load(2)
    await clock.advance("4ms")
    batcher.load(3)
    assert backend.batches == [[1]]
    await clock.advance("1ms")
    assert backend.batches == [[1], [2, 3]]
    backend.gate.set()


async def test_waiting_for_company_never_sheds_a_load(clock):
    batcher = Batcher(backend := Backend(), clock=clock, max_queue_time="1s")
    await taught(batcher, backend, clock, "1m")
    first = batcher.load(1)
    await turns()
    second = batcher.load(2)
    await clock.advance("2s")
    backend.gate.set()
    assert QueueTimeoutError not in map(type, await outcomes(first, second))


async def test_callers_in_a_loop_come_to_share_one_batch(clock):
    batcher = Batcher(backend := Backend(), clock=clock)

    async def caller(late):
        await turns(late)
        for _ in range(10):
            await batcher.load(late)

    await asyncio.gather(*map(caller, range(4)))
    assert len(backend.batches) <= 12


async def test_a_batch_never_waits_for_the_one_that_loaded_it(clock):
    async def depth(items):
        return [await batcher.load(item - 1) + 1 if item else 0 for item in items]

    batcher = Batcher(depth, clock=clock)
    assert await batcher.load(20) == 20


async def test_the_decorator_needs_no_arguments():
    @batched
    async def double(items):
        return [2 * item for item in items]

    class Table:
        @batched()
        def rows(self, items):
            return items

    assert await asyncio.gather(double(1), Table().rows(3)) == [2, 3]
    assert [each async for each in double.map([1, 2])] == [2, 4]
    assert [each async for each in Table().rows.map([1, 2])] == [1, 2]


def test_threads_fill_the_next_batch_too(clock):
    batches, started, gate = [], threading.Event(), threading.Event()

    def run(items):
        batches.append(items)
        started.set()
        gate.wait()
        return items

    with ThreadBatcher(run, max_wait=" Auto", max_concurrency=4, clock=clock) as batcher:
        batcher.submit(0)
        started.wait()
        futures = [batcher.submit(item) for item in (1, 2, 3)]
        gate.set()
        assert [future.result() for future in futures] == [1, 2, 3]
    assert batches == [[0], [1, 2, 3]]


@pytest.mark.parametrize("max_wait", [0, "1ms", "auto"])
async def test_batches_do_not_pile_up_in_an_executor(max_wait, clock):
    batches, started, gate = [], threading.Event(), threading.Event()

    def run(items):
        batches.append(items)
        started.set()
        gate.wait()
        return items

    with ThreadPoolExecutor(1) as pool:
        batcher, loads = Batcher(run, max_wait=max_wait, executor=pool, clock=clock), []
        for item in range(6):
            loads.append(batcher.load(item))
            await clock.advance("1s")
            await asyncio.to_thread(started.wait)
        gate.set()
        await outcomes(*loads)
    assert batches == [[0], [1, 2, 3, 4, 5]]


async def test_every_worker_of_an_executor_is_used():
    together = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        batcher = Batcher(lambda _: [together.wait(60)], max_size=1, executor=pool)
        assert sorted(await batcher.load_many(range(4))) == [0, 1, 2, 3]


async def test_a_batch_that_waits_to_be_retried_leaves_its_worker_to_the_next(clock):
    def run(items):
        if items == [0]:
            raise OSError
        return items

    with ThreadPoolExecutor(1) as pool:
        pipeline = Pipeline(Retry(delay="1s", jitter=False), clock=clock)
        batcher = Batcher(run, max_size=1, executor=pool, pipeline=pipeline)
        batcher.load(0)
        assert await batcher.load(1) == 1
        await batcher.aclose(cancel=True)
