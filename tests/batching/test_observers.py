import asyncio
import contextlib
import contextvars

import pytest

from carpool import ThreadBatcher, identity, observe_batches
from carpool.compat.strawberry import DataLoader
from tests.batching.support import Backend, make, outcomes

REQUEST = contextvars.ContextVar("request", default=None)
SPAN = contextvars.ContextVar("span", default=None)


@pytest.fixture
def seen():
    @contextlib.contextmanager
    def observer(batch):
        callers = [context[REQUEST] for context in batch.callers]
        seen.append(record := [batch.name, batch.size, batch.queue_time, callers])
        SPAN.set(batch.name)
        try:
            yield
        except Exception as error:
            record.append(type(error))

    seen = []
    remove = observe_batches(observer)
    yield seen
    remove()


def during(request, load, item):
    REQUEST.set(request)
    return load(item)


async def test_an_observer_sees_each_batch_and_its_callers_but_cannot_hide_an_error(seen, clock):
    def spans(items):
        return [SPAN.get()] * len(items) if items[0] else 1 / 0

    batcher = make(spans, key=identity, max_wait="5ms", clock=clock)
    first = during("first", batcher.load, 1)
    await clock.advance("2ms")
    second = during("second", batcher.load_many, [1, 2])
    during("gone", batcher.load, 3).cancel()
    await clock.advance("3ms")
    assert (await first, await second) == ("spans", ["spans"] * 2)
    failing = during("third", batcher.load, 0)
    await batcher.aclose()
    assert type(failing.exception()) is ZeroDivisionError
    assert seen == [
        ["spans", 2, 0.005, ["first", "second"]],
        ["spans", 1, 0, ["third"], ZeroDivisionError],
    ]


async def test_drop_ins_and_thread_batchers_are_observed(seen):
    loader = DataLoader(Backend(), name="users")
    await asyncio.gather(during("a", loader.load, 1), during("b", loader.load, 1))
    with ThreadBatcher(list, max_size=9, max_wait=0) as batcher:
        during("c", batcher.load, 1)
    assert [(name, callers) for name, _, _, callers in seen] == [
        ("users", ["a", "b"]),
        ("list", ["c"]),
    ]


@pytest.mark.parametrize("failing", ["call", "enter", "exit"])
async def test_an_observers_error_is_only_logged(failing, caplog):
    class Observer:
        def __init__(self, batch):
            assert failing != "call"

        def __enter__(self):
            assert failing != "enter"

        def __exit__(self, *error):
            assert failing != "exit"

    batcher, remove = make(Backend()), observe_batches(Observer)
    results = await outcomes(batcher.load(1))
    remove()
    assert (results, await batcher.load(2), len(caplog.records)) == ([10], 20, 1)
    caplog.clear()
