"""Latency under random arrivals: a batcher with no numbers, beside fixed waits and the peers."""

import asyncio
import collections
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import async_batcher.batcher
import batched
import numpy as np
import pytest

import carpool

CALL = 0.005
# Loads a second, and for how many seconds.
RATES = {5: 30, 200: 3, 5_000: 2}
FIXED = {"max_wait=0": 0, "max_wait=2ms": 0.002, "max_wait=10ms": 0.01}
NAMES = ["auto", *FIXED, "batched", "async-batcher"]


class Backend:
    def __init__(self):
        self.calls = 0

    def model(self, items):
        self.calls += 1
        time.sleep(CALL + 0.0001 * len(items))
        return items

    async def query(self, items):
        self.calls += 1
        await asyncio.sleep(CALL)
        return items


def contender(name, kind, backend, pool):
    """Its `load`. The peers keep their own default waits, and the fixed waits get a cap."""
    is_model = kind == "model"

    async def offloaded(items):
        return await asyncio.get_running_loop().run_in_executor(pool, backend.model, items)

    bulk = offloaded if is_model else backend.query
    if name == "batched":
        return batched.aio.AsyncBatchProcessor(bulk, batch_size=1_000)
    if name == "async-batcher":

        class Peer(async_batcher.batcher.AsyncBatcher):
            async def process_batch(self, batch):
                return await bulk(batch)

        return Peer(max_batch_size=1_000, concurrency=1 if is_model else 1_000).process
    options = {"executor": pool} if is_model else {}
    if name in FIXED:
        options |= {"max_wait": FIXED[name], "max_concurrency": 1 if is_model else None}
    return carpool.Batcher(backend.model if is_model else backend.query, **options).load


async def measure(kind, names, rate, seconds):
    """Each contender's latencies and number of calls, for the same Poisson arrivals."""
    loop, latencies, tasks = asyncio.get_running_loop(), collections.defaultdict(list), []
    backends = {name: Backend() for name in names}
    moments = np.random.default_rng(rate).exponential(1 / rate, round(rate * seconds)).cumsum()
    # Contenders that run together are 30 ms apart, so that none is always behind another.
    plan = sorted((at + 0.03 * n, name) for n, name in enumerate(names) for at in moments.tolist())

    async def request(name, item, arrived):
        assert await loads[name](item) == item
        latencies[name].append(time.perf_counter() - arrived)

    def begin(*arguments):
        tasks.append(loop.create_task(request(*arguments)))

    def arrive():
        """A thread wakes the loop as a socket would. The loop's own timers round up to 1 ms."""
        start = time.perf_counter()
        for item, (at, name) in enumerate(plan):
            time.sleep(max(start + at - time.perf_counter(), 0))
            loop.call_soon_threadsafe(begin, name, item, time.perf_counter())

    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(ThreadPoolExecutor(1)) for name in names}
        loads = {name: contender(name, kind, backends[name], pools[name]) for name in names}
        for name in names:
            await loads[name](-1)
        await asyncio.to_thread(arrive)
        await asyncio.gather(*tasks)
    return {name: (np.array(latencies[name]), backends[name].calls - 1) for name in names}


async def one_call():
    """What a query takes with no batcher, since a 5 ms sleep takes longer."""
    times = []
    for _ in range(21):
        start = time.perf_counter()
        await Backend().query([])
        times.append(time.perf_counter() - start)
    return np.median(times)


@pytest.mark.parametrize("kind", ["model", "query"])
def test_latency_against_load(bench, kind):
    title, call = f"Latency of a {kind}", asyncio.run(one_call())
    tails = collections.defaultdict(list)
    for rate, seconds in RATES.items():
        runs = {}
        # At the lowest rate they do not disturb each other, and in turn they would take minutes.
        for names in [NAMES] if rate == min(RATES) else [[name] for name in NAMES]:
            runs |= asyncio.run(measure(kind, names, rate, seconds))
        p50, p99 = ({n: 1e3 * np.percentile(runs[n][0], q) for n in NAMES} for q in (50, 99))
        calls = {name: runs[name][1] for name in NAMES}
        targets = {}
        if kind == "model":
            best = min(p99[name] for name in FIXED)
            targets["p99, ms"] = f"< {1.25 * best:.1f}", p99["auto"] < 1.25 * best
        else:
            most = 1e3 * call * (1.2 if rate == min(RATES) else 2.2)
            targets["median, ms"] = f"< {most:.1f}", p50["auto"] < most
            if rate == max(RATES):
                fifth = calls["max_wait=0"] / 5
                targets["calls"] = f"< {fifth:.0f}", calls["auto"] <= fifth
        for label, values in {"median, ms": p50, "p99, ms": p99, "calls": calls}.items():
            target, met = targets.get(label, (None, None))
            bench.figures(title, f"{rate:,} a second: {label}", values, target=target, met=met)
        for name in NAMES:
            tails[name].append(p99[name])
    for name in NAMES:
        axes = "loads a second", f"a {kind}'s p99, ms"
        bench.series("Latency against load", name, RATES, tails[name], axes=axes)
