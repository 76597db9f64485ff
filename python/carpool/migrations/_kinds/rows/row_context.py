"""The `ctx` that a row is given. It keeps track of the row's calls, and hands them on."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from carpool.migrations._kinds.rows.context import MigrationContext
from carpool.migrations._kinds.rows.lookups import Lookups
from carpool.migrations._kinds.rows.writes import Writes
from carpool.migrations._kinds.scan.writer import Writer
from carpool.migrations._model.errors import RefusedError
from carpool.migrations._model.values import Row

_T = TypeVar("_T")


class Services(NamedTuple):
    """What the contexts of one page share."""

    lookups: Lookups
    writes: Writes
    fail: Callable[[BaseException, int], None]  # hears of every error, caught or not
    on_threads: bool


class RowContext(MigrationContext):
    """Its methods are plain, so that a call is known of even if nobody awaits it."""

    __slots__ = ("_cancelled", "_ended", "_services", "calls", "place", "wrote")

    def __init__(self, services: Services) -> None:
        self._services = services
        self._ended = self.wrote = False
        self._cancelled = ""
        self.calls: list[Any] = []
        self.place = 0  # its row's, in the page

    def __repr__(self) -> str:
        return "<MigrationContext>"

    def get(self, table: object, key: Any) -> Coroutine[Any, Any, Row | None]:
        if self._ended:
            raise self._too_late("get")
        self.calls.append(call := self._get(table, key))
        return call

    async def _get(self, table: object, key: Any) -> Row | None:
        lookups = self._services.lookups
        try:
            return lookups.known(table, key) or await lookups.get(table, key)
        except Exception as error:
            self._services.fail(error, self.place)
            raise

    def find(self, table: object, /, **equal: Any) -> Coroutine[Any, Any, list[Row]]:
        return self._start("find", lambda: self._services.lookups.find(table, equal))

    def query(self, sql: Any, params: Any = None) -> Coroutine[Any, Any, list[Row]]:
        return self._start("query", lambda: self._query(sql, params))

    async def _query(self, sql: Any, params: Any) -> list[Row]:
        found = await self._services.lookups.query(sql, params)
        if found.written is not None:
            await self._services.writes.count_query(
                self._writer("query"), found.written, sql, params
            )
        return found.groups[0]

    def insert(self, table: object, row: Mapping[str, Any]) -> Coroutine[Any, Any, Any]:
        return self._write("insert", Writes.insert, table, row)

    def upsert(
        self, table: object, row: Mapping[str, Any], *, on: str | Iterable[str] | None = None
    ) -> Coroutine[Any, Any, Any]:
        return self._write("upsert", Writes.upsert, table, row, on)

    def patch(self, table: object, key: Any, patch: Mapping[str, Any]) -> Coroutine[Any, Any, bool]:
        return self._write("patch", Writes.patch, table, key, patch)

    def delete(self, table: object, key: Any) -> Coroutine[Any, Any, bool]:
        return self._write("delete", Writes.delete, table, key)

    def execute(self, sql: Any, params: Any = None) -> Coroutine[Any, Any, int]:
        return self._write("execute", Writes.execute, sql, params)

    def _writer(self, name: str) -> Writer:
        writer = self._services.writes.writer(name)
        self.wrote = True
        return writer

    def _write(
        self, name: str, method: Callable[..., Awaitable[_T]], *arguments: object
    ) -> Coroutine[Any, Any, _T]:
        async def write() -> _T:
            try:
                return await method(self._services.writes, self._writer(name), *arguments)
            except asyncio.CancelledError:
                self._cancelled = name
                raise

        return self._start(name, write)

    def _start(self, name: str, call: Callable[[], Awaitable[_T]]) -> Coroutine[Any, Any, _T]:
        if self._ended:
            raise self._too_late(name)
        self.calls.append(started := self._reporting(call))
        started.__name__ = name  # type: ignore[attr-defined]
        return started

    async def _reporting(self, call: Callable[[], Awaitable[_T]]) -> _T:
        try:
            return await call()
        except Exception as error:
            self._services.fail(error, self.place)
            raise

    def _too_late(self, name: str) -> RefusedError:
        error = RefusedError(
            f"ctx.{name}() was called after its row had ended. "
            "Use each ctx only until the function that was given it returns."
        )
        self._services.fail(error, self.place)
        return error

    def left_no_trace(self) -> bool:
        """Whether the row can be skipped with nothing to undo."""
        return not self.wrote and all(call.cr_frame is None for call in self.calls)

    def end(self) -> None:
        """The row has ended. It fails if one of its calls has not."""
        self._ended = True
        if self._cancelled:
            unknown = f"ctx.{self._cancelled}() was cancelled, so what it did is unknown"
            self._services.fail(RefusedError(unknown), self.place)
        for call in self.calls:
            if call.cr_frame is not None:
                error = RefusedError(
                    f"ctx.{call.__name__.lstrip('_')}() was never awaited. "
                    "Make the function `async def`, and await every call before it returns."
                )
                self._services.fail(error, self.place)
                if inspect.getcoroutinestate(call) == inspect.CORO_CREATED:
                    call.close()
