import asyncio
import math
import random
import threading
import types
from datetime import timedelta

import pytest

from carpool import AbortedError, Signal, current_context
from carpool.resilience import CircuitOpenError, Failure, Pipeline, Retry, Success
from tests.resilience.helpers import Slow, finish


def throttled(retry_after):
    error = OSError("slow down")
    error.retry_after = retry_after
    return error


@pytest.mark.parametrize(
    ("options", "times"),
    [
        ({}, [0, 0.1, 0.3, 0.7]),
        ({"backoff": "linear", "delay": 1}, [0, 1, 3, 6]),
        ({"backoff": "constant", "delay": 1}, [0, 1, 2, 3]),
        ({"delay": 1, "max_delay": "1.5s"}, [0, 1, 2.5, 4]),
        ({"max_retries": 0}, [0]),
        ({"delay": 1, "max_elapsed": 6.9}, [0, 1, 3]),
        ({"max_elapsed": "300ms"}, [0, 0.1, 0.3]),
    ],
)
def test_schedule_and_last_error(rig, options, times):
    errors = [OSError(n) for n in range(4)]
    script = rig.script(*errors)
    with pytest.raises(OSError) as raised:
        rig.execute(rig.pipeline(Retry(jitter=False, **options)), script)
    assert script.times == times
    assert rig.clock.now() == pytest.approx(times[-1])
    assert raised.value is errors[len(times) - 1]
    assert raised.value.__context__ is None


def test_each_attempt_has_its_own_context_and_event(rig):
    error = OSError()
    retry = Retry(jitter=False)
    script = rig.script(error, error, "ok")
    assert rig.execute(rig.pipeline(retry), script) == "ok"
    assert [context.attempt for context in script.contexts] == [0, 1, 2]
    assert len({context.signal for context in script.contexts}) == 3
    assert [(e.kind, e.strategy, e.attempt, e.delay, e.outcome) for e in rig.events] == [
        ("retry", retry, 1, 0.1, Failure(error)),
        ("retry", retry, 2, 0.2, Failure(error)),
    ]


def test_jitter_draws_from_zero_to_the_delay(rig):
    random.seed(1)
    retry = Retry(max_retries=60, delay=1, backoff="constant")
    rig.settle(rig.pipeline(retry), rig.script(OSError))
    delays = [event.delay for event in rig.events[:-1]]
    assert 0 <= min(delays) < 0.2 < 0.8 < max(delays) <= 1


def test_unbounded_retries_never_overflow(rig):
    script = rig.script(*[OSError] * 1100, "ok")
    retry = Retry(max_retries=math.inf, max_delay="1ms", jitter=False)
    assert rig.execute(rig.pipeline(retry), script) == "ok"


def test_no_retry_starts_after_a_slow_attempt_spent_the_budget(rig):
    script = rig.script(Slow(5, OSError))
    rig.settle(rig.pipeline(Retry(delay=0, max_elapsed=4)), script)
    assert script.times == [0]


async def test_no_retry_starts_after_a_late_wake_up(arig):
    script = arig.script(OSError)
    task = await arig.start(arig.pipeline(Retry(max_elapsed=1)), script)
    arig.clock.advance_sync(2)
    with pytest.raises(OSError):
        await task
    assert script.times == [0]


@pytest.mark.parametrize(
    "on", [KeyError, (KeyError, OSError), KeyError | OSError, lambda e: isinstance(e, KeyError)]
)
def test_only_chosen_errors_are_retried(rig, on):
    script = rig.script(KeyError, ValueError, "ok")
    with pytest.raises(ValueError):
        rig.execute(rig.pipeline(Retry(on=on)), script)
    assert len(script.times) == 2


def test_results_are_retried_and_the_last_is_returned(rig):
    pipeline = rig.pipeline(Retry(on_result=lambda status: status >= 500))
    assert rig.execute(pipeline, rig.script(503, OSError, 200)) == 200
    assert rig.execute(pipeline, rig.script(500, 501, 502, 503, 200)) == 503
    assert rig.events[0].outcome == Success(503)


@pytest.mark.parametrize(
    ("asked", "waited"),
    [
        (60, 60),
        ("60", 60),
        ("1m", 60),
        (timedelta(minutes=5), 300),
        (0.01, 0.1),
        (-3, 0.1),
        (None, 0.1),
        ("soon", 0.1),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 0.1),
        ("Sun, 66 Nov 1994 08:49:37 GMT", 0.1),
        (math.nan, 0.1),
    ],
)
def test_retry_after_is_a_lower_bound_that_beats_max_delay(rig, asked, waited):
    script = rig.script(throttled(asked), "ok")
    rig.execute(rig.pipeline(Retry(jitter=False)), script)
    assert script.times == [0, waited]


@pytest.mark.parametrize(
    ("asked", "waited"),
    [
        ("Thu, 01 Jan 1970 00:02:00 GMT", 20),
        ("Thursday, 01-Jan-70 00:02:00 GMT", 20),
        ("Thu Jan  1 00:02:00 1970", 20),
        (timedelta(seconds=-1), 0),
    ],
)
def test_a_delay_may_be_an_http_date_or_already_past(rig, monkeypatch, asked, waited):
    monkeypatch.setattr("time.time", lambda: 100.0)
    script = rig.script(OSError, "ok")
    rig.execute(rig.pipeline(Retry(delay=0, delay_for=lambda _: asked)), script)
    assert script.times == [0, waited]


def test_too_long_a_retry_after_ends_retrying(rig):
    error = throttled(301)
    assert rig.settle(rig.pipeline(Retry()), rig.script(error, "ok")) == Failure(error)
    assert rig.clock.now() == 0


def test_delay_for_comes_before_retry_after(rig):
    answers = iter([2, None])
    script = rig.script(throttled(10), throttled(10), "ok")
    rig.execute(rig.pipeline(Retry(delay_for=lambda _: next(answers))), script)
    assert script.times == [0, 2, 12]


@pytest.mark.parametrize("hint", ["soon", "", "1e999", "inf", "nan", b"\xff", math.nan, [3], True])
def test_a_hint_that_cannot_be_read_is_ignored(rig, hint):
    script = rig.script(OSError, throttled(hint), throttled(7), KeyError)
    with pytest.raises(KeyError):
        rig.execute(rig.pipeline(Retry(jitter=False, delay_for=lambda _: hint)), script)
    assert script.times == [0, 0.1, 0.3, 7.3]


def test_an_open_circuit_is_retried_only_on_request(rig):
    error = CircuitOpenError("open", 7)
    assert rig.settle(rig.pipeline(Retry()), rig.script(error, "ok")) == Failure(error)
    assert rig.execute(rig.pipeline(Retry(on=Exception)), rig.script(error, "ok")) == "ok"
    assert rig.clock.now() == 7


def test_abort_ends_a_delay_at_once(rig):
    signal = Signal()
    rig.clock.thread_timers().start(1, signal.abort, "shutting down")
    script = rig.script(OSError)
    pipeline = rig.pipeline(Retry(delay=10, jitter=False))
    with signal.scope(), pytest.raises(AbortedError, match="shutting down"):
        rig.execute(pipeline, script)
    assert script.times == [0]
    assert rig.clock.now() == 1 or not rig.blocking


async def test_concurrent_calls_share_no_attempt_state(arig):
    pipeline = arig.pipeline(Retry(max_retries=4))

    @pipeline
    async def succeed_on(attempt):
        await asyncio.sleep(0)
        if current_context().attempt < attempt:
            raise OSError
        return current_context().attempt

    calls = asyncio.gather(*(succeed_on(n % 5) for n in range(20)))
    assert await finish(arig.clock, calls) == [n % 5 for n in range(20)]


async def test_retries_without_a_delay_let_other_tasks_run(arig):
    ready = asyncio.Event()
    asyncio.get_running_loop().call_soon(ready.set)
    retry = Retry(max_retries=math.inf, delay=0, on_result=lambda is_set: not is_set)
    assert await arig.pipeline(retry).execute(ready.is_set)


def test_a_results_own_retry_after_is_no_hint(rig):
    script = rig.script(types.SimpleNamespace(retry_after=30_000), None)
    assert rig.execute(rig.pipeline(Retry(on_result=bool, jitter=False)), script) is None
    assert script.times == [0, 0.1]


async def test_an_abort_that_another_thread_is_still_passing_on():
    stop, aborted, over = Signal(), threading.Event(), threading.Event()
    stop.add_callback(lambda: (aborted.set(), over.wait()))
    thread = threading.Thread(target=stop.abort, args=["stop"])

    async def fail():
        assert not current_context().signal.aborted
        thread.start()
        aborted.wait()
        raise ConnectionError

    try:
        with stop.scope(), pytest.raises(AbortedError, match="stop"):
            await Pipeline(Retry(max_elapsed="1h")).execute(fail)
    finally:
        over.set()
        thread.join()
