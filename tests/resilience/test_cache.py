import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool import AbortedError, Signal
from carpool.resilience import Cache, Failure, Fallback, Pipeline, Success, Timeout
from tests.resilience.helpers import Slow
from tests.servers import wait_until


def test_a_result_is_used_for_its_ttl_and_an_error_never(rig):
    pipeline, script = rig.pipeline(Cache(10)), rig.script(OSError, None, 2)
    assert isinstance(rig.settle(pipeline, script), Failure)
    answers = []
    for gap in 0, 9.9, 0.1:
        rig.clock.advance_sync(gap)
        answers.append(rig.execute(pipeline, script))
    assert answers == [None, None, 2]
    assert rig.kinds() == ["cache_miss", "cache_miss", "cache_hit", "cache_miss"]


def test_the_key_is_the_function_and_its_arguments():
    cache = Cache("1h")
    pipeline = Pipeline(cache)
    first = pipeline.execute_sync(dict, a=1, b=2)
    assert pipeline.execute_sync(dict, b=2, a=1) is first
    assert pipeline.execute_sync(dict, a=2, b=1) == {"a": 2, "b": 1}
    assert [pipeline.execute_sync(fn, "7") for fn in (int, str)] == [7, "7"]
    cache.clear()
    assert pipeline.execute_sync(dict, a=1, b=2) is not first


def test_unhashable_arguments_need_a_key(rig):
    script = rig.script(1, 2)
    with pytest.raises(TypeError, match=r"unhashable.*key="):
        rig.execute(rig.pipeline(Fallback(value=0), Cache(9)), script, [])
    pipeline = rig.pipeline(Cache(9, key=len))
    assert [rig.execute(pipeline, script, each) for each in ([7], [8], [])] == [1, 1, 2]


def test_the_least_recently_used_result_makes_room(rig):
    cache, script = Cache(9, max_size=2), rig.script(*range(9))
    assert [rig.execute(rig.pipeline(cache), script, key) for key in "abacab"] == [0, 1, 0, 2, 0, 3]
    assert (len(cache._state.entries), cache._state.flights) == (2, {})


def test_a_stale_result_stands_in_for_a_failure_for_a_while(rig):
    pipeline, script = rig.pipeline(Cache(10, stale_on_error=5)), rig.script("old", OSError)
    rig.execute(pipeline, script)
    rig.clock.advance_sync(14)
    assert (rig.execute(pipeline, script), rig.kinds()[-1]) == ("old", "cache_stale")
    with Signal().scope() as signal, pytest.raises(AbortedError):
        script.steps = [lambda: signal.abort() or signal.reason]
        rig.execute(pipeline, script)
    rig.clock.advance_sync(1)
    script.steps = [OSError]
    assert isinstance(rig.settle(pipeline, script), Failure)


@pytest.mark.parametrize("ending", ["ok", OSError()])
async def test_callers_who_overlap_share_one_call(arig, ending):
    pipeline, script = arig.pipeline(Cache(0)), arig.script(Slow(1, ending))
    tasks = [await arig.start(pipeline, script) for _ in range(3)]
    await arig.clock.advance(1)
    assert await asyncio.gather(*tasks, return_exceptions=True) == [ending] * 3
    assert script.times == [0]


def test_threads_share_one_call():
    cache, calls, release = Cache(0), [], threading.Event()

    @Pipeline(cache)
    def fetch():
        calls.append(release.wait())
        return "ok"

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(fetch) for _ in range(4)]
        flights = cache._state.flights
        wait_until(lambda: [len(f.waiters) for f in list(flights.values())] == [4], "all four")
        release.set()
    assert ([future.result() for future in futures], calls) == (["ok"] * 4, [True])


@pytest.mark.parametrize(("leaver", "times"), [(0, [0, 0]), (1, [0])])
async def test_one_callers_cancellation_does_not_reach_the_others(arig, leaver, times):
    pipeline, script = arig.pipeline(Cache(9)), arig.script(Slow(1))
    tasks = [await arig.start(pipeline, script) for _ in range(4)]
    tasks.pop(leaver).cancel()
    await arig.clock.advance(1)
    assert ([task.result() for task in tasks], script.times) == (["ok"] * 3, times)


async def test_nor_does_its_deadline(arig):
    cache, script = Cache(9), arig.script(Slow(2))
    hurried = await arig.start(arig.pipeline(Timeout(1), cache), script)
    patient = asyncio.create_task(arig.pipeline(cache).settle(script.awaiting))
    await arig.clock.advance(3)
    assert (isinstance(hurried.exception(), TimeoutError), patient.result()) == (
        True,
        Success("ok"),
    )


def test_equal_arguments_of_different_types_have_their_own_results():
    shown = Pipeline(Cache(9))(lambda value: repr(value))
    assert [shown(each) for each in (1, 1.0, True)] == ["1", "1.0", "True"]
    assert [shown(value=each) for each in (1, 1.0, True)] == ["1", "1.0", "True"]


async def test_a_call_that_calls_itself_with_the_same_key_does_not_wait_for_itself():
    pipeline = Pipeline(Timeout(60), Cache(9, key=lambda url, token: url))

    @pipeline
    def blocking(url, token):
        return token if token == "fresh" else blocking(url, "fresh")

    @pipeline
    async def awaiting(url, token):
        return token if token == "fresh" else await asyncio.create_task(awaiting(url, "fresh"))

    assert (blocking("/a", "old"), await awaiting("/a", "old")) == ("fresh", "fresh")
