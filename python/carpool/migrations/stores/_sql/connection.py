"""A blocking driver's connection, on a thread of its own."""

import asyncio
import contextlib
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast

from carpool.migrations._model.errors import SchemaChanged, UnreachableError
from carpool.migrations.stores._protocol import ErrorClass, Mode
from carpool.migrations.stores._sql.dialect import Dialect
from carpool.migrations.stores._sql.json import JsonCodec

_P = ParamSpec("_P")
_R = TypeVar("_R")

_PATIENCE_SECONDS = 2
# In a coroutine that runs on a connection's thread: what is set once its caller is cancelled.
_HANDED_OVER = ContextVar[threading.Event | None]("carpool_handed_over", default=None)


class KeyTaken(Exception):
    """Another transaction has just inserted a row with the same key."""


class SqlConnection(ABC):
    """Its plain methods block, and are called on its thread unless they say otherwise."""

    dialect: Dialect
    driver_error: type[Exception]

    def __init__(self) -> None:
        self.json = JsonCodec()
        self.transactions = 0  # how many have begun, which tells one from the next
        self._thread: ThreadPoolExecutor | None = None

    @abstractmethod
    def connect(self) -> None:
        """Connect for the first time, or raise a `SetupError` that says why not."""

    @abstractmethod
    def disconnect(self) -> None: ...

    @abstractmethod
    def run(self, sql: str, params: Any = None) -> Any:
        """Execute one of carpool's statements, connecting if need be, and return the cursor."""

    @abstractmethod
    def interrupt(self) -> None:
        """Stop the running statement. Called from another thread."""

    @abstractmethod
    def begin(self, mode: Mode, time_limit: float | None) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def rollback(self) -> None:
        """Never raises, and does nothing outside a transaction."""

    @abstractmethod
    def classify_driver_error(self, error: BaseException) -> ErrorClass:
        """Called from any thread."""

    @abstractmethod
    def unknown_column(self, error: BaseException, sql: str) -> str | None:
        """The name, if `sql` failed because there is no such column."""

    def write(self, sql: str, params: Any = None) -> int:
        """Execute a statement that may set off the user's triggers, and count the rows found."""
        return int(self.run(sql, params).rowcount)

    def sever(self) -> None:  # noqa: B027
        """Break the connection, so that any wait on it ends. Called from another thread."""

    def perform(self, work: Callable[[], _R]) -> _R:
        """Every call passes through here, where a driver's vaguer errors can be told apart."""
        return work()

    def classify(self, error: BaseException) -> ErrorClass:
        if isinstance(error, KeyTaken | SchemaChanged):
            return ErrorClass.CONFLICT
        if isinstance(error, UnreachableError):
            return ErrorClass.RECONNECT
        return self.classify_driver_error(error)

    async def call(self, work: Callable[[], _R]) -> _R:
        """Run `work` on the thread."""
        if (cancelled := _HANDED_OVER.get()) is None:
            return await self._submit(functools.partial(self.perform, work))
        if cancelled.is_set():
            raise asyncio.CancelledError
        return self.perform(work)

    async def hand_over(self, work: Coroutine[Any, Any, _R]) -> _R:
        """On the thread, `call` does not wait for anything, so the coroutine ends in one step."""
        cancelled = threading.Event()

        def finish() -> _R:
            _HANDED_OVER.set(cancelled)
            try:
                work.send(None)
            except StopIteration as end:
                return cast(_R, end.value)
            raise RuntimeError("a coroutine that was handed over awaited more than its store")

        try:
            return await self._submit(functools.partial(copy_context().run, finish), cancelled)
        except asyncio.CancelledError:
            await self.abandon()
            work.close()
            raise

    async def abandon(self) -> None:
        """Roll back, after whatever the thread is doing."""
        if _HANDED_OVER.get() is not None:
            return self.rollback()
        with self._impatient():
            await self.call(self.rollback)

    async def _submit(self, work: Callable[[], _R], cancelled: threading.Event | None = None) -> _R:
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "carpool-database")
        job = self._thread.submit(work)
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            if cancelled is not None:
                cancelled.set()
            if job.running():
                with contextlib.suppress(self.driver_error):
                    self.interrupt()
            raise

    @contextlib.contextmanager
    def _impatient(self) -> Iterator[None]:
        """For giving up a transaction, which a silent server must not hold up."""
        timer = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, self.sever)
        try:
            yield
        finally:
            timer.cancel()

    async def close(self) -> None:
        if self._thread is not None:
            thread, self._thread = self._thread, None
            closed = thread.submit(self.disconnect)
            thread.shutdown(wait=False)
            with self._impatient():
                await asyncio.shield(asyncio.wrap_future(closed))


class _Threaded(Protocol):
    async def call(self, work: Callable[[], _R]) -> _R: ...


_T = TypeVar("_T", bound=_Threaded)


def threaded(
    method: Callable[Concatenate[_T, _P], _R],
) -> Callable[Concatenate[_T, _P], Coroutine[Any, Any, _R]]:
    """Make a blocking method awaitable, by handing it to its object's `call`."""

    async def call(self: _T, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return await self.call(functools.partial(method, self, *args, **kwargs))

    return call
