"""The cost of a load, beside the peers'. Each bulk function returns its input."""

import asyncio
import contextlib
import subprocess
import sys
import threading

import aiodataloader
import async_batcher.batcher
import batched
import numpy as np
import pytest
import strawberry.dataloader
import uvloop

import carpool
import carpool.compat.aiodataloader
import carpool.compat.strawberry

SIZE = 1_000
LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
PEERS = ["aiodataloader", "strawberry", "async-batcher", "batched"]


async def echo(items):
    return items


class EchoBatcher(async_batcher.batcher.AsyncBatcher):
    async def process_batch(self, batch):
        return batch


@contextlib.asynccontextmanager
async def loader(name):
    """A contender's `load` and `load_many`, with no cache and no waiting."""
    others = asyncio.all_tasks()
    if name == "async-batcher":
        load = EchoBatcher(max_batch_size=SIZE, max_queue_time=0).process
        yield load, lambda keys: asyncio.gather(*map(load, keys))
    elif name == "batched":
        processor = batched.aio.AsyncBatchProcessor(echo, batch_size=SIZE, timeout_ms=0)
        yield processor, processor
    else:
        made = {
            "carpool": lambda: carpool.Batcher(
                echo, max_size=SIZE, max_wait=0, key=carpool.identity
            ),
            "aiodataloader": lambda: aiodataloader.DataLoader(
                echo, max_batch_size=SIZE, cache=False
            ),
            "strawberry": lambda: strawberry.dataloader.DataLoader(echo, SIZE, cache=False),
        }[name]()
        yield made.load, made.load_many
    # Two of the peers poll for ever, which would be charged to the next contender.
    for task in asyncio.all_tasks() - others - {asyncio.current_task()}:
        task.cancel()
    await asyncio.sleep(0)


async def many_callers(load, _load_many, waves):
    async def caller(keys):
        return [await load(key) for key in keys]

    return await asyncio.gather(*map(caller, waves.by_caller))


async def gather(load, _load_many, waves):
    return [await asyncio.gather(*map(load, keys)) for keys in waves.by_wave]


async def load_many(_load, load_many, waves):
    return [await load_many(keys) for keys in waves.by_wave]


class Waves:
    def __init__(self, keys):
        self.by_wave, self.by_caller = keys.tolist(), keys.T.tolist()
        self.count = keys.size


def integers(waves):
    return Waves(np.arange(waves * SIZE).reshape(waves, SIZE))


def race(bench, table, title, workload, waves, names, **options):
    wanted = waves.by_caller if workload is many_callers else waves.by_wave
    bench.race(
        table,
        title,
        dict.fromkeys(names, lambda methods: workload(*methods, waves)),
        setup=loader,
        check=lambda results, _: results == wanted,
        per=(waves.count, "load"),
        rounds=21,
        **options,
    )


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    ("title", "workload", "waves", "target"),
    [
        ("1,000 tasks that each await 50 loads in turn", many_callers, 50, 2.5),
        ("one task that gathers 1,000 loads", gather, 10, 2.5),
        ("load_many of 1,000", load_many, 10, 20),
    ],
    ids=["many_callers", "gather", "load_many"],
)
def test_load(bench, loop, title, workload, waves, target):
    # The slowest peers would take minutes to show the same on uvloop.
    names = ["carpool", *(PEERS if loop == "asyncio" else PEERS[:2])]
    options = {"loop_factory": LOOPS[loop], "target": target if loop == "asyncio" else None}
    race(bench, f"Batcher on {loop}", title, workload, integers(waves), names, **options)


def test_zipf_text_keys(bench):
    ranks = np.random.default_rng(1).zipf(1.2, (10, SIZE))
    waves = Waves(np.char.add("customer:", ranks.astype(str)))
    title = "gather 1,000 Zipf-distributed text keys"
    race(bench, "Batcher on asyncio", title, gather, waves, ["carpool", *PEERS[:2]])


DROP_INS = {
    "aiodataloader": (carpool.compat.aiodataloader.DataLoader, aiodataloader.DataLoader),
    "strawberry": (carpool.compat.strawberry.DataLoader, strawberry.dataloader.DataLoader),
}


def in_gather(loader, keys):
    return asyncio.gather(*map(loader.load, keys))


def in_tasks(loader, keys):
    async def resolver(key):
        return await loader.load(key)

    return asyncio.gather(*map(resolver, keys))


@pytest.mark.parametrize("original", DROP_INS)
@pytest.mark.parametrize(
    ("title", "workload", "size", "repeats", "target"),
    [
        ("1,000 tasks that each load a key", in_tasks, 1_000, 1, 1),
        ("1,000 tasks that load 100 keys", in_tasks, 1_000, 10, 1),
        ("gather 10 keys", in_gather, 10, 1, 1.5),
        ("gather 1,000 keys", in_gather, 1_000, 1, 2.5),
        # aiodataloader gives all callers of a key one future, so that any can cancel the rest.
        ("gather 1,000 loads of 100 keys", in_gather, 1_000, 10, 0.55),
        ("load_many of 1,000 keys", lambda loader, keys: loader.load_many(keys), 1_000, 1, 1),
    ],
    ids=["tasks", "tasks_repeated", "gather_small", "gather", "gather_repeated", "load_many"],
)
def test_drop_in(bench, original, title, workload, size, repeats, target):
    """Each request makes a new loader, with its cache on."""
    keys = np.arange(5_000).reshape(-1, size) // repeats
    requests = keys.tolist()

    def contender(kind):
        async def serve():
            return [await workload(kind(echo), keys) for keys in requests]

        return serve

    bench.race(
        f"In place of {original}",
        title,
        dict(zip(["carpool", original], map(contender, DROP_INS[original]), strict=True)),
        check=lambda results: results == requests,
        per=(keys.size, "load"),
        target=target if original == "aiodataloader" else 1,
        rounds=41,
    )


def test_threads(bench):
    threads, each = 32, 200

    @contextlib.contextmanager
    def blocking_load(name):
        if name == "carpool":
            with carpool.ThreadBatcher(list, max_size=threads, max_wait="1ms") as batcher:
                yield batcher.load
        else:
            processor = batched.BatchProcessor(list, batch_size=threads, timeout_ms=1)
            yield processor
            processor.shutdown()

    def serve(load):
        results = [None] * threads

        def caller(number):
            results[number] = [load(key) for key in range(each)]

        callers = [threading.Thread(target=caller, args=[n]) for n in range(threads)]
        for thread in callers:
            thread.start()
        for thread in callers:
            thread.join()
        return results

    for clock in ("wall", "cpu"):
        bench.race(
            "ThreadBatcher",
            f"32 threads, batches of 32 or 1 ms, {clock} time",
            {"carpool": serve, "batched": serve},
            setup=blocking_load,
            check=lambda results, _: results == [list(range(each))] * threads,
            per=(threads * each, "load"),
            clock=clock,
        )


def test_map(bench):
    keys = list(range(50_000))

    async def mapped(source):
        return [each async for each in carpool.Batcher(echo).map(source)]

    def in_threads():
        with carpool.ThreadBatcher(list) as batcher:
            return list(batcher.map(iter(keys)))

    async def peer():
        return await aiodataloader.DataLoader(echo, max_batch_size=SIZE).load_many(keys)

    async def arriving():
        for key in keys:
            yield key

    for title, ours in {
        "a list": lambda: mapped(keys),
        "an iterator": lambda: mapped(iter(keys)),
        "an async generator": lambda: mapped(arriving()),
        "an iterator, with ThreadBatcher": in_threads,
    }.items():
        bench.race(
            "map",
            f"50,000 items from {title}",
            {"carpool": ours, "aiodataloader's load_many": peer},
            check=lambda results: results == keys,
            per=(len(keys), "item"),
            target=10,
            rounds=5,
        )


MAP_MEMORY = """
import asyncio, re, sys, carpool
async def main(count):
    total = 0
    async for each in carpool.Batcher(list).map(str(n) for n in range(count)):
        total += 1
    assert total == count
asyncio.run(main(int(sys.argv[1])))
# Not `ru_maxrss`, which starts at the peak of the parent.
print(int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) / 1024)
"""


def test_map_memory(bench):
    peaks = {
        f"{count:,} items": float(
            subprocess.check_output([sys.executable, "-c", MAP_MEMORY, str(count)])
        )
        for count in (100_000, 1_000_000, 10_000_000)
    }
    level = max(peaks.values()) - min(peaks.values()) < 2
    bench.figures("map's memory", "peak of the process, MiB", peaks, target="level", met=level)
