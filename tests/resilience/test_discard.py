"""Every result reaches either the caller or `on_discard`, and only once."""

import asyncio

import pytest

from carpool import AbortedError, Signal, current_context
from carpool.resilience import Fallback, Hedging, Retry
from tests.resilience.helpers import Slow, finish


def test_retry_discards_before_it_waits_and_keeps_the_last(rig):
    gone = []
    retry = Retry(
        max_retries=2,
        jitter=False,
        on_result=bool,
        on_discard=lambda result: gone.append((result, rig.clock.now())),
    )
    assert rig.execute(rig.pipeline(retry), rig.script(1, 2, 3)) == 3
    assert gone == [(1, 0), (2, 0.1)]


async def test_a_discarded_result_is_not_returned_after_a_late_wake_up(arig):
    gone = []
    retry = Retry(max_elapsed=1, on_result=bool, on_discard=gone.append)
    task = await arig.start(arig.pipeline(retry), arig.script(1, 2))
    arig.clock.advance_sync(2)
    assert (await task, gone) == (2, [1])


@pytest.mark.parametrize(
    ("action", "answer", "discarded"), [(lambda _: 9, 9, [1]), (lambda o: o.value, 1, [])]
)
def test_fallback_discards_what_it_replaces(rig, action, answer, discarded):
    gone = []
    pipeline = rig.pipeline(Fallback(action=action, on_result=bool, on_discard=gone.append))
    assert (rig.execute(pipeline, rig.script(1)), gone) == (answer, discarded)


@pytest.mark.parametrize("make", [Retry, lambda **options: Fallback(value=0, **options)])
def test_an_abort_or_a_failing_predicate_discards_too(rig, make):
    gone = []
    with Signal().scope() as signal, pytest.raises(AbortedError):
        pipeline = rig.pipeline(make(on_result=bool, on_discard=gone.append))
        rig.execute(pipeline, rig.script(lambda: signal.abort() or 1))
    with pytest.raises(TypeError):
        rig.execute(rig.pipeline(make(on_result=len, on_discard=gone.append)), rig.script(2))
    assert gone == [1, 2]


@pytest.mark.parametrize(
    ("steps", "answer", "discarded"),
    [
        ((1, Slow(1, 0)), 0, [1]),
        ((Slow(5, 1), 2), 1, [2]),
        ((Slow(3, 0), Slow(1, None)), 0, []),
        ((Slow(5, 1), OSError), 1, []),
    ],
)
async def test_hedging_discards_the_losers(arig, steps, answer, discarded):
    gone = []

    async def close(result):
        await asyncio.sleep(0)
        gone.append(result)

    pipeline = arig.pipeline(Hedging(on_result=bool, on_discard=close))
    result = await finish(arig.clock, pipeline.execute(arig.script(*steps).awaiting))
    assert (result, gone) == (answer, discarded)


@pytest.mark.parametrize("turns", range(12))
async def test_hedging_discards_the_winner_too_if_the_caller_has_left(arig, turns):
    made, gone = [], []

    async def fetch():
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        made.append(object())
        return made[-1]

    pipeline = arig.pipeline(Hedging(delay=0, max_hedges=2, on_discard=gone.append))
    task = asyncio.create_task(pipeline.execute(fetch))
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    seen = [] if task.cancelled() else [task.result()]
    assert sorted(map(id, gone + seen)) == sorted(map(id, made))


def test_the_function_can_ask_for_its_results_and_an_error_is_only_logged(rig, caplog):
    gone = []
    script = rig.script(lambda: current_context().on_discard(gone.append) or 1, 0)
    assert rig.execute(rig.pipeline(Retry(on_result=bool, on_discard=len)), script) == 0
    assert (gone, [record.exc_info[0] for record in caplog.records]) == ([1], [TypeError])


async def test_hedging_releases_a_failure_before_it_waits_for_the_hedge(arig):
    gone = []
    pipeline = arig.pipeline(Hedging(on_result=bool, on_discard=gone.append))
    task = await arig.start(pipeline, arig.script(1, Slow(9, 2)))
    assert gone == [1]
    assert (await finish(arig.clock, task), gone) == (2, [1])
