"""The store takes one call at a time, so the rows of a batch take turns at it."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TypeVar

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.rows.patches import Patches
from carpool.migrations._kinds.scan.faults import BulkError, RowError, is_rows_fault
from carpool.migrations._model.errors import FatalError, RefusedError
from carpool.migrations.stores._protocol import Mode, Ref, Store, Table

_T = TypeVar("_T")

_ENDED = "this batch has failed or ended, so it takes no more calls"


class Turns(ABC):
    meter: Meter  # of the transaction that a call runs in

    def __init__(self, store: Store) -> None:
        self.store = store
        self._lock = asyncio.Lock()
        self._closed = False

    @abstractmethod
    async def call(self, operation: Callable[[], Awaitable[_T]], *, flush: bool = True) -> _T:
        """Run `operation` alone. With `flush`, after the patches of the rows that have ended."""

    @abstractmethod
    def sees_patches(self, table: Table) -> bool:
        """Whether the batch's own patches can show in this table."""

    async def call_for_many(
        self, operation: Callable[[], Awaitable[_T]], count: int, *, flush: bool = True
    ) -> _T:
        """`call`, on behalf of `count` rows."""
        try:
            return await self.call(operation, flush=flush)
        except Exception as error:
            if count == 1 or not is_rows_fault(self.store, error):
                raise
            raise BulkError from error

    async def close(self) -> None:
        """Wait for the call in flight. No later one reaches the store."""
        self._closed = True
        async with self._lock:
            pass


class SharedTransaction(Turns):
    """The batch's transaction. Its first error ends it, and is the batch's."""

    def __init__(
        self,
        store: Store,
        table: Table,
        patches: Patches,
        meter: Meter,
        *,
        one_by_one: bool,
        on_event: Callable[[], None],
    ) -> None:
        super().__init__(store)
        self._table, self._patches, self.meter = table, patches, meter
        self._one_by_one, self._on_event = one_by_one, on_event
        self._error: BaseException | None = None
        # Why a call did not finish. The row that made it may yet turn out to be at fault.
        self._breakage: Exception | None = None
        self._stale = False
        self.calls = 0

    def sees_patches(self, table: Table) -> bool:
        return table is self._table or table.has_side_effects or self._table.has_side_effects

    async def call(self, operation: Callable[[], Awaitable[_T]], *, flush: bool = True) -> _T:
        async def between_patches() -> _T:
            if flush:
                await self._send()
            await self._settle()
            result = await operation()
            # The server writes these while the rows that waited for this call go on.
            if self._patches.fill() >= 0.25:
                await self._send()
            return result

        return await self._in_turn(between_patches)

    async def send(self) -> None:
        """Start to write the patches that are waiting."""
        await self._in_turn(self._send)

    async def _in_turn(self, operation: Callable[[], Awaitable[_T]]) -> _T:
        async with self._lock:
            if self._breakage is not None:
                self.abort(self._unexplained())
            if self._closed or self.failed:
                raise RefusedError(_ENDED)
            try:
                self.meter.add()
                return await operation()
            except asyncio.CancelledError:
                self._breakage = FatalError("a ctx call was cancelled, so what it did is unknown")
                raise
            except Exception as error:
                self._breakage = error
                if not is_rows_fault(self.store, error):
                    self.abort(error)
                raise
            finally:
                self.calls += 1
                self._on_event()

    async def _send(self) -> None:
        if self._patches.must_settle():
            await self._settle()
        await self._patches.send()

    async def settle(self) -> None:
        """Leave the store free for the batch's own next call."""
        async with self._lock:
            await self._settle()

    async def _settle(self) -> None:
        if await self._patches.settle():
            # Rows that were read with these, and handled since, did not show what else changed.
            if not self._one_by_one:
                raise BulkError
            self._stale = True

    def note_write(self, table: Table | None) -> None:
        """`ctx` has written to this table, or with None to any."""
        self._stale = self._stale or table is None or table is self._table or table.has_side_effects

    def take_stale(self) -> bool:
        """Whether, since the last time, there was a write that rows read ahead would not show."""
        stale, self._stale = self._stale, False
        return stale

    def fail(self, error: BaseException, ref: Ref) -> None:
        """A `ctx` call of this row has raised."""
        self.abort(RowError(error, ref) if is_rows_fault(self.store, error) else error)

    def abort(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
        self._on_event()

    @property
    def failed(self) -> bool:
        return self._error is not None

    @property
    def is_intact(self) -> bool:
        return self._error is None and self._breakage is None

    def raise_if_failed(self) -> None:
        if not self.is_intact:
            raise self._error or self._unexplained()

    def _unexplained(self) -> BulkError:
        error = BulkError()
        error.__cause__ = self._breakage
        return error


class ShortTransactions(Turns):
    """For a function that runs outside the batch's transaction: one that only reads, each call."""

    def __init__(self, store: Store, limits: Mapping[str, float]) -> None:
        super().__init__(store)
        self._limits = limits

    def sees_patches(self, table: Table) -> bool:
        return False

    async def call(self, operation: Callable[[], Awaitable[_T]], *, flush: bool = True) -> _T:
        async with self._lock, self._transaction():
            self.meter = Meter(self._limits, None)
            return await operation()

    @contextlib.asynccontextmanager
    async def _transaction(self) -> AsyncIterator[None]:
        if self._closed:
            raise RefusedError(_ENDED)
        try:
            await self.store.begin(Mode.READ, self._limits.get("time"))
            yield
        finally:
            await self.store.rollback()
