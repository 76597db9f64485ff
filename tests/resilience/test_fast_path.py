"""The fast path of common pipelines must behave as the whole chain does."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool import Signal
from carpool.resilience import CircuitBreaker, CircuitOpenError, Fallback, FastPath, Retry, Timeout
from tests.resilience.helpers import Escape, Rig, Slow, finish

MAKERS = [
    lambda: Fallback(value="spare", on=KeyError),
    lambda: Retry(max_retries=2, delay=1, jitter=False),
    lambda: CircuitBreaker(min_calls=2, failure_ratio=0.5, window=9, break_for=2),
    lambda: Timeout(2.5),
]
endings = st.sampled_from(["ok", OSError, KeyError, Escape])
steps = st.lists(endings | st.builds(Slow, st.integers(1, 3), endings), min_size=1, max_size=8)
moves = st.lists(st.sampled_from(["start", "start", "cancel", "abort", "advance"]), max_size=12)


class Outermost:
    """Does nothing, but no fast path leads past it."""

    async def run(self, call, context):
        return await call(context)


async def story(strategies, steps, moves, decorate):
    rig, callers = Rig(), []
    pipeline, script = rig.pipeline(*strategies), rig.script(*steps)
    for move in ["start", *moves]:
        if move == "start":
            with Signal().scope() as signal:
                call = (
                    pipeline(script.awaiting)() if decorate else pipeline.execute(script.awaiting)
                )
                callers.append(asyncio.create_task(call))
        elif move == "cancel":
            callers[-1].cancel()
        elif move == "abort":
            signal.abort()
        await rig.clock.advance(1 if move == "advance" else 0)
    outcomes = await finish(rig.clock, asyncio.gather(*callers, return_exceptions=True))
    attempts = [(context.attempt, repr(context.signal.reason)) for context in script.contexts]
    return repr(outcomes), script.times, attempts, rig.kinds()


@settings(max_examples=200)
@given(st.sets(st.integers(0, 3)), steps, moves, st.booleans())
def test_against_the_whole_chain(chosen, steps, moves, decorate):
    short, whole = (
        asyncio.run(story([*outer, *(MAKERS[n]() for n in sorted(chosen))], steps, moves, decorate))
        for outer in ([], [Outermost()])
    )
    assert short == whole


def test_a_strategy_sees_every_success_unless_it_opts_in(rig):
    class Counts:
        runs = 0

        async def run(self, call, context):
            self.runs += 1
            return await call(context)

    class OptsIn(Counts):
        run = Counts.run

        def fast_path(self):
            return FastPath()

    class Overrides(OptsIn):
        async def run(self, call, context):
            return await super().run(call, context)

    strategies = Counts(), OptsIn(), Overrides()
    for strategy in strategies:
        for step in "ok", OSError:
            rig.settle(rig.pipeline(strategy, Timeout(9)), rig.script(step))
    assert [strategy.runs for strategy in strategies] == [2, 1, 2]


@pytest.mark.parametrize("change", ["isolate", "fail", "reset"])
async def test_a_decorated_function_follows_a_breaker_that_is_changed_elsewhere(arig, change):
    breaker = CircuitBreaker(min_calls=4, failure_ratio=0.25)
    call = arig.pipeline(breaker, Timeout(9))(arig.script("ok").awaiting)
    other = arig.pipeline(breaker)
    for _ in range(3):
        await call()
    if change == "reset":
        breaker.reset()
        for _ in range(3):
            await call()
    if change == "isolate":
        breaker.isolate()
    else:
        await other.settle(int, "x")
    with pytest.raises(CircuitOpenError):
        await call()
