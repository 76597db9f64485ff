"""Ctrl-C can land at any step of a caller's code, and must leave nothing broken for the others."""

import contextlib
import itertools
import random
import sys
import threading
import time

import pytest

from carpool import BatcherClosedError, Signal, ThreadBatcher, identity
from carpool._core.clock import _SystemClock


@contextlib.contextmanager
def interrupted(step):
    """Raise `KeyboardInterrupt` in this thread at one of the points where a signal could: as a
    function begins, or as a call into C returns. Yields a list that holds whether it came to that.
    """
    steps, landed = itertools.count(), []

    def profile(frame, event, function):
        # That `with` lets go of a lock it has just taken is the interpreter's promise, not ours.
        if event == "c_return" and function.__name__ == "__enter__":
            return
        counts = event in ("call", "c_return") and frame.f_code.co_filename != contextlib.__file__
        if counts and next(steps) == step:
            landed.append(True)
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        yield landed
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)


def abort_a_load(batcher):
    batcher.submit(1, signal=(signal := Signal()))
    signal.abort()


def time_out(batcher):
    with contextlib.suppress(TimeoutError):
        batcher.load(1, timeout=0)


ACTIONS = [
    lambda batcher: batcher.load(1),
    lambda batcher: batcher.load_many(range(7)),
    lambda batcher: batcher.submit(1, timeout="1h").result(),
    lambda batcher: batcher.submit(1).cancel(),
    lambda batcher: (batcher.submit(1).add_done_callback(id), batcher.flush(), batcher.stats()),
    abort_a_load,
    time_out,
]


def assert_usable(batcher, clock):
    fired = threading.Event()
    clock.thread_timers().start(0.0001, threading.Event.set, fired)
    assert batcher.load_many([1, 2, 3, 4], timeout=60) == [1, 2, 3, 4]
    assert fired.wait(60)


def assert_closes(batcher):
    closing = threading.Thread(target=batcher.close, daemon=True)
    closing.start()
    closing.join(60)
    assert (closing.is_alive(), batcher.stats().pending) == (False, 0)


# The interrupt may land in a weak reference's callback, where Python can only report it.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.mark.parametrize(
    "options",
    [
        {"max_wait": 0},
        {"max_wait": "0.2ms", "max_concurrency": 2, "max_queue_time": "1h"},
        {"max_wait": "0.2ms", "lock": threading.Lock(), "cancel_abandoned": True},
    ],
    ids=["no_wait", "timers", "lock"],
)
def test_a_busy_batcher_survives_an_interrupt_anywhere(options):
    def bystander():
        while not stop.is_set():
            answers.append(batcher.load(1, timeout=60))
            time.sleep(0.001)

    draw, clock, stop, answers, hits = random.Random(1), _SystemClock(), threading.Event(), [], 0
    batcher = ThreadBatcher(list, max_size=3, key=identity, clock=clock, **options)
    (other := threading.Thread(target=bystander, daemon=True)).start()
    for _ in range(400):
        with interrupted(draw.randrange(40)) as landed:
            draw.choice(ACTIONS)(batcher)
        hits += len(landed)
        assert_usable(batcher, clock)
    assert other.is_alive()
    stop.set()
    other.join(60)
    assert_closes(batcher)
    assert (set(answers), hits > 100) == ({1}, True)


def test_an_interrupt_at_each_step_of_starting_the_threads():
    for step in itertools.count():
        batcher = ThreadBatcher(list, max_size=3, max_wait="0.2ms", clock=(clock := _SystemClock()))
        with interrupted(step) as landed, contextlib.suppress(RuntimeError):
            # `Thread.start` turns some interrupts into "release unlocked lock".
            batcher.load(1)
        assert_usable(batcher, clock)
        assert_closes(batcher)
        if not landed:
            break
    assert step > 40


def test_an_interrupt_at_each_step_of_closing():
    for step in itertools.count():
        batcher = ThreadBatcher(list, max_size=3, max_wait="1h")
        waiting = batcher.submit(1)
        with interrupted(step) as landed:
            batcher.close()
        assert_closes(batcher)
        assert waiting.result(60) == 1
        with pytest.raises(BatcherClosedError):
            batcher.load(2)
        if not landed:
            break
    assert step > 5
