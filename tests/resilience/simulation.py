"""A service with a capacity, and callers who offer it more, on a fake clock."""

import contextlib
import heapq
import itertools
import random
import types
from dataclasses import dataclass, field

from carpool.resilience import ConcurrencyRejectedError, Pipeline
from carpool.testing import FakeClock


@dataclass
class Phase:
    """For `seconds`, `capacity` calls at once take `latency` each, and `rate` arrive a second."""

    seconds: float
    capacity: int
    rate: float
    latency: float = 0.1
    latencies: list[float] = field(default_factory=list)
    rejected: int = 0

    @property
    def goodput(self):
        """The calls served, as a share of those that could have been."""
        return len(self.latencies) / self.seconds / min(self.rate, self.capacity / self.latency)

    @property
    def slowdown(self):
        return sum(self.latencies) / len(self.latencies) / self.latency


@types.coroutine
def _suspend(until):
    yield until


async def _serve_until(end):
    await _suspend(end)


def healthy_callers(strategy, callers, latency, calls, seed):
    """How many calls are rejected, when each caller makes one after another."""
    clock, chance, rejected = FakeClock(), random.Random(seed), 0
    pipeline = Pipeline(strategy, clock=clock)
    running = [(0, n, None) for n in range(callers)]
    for _ in range(calls):
        moment, n, execution = heapq.heappop(running)
        clock.advance_sync(max(moment - clock.now(), 0))
        if execution is not None:
            with contextlib.suppress(StopIteration):
                execution.send(None)
        end = clock.now() + latency(chance)
        execution = pipeline.execute(_serve_until, end)
        try:
            execution.send(None)
        except ConcurrencyRejectedError:
            rejected, execution = rejected + 1, None
        heapq.heappush(running, (end, n, execution))
    for _, _, execution in running:
        if execution is not None:
            execution.close()
    return rejected


def simulate(strategy, phases, *, spread=0.2, sheds=False, seed=0):
    """Fill `phases` in. Calls beyond the capacity slow down, or if it `sheds` them, time out.

    Executions are stepped by hand, which is many times quicker than a loop on a fake clock.
    """
    clock, chance, order, running = FakeClock(), random.Random(seed), itertools.count(), []
    pipeline = Pipeline(strategy, clock=clock)

    async def serve():
        load = (len(running) + 1) / phase.capacity
        latency = phase.latency * chance.lognormvariate(-(spread**2) / 2, spread)
        if sheds and load > 1:
            raise TimeoutError
        latency *= max(load, 1)
        await _suspend(clock.now() + latency)
        return latency

    def step(execution, moment):
        clock.advance_sync(max(moment - clock.now(), 0))
        try:
            heapq.heappush(running, (execution.send(None), next(order), execution))
        except StopIteration as done:
            phase.latencies.append(done.value)
        except (ConcurrencyRejectedError, TimeoutError):
            phase.rejected += 1

    arrival = end = 0
    for phase in phases:
        end += phase.seconds
        while (arrival := arrival + chance.expovariate(phase.rate)) < end:
            while running and running[0][0] <= arrival:
                moment, _, execution = heapq.heappop(running)
                step(execution, moment)
            step(pipeline.execute(serve), arrival)
    for _, _, execution in running:
        execution.close()
    return phases
