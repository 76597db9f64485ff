import concurrent.futures
import contextvars
import gc
import os
import subprocess
import sys
import textwrap
import threading
import traceback

import pytest

from carpool import (
    AbortedError,
    BatcherClosedError,
    QueueFullError,
    Signal,
    ThreadBatcher,
    current_context,
    identity,
)
from carpool.resilience import Pipeline, Retry, Timeout
from carpool.testing import FakeClock


def make(run=list, **options):
    return ThreadBatcher(run, **{"max_size": 100, "max_wait": 0} | options)


def in_threads(count, work):
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def script(source):
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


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
        batcher.submit(1).add_done_callback(lambda _: results.append(batcher.load(2, timeout=10)))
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


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_drops_what_it_inherits_and_works():
    assert script("""
        import os, sys, carpool
        parent = os.getpid()
        def run(items):
            print("parent" if os.getpid() == parent else "child", items, flush=True)
            return items
        slow = carpool.ThreadBatcher(run, max_size=9, max_wait="1h")
        fast = carpool.ThreadBatcher(run, max_size=9, max_wait="1ms")
        fast.load("before")
        slow.submit("inherited")
        if os.fork() == 0:
            fast.load("loaded")
            slow.submit("at exit")
            sys.exit()
        assert os.wait()[1] == 0
    """) == ["parent ['before']", "child ['loaded']", "child ['at exit']", "parent ['inherited']"]


def test_exit_sends_what_is_waiting_even_if_the_batcher_is_gone():
    assert script("""
        import gc, carpool
        carpool.ThreadBatcher(print, max_size=9, max_wait="1h", results=False).submit("last")
        gc.collect()
    """) == ["['last']"]


def test_exit_sends_what_its_batches_submit_to_other_batchers():
    assert script("""
        import carpool
        def before(run):
            batcher = carpool.ThreadBatcher(run, max_size=9, max_wait="1h", results=False)
            return lambda items: batcher.submit(items[0])
        before(before(before(print)))(["last"])
    """) == ["['last']"]


def test_exit_does_not_wait_for_ever():
    assert script("""
        import threading, carpool
        carpool.batching._thread._EXIT_SECONDS = 0.05
        stuck = lambda items: print("sent", flush=True) or threading.Event().wait()
        carpool.ThreadBatcher(stuck, max_size=9, max_wait="1h").submit(1)
    """) == ["sent"]


def test_exit_is_clean_while_daemon_threads_are_loading():
    source = """
        import threading, carpool
        carpool.batching._thread._EXIT_SECONDS = 0.05
        busy = threading.Semaphore(0)
        def key(item):
            busy.release()
            return sum(range(10_000))
        batcher = carpool.ThreadBatcher(list, max_size=4, max_wait="1ms", key=key)
        def work():
            while True:
                batcher.submit(1)
        for _ in range(8):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(200):
            busy.acquire()
        print("done")
    """
    assert [script(source) for _ in range(5)] == [["done"]] * 5
