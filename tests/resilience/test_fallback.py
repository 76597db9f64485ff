import io
import itertools

import pytest

from carpool import current_context
from carpool.resilience import Failure, Fallback, Retry, Success, Timeout


def test_only_a_handled_failure_is_replaced(rig):
    pipeline = rig.pipeline(Fallback(value=None, on=OSError))
    assert rig.execute(pipeline, rig.script("ok")) == "ok"
    assert rig.execute(pipeline, rig.script(OSError)) is None
    with pytest.raises(KeyError):
        rig.execute(pipeline, rig.script(KeyError))
    assert rig.kinds() == ["fallback"]


def test_the_action_gets_the_outcome(rig):
    error = OSError()
    pipeline = rig.pipeline(Fallback(action=lambda outcome: outcome, on_result=lambda n: n < 0))
    assert rig.execute(pipeline, rig.script(error)) == Failure(error)
    assert rig.execute(pipeline, rig.script(-1)) == Success(-1)


def test_the_action_runs_inside_the_execution(rig):
    fallback = Fallback(action=lambda _: current_context().remaining)
    pipeline = rig.pipeline(Timeout(10), fallback, Retry(delay=1, jitter=False))
    assert rig.execute(pipeline, rig.script(OSError)) == 3


def test_an_error_in_the_action_keeps_the_first(rig):
    error = OSError()
    with pytest.raises(ZeroDivisionError) as raised:
        rig.execute(rig.pipeline(Fallback(action=lambda _: 1 / 0)), rig.script(error))
    assert raised.value.__context__ is error


def test_an_async_action_needs_an_async_caller(rig):
    async def action(_):
        return "cached"

    pipeline = rig.pipeline(Fallback(action=action))
    if rig.blocking:
        with pytest.raises(TypeError, match="action"):
            rig.execute(pipeline, rig.script(OSError))
    else:
        assert rig.execute(pipeline, rig.script(OSError)) == "cached"


def test_each_caller_gets_its_own_containers(rig):
    shared = object()
    value = {
        "rows": [[1]],
        "pair": (set(), shared),
        "vector": bytearray(1),
        "file": io.BytesIO(b"a"),
    }
    pipeline = rig.pipeline(Fallback(value=value))
    for _ in range(2):
        own = rig.execute(pipeline, rig.script(OSError))
        assert (own["rows"], own["pair"], own["vector"][0]) == ([[1]], (set(), shared), 0)
        assert own["file"].read() == b"a"
        own["rows"][0].append(2)
        own["pair"][0].add(2)
        own["vector"][0] += 1


def test_an_iterator_starts_over_for_each_caller(rig):
    pipeline = rig.pipeline(Fallback(value=itertools.count()))
    first, second = (rig.execute(pipeline, rig.script(OSError)) for _ in range(2))
    assert [next(each) for each in (first, first, second, first, second)] == [0, 1, 0, 2, 1]


def test_a_value_that_cannot_serve_twice_is_refused():
    async def items():
        yield 1

    with open(__file__) as file:
        for value in items(), file, {"rows": iter([1])}:
            with pytest.raises(TypeError, match="action="):
                Fallback(value=value)
