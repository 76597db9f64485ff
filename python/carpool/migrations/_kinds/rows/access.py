"""How the calls of `ctx` reach the store, which takes one at a time."""

import asyncio
import functools
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import TypeVar

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.protocol import Replay
from carpool.migrations._kinds.rows.function import Function
from carpool.migrations._kinds.scan.faults import BulkError, is_rows_fault
from carpool.migrations._kinds.scan.job import Job
from carpool.migrations._kinds.scan.reader import in_short_transaction
from carpool.migrations._kinds.scan.writer import Writer
from carpool.migrations._model.errors import FatalError, RefusedError
from carpool.migrations.stores._protocol import Table

_T = TypeVar("_T")

_ENDED = "this batch has failed or ended, so it takes no more calls"


class NeedsTransaction(Replay):
    """The function was called outside the batch's transaction, and has turned out to use it."""


class Access(ABC):
    """One for each page."""

    def __init__(self, job: Job, function: Function, meter: Meter) -> None:
        self.store, self._table, self._function = job.store, job.scan.table, function
        self.meter = meter  # of the transaction that a call runs in
        self.writer: Writer | None = None
        self.calls = 0
        self.breakage: Exception | None = None  # why a call in that transaction did not finish
        self._lock = asyncio.Lock()
        self._closed = False

    @abstractmethod
    async def call(self, operation: Callable[[], Awaitable[_T]], *, flush: bool = True) -> _T:
        """Run `operation` alone. With `flush`, after the patches of the rows that have ended."""

    @abstractmethod
    def use_transaction(self) -> None:
        """The next call writes, or has to see what the batch has written."""

    def check(self) -> None:
        """Raise if a call has left the batch's transaction unusable."""
        if (error := self.breakage) is None:
            return
        if isinstance(error, FatalError) or is_rows_fault(self.store, error):
            # The row that made that call has not been heard from, so any may be at fault.
            raise BulkError from error
        raise error

    def sees_patches(self, table: Table) -> bool:
        """Whether the batch's own patches can show in this table."""
        own = self._table
        connected = table.name == own.name or table.has_side_effects or own.has_side_effects
        return connected and not self._function.external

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


class SharedTransaction(Access):
    """The batch's transaction. Its first error ends it."""

    def __init__(
        self,
        job: Job,
        function: Function,
        meter: Meter,
        writer: Writer,
        flush: Callable[[], Awaitable[None]],
    ) -> None:
        super().__init__(job, function, meter)
        self.writer, self._flush = writer, flush

    async def close(self) -> None:
        await super().close()
        del self._flush  # It leads back here, and would keep the page until a collection.

    def use_transaction(self) -> None:
        self._function.uses_transaction = True

    async def call(self, operation: Callable[[], Awaitable[_T]], *, flush: bool = True) -> _T:
        async with self._lock:
            self.check()
            if self._closed:
                raise RefusedError(_ENDED)
            try:
                self.meter.add()
                if flush:
                    await self._flush()
                return await operation()
            except asyncio.CancelledError:
                self.breakage = FatalError("a ctx call was cancelled, so what it did is unknown")
                raise
            except Exception as error:
                self.breakage = error
                raise
            finally:
                self.calls += 1


class ShortTransactions(Access):
    """For a function that runs before the batch's transaction: one that only reads, each call."""

    def __init__(self, job: Job, function: Function, meter: Meter) -> None:
        super().__init__(job, function, meter)
        self._limits = job.request.limits

    def use_transaction(self) -> None:
        if not self._function.external:
            self._function.uses_transaction = True
            raise NeedsTransaction

    async def call(self, operation: Callable[[], Awaitable[_T]], *, flush: bool = True) -> _T:
        transaction = functools.partial(in_short_transaction, self.store, self._limits.get("time"))
        async with self._lock:
            if self._closed:
                raise RefusedError(_ENDED)
            if self._function.external:
                self.meter = Meter(self._limits, None)
            try:
                return await transaction(operation)
            finally:
                self.calls += 1
