"""A call whose clean-up fails raises that error in place of its CancelledError."""

import asyncio

import pytest

from carpool.resilience import CircuitBreaker, Fallback, Retry, Timeout, TimeoutRejectedError
from tests.resilience.helpers import finish


async def fails_to_close():
    try:
        await asyncio.Event().wait()
    finally:
        raise OSError("could not close")


async def child_fails_to_close():
    async with asyncio.TaskGroup() as group:
        group.create_task(fails_to_close())


@pytest.mark.parametrize("call", [fails_to_close, child_fails_to_close])
@pytest.mark.parametrize("inner", [(), (Timeout(9),), (Timeout(9), Retry())])
async def test_the_error_passes_every_strategy(arig, call, inner):
    breaker = CircuitBreaker(min_calls=1)
    pipeline = arig.pipeline(Fallback(value="spare"), Retry(delay=0), breaker, *inner)
    task = asyncio.create_task(pipeline.execute(call))
    await arig.clock.advance(0)
    task.cancel()
    await arig.clock.advance(0)
    assert isinstance(task.exception(), OSError | ExceptionGroup)
    assert (arig.events, breaker.state) == ([], "closed")


async def test_it_is_not_retried_when_the_deadline_passes_too(arig):
    pipeline = arig.pipeline(Retry(delay=0), Timeout(1))
    task = asyncio.create_task(pipeline.execute(fails_to_close))
    await arig.clock.advance(0)
    arig.clock.advance_sync(1)
    task.cancel()
    await arig.clock.advance(0)
    assert (type(task.exception()), task.cancelling()) == (OSError, 1)


async def test_after_a_timeouts_own_cancellation_it_is_retried(arig):
    pipeline = arig.pipeline(Retry(max_retries=1, delay=0), Timeout(1))
    with pytest.raises(TimeoutRejectedError):
        await finish(arig.clock, pipeline.execute(fails_to_close))
    assert arig.kinds() == ["timeout", "retry", "timeout", "gave_up"]


async def test_a_childs_own_timeout_is_retried(arig):
    async def child():
        async with asyncio.timeout(0):
            await asyncio.Event().wait()

    async def fan_out():
        async with asyncio.TaskGroup() as group:
            group.create_task(child())

    await arig.pipeline(Retry(delay=0)).settle(fan_out)
    assert arig.kinds() == ["retry"] * 3 + ["gave_up"]


async def test_the_clean_up_of_a_cancelled_task_can_retry(arig):
    async def caller():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return await arig.pipeline(Retry()).execute(arig.script(OSError, "ok").awaiting)

    task = asyncio.create_task(caller())
    await asyncio.sleep(0)
    task.cancel()
    assert await finish(arig.clock, task) == "ok"
