"""Measures carpool beside its peers. A benchmark is a test that takes the `bench` fixture:

    def test_sorting(bench):
        bench.race(
            "Sorting",                        # the table
            "10,000 shuffled numbers",        # the workload
            {"carpool": ours, "peer": theirs},
            setup=lambda name: shuffled(10_000),
            check=lambda result, numbers: result == sorted(numbers),
            per=(10_000, "number"),
            target=2,
        )
        bench.figures("Memory", "a waiting load", {"bytes": size}, target="< 400", met=size < 400)
        bench.series("Batch size", "carpool", rows, sizes, axes=("rows done", "rows in a batch"))

A wrong result fails the test. A missed target is reported, and fails nothing.

`make bench` prints the tables as Markdown, and saves them and the charts under .benchmarks/.
Pass it options in ARGS:

    -k sizer               only some benchmarks
    --charts=docs/charts   draw the charts there
"""

import asyncio
import contextlib
import gc
import inspect
import statistics
import time
from dataclasses import dataclass, field

CLOCKS = {"cpu": time.process_time, "wall": time.perf_counter}


@dataclass
class Race:
    table: str
    workload: str
    clock: str
    unit: str
    seconds: dict[str, float]  # For each contender, the median round's time per unit.
    targets: dict[str, float]

    @property
    def speedups(self):
        """How many times as fast as each peer the first contender is."""
        (_, ours), *peers = self.seconds.items()
        return {name: theirs / ours for name, theirs in peers}


@dataclass
class Figures:
    table: str
    row: str
    values: dict[str, object]
    target: str | None
    met: bool | None


@dataclass
class Series:
    chart: str
    label: str
    x: list[float]
    y: list[float]
    axes: tuple[str, str]
    dots: bool


@dataclass
class Results:
    races: list[Race] = field(default_factory=list)
    figures: list[Figures] = field(default_factory=list)
    series: list[Series] = field(default_factory=list)


class Bench:
    def __init__(self, results):
        self._results = results

    def race(
        self,
        table,
        workload,
        contenders,
        *,
        check,
        setup=None,
        per=(1, "run"),
        target=None,
        clock="cpu",
        rounds=7,
        warmup=1,
        loop_factory=None,
    ):
        """Time each of `contenders`, names mapped to functions, once a round. carpool comes first.

        `setup(name)` runs before each timed call. What it returns is passed to the contender, and
        to `check` after the result. If that is a context manager it is entered, its value is
        passed instead, and it is left after the check. `check(result)` asserts, or returns whether
        the result is right. Any of these may be async: a race has one loop, from `loop_factory`.
        Plain contenders run with no loop running, and the test itself is a plain function.

        `per` is how many of what one call handles. `target` is how many times as fast as the
        fastest peer carpool should be, or a mapping of peers' names to that; 1 / 1.5 means within
        1.5 times the peer's time. `clock` is "cpu" (all threads of this process) or "wall".

        Returns each contender's median seconds per unit.
        """
        count, unit = per
        names = list(contenders)
        times = {name: [] for name in names}
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            for turn in range(-warmup, rounds):
                # Each round starts with another contender, so that none always goes first.
                first = turn % len(names)
                for name in names[first:] + names[:first]:
                    seconds = _lap(runner, name, contenders[name], setup, check, CLOCKS[clock])
                    if turn >= 0:
                        times[name].append(seconds / count)
        medians = {name: statistics.median(times[name]) for name in names}
        if not isinstance(target, dict):
            target = {} if target is None else {min(names[1:], key=medians.get): target}
        assert set(target) <= set(names[1:]), "a target names a peer that did not run"
        self._results.races.append(Race(table, workload, clock, unit, medians, target))
        return medians

    def figures(self, table, row, values, *, target=None, met=None):
        """Add a row of `values`, by column name, with its `target` in words and if it was `met`."""
        met = None if met is None else bool(met)
        values = {name: v.item() if hasattr(v, "item") else v for name, v in values.items()}
        self._results.figures.append(Figures(table, row, values, target, met))

    def series(self, chart, label, x, y, *, axes, dots=False):
        """Add a line, or `dots`, to a chart. Each y label in `axes` gets a logarithmic panel."""
        x, y = [float(value) for value in x], [float(value) for value in y]
        self._results.series.append(Series(chart, label, x, y, axes, dots))


def _lap(runner, name, contender, setup, check, clock):
    """The time of one call of `contender`, whose result is checked."""

    def finish(value):
        return runner.run(_awaited(value)) if inspect.isawaitable(value) else value

    with contextlib.ExitStack() as stack:
        arguments = []
        if setup is not None:
            state = finish(setup(name))
            if isinstance(state, contextlib.AbstractAsyncContextManager):
                manager, state = state, finish(state.__aenter__())
                stack.push(lambda *error: finish(manager.__aexit__(*error)))
            elif isinstance(state, contextlib.AbstractContextManager):
                state = stack.enter_context(state)
            arguments.append(state)

        # The collector stays on, as in production, but nobody pays for another's garbage.
        gc.collect()
        start = clock()
        result = contender(*arguments)
        seconds = clock() - start
        if inspect.isawaitable(result):
            result, waited = runner.run(_timed(result, clock))
            seconds += waited
        verdict = finish(check(result, *arguments))
        assert verdict is None or verdict, f"{name} gave a wrong result"
    return seconds


async def _awaited(awaitable):
    return await awaitable


async def _timed(awaitable, clock):
    start = clock()
    result = await awaitable
    return result, clock() - start
