import pytest

from carpool.resilience import Failure, Timeout, TimeoutRejectedError
from carpool.testing import Chaos


def test_a_seed_picks_the_same_share_of_calls(rig):
    def failures():
        pipeline = rig.pipeline(Chaos(0.3, seed=7))
        return [isinstance(rig.settle(pipeline, rig.script("ok")), Failure) for _ in range(100)]

    first = failures()
    assert 20 <= sum(first) <= 40
    assert (failures(), rig.kinds()) == (first, ["chaos"] * 2 * sum(first))


@pytest.mark.parametrize("error", [KeyError, KeyError(), lambda: KeyError()])
def test_the_error_takes_the_place_of_the_call(rig, error):
    script = rig.script("ok")
    with pytest.raises(KeyError):
        rig.execute(rig.pipeline(Chaos(1, error=error, latency=2)), script)
    assert (script.times, rig.clock.now()) == ([], 2)


def test_latency_alone_delays_the_call_and_a_timeout_ends_it(rig):
    script = rig.script("ok")
    assert rig.execute(rig.pipeline(Chaos(0), Chaos(1, latency=2)), script) == "ok"
    with pytest.raises(TimeoutRejectedError):
        rig.execute(rig.pipeline(Timeout(1), Chaos(1, latency=2)), script)
    assert (script.times, rig.clock.now()) == ([2], 3)
