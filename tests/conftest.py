"""Runs `async def` tests, each on a new loop, and makes hypothesis repeatable."""

import asyncio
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
