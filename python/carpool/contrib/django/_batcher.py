"""A `ThreadBatcher` whose threads treat their database connections as a request does."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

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
        if _is_plain(on_error := options.get("on_error")):
            options["on_error"] = _like_a_request(on_error)
        super().__init__(_like_a_request(run) if _is_plain(run) else run, **options)


def _is_plain(fn: object) -> TypeGuard[Callable[..., Any]]:
    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    return callable(fn) and not any(is_kind(fn) for is_kind in kinds)


def _like_a_request(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def batch(*arguments: Any) -> Any:
        _close_old_connections()
        try:
            return run(*arguments)
        finally:
            _close_old_connections()

    return batch


def _close_old_connections() -> None:
    for connection in connections.all(initialized_only=True):
        # Under `carpool.testing.inline()`, that transaction is the test's own.
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()
