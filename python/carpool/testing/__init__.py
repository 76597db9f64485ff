"""Tools for testing code that uses carpool."""

from carpool._core.exports import publish as _publish
from carpool.resilience._strategies.chaos import Chaos
from carpool.testing._fake_clock import FakeClock
from carpool.testing._inline import inline

__all__ = ["Chaos", "FakeClock", "inline"]

_publish(globals())
