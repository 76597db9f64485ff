"""Each test of shared behaviour runs on the original too, which shows that it is the original's."""

import asyncio
import functools
import gc
import math
import random
import weakref
from unittest import mock

import aiodataloader
import graphql
import pytest
import strawberry.dataloader
from strawberry.exceptions import WrongNumberOfResultsReturned

import carpool.compat.aiodataloader
import carpool.compat.strawberry
from carpool import AbortedError, BatcherClosedError, BatchResultError, Signal
from tests.batching.support import Backend, make, outcomes, turns

AIO = [carpool.compat.aiodataloader.DataLoader, aiodataloader.DataLoader]
BERRY = [carpool.compat.strawberry.DataLoader, strawberry.dataloader.DataLoader]


def on(*kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.__module__)


ours = on(AIO[0], BERRY[0])


@pytest.fixture
def backend():
    return Backend()


@on(*AIO, *BERRY)
async def test_batching_caching_clearing_and_priming(kind, backend):
    loader = kind(backend.__call__, max_batch_size=3)
    loader.prime(9, "primed")
    assert await loader.load_many([1, 2, 1, 9, 3, 4]) == [10, 20, 10, "primed", 30, 40]
    loader.prime(1, "too late")
    loader.clear(2)
    assert await loader.load_many(iter([1, 2])) == [10, 20]
    loader.clear_all()
    assert await loader.load(9) == 90
    assert await loader.load_many([]) == []
    assert backend.batches == [[1, 2, 3], [4], [2], [9]]


@on(*AIO, *BERRY)
async def test_without_a_cache_equal_keys_are_fetched_again(kind, backend):
    loader = kind(backend.__call__, cache=False)
    assert await loader.load_many([1, 1]) == [10, 10]
    assert backend.batches == [[1, 1]]


@on(*AIO, *BERRY)
async def test_keys_are_collected_for_two_turns(kind, backend):
    loader, loads = kind(backend.__call__), []
    for key in range(3):
        loads.append(loader.load(key))
        await asyncio.sleep(0)
    await asyncio.gather(*loads)
    assert backend.batches == [[0, 1], [2]]


@on(*AIO, *BERRY)
async def test_one_keys_error_is_cached_and_a_batchs_only_by_strawberry(kind):
    calls = []

    async def load(keys):
        calls.append(keys)
        return (OSError() for _ in keys) if keys == ["key"] else 1 / 0

    loader = kind(load)
    for key, error in [("key", OSError), ("batch", ZeroDivisionError)] * 2:
        with pytest.raises(error):
            await loader.load(key)
    assert calls == [["key"], ["batch"]] + [["batch"]] * (kind in AIO)


@on(*AIO, *BERRY)
async def test_the_wrong_number_of_results(kind):
    async def load(keys):
        return []

    with pytest.raises(TypeError if kind in AIO else WrongNumberOfResultsReturned):
        await kind(load).load(1)


@on(*AIO, *BERRY)
def test_keys_may_be_loaded_before_the_loop_runs(kind):
    async def load(keys):
        return [len(keys)] * len(keys)

    loop = asyncio.new_event_loop()
    assert loop.run_until_complete(kind(load, loop=loop).load_many([1, 2])) == [2, 2]
    loop.close()


@on(*AIO)
async def test_a_subclass_of_aiodataloaders(kind):
    class Users(kind[dict, str]):
        max_batch_size = 99

        def __init__(self):
            super().__init__(cache_map=cache)
            self.max_batch_size = 2

        def get_cache_key(self, key):
            return key["id"]

        async def batch_load_fn(self, keys):
            return [f"{key['id']} of {len(keys)}" for key in keys]

    cache = {}
    loader = Users()
    assert await loader.load_many([{"id": n} for n in (1, 1, 2, 3)]) == ["1 of 2"] * 2 + [
        "2 of 2",
        "3 of 1",
    ]
    assert {key: await future for key, future in cache.items()} == {
        1: "1 of 2",
        2: "2 of 2",
        3: "3 of 1",
    }
    assert loader.clear({"id": 7}).clear_all().prime({"id": 1}, KeyError()) is loader
    with pytest.raises(KeyError):
        await loader.load({"id": 1})


@on(*AIO)
async def test_aiodataloaders_arguments(kind, backend):
    loader = kind(functools.partial(Backend.__call__, backend), False, get_cache_key=abs)
    assert await loader.load_many([1, -1, 2]) == [10, 10, 20]
    assert (backend.batches, loader.loop) == ([[1], [2]], asyncio.get_running_loop())
    for misuse in (loader.load, loader.load_many):
        with pytest.raises(TypeError):
            misuse(None)
    with pytest.raises(AssertionError, match="batch_load_fn must be coroutine"):
        kind(list)


@on(*BERRY)
async def test_strawberrys_priming_answers_loads_that_have_not_left(kind, backend):
    loader = kind(backend, cache_key_fn=abs)
    loads = asyncio.gather(loader.load(1), loader.load(-1), loader.load(2))
    loader.prime_many({1: "primed"})
    assert (await loads, backend.batches) == (["primed", "primed", 20], [[2]])
    loader.prime(2, "forced", force=True)
    assert await loader.load(-2) == "forced"
    loader.clear_many([1, 2])
    with pytest.raises(KeyError):
        loader.clear(1)


@on(*BERRY)
async def test_strawberrys_custom_caches_and_subclasses(kind, backend):
    class Logged(kind):
        def load(self, key):
            seen.append(key)
            return super().load(key)

    seen, cache = [], strawberry.dataloader.DefaultCache()
    cache.set(1, foreign := asyncio.get_running_loop().create_future())
    loader = Logged(backend, cache_map=cache)
    loader.load(1).cancel()
    loads = loader.load_many([1, 2])
    foreign.set_result("foreign")
    assert (await loads, seen, await cache.get(2)) == (["foreign", 20], [1, 1, 2], 20)


@ours
async def test_each_caller_has_its_own_future(kind, backend, loop_factory):
    loader = kind(backend.__call__)
    first, second, alone = loader.load(1), loader.load(1), loader.load(2)
    first.cancel()
    alone.cancel()
    with (signal := Signal()).scope():
        aborted = loader.load(1)
    signal.abort()
    assert (await second, type(aborted.exception())) == (10, AbortedError)
    assert (await loader.load(2), backend.batches) == (20, [[1], [2]])


@ours
async def test_a_failing_non_null_field_does_not_lose_the_query(kind, loop_factory):
    async def names(keys):
        await turns()
        return [f"user {key}" for key in keys]

    async def broken(info):
        await asyncio.sleep(0)
        raise OSError("broken")

    loader = kind(names)
    schema = graphql.build_schema(
        "type Query { bad: Post, good: Post } type Post { author: String, title: String! }"
    )
    posts = {
        name: {"author": lambda info: loader.load(1), "title": title}
        for name, title in [("bad", broken), ("good", "fine")]
    }
    result = await graphql.graphql(schema, "{ bad { author title } good { author title } }", posts)
    assert result.data == {"bad": None, "good": {"author": "user 1", "title": "fine"}}
    assert [error.message for error in result.errors] == ["broken"]


@ours
async def test_a_mapping_is_refused(kind):
    async def load(keys):
        return dict.fromkeys(keys)

    with pytest.raises(BatchResultError, match="dict"):
        await kind(load).load(1)


@ours
async def test_a_shared_lock_nested_loads_and_aclose(kind):
    async def outer_load(keys):
        return await inner.load_many(keys)

    backend, lock = Backend(held=True), asyncio.Lock()
    inner = kind(backend.__call__, max_batch_size=1, lock=lock)
    outer = kind(outer_load, lock=lock)
    loads = outcomes(outer.load(1), outer.load(2), inner.load(2), inner.load(3))
    await turns()
    backend.gate.set()
    await outer.aclose()
    assert (await loads, backend.most_running) == ([10, 20, 20, 30], 1)
    with pytest.raises(BatcherClosedError):
        outer.load(4)


@ours
def test_a_module_level_loader_moves_from_loop_to_loop(kind, backend):
    async def use(key):
        loader.prime(-key, "primed")
        return await loader.load_many([1, -1, key])

    loader = kind(backend.__call__)
    assert [asyncio.run(use(key)) for key in (1, 2)] == [[10, "primed", 10], [10, "primed", 20]]


@ours
async def test_a_loader_is_freed_without_the_collector(kind, backend):
    gc.disable()
    try:
        reference = weakref.ref(loader := kind(backend.__call__))
        load = loader.load(1)
        del loader
        assert await load == 10
        await turns()
        assert reference() is None
    finally:
        gc.enable()


@on(*AIO, *BERRY)
async def test_load_many_fails_with_a_keys_error_and_caches_the_rest(kind):
    async def load(keys):
        calls.append(keys)
        return [KeyError(key) if key < 0 else key for key in keys]

    loader, calls = kind(load), []
    for _ in range(2):
        with pytest.raises(KeyError, match="-1"):
            await loader.load_many([1, -1, 2, -2])
    assert (await loader.load_many([2, 1, 2]), calls) == ([2, 1, 2], [[1, -1, 2, -2]])


@ours
async def test_cancelling_load_many_drops_only_the_keys_that_nobody_else_wants(kind, backend):
    loader = kind(backend.__call__)
    unwanted, wanted = loader.load_many([1, 2, 1, 3]), loader.load_many([2, 4])
    unwanted.cancel()
    assert (await wanted, backend.batches) == ([20, 40], [[2, 4]])


@ours
@pytest.mark.parametrize("closed", [True, False])
def test_a_key_left_waiting_on_an_earlier_loop_is_loaded_again(kind, backend, closed):
    async def use():
        loader.prime(2, "primed")
        return await asyncio.wait_for(loader.load_many([1, 2]), 10)

    earlier = asyncio.new_event_loop()
    loader = kind(backend.__call__, loop=earlier)
    loader.load_many([1, 2])
    if closed:
        earlier.close()
    assert (asyncio.run(use()), backend.batches) == ([10, "primed"], [[1]])
    earlier.close()


@on(*AIO, *BERRY)
async def test_a_subclass_may_use_any_ordinary_private_name(kind, backend):
    loader = kind(backend.__call__)
    theirs = dir((AIO if kind in AIO else BERRY)[1](backend.__call__))
    for name in {"_batcher", "_batch_size", *dir(loader)} - {"_loop", *theirs}:
        if name.startswith("_") and not name.startswith(("__", "_carpool")):
            setattr(loader, name, None)
    loader.prime(2, "primed")
    assert await loader.load_many([1, 2]) == [10, "primed"]


@on(*AIO, *BERRY)
async def test_the_batch_size_may_change_between_batches(kind, backend):
    loader = kind(backend.__call__, cache=False)
    for loader.max_batch_size in (None, 2, math.inf, 1, 0):
        await loader.load_many([1, 2, 3])
    assert list(map(len, backend.batches)) == [3, 2, 1, 3, 1, 1, 1, 3]


@ours
async def test_a_bad_batch_size_is_named(kind, backend):
    with pytest.raises(TypeError, match="max_batch_size"):
        await kind(backend.__call__, max_batch_size="2").load(1)


@on(*AIO)
async def test_a_function_that_is_marked_as_async_is_accepted(kind):
    async def load(keys): ...

    assert await kind(mock.create_autospec(load, return_value=[10])).load(1) == 10


@on(*BERRY)
async def test_priming_answers_the_loads_of_a_full_batch(kind, backend):
    loader = kind(backend, max_batch_size=2)
    loads = loader.load_many([1, 2])
    loader.prime(1, "primed")
    assert (await loads, backend.batches) == (["primed", 20], [[2]])


@on(*BERRY)
@pytest.mark.parametrize(("force", "value"), [(False, "first"), (True, "last")])
async def test_priming_finds_waiting_loads_by_their_cache_keys(kind, backend, force, value):
    loader = kind(backend, cache_key_fn=frozenset)
    load = loader.load([1, 2])
    loader.prime_many({(1, 2): "first", (2, 1): "last"}, force)
    assert (await load, await loader.load([2, 1]), backend.batches) == (value, value, [])


@ours
@pytest.mark.parametrize("between", [False, True])
async def test_a_locks_holder_may_load_a_key_that_waits_for_the_lock(kind, between, loop_factory):
    async def note(keys):
        order.extend((key, asyncio.current_task().cancelling()) for key in keys)
        return keys

    async def passing_on(keys):
        return await inner.load_many(keys)

    async def holding(keys):
        await turns()
        values = await cached.load_many(keys)
        order.append("released")
        return values

    order, lock = [], asyncio.Lock()
    inner = kind(note, max_batch_size=1, lock=lock)
    cached = kind(passing_on, max_batch_size=1) if between else inner
    loads = outcomes(kind(holding, lock=lock).load(1), cached.load(2), cached.load(1))
    assert await asyncio.wait_for(loads, 10) == [1, 2, 1]
    assert (order, lock.locked()) == ([(1, 0), "released", (2, 0)], False)


@ours
async def test_a_batch_may_load_a_key_that_waits_for_its_place(kind, loop_factory):
    async def run(keys):
        await turns()
        return await loader.load_many([0]) if keys == [1] else keys

    async def passing_on(keys):
        return await batcher.load_many(keys)

    batcher, loader = make(run, max_size=1, max_concurrency=1), kind(passing_on)
    assert await asyncio.wait_for(outcomes(batcher.load(1), loader.load(0)), 10) == [0, 0]


@ours
@pytest.mark.parametrize("failing", [False, True])
async def test_loaders_and_batchers_that_load_from_each_other_never_hang(kind, failing):
    async def trial(draw):
        async def run(keys):
            await turns(draw.randrange(6))
            depth = keys[0] and 1 + await draw.choice(loaders).load(keys[0] - 1)
            if failing and depth == 2:
                raise OSError
            return [depth]

        def loader(lock):
            if draw.random() < 0.6:
                return kind(run, max_batch_size=1, lock=lock)
            return make(run, max_size=1, lock=lock, max_concurrency=draw.choice([None, 1, 2]))

        async def use(key):
            await turns(draw.randrange(10))
            [depth] = await outcomes(draw.choice(loaders).load(key))
            assert isinstance(depth, OSError) if failing and key >= 2 else depth == key

        locks = [None, asyncio.Lock(), asyncio.Lock()]
        loaders = [loader(draw.choice(locks)) for _ in range(draw.randint(2, 4))]
        await asyncio.gather(*(use(draw.randrange(5)) for _ in range(6)))

    for seed in range(400):
        await asyncio.wait_for(trial(random.Random(seed)), 10)
