import asyncio
import functools
import gc
import inspect
import math
import pickle
import weakref

import pytest

import carpool.resilience
from carpool import AbortedError, Batcher, Signal, current_context
from carpool.resilience import (
    AdaptiveConcurrency,
    Cache,
    CircuitBreaker,
    ConcurrencyLimit,
    Event,
    Failure,
    Fallback,
    Hedging,
    PerKey,
    Pipeline,
    PipelineBuilder,
    RateLimit,
    RejectedError,
    Retry,
    RetryBudget,
    Success,
    Timeout,
)
from carpool.resilience._pipeline import with_each
from carpool.testing import Chaos
from tests.resilience.helpers import Escape, Slow


def judging(predicate):
    """Every strategy that takes `on=` and works for blocking callers."""
    return [
        Fallback(value="replaced", on=predicate),
        Retry(on=predicate),
        CircuitBreaker(min_calls=1, on=predicate),
    ]


async def answer(*args, **kwargs):
    return args, kwargs


class Trace:
    """A strategy as a user would write it."""

    def __init__(self, name):
        self.name = name

    async def run(self, call, context):
        context.emit(Event(self.name, self, attempt=context.attempt))
        await context.sleep("1s")
        return self.name, context.args, context.blocking, await call(context)


async def test_arguments_pass_through_whatever_their_names():
    expected = ((1,), {"fn": 2, "self": 3})
    assert await Pipeline().execute(answer, 1, fn=2, self=3) == expected
    assert await Pipeline(Retry()).settle(answer, 1, fn=2, self=3) == Success(expected)
    assert Pipeline().execute_sync(dict, fn=2, self=3) == expected[1]


async def test_any_awaitable_is_awaited():
    assert await Pipeline(Timeout(9)).execute(asyncio.gather, answer()) == [((), {})]


def test_outcomes_match_and_unwrap(rig):
    match rig.settle(Pipeline(), rig.script(7)), rig.settle(Pipeline(), rig.script(KeyError)):
        case Success(7) as success, Failure(KeyError()) as failure:
            assert success.unwrap() == 7
            assert pickle.loads(pickle.dumps(success)) == success
            with pytest.raises(KeyError):
                failure.unwrap()
        case other:
            pytest.fail(repr(other))


@pytest.mark.parametrize("kind", ["rate", "circuit", "bulkhead", "timeout"])
def test_rejections_survive_pickling(rig, kind):
    breaker = CircuitBreaker(min_calls=1)
    rig.settle(rig.pipeline(breaker), rig.script(OSError))
    strategies = {
        "rate": [RateLimit(1)] * 2,
        "circuit": [breaker],
        "bulkhead": [ConcurrencyLimit(1)] * 2,
        "timeout": [Timeout(1)],
    }
    outcome = rig.settle(rig.pipeline(*strategies[kind]), rig.script(Slow(2)))
    error, copy = outcome.error, pickle.loads(pickle.dumps(outcome)).error
    assert isinstance(copy, RejectedError)
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_own_strategies_run_outermost_first(rig):
    result = rig.execute(rig.pipeline(Trace("a"), Trace("b")), rig.script("ok"), 5)
    assert result == ("a", (5,), rig.blocking, ("b", (5,), rig.blocking, "ok"))
    assert (rig.kinds(), rig.clock.now()) == (["a", "b"], 2)


def test_an_own_strategy_cannot_call_again_after_an_abort(rig):
    class Twice:
        async def run(self, call, context):
            return await call(context), await call(context)

    with Signal().scope() as signal, pytest.raises(AbortedError):
        script = rig.script(signal.abort)
        rig.execute(rig.pipeline(Twice()), script)
    assert script.times == [0]


def test_with_each_weaves_a_strategy_in(rig):
    pipeline = with_each(rig.pipeline(Trace("a"), Trace("b")), Trace("x"))
    rig.execute(pipeline, rig.script("ok"))
    assert rig.kinds() == ["a", "x", "b", "x"]


def test_a_subclass_of_a_strategy_sees_successes(rig):
    class Loud(Retry):
        async def run(self, call, context):
            return (await super().run(call, context)).upper()

    assert rig.execute(rig.pipeline(Loud()), rig.script("ok")) == "OK"


@pytest.mark.parametrize("kind", [Escape, asyncio.CancelledError])
def test_base_exceptions_reach_no_predicate(rig, kind):
    seen = []
    strategies = [*judging(seen.append), RateLimit(1), ConcurrencyLimit(1), Timeout(1)]
    with pytest.raises(kind):
        rig.settle(rig.pipeline(*strategies), rig.script(kind))
    assert (seen, rig.events) == ([], [])


@pytest.mark.parametrize("error", [None, OSError()])
def test_the_callers_abort_reaches_no_predicate(rig, error):
    seen = []
    with Signal().scope() as signal, pytest.raises(AbortedError):
        script = rig.script(lambda: signal.abort() or error or signal.reason)
        rig.settle(rig.pipeline(*judging(seen.append)), script)
    assert (seen, rig.events) == ([], [])
    assert script.contexts[0].signal.reason is signal.reason


def test_an_aborted_scope_starts_nothing(rig):
    script = rig.script("ok")
    with Signal().scope() as signal, pytest.raises(KeyError):
        signal.abort(KeyError)
        rig.execute(rig.pipeline(Fallback(value=0)), script)
    assert script.times == []


async def test_a_predicate_cannot_defeat_wait_for(loop_factory):
    pipeline = Pipeline(Retry(max_retries=math.inf, on=lambda _: True))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(pipeline.execute(asyncio.Event().wait), 0.001)


def test_an_error_in_on_event_is_logged_and_changes_nothing(rig, caplog):
    pipeline = Pipeline(Retry(), clock=rig.clock, on_event=lambda _: 1 / 0)
    assert rig.execute(pipeline, rig.script(OSError, "ok")) == "ok"
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


async def test_an_error_keeps_its_own_chain():
    def fail():
        try:
            raise KeyError
        except KeyError:
            raise OSError  # noqa: B904

    try:
        raise ValueError
    except ValueError:
        outcomes = [await Pipeline().settle(fail), Pipeline().settle_sync(fail)]
    assert [type(outcome.error.__context__) for outcome in outcomes] == [KeyError, KeyError]


def test_stop_iteration_leaves_a_blocking_call_as_itself():
    seen = []
    with pytest.raises(StopIteration):
        Pipeline(Retry(on=seen.append)).execute_sync(next, iter([]))
    assert [type(error) for error in seen] == [StopIteration]


@pytest.mark.parametrize("fn", [answer, functools.partial(answer), lambda: answer()])
@pytest.mark.parametrize("method", ["execute_sync", "settle_sync"])
def test_blocking_calls_refuse_coroutines(fn, method):
    with pytest.raises(TypeError, match="await pipeline"):
        getattr(Pipeline(Fallback(value=0)), method)(fn)


async def test_a_blocking_call_refuses_a_future():
    # Or a decorated `batcher.load` would look protected, and never be retried or timed out.
    load = Pipeline(Fallback(value=0))(Batcher(list, max_size=1, max_wait=0).load)
    with pytest.raises(TypeError, match="async def"):
        load(1)


@pytest.mark.parametrize("method", ["execute", "settle"])
async def test_a_coroutine_in_place_of_its_function_is_explained(method):
    with pytest.raises(TypeError, match=r"execute\(answer, \.\.\.\)"):
        await getattr(Pipeline(Fallback(value=0)), method)(answer())


def test_a_strategy_that_needs_a_loop_is_explained():
    class Yields:
        async def run(self, call, context):
            await asyncio.sleep(0)

    pipeline = Pipeline(ConcurrencyLimit(1), Yields())
    for _ in range(2):
        with pytest.raises(TypeError, match="needs an event loop"):
            pipeline.execute_sync(int)


async def test_the_decorator_keeps_each_kind_of_callable():
    pipeline = Pipeline(Retry(delay=0))

    def second_time(value):
        if not current_context().attempt:
            raise OSError
        return value

    class Client:
        @pipeline
        async def fetch(self, key):
            """Fetch it."""
            return second_time((self, key))

        @pipeline
        def read(self, *, key):
            return second_time((self, key))

        @pipeline
        @classmethod
        async def make(cls):
            return second_time(cls)

        async def __call__(self):
            return second_time(self)

    client = Client()
    assert await client.fetch(1) == client.read(key=1) == (client, 1)
    assert (await Client.make(), await pipeline(client)()) == (Client, client)
    assert await pipeline(functools.partial(client))() is client
    assert inspect.iscoroutinefunction(client.fetch)
    assert not inspect.iscoroutinefunction(client.read)
    assert (client.fetch.__doc__, str(inspect.signature(client.fetch))) == ("Fetch it.", "(key)")


def test_the_decorator_refuses_generators():
    def plain():
        yield

    async def awaiting():
        yield

    for fn in (plain, awaiting):
        with pytest.raises(TypeError, match="generator"):
            Pipeline()(fn)


def test_the_builder_adds_in_order(rig):
    builder = PipelineBuilder(clock=rig.clock, on_event=rig.events.append)
    first = builder.add_fallback(value="spare").add_retry(max_retries=1).build()
    second = builder.add(Trace("own")).add_timeout("1s").build()
    assert rig.execute(first, rig.script(OSError)) == "spare"
    assert rig.kinds() == ["retry", "gave_up", "fallback"]
    assert repr(second) == "<Pipeline ['Fallback', 'Retry', 'Trace', 'Timeout']>"


@pytest.mark.parametrize(
    "name",
    [
        "retry",
        "timeout",
        "circuit_breaker",
        "rate_limit",
        "concurrency_limit",
        "hedging",
        "fallback",
        "adaptive_concurrency",
        "per_key",
        "cache",
    ],
)
def test_builder_methods_have_the_constructors_signatures(name):
    kind = getattr(carpool.resilience, name.title().replace("_", ""))
    method = getattr(PipelineBuilder(), f"add_{name}")
    assert inspect.signature(method).parameters == inspect.signature(kind).parameters
    assert method.__name__ == f"add_{name}"


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (Retry, {"max_retries": [-1, 1.5, "3", True, math.nan], "backoff": ["quadratic", None]}),
        (Retry, {"delay": [-1, "5"], "max_delay": [None], "jitter": [0.5], "max_elapsed": ["x"]}),
        (Retry, {"on": [int, "OSError", answer], "on_result": [3, answer], "delay_for": [3]}),
        (Retry, {"max_retry_after": [-1]}),
        (Timeout, {"duration": [-1, None, math.nan]}),
        (CircuitBreaker, {"failure_ratio": [0, 1.1], "min_calls": [0], "window": [0]}),
        (CircuitBreaker, {"break_for": [-1]}),
        (RateLimit, {"permits": [0, -1, math.inf, "5"]}),
        (functools.partial(RateLimit, 1), {"per": [0], "burst": [0, 0.5], "max_wait": [-1]}),
        (functools.partial(RateLimit, 1), {"cost": [1]}),
        (ConcurrencyLimit, {"limit": [0, 1.5]}),
        (functools.partial(ConcurrencyLimit, 1), {"max_queued": [-1]}),
        (Hedging, {"max_hedges": [-1], "delay": [-1]}),
        (Retry, {"on_discard": [3], "budget": [0.2]}),
        (Hedging, {"on_discard": [3], "budget": [RetryBudget]}),
        (RetryBudget, {"ratio": [-1, "20%"], "min_per_second": [math.inf], "window": [0]}),
        (AdaptiveConcurrency, {"initial": [0], "min_limit": [0], "max_limit": [0], "on": [3]}),
        (functools.partial(PerKey, key=str), {"factory": [Retry(), None, answer]}),
        (functools.partial(PerKey, Retry, key=str), {"key": [None], "max_keys": [0]}),
        (functools.partial(Cache, ttl=1), {"ttl": [None], "key": [3], "max_size": [0]}),
        (functools.partial(Cache, 1), {"stale_on_error": [True]}),
        (functools.partial(Chaos, rate=1), {"rate": [1.1, -1], "error": ["x"], "latency": [-1]}),
        (Fallback, {"action": [3, None]}),
        (functools.partial(Fallback, value=1), {"action": [int]}),
        (Pipeline, {"clock": [3], "on_event": [3, answer]}),
        (PipelineBuilder, {"clock": [3], "on_event": [3]}),
        (lambda strategy: Pipeline(strategy), {"strategy": [Retry, None, [Retry()], Pipeline()]}),
    ],
)
def test_a_bad_option_is_named_at_construction(make, options):
    for name, values in options.items():
        for value in values:
            with pytest.raises((TypeError, ValueError), match=name):
                make(**{name: value})


@pytest.mark.parametrize("fails", [False, True])
async def test_an_execution_needs_no_cycle_collector(fails):
    class Argument:
        pass

    async def call(_):
        if fails and not current_context().attempt:
            raise OSError

    argument = Argument()
    alive = weakref.ref(argument)
    gc.disable()
    try:
        await Pipeline(Retry(delay=0), CircuitBreaker(), Timeout(9)).execute(call, argument)
        del argument
        assert alive() is None
    finally:
        gc.enable()
