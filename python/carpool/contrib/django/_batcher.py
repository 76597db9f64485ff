"""A `ThreadBatcher` whose threads treat their database connections as a request does."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from django.db import connections

import carpool

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class ThreadBatcher(carpool.ThreadBatcher[_Item, _Result]):
    """`carpool.ThreadBatcher` for a bulk function that uses the ORM. It takes the same arguments.

    Django drops broken and expired connections when a request starts or ends, which never happens
    on a batcher's thread. This one does so around each batch, so it outlives a server's restart.
    """

    def __init__(self, run: Callable[[list[_Item]], Any], **options: Any) -> None:
        # Anything else is left for the base class to refuse.
        is_plain = callable(run) and not inspect.iscoroutinefunction(run)
        super().__init__(_like_a_request(run) if is_plain else run, **options)


def _like_a_request(run: Callable[[list[_Item]], Any]) -> Callable[[list[_Item]], Any]:
    @functools.wraps(run)
    def batch(items: list[_Item]) -> Any:
        _close_old_connections()
        try:
            return run(items)
        finally:
            _close_old_connections()

    return batch


def _close_old_connections() -> None:
    for connection in connections.all(initialized_only=True):
        # Under `carpool.testing.inline()`, that transaction is the test's own.
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()
