"""Joins the harness to pytest and pytest-benchmark. harness.py says how to write a benchmark."""

import dataclasses
from pathlib import Path

import pytest
from pytest_benchmark.utils import get_tag

from benches import charts, report
from benches.harness import Bench, Results

RESULTS = pytest.StashKey[Results]()


def pytest_addoption(parser):
    parser.addoption("--charts", type=Path, default=".benchmarks", help="where to draw the charts")


def pytest_configure(config):
    config.stash[RESULTS] = Results()
    option = config.option
    option.benchmark_autosave = get_tag()
    option.benchmark_columns = option.benchmark_columns or ["median", "min", "iqr", "rounds"]
    # pytest-benchmark's own tables add nothing to ours, unless they compare two runs.
    option.benchmark_quiet = not option.benchmark_compare


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(1800))


@pytest.fixture
def bench(benchmark, request):
    yield Bench(benchmark, request.config.stash[RESULTS])
    benchmark.skipped = True  # Or it warns that it timed nothing itself.


def pytest_benchmark_update_json(config, output_json):
    output_json["carpool"] = dataclasses.asdict(config.stash[RESULTS])


def pytest_terminal_summary(terminalreporter, config):
    results = config.stash[RESULTS]
    if results != Results():
        terminalreporter.section("results")
        terminalreporter.line(report.markdown(results) + "\n")
        for path in charts.draw(results, config.option.charts):
            terminalreporter.line(f"Drew {path}")
