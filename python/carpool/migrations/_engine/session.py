"""A store in the hands of one run: reconnecting, waiting, and being told to stop."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, TypeAlias, TypeVar

from carpool._core.signal import Signal
from carpool.migrations._engine.state import load_records
from carpool.migrations._model.errors import SetupError, Stopped, UnreachableError
from carpool.migrations.stores._protocol import Mode, Store, Verdict
from carpool.migrations.stores._urls import Address, hide_password, scrub
from carpool.resilience import Failure, Outcome, Pipeline, Retry, Success

_T = TypeVar("_T")
Operation: TypeAlias = Callable[[], Coroutine[Any, Any, _T]]

_STATE_TIME_LIMIT = 10
_STATE_TRIES = 20

_log = logging.getLogger("carpool")


@contextlib.asynccontextmanager
async def connected(address: Address) -> AsyncIterator[Store]:
    store = address.store()
    try:
        await store.connect()
        yield store
    finally:
        await store.close()


@contextlib.contextmanager
def explained(store: Store, address: Address) -> Iterator[None]:
    """For reading the state outside a run, where a driver's error would say too little."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        kind = UnreachableError if store.verdict(error) is Verdict.RECONNECT else SetupError
        reason = scrub(str(error), address.url).partition("\n")[0]
        raise kind(
            f"cannot use carpool's tables in {hide_password(address.url)}: {reason}"
        ) from error


@contextlib.asynccontextmanager
async def transaction(
    store: Store, mode: Mode, time_limit: float | None = None, *, commit: bool = True
) -> AsyncIterator[None]:
    try:
        await store.begin(mode, time_limit)
        yield
        await (store.commit() if commit else store.rollback())
    except BaseException:
        await store.rollback()
        raise


class Session:
    def __init__(self, store: Store, reconnect: Retry, stop: Signal) -> None:
        self.store, self.reconnect, self.stop = store, reconnect, stop

    def check_stop(self) -> None:
        if self.stop.aborted:
            raise Stopped

    async def wait(self, seconds: float) -> None:
        """Sleep, unless told to stop."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        remove = self.stop.add_callback(lambda: loop.call_soon_threadsafe(woken.set))
        try:
            await asyncio.wait_for(woken.wait(), seconds)
        except TimeoutError:
            return
        finally:
            remove()
        raise Stopped

    async def retrying(self, operation: Operation[_T]) -> _T:
        """Run `operation`, and again on a new connection for as long as `reconnect` allows."""
        try:
            return await operation()
        except Exception as error:
            if self.store.verdict(error) is not Verdict.RECONNECT:
                raise
            first = [error]
        _log.info("The database is busy or out of reach. Trying again.")
        context = contextvars.copy_context()

        async def again() -> Outcome[_T]:
            if first:
                raise first.pop()
            await self.store.close()
            try:
                # In the outer context, so that the user's function is not inside this pipeline.
                return Success(await asyncio.create_task(operation(), context=context))
            except Exception as error:
                if self.store.verdict(error) is Verdict.RECONNECT:
                    raise
                return Failure(error)

        try:
            with self.stop.scope():
                outcome = await Pipeline(self.reconnect).execute(again)
        except BaseException as error:
            if error is self.stop.reason:
                raise Stopped from None
            raise
        if isinstance(outcome, Failure):
            raise outcome.error
        return outcome.value

    async def read(self, operation: Operation[_T]) -> _T:
        """Run `operation` in a transaction that only reads."""

        async def once() -> _T:
            async with transaction(self.store, Mode.READ, commit=False):
                return await operation()

        return await self.retrying(once)

    async def write(self, operation: Operation[_T]) -> _T:
        """Change the state in a transaction. `operation` may be run again after it has landed."""

        async def once() -> _T:
            async with transaction(self.store, Mode.LOCKING, _STATE_TIME_LIMIT):
                return await operation()

        for tries in range(1, _STATE_TRIES):
            try:
                return await self.retrying(once)
            except Exception as error:
                if self.store.verdict(error) is not Verdict.CONFLICT:
                    raise
            await asyncio.sleep(0.01 * tries)
        return await self.retrying(once)

    async def stored_names(self) -> list[str]:
        """The migrations that the database knows, oldest first. Refuses a newer format."""
        records = await self.retrying(lambda: load_records(self.store))
        return [each["name"] for each in sorted(records, key=lambda each: each["started_at"])]
