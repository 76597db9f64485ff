"""What the drop-ins do when callers leave, and the options that the originals lack."""

import asyncio
import contextvars
import gc
import weakref

import pytest

from carpool import AbortedError, BatchResultError
from carpool.resilience import Pipeline, Retry
from tests.batching.support import Backend, outcomes, turns
from tests.compat.test_loaders import AIO, BERRY, on, ours


@on(*BERRY, *AIO)
@pytest.mark.parametrize("cache", [False, True])
async def test_only_strawberry_cancels_a_batch_whose_callers_have_all_left(kind, cache):
    loader = kind((backend := Backend(held=True)).__call__, cache=cache)
    first, last = loader.load(1), loader.load_many([2, 3])
    await turns()
    first.cancel()
    await turns()
    assert backend.running == 1
    last.cancel()
    await outcomes(last)
    await turns()
    assert backend.running == (kind in AIO)
    backend.gate.set()


@ours
@pytest.mark.parametrize("cancel_abandoned", [False, True])
async def test_cancelling_abandoned_batches_is_an_option(kind, cancel_abandoned):
    loader = kind((backend := Backend(held=True)).__call__, cancel_abandoned=cancel_abandoned)
    load = loader.load(1)
    await turns()
    load.cancel()
    await turns()
    assert backend.running == (not cancel_abandoned)
    backend.gate.set()
    assert await loader.load(1) == 10


@on(*BERRY)
async def test_results_are_in_after_two_turns(kind):
    load = kind(Backend()).load(1)
    await turns(2)
    assert load.result() == 10


@on(*BERRY)
@pytest.mark.parametrize("cache", [False, True])
async def test_priming_answers_a_waiting_load_that_the_cache_does_not_have(kind, cache):
    loader = kind(backend := Backend(), cache=cache)
    load = loader.load(1)
    loader.clear_all()
    loader.prime(1, "primed")
    assert (await load, backend.batches) == ("primed", [])


@ours
async def test_callers_of_a_waiting_key_are_freed_as_they_leave(kind):
    loader, gone = kind((backend := Backend(held=True)).__call__), weakref.WeakSet()
    kept = loader.load(1)
    for _ in range(1_000):
        for load in (loader.load(1), loader.load_many([1, 1])):
            gone.add(load)
            load.cancel()
    del load
    assert len(gone) <= 1
    backend.gate.set()
    assert await kept == 10


@ours
async def test_a_key_can_leave_while_its_batch_waits_for_the_lock(kind):
    loader = kind((backend := Backend()).__call__, lock=(lock := asyncio.Lock()))
    async with lock:
        gone, kept = loader.load(1), loader.load(2)
        await turns()
        gone.cancel()
    assert (await kept, await loader.load(1), backend.batches) == (20, 10, [[2], [1]])


@ours
async def test_cancelling_every_task_leaves_a_loader_usable(kind):
    loader = kind(Backend().__call__)
    load = loader.load(1)
    await turns(1)
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    await turns()
    assert (load.cancelled(), await loader.load(1)) == (True, 10)


@ours
async def test_a_returned_cancellation_is_not_the_callers_own(kind):
    async def load(keys):
        return [asyncio.CancelledError()]

    with pytest.raises(AbortedError, match="'load'"):
        await kind(load).load(1)


@ours
async def test_an_error_that_no_caller_reads_is_logged_once(kind):
    async def users(keys):
        raise OSError

    logged = []
    asyncio.get_running_loop().set_exception_handler(lambda loop, details: logged.append(details))
    kind(users).load(1)
    await outcomes(kind(users).load(2))
    gc.collect()
    assert [details["message"].split()[-1] for details in logged] == ["users"]


@ours
async def test_max_wait_gathers_resolvers_that_await_something_first(kind):
    async def resolver(key):
        await turns(3 * key)
        return await loader.load(key)

    loader = kind((backend := Backend()).__call__, max_wait="1h", max_batch_size=3)
    results = asyncio.gather(*map(resolver, range(4)))
    await turns()
    assert backend.batches == []
    await loader.aclose()
    assert (await results, backend.batches) == ([0, 10, 20, 30], [[0, 1, 2], [3]])
    assert await kind(backend.__call__, max_wait="1ms").load(4) == 40


@ours
async def test_a_pipeline_and_a_context(kind):
    async def flaky(keys):
        calls.append(tenant.get())
        return keys if len(calls) > 1 else 1 / 0

    calls, tenant = [], contextvars.ContextVar("tenant", default=None)
    tenant.set("the first request")
    loader = kind(flaky, pipeline=Pipeline(Retry(delay=0)), context=contextvars.Context())
    assert (await loader.load(1), calls) == (1, [None, None])


@ours
@pytest.mark.parametrize(("name", "value"), [("max_wait", None), ("pipeline", 3), ("max_size", 3)])
def test_a_bad_option_is_named(kind, name, value):
    with pytest.raises(TypeError, match=name):
        kind(Backend().__call__, **{name: value})


@on(*BERRY, *AIO)
async def test_a_batch_has_the_variables_of_its_first_load(kind):
    async def run(keys):
        return [tenant.get()] * len(keys)

    tenant = contextvars.ContextVar("tenant", default=None)
    loader = kind(run)
    for key, name in enumerate(["acme", "zeta"]):
        tenant.set(name)
        assert await loader.load(key) == name


@on(*BERRY, *AIO)
@pytest.mark.parametrize("cache", [False, True])
async def test_only_strawberry_gives_each_cut_batch_its_own_first_loads(kind, cache):
    async def run(keys):
        return [tenant.get()] * len(keys)

    tenant, loads = contextvars.ContextVar("tenant"), []
    loader = kind(run, max_batch_size=2, cache=cache)
    for name in "abcde":
        tenant.set(name)
        loads.append(loader.load(name))
    assert "".join(await outcomes(*loads)) == ("aacce" if kind in BERRY else "aaaaa")


@ours
@pytest.mark.parametrize("max_wait", [0, "1ms"])
async def test_a_set_is_refused_and_max_wait_keeps_the_variables(kind, max_wait):
    async def run(keys):
        return {1} if keys == ["set"] else [tenant.get()]

    tenant = contextvars.ContextVar("tenant")
    loader = kind(run, max_wait=max_wait)
    tenant.set("acme")
    assert await loader.load(1) == "acme"
    with pytest.raises(BatchResultError, match="not set"):
        await loader.load("set")


@ours
@pytest.mark.parametrize("keys", [[1, 2, 3], [3, 2, 1]])
@pytest.mark.parametrize("max_wait", [0, "1ms"])
async def test_hits_resume_with_misses_so_the_next_level_is_one_batch(kind, keys, max_wait):
    async def slow(keys):
        await turns()
        return [key * 10 for key in keys]

    async def resolve(key):
        return await second.load(await first.load(key))

    first, second = kind(slow, max_wait=max_wait), kind((backend := Backend()).__call__)
    first.prime(1, 10)
    assert await first.load(2) == 20
    assert await asyncio.gather(*map(resolve, keys)) == [key * 100 for key in keys]
    assert [sorted(batch) for batch in backend.batches] == [[10, 20, 30]]


@ours
async def test_a_hit_is_answered_whatever_becomes_of_the_misses(kind):
    async def run(keys):
        assert await loader.load(1) == 10
        raise OSError

    loader = kind(run, max_wait="1h")
    loader.prime(1, 10)
    assert await loader.load(1) == 10
    hit, miss = loader.load(1), loader.load(2)
    await turns()
    miss.cancel()
    assert await hit == 10
    loads = [loader.load(1), loader.load(3)]
    await loader.aclose()
    assert list(map(type, await outcomes(*loads))) == [int, OSError]
