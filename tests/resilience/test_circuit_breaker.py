import asyncio
import math
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carpool import AbortedError, Signal
from carpool.resilience import (
    Cache,
    CircuitBreaker,
    CircuitOpenError,
    ConcurrencyLimit,
    Pipeline,
    RateLimit,
    RejectedError,
    Success,
    Timeout,
    TimeoutRejectedError,
)
from tests.resilience.helpers import Escape, Rig, Slow


def play(rig, pipeline, pattern):
    for letter in pattern:
        rig.settle(pipeline, rig.script(OSError if letter == "F" else "ok"))


@pytest.mark.parametrize(
    ("pattern", "state"),
    [
        ("FFF", "closed"),
        ("SSSF", "closed"),
        ("SSFF", "open"),
        ("FFSS", "open"),
        ("SSSSSFFFF", "closed"),
        ("SSSSSFFFFF", "open"),
    ],
)
def test_it_opens_at_the_ratio_given_enough_calls(rig, pattern, state):
    breaker = CircuitBreaker(failure_ratio=0.5, min_calls=4, consecutive_failures=math.inf)
    play(rig, rig.pipeline(breaker), pattern)
    assert breaker.state == state


@given(st.lists(st.tuples(st.sampled_from([0, 0, 0, 1, 4, 11]), st.booleans()), max_size=60))
def test_the_window_against_a_list_of_calls(calls):
    rig = Rig(blocking=True)
    breaker = CircuitBreaker(failure_ratio=0.6, min_calls=5, window=10)
    pipeline, past = rig.pipeline(breaker), []
    for gap, failed in calls:
        rig.clock.advance_sync(gap)
        play(rig, pipeline, "F" if failed else "S")
        past.append((rig.clock.now(), failed))
        recent = [failed for moment, failed in past if moment > rig.clock.now() - 10]
        in_a_row = [failed for _, failed in past[-5:]] == [True] * 5
        if in_a_row or (len(recent) >= 5 and sum(recent) / len(recent) >= 0.6):
            assert breaker.state == "open"
            return
        assert breaker.state == "closed"


def test_a_full_cycle(rig):
    breaker = CircuitBreaker(failure_ratio=1, min_calls=2)
    pipeline = rig.pipeline(breaker)
    play(rig, pipeline, "FF")
    rig.clock.advance_sync(2)
    script = rig.script("ok")
    with pytest.raises(CircuitOpenError) as raised:
        rig.execute(pipeline, script)
    assert (raised.value.retry_after, script.times) == (3, [])
    rig.clock.advance_sync(3)
    assert breaker.state == "half_open"
    play(rig, pipeline, "F")
    assert rig.settle(pipeline, script).error.retry_after == 5
    rig.clock.advance_sync(5)
    play(rig, pipeline, "SF")
    assert breaker.state == "closed"
    assert rig.kinds() == [
        *("open", "rejection", "half_open", "open", "rejection", "half_open", "closed")
    ]


def test_what_counts_as_a_failure(rig):
    breaker = CircuitBreaker(min_calls=1, on=OSError, on_result=lambda status: status == 503)
    pipeline = rig.pipeline(breaker)
    rig.settle(pipeline, rig.script(KeyError))
    assert breaker.state == "closed"
    assert rig.execute(pipeline, rig.script(503)) == 503
    assert breaker.state == "open"


def test_timeouts_count_only_from_inside(rig):
    breaker = CircuitBreaker(min_calls=1)
    rig.settle(rig.pipeline(Timeout(1), breaker), rig.script(Slow(2)))
    assert breaker.state == "closed"
    rig.settle(rig.pipeline(breaker, Timeout(1)), rig.script(Slow(2)))
    assert breaker.state == "open"


def test_a_probe_that_ends_with_no_verdict_frees_its_place(rig):
    breaker = CircuitBreaker(min_calls=1, break_for=0, on_result=lambda n: 1 / n < 0)
    pipeline = rig.pipeline(breaker)
    play(rig, pipeline, "F")
    with pytest.raises(Escape):
        rig.execute(pipeline, rig.script(Escape))
    with pytest.raises(ZeroDivisionError):
        rig.execute(pipeline, rig.script(0))
    with Signal().scope() as signal, pytest.raises(AbortedError):
        rig.execute(pipeline, rig.script(lambda: signal.abort() or signal.reason))
    assert rig.execute(pipeline, rig.script(1)) == 1
    assert rig.kinds() == ["open", "half_open", "closed"]


async def test_one_probe_at_a_time_and_a_cancelled_one_frees_its_place(arig):
    breaker = CircuitBreaker(min_calls=1)
    pipeline = arig.pipeline(breaker)
    await pipeline.settle(arig.script(OSError).awaiting)
    await arig.clock.advance(5)
    probe = await arig.start(pipeline, arig.script(Slow(1)))
    with pytest.raises(CircuitOpenError):
        await pipeline.execute(int)
    probe.cancel()
    await asyncio.wait([probe])
    assert breaker.state == "half_open"
    assert await pipeline.settle(int) == Success(0)
    assert breaker.state == "closed"


async def test_a_call_from_before_the_break_decides_nothing(arig):
    breaker = CircuitBreaker(min_calls=1)
    pipeline = arig.pipeline(breaker)
    succeeding = await arig.start(pipeline, arig.script(Slow(6)))
    failing = await arig.start(pipeline, arig.script(Slow(8, OSError)))
    await pipeline.settle(arig.script(OSError).awaiting)
    await arig.clock.advance(7)
    assert (await succeeding, breaker.state) == ("ok", "half_open")
    await pipeline.execute(int)
    await arig.clock.advance(1)
    assert (type(failing.exception()), breaker.state) == (OSError, "closed")


def test_isolate_and_reset_reach_every_pipeline(rig):
    breaker = CircuitBreaker()
    other_events = []
    pipelines = [rig.pipeline(breaker), rig.pipeline(breaker)]
    pipelines.append(Pipeline(breaker, on_event=other_events.append))
    breaker.isolate()
    breaker.isolate()
    rig.clock.advance_sync("1h")
    assert breaker.state == "isolated"
    assert rig.settle(pipelines[1], rig.script("ok")).error.retry_after is None
    breaker.reset()
    assert rig.execute(pipelines[0], rig.script("ok")) == "ok"
    assert rig.kinds() == ["isolated", "rejection", "closed"]
    assert [event.state for event in other_events] == ["isolated", "closed"]


def test_no_lock_is_held_during_a_call():
    pipeline = Pipeline(CircuitBreaker())
    together = threading.Barrier(2, timeout=30)
    other = threading.Thread(target=pipeline.execute_sync, args=[together.wait])
    other.start()
    assert pipeline.execute_sync(together.wait) in (0, 1)
    other.join()


@pytest.mark.parametrize(
    ("on", "state"),
    [(KeyError, "open"), (KeyError | ValueError, "open"), (lambda _: False, "closed")],
)
@pytest.mark.parametrize("between", [(), (ConcurrencyLimit(1),)])
def test_its_own_pipelines_timeout_is_a_failure_unless_a_predicate_differs(rig, on, state, between):
    breaker = CircuitBreaker(min_calls=1, on=on)
    rig.settle(rig.pipeline(breaker, *between, Timeout("5ms")), rig.script(Slow(9)))
    assert breaker.state == state


def test_another_pipelines_timeout_is_an_error_like_any_other(rig):
    breaker = CircuitBreaker(min_calls=1, on=KeyError)
    rig.settle(rig.pipeline(breaker, Timeout(1)), rig.script(TimeoutRejectedError))
    assert breaker.state == "closed"


@pytest.mark.parametrize(
    ("on", "state"),
    [
        (None, "half_open"),
        (OSError, "half_open"),
        (RejectedError, "open"),
        (lambda _: True, "open"),
    ],
)
def test_an_inner_rejection_is_not_counted_unless_asked_for(rig, on, state):
    breaker = CircuitBreaker(min_calls=1, on=on)
    limit = RateLimit(1, per="1d")
    rig.execute(rig.pipeline(limit), rig.script("ok"))
    rig.settle(rig.pipeline(breaker), rig.script(RejectedError if state == "open" else OSError))
    rig.clock.advance_sync(5)
    assert isinstance(
        rig.settle(rig.pipeline(breaker, limit), rig.script("ok")).error, RejectedError
    )
    assert breaker.state == state


@pytest.mark.parametrize(
    ("late", "second", "state"), [("ok", OSError, "open"), (OSError, 1, "closed")]
)
def test_a_hung_probe_is_replaced_and_its_late_answer_decides_nothing(rig, late, second, state):
    breaker = CircuitBreaker(min_calls=1)
    pipeline, probe = rig.pipeline(breaker), rig.script(second)
    play(rig, pipeline, "F")
    rig.clock.advance_sync(5)

    def hang():
        for gap in 4.9, 0.1:
            rig.clock.advance_sync(gap)
            pipeline.settle_sync(probe.blocking)
        return late if late == "ok" else late()

    rig.settle(pipeline, rig.script(hang))
    assert (probe.times, breaker.state) == ([10], state)


async def test_a_service_slower_than_the_break_can_still_close_it(arig):
    breaker = CircuitBreaker(min_calls=1, break_for=1)
    pipeline, script = arig.pipeline(breaker), arig.script(Slow(3.5))
    await pipeline.settle(arig.script(OSError).awaiting)
    tasks = []
    for _ in range(10):
        await arig.clock.advance(1)
        tasks.append(asyncio.create_task(pipeline.settle(script.awaiting)))
    assert (script.times[:5], breaker.state) == ([1, 2, 3, 4, 8], "closed")


@pytest.mark.parametrize(
    ("options", "calls"),
    [({}, 10), ({"min_calls": 25}, 25), ({"min_calls": 25, "consecutive_failures": 3}, 3)],
)
def test_failures_in_a_row_open_it_however_slowly_they_come(rig, options, calls):
    breaker = CircuitBreaker(break_for="1d", **options)
    pipeline, script = (
        rig.pipeline(breaker),
        rig.script(Slow(5, lambda: OSError(len(script.times)))),
    )
    *_, last = (rig.settle(pipeline, script) for _ in range(30))
    assert (len(script.times), type(last.error)) == (calls, CircuitOpenError)
    assert last.error.__cause__.args == (calls,)


def test_a_success_ends_the_row(rig):
    breaker = CircuitBreaker(consecutive_failures=3)
    play(rig, rig.pipeline(breaker, Timeout(9)), "SSFFSSFFSFF")
    assert breaker.state == "closed"


def test_the_cause_is_the_last_failure_when_a_success_opens_it(rig):
    pipeline = rig.pipeline(CircuitBreaker(min_calls=2))
    play(rig, pipeline, "FS")
    assert type(rig.settle(pipeline, rig.script("ok")).error.__cause__) is OSError


def test_it_closes_after_enough_probes_in_a_row(rig):
    breaker, states = CircuitBreaker(min_calls=1, break_for=0, probes=3), []
    for pattern in "FSSF", "SS", "S":
        play(rig, rig.pipeline(breaker), pattern)
        states.append(breaker.state)
    assert states == ["half_open", "half_open", "closed"]


def test_a_slow_call_is_a_failure_and_its_caller_gets_the_result(rig):
    breaker = CircuitBreaker(consecutive_failures=2, slow_call=2)
    pipeline = rig.pipeline(breaker, RateLimit(1, per=9, max_wait=9))
    assert [rig.execute(pipeline, rig.script(Slow(n))) for n in (1.9, 1.9, 2)] == ["ok"] * 3
    assert breaker.state == "closed"  # a wait in a queue is not the service's
    rig.settle(rig.pipeline(Timeout(3), breaker), rig.script(Slow(9)))
    assert "slow_call" in str(pipeline.settle_sync(int).error.__cause__)


def test_a_long_stream_is_not_a_slow_call():
    rig, breaker = Rig(), CircuitBreaker(min_calls=1, slow_call=2)
    for _ in rig.pipeline(breaker).stream_sync(range, 3):
        rig.clock.advance_sync(9)
    assert breaker.state == "closed"


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("ending", ["ok", OSError])
async def test_a_call_that_a_cache_shares_counts_once(arig, nested, ending):
    breaker, script = CircuitBreaker(min_calls=3, failure_ratio=0.6), arig.script(Slow(1, ending))
    if nested:
        call = arig.pipeline(breaker)(arig.pipeline(Cache(9))(script.awaiting))
    else:
        call = arig.pipeline(breaker, Cache(9))(script.awaiting)
    shared = asyncio.gather(*(call() for _ in range(100)), return_exceptions=True)
    await arig.clock.advance(1)
    await shared
    states = []
    for _ in range(2):
        states.append(breaker.state)
        await arig.pipeline(breaker).settle(int, "x")
    assert [*states, breaker.state] == ["closed", "closed", "open"]


def test_what_never_reached_the_service_is_no_probe(rig):
    breaker, cache = CircuitBreaker(min_calls=1, on=lambda e: type(e) is OSError), Cache("1h")
    spent, script = RateLimit(1, per="1h"), rig.script("ok")
    rig.execute(rig.pipeline(cache, spent), script)
    play(rig, rig.pipeline(breaker), "F")
    rig.clock.advance_sync(5)
    for inner in cache, spent:
        rig.settle(rig.pipeline(breaker, inner), script)
    assert breaker.state == "half_open"


@pytest.mark.parametrize("name", ["consecutive_failures", "probes", "slow_call"])
@pytest.mark.parametrize("value", [0, -1, True, "many"])
def test_a_bad_option_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        CircuitBreaker(**{name: value})
