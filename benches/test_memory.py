"""The batcher's resident memory."""

import asyncio

import psutil

from benches.processes import in_new_process
from carpool import Batcher, identity


def resident():
    return psutil.Process().memory_info().rss


async def bytes_per_waiting_load():
    count = 1_000_000
    batcher = Batcher(list, max_size=count + 1, max_wait="1h", key=identity)
    keys = list(range(count))
    before = resident()
    for key in keys:
        batcher.load(key)
    assert batcher.stats().pending == count
    return (resident() - before) / count


async def megabytes_as_loads_pass():
    batcher = Batcher(list, max_size=1_000, max_wait=0, key=identity)
    sizes = []

    async def caller(first):
        for turn in range(10_000):
            assert await batcher.load(first + turn * 1_000) == first + turn * 1_000
            if first == 0 and turn in (999, 9_999):
                sizes.append(resident() / 1e6)

    await asyncio.gather(*map(caller, range(1_000)))
    return sizes


def run(measure):
    return asyncio.run(measure())


def test_memory(bench):
    size = in_new_process(run, bytes_per_waiting_load)
    row = "bytes for each of a million waiting loads"
    bench.figures("Batcher memory", row, {"measured": round(size)}, target="< 400", met=size < 400)
    early, late = in_new_process(run, megabytes_as_loads_pass)
    row = "MB gained from the first million loads to the tenth"
    growth = {"measured": round(late - early, 1)}
    bench.figures("Batcher memory", row, growth, target="< 1", met=late - early < 1)
