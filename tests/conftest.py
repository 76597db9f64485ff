"""Runs `async def` tests, each on a new loop, and makes hypothesis repeatable."""

import asyncio
import collections
import importlib
import inspect
import sys

import pytest
from hypothesis import settings

settings.register_profile("carpool", derandomize=True, deadline=None, database=None)
settings.load_profile("carpool")


@pytest.fixture(params=["asyncio"] if sys.platform == "win32" else ["asyncio", "uvloop"])
def loop_factory(request):
    """A test that uses this fixture runs once on each kind of loop."""
    return importlib.import_module(request.param).new_event_loop


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    if not inspect.iscoroutinefunction(test):
        return None
    with asyncio.Runner(loop_factory=fixtures.get("loop_factory")) as runner:
        runner.run(test(**{name: fixtures[name] for name in inspect.signature(test).parameters}))
    return True


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip, however many tests it stopped."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(each.longrepr[2].removeprefix("Skipped: ") for each in skipped)
    for reason, count in reasons.items():
        terminalreporter.write_line(f"{count} skipped: {reason}", yellow=True)
