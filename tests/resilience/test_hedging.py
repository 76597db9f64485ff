import asyncio

import pytest

from carpool import AbortedError, Signal
from carpool.resilience import Fallback, Hedging, Pipeline, Retry, Timeout
from tests.resilience.helpers import Escape, Slow, finish, pause


async def race(arig, script, *inner, **options):
    pipeline = arig.pipeline(Hedging(**options), *inner)
    return await finish(arig.clock, pipeline.execute(script.awaiting))


async def test_a_quick_call_is_not_hedged(arig):
    script = arig.script(Slow(1.999))
    assert await race(arig, script) == "ok"
    assert (script.times, arig.events) == ([0], [])


async def test_the_first_success_wins_and_losers_are_aborted(arig):
    script = arig.script(Slow(9, "first"), Slow(3, "second"), Slow(9, "third"))
    assert await race(arig, script, max_hedges=2) == "second"
    assert (script.times, script.cancelled, arig.clock.now()) == ([0, 2, 4], 2, 5)
    assert [(c.attempt, c.signal.aborted) for c in script.contexts] == [
        *((0, True), (1, False), (2, True))
    ]
    assert [(e.kind, e.attempt) for e in arig.events] == [("hedge", 1), ("hedge", 2)]


async def test_each_failure_starts_a_hedge_at_once(arig):
    script = arig.script(Slow(3, OSError), Slow(1, 503), Slow(1, 200))
    assert await race(arig, script, max_hedges=3, on_result=lambda n: n == 503) == 200
    assert script.times == [0, 2, 3, 3]


async def test_when_all_fail_the_first_attempt_speaks(arig):
    with pytest.raises(KeyError):
        await race(arig, arig.script(Slow(5, KeyError), OSError))
    assert await race(arig, arig.script(Slow(5, 1), 2), on_result=bool) == 1


@pytest.mark.parametrize("kind", [KeyError, Escape, asyncio.CancelledError])
async def test_an_error_that_is_not_handled_ends_the_race(arig, kind):
    script = arig.script(Slow(9), kind)
    with pytest.raises(kind):
        await race(arig, script, max_hedges=3, on=OSError)
    assert (script.times, script.cancelled) == ([0, 2], 1)


async def test_system_exit_reaches_the_caller(arig):
    with pytest.raises(SystemExit):
        await arig.pipeline(Hedging()).execute(arig.script(SystemExit).awaiting)


async def test_an_inner_timeout_is_a_failure_of_one_attempt(arig):
    script = arig.script(Slow(9), Slow(0.5))
    assert await race(arig, script, Timeout(1)) == "ok"
    assert script.times == [0, 1]


@pytest.mark.parametrize("cancelled", [False, True])
async def test_losers_are_awaited(arig, cancelled):
    cleaned = []

    async def loser():
        try:
            await pause(arig.clock, 9)
        finally:
            try:
                await pause(arig.clock, 1)
            finally:
                cleaned.append(caller.done())

    calls = iter([loser, lambda: "ok"])
    caller = asyncio.create_task(arig.pipeline(Hedging()).execute(lambda: next(calls)()))
    await arig.clock.advance(2.5)
    if cancelled:
        caller.cancel()
    await arig.clock.advance(1)
    assert cleaned == [False]
    assert caller.cancelled() if cancelled else caller.result() == "ok"


async def test_an_abort_calls_the_race_off(arig):
    script = arig.script(Slow(9))
    with Signal().scope() as signal:
        task = await arig.start(arig.pipeline(Hedging()), script)
    signal.abort()
    with pytest.raises(AbortedError):
        await task
    assert (script.cancelled, script.contexts[0].signal.reason) == (1, signal.reason)


def test_a_blocking_call_is_refused_past_every_strategy():
    pipeline = Pipeline(Fallback(value=0), Retry(), Hedging())
    for run in (pipeline.execute_sync, pipeline.settle_sync):
        with pytest.raises(TypeError, match="Hedging"):
            run(pytest.fail)


async def test_no_hedge_follows_a_retry_after(arig):
    error = OSError()
    error.retry_after = 5
    with pytest.raises(OSError):
        await race(arig, arig.script(error, "ok"))
