"""Workloads whose cost for each load could grow with their size, each also at ten times it."""

import asyncio
import contextlib

import aiodataloader
import pytest

import carpool.compat.aiodataloader
import carpool.compat.strawberry
from benches.test_batcher import echo
from carpool import Batcher, Signal, identity

TABLE = "Batcher at ten times the size"
DropIn = carpool.compat.aiodataloader.DataLoader


def race(bench, title, keys, contenders, target, rounds=5):
    bench.race(
        TABLE,
        f"{title}, {keys:,} keys",
        contenders,
        check=lambda results: results == list(range(keys)),
        per=(keys, "key"),
        target=target,
        rounds=rounds,
    )


@pytest.mark.parametrize("nested", ["gather", "load_many"])
@pytest.mark.parametrize(("keys", "size"), [(1_000, 100), (2_500, 500), (10_000, 100)])
def test_loading_from_its_own_batcher(bench, keys, size, nested):
    def contender(places):
        async def run(numbers):
            """A key of zero or more needs the value of a negative one."""
            inner = [~number for number in numbers if number >= 0]
            if nested == "gather":
                await asyncio.gather(*map(batcher.load, inner))
            else:
                await batcher.load_many(inner)
            return numbers

        batcher = Batcher(run, max_size=size, max_wait=0, key=identity, max_concurrency=places)

        async def use():
            return await batcher.load_many(range(keys))

        return use

    title = f"batches of {size} that load from their own batcher by {nested}"
    contenders = {"max_concurrency=4": contender(4), "no cap": contender(None)}
    race(bench, title, keys, contenders, 1 / 2, rounds=11)


@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.parametrize("keys", [4_000, 40_000])
def test_keys_that_another_loader_has_in_flight(bench, keys, locked):
    def contender(kind):
        async def use():
            lock = asyncio.Lock()
            ours = kind is DropIn and locked
            options = {"max_batch_size": 100} | ({"lock": lock} if ours else {})

            async def fetch(numbers):
                # The original has no `lock`, and could not hold one around the outer batch too.
                async with lock if locked and not ours else contextlib.nullcontext():
                    await asyncio.sleep(0)
                    await asyncio.sleep(0)
                return numbers

            async def pass_on(numbers):
                return await inner.load_many(numbers)

            inner, outer = kind(fetch, **options), kind(pass_on, **options)
            results, _ = await asyncio.gather(
                outer.load_many(range(keys)), inner.load_many(range(keys))
            )
            return results

        return use

    title = "a drop-in's batches load keys in flight" + (", under one lock" if locked else "")
    contenders = {
        "carpool": contender(DropIn),
        "aiodataloader": contender(aiodataloader.DataLoader),
    }
    race(bench, title, keys, contenders, 1, rounds=3)


@pytest.mark.parametrize("keys", [3_000, 30_000])
def test_a_high_cap(bench, keys):
    async def slow_echo(items):
        await asyncio.sleep(0)
        return items

    def contender(places):
        async def use():
            batcher = Batcher(slow_echo, max_size=2, max_wait=0, max_concurrency=places)
            return await batcher.load_many(range(keys))

        return use

    contenders = {"max_concurrency=1000": contender(1_000), "no cap": contender(None)}
    race(bench, "batches of 2", keys, contenders, 1 / 1.1)


async def cancelled_under_a_signal(count):
    batcher, signal = Batcher(echo, max_size=count + 1, max_wait="1h"), Signal()
    loads = [batcher.load(key, signal=signal) for key in range(count)]
    signal.abort()
    return sum(load.done() for load in loads)


async def shed_behind_a_lock(count):
    async with (lock := asyncio.Lock()):
        batcher = Batcher(echo, max_size=count, max_wait=0, lock=lock, max_queue_time="1ms")
        errors = await asyncio.gather(*map(batcher.load, range(count)), return_exceptions=True)
    await batcher.aclose()
    return sum(isinstance(error, TimeoutError) for error in errors)


async def abandoned_one_by_one(count):
    batcher = Batcher(
        lambda _: asyncio.Event().wait(), max_size=count, max_wait=0, cancel_abandoned=True
    )
    loads = [batcher.load(key) for key in range(count)]
    await asyncio.sleep(0)
    left = sum(load.cancel() for load in loads)
    await batcher.aclose()
    return left


async def leaving_one_key(count):
    loader = DropIn(echo)
    loads = [loader.load(1) for _ in range(count)]
    return sum(load.cancel() for load in loads)


async def primed_one_by_one(count):
    loader = carpool.compat.strawberry.DataLoader(echo)
    loads = loader.load_many(range(count))
    for key in range(count):
        loader.prime(key, key)
    return len(await loads)


async def through_three_capped_batchers(count):
    run = echo
    for _ in range(3):
        run = Batcher(run, max_size=10, max_wait=0, max_concurrency=count // 40).load_many
    return len(await run(range(count)))


async def one_batch_waits_for_many_under_a_lock(count):
    lock = asyncio.Lock()
    inner = Batcher(echo, max_size=10, max_wait=0, lock=lock)
    outer = Batcher(
        lambda keys: asyncio.gather(*map(inner.load, keys)), max_size=count, max_wait=0, lock=lock
    )
    return len(await outer.load_many(range(count)))


@pytest.mark.parametrize(
    "workload",
    [
        cancelled_under_a_signal,
        shed_behind_a_lock,
        abandoned_one_by_one,
        leaving_one_key,
        primed_one_by_one,
        through_three_capped_batchers,
        one_batch_waits_for_many_under_a_lock,
    ],
)
def test_ten_times_the_loads(bench, workload):
    async def ten_small():
        return sum([await workload(2_000) for _ in range(10)])

    bench.race(
        TABLE,
        workload.__name__.replace("_", " "),
        {"20,000 at once": lambda: workload(20_000), "2,000, ten times": ten_small},
        check=lambda count: count == 20_000,
        per=(20_000, "load"),
        target=1 / 2,
        rounds=3,
    )
