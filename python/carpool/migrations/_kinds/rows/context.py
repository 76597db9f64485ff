"""`MigrationContext`: how a migration's function reaches the rest of the database."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from carpool.migrations._model.errors import RefusedError
from carpool.migrations._model.values import Row

if TYPE_CHECKING:
    from carpool.migrations._kinds.rows.access import Access

_T = TypeVar("_T")


class MigrationContext:
    """The `ctx` of `fn(ctx, row)`. It lasts for that one call, and each method must be awaited.

    Everything runs in the batch's transaction and counts toward its limits. An error from any
    method rolls the batch back, even if it is caught. A composite key is a tuple.
    """

    # The runner fills these in. Users never make one.
    __slots__ = ("_access", "_calls", "_ended", "_ref")
    _access: Access
    _calls: list[Any]
    _ended: bool
    _ref: Any

    def get(self, table: str, key: Any) -> Coroutine[Any, Any, Row | None]:
        """The row with this primary key, or None."""
        if self._ended:
            raise self._too_late("get")
        self._calls.append(call := self._access.get(self, table, key))
        return call

    def find(self, table: str, /, **equal: Any) -> Coroutine[Any, Any, list[Row]]:
        """The rows whose columns have these values, in key order. None matches NULL."""
        return self._call(self._access.find, table, equal)

    def query(self, sql: Any, params: Any = None) -> Coroutine[Any, Any, list[Row]]:
        """The rows of a query. Parameters are in the driver's style."""
        return self._call(self._access.query, sql, params)

    def insert(self, table: str, row: Mapping[str, Any]) -> Coroutine[Any, Any, Any]:
        """Insert a row, and return its key."""
        return self._call(self._access.insert, table, row)

    def patch(self, table: str, key: Any, patch: Mapping[str, Any]) -> Coroutine[Any, Any, bool]:
        """Write these columns of a row, and return whether there was one."""
        return self._call(self._access.patch, table, key, patch)

    def delete(self, table: str, key: Any) -> Coroutine[Any, Any, bool]:
        """Delete a row, and return whether there was one."""
        return self._call(self._access.delete, table, key)

    def execute(self, sql: Any, params: Any = None) -> Coroutine[Any, Any, int]:
        """Run one statement, and return how many rows it wrote."""
        return self._call(self._access.execute, sql, params)

    def _call(
        self, method: Callable[..., Coroutine[Any, Any, _T]], *args: object
    ) -> Coroutine[Any, Any, _T]:
        if self._ended:
            raise self._too_late(method.__name__)
        self._calls.append(call := self._access.guarded(self, method, args))
        call.__name__ = method.__name__  # type: ignore[attr-defined]
        return call

    def _too_late(self, name: str) -> RefusedError:
        error = RefusedError(
            f"ctx.{name}() was called after its row had ended. "
            "Use each ctx only until the function that was given it returns."
        )
        self._access.doom(error, self._ref)
        return error

    def _end(self, ref: Any) -> None:
        """The row has ended. Doom the batch if a call has not."""
        self._ended, self._ref = True, ref
        for call in self._calls:
            if call.cr_frame is not None:
                error = RefusedError(
                    f"ctx.{call.__name__}() was never awaited. "
                    "Make the function `async def`, and await every call before it returns."
                )
                self._access.doom(error, self._ref)
                if inspect.getcoroutinestate(call) == inspect.CORO_CREATED:
                    call.close()
