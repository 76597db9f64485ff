import asyncio
import collections
import signal as os_signal
import sqlite3
import sys
import threading
import traceback

import pytest

from carpool import AbortedError, Signal
from carpool.resilience import Pipeline, Retry


def test_only_the_first_abort_counts():
    signal = Signal()
    signal.raise_if_aborted()
    assert (signal.aborted, signal.reason) == (False, None)
    signal.abort()
    signal.abort(KeyError())
    assert (signal.aborted, type(signal.reason)) == (True, AbortedError)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [("bye", "AbortedError('bye')"), (KeyError, "KeyError()"), (OSError(1), "OSError(1)")],
)
def test_reasons(reason, expected):
    signal = Signal()
    signal.abort(reason)
    assert repr(signal.reason) == expected


def test_bad_arguments_are_named_and_change_nothing():
    signal = Signal()
    with pytest.raises(TypeError, match="reason"):
        signal.abort(42)
    for fn in (None, asyncio.sleep):
        with pytest.raises(TypeError, match="fn"):
            signal.add_callback(fn)
    with pytest.raises(ValueError, match="timeout"):
        signal.wait(-1)
    assert not signal.aborted


def test_the_traceback_keeps_its_origin_and_does_not_grow():
    signal = Signal()
    try:
        raise KeyError
    except KeyError as error:
        signal.abort(error)
    for _ in range(3):
        with pytest.raises(KeyError) as raised:
            signal.raise_if_aborted()
        lines = [frame.line for frame in traceback.extract_tb(raised.tb)]
        assert (len(lines), lines[-1]) == (3, "raise KeyError")


def test_callbacks_run_in_order_unless_removed():
    signal, calls = Signal(), []
    signal.add_callback(lambda: calls.append(1) or remove_third())
    remove_second = signal.add_callback(lambda: calls.append(2))
    remove_third = signal.add_callback(lambda: calls.append(3))
    signal.add_callback(lambda: signal.abort() or signal.add_callback(lambda: calls.append(4)))
    remove_second()
    remove_second()
    signal.abort()
    assert calls == [1, 4]


def test_a_callback_gets_the_reason_only_if_it_needs_it(caplog):
    signal, event, got, queue = Signal(), threading.Event(), [], collections.deque()
    connection = sqlite3.connect(":memory:")
    for fn in (event.set, connection.close, got.append, queue.append, lambda n=5: got.append(n)):
        signal.add_callback(fn)
    signal.abort()
    assert (event.is_set(), got, [*queue]) == (True, [signal.reason, 5], [signal.reason])
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        connection.cursor()
    assert caplog.records == []


@pytest.mark.parametrize("kind", [TypeError, asyncio.CancelledError])
def test_an_error_in_a_callback_is_logged_and_stops_nothing(caplog, kind):
    def fail():
        raise kind

    signal, got = Signal(), []
    signal.add_callback(fail)
    signal.add_callback(got.append)
    signal.abort()
    assert got == [signal.reason]
    assert [record.exc_info[0] for record in caplog.records] == [kind]


def test_an_exit_in_a_callback_is_raised_after_the_others():
    signal, got = Signal(), []
    signal.add_callback(sys.exit)
    signal.add_callback(got.append)
    with pytest.raises(SystemExit):
        signal.abort()
    assert got == [signal.reason]


def test_wait():
    signal = Signal()
    assert (signal.wait(0), signal.wait("1ms"), signal._callbacks) == (False, False, {})
    thread = threading.Thread(target=signal.abort)
    thread.start()
    assert signal.wait() and signal.wait(0) and signal.wait(float("inf"))
    thread.join()


def test_racing_threads_see_one_reason_and_each_callback_runs_once():
    for _ in range(50):
        signal, got, start = Signal(), [], threading.Barrier(4)

        def race(signal=signal, got=got, start=start):
            start.wait()
            for _ in range(10):
                signal.add_callback(got.append)
            signal.abort()

        threads = [threading.Thread(target=race) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert got == [signal.reason] * 40


@pytest.mark.skipif(sys.platform == "win32", reason="needs pthread_kill")
async def test_an_abort_in_a_signal_handler_wakes_a_sleeping_loop(loop_factory):
    signal = Signal()
    target = [threading.get_ident(), os_signal.SIGUSR1]
    sender = threading.Thread(target=os_signal.pthread_kill, args=target)
    pipeline = Pipeline(
        Retry(delay="1h", max_delay="1h", jitter=False),
        on_event=lambda _: asyncio.get_running_loop().call_soon(sender.start),
    )
    before = os_signal.signal(os_signal.SIGUSR1, lambda *_: signal.abort())
    try:
        with signal.scope(), pytest.raises(AbortedError):
            await pipeline.execute(lambda: 1 / 0)
    finally:
        sender.join()
        os_signal.signal(os_signal.SIGUSR1, before)
