"""Copies in one process share their state. Another process starts afresh, but for orders."""

import copy
import functools
import gc
import multiprocessing
import os
import pickle
import weakref
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import pytest

from carpool import current_context
from carpool.resilience import (
    AdaptiveConcurrency,
    Cache,
    CircuitBreaker,
    CircuitOpenError,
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
    packed = pickle.dumps(pipeline)
    del pipeline
    gc.collect()
    assert [await pickle.loads(packed).execute(int, text) for text in ("7", "x")] == [7, "spare"]


def test_copies_share_the_state_of_the_original():
    pipeline = Pipeline(RateLimit(2, per="1d"), name="api")
    copies = pipeline, pickle.loads(pickle.dumps(pipeline)), copy.deepcopy(pipeline)
    *passed, refused = (each.settle_sync(int) for each in copies)
    assert (passed, refused.error.pipeline) == ([Success(0)] * 2, "api")


def test_copies_share_their_state_when_the_original_is_gone():
    packed = pickle.dumps(Pipeline(PerKey(functools.partial(RateLimit, per="1d"), key=int)))
    outcomes = []
    for _ in range(3):
        gc.collect()
        outcomes.append(pickle.loads(packed).settle_sync(int, 2))
    assert isinstance(outcomes.pop().error, RateLimitRejectedError)
    assert outcomes == [Success(2)] * 2


def test_copies_with_nothing_to_remember_do_not_pile_up():
    spent = pickle.dumps(Pipeline(RateLimit(1, per="1d")))
    pickle.loads(spent).execute_sync(int)
    copies = [weakref.ref(pickle.loads(pickle.dumps(ConcurrencyLimit(1)))) for _ in range(1000)]
    assert sum(each() is not None for each in copies) < 200
    assert isinstance(pickle.loads(spent).settle_sync(int).error, RateLimitRejectedError)


@pytest.mark.parametrize("method", ["spawn", pytest.param("fork", marks=pytest.mark.posix)])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_tasks_of_a_pool_share_a_limit_and_obey_the_latest_order(method):
    breaker = CircuitBreaker()
    limited, guarded = Pipeline(RateLimit(2, per="1h")), Pipeline(breaker)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        tasks = [pool.submit(limited.execute_sync, int) for _ in range(50)]
        assert [task.exception() for task in tasks].count(None) == 2
        for _ in range(2):
            breaker.isolate()
            assert type(pool.submit(guarded.execute_sync, int).exception()) is CircuitOpenError
            breaker.reset()
            assert pool.submit(guarded.execute_sync, int).result() == 0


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
