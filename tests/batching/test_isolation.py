"""Nobody gets another caller's data, and nothing hangs."""

import asyncio
import contextvars
import dataclasses
import inspect
import random
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import carpool
from carpool import Batcher, BatchResultError, ThreadBatcher, identity
from carpool.resilience import Cache, Hedging, PerKey, Pipeline, Retry
from tests.batching.either import either, in_thread
from tests.batching.support import outcomes, turns

tenant = contextvars.ContextVar("tenant", default=None)
region = contextvars.ContextVar("region", default=None)


def who(items):
    return [(tenant.get(), region.get())] * len(items)


def as_tenant(name, action, *arguments):
    def act():
        tenant.set(name)
        return action(*arguments)

    return contextvars.copy_context().run(act)


@either
@pytest.mark.parametrize("how", ["load", "load_many", "put", "map"])
async def test_the_makers_variable_goes_for_good_with_the_first_other_caller(kind, how):
    def run(items):
        seen.extend(who(items))
        return items

    async def use(name):
        tenant.set(name)
        count = len(seen)
        used = getattr(batcher, how)([1])
        await (anext(used) if how == "map" else used)
        while len(seen) == count:
            await asyncio.sleep(0.001)

    seen = []
    region.set("eu")
    async with as_tenant("acme", kind, run) as batcher:
        for name in ["".join("acme"), "zeta", "acme"]:
            await asyncio.create_task(use(name))
    assert seen == [("acme", "eu"), (None, "eu"), (None, "eu")]


async def test_an_equal_dict_is_not_the_same_value_and_neither_is_none_at_all():
    batcher = as_tenant({}, Batcher, who)
    assert await as_tenant({}, batcher.load, 1) == (None, None)
    batcher = as_tenant("acme", Batcher, who)
    assert await batcher.load(1) == (None, None)


@dataclasses.dataclass
class User:
    name: str


@either
async def test_carried_values_never_share_a_batch_or_a_key(kind):
    def run(items):
        batches.append(items)
        return [tenant.get() for _ in items]

    batches, names = [], ["a", "b", "a", 1, True, User("x"), User("y"), User("x")]
    batcher = as_tenant("maker", lambda: kind(run, carry=[tenant], key=identity, max_wait="1h"))
    loads = [as_tenant(name, batcher.load, 7) for name in names] + [batcher.load(7)]
    await batcher.aclose()
    assert list(map(repr, await outcomes(*loads))) == list(map(repr, [*names, None]))
    assert batches == [[7]] * 7


@either
async def test_carried_values_survive_partitions_splits_retries_and_executors(kind):
    def run(items):
        if len(items) > 1:
            raise KeyError
        seen.append((tenant.get(), *items))
        return [tenant.get() if seen.count(seen[-1]) > 1 else OSError()]

    seen, options = [], {"split_on": KeyError, "retry_items": Retry(delay=0), "partition": bool}
    with ThreadPoolExecutor(1) as pool:
        async with kind(run, carry=tenant, executor=pool, **options) as batcher:
            loads = [as_tenant(name, batcher.load_many, [0, 1, 2]) for name in "ab"]
            assert await outcomes(*loads) == [["a"] * 3, ["b"] * 3]


def test_carry_takes_only_context_variables():
    with pytest.raises(TypeError, match="carry must be a list of contextvars"):
        Batcher(list, carry=["tenant"])


def sorts(items):
    items.sort()
    return [item * 10 for item in items]


@pytest.fixture(params=["plain", "pipeline", "lock", "threads", "processes"])
def path(request):
    """The options for each way that a bulk call can take, for a `Batcher`."""
    pools = {"threads": ThreadPoolExecutor, "processes": ProcessPoolExecutor}
    if request.param in pools:
        with pools[request.param](1) as pool:
            yield {"executor": pool}
    else:
        others = {"pipeline": Pipeline(Retry()), "lock": asyncio.Lock()}
        yield {name: value for name, value in others.items() if name == request.param}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_list_that_was_sorted_in_place_is_refused(path):
    batcher = Batcher(sorts, **path)
    assert await batcher.load_many([1, 2]) == [10, 20]
    with pytest.raises(BatchResultError, match="changed the order of its list"):
        await batcher.load_many([2, 1])


@either
async def test_changes_that_cannot_mix_results_up_are_allowed(kind):
    def by_key(items):
        random.shuffle(items)
        return {item: item for item in items}

    def in_place(items):
        items[:] = [item + 1 for item in items]
        return items

    items = list(range(20))
    assert await kind(by_key, key=identity).load_many(items) == items
    assert await kind(in_place).load_many(items) == list(range(1, 21))
    assert await kind(sorts, results=False).load_many([2, 1]) == [None, None]
    with pytest.raises(BatchResultError):
        await kind(lambda items: items.reverse() or items).load_many(items)


@either
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("column", [list, np.array])
async def test_a_tuple_of_columns_is_refused_at_any_size(kind, size, column):
    with pytest.raises(BatchResultError, match=r"zip.*return a list"):
        await kind(lambda items: (column(items), column(items))).load_many(range(size))
    assert await kind(lambda items: tuple(zip(items))).load_many([1, 2]) == [(1,), (2,)]


@pytest.mark.parametrize(
    ("shape", "row_of"),
    [
        (identity, identity),
        (list, identity),
        (lambda rows: dict(enumerate(rows)), identity),
        (lambda rows: list(zip("ab", rows, strict=True)), lambda entry: entry[1]),
        (lambda rows: [{"vector": row} for row in rows], lambda entry: entry["vector"]),
    ],
)
@pytest.mark.parametrize("how", ["loop", "executor", "threads"])
async def test_rows_of_a_reused_buffer_do_not_change(shape, row_of, how):
    def run(items):
        buffer[:] = np.array(items)[:, None]
        return shape(buffer[:2])

    buffer = np.zeros((2, 3))
    with ThreadPoolExecutor(1) as pool:
        options = {"executor": pool, "max_concurrency": 9} if how == "executor" else {}
        options |= {"max_size": 2, "key": lambda item: item % 2, "partition": lambda i: i // 2}
        if how == "threads":
            results = await in_thread(ThreadBatcher(run, **options).load_many, range(8))
        else:
            results = await Batcher(run, **options).load_many(range(8))
    assert [row_of(each)[0] for each in results] == list(range(8))


@either
@pytest.mark.parametrize(
    "option", [{"default": {"tags": []}}, {"default_factory": lambda: {"tags": []}}]
)
async def test_each_caller_gets_its_own_default(kind, option):
    async with kind(lambda _: {}, key=identity, **option) as batcher:
        first, *others = await batcher.load_many([1, 1, 2])
        first["tags"].append("mine")
        assert [*others, await batcher.load(1)] == [{"tags": []}] * 3


class Refused(OSError):
    def __init__(self, *, host):
        super().__init__(111, "refused")
        self.host = host


@pytest.mark.parametrize("how", ["await", "gather", "later", "map", "threads"])
@pytest.mark.parametrize("order", [1, -1])
async def test_one_callers_exception_is_not_in_anothers_traceback(how, order):
    def run(items):
        raise Refused(host="db") from TimeoutError("the cause")

    def blocking_caller():
        try:
            raise KeyError("her secret")
        except KeyError:
            batcher.load(1)

    async def her():
        if how == "threads":
            return await in_thread(blocking_caller)
        early = batcher.load(1) if how == "later" else None
        try:
            raise KeyError("her secret")
        except KeyError:
            if how == "map":
                await anext(batcher.map([1]))
            await (asyncio.gather(batcher.load(1)) if how == "gather" else early or batcher.load(1))

    async def him():
        await (in_thread(batcher.load, 2) if how == "threads" else batcher.load(2))

    batcher = (ThreadBatcher if how == "threads" else Batcher)(run, max_size=2, max_wait="1h")
    hers, his = (await outcomes(*[her(), him()][::order]))[::order]
    assert "her secret" not in "".join(traceback.format_exception(his))
    assert (type(hers), hers.host, hers.errno, str(hers)) == (Refused, "db", 111, str(his))
    assert hers.__cause__ is his.__cause__


@pytest.mark.parametrize("has_context", [False, True])
async def test_nor_is_it_when_the_error_reaches_her_through_a_task(has_context):
    @carpool.batched(max_size=2, max_wait="1h")
    def load(items):
        if has_context:
            try:
                raise TimeoutError("the reason")
            except TimeoutError:
                raise OSError  # noqa: B904
        raise OSError

    async def her():
        task = asyncio.create_task(load(1))
        try:
            raise KeyError("her secret")
        except KeyError:
            await task

    _, his = await outcomes(her(), load(2))
    shown = "".join(traceback.format_exception(his))
    assert ("KeyError: 'her secret'" in shown, "TimeoutError: the reason" in shown) == (
        False,
        has_context,
    )


@pytest.mark.parametrize("shared", ["lock", "place"])
async def test_a_bulk_function_does_not_wait_for_a_cached_call_that_waits_for_it(shared):
    @Pipeline(Cache("1m"))
    async def settings():
        return await inner.load("settings")

    async def run(items):
        if items == ["outer"]:
            await turns()
            return [await settings()]
        return items

    options = {"lock": asyncio.Lock()} if shared == "lock" else {"max_concurrency": 1}
    outer = Batcher(run, max_wait=0, **options)
    inner = Batcher(run, max_wait=0, **options) if shared == "lock" else outer
    load = outer.load("outer")
    await turns(3)
    assert await asyncio.gather(settings(), load) == ["settings"] * 2


@pytest.mark.parametrize("limit", ["timeout", "max_queue_time"])
def test_the_callback_of_a_load_that_ran_out_of_time_may_wait(limit):
    gate, done, results = threading.Event(), threading.Event(), []
    options = {"max_queue_time": "200ms"} if limit == "max_queue_time" else {}

    def callback(future):
        results.append((isinstance(future.exception(), TimeoutError), other.load(5)))
        done.set()

    with (
        ThreadBatcher(lambda items: gate.wait() and items, max_size=1, **options) as stuck,
        ThreadBatcher(list, max_wait="1ms") as other,
    ):
        stuck.submit(0)
        stuck.submit(1, timeout=None if options else "200ms").add_done_callback(callback)
        done.wait()
        gate.set()
    assert results == [(True, 5)]


async def test_hedging_and_a_lock_are_refused_and_hidden_hedges_take_turns():
    with pytest.raises(ValueError, match=r"Hedging.*lock"):
        Batcher(list, lock=asyncio.Lock(), pipeline=Pipeline(Retry(), Hedging()))

    async def run(items):
        assert not running
        running.append(items)
        await turns()
        return running.pop()

    running, hidden = [], PerKey(lambda: Hedging(delay=0, on=OSError), key=len)
    assert await Batcher(run, lock=asyncio.Lock(), pipeline=Pipeline(hidden)).load(1) == 1


@pytest.mark.parametrize("name", ["Batcher", "ThreadBatcher", "BatchSizer", "Signal", "batched"])
def test_an_editor_can_show_the_source(name):
    assert f" {name}" in inspect.getsource(getattr(carpool, name))
