"""Loads made from inside a running batch."""

import asyncio
import copy
import dataclasses
import inspect
import pickle
import weakref

import pytest

from carpool import batched, identity
from tests.batching.support import Backend, make, turns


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


async def test_batched_makes_a_coroutine_function_of_one_item():
    @batched(max_size=10, max_wait=0, key=identity)
    async def size(items: list[int]) -> list[int]:
        """The size of the batch."""
        return [len(items)] * len(items)

    assert inspect.iscoroutinefunction(size)
    assert (size.__name__, size.__doc__) == ("size", "The size of the batch.")
    assert list(inspect.signature(size).parameters) == ["item"]
    assert await asyncio.gather(size(1), size(2), asyncio.create_task(size(2))) == [2, 2, 2]


@dataclasses.dataclass(frozen=True, slots=True, weakref_slot=True)
class Shop:
    name: str

    @batched(max_size=10, max_wait=0)
    async def stock(self, items):
        return [(id(self), tuple(items))] * len(items)


async def test_each_instance_has_its_own_batcher_and_is_left_as_it_was():
    one, equal = Shop("a"), Shop("a")
    assert inspect.iscoroutinefunction(one.stock)
    results = await asyncio.gather(one.stock(1), equal.stock(2), one.stock(3))
    assert results == [(id(one), (1, 3)), (id(equal), (2,)), (id(one), (1, 3))]
    assert pickle.loads(pickle.dumps(one)) == copy.copy(one) == one
    reference = weakref.ref(one)
    del one
    await turns()
    assert reference() is None


def test_batched_refuses_bad_options_and_signatures():
    with pytest.raises(ValueError, match="max_size"):
        batched(max_size=0, max_wait=0)
    with pytest.raises(TypeError, match=r"\(a, b, c\)"):
        batched(max_size=1, max_wait=0)(lambda a, b, c: None)
