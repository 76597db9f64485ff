"""`ConvexDeployment`, and the arguments of `Migrations.convex`."""

import functools
from collections.abc import Callable, Mapping

from carpool._core.options import wrong_type
from carpool.migrations._api.checks import optional, step_limits
from carpool.migrations._engine.blocking import blocking
from carpool.migrations._kinds.convex.address import (
    Address,
    checked_key,
    checked_url,
    function_name,
)
from carpool.migrations._kinds.convex.answers import METRICS, Unavailable
from carpool.migrations._kinds.convex.client import Client
from carpool.migrations._kinds.convex.kind import ConvexKind
from carpool.migrations._model.errors import UnreachableError, unknown
from carpool.migrations._model.specs import Limits, named_limits


class ConvexDeployment:
    """A Convex deployment, to ask which migrations it knows of.

    Args:
        url: As for `Migrations.convex`.
        key: As for `Migrations.convex`.
    """

    def __init__(self, url: str | None = None, *, key: str | None = None) -> None:
        self._address = _address(url, key)

    @property
    def url(self) -> str:
        """The URL that was given, or else the one that the variables or the key name."""
        return self._address.url()

    async def started(self) -> list[str]:
        """The names of the last 1,000 migrations that any tool has started there, oldest first."""
        client = Client(self._address)
        try:
            return await client.started()
        except Unavailable as error:
            raise UnreachableError(str(error)) from None
        finally:
            await client.close()

    started_sync = blocking(started)


def kind(
    name: object, url: object, key: object, limits: object
) -> tuple[str, Callable[[], ConvexKind]]:
    """The migration's name as the component stores it, and what makes a run of it."""
    name = function_name(name)
    return name, functools.partial(ConvexKind, name, _address(url, key), _overrides(limits))


def _address(url: object, key: object) -> Address:
    return Address(optional(checked_url, url, "url"), optional(checked_key, key, "key="))


def _overrides(limits: object) -> dict[str, float | None]:
    named = limits
    if isinstance(limits, Limits):  # Convex holds no locks.
        named = {k: v for k, v in named_limits(limits).items() if k != "lock_time"}
    if named is None:
        return {}
    if not isinstance(named, Mapping):
        raise wrong_type("limits", "a mapping of metric names to limits, or a Limits", limits)
    known = [*METRICS, "time"]
    for metric in named:
        if metric not in known:
            raise unknown("metric", metric, known, "Convex")
    return {**dict.fromkeys(named), **step_limits(named)}
