import pytest

from tests.resilience.helpers import Rig


@pytest.fixture(params=["async", "blocking"])
def rig(request):
    """A test that uses this fixture runs once with each kind of execution."""
    return Rig(blocking=request.param == "blocking")


@pytest.fixture
def arig(loop_factory):
    """For `async def` tests, which run on each kind of loop."""
    return Rig()
