"""Loads made from inside a running batch."""

import asyncio
import contextlib

import pytest

from carpool import Signal, identity
from tests.batching.support import Backend, make, outcomes, turns


@pytest.mark.parametrize("places", [None, 1, 2])
@pytest.mark.parametrize("locked", [False, True])
async def test_a_batch_may_load_from_its_own_batcher(places, locked):
    async def fibonacci(numbers):
        return [n if n < 2 else sum(await batcher.load_many([n - 1, n - 2])) for n in numbers]

    lock = asyncio.Lock() if locked else None
    batcher = make(fibonacci, max_size=2, key=identity, max_concurrency=places, lock=lock)
    assert await batcher.load_many(range(9)) == [0, 1, 1, 2, 3, 5, 8, 13, 21]


@pytest.mark.parametrize("locked", [False, True])
async def test_two_batchers_may_load_from_each_other(locked):
    def countdown(other):
        async def run(numbers):
            await turns(2)
            return [n and 1 + await batchers[other].load(n - 1) for n in numbers]

        return run

    lock = asyncio.Lock() if locked else None
    batchers = [
        make(countdown(other), max_size=1, max_concurrency=1, lock=lock) for other in (1, 0)
    ]
    assert await asyncio.gather(*(each.load_many([3, 4]) for each in batchers)) == [[3, 4]] * 2


async def test_a_chain_of_batchers_lends_no_places():
    last = make(backend := Backend(held=True), max_size=1)
    middle = make(last.load_many, max_size=1, max_concurrency=1)
    load = make(middle.load_many, max_size=1).load_many([1, 2, 3])
    await turns()
    backend.gate.set()
    assert (await load, backend.most_running) == ([10, 20, 30], 1)


async def test_a_lock_is_lent_only_to_the_batch_that_its_holder_waits_for():
    order, lock = [], asyncio.Lock()

    async def outer(items):
        unrelated.append(await asyncio.shield(started))
        results = await inner.load_many(items)
        order.append("outer ends")
        return results

    def note(items):
        order.extend(items)
        return items

    inner, unrelated = make(note, lock=lock, max_size=1), []
    started = asyncio.get_running_loop().create_future()
    load = make(outer, lock=lock).load("nested")
    await turns()
    started.set_result(inner.load("unrelated"))
    await asyncio.gather(load, started.result())
    assert order == ["nested", "outer ends", "unrelated"]


async def test_a_lender_does_not_go_on_while_its_lock_is_lent_further():
    async def middle(items):
        unawaited.append(last.load(1))
        await turns()
        return items

    lock, unawaited = asyncio.Lock(), []
    last = make(backend := Backend(held=True), lock=lock)
    inner = make(middle, lock=lock)

    async def outer(items):
        await inner.load_many(items)
        return [backend.running]

    load = make(outer, lock=lock).load(1)
    await turns(60)
    assert backend.running == 1
    backend.gate.set()
    assert (await load, await unawaited[0]) == (0, 10)


async def test_a_closing_batcher_still_serves_its_own_batches():
    async def run(numbers):
        return [n and 1 + await batcher.load(n - 1) for n in numbers]

    async with make(run, max_wait="1h", max_concurrency=1) as batcher:
        load = batcher.load(3)
    assert load.result() == 3


async def test_a_batch_may_close_its_own_batcher():
    async def run(items):
        await batcher.aclose()
        return items

    batcher = make(run, max_size=1, max_concurrency=1)
    assert await batcher.load_many([1, 2]) == [1, 2]


async def test_a_load_obeys_the_outermost_of_many_scopes():
    with contextlib.ExitStack() as scopes:
        outer, *_ = [scopes.enter_context(Signal().scope()) for _ in range(3_000)]
        load = make(Backend(), max_wait="1h").load(1)
        outer.abort(reason := LookupError())
    assert await outcomes(load) == [reason]
