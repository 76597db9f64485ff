import asyncio
import os
import pickle
import sys
import threading
import time

import pytest

from carpool._core.clock import SYSTEM_CLOCK, _ThreadTimers
from carpool.testing import FakeClock
from tests.batching.support import turns


def loop_timers(loop):
    return [handle for handle in loop._scheduled if not handle.cancelled()]


async def test_one_loop_timer_is_armed_for_the_earliest_and_none_when_idle():
    loop = asyncio.get_running_loop()
    timers = SYSTEM_CLOCK.timers(loop)
    started = [timers.start(delay, print, None) for delay in (300, 100, 200, float("inf"))]
    (handle,) = loop_timers(loop)
    assert 50 < handle.when() - loop.time() < 150
    assert [timers.stop(timer) for timer in started * 2] == [True] * 4 + [False] * 4
    await turns()
    assert loop_timers(loop) == []


async def test_timers_that_follow_one_another_share_a_loop_timer():
    loop = asyncio.get_running_loop()
    timers = SYSTEM_CLOCK.timers(loop)
    for _ in range(50):
        timers.stop(timers.start(60, print, None))
        await asyncio.sleep(0)
    assert len(loop._scheduled) == 1


async def test_timers_never_fire_early_and_an_error_stops_no_other(loop_factory, caplog):
    timers, fired = SYSTEM_CLOCK.timers(asyncio.get_running_loop()), asyncio.Queue()
    timers.start(0, lambda _: 1 / 0, None)
    for delay in (0.004, 0.00025, 0.0031, 0):
        due = time.monotonic() + delay
        timers.start(delay, lambda due: fired.put_nowait(time.monotonic() >= due), due)
    assert [await fired.get() for _ in range(4)] == [True] * 4
    assert "ZeroDivisionError" in caplog.text


def test_blocking_code_shares_one_thread():
    threads, fired = set(), threading.Semaphore(0)
    for delay in (0.002, 0, 0.001):
        SYSTEM_CLOCK.thread_timers().start(
            delay, lambda _: (threads.add(threading.current_thread().name), fired.release()), None
        )
    assert all(fired.acquire(timeout=60) for _ in range(3))
    assert threads == {"carpool-timers"}


async def test_a_fake_clock_fires_in_order_at_exact_milliseconds():
    clock, fired = FakeClock(), []
    wheels = clock.timers(asyncio.get_running_loop()), clock.thread_timers()
    for milliseconds in (7, 3, 100, 29, 101):
        wheels[milliseconds % 2].start(
            milliseconds / 1000, lambda _: fired.append(clock.now()), None
        )
    for _ in range(10):
        await clock.advance("10ms")
    assert (fired, clock.now()) == ([0.003, 0.007, 0.029, 0.1], 0.1)


async def test_the_loop_runs_between_fake_timers():
    clock, ticks = FakeClock(), []

    async def tick():
        while True:
            future = asyncio.get_running_loop().create_future()
            clock.timers(future.get_loop()).start(1, future.set_result, None)
            await future
            ticks.append(clock.now())

    async def spin():
        while True:
            await asyncio.sleep(0)

    tasks = [asyncio.create_task(tick()), asyncio.create_task(spin())]
    await clock.advance(3.5)
    assert (ticks, [task.cancel() for task in tasks]) == ([1, 2, 3], [True, True])


async def test_a_fake_clock_advanced_on_another_thread_fires_on_the_timers_loop():
    clock, fired = FakeClock(), asyncio.Queue()
    clock.timers(asyncio.get_running_loop()).start(
        1, lambda _: fired.put_nowait(threading.get_ident()), None
    )
    await asyncio.to_thread(clock.advance_sync, 1)
    assert await fired.get() == threading.get_ident()


def test_a_blocking_wait_moves_a_fake_clock_until_its_event_is_set():
    clock, event = FakeClock(), threading.Event()
    assert (clock.wait_sync(event, 2), clock.now()) == (False, 2)
    clock.thread_timers().start(1, threading.Event.set, event)
    assert (clock.wait_sync(event, 5), clock.now()) == (True, 3)


@pytest.mark.parametrize("duration", [-1, "1", float("inf"), 1e300])
def test_a_fake_clock_refuses_what_it_cannot_advance_by(duration):
    with pytest.raises(ValueError, match="duration"):
        FakeClock().advance_sync(duration)


def test_a_timer_thread_that_fails_to_start_is_tried_again(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    timers, fired = _ThreadTimers(time.monotonic_ns), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(RuntimeError, match="new thread"):
            timers.start(0, print, None)
    assert len(timers) == 0
    timers.start(0.001, threading.Event.set, fired)
    assert fired.wait(60)


def test_the_timer_thread_wakes_however_short_the_wait():
    timers, fired = SYSTEM_CLOCK.thread_timers(), threading.Semaphore(0)
    for microseconds in range(1_000):
        timers.start(microseconds % 100 / 1e6, threading.Semaphore.release, fired)
        assert fired.acquire(timeout=60)


def test_the_timer_thread_outlives_a_callback_that_exits(caplog):
    timers, fired = SYSTEM_CLOCK.thread_timers(), threading.Event()
    timers.start(0, sys.exit, None)
    timers.start(0.001, threading.Event.set, fired)
    assert fired.wait(60)
    assert "SystemExit" in caplog.text


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_working_timers_and_none_of_its_parents():
    inherited, fired = SYSTEM_CLOCK.thread_timers(), threading.Event()
    timer = inherited.start(3600, print, None)
    if (child := os.fork()) == 0:
        own = SYSTEM_CLOCK.thread_timers()
        empty = len(own) == 0
        own.start(0.001, threading.Event.set, fired)
        os._exit(not (empty and fired.wait(60)))
    assert (inherited.stop(timer), os.waitpid(child, 0)[1]) == (True, 0)


def test_the_system_clock_pickles_as_itself():
    assert pickle.loads(pickle.dumps(SYSTEM_CLOCK)) is SYSTEM_CLOCK
