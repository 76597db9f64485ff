"""Runs `async def` tests, each on a new loop; shares tests out; makes hypothesis repeatable."""

import asyncio
import collections
import importlib
import inspect
import os
import sys

import pytest
from hypothesis import settings

settings.register_profile("carpool", derandomize=True, deadline=None, database=None)
settings.load_profile("carpool")


@pytest.fixture(params=["asyncio"] if sys.platform == "win32" else ["asyncio", "uvloop"])
def loop_factory(request):
    """A test that uses this fixture runs once on each kind of loop."""
    return importlib.import_module(request.param).new_event_loop


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("needs fork, signals or POSIX paths")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With `--dist loadgroup`, a server's tests go to one worker, so that it is started once."""
    for item in items:
        parameters = getattr(item, "callspec", None) and item.callspec.params.values()
        names = {*item.fixturenames, *(p for p in parameters or () if isinstance(p, str))}
        for server in "postgres", "mongo", "mysql", "mariadb", "redis":
            if names & {server, f"{server}_server"}:
                item.add_marker(pytest.mark.xdist_group(server))
                break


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
