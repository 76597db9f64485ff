"""Ctrl-C lands at each point of a blocking call in turn, is caught, and leaves nothing behind."""

import contextvars
import gc
import itertools
import sys

import pytest

from carpool import current_context
from carpool.resilience import (
    AdaptiveConcurrency,
    Cache,
    CircuitBreaker,
    ConcurrencyLimit,
    PerKey,
    Pipeline,
    RateLimit,
    Retry,
    Timeout,
)
from carpool.testing import FakeClock

pytestmark = pytest.mark.filterwarnings(
    "ignore:coroutine .* was never awaited", "ignore::pytest.PytestUnraisableExceptionWarning"
)


def interrupted(point, fn, *args):
    """Python runs signal handlers as a function starts and after a built-in returns."""
    points = itertools.count()

    def profile(_frame, event, argument):
        # From 3.14 this is reported between taking a lock and guarding it, where no code can help.
        if event == "c_return" and argument.__name__ == "__enter__":
            return
        if event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        fn(*args)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(points) > point


def second_time(*_):
    return 1 / current_context().attempt


@pytest.mark.parametrize(
    "make",
    [
        lambda: [Timeout(9)],
        lambda: [CircuitBreaker(), Timeout(9)],
        lambda: [Timeout(9), ConcurrencyLimit(1), AdaptiveConcurrency(1)],
        lambda: [PerKey(lambda: ConcurrencyLimit(1), key=object, max_keys=1)],
        lambda: [Timeout(9), Cache(0), RateLimit(1, max_wait=1)],
    ],
)
@pytest.mark.parametrize("method", ["execute_sync", "stream_sync"])
def test_no_context_or_place_is_left_behind(make, method):
    def trial(point):
        clock = FakeClock()
        pipeline = Pipeline(Retry(max_retries=1, delay=0), *make(), clock=clock)
        calls = {
            "execute_sync": lambda: pipeline.execute_sync(second_time),
            "stream_sync": lambda: list(pipeline.stream_sync(lambda: [second_time()])),
        }
        if not interrupted(point, calls[method]):
            return False
        assert current_context() is None, point
        clock.advance_sync(60)
        assert pipeline.execute_sync(second_time) == 1, point
        return True

    points = itertools.takewhile(lambda n: contextvars.Context().run(trial, n), itertools.count())
    assert len(list(points)) > 50
    gc.collect()  # here, where the warnings of coroutines that never started are expected
