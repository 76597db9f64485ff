"""Joins the harness to pytest. harness.py says how to write a benchmark."""

import time
from pathlib import Path

import pytest

from benches import charts, report
from benches.harness import Bench, Results

RESULTS = pytest.StashKey[Results]()
SAVED = Path(".benchmarks")


def pytest_addoption(parser):
    parser.addoption("--charts", type=Path, default=SAVED, help="where to draw the charts")


def pytest_configure(config):
    config.stash[RESULTS] = Results()


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(1800))


@pytest.fixture
def bench(request):
    return Bench(request.config.stash[RESULTS])


def pytest_terminal_summary(terminalreporter, config):
    results = config.stash[RESULTS]
    if results != Results():
        tables = report.markdown(results) + "\n"
        SAVED.mkdir(exist_ok=True)
        (SAVED / time.strftime("%Y%m%d-%H%M%S.md")).write_text(tables, encoding="utf-8")
        terminalreporter.section("results")
        terminalreporter.line(tables)
        for path in charts.draw(results, config.option.charts):
            terminalreporter.line(f"Drew {path}")
