import contextlib

import pytest

from carpool.resilience import AdaptiveConcurrency, ConcurrencyRejectedError, Timeout
from tests.resilience.helpers import Rig, Slow
from tests.resilience.simulation import Phase, healthy_callers, simulate


@pytest.mark.parametrize(
    ("capacity", "spread", "seed"),
    [(40, 0, 0), (40, 0.2, 1), (16, 0.2, 2), (16, 0.5, 0)],
)
def test_it_follows_a_capacity_that_drops_to_a_quarter_and_returns(capacity, spread, seed):
    phases = [Phase(20, each, rate=capacity * 15) for each in (capacity, capacity // 4, capacity)]
    for phase in simulate(AdaptiveConcurrency(), phases, spread=spread, seed=seed):
        assert phase.goodput >= 0.9
        assert phase.slowdown < 2


def test_it_follows_a_service_that_sheds_load():
    limit = AdaptiveConcurrency()
    phases = [Phase(15, each, rate=600) for each in (40, 10)]
    assert min(phase.goodput for phase in simulate(limit, phases, sheds=True)) > 0.85
    assert 7 <= limit.limit <= 12


def test_a_service_that_becomes_slower_for_good_is_not_starved():
    phases = [Phase(5, 20, rate=300), Phase(20, 20, 100, latency=0.3), Phase(20, 20, 100, 0.3)]
    assert simulate(AdaptiveConcurrency(), phases)[-1].goodput >= 0.9


def test_a_service_that_becomes_quicker_is_not_left_with_a_queue():
    phases = [Phase(15, 20, 100, latency=0.3), Phase(10, 20, rate=300)]
    assert simulate(AdaptiveConcurrency(), phases)[-1].slowdown < 2


def test_it_recovers_from_starting_too_high():
    phases = simulate(AdaptiveConcurrency(100), [Phase(20, 10, 200), Phase(10, 10, 200)])
    assert (phases[-1].goodput >= 0.9, phases[-1].slowdown < 2) == (True, True)


def test_a_load_that_the_service_can_bear_is_let_through():
    limit = AdaptiveConcurrency()
    assert simulate(limit, [Phase(5, 999, 200), Phase(15, 999, 200)])[-1].rejected == 0
    assert limit.limit < 200


def test_the_limit_stays_within_its_bounds():
    limit = AdaptiveConcurrency(min_limit=4, max_limit=12)
    simulate(limit, [Phase(3, 999, 300)])
    assert limit.limit == 12
    simulate(limit, [Phase(9, 1, 300)], sheds=True)
    assert limit.limit == 4


@pytest.mark.parametrize(
    ("options", "step", "limit"),
    [
        ({}, TimeoutError, 7),
        ({}, KeyError, 10),
        ({"on": KeyError}, KeyError, 7),
        ({"on": KeyError}, Slow(2), 7),
        ({"on_result": lambda status: status == 429}, 429, 7),
    ],
)
def test_what_counts_as_overload(rig, options, step, limit):
    adaptive = AdaptiveConcurrency(**options)
    for _ in range(8):
        rig.settle(rig.pipeline(adaptive, Timeout(1)), rig.script(step))
    assert adaptive.limit == limit
    assert [e.limit for e in rig.events if e.kind == "limit_change"] == [7] * (limit == 7)


async def test_calls_beyond_the_limit_queue_or_are_rejected(arig):
    pipeline, script = arig.pipeline(AdaptiveConcurrency(2, max_queued=1)), arig.script(Slow(1))
    tasks = [await arig.start(pipeline, script) for _ in range(4)]
    await arig.clock.advance(2)
    assert (script.times, type(tasks[3].exception())) == ([0, 0, 1], ConcurrencyRejectedError)


def test_very_uneven_latencies_cost_some_goodput_but_leave_no_queue():
    phases = [Phase(20, each, rate=600) for each in (40, 10, 40)]
    for phase in simulate(AdaptiveConcurrency(), phases, spread=0.8):
        assert phase.goodput >= 0.85
        assert phase.slowdown < 2


@pytest.mark.parametrize(("callers", "share", "factor"), [(8, 0.2, 20), (10, 0.02, 100), (9, 0, 1)])
def test_uneven_calls_to_a_healthy_service_are_not_rejected(callers, share, factor):
    def latency(chance):
        return 0.01 * (factor if chance.random() < share else 1)

    assert healthy_callers(AdaptiveConcurrency(), callers, latency, 5000, seed=0) == 0


def test_streams_that_succeed_count_too():
    rig, limit = Rig(), AdaptiveConcurrency()
    pipeline = rig.pipeline(limit)

    def tokens(n):
        if n % 100 == 0:
            raise TimeoutError
        yield n
        rig.clock.advance_sync(n % 7)

    for n in range(1000):
        with contextlib.suppress(TimeoutError):
            list(pipeline.stream_sync(tokens, n))
    assert limit.limit >= 9
