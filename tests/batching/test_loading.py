"""When batches leave, and what is in them."""

import asyncio
import collections
import contextlib
import contextvars
import functools
import itertools
import sys

import numpy as np
import pytest

import carpool
from carpool import Batcher, BatcherClosedError, QueueFullError, Signal, identity
from carpool.resilience import Pipeline, Timeout
from tests.batching.support import Backend, make, outcomes, turns


async def test_loads_of_one_turn_share_a_batch():
    batcher = make(backend := Backend())
    first = [batcher.load(1), batcher.load(2)]
    await asyncio.sleep(0)
    assert await asyncio.gather(*first, batcher.load(3)) == [10, 20, 30]
    assert backend.batches == [[1, 2], [3]]


async def test_filling_the_last_slot_sends_the_batch(clock):
    batcher = make(backend := Backend(), max_size=2, max_wait="1h", clock=clock)
    loads = [batcher.load(item) for item in (1, 2, 3)]
    await turns()
    assert backend.batches == [[1, 2]]
    assert [load.done() for load in loads] == [True, True, False]


async def test_the_deadline_is_the_first_items_and_never_restarts(clock):
    batcher = make(backend := Backend(), max_wait="10ms", clock=clock)
    batcher.load(1)
    await clock.advance("9ms")
    batcher.load(2)
    assert backend.batches == []
    await clock.advance("1ms")
    assert backend.batches == [[1, 2]]


async def test_a_full_batchs_timer_does_not_send_the_next(clock):
    batcher = make(backend := Backend(), max_size=2, max_wait="10ms", clock=clock)
    batcher.load(1)
    await clock.advance("5ms")
    batcher.load_many([2, 3])
    await clock.advance("9ms")
    assert backend.batches == [[1, 2]]
    await clock.advance("1ms")
    assert backend.batches == [[1, 2], [3]]


async def test_a_deadline_on_the_system_clock():
    assert await make(Backend(), max_wait="1ms").load(4) == 40


async def test_flush_sends_what_waits_for_ever():
    batcher = make(Backend(), max_wait=float("inf"))
    load = batcher.load(1)
    await turns()
    batcher.flush()
    assert await load == 10


async def test_keys_are_equal_as_a_dict_sees_them():
    batcher = make(backend := Backend(), key=identity)
    nan = float("nan")
    items = [1, 1.0, True, np.int64(1), 2**70, 2**70 + 0, -1, -2, nan, nan, float("nan")]
    await batcher.load_many(items)
    assert list(map(id, backend.batches[0])) == list(map(id, dict.fromkeys(items)))


async def test_the_first_item_stands_for_its_key():
    batcher = make(backend := Backend(), key=abs)
    assert await batcher.load_many([-1, 1, 2, -2]) == [-10, -10, 20, 20]
    assert backend.batches == [[-1, 2]]


async def test_without_a_key_items_are_separate_and_need_no_hash():
    batcher = make(backend := Backend())
    await batcher.load_many([[1], [1]])
    assert backend.batches == [[[1], [1]]]


async def test_a_key_loaded_after_its_batch_left_goes_in_the_next():
    batcher = make(backend := Backend(held=True), key=identity)
    first = batcher.load(1)
    await turns()
    second = batcher.load(1)
    backend.gate.set()
    assert await asyncio.gather(first, second) == [10, 10]
    assert backend.batches == [[1], [1]]


@pytest.mark.parametrize("kind", [list, tuple, iter, np.array, collections.deque, dict.fromkeys])
async def test_load_many_takes_any_iterable_and_spans_batches(kind):
    batcher = make(backend := Backend(), max_size=2)
    assert await batcher.load_many(kind([1, 2, 3, 4, 5])) == [10, 20, 30, 40, 50]
    assert backend.batches == [[1, 2], [3, 4], [5]]


async def test_load_many_of_nothing_runs_nothing():
    assert await make(backend := Backend()).load_many([]) == []
    assert backend.batches == []


async def test_an_iterable_that_raises_queues_nothing():
    batcher = make(Backend(), max_size=1)
    with pytest.raises(ZeroDivisionError):
        batcher.load_many(1 / item for item in (1, 0))
    with pytest.raises(TypeError, match="not iterable"):
        batcher.load_many(7)
    assert batcher.stats().loads == 0


async def test_load_many_fails_at_the_first_error_and_still_sends_the_rest(clock):
    seen = []

    def run(items):
        seen.extend(items)
        return [ValueError(item) if item == 1 else item for item in items]

    batcher = make(run, max_size=2, max_wait="1s", clock=clock)
    with pytest.raises(ValueError, match="1"):
        await batcher.load_many([1, 2, 3])
    assert batcher.stats().pending == 1
    await clock.advance("1s")
    assert (seen, batcher.stats().pending) == ([1, 2, 3], 0)
    error, value = await batcher.load_many([1, 2], return_exceptions=True)
    assert (type(error), value) == (ValueError, 2)


@pytest.mark.parametrize("scoped", [False, True])
async def test_no_bytecode_runs_for_each_item(scoped):
    batcher = make(Backend(), max_size=1000, max_wait="1h", key=identity)
    frames = []
    with Signal().scope() if scoped else contextlib.nullcontext():
        batcher.load(-1)
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
        for item in range(100):
            batcher.load(item % 50)
        batcher.load_many(range(500))
        sys.setprofile(None)
    assert frames == []
    await batcher.aclose()


async def test_a_batch_runs_in_the_context_where_the_batcher_was_made():
    tenant = contextvars.ContextVar("tenant")
    seen = []

    def run(items):
        context = carpool.current_context()
        seen.append((tenant.get(), context.attempt, context.remaining, context.signal.aborted))
        tenant.set("left behind by a batch")
        return items

    tenant.set("maker")
    with (signal := Signal()).scope():
        batcher = await Pipeline(Timeout("1h")).execute(make, run)
    signal.abort()
    await batcher.load(1)
    await batcher.load(2)
    assert seen == [("maker", 0, None, False)] * 2


async def test_a_given_context_takes_the_place_of_the_makers():
    tenant, given = contextvars.ContextVar("tenant", default=None), contextvars.Context()

    def run(items):
        carpool.current_context().signal.raise_if_aborted()
        seen = tenant.get()
        tenant.set("left behind by a batch")
        return [seen]

    tenant.set("the first request")
    batcher = make(run, context=given)
    assert await batcher.load(1) is None
    given.run(tenant.set, "everybody")
    assert [await batcher.load(2), await batcher.load(3)] == ["everybody"] * 2
    with (signal := Signal()).scope():
        batcher = make(run, context=contextvars.copy_context())
    signal.abort()
    assert await batcher.load(4) == "the first request"


async def test_a_batcher_is_named_in_its_tasks_and_errors():
    def prices(items):
        return {1: asyncio.current_task().get_name(), 2: SystemExit()} if items[0] else []

    assert make(functools.partial(prices)).name == "prices"
    assert make(Backend()).name == "Backend"
    batcher = make(prices, name="shop", key=identity, max_pending=3)
    task, *errors = await outcomes(*map(batcher.load, [1, 2, 3, 4]))
    errors += await outcomes(batcher.load(0))
    assert (task, ["'shop'" in str(error) for error in errors]) == (
        "carpool batch: shop",
        [True] * 4,
    )
    await batcher.aclose()
    with pytest.raises(BatcherClosedError, match="'shop'"):
        batcher.load(1)


async def test_a_padded_batch_weighs_its_heaviest_item_times_its_length():
    batcher = make(backend := Backend(), weight=identity, max_weight=12, padded=True)
    await batcher.load_many([1, 1, 4, 1, 2, 2, 2, 2, 3, 20, 6, 1])
    assert backend.batches == [[1, 1, 4], [1, 2, 2, 2, 2], [3], [20], [6, 1]]


async def test_padding_shrinks_when_the_heaviest_item_leaves():
    batcher = make(backend := Backend(), weight=identity, max_weight=12, padded=True)
    light, heavy = batcher.load(1), batcher.load(4)
    heavy.cancel()
    await asyncio.gather(light, batcher.load_many([2] * 5))
    assert backend.batches == [[1, 2, 2, 2, 2, 2]]


async def test_stats():
    def run(items):
        return [KeyError() if item == 3 else item for item in items]

    batcher = make(run, key=identity)
    loads = [batcher.load(item) for item in (1, 1, 2, 3, 4)]
    loads.pop().cancel()
    assert batcher.stats().pending == 4
    await outcomes(*loads)
    assert batcher.stats() == carpool.BatcherStats(
        loads=5, batches=1, items=3, deduplicated=1, cancelled=1, failed=1, pending=0
    )


async def test_weight_is_a_second_cap_and_a_heavy_item_travels_alone():
    batcher = make(backend := Backend(), weight=identity, max_weight=10)
    await batcher.load_many([4, 5, 2, 30, 0, 10, 1])
    assert backend.batches == [[4, 5], [2], [30], [0, 10], [1]]


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), "3", None, 10**400])
async def test_a_bad_weight_fails_its_own_load(weight):
    batcher = make(Backend(), weight=lambda item: weight if item else 1, max_weight=10)
    good, bad = await outcomes(batcher.load(0), batcher.load(1))
    assert good == 0
    assert isinstance(bad, ValueError)
    assert "weight must return" in str(bad)


async def test_each_partition_has_its_own_batch_timer_and_keys(clock):
    options = {"partition": lambda item: item % 2, "key": lambda item: item // 2}
    batcher = make(backend := Backend(), max_wait="10ms", clock=clock, **options)
    batcher.load(0)
    await clock.advance("4ms")
    batcher.load_many([1, 2, 3])
    await clock.advance("6ms")
    assert backend.batches == [[0, 2]]
    await clock.advance("4ms")
    assert backend.batches == [[0, 2], [1, 3]]


async def test_batches_past_max_concurrency_wait_in_order_and_keep_filling():
    batcher = make(backend := Backend(held=True), max_size=3, max_concurrency=1, key=identity)
    loads = []
    for item in (1, 2, 3, 4, 5, 2, 6):
        loads.append(batcher.load(item))
        await turns()
    backend.gate.set()
    assert await asyncio.gather(*loads) == [10, 20, 30, 40, 50, 20, 60]
    assert (backend.batches, backend.most_running) == ([[1], [2, 3, 4], [5, 6]], 1)


async def test_batchers_that_share_a_lock_take_turns():
    backend, lock = Backend(held=True), asyncio.Lock()
    loads = [make(backend, lock=lock).load(item) for item in (1, 2, 3)]
    await turns()
    backend.gate.set()
    assert await asyncio.gather(*loads) == [10, 20, 30]
    assert (backend.most_running, lock.locked()) == (1, False)


async def test_an_error_in_leaving_the_lock_reaches_the_callers():
    class Transaction:
        async def __aenter__(self):
            pass

        async def __aexit__(self, *error):
            raise OSError("commit failed")

    with pytest.raises(OSError, match="commit failed"):
        await make(Backend(), lock=Transaction()).load(1)


@pytest.mark.parametrize("results", [False, True])
@pytest.mark.parametrize(
    ("raised", "received"), [(OSError, OSError), (GeneratorExit, RuntimeError)]
)
async def test_a_lock_that_swallows_the_error_does_not_hide_it(results, raised, received):
    class Forgiving:
        async def __aenter__(self):
            pass

        async def __aexit__(self, *error):
            return True

    def write(items):
        raise raised

    with pytest.raises(received):
        await make(write, lock=Forgiving(), results=results).load(1)


async def test_max_pending_counts_running_loads_and_admits_load_many_whole():
    batcher = make(backend := Backend(held=True), max_pending=3)
    running = batcher.load_many([1, 2])
    await turns()
    with pytest.raises(QueueFullError, match="max_pending is 3"):
        await batcher.load_many([3, 4])
    with pytest.raises(QueueFullError, match="more than 3"):
        await batcher.load_many(itertools.count())
    last = batcher.load(5)
    with pytest.raises(QueueFullError):
        await batcher.load(6)
    running.cancel()
    backend.gate.set()
    assert await asyncio.gather(last, batcher.load_many([7, 8])) == [50, [70, 80]]
    assert [item for batch in backend.batches for item in batch] == [1, 2, 5, 7, 8]


async def test_aclose_sends_what_waits_and_refuses_more():
    async with make(Backend(), max_size=1, max_wait="1h", max_concurrency=1) as batcher:
        loads = [batcher.load(item) for item in (1, 2, 3)]
    assert [load.result() for load in loads] == [10, 20, 30]
    for load in (batcher.load, batcher.load_many):
        with pytest.raises(BatcherClosedError):
            load([1])
    await batcher.aclose()


async def test_aclose_with_cancel_drops_what_waits_and_awaits_what_runs():
    batcher = make(backend := Backend(held=True), max_size=2, max_wait="1h", max_concurrency=1)
    loads = [batcher.load(1), batcher.load_many([2, 3, 4]), batcher.load(5)]
    await turns()
    await batcher.aclose(cancel=True)
    assert all(load.cancelled() for load in loads)
    assert (backend.batches, backend.running, batcher.stats().pending) == ([[1, 2]], 0, 0)


@pytest.mark.parametrize("while_closing", [False, True])
async def test_async_with_cancels_when_it_is_cancelled(while_closing):
    batcher = make(backend := Backend(held=True))

    async def use():
        async with batcher:
            load = batcher.load(1)
            if not while_closing:
                await load

    task = asyncio.create_task(use())
    await turns()
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), backend.batches, backend.running) == (True, [[1]], 0)


def test_load_needs_a_running_loop():
    with pytest.raises(RuntimeError, match="ThreadBatcher"):
        make(Backend()).load(1)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("run", None, TypeError),
        *(("max_size", value, ValueError) for value in (0, -1)),
        *(("max_size", value, TypeError) for value in (1.5, "9", True, None)),
        *(("max_wait", value, ValueError) for value in (-1, "5", "soon", float("nan"))),
        ("max_wait", None, TypeError),
        *((name, 3, TypeError) for name in ("key", "weight", "partition", "default_factory")),
        *((name, "x", TypeError) for name in ("pipeline", "sizer", "clock", "lock", "results")),
        ("key", Backend.__call__, TypeError),
        ("lock", asyncio.Lock, TypeError),
        ("max_weight", 5, ValueError),
        ("max_weight", 0, ValueError),
        ("max_concurrency", 0, ValueError),
        ("max_pending", 0, ValueError),
        ("split_on", [ValueError, 3], TypeError),
        ("split_on", int, TypeError),
        *((name, 3, TypeError) for name in ("name", "context", "executor", "cancel_abandoned")),
        ("padded", 1, TypeError),
        ("padded", True, ValueError),
        *(("max_queue_time", value, ValueError) for value in (0, "soon")),
        ("max_sise", 3, TypeError),
    ],
)
def test_a_bad_option_is_named(name, value, error):
    with pytest.raises(error, match=name):
        Batcher(**{"run": list, "max_size": 1, "max_wait": 0, name: value})


def test_default_and_default_factory_exclude_each_other():
    with pytest.raises(ValueError, match="default_factory"):
        make(list, default=None, default_factory=list)


async def test_huge_options_are_no_limit():
    huge = dict.fromkeys(["max_size", "max_pending", "max_concurrency"], 10**30)
    assert await Batcher[int, int](list, max_wait=0, **huge).load_many([1, 2]) == [1, 2]
