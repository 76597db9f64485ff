"""Flush deadlines: what many of them cost, and how punctual one is."""

import asyncio
import time

import numpy as np
import pytest

from benches.test_batcher import LOOPS, echo
from carpool import Batcher, identity

PARTITIONS = 100_000


def test_a_timer_for_each_partition(bench):
    async def ours():
        batcher = Batcher(echo, max_size=100, max_wait="1m", partition=identity)
        loads = [batcher.load(tenant) for tenant in range(PARTITIONS)]
        waiting = batcher.stats().pending
        for load in loads:
            load.cancel()
        await asyncio.sleep(0)
        return waiting

    async def call_later():
        # Only the timers: a batcher built on them would need its futures and queues as well.
        loop = asyncio.get_running_loop()
        timers = [loop.call_later(60, print, tenant) for tenant in range(PARTITIONS)]
        for timer in timers:
            timer.cancel()
        await asyncio.sleep(0)
        return len(timers)

    bench.race(
        "Timers",
        "100,000 partitions with a timer each, started and cancelled",
        {"carpool": ours, "loop.call_later": call_later},
        check=lambda waiting: waiting == PARTITIONS,
        per=(PARTITIONS, "partition"),
    )


@pytest.mark.parametrize("loop", LOOPS)
def test_flush_lateness(bench, loop):
    async def measure():
        batcher = Batcher(lambda items: [time.monotonic()], max_size=2, max_wait="5ms")
        flush, sleep = [], []
        for _ in range(500):
            start = time.monotonic()
            flush.append(await batcher.load(None) - start)
            start = time.monotonic()
            await asyncio.sleep(0.005)
            sleep.append(time.monotonic() - start)
        assert min(flush) >= 0.005
        return {"a 5 ms flush": flush, "asyncio.sleep(0.005)": sleep}

    with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
        for name, waits in runner.run(measure()).items():
            median, tail = np.percentile(waits, [50, 99]) * 1e3 - 5
            values = {"median, ms": median, "99th percentile, ms": tail}
            bench.figures("Lateness", f"{name} on {loop}", values)
