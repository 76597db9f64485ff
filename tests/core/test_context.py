import asyncio
import contextlib
import contextvars

import pytest

from carpool import AbortedError, Batcher, Signal, current_context
from carpool.resilience import Pipeline, Retry, Timeout, TimeoutRejectedError
from carpool.testing import FakeClock
from tests.resilience.helpers import finish

PLAIN = Pipeline()


def signal_of_a_new_execution():
    return PLAIN.execute_sync(lambda: current_context().signal)


def test_there_is_a_context_only_inside_an_execution():
    with Signal().scope():
        assert current_context() is None
    context = PLAIN.execute_sync(current_context)
    assert (context.attempt, context.remaining, context.signal.aborted) == (0, None, False)
    assert current_context() is None


def test_a_scope_does_not_hide_the_context():
    def call():
        with Signal().scope():
            inner = current_context()
        return inner is current_context()

    assert PLAIN.execute_sync(call)


def test_an_inner_execution_has_its_own_attempts_and_the_outer_deadline():
    clock, seen = FakeClock(), []

    def inner():
        seen.append((current_context().attempt, current_context().remaining))
        clock.advance_sync(3)
        current_context().signal.raise_if_aborted()
        raise OSError

    retrying = Pipeline(Retry(delay=0), Timeout(4), clock=clock)
    outer = Pipeline(Retry(max_retries=1, delay=0), Timeout(5), clock=clock)
    with pytest.raises(TimeoutRejectedError, match="5 s"):
        outer.execute_sync(retrying.execute_sync, inner)
    assert seen == [(0, 4), (1, 2)] * 2


@pytest.mark.parametrize("aborted", range(3))
def test_nested_scopes_obey_all_their_signals(aborted):
    signals = [Signal() for _ in range(3)]
    with signals[0].scope(), signals[1].scope(), signals[2].scope():
        inside = contextvars.copy_context()
        signal_of_a_new_execution()
    signals[aborted].abort("this one")
    assert [signal.aborted for signal in signals] == [n == aborted for n in range(3)]
    with pytest.raises(AbortedError, match="this one"):
        inside.run(signal_of_a_new_execution)
    assert not signal_of_a_new_execution().aborted


def test_nothing_piles_up_on_a_lasting_signal():
    lasting, kept = Signal(), []

    def call():
        kept.append(current_context())
        current_context().signal.add_callback(pytest.fail)
        with Signal().scope():
            signal_of_a_new_execution()

    with lasting.scope():
        for _ in range(20):
            Pipeline(Timeout(9), Retry()).execute_sync(call)
            with Signal().scope():
                PLAIN.execute_sync(int)
    assert lasting._callbacks == {}
    lasting.abort()
    assert not any(context.signal.aborted for context in kept)


@pytest.mark.parametrize("strategies", [(), (Timeout(9),), (Timeout(9), Retry())])
async def test_cancelling_the_caller_aborts_the_attempt(strategies):
    started = asyncio.get_running_loop().create_future()

    async def call():
        started.set_result(current_context().signal)
        await asyncio.Event().wait()

    task = asyncio.create_task(Pipeline(*strategies).execute(call))
    signal = await started
    task.cancel()
    await asyncio.wait([task])
    assert isinstance(signal.reason, AbortedError)


def test_what_outlives_an_execution_obeys_only_its_scopes():
    clock, outer, inner = FakeClock(), Signal(), Signal()

    def call():
        with inner.scope():
            signal_of_a_new_execution()
            clock.advance_sync(2)
            return contextvars.copy_context()

    with outer.scope():
        survivor = Pipeline(Timeout(1), clock=clock).execute_sync(call)
    assert survivor.run(current_context) is None
    assert survivor.run(PLAIN.execute_sync, current_context).remaining is None
    outer.abort(KeyError)
    with pytest.raises(KeyError):
        survivor.run(PLAIN.execute_sync, int)


@pytest.mark.parametrize("blocking", [False, True])
async def test_an_abandoned_attempt_stays_aborted_while_the_execution_goes_on(blocking):
    clock, abandoned = FakeClock(), []

    def call():
        if abandoned:
            return abandoned[0].run(current_context)
        abandoned.append(contextvars.copy_context())
        clock.advance_sync(2)
        raise OSError

    pipeline = Pipeline(Retry(delay=0), Timeout(1), clock=clock)
    context = pipeline.execute_sync(call) if blocking else await pipeline.execute(call)
    assert (context.attempt, context.signal.aborted) == (0, True)
    assert abandoned[0].run(current_context) is None


@pytest.mark.parametrize("kind", ["load", "execution"])
async def test_work_left_running_still_hears_the_enclosing_scope(kind):
    clock = FakeClock()
    batcher = Batcher(list, max_size=9, max_wait="1h", clock=clock)
    retrying = Pipeline(Retry(delay=9, jitter=False), clock=clock)

    async def call():
        work = batcher.load(1) if kind == "load" else retrying.execute(lambda: 1 / 0)
        work = asyncio.ensure_future(work)
        await clock.advance(0)
        return [work]

    with Signal().scope() as signal:
        [work] = await Pipeline(Timeout(1), clock=clock).execute(call)
    signal.abort()
    with pytest.raises(AbortedError):
        await finish(clock, work)
    assert clock.now() == 0


def test_a_chain_of_executions_that_each_start_the_next_stays_short():
    context = contextvars.copy_context()
    for _ in range(50):
        context = context.run(PLAIN.execute_sync, contextvars.copy_context)
    assert context.run(PLAIN.execute_sync, current_context).parent is None


@pytest.mark.parametrize("aborted", [0, 2500, 4999])
async def test_a_load_deep_in_scopes_obeys_each_of_them(aborted):
    signals = [Signal() for _ in range(5000)]
    batcher = Batcher(list, max_size=9, max_wait="1h", clock=FakeClock())
    with contextlib.ExitStack() as stack:
        for signal in signals:
            stack.enter_context(signal.scope())
        load = batcher.load(1)
        inside = contextvars.copy_context()
    signals[aborted].abort("this one")
    with pytest.raises(AbortedError, match="this one"):
        await load
    with pytest.raises(AbortedError, match="this one"):
        inside.run(PLAIN.execute_sync, int)
