import asyncio
import copy
import dataclasses
import inspect
import pickle
import weakref

import pytest

from carpool import BatcherClosedError, batched, identity
from tests.batching.support import turns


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


class Patient:
    @batched(max_size=10, max_wait="1h")
    async def method(self, items):
        """Its own items."""
        return items

    @batched(max_size=10, max_wait="1h")
    @staticmethod
    async def static(items):
        return items

    @batched(max_size=10, max_wait=0)
    @classmethod
    async def kind(cls, items):
        return [cls] * len(items)


@pytest.mark.parametrize("bound", [False, True])
async def test_it_has_its_batchers_stats_flush_and_aclose(bound):
    instance, function = Patient(), batched(max_size=10, max_wait="1h")(lambda items: items)

    def get():
        return instance.method if bound else function

    for item, send in enumerate([lambda: asyncio.sleep(0, get().flush()), get().aclose]):
        task = asyncio.create_task(get()(item))
        await turns()
        assert get().stats().pending == 1
        await send()
        assert await task == item
        await turns()
    assert (get().stats().batches, Patient().method.stats().batches) == (2, 0)
    with pytest.raises(BatcherClosedError):
        await get()(3)


async def test_a_batched_method_still_looks_like_a_method():
    class Child(Patient):
        pass

    one = Patient()
    assert (one.method.__name__, one.method.__doc__) == ("method", "Its own items.")
    assert (one.method == one.method, one.method == Patient().method) == (True, False)
    assert (one.method.__self__, list(inspect.signature(one.method).parameters)) == (one, ["item"])
    assert inspect.iscoroutinefunction(Patient.method)
    assert one.static.stats() == Patient.static.stats()
    assert await asyncio.gather(Child.kind(1), one.kind(1)) == [Child, Patient]


async def test_an_instance_that_cannot_be_weakly_referenced_loads_but_keeps_no_counts():
    class Slotted:
        __slots__ = ()

        @batched(max_size=10, max_wait=0)
        def size(self, items):
            return [len(items)] * len(items)

    one = Slotted()
    assert await asyncio.gather(one.size(1), one.size(2)) == [2, 2]
    with pytest.raises(TypeError, match="__weakref__"):
        one.size.stats()
