"""Keeps a migration's function from writing through an ORM, whose connection is not the batch's."""

import functools
import inspect
import os
import re
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from types import GeneratorType
from typing import Any, NamedTuple

from carpool.migrations import RefusedError
from carpool.migrations.adapters import Database

_NOT_CODE = re.compile(r""""[^"]*"|`[^`]*`|'[^']*'|/\*.*?\*/|--[^\n]*|\.\w+""", re.DOTALL)
# All but the first three are sent as a connection or a transaction opens, or a table is reflected.
_READS = re.compile(r"[\s(]*((SELECT|WITH|EXPLAIN|SET|SHOW|PRAGMA|DESCRIBE)\b|BEGIN\s*$)", re.I)
_WRITES_OR_LOCKS = re.compile(r"\b(INSERT|UPDATE|DELETE|MERGE|FOR SHARE|FOR KEY SHARE)\b", re.I)
_LOCAL = "", "localhost", "127.0.0.1", "::1"
_USE_CTX = (
    "Return a patch for this row, and use ctx for others: in an `async def` function, await "
    "ctx.get, ctx.find, ctx.insert, ctx.patch or ctx.delete."
)


class _Call(NamedTuple):
    database: Database
    external: bool


_CALL: ContextVar[_Call | None] = ContextVar("carpool_function_call", default=None)


def guarded(
    function: Callable[..., Any],
    database: Database,
    *,
    external: bool,
    misuse: type[Exception] | tuple[()] = (),
) -> Callable[..., Any]:
    """`misuse` is what the ORM raises when it cannot be used from the function at all."""
    call = _Call(database, external)
    refusal = f"the function used the ORM, outside the batch's transaction. {_USE_CTX}"

    async def awaited(start: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        token = _CALL.set(call)
        try:
            return await start(*arguments)
        except misuse as error:
            raise RefusedError(refusal) from error
        finally:
            _CALL.reset(token)

    def plain(ctx: object, given: object) -> Any:
        token = _CALL.set(call)
        try:
            if type(result := function(ctx, given)) is GeneratorType:
                result = list(result)
        except misuse as error:
            raise RefusedError(refusal) from error
        finally:
            _CALL.reset(token)
        if type(result) is dict or result is given or not inspect.isawaitable(result):
            return result
        return awaited(lambda: result)

    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    return functools.partial(awaited, function) if is_async else plain


def refuse_write(sql: object, orm: str, target: Callable[[], Database]) -> None:
    """For each statement of the ORM's. An outside call may write to another database."""
    if (call := _CALL.get()) is None:
        return
    words = _NOT_CODE.sub("", str(sql))
    if _READS.match(words) and not _WRITES_OR_LOCKS.search(words):
        return
    is_same = _identity(target()) == _identity(call.database)
    if is_same or not call.external:
        advice = _USE_CTX if is_same else f"{_USE_CTX} For another database, pass external=True."
        raise RefusedError(
            f"the function wrote or locked through {orm}. That would escape the batch's "
            f"transaction, and be repeated whenever the batch is. {advice}"
        )


def _identity(database: Database) -> tuple[str, ...]:
    if database.vendor == "sqlite":
        return (os.path.realpath(database.name.removeprefix("file:").partition("?")[0]),)
    is_local = database.host in _LOCAL or database.host.startswith("/")
    return database.vendor, "" if is_local else database.host.lower(), database.name
