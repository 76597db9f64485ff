import concurrent.futures
import contextvars
import gc
import sqlite3
import sys
import threading
import traceback

import pytest

from carpool import (
    AbortedError,
    BatcherClosedError,
    QueueFullError,
    QueueTimeoutError,
    Signal,
    ThreadBatcher,
    current_context,
    identity,
)
from carpool.resilience import Pipeline, Retry, Timeout
from carpool.testing import FakeClock, inline


def make(run=list, **options):
    return ThreadBatcher(run, **{"max_size": 100, "max_wait": 0} | options)


def in_threads(count, work):
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


@pytest.mark.parametrize("max_wait", [0, "1ms"])
@pytest.mark.parametrize("places", [None, 3])
def test_32_threads_get_their_own_answers(max_wait, places):
    batches, workers = [], set()

    def run(items):
        batches.append(items)
        workers.add(threading.current_thread())
        return [-item for item in items]

    def work(number):
        for item in range(number * 1000, number * 1000 + 100, 4):
            assert batcher.load(item) == -item
            assert batcher.submit(item + 1).result() == -item - 1
            assert batcher.load_many([item + 2, item + 3]) == [-item - 2, -item - 3]
            batcher.submit(-1 - item).cancel()
        return threading.current_thread()

    with make(run, max_size=16, max_wait=max_wait, max_concurrency=places) as batcher:
        callers = in_threads(32, work)
    sent = [item for batch in batches for item in batch]
    assert len(set(sent)) == len(sent) == batcher.stats().items
    assert sum(item >= 0 for item in sent) == 3200
    assert max(map(len, batches)) <= 16
    assert len(workers) <= (places or 1)
    assert not workers & set(callers)
    assert not any(worker.is_alive() for worker in workers)
    assert batcher.stats().pending == 0


def test_the_deadline_goes_by_the_clock():
    clock = FakeClock()
    with make(max_wait="10ms", clock=clock, key=identity) as batcher:
        futures = [batcher.submit(1), batcher.submit(1)]
        clock.advance_sync("9ms")
        assert batcher.stats().batches == 0
        clock.advance_sync("1ms")
        assert [future.result() for future in futures] == [1, 1]
        assert batcher.stats().deduplicated == 1


def test_load_many_without_a_wait_is_one_batch():
    with make(lambda items: [len(items)] * len(items)) as batcher:
        assert batcher.load_many(range(5)) == [5] * 5


def test_each_way_of_giving_up_frees_the_slot():
    batches = []
    with make(batches.append, results=False, max_wait="1h") as batcher:
        with pytest.raises(TimeoutError, match=r"0\.001 s"):
            batcher.load(1, timeout="1ms")
        with pytest.raises(TimeoutError):
            Pipeline(Timeout("1ms")).execute_sync(batcher.load_many, [2, 3])
        aborted = batcher.submit(4, signal=(signal := Signal()))
        signal.abort()
        assert isinstance(aborted.exception(), AbortedError)
        cancelled = batcher.submit(5)
        assert cancelled.cancel()
        assert concurrent.futures.wait([cancelled]).done == {cancelled}
        with pytest.raises(concurrent.futures.CancelledError):
            cancelled.result()
        with pytest.raises(ValueError, match="timeout"):
            batcher.load(6, timeout="soon")
        batcher.submit(7)
    assert batches == [[7]]


def test_max_pending_and_close():
    batcher = make(max_wait="1h", max_pending=1)
    waiting = batcher.submit(1)
    with pytest.raises(QueueFullError):
        batcher.load(2)
    batcher.close()
    assert waiting.result(0) == 1
    with pytest.raises(BatcherClosedError):
        batcher.submit(3)
    batcher.close()


def test_a_batch_has_a_pipeline_and_a_lock_but_not_its_callers_context():
    tenant, lock, seen = contextvars.ContextVar("tenant", default=None), threading.Lock(), []

    def run(items):
        seen.append((tenant.get(), current_context().attempt, lock.locked()))
        return items if len(seen) > 1 else 1 / 0

    with make(run, pipeline=Pipeline(Retry(delay=0)), lock=lock) as batcher:
        contextvars.copy_context().run(lambda: (tenant.set("caller"), batcher.load(1)))
    assert seen == [(None, 0, True), (None, 1, True)]


@pytest.mark.parametrize(("raised", "received"), [(OSError, OSError), (SystemExit, AbortedError)])
def test_a_failed_batch_answers_everyone_and_its_thread_goes_on(raised, received):
    def run(items):
        if len(items) > 1:
            raise raised
        return items

    with make(run, max_size=5, max_wait="1h") as batcher:
        depths = set()
        for future in [batcher.submit(item) for item in range(5)]:
            with pytest.raises(received) as caught:
                future.result()
            depths.add(len(traceback.extract_tb(caught.value.__traceback__)))
        last = batcher.submit(9)
    assert (len(depths), last.result()) == (1, 9)


def test_splitting():
    with make(lambda items: [1 / item for item in items], split_on=ZeroDivisionError) as batcher:
        one, error, half = batcher.load_many([1, 0, 2], return_exceptions=True)
    assert (one, type(error), half) == (1, ZeroDivisionError, 0.5)


@pytest.mark.parametrize("locked", [False, True])
def test_a_batch_may_load_from_its_own_batcher(locked):
    def run(numbers):
        return [n and 1 + batcher.load(n - 1) for n in numbers]

    with make(run, max_size=2, lock=threading.Lock() if locked else None) as batcher:
        assert in_threads(8, lambda n: [batcher.load(n) for _ in range(5)]) == [
            [n] * 5 for n in range(8)
        ]


def test_a_futures_callback_may_load():
    results = []
    with make(max_size=2, max_wait="1h") as batcher:
        batcher.submit(1).add_done_callback(lambda _: results.extend(batcher.load_many([3, 4])))
        batcher.submit(2)
    assert results == [3, 4]


def test_the_callback_of_an_aborted_batch_may_load():
    results = []
    with make(lambda items: sys.exit() if 1 in items else items, max_wait="1h") as batcher:
        aborted = batcher.submit(1)
        aborted.add_done_callback(lambda _: results.append(batcher.load(2, timeout=10)))
    assert isinstance(aborted.exception(), AbortedError)
    assert results == [2]


def test_an_unused_batcher_is_freed_with_its_thread():
    worker = make(lambda items: [threading.current_thread()]).load(1)
    for _ in range(600):
        gc.collect()
        worker.join(0.1)
        if not worker.is_alive():
            break
    assert not worker.is_alive()


def test_async_options_are_refused():
    async def run(items):
        return items

    class Client:
        __call__ = staticmethod(run)

    for each in (run, Client()):
        with pytest.raises(TypeError, match="run must be a plain function"):
            make(each)
    with pytest.raises(TypeError, match="lock must be"):
        make(lock=object())


class Held:
    """A bulk function that says when it has begun, and then waits to be let go."""

    def __init__(self):
        self.batches, self.begun, self.gate = [], threading.Semaphore(0), threading.Event()

    def __call__(self, items):
        self.batches.append(items)
        self.signal = current_context().signal
        self.begun.release()
        assert self.gate.wait(60)
        return items


def test_an_item_can_leave_while_its_batch_waits_for_the_lock():
    class Lock:
        def __enter__(self):
            held.begun.release()
            held.gate.wait(60)

        def __exit__(self, *error):
            pass

    batches, held = [], Held()
    with make(batches.append, results=False, max_size=2, max_wait="1h", lock=Lock()) as batcher:
        gone, _ = batcher.submit("a"), batcher.submit("b")
        held.begun.acquire()
        gone.cancel()
        held.gate.set()
    assert batches == [["b"]]


@pytest.mark.parametrize("cancel_abandoned", [False, True])
def test_an_abandoned_batchs_signal_aborts_if_that_was_asked_for(cancel_abandoned):
    options = {"max_size": 2, "max_wait": "1h", "cancel_abandoned": cancel_abandoned}
    with make(held := Held(), **options) as batcher:
        futures = [batcher.submit(1), batcher.submit(2)]
        held.begun.acquire()
        aborted = [(future.cancel(), held.signal.aborted)[1] for future in futures]
        held.gate.set()
    assert aborted == [False, cancel_abandoned]


def test_stale_and_timed_out_loads_are_never_sent():
    clock = FakeClock()
    with make(held := Held(), max_queue_time="1s", clock=clock) as batcher:
        running = batcher.submit(1)
        held.begun.acquire()
        stale, impatient = batcher.submit(2), batcher.submit(3, timeout="10ms")
        clock.advance_sync("600ms")
        fresh = batcher.submit(4)
        clock.advance_sync("400ms")
        held.gate.set()
    assert (running.result(), fresh.result(), held.batches) == (1, 4, [[1], [4]])
    assert type(stale.exception()) is QueueTimeoutError
    assert "within 0.01 s" in str(impatient.exception())


def test_a_future_is_one_of_concurrent_futures():
    with make(lambda items: [item or OSError() for item in items], max_wait="1h") as batcher:
        good, bad = batcher.submit(1), batcher.submit(0)
        with pytest.raises(TimeoutError):
            good.result(0.001)
        assert (good.done(), good.running(), good.cancelled()) == (False, False, False)
        batcher.flush()
        assert set(concurrent.futures.as_completed([good, bad], 60)) == {good, bad}
    assert (good.result(), type(bad.exception()), good.cancel()) == (1, OSError, False)


def test_an_error_that_nobody_reads_is_logged(caplog):
    with make(lambda items: [OSError(item) for item in items], name="audit") as batcher:
        batcher.submit("lost")
        batcher.submit("read").exception()
    gc.collect()
    (record,) = caplog.records
    assert (record.exc_info[1].args, record.getMessage()[-8:]) == (("lost",), "in audit")
    caplog.clear()


@pytest.mark.parametrize("lock", [None, threading.Lock()])
def test_inline_batches_see_their_callers_uncommitted_rows(lock):
    def exist(ids):
        assert len(ids) <= 2
        query = "SELECT count(*) FROM users WHERE id = ?"
        found = [database.execute(query, [id]).fetchone() == (1,) for id in ids]
        return [
            batcher.load(-id) if id < 0 else known for id, known in zip(ids, found, strict=True)
        ]

    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE users AS SELECT 1 AS id")
    with make(exist, max_size=2, max_wait="1h", lock=lock) as batcher:
        with inline():
            assert batcher.load_many([1, 2, -1]) == [True, False, True]
            assert batcher.submit(1).result(0) is True
        assert batcher.stats().items == 5
        elsewhere = batcher.submit(1)
    assert isinstance(elsewhere.exception(), sqlite3.ProgrammingError)
    database.close()
