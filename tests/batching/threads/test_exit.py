"""A `ThreadBatcher` when its process forks or ends."""

import pytest

from tests.batching.support import script


@pytest.mark.posix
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
        import logging, sys, threading, carpool
        logging.basicConfig(stream=sys.stdout, format="%(message).60s")
        carpool.batching._thread._EXIT_SECONDS = 0.5
        stuck = lambda items: print("sent", flush=True) or threading.Event().wait()
        carpool.ThreadBatcher(stuck, max_size=9, max_wait="1h").submit(1)
    """) == ["sent", "the batcher '<lambda>' had no answer for 1 items before exit"]


def test_exit_is_clean_while_daemon_threads_are_loading():
    source = """
        import logging, threading, carpool
        logging.getLogger("carpool").addFilter(lambda record: "before %s" not in record.msg)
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


def test_what_cannot_be_sent_before_exit_is_counted_and_its_futures_fail():
    assert script("""
        import logging, sys, threading, carpool
        logging.basicConfig(stream=sys.stdout, format="%(message).58s")
        carpool.batching._thread._EXIT_SECONDS = 0.05
        stuck = threading.Event()
        def save(items):
            if items[0] == 30:
                stuck.set()
                threading.Event().wait()
        batcher = carpool.ThreadBatcher(save, max_size=10, max_wait="1h", results=False)
        futures = [batcher.submit(item) for item in range(100)]
        futures[-1].add_done_callback(lambda future: print(repr(future.exception())[:18]))
        stuck.wait()
    """) == [
        "BatcherClosedError",
        "the batcher 'save' could not send 60 items before exit, an",
        "the batcher 'save' had no answer for 10 items before exit,",
    ]


@pytest.mark.parametrize("pool", ["ThreadPoolExecutor", "ProcessPoolExecutor"])
def test_exit_sends_though_python_has_stopped_the_executor(pool):
    assert script(f"""
        import concurrent.futures, carpool
        pool = concurrent.futures.{pool}(1)
        carpool.ThreadBatcher(print, max_wait="1h", executor=pool).put("last")
    """) == ["['last']"]


@pytest.mark.posix
def test_a_multiprocessing_worker_sends_before_it_ends():
    assert script("""
        import functools, multiprocessing, concurrent.futures, carpool
        pool = concurrent.futures.ThreadPoolExecutor(1)
        show = functools.partial(print, flush=True)
        batcher = carpool.ThreadBatcher(show, max_size=2, max_wait=99, executor=pool, results=False)
        batcher.load_many([0, 0])
        def work():
            batcher.load_many([1, 2])
            batcher.put(3)
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
    """) == ["[0, 0]", "[1, 2]", "[3]"]


@pytest.mark.posix
def test_a_multiprocessing_worker_tells_of_what_its_loop_left():
    assert script("""
        import asyncio, multiprocessing, carpool
        tell = lambda items, error: print(items, flush=True)
        batcher = carpool.Batcher(list, max_wait="1h", on_error=tell)
        def work():
            asyncio.new_event_loop().run_until_complete(batcher.put(1))
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
    """) == ["[1]"]


def test_exit_tells_on_error_of_what_it_cuts_off():
    assert script("""
        import asyncio, threading, carpool
        carpool.batching._thread._EXIT_SECONDS = 0.05
        stuck = threading.Event()
        save = lambda items: stuck.set() or threading.Event().wait()
        tell = lambda items, error: print(items, "may or may not" in str(error))
        batcher = carpool.ThreadBatcher(save, max_size=1, on_error=tell)
        batcher.put(1)
        batcher.put(2)
        stuck.wait()
        loop = asyncio.new_event_loop()
        loop.run_until_complete(carpool.Batcher(save, max_wait="1h", on_error=tell).put(3))
    """) == ["[2] False", "[1] True", "[3] False"]


@pytest.mark.posix
def test_a_forked_child_does_not_wait_for_the_parents_items():
    assert script("""
        import asyncio, os, sys, threading, carpool
        threaded = carpool.ThreadBatcher(print, max_wait="1h", results=False)
        awaited = carpool.Batcher(print, max_wait="1h", results=False)
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(awaited.put("awaited"), loop).result()
        future = threaded.submit("threaded")
        if os.fork() == 0:
            threaded.close()
            asyncio.run(awaited.aclose())
            try:
                future.result()
            except carpool.BatcherClosedError:
                sys.exit()
        assert os.wait()[1] == 0
        threaded.close()
    """) == ["['threaded']", "['awaited']"]
