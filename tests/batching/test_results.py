"""What callers get, for each thing that the bulk call can return or raise."""

import array
import asyncio
import collections
import ctypes
import dataclasses
import gc
import traceback
import types

import numpy as np
import pytest

from carpool import AbortedError, BatchResultError, MissingResultError, identity
from tests.batching.support import make, outcomes, turns


@pytest.mark.parametrize("kind", [list, tuple, np.array, collections.deque])
async def test_a_sequence_answers_by_position(kind):
    assert await make(lambda items: kind(items[::-1])).load_many([1, 2, 3]) == [3, 2, 1]


class Tensor:
    """As a torch tensor or an Arrow array is: no `Sequence`, but it has positions."""

    def __init__(self, entries):
        self.entries = entries

    def __len__(self):
        return len(self.entries)

    def __getitem__(self, position):
        return self.entries[position % len(self)]


class Frame(Tensor):
    columns = ("a", "b")


class Series(Tensor):
    def keys(self):
        return [1, 0]


@pytest.mark.parametrize(
    "kind", [Tensor, lambda n: array.array("i", n), lambda n: (ctypes.c_int * len(n))(*n)]
)
async def test_anything_with_a_length_and_positions_answers_by_position(kind):
    assert await make(kind).load_many([3, 4, 5]) == [3, 4, 5]
    with pytest.raises(BatchResultError, match="2 results for 1 items"):
        await make(lambda items: kind([1, 2])).load(1)


@pytest.mark.parametrize("kind", [Frame, Series, frozenset, bytearray])
async def test_what_is_not_indexed_by_position_is_refused(kind):
    with pytest.raises(BatchResultError, match=f"returned a {kind.__name__}"):
        await make(kind).load_many([1, 2])


@pytest.mark.parametrize(
    "kind", [asyncio.CancelledError, SystemExit, KeyboardInterrupt, GeneratorExit]
)
@pytest.mark.parametrize("shape", [list, lambda entries: dict(enumerate(entries))])
async def test_a_result_cannot_pass_for_the_callers_own_cancellation_or_exit(kind, shape):
    batcher = make(lambda items: shape([entry, "fine"]), key=identity)
    entry, many = kind(), batcher.load_many([0, 1], return_exceptions=True)
    for loads in (outcomes(*map(batcher.load, [0, 1])), many):
        error, fine = await loads
        assert (type(error), error.__cause__, fine) == (AbortedError, entry, "fine")


async def test_each_caller_gets_its_row_of_an_array():
    rows = await make(lambda items: np.outer(items, [1, 2])).load_many([1, 5])
    assert [row.tolist() for row in rows] == [[1, 2], [5, 10]]


@pytest.mark.parametrize("value", [(1, 2), (), None, [3], ValueError])
async def test_any_value_survives_await(value):
    batcher = make(lambda items: [value])
    assert await batcher.load(1) is value
    done = batcher.load(1)
    await turns()
    with pytest.raises(StopIteration) as stop:
        next(done.__await__())
    assert stop.value.value is value


async def test_the_wrong_length_fails_everyone_with_both_lengths():
    errors = await make(lambda items: items[1:]).load_many([1, 2, 3], return_exceptions=True)
    assert [type(error) for error in errors] == [BatchResultError] * 3
    assert "2 results for 3 items" in str(errors[0])


@pytest.mark.parametrize("results", [None, {1, 2}, "ab", b"ab", iter([1, 2]), 5, np.array(5)])
async def test_anything_else_is_refused(results):
    with pytest.raises(BatchResultError, match="the bulk call returned"):
        await make(lambda items: results).load_many([1, 2])


@pytest.mark.parametrize("kind", [dict, types.MappingProxyType, collections.UserDict])
async def test_a_mapping_answers_by_key_and_names_an_absent_one(kind):
    batcher = make(lambda items: kind({"b": 2, "a": 1}), key=str.lower)
    a, b, absent = await batcher.load_many(["A", "B", "Zed"], return_exceptions=True)
    assert (a, b, type(absent), absent.key) == (1, 2, MissingResultError, "zed")
    assert isinstance(absent, KeyError)
    assert "'zed'" in str(absent)


async def test_a_mapping_is_never_iterated_for_want_of_a_key():
    with pytest.raises(BatchResultError, match="key="):
        await make(lambda items: dict.fromkeys(items, "value")).load(1)


async def test_defaults_for_absent_keys():
    grouped = make(lambda items: collections.defaultdict(list, {1: [5]}), key=identity)
    assert await grouped.load_many([1, 2]) == [[5], []]
    assert await make(lambda items: {}, key=identity, default=None).load(1) is None
    one, two = await make(lambda items: {}, key=identity, default_factory=list).load_many([1, 2])
    assert one == two == []
    assert one is not two


async def test_an_error_in_the_default_factory_is_that_keys_alone():
    batcher = make(lambda items: {1: "one"}, key=identity, default_factory=lambda: {}["x"])
    one, error = await outcomes(batcher.load(1), batcher.load(2))
    assert (one, error.args) == ("one", ("x",))


async def test_results_false_ignores_what_is_returned():
    assert await make(lambda items: 17, results=False).load_many([1, 2]) == [None, None]


async def test_the_bulk_call_may_change_its_list():
    def run(items):
        results = {item: -item for item in items}
        items.clear()
        return results

    assert await make(run, key=identity).load_many([1, 2]) == [-1, -2]


async def test_a_stop_iteration_among_the_results_strands_nobody():
    batcher = make(lambda items: [StopIteration(), "fine"])
    error, fine = await outcomes(batcher.load(1), batcher.load(2))
    assert (type(error), type(error.__cause__), fine) == (RuntimeError, StopIteration, "fine")


class Fatal(BaseException):
    pass


@pytest.mark.parametrize(
    ("raised", "received"),
    [
        (OSError, OSError),
        (Fatal, Fatal),
        (StopIteration, RuntimeError),
        (asyncio.CancelledError, AbortedError),
        (GeneratorExit, AbortedError),
    ],
)
async def test_whatever_the_batch_raises_every_caller_is_answered(raised, received):
    def run(items):
        raise raised

    batcher = make(run, max_size=2, max_concurrency=1)
    errors = await outcomes(*map(batcher.load, range(3)))
    assert [isinstance(error, received) for error in errors] == [True] * 3
    assert batcher.stats().pending == 0


def test_keyboard_interrupt_in_a_batch_stops_the_loop_and_answers_its_callers(loop_factory):
    def run(items):
        raise KeyboardInterrupt

    async def start():
        loads.append(make(run).load(1))
        await turns()

    loads, loop = [], loop_factory()
    task = loop.create_task(start())
    with pytest.raises(KeyboardInterrupt):
        loop.run_until_complete(task)
    loop.run_until_complete(task)
    loop.close()
    assert isinstance(loads[0].exception(), AbortedError)


@pytest.mark.parametrize("turns_first", [0, 5])
async def test_cancelling_the_batchs_task_answers_its_callers(turns_first):
    load = make(lambda items: asyncio.Event().wait(), max_size=1).load(1)
    await turns(turns_first)
    (task,) = asyncio.all_tasks() - {asyncio.current_task()}
    task.cancel()
    await turns()
    assert load.cancelled()


@pytest.mark.parametrize("through", [identity, asyncio.gather])
async def test_a_shared_errors_traceback_does_not_grow(through):
    def run(items):
        raise OSError

    async def caller(item):
        try:
            await through(batcher.load(item))
        except OSError as error:
            return [frame.name for frame in traceback.extract_tb(error.__traceback__)]

    batcher = make(run)
    first, *others = await asyncio.gather(*map(caller, range(20)))
    assert (first[0], first[-1]) == ("caller", "run")
    assert others == [first] * 19


async def test_a_frozen_exception_is_delivered():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    load = make(lambda items: [Frozen()]).load(1)
    await turns()
    assert load.exception() == Frozen()


async def test_an_error_that_nobody_reads_is_logged_once():
    logged = []
    asyncio.get_running_loop().set_exception_handler(lambda loop, details: logged.append(details))
    batcher = make(lambda items: [OSError(item) for item in items])
    batcher.load("lost")
    await outcomes(batcher.load("read"))
    await turns()
    gc.collect()
    assert [details["exception"].args for details in logged] == [("lost",)]


@pytest.mark.parametrize("many", [False, True])
async def test_an_unread_error_is_logged_from_a_reference_cycle_too(many):
    def lookup(items):
        raise OSError("lost")

    logged = []
    asyncio.get_running_loop().set_exception_handler(lambda loop, details: logged.append(details))
    cycle = [make(lookup).load_many([1, 2]) if many else make(lookup).load(1)]
    cycle.append(cycle)
    await turns()
    del cycle
    gc.collect()
    (details,) = logged
    assert details["message"].endswith("never retrieved, in lookup")
    assert traceback.extract_tb(details["exception"].__traceback__)[-1].name == "lookup"
