import asyncio
import contextlib
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool import AbortedError, Signal, current_context
from carpool.resilience import (
    CircuitBreaker,
    Pipeline,
    Retry,
    Timeout,
    TimeoutRejectedError,
)
from tests.resilience.helpers import Slow, finish, pause


def test_a_slow_call_times_out(rig):
    script = rig.script(Slow(2))
    with pytest.raises(TimeoutRejectedError, match="after 1 s") as raised:
        rig.execute(rig.pipeline(Timeout(1)), script)
    assert isinstance(raised.value, TimeoutError)
    assert script.contexts[0].signal.reason is raised.value
    assert rig.kinds() == ["timeout"]


@pytest.mark.parametrize("duration", [1, math.inf])
def test_a_call_in_time_is_left_alone(rig, duration):
    script = rig.script(Slow(0.999))
    assert rig.execute(rig.pipeline(Timeout(duration)), script) == "ok"
    rig.clock.advance_sync(5)
    assert not script.contexts[0].signal.aborted
    assert rig.events == []


def test_inside_retry_each_attempt_has_its_own_deadline(rig):
    script = rig.script(Slow(1.5), Slow(1.5), Slow(0.5))
    assert rig.execute(rig.pipeline(Retry(delay=0), Timeout(1)), script) == "ok"
    assert [context.signal.aborted for context in script.contexts] == [True, True, False]


def test_outside_retry_it_ends_the_delays(rig):
    script = rig.script(OSError)
    pipeline = rig.pipeline(Timeout(2.5), Retry(delay=1, jitter=False), Timeout(10))
    with pytest.raises(TimeoutRejectedError, match=r"2\.5 s"):
        rig.execute(pipeline, script)
    assert (script.times, rig.clock.now()) == ([0, 1], 2.5)
    assert not any(context.signal.aborted for context in script.contexts)


def test_the_outer_of_two_expired_timeouts_is_not_retried(rig):
    script = rig.script(Slow(5))
    with pytest.raises(TimeoutRejectedError):
        rig.execute(rig.pipeline(Timeout(1), Retry(), Timeout(1)), script)
    assert script.times == [0]


def test_remaining_is_to_the_nearest_deadline(rig):
    script = rig.script(Slow(2, OSError), Slow(0.5, lambda: current_context().remaining))
    assert rig.execute(rig.pipeline(Timeout(4), Retry(delay=0), Timeout(3)), script) == 1.5


def test_a_late_success_is_returned(rig):
    script = rig.script(lambda: rig.clock.advance_sync(2) or current_context().signal.aborted)
    assert rig.execute(rig.pipeline(Timeout(1)), script) is True


def test_a_late_failure_is_the_cause_of_the_timeout(rig):
    error = OSError("closed by a callback")
    script = rig.script(lambda: rig.clock.advance_sync(2) or error)
    with pytest.raises(TimeoutRejectedError) as raised:
        rig.execute(rig.pipeline(Timeout(1)), script)
    assert raised.value.__cause__ is error


def test_the_system_clock_wakes_a_blocking_call():
    def wait():
        current_context().signal.wait()
        current_context().signal.raise_if_aborted()

    with pytest.raises(TimeoutRejectedError):
        Pipeline(Timeout("1ms")).execute_sync(wait)


def test_a_late_failure_is_a_timeout_even_if_it_beats_the_timer_thread():
    def read():
        while current_context().remaining:
            pass
        raise OSError

    for _ in range(20):
        with pytest.raises(TimeoutRejectedError):
            Pipeline(Timeout("1ms")).execute_sync(read)


async def test_the_system_clock_cancels_a_call(loop_factory):
    with pytest.raises(TimeoutRejectedError):
        await Pipeline(Timeout("1ms")).execute(asyncio.Event().wait)
    assert asyncio.current_task().cancelling() == 0


async def test_successes_make_no_task_and_no_loop_timer_each(monkeypatch):
    loop = asyncio.get_running_loop()
    call_at, timers = loop.call_at, []
    monkeypatch.setattr(loop, "call_at", lambda *a, **k: timers.append(a) or call_at(*a, **k))

    @Pipeline(Retry(), CircuitBreaker(), Timeout(60))
    async def call():
        await asyncio.sleep(0)
        return asyncio.current_task()

    assert {await call() for _ in range(200)} == {asyncio.current_task()}
    assert len(timers) == 1


async def test_a_swallowed_cancellation_is_undone(arig):
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await pause(arig.clock, 5)
        return "late"

    async def caller():
        result = await arig.pipeline(Timeout(1)).execute(stubborn)
        return result, asyncio.current_task().cancelling()

    assert await finish(arig.clock, caller()) == ("late", 0)


async def test_a_call_that_moves_the_clock_leaves_no_stray_cancellation(arig):
    await arig.pipeline(Timeout(1)).execute(arig.clock.advance_sync, 2)
    await arig.clock.advance(0)
    assert asyncio.current_task().cancelling() == 0


async def test_a_cancellation_at_the_deadline_wins(arig):
    task = await arig.start(arig.pipeline(Timeout(1)), arig.script(Slow(5)))
    arig.clock.advance_sync(1)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert task.cancelling() == 1


async def test_it_works_during_the_clean_up_of_a_cancelled_task(arig):
    async def caller():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            outcome = await arig.pipeline(Timeout(1)).settle(pause, arig.clock, 5)
            return type(outcome.error), asyncio.current_task().cancelling()

    task = asyncio.create_task(caller())
    await asyncio.sleep(0)
    task.cancel()
    assert await finish(arig.clock, task) == (TimeoutRejectedError, 1)


async def test_a_deadline_after_an_abort_raises_the_abort(arig):
    with Signal().scope() as signal:
        task = await arig.start(arig.pipeline(Timeout(1)), arig.script(Slow(5)))
    signal.abort()
    with pytest.raises(AbortedError):
        await finish(arig.clock, task)
    assert task.cancelling() == 0


async def test_it_nests_with_asyncio_timeout(arig):
    pipeline = arig.pipeline(Timeout(1))
    with pytest.raises(TimeoutError) as raised:
        async with asyncio.timeout(0):
            await pipeline.execute(asyncio.Event().wait)
    assert type(raised.value) is TimeoutError

    async def inner():
        async with asyncio.timeout(60):
            await asyncio.Event().wait()

    with pytest.raises(TimeoutRejectedError):
        await finish(arig.clock, pipeline.execute(inner))


async def test_it_nests_with_task_groups(arig):
    pipeline = arig.pipeline(Timeout(1))
    script = arig.script(Slow(5))

    async def fan_out():
        async with asyncio.TaskGroup() as group:
            group.create_task(script.awaiting())
            group.create_task(script.awaiting())

    with pytest.raises(TimeoutRejectedError):
        await finish(arig.clock, pipeline.execute(fan_out))
    assert script.cancelled == 2

    with pytest.raises(ExceptionGroup) as raised:
        async with asyncio.TaskGroup() as group:
            group.create_task(arig.script(KeyError).awaiting())
            await pipeline.execute(asyncio.Event().wait)
    assert [type(error) for error in raised.value.exceptions] == [KeyError]


@pytest.mark.parametrize("inner", [(), (Timeout(9),)])
async def test_a_failed_task_group_does_not_spoil_a_later_deadline(arig, inner):
    script = arig.script(OSError, OSError, Slow(9))

    async def fan_out():
        async with asyncio.TaskGroup() as group:
            group.create_task(script.awaiting())

    pipeline = arig.pipeline(Timeout(1), Retry(delay=0), *inner)
    with pytest.raises(TimeoutRejectedError):
        await finish(arig.clock, pipeline.execute(fan_out))
    assert script.times == [0, 0, 0]


@pytest.mark.parametrize("days", [0, 100, 999, 20_000])
async def test_whole_milliseconds_are_exact_on_an_old_fake_clock(arig, days):
    await arig.clock.advance(f"{days}d")
    for milliseconds in range(1, 20):
        task = await arig.start(arig.pipeline(Timeout(f"{milliseconds}ms")), arig.script(Slow(1)))
        await arig.clock.advance(f"{milliseconds - 1}ms")
        assert not task.done()
        await arig.clock.advance("1ms")
        assert isinstance(task.exception(), TimeoutRejectedError)


def test_a_signal_callback_that_hangs_delays_no_other_timeout():
    entered, release = threading.Event(), threading.Event()

    def elsewhere():
        entered.wait()
        try:
            return Pipeline(Timeout("1ms")).execute_sync(lambda: current_context().signal.wait(60))
        finally:
            release.set()

    def hangs():
        current_context().signal.add_callback(lambda: entered.set() or release.wait())
        release.wait()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(elsewhere)
        Pipeline(Timeout("100ms")).execute_sync(hangs)
    assert other.result()
