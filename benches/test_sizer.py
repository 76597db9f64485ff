"""The sizer on skewed traces. Attempts are counted, so only the last benchmark needs quiet."""

import math
import statistics

import numpy as np

from benches import yardsticks
from benches.report import TIMES
from benches.traces import DOCUMENTS, LIMITS, SHAPES, trace
from carpool import BatchSizer, simulate

SEEDS = range(20)
SKEWED = [name for name in SHAPES if name != "slow link"]
TARGETS = {"default": 0.5, "auto": "auto"}


def replay(table, target):
    run = simulate(BatchSizer(LIMITS, target=target), table.costs, overhead=table.overhead)
    assert run.sizes.sum() >= DOCUMENTS and run.attempts == len(run.sizes)
    return run


def test_attempts(bench):
    for name in SHAPES:
        table = trace(name)
        inputs = table.costs, LIMITS, table.overhead
        safe = yardsticks.best_safe_size(*inputs)
        row = {
            "fixed 100": DOCUMENTS // 100 if yardsticks.is_safe(100, *inputs) else "fails",
            "best safe fixed size": f"{math.ceil(DOCUMENTS / safe):,} (of {safe:,})",
            "plain rule": yardsticks.plain_rule(*inputs),
        }
        for label, target in TARGETS.items():
            run = replay(table, target)
            row[label] = f"{run.attempts:,} ({run.failures} failed)"
        row["perfect foresight"] = yardsticks.perfect_foresight(*inputs)
        bench.figures("Sizer: attempts, failures included", name, row)


def test_targets(bench):
    ratios = {label: np.empty((len(SEEDS), len(SKEWED))) for label in TARGETS}
    for seed in SEEDS:
        for column, name in enumerate(SKEWED):
            table = trace(name, seed)
            plain = yardsticks.plain_rule(table.costs, LIMITS, table.overhead)
            for label, target in TARGETS.items():
                ratios[label][seed, column] = replay(table, target).attempts / plain

    def report(row, values, most, unit=TIMES):
        figures = {"median": statistics.median(values), "worst": max(values)}
        title = f"Sizer: targets, over {len(SEEDS)} seeds"
        bench.figures(title, row, figures, target=f"{most}{unit}", met=max(values) <= most)

    for label in TARGETS:
        report(f"{label} against the plain rule, worst trace", ratios[label].max(axis=1), 1.1)
    means = [statistics.geometric_mean(row) for row in ratios["auto"]]
    report("auto against the plain rule, geometric mean", means, 0.7)
    for label, target in TARGETS.items():
        attempts = [replay(trace("slow link", seed), target).attempts for seed in SEEDS]
        report(f"{label} on the slow link", attempts, 200, " attempts")


def test_size_follows_the_table(bench):
    table, chart = trace("clusters"), "Batch size on a skewed table"
    starts = np.arange(0, DOCUMENTS, 250)
    means = table.bytes.reshape(len(starts), -1).mean(axis=1)
    bench.series(chart, "documents", starts, means, axes=("documents done", "mean bytes"))

    done, finished, failed = 0, [], []
    for size in replay(table, "auto").sizes:
        fits = all(
            column[done : done + size].sum() + table.overhead.get(name, 0) <= LIMITS[name]
            for name, column in table.costs.items()
        )
        (finished if fits else failed).append((done, size))
        done += size if fits else 0
    assert done == DOCUMENTS

    axes = "documents done", "documents in a batch"
    safe = yardsticks.best_safe_size(table.costs, LIMITS, table.overhead)
    finished[-1:] = [(DOCUMENTS, finished[-2][1])]  # The last batch is only the remainder.
    bench.series(chart, 'target="auto"', *zip(*finished, strict=True), axes=axes)
    bench.series(chart, "best safe fixed size", [0, DOCUMENTS], [safe, safe], axes=axes)
    bench.series(chart, "failed attempts", *zip(*failed, strict=True), axes=axes, dots=True)


def test_cost_of_a_record(bench):
    def record(sizer):
        for _ in range(2000):
            size = sizer.size
            sizer.record(size, {"bytes": size * 1024, "rows": size, "time": size * 2e-5})
        return sizer.size

    bench.race(
        "Sizer: cost",
        "three metrics",
        {"carpool": record},
        setup=lambda _: BatchSizer(LIMITS),
        check=lambda size, _: size == 8192,
        per=(2000, "record"),
    )
