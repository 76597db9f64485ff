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
