import gc
import logging

import pytest

from carpool.testing import FakeClock


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture(autouse=True)
def _on_each_loop(loop_factory, caplog):
    """Every test here runs on asyncio and on uvloop, and must leave nothing in the loop's log."""
    yield
    gc.collect(1)
    logged = [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]
    assert not logged
