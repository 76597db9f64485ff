"""Runs `async def` tests, each on a new loop; shares tests out; makes hypothesis repeatable."""

import asyncio
import collections
import gc
import importlib
import inspect
import os
import sys

import pytest
from hypothesis import settings

SERVERS = "postgres", "mongo", "mysql", "mariadb", "redis"

settings.register_profile("carpool", derandomize=True, deadline=None, database=None)
settings.load_profile("carpool")


@pytest.fixture(params=["asyncio"] if sys.platform == "win32" else ["asyncio", "uvloop"])
def loop_factory(request):
    """A test that uses this fixture runs once on each kind of loop."""
    return importlib.import_module(request.param).new_event_loop


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("needs fork, signals or POSIX paths")


def pytest_addoption(parser):
    parser.addoption("--without-servers", action="store_true", help="leave out their tests")


def server_of(item):
    parameters = getattr(item, "callspec", None) and item.callspec.params.values()
    names = {*item.fixturenames, *(each for each in parameters or () if isinstance(each, str))}
    return next((server for server in SERVERS if names & {server, f"{server}_server"}), None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With `--dist loadgroup`, a server's tests go to one worker, so that it is started once."""
    if config.getoption("--without-servers"):
        items[:] = [item for item in items if server_of(item) is None]
    for item in items:
        if server := server_of(item):
            item.add_marker(pytest.mark.xdist_group(server))


def pytest_collection_finish():
    """Otherwise each full collection of garbage goes over every test and all that they import."""
    gc.freeze()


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
