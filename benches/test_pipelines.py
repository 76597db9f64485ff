"""What retry, a circuit breaker and a timeout add to a call that succeeds.

Every contender decorates the call once, which is its fastest form, and has no listeners. Breakers
are of their library's default kind. tenacity has neither a breaker nor a timeout, so it gets only
an `asyncio.timeout` inside its retries, and nothing in blocking code.
"""

import asyncio
import functools

import grit
import nopanic
import pyresilience
import pytest
import tenacity

from benches.test_batcher import LOOPS
from carpool.resilience import CircuitBreaker, Pipeline, Retry, Timeout

SECONDS = 10
ATTEMPTS = 4
WAVE = 100
WAVES = 20
BARE = "bare asyncio.timeout"


def decorators():
    return {
        "carpool": Pipeline(Retry(max_retries=ATTEMPTS - 1), CircuitBreaker(), Timeout(SECONDS)),
        "nopanic": nopanic.compose(
            nopanic.retry(attempts=ATTEMPTS), nopanic.CircuitBreaker(), nopanic.timeout(SECONDS)
        ),
        "pyresilience": pyresilience.resilient(
            retry=pyresilience.RetryConfig(max_attempts=ATTEMPTS),
            circuit_breaker=pyresilience.CircuitBreakerConfig(),
            timeout=pyresilience.TimeoutConfig(seconds=SECONDS),
        ),
        "grit-toolkit": grit.policy(grit.retry(ATTEMPTS), grit.breaker(), grit.timeout(SECONDS)),
        "tenacity": tenacity.retry(stop=tenacity.stop_after_attempt(ATTEMPTS)),
    }


def guarded(call):
    """The async `call`, as each contender wraps it."""

    async def bare(number):
        async with asyncio.timeout(SECONDS):
            return await call(number)

    wrapped = {
        name: decorate(bare if name == "tenacity" else call)
        for name, decorate in decorators().items()
    }
    return {**wrapped, BARE: bare}


async def at_once(number):
    return number


async def after_a_turn(number):
    await asyncio.sleep(0)
    return number


async def one_caller(call):
    total = 0
    for _ in range(WAVES):
        for number in range(WAVE):
            total += await call(number)
        # Or the cancelled loop timers of those who use `asyncio.timeout` would pile up.
        await asyncio.sleep(0)
    return total


async def many_callers(call):
    async def caller(number):
        return sum([await call(number) for _ in range(WAVES)])

    return sum(await asyncio.gather(*map(caller, range(WAVE))))


def blocking_caller(call):
    return sum(call(number) for _ in range(WAVES) for number in range(WAVE))


def race(bench, workload, caller, calls, **options):
    bench.race(
        "Pipelines",
        workload,
        {name: functools.partial(caller, call) for name, call in calls.items()},
        check=lambda total: total == WAVES * sum(range(WAVE)),
        per=(WAVES * WAVE, "call"),
        rounds=21,
        **options,
    )


@pytest.mark.parametrize("loop", LOOPS)
def test_a_call_that_succeeds_at_once(bench, loop):
    calls = guarded(at_once)
    target = {name: {BARE: 1, "nopanic": 4}.get(name, 3) for name in calls if name != "carpool"}
    workload = f"a call that succeeds at once, on {loop}"
    race(bench, workload, one_caller, calls, target=target, loop_factory=LOOPS[loop])


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    ("callers", "caller"), [("1 task", one_caller), ("100 tasks", many_callers)]
)
def test_a_call_that_suspends_once(bench, loop, callers, caller):
    workload = f"a call that suspends once, from {callers} on {loop}"
    target = {"nopanic": 3} if caller is many_callers else None
    race(bench, workload, caller, guarded(after_a_turn), target=target, loop_factory=LOOPS[loop])


def test_a_blocking_call(bench):
    # Not like for like: the peers stop waiting at the deadline, by SIGALRM (grit-toolkit) or by
    # running the call on another thread. carpool aborts a signal, which the call must heed.
    calls = {name: decorate(lambda number: number) for name, decorate in decorators().items()}
    race(bench, "a blocking call", blocking_caller, calls)
