"""How the size behaves over many batches: overhead, the automatic target and skewed tables."""

import statistics

import numpy as np
import pytest

from benches import traces
from benches.yardsticks import plain_rule
from carpool import BatchSizer, simulate

both_targets = pytest.mark.parametrize("target", [0.5, "auto"])


def drive(sizer, seconds, batches):
    """Run full batches that take `seconds(count)`, and return each one's size and time."""
    sizes, times = [], []
    for _ in range(batches):
        sizes.append(sizer.size)
        times.append(seconds(sizer.size))
        if times[-1] > 1:
            sizer.record_failure(sizes[-1], "time")
        else:
            sizer.record(sizes[-1], {"time": times[-1]})
    return np.array(sizes), np.array(times)


@pytest.mark.parametrize("overhead", [0.45, 0.49, 0.5, 0.55, 0.7, 0.9])
@pytest.mark.parametrize(("target", "share"), [(0.5, 0.5), ("auto", 0.9)])
def test_the_target_applies_above_the_overhead(overhead, target, share):
    sizer = BatchSizer({"time": 1}, target=target)
    sizes, times = drive(sizer, lambda count: overhead + count * 3e-5, 60)
    assert sizes.min() > 50 and times.max() < 1
    assert times[-1] == pytest.approx(overhead + share * (1 - overhead), abs=0.005)


@both_targets
@pytest.mark.parametrize("seed", range(10))
def test_overhead_is_found_through_noise(target, seed):
    rng = np.random.default_rng(seed)
    sizer = BatchSizer({"time": 1}, target=target)
    sizes, times = drive(sizer, lambda n: (0.55 + n * 3e-5) * rng.lognormal(0, 0.05), 100)
    assert sizes.min() > 20 and np.median(sizes[50:]) > 5000
    assert (times > 1).sum() <= 10


def test_overhead_may_come_and_go():
    sizer = BatchSizer({"time": 1})
    for overhead, settled in (0, 0.5), (0.6, 0.8), (0, 0.5):
        sizes, times = drive(sizer, lambda count, fixed=overhead: fixed + count * 1e-4, 40)
        assert sizes.min() >= 100
        assert times[-1] == pytest.approx(settled, abs=0.01)


def test_overhead_past_the_limit_holds_the_size():
    sizer = BatchSizer({"time": 1})
    assert [sizer.record(sizer.size, {"time": 1.25}) for _ in range(20)] == [40] * 20


def test_a_slow_link_that_carried_single_items_can_still_grow():
    sizer = BatchSizer({"time": 1})
    for _ in range(1000):
        sizer.record(1, {"time": 0.6})
    sizes, _ = drive(sizer, lambda count: 0.6 + count * 1e-4, 20)
    assert sizes[-1] == pytest.approx(2000, rel=0.05)


def test_items_that_only_fit_alone_cost_few_failures():
    run = simulate(BatchSizer({"bytes": 10}, initial=1), {"bytes": np.full(1000, 6)})
    assert run.failures <= 10


def test_batches_that_stop_early_are_not_taken_for_overhead():
    sizer = BatchSizer({"bytes": 100}, initial=7000)
    sizer.record(7000, {"bytes": 50})
    assert sizer.record(3000, {"bytes": 75}) == 2000
    assert sizer.record(30, {"bytes": 75}) == 20


def test_a_steady_climb_is_not_taken_for_overhead():
    costs = np.geomspace(1e-4, 1e-2, 100_000)
    run = simulate(BatchSizer({"bytes": 1}), {"bytes": costs})
    shares = np.add.reduceat(costs, run.sizes.cumsum() - run.sizes)
    assert run.failures == 0 and np.median(shares) < 0.52


@pytest.mark.parametrize(("target", "share"), [(0.5, 0.5), ("auto", 0.9)])
def test_a_heavy_stretch_leaves_no_trace(target, share):
    sizer = BatchSizer({"time": 1}, initial=20, target=target)
    drive(sizer, lambda count: count * 0.02, 20)
    _, times = drive(sizer, lambda count: count * 1e-4, 20)
    assert times[4:] == pytest.approx(share, abs=0.001)


def test_auto_aims_lower_the_wider_the_spread():
    def mean_time(sigma):
        rng = np.random.default_rng(0)
        sizer = BatchSizer({"time": 1}, target="auto")
        _, times = drive(sizer, lambda count: count * 1e-4 * rng.lognormal(0, sigma), 400)
        assert (times > 1).mean() < 0.12
        return times[20:].mean()

    steady, varied, wild = map(mean_time, [0, 0.1, 0.3])
    assert steady == pytest.approx(0.9, abs=0.001)
    assert steady - 0.05 > varied > wild + 0.05 > 0.5


def against_the_plain_rule(costs, overhead, target):
    run = simulate(BatchSizer(traces.LIMITS, target=target), costs, overhead=overhead)
    return run.attempts / plain_rule(costs, traces.LIMITS, overhead)


@pytest.mark.parametrize("seed", [101, 102])
def test_attempts_on_the_benchmark_traces(seed):
    tables = {name: traces.trace(name, seed) for name in traces.SHAPES}
    slow = tables.pop("slow link")
    ratios = {}
    for target in 0.5, "auto":
        sizer = BatchSizer(traces.LIMITS, target=target)
        assert simulate(sizer, slow.costs, overhead=slow.overhead).attempts <= 200
        ratios[target] = [
            against_the_plain_rule(table.costs, table.overhead, target) for table in tables.values()
        ]
        assert max(ratios[target]) <= 1.1
    assert statistics.geometric_mean(ratios["auto"]) <= 0.7


ROWS = np.arange(300_000)
SHAPES = {
    "steps": lambda rng: rng.choice([1, 4, 20, 100], 20).repeat(len(ROWS) // 20),
    "sawtooth": lambda rng: 1 + ROWS % 50_000 / 1000,
    "waves": lambda rng: 10 * np.exp(1.5 * np.sin(ROWS / 3000)),
    "falling": lambda rng: np.linspace(60, 1, len(ROWS)),
    "bimodal": lambda rng: np.where(rng.random(len(ROWS)) < 0.01, 1000, 1),
    "rare giants": lambda rng: np.where(rng.random(len(ROWS)) < 1e-4, 20_000, 2),
    "short runs": lambda rng: np.where(rng.random(len(ROWS) // 50) < 0.005, 1000, 2).repeat(50),
}


@both_targets
@pytest.mark.parametrize("shape", SHAPES)
def test_other_shapes_take_no_more_attempts_than_the_plain_rule(shape, target):
    rng = np.random.default_rng(0)
    costs = {"bytes": SHAPES[shape](rng) * rng.uniform(300, 700, len(ROWS))}
    assert against_the_plain_rule(costs, None, target) <= 1.1
