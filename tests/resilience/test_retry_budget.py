import pytest

from carpool.resilience import Failure, Hedging, Retry, RetryBudget
from tests.resilience.helpers import Slow, finish


def test_in_an_outage_retries_stay_within_their_share(rig):
    budget = RetryBudget(ratio=0.2, min_per_second=1, window=10)
    pipeline, script = rig.pipeline(Retry(delay=0, budget=budget)), rig.script(OSError)
    for _ in range(100):
        assert isinstance(rig.settle(pipeline, script).error, OSError)
    assert len(script.times) == 100 + 20 + 10


def test_when_it_is_spent_the_last_outcome_is_passed_on(rig):
    budget, errors = RetryBudget(1, 0), [OSError(n) for n in range(3)]
    pipeline = rig.pipeline(Retry(budget=budget, on_result=bool))
    assert rig.settle(pipeline, rig.script(*errors)) == Failure(errors[1])
    assert rig.execute(pipeline, rig.script(1, 2, 3)) == 2
    assert rig.kinds() == ["retry", "budget_spent", "gave_up"] * 2


@pytest.mark.parametrize(("later", "attempts"), [(9, 3), (10, 1)])
def test_successes_earn_retries_for_one_window(rig, later, attempts):
    pipeline, script = rig.pipeline(Retry(delay=0, budget=RetryBudget(0.2, 0))), rig.script(OSError)
    for _ in range(9):
        rig.execute(pipeline, rig.script("ok"))
    rig.clock.advance_sync(later)
    rig.settle(pipeline, script)
    assert len(script.times) == attempts


async def test_retries_and_hedges_share_it_and_a_call_counts_once(arig):
    budget, script = RetryBudget(0.5, 0, window="1h"), arig.script(Slow(2, OSError))
    pipeline = arig.pipeline(Retry(budget=budget), Hedging(delay=1, max_hedges=2, budget=budget))
    for _ in range(10):
        outcome = await finish(arig.clock, pipeline.settle(script.awaiting))
        assert isinstance(outcome.error, OSError)
    assert len(script.times) == 15
