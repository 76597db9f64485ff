"""Callers who give up, and the future through which they do."""

import asyncio
import contextvars
import threading

import anyio
import pytest

from carpool import AbortedError, Signal, identity
from tests.batching.support import Backend, make, outcomes, turns


async def awaiting(future):
    return await future


@pytest.mark.parametrize("left", [False, True])
async def test_cancelling_one_caller_of_a_key_leaves_the_others(left):
    batcher = make(backend := Backend(held=True), key=identity, max_wait="1h")
    tasks = [asyncio.create_task(awaiting(batcher.load(key))) for key in (1, 1, 2)]
    if left:
        batcher.flush()
    await turns()
    tasks[0].cancel()
    batcher.flush()
    backend.gate.set()
    gone, *rest = await outcomes(*tasks)
    assert (type(gone), rest, backend.batches) == (asyncio.CancelledError, [10, 20], [[1, 2]])


async def test_a_slot_that_nobody_wants_stops_counting():
    options = {"max_size": 3, "weight": identity, "max_weight": 10, "max_wait": "1h"}
    batcher = make(backend := Backend(), **options)
    kept = batcher.load(1)
    batcher.load(8).cancel()
    assert await asyncio.gather(kept, batcher.load_many([4, 3])) == [10, [40, 30]]
    assert backend.batches == [[1, 4, 3]]


async def test_an_emptied_batch_never_runs_and_its_timer_stops(clock):
    batcher = make(backend := Backend(), max_wait="10ms", clock=clock)
    batcher.load_many([1, 2]).cancel()
    assert len(clock.timers(asyncio.get_running_loop())) == 0
    await clock.advance("5ms")
    batcher.load(3)
    await clock.advance("9ms")
    assert backend.batches == []
    await clock.advance("1ms")
    assert backend.batches == [[3]]


async def test_a_batch_that_was_sent_runs_to_its_end():
    finished = []

    async def run(items):
        await turns(3)
        finished.extend(items)
        return items

    batcher = make(run, max_size=1)
    load = batcher.load(1)
    await turns(1)
    load.cancel()
    await batcher.aclose()
    assert finished == [1]


async def test_a_signal_fails_its_loads_with_its_reason():
    batcher, signal = make(backend := Backend(), key=identity), Signal()
    loads = [batcher.load(1, signal=signal), batcher.load_many([2, 3], signal=signal)]
    kept = batcher.load(2)
    signal.abort(reason := LookupError("client went away"))
    assert await outcomes(*loads, kept, batcher.load(4, signal=signal)) == [
        reason,
        reason,
        20,
        reason,
    ]
    assert (backend.batches, batcher.stats().cancelled) == ([[2]], 4)


async def test_a_signal_aborted_on_another_thread_wakes_the_caller():
    signal = Signal()
    load = make(Backend(), max_wait="1h").load(1, signal=signal)
    asyncio.get_running_loop().call_soon(threading.Thread(target=signal.abort).start)
    with pytest.raises(AbortedError):
        await load


async def test_loads_obey_the_scope_unless_given_a_signal():
    batcher = make(Backend())
    with (signal := Signal()).scope():
        scoped, own = batcher.load(1), batcher.load(2, signal=Signal())
    signal.abort()
    error, value = await outcomes(scoped, own)
    assert (type(error), value) == (AbortedError, 20)


async def test_a_long_lived_signal_keeps_no_finished_loads():
    batcher, signal = make(Backend()), Signal()
    batcher.load(1, signal=signal).cancel()
    await batcher.load(2, signal=signal)
    assert signal._callbacks == {}


async def test_a_signal_must_be_a_signal():
    with pytest.raises(TypeError, match="signal must be"):
        make(Backend()).load(1, signal=asyncio.Event())


async def test_the_future_works_with_asyncios_tools():
    load = make(Backend()).load
    assert asyncio.isfuture(one := load(1))
    assert asyncio.ensure_future(one) is one
    assert await asyncio.gather(one, one, awaiting(one), asyncio.shield(one)) == [10] * 4
    assert await asyncio.wait_for(load(2), 60) == 20
    done, _ = await asyncio.wait([load(3), load(4)])
    assert {each.result() for each in done} == {30, 40}
    assert {await each for each in asyncio.as_completed([load(5), load(6)])} == {50, 60}
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(awaiting(load(item))) for item in range(50)]
    assert [task.result() for task in tasks] == list(range(0, 500, 10))


async def test_timeouts_withdraw_the_load_but_not_through_a_shield():
    batcher = make(backend := Backend(), max_wait="1h")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(batcher.load(1), 0.001)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await batcher.load(2)
    with anyio.move_on_after(0) as scope:
        await batcher.load(3)
    assert scope.cancelled_caught
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await asyncio.shield(batcher.load(4))
    await batcher.aclose()
    assert backend.batches == [[4]]


async def test_the_cancel_message_travels():
    load = make(Backend()).load(1)
    gathered = asyncio.gather(load)
    assert (load.cancel("why"), load.cancel(), load.cancelled()) == (True, False, True)
    for future in (load, gathered):
        with pytest.raises(asyncio.CancelledError, match="why"):
            await future


async def test_a_pending_future_has_no_result_and_a_finished_one_takes_none():
    load = make(backend := Backend()).load(1)
    for method in (load.result, load.exception):
        with pytest.raises(asyncio.InvalidStateError):
            method()
    load.set_result("mine")
    with pytest.raises(asyncio.InvalidStateError):
        load.set_exception(ValueError)
    await turns()
    assert (await load, backend.batches) == ("mine", [])


async def test_callbacks_run_in_order_in_their_contexts_and_each_stands_alone():
    seen, errors, name = [], [], contextvars.ContextVar("name")
    asyncio.get_running_loop().set_exception_handler(lambda loop, details: errors.append(details))
    load = make(Backend()).load(1)
    for each in ("first", "second"):
        name.set(each)
        load.add_done_callback(lambda future: seen.append((name.get(), future.result())))
        load.add_done_callback(lambda future: 1 / 0)
        load.add_done_callback(seen.append)
    assert load.remove_done_callback(seen.append) == 2
    await load
    load.add_done_callback(lambda future: seen.append("late"))
    assert seen == [("first", 10), ("second", 10)]
    await turns()
    assert (seen[-1], len(errors)) == ("late", 2)


async def test_a_woken_caller_may_cancel_one_that_is_about_to_be_woken():
    async def caller(item):
        result = await batcher.load(item)
        if item == 0:
            tasks[15].cancel()
        return result

    batcher = make(Backend())
    tasks = [asyncio.create_task(caller(item)) for item in range(20)]
    results = await outcomes(*tasks)
    assert isinstance(results.pop(15), asyncio.CancelledError)
    assert results == [item * 10 for item in range(20) if item != 15]
