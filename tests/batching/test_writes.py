"""`put`, `on_error` and `results=False`: every item is stored, or somebody is told."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter

import numpy as np
import pytest

from carpool import (
    AbortedError,
    Batcher,
    BatcherClosedError,
    BatchResultError,
    QueueTimeoutError,
    Signal,
    ThreadBatcher,
    TimeoutRejectedError,
)
from carpool.batching import _endings
from carpool.resilience import Pipeline, Retry, Timeout
from tests.batching.either import Held, either, until
from tests.batching.support import outcomes, turns


class Told(list):
    def __call__(self, items, error):
        self.append((items, type(error)))

    @property
    def items(self):
        return sorted(item for items, _ in self for item in items)


def fail(items):
    raise OSError("disk full")


def logged(caplog):
    lines = [record.getMessage() for record in caplog.records]
    caplog.clear()
    return lines


@either
@pytest.mark.parametrize("results", [False, True])
async def test_items_are_stored_by_the_close(kind, results):
    stored, told = [], Told()
    async with kind(stored.extend, max_wait="1h", results=results, on_error=told) as batcher:
        for item in range(5):
            await batcher.put(item)
        assert (stored, batcher.stats().pending) == ([], 5)
    assert (stored, told) == ([0, 1, 2, 3, 4], [])
    with pytest.raises(BatcherClosedError):
        await batcher.put(5)
    async with batcher:
        await batcher.put(6)
    assert stored[5:] == [6]


@either
async def test_a_put_waits_for_room(kind):
    held = Held(kind)
    async with kind(held.run, max_pending=2, max_wait="1h") as batcher:
        await outcomes(batcher.put(0), batcher.put(1))
        waiting = [asyncio.ensure_future(batcher.put(item)) for item in range(2, 9)]
        await until(lambda: held.batches)
        assert not any(each.done() for each in waiting)
        held.gate.set()
        await asyncio.gather(*waiting)
    assert sorted(item for batch in held.batches for item in batch) == list(range(9))
    assert max(map(len, held.batches)) <= 2


async def test_puts_are_bounded_by_default_and_a_cancelled_one_passes_its_turn_on():
    batcher = Batcher((held := Held(Batcher)).run)
    for item in range(10_000):
        await batcher.put(item)
    first, second = (asyncio.create_task(batcher.put(item)) for item in "ab")
    await turns()
    assert (first.done(), batcher.stats().pending) == (False, 10_000)
    first.cancel()
    held.gate.set()
    await second
    await batcher.aclose()
    assert held.batches[-1] == ["b"]


async def test_one_fast_producer_does_not_starve_another():
    async def produce(name):
        for _ in range(20):
            await batcher.put(name)

    async with Batcher((stored := []).extend, max_pending=4) as batcher:
        await asyncio.gather(produce("a"), produce("b"))
    assert set(stored[:12]) == {"a", "b"}


@either
async def test_a_put_obeys_no_signal(kind):
    async with kind((stored := []).extend, max_wait="1h") as batcher:
        with (signal := Signal()).scope():
            await batcher.put(1)
            signal.abort()
            await batcher.put(2)
    assert stored == [1, 2]


@either
@pytest.mark.parametrize(
    ("run", "options", "expected"),
    [
        (fail, {}, [([0, 1, 2], OSError)]),
        (lambda _: [None, KeyError(), 5], {"results": False}, [([1], KeyError)]),
        (lambda _: [1], {}, [([0, 1, 2], BatchResultError)]),
        (
            lambda items: 1 in items and fail(0),
            {"results": False, "split_on": OSError},
            [([1], OSError)],
        ),
        (fail, {"key": lambda _: 0}, [([0, 1, 2], OSError)]),
        (
            lambda items: (item for item in items),
            {"results": False},
            [([0, 1, 2], BatchResultError)],
        ),
    ],
)
async def test_on_error_gets_what_was_not_stored(kind, run, options, expected):
    async with kind(run, max_wait="1h", on_error=(told := Told()), **options) as batcher:
        for item in range(3):
            await batcher.put(item)
    assert told == expected
    assert batcher.stats().failed == len(told.items)


@either
async def test_on_error_gets_what_was_shed(kind):
    held, told = Held(kind), Told()
    options = {"max_size": 1, "max_concurrency": 1, "max_queue_time": "200ms"}
    async with kind(held.run, on_error=told, **options) as batcher:
        await batcher.put(0)
        await batcher.put(1)
        await until(lambda: 1 in told.items)
        held.gate.set()
    assert told[-1] == ([1], QueueTimeoutError)


@either
async def test_a_close_that_times_out_tells_of_all_that_is_left(kind):
    held, told = Held(kind), Told()
    batcher = kind(held.run, max_size=2, max_wait="1h", max_concurrency=1, on_error=told)
    for item in range(3):
        await batcher.put(item)
    load = batcher.load(3)
    await until(lambda: held.batches)
    await batcher.aclose(timeout="10ms")
    assert (told.items, batcher.stats().pending) == ([0, 1, 2], 0)
    with pytest.raises(BatcherClosedError, match=r"could not send this item before a?close"):
        await load
    held.gate.set()
    async with batcher:
        await batcher.put(4)
    assert held.batches == [[0, 1], [4]]


async def test_a_cancelling_close_awaits_an_async_on_error():
    async def on_error(items, error):
        await turns()
        told(items, error)

    told = Told()
    batcher = Batcher(Held(Batcher).run, max_size=2, max_wait="1h", on_error=on_error)
    for item in range(3):
        await batcher.put(item)
    await turns()
    await batcher.aclose(cancel=True)
    assert (told.items, {kind for _, kind in told}) == ([0, 1, 2], {AbortedError})


@either
@pytest.mark.parametrize("on_error", [None, lambda items, error: 1 / 0])
async def test_the_log_is_told_if_nobody_else_is(kind, on_error, caplog):
    async with kind(fail, max_wait="1h", on_error=on_error) as batcher:
        await outcomes(*map(batcher.put, ["secret", "items"]))
    lines = logged(caplog)
    assert len(lines) == (2 if on_error else 1)
    assert (
        lines[-1] == "the batcher 'fail' did not store 2 items that were put: OSError('disk full')"
    )


@either
async def test_on_error_has_the_carried_variables(kind):
    tenant, seen = contextvars.ContextVar("tenant"), {}

    def on_error(items, error):
        seen[tenant.get()] = items

    async with kind(fail, carry=[tenant], on_error=on_error, max_wait="1h") as batcher:
        for item, name in enumerate("aba"):
            tenant.set(name)
            await batcher.put(item)
    assert seen == {"a": [0, 2], "b": [1]}


async def test_batches_and_on_error_can_put_in_a_full_batcher():
    async def run(items):
        for item in items:
            if item == "fails":
                raise OSError
            stored.append(item)
            if item == "first":
                await other.put("there")

    async def back(items):
        await batcher.put("back")

    async def on_error(items, error):
        await batcher.put("again")

    stored, other = [], Batcher(back, max_pending=1)
    batcher = Batcher(run, max_pending=1, on_error=on_error)
    await other.put("early")
    await batcher.put("first")
    await batcher.put("fails")
    await until(lambda: len(stored) == 4)
    assert sorted(stored) == ["again", "back", "back", "first"]


@either
async def test_a_bad_item_is_refused_to_the_caller(kind):
    async with kind(list, key=itemgetter("id"), on_error=(told := Told())) as batcher:
        with pytest.raises(KeyError):
            await batcher.put({})
    assert (told, batcher.stats().loads) == ([], 0)


def test_on_error_is_checked_at_once():
    async def later(items, error):
        pass

    for on_error in [5, lambda error: None, later]:
        with pytest.raises(TypeError, match="on_error must be"):
            ThreadBatcher(list, on_error=on_error)


ERROR = ConnectionError()


@either
@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        ([7, ERROR], [None, ERROR]),
        ((None, ERROR), [None, ERROR]),
        (np.array([None, ERROR]), [None, ERROR]),
        ({"b": ERROR}, [None, ERROR]),
        ({"unknown": ERROR}, [ERROR, ERROR]),
        ([ERROR], [ERROR, ERROR]),
        (ERROR, [ERROR, ERROR]),
        *((fine, [None, None]) for fine in (2, "OK", [1, 2, 3], ([1], [2]), {"count": 2})),
    ],
)
async def test_a_write_hears_of_an_error_that_is_returned(kind, returned, expected):
    async with kind(lambda _: returned, results=False, key=str) as batcher:
        assert await batcher.load_many("ab", return_exceptions=True) == expected


async def test_a_write_may_return_its_cursor():
    db = sqlite3.connect(":memory:")
    db.execute("CREATE TABLE t (n)")
    batcher = Batcher(functools.partial(db.executemany, "INSERT INTO t VALUES (?)"), results=False)
    assert await batcher.load([1]) is None
    db.close()


def lazy(items):
    yield from items


async def lazier(items):
    yield items


async def store(item):
    pass


@either
@pytest.mark.parametrize("options", [{}, {"pipeline": Pipeline(Retry())}, {"max_queue_time": 99}])
async def test_work_that_was_never_run_is_not_reported_as_stored(kind, options):
    for run in lazy, lazier, functools.partial(lazy):
        with pytest.raises(TypeError, match="generator function"):
            kind(run, results=False, **options)
    for run in lambda i: lazy(i), lambda i: map(print, i), lambda i: list(map(store, i)):
        async with kind(run, results=False, **options) as batcher:
            with pytest.raises(BatchResultError, match="has not been run"):
                await batcher.load(1)


@either
@pytest.mark.parametrize("how", ["load", "put"])
async def test_only_equal_writes_are_merged_and_the_last_stays_last(kind, how):
    writes = [("k", 1), ("k", 1), ("k", 2), ("k", 1), ("a", np.ones(2)), ("a", np.ones(2))]
    options = {"key": itemgetter(0), "max_wait": "1h", "results": how == "put"}
    async with kind((stored := []).extend, **options) as batcher:
        for write in writes:
            queued = getattr(batcher, how)([*write])
            if how == "put":
                await queued
    assert (stored[:3], len(stored)) == ([["k", 1], ["k", 2], ["k", 1]], 5)


def test_a_submit_that_an_outer_timeout_drops_is_logged(caplog, clock):
    def request():
        batcher.submit(1)
        clock.advance_sync("2s")

    with ThreadBatcher(list, max_wait="1h") as batcher, contextlib.suppress(TimeoutRejectedError):
        Pipeline(Timeout("1s"), clock=clock).execute_sync(request)
    assert logged(caplog) == ["a load's exception was never retrieved, in list"]


@pytest.mark.parametrize("max_wait", ["auto", 0, "1h"])
@pytest.mark.parametrize("delay", [0, 5])
def test_what_nobody_awaits_is_sent_when_the_loop_ends(loop_factory, max_wait, delay):
    async def first(items):
        await asyncio.sleep(0.002)
        for item in items:
            await second.put(item)

    async def main():
        batcher.load(0)
        await batcher.put(1)
        batcher.load_many([2, 3, 4])
        await turns(delay)

    batcher = Batcher(first, max_wait=max_wait, max_size=2, max_concurrency=1, results=False)
    with ThreadPoolExecutor(1) as pool:
        second = Batcher((stored := []).extend, max_wait="1h", executor=pool)
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            runner.run(main())
    assert stored == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("max_wait", [0, "1h"])
def test_what_a_loops_end_cuts_off_is_told_and_counted(loop_factory, max_wait, caplog, monkeypatch):
    async def main():
        await batcher.put(0)
        await batcher.put(1)
        batcher.load_many([2, 3, 4])

    monkeypatch.setattr(_endings, "GRACE_SECONDS", 0.05)
    options = {"max_wait": max_wait, "max_size": 9, "name": "stuck"}
    batcher = Batcher(Held(Batcher).run, on_error=(told := Told()), **options)
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        runner.run(main())
    assert (told.items, batcher.stats().failed, batcher.stats().pending) == ([0, 1], 5, 0)
    (line,) = logged(caplog)
    assert " 3 items before its event loop ended" in line


@pytest.mark.parametrize("notice", ["stats", "collector", "another loop"])
def test_a_loop_that_is_just_closed_loses_nothing_in_silence(loop_factory, notice, caplog):
    async def on_error(items, error):
        await asyncio.sleep(0)
        told(items, error)

    async def main():
        batcher.load(0)
        await batcher.put(1)

    async def look():
        batcher.stats()
        await until(lambda: told)

    told, batcher = Told(), Batcher(list, max_wait="1h", on_error=on_error)
    loop = loop_factory()
    loop.run_until_complete(main())
    loop.close()
    del loop
    if notice == "another loop":
        asyncio.run(look())
    else:
        batcher.stats() if notice == "stats" else gc.collect()
    assert (told, batcher.stats().failed) == ([([1], BatcherClosedError)], 2)
    assert "could not send 1 items before its event loop was closed" in logged(caplog)[0]
