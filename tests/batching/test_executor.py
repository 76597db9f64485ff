"""Plain bulk functions in a pool of threads or processes."""

import asyncio
import contextvars
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from carpool import QueueTimeoutError, ThreadBatcher, TimeoutRejectedError, current_context
from carpool.resilience import Pipeline, Retry, Timeout
from tests.batching.support import make, outcomes, turns


class Model:
    """Blocks its thread until it is let go."""

    def __init__(self):
        self.batches, self.signals = [], []
        self.begun, self.gate = threading.Semaphore(0), threading.Event()

    def __call__(self, items):
        self.batches.append(items)
        self.signals.append(current_context().signal)
        self.begun.release()
        assert self.gate.wait(60)
        return items

    async def has_begun(self):
        assert await asyncio.to_thread(self.begun.acquire, timeout=60)


@pytest.fixture
def model():
    yield (model := Model())
    model.gate.set()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


async def test_a_slow_model_does_not_stall_the_loop(pool, model):
    load = make(model, executor=pool).load(1)
    await model.has_begun()
    assert await make(list, max_wait="1ms").load("meanwhile") == "meanwhile"
    assert not load.done()
    model.gate.set()
    assert await load == 1


async def test_the_call_has_the_batchs_context_and_its_errors_come_back(pool):
    def run(items):
        if current_context().attempt == 0:
            raise OSError
        return [tenant.get()] if items[0] else next(iter(()))

    (tenant := contextvars.ContextVar("tenant")).set("maker")
    batcher = make(run, executor=pool, pipeline=Pipeline(Retry(delay=0, on=OSError)))
    assert await batcher.load(1) == "maker"
    with pytest.raises(RuntimeError, match="StopIteration"):
        await batcher.load(0)


@pytest.mark.parametrize("holding", ["max_concurrency", "lock"])
@pytest.mark.parametrize("ending", ["timeout", "abandoned"])
async def test_a_call_that_was_given_up_keeps_its_place_until_it_ends(
    holding, ending, pool, model, clock
):
    options = {holding: asyncio.Lock() if holding == "lock" else 1, "cancel_abandoned": True}
    pipeline = Pipeline(Timeout("1s"), clock=clock)
    batcher = make(model, executor=pool, pipeline=pipeline, **options)
    first = batcher.load(1)
    await model.has_begun()
    if ending == "timeout":
        await clock.advance("1s")
        assert type(first.exception()) is TimeoutRejectedError
    first.cancel()
    second = batcher.load(2)
    await turns()
    closing = asyncio.create_task(batcher.aclose())
    await asyncio.wrap_future(pool.submit(list))
    assert (model.batches, model.signals[0].aborted, closing.done()) == ([[1]], True, False)
    model.gate.set()
    assert await asyncio.gather(second, closing) == [2, None]


async def test_a_retry_does_not_run_beside_the_attempt_that_timed_out(pool, model, clock):
    pipeline = Pipeline(Retry(delay=0), Timeout("1s"), clock=clock)
    load = make(model, executor=pool, pipeline=pipeline, max_concurrency=1).load(1)
    await model.has_begun()
    await clock.advance("1s")
    await asyncio.wrap_future(pool.submit(list))
    assert model.batches == [[1]]
    model.gate.set()
    assert (await load, model.batches) == (1, [[1], [1]])


async def test_items_can_leave_while_they_wait_in_the_executors_own_queue(model, clock):
    with ThreadPoolExecutor(1) as pool:
        batcher = make(model, executor=pool, max_queue_time="1s", clock=clock)
        running = batcher.load(1)
        await model.has_begun()
        stale = batcher.load(2)
        await clock.advance("1s")
        gone, kept = batcher.load(3), batcher.load(4)
        await turns()
        gone.cancel()
        model.gate.set()
        one, error, four = await outcomes(running, stale, kept)
    assert (one, type(error), four, model.batches) == (1, QueueTimeoutError, 4, [[1], [4]])


async def test_a_process_pool_serves_both_batchers():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert await make(sorted, executor=pool).load_many([2, 1]) == [1, 2]
        with ThreadBatcher(sorted, max_size=9, max_wait=0, executor=pool) as batcher:
            assert batcher.load(3) == 3


async def test_an_executor_that_was_shut_down_fails_the_loads(pool):
    pool.shutdown()
    with pytest.raises(RuntimeError, match="shutdown"):
        await make(list, executor=pool).load(1)


def test_an_async_function_is_refused(pool):
    with pytest.raises(TypeError, match="only a plain function"):
        make(asyncio.sleep, executor=pool)
