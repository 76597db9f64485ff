"""Nothing is repeated that must not be, and nothing is used twice."""

import asyncio
import contextlib
import functools
import io
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from carpool import Batcher, Signal, current_context
from carpool.resilience import (
    Cache,
    Fallback,
    Hedging,
    NotRepeatableError,
    Pipeline,
    RateLimit,
    Retry,
    Timeout,
)
from tests.resilience.helpers import Slow, finish, pause


class Twice:
    async def run(self, call, context):
        with contextlib.suppress(Exception):
            await call(context)
        return await call(context)


@pytest.fixture
def charge():
    def charge(*_):
        current_context().set_repeatable(False)
        charge.count += 1
        raise ConnectionResetError

    charge.count = 0
    return charge


def in_a_scope(call):
    with Signal().scope():
        return call()


def swallowed(call):
    with contextlib.suppress(OSError):
        call()
    raise KeyError


def on_a_thread(call):
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(call).result()
        except OSError as error:
            raise KeyError from error


@pytest.mark.parametrize("outer", [Retry(delay=0), Twice()])
@pytest.mark.parametrize("way", [Pipeline().execute_sync, in_a_scope, swallowed, on_a_thread])
def test_a_ban_binds_every_enclosing_pipeline(rig, charge, outer, way):
    inner = Pipeline(Retry(delay=0), Timeout("1h"))(charge)
    rig.settle(rig.pipeline(outer), rig.script(lambda: way(inner)))
    assert charge.count == 1


async def test_a_ban_binds_the_callers_of_a_batch_and_of_a_shared_call(arig, charge):
    async def slowly(_):
        await asyncio.sleep(0)
        charge()

    retry = Pipeline(Retry(delay=0))
    async with Batcher(slowly, max_size=2, max_wait="1h", pipeline=Pipeline()) as batcher:
        for call in batcher.load, Pipeline(Cache(9))(slowly):
            await asyncio.gather(retry.settle(call, 1), retry.settle(call, 1))
    assert charge.count == 2


def test_an_error_that_was_once_not_repeatable_is_retried_in_another_call(rig):
    error = OSError()
    banning = rig.script(lambda: current_context().set_repeatable(False) or error)
    rig.settle(rig.pipeline(), banning)
    assert rig.execute(rig.pipeline(Retry()), rig.script(error, "ok")) == "ok"


@pytest.mark.parametrize(("own_ban", "attempts"), [(False, 4), (True, 1)])
def test_an_inner_pipeline_lifts_only_its_own_ban(rig, own_ban, attempts):
    def never_sent():
        current_context().set_repeatable(False)
        current_context().set_repeatable(True)
        raise ConnectionRefusedError

    def job():
        if own_ban:
            current_context().set_repeatable(False)
        Pipeline().execute_sync(never_sent)

    rig.settle(rig.pipeline(Retry()), script := rig.script(job))
    assert len(script.times) == attempts


@pytest.mark.parametrize("inner", [None, [], [Fallback(value="spare"), Retry(delay=0)]])
async def test_of_hedges_that_have_begun_only_one_takes_the_step(arig, inner):
    charges = []

    async def pay():
        await pause(arig.clock, 3)
        current_context().set_repeatable(False)
        charges.append(arig.clock.now())
        await pause(arig.clock, 9)
        return "paid"

    call = pay if inner is None else arig.pipeline(*inner)(pay)
    hedged = arig.pipeline(Hedging(delay=1, max_hedges=5))
    assert (await finish(arig.clock, hedged.execute(call)), charges) == ("paid", [3])


async def numbers():
    yield 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: (n for n in range(9)),
        lambda: map(str, [1]),
        lambda: io.StringIO("a"),
        lambda: {"files": [("a", io.BytesIO())]},
        tempfile.NamedTemporaryFile,
        numbers,
    ],
)
def test_a_call_with_a_one_shot_argument_is_made_once(rig, make):
    pipeline, script, rows = rig.pipeline(Retry()), rig.script(OSError), make()
    rig.settle(pipeline, script, rows)
    pipeline.settle_sync(lambda rows: script.blocking(), rows=rows)
    pipeline.settle_sync(functools.partial(script.blocking, rows))
    with pytest.raises(NotRepeatableError, match="one-shot"):
        rig.execute(rig.pipeline(Twice()), script, rows)
    assert (len(script.times), [e.reason for e in rig.events]) == (4, ["not_repeatable"] * 3)


async def test_nor_is_it_hedged(arig):
    script = arig.script(Slow(9))
    await finish(arig.clock, arig.pipeline(Hedging()).execute(script.awaiting, iter([1])))
    assert script.times == [0]


def test_what_only_looks_like_one_is_repeated(rig):
    pipeline, script, loop = rig.pipeline(Retry()), rig.script(OSError, "ok"), []
    loop.append(loop)
    assert rig.execute(pipeline, script, range(3), {}.keys(), mock.MagicMock(), loop) == "ok"

    class Pages:
        def __iter__(self):
            return self

        @pipeline
        def __next__(self):
            return 1 / current_context().attempt

    assert next(Pages()) == 1


def test_a_function_may_vouch_for_its_iterator_and_an_outer_call_makes_a_new_one(rig):
    vouching = rig.script(lambda: current_context().set_repeatable(True) or OSError(), "ok")
    assert rig.execute(rig.pipeline(Retry()), vouching, iter([])) == "ok"
    insert = rig.pipeline(Retry())(rig.script(OSError, "ok").blocking)
    assert rig.execute(rig.pipeline(Retry()), rig.script(lambda: insert(iter([])))) == "ok"


async def test_a_cache_neither_keeps_nor_shares_a_one_shot(arig):
    @arig.pipeline(Cache(9))
    async def rows():
        await asyncio.sleep(0)
        return {"rows": iter([1, 2])}

    results = [*await asyncio.gather(rows(), rows(), rows()), await rows()]
    assert [list(each["rows"]) for each in results] == [[1, 2]] * 4
    source, cached = iter([1, 2]), arig.pipeline(Cache(9))(next)
    assert [cached(source), cached(source)] == [1, 2]


def passing_on(fn):
    @functools.wraps(fn)
    def wrapper(*args):
        fn.calls += 1
        return fn(*args)

    fn.calls = 0
    return wrapper


@pytest.mark.parametrize("outside_a_loop", [False, True])
@pytest.mark.parametrize("more", [[], [Hedging(max_hedges=0)]])
def test_an_async_def_behind_a_plain_decorator_is_protected(outside_a_loop, more):
    async def fetch(n):
        await asyncio.sleep(0)
        return n / current_context().attempt

    strategies = Cache("1h"), RateLimit(1, per="1h"), Retry(delay=0), *more, Timeout("1h")
    protected = Pipeline()(Pipeline(*strategies)(passing_on(fetch)))

    async def on_a_loop():
        return await protected(6)

    assert [asyncio.run(protected(6) if outside_a_loop else on_a_loop()) for _ in "ab"] == [6, 6]
    assert fetch.calls == 2


def test_a_decorator_that_runs_the_coroutine_itself_gives_a_blocking_function():
    async def fetch():
        return 6 / current_context().attempt

    protected = Pipeline(Retry(delay=0))(functools.wraps(fetch)(lambda: asyncio.run(fetch())))
    assert [protected(), protected()] == [6, 6]


def test_a_generator_behind_a_plain_decorator_is_refused():
    def rows():
        yield 1

    with pytest.raises(TypeError, match="stream"):
        Pipeline()(passing_on(rows))()
    with Pipeline()(contextlib.contextmanager(rows))() as row:
        assert row == 1
