"""Copies in other processes have the same options and none of the state."""

import os
import pickle

import cloudpickle
import pytest

from carpool import current_context
from carpool.resilience import (
    AdaptiveConcurrency,
    Cache,
    CircuitBreaker,
    ConcurrencyLimit,
    Fallback,
    Hedging,
    PerKey,
    Pipeline,
    RateLimit,
    RateLimitRejectedError,
    Retry,
    RetryBudget,
    Success,
    Timeout,
)
from carpool.testing import Chaos
from tests.resilience.helpers import Rig


async def test_every_strategy_pickles():
    pipeline = Pipeline(
        *(Fallback(value="spare", on=ValueError), Cache(9), Retry(delay=0, budget=RetryBudget())),
        *(Hedging(), RateLimit(99), ConcurrencyLimit(9), AdaptiveConcurrency(), Chaos(0)),
        *(PerKey(CircuitBreaker, key=str), CircuitBreaker(on=OSError | KeyError), Timeout(60)),
    )
    await pipeline.execute(int, "1")
    copy = pickle.loads(pickle.dumps(pipeline))
    assert [await copy.execute(int, text) for text in ("7", "x")] == [7, "spare"]


def test_state_is_fresh_and_what_was_shared_stays_shared():
    limit = RateLimit(1, per="1d")
    pipelines = Pipeline(limit), Pipeline(Retry(max_retries=0), limit)
    pipelines[0].execute_sync(int)
    first, second = pickle.loads(pickle.dumps(pipelines))
    assert first.settle_sync(int) == Success(0)
    assert isinstance(second.settle_sync(int).error, RateLimitRejectedError)


async def test_a_decorated_function_is_copied_by_value():
    pipeline = Pipeline(Retry(delay=0), CircuitBreaker(), Timeout(60))

    @pipeline
    def blocking(n):
        return n / current_context().attempt

    @pipeline
    async def awaiting(n):
        return n / current_context().attempt

    blocking, awaiting = pickle.loads(cloudpickle.dumps((blocking, awaiting)))
    assert (blocking(3), await awaiting(4)) == (3, 4)


def in_a_child(check):
    if not (pid := os.fork()):
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_inherits_no_place_probe_or_flight(rig):
    breaker = CircuitBreaker(min_calls=1)
    rig.settle(rig.pipeline(breaker), rig.script(OSError))
    rig.clock.advance_sync(5)
    per_key = PerKey(lambda: ConcurrencyLimit(1), key=tuple)
    pipeline = rig.pipeline(ConcurrencyLimit(1), AdaptiveConcurrency(1), per_key, breaker, Cache(9))
    script = rig.script(lambda: in_a_child(again), True)

    def again():
        if rig.blocking:
            return pipeline.execute_sync(script.blocking, "")
        return pipeline.execute_sync(bool, "x")

    assert rig.execute(pipeline, script, "")


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_isolation_holds_in_a_child_and_a_call_that_spans_the_fork_frees_nothing_there():
    breaker, pipeline = CircuitBreaker(), Rig().pipeline(ConcurrencyLimit(1))
    breaker.isolate()
    if not (pid := pipeline.execute_sync(os.fork)):
        nested = pipeline.settle_sync(pipeline.execute_sync, int)
        os._exit(breaker.state != "isolated" or nested == Success(0))
    assert os.waitpid(pid, 0)[1] == 0
