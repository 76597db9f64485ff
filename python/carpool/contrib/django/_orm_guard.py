"""Keeps a row function from writing through the ORM, whose connection is not the batch's."""

import contextlib
import functools
import inspect
import re
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import django
from django.apps import apps
from django.core.exceptions import SynchronousOnlyOperation
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from carpool.migrations import MigrationContext, RefusedError

_IN_ROW_FUNCTION = ContextVar("carpool_in_row_function", default=False)

_QUOTED = re.compile(r""""[^"]*"|`[^`]*`|'[^']*'""")
# The last three are sent as a connection opens.
_READS = re.compile(r"[\s(]*(SELECT|WITH|EXPLAIN|SET|SHOW|PRAGMA)\b", re.IGNORECASE)
_WRITES_OR_LOCKS = re.compile(r"\b(INSERT|UPDATE|DELETE|MERGE|FOR SHARE)\b", re.IGNORECASE)
_USE_CTX = (
    "Return a patch for this row, and use ctx for others: in an `async def` function, await "
    "ctx.get, ctx.find, ctx.insert, ctx.patch or ctx.delete."
)


class OrmGuard:
    """The `wrap` of Django's `Migrations`."""

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if inspect.iscoroutinefunction(function):

            @functools.wraps(function)
            async def guarded_async(ctx: object, row: object) -> Any:
                return await _awaited(ctx, function(ctx, row))

            return guarded_async

        @functools.wraps(function)
        def guarded(ctx: object, row: object) -> Any:
            with _Guarding(ctx):
                result = function(ctx, row)
            return _awaited(ctx, result) if inspect.isawaitable(result) else result

        return guarded

    def __reduce__(self) -> tuple[Callable[[], "OrmGuard"], tuple[()]]:
        return _in_worker, ()


def _in_worker() -> OrmGuard:
    """A shard's worker needs the apps loaded before it imports a function that names a model."""
    if not apps.ready:
        django.setup()
    watch_connections()
    return OrmGuard()


class _Guarding(contextlib.AbstractContextManager[None]):
    def __init__(self, ctx: object) -> None:
        # A step gets a cursor here. It runs its own transactions, so it may use the ORM.
        self._is_row_function = isinstance(ctx, MigrationContext)

    def __enter__(self) -> None:
        self._token = _IN_ROW_FUNCTION.set(self._is_row_function)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _IN_ROW_FUNCTION.reset(self._token)
        if self._is_row_function and isinstance(error, SynchronousOnlyOperation):
            raise RefusedError(
                f"the function used Django's ORM, outside the batch's transaction. {_USE_CTX}"
            ) from error


async def _awaited(ctx: object, result: Awaitable[Any]) -> Any:
    with _Guarding(ctx):
        return await result


def _refuse_writes(execute: Callable[..., Any], sql: str, *arguments: Any) -> Any:
    if _IN_ROW_FUNCTION.get():
        words = _QUOTED.sub("", str(sql))
        if not _READS.match(words) or _WRITES_OR_LOCKS.search(words):
            raise RefusedError(
                "the function wrote or locked through Django's ORM. That would escape the batch's "
                f"transaction, and be repeated whenever the batch is. {_USE_CTX}"
            )
    return execute(sql, *arguments)


def _watch(connection: BaseDatabaseWrapper, **_: object) -> None:
    if _refuse_writes not in connection.execute_wrappers:
        # At the front, as `execute_wrapper()` removes its own from the end.
        connection.execute_wrappers.insert(0, _refuse_writes)


def watch_connections() -> None:
    """This thread's, and all that any thread opens from now on."""
    connection_created.connect(_watch)
    for connection in connections.all(initialized_only=True):
        _watch(connection)
