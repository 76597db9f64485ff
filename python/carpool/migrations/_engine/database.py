"""A store with what every use of it needs: transactions, reconnecting, waits that a stop ends."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias, TypeVar

from carpool._core.signal import Signal
from carpool.migrations._engine.blocking import cancellation, sleep
from carpool.migrations._engine.state import load_stored
from carpool.migrations._kinds.protocol import Kind
from carpool.migrations._model.errors import (
    RunCancelled,
    SchemaChanged,
    SetupError,
    UnreachableError,
)
from carpool.migrations._model.stored import Stored
from carpool.migrations.stores._protocol import Connection, ErrorClass, Mode
from carpool.migrations.stores._registry import Address, AdministeredStore
from carpool.resilience import Failure, Outcome, Pipeline, Retry, Success

_T = TypeVar("_T")
Operation: TypeAlias = Callable[[], Coroutine[Any, Any, _T]]

POLL_SECONDS = 0.1
# What is done between batches is quick. If it times out, it met a lock or this process was frozen.
HELD_UP = ErrorClass.CONFLICT, ErrorClass.TIMEOUT

_STATE_TIME_LIMIT = 10
_WRITE_TRIES, _READ_TRIES = 20, 4
_FEW_RETRIES = Retry(max_retries=4, delay="50ms", jitter=False)

_log = logging.getLogger("carpool")


@contextlib.asynccontextmanager
async def connected(address: Address) -> AsyncIterator[AdministeredStore]:
    store = address.store()
    try:
        await store.connect()
    except BaseException:
        # A driver's thread cannot be called back from connecting. It closes once it has given up.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(store.close(), POLL_SECONDS)
        raise
    try:
        yield store
    finally:
        await store.close()


@contextlib.asynccontextmanager
async def transaction(
    store: Connection, mode: Mode, time_limit: float | None = None, *, commit: bool = True
) -> AsyncIterator[None]:
    try:
        await store.begin(mode, time_limit)
        yield
        await (store.commit() if commit else store.rollback())
    except BaseException:
        await store.rollback()
        raise


@dataclass(frozen=True)
class Database:
    store: AdministeredStore
    address: Address
    reconnect: Retry
    stop: Signal = field(default_factory=Signal)
    kind: Kind | None = None  # is asked about an error before the store is

    def hurried(self) -> Self:
        """For the last steps of a run: it outlasts a stop, but gives up on a server soon."""
        return replace(self, reconnect=_FEW_RETRIES, stop=Signal())

    def classify(self, error: BaseException) -> ErrorClass:
        return (self.kind and self.kind.classify(error)) or self.store.classify(error)

    def check_stop(self) -> None:
        if self.stop.aborted:
            raise cancellation(self.stop)

    async def wait(self, seconds: float) -> None:
        """Sleep, unless told to stop."""
        await sleep(seconds, self.stop)

    async def load(self, name: str) -> Stored:
        return await self.retrying(lambda: self.store.hand_over(load_stored(self.store, name)))

    async def retrying(self, operation: Operation[_T]) -> _T:
        """Run `operation`, and again on a new connection for as long as `reconnect` allows."""
        try:
            return await operation()
        except Exception as error:
            if self.classify(error) is not ErrorClass.RECONNECT:
                raise
            first = [error]
        ours = self.store.classify(first[0]) is ErrorClass.RECONNECT
        _log.info("The %s is busy or out of reach. Trying again.", "database" if ours else "server")
        context = contextvars.copy_context()

        async def again() -> Outcome[_T]:
            try:
                if first:
                    raise first.pop()
                # In the outer context, so that the user's function is not inside this pipeline.
                return Success(await asyncio.create_task(operation(), context=context))
            except Exception as error:
                if self.classify(error) is not ErrorClass.RECONNECT:
                    return Failure(error)
                if self.store.classify(error) is ErrorClass.RECONNECT:
                    await self.store.close()
                raise

        try:
            with self.stop.scope():
                outcome = await Pipeline(self.reconnect).execute(again)
        except BaseException as error:
            if error is self.stop.reason or (self.stop.aborted and isinstance(error, Exception)):
                raise cancellation(self.stop) from None
            raise
        if isinstance(outcome, Failure):
            raise outcome.error
        return outcome.value

    async def read(self, operation: Operation[_T], time_limit: float | None = None) -> _T:
        """Run `operation` in a transaction that only reads. With a limit, it gets one try."""

        async def once() -> _T:
            async with transaction(self.store, Mode.READ, time_limit, commit=False):
                return await operation()

        return await self._persevering(once, _READ_TRIES if time_limit is None else 1)

    async def write(self, operation: Operation[_T]) -> _T:
        """Change the state in a transaction. `operation` may be run again after it has landed."""

        async def once() -> _T:
            async with transaction(self.store, Mode.LOCKING, _STATE_TIME_LIMIT):
                return await operation()

        return await self._persevering(once, _WRITE_TRIES)

    async def _persevering(self, operation: Operation[_T], most_tries: int) -> _T:
        """`retrying`, and again when it is held up, as by a deadlock with DDL."""
        for tries in range(1, most_tries):
            try:
                return await self.retrying(operation)
            except Exception as error:
                if isinstance(error, SchemaChanged) or self.store.classify(error) not in HELD_UP:
                    raise
            await asyncio.sleep(0.01 * tries)
        return await self.retrying(operation)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """For using the state outside a run, where a driver's error would say too little."""
        try:
            yield
        except (SetupError, RunCancelled):
            raise
        except Exception as error:
            kind = (
                SetupError if self.store.classify(error) is ErrorClass.FATAL else UnreachableError
            )
            reason = self.address.mask(str(error)).partition("\n")[0]
            raise kind(f"cannot use carpool's tables in {self.address}: {reason}") from error
