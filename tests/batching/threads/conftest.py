import pytest


@pytest.fixture
def loop_factory():
    """No test here needs a loop, so each runs once."""
