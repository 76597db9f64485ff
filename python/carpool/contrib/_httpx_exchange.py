"""One request on httpx's connection pool, which can be given up without losing a connection.

The pool loses one for good if a request leaves it at the wrong moment: when it has just been given
a connection, has just connected, or is closing. So a request runs apart from its caller, who may
leave at once. httpx's `trace` extension says which step it is in, and it stops at a safe one.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, cast

import httpx

from carpool import Signal
from carpool.contrib._http import GRACE, Attempt

_CONNECTING = {"connection.connect_tcp", "connection.connect_unix_socket", "connection.start_tls"}
_SAFE_STEPS = _CONNECTING | {
    f"{protocol}.{step}_{part}"
    for protocol in ("http11", "http2")
    for step in ("send_request", "receive_response")
    for part in ("headers", "body")
}
# After one of these, no byte of the request has left.
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)
# A connection that is cancelled just as it is made leaves its socket open, so it gets this long.
_TIME_TO_CONNECT = 0.25
_PIECE = 65_536

_ATTEMPT: contextvars.ContextVar[Attempt | None] = contextvars.ContextVar("attempt", default=None)


class Pool:
    """What the exchanges of one transport share."""

    def __init__(self, is_traced: bool) -> None:
        self.is_traced = is_traced  # whether its requests are known to report their steps
        self.tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled():
            task.exception()  # its caller may have left

    async def stop(self) -> None:
        loop = asyncio.get_running_loop()
        if tasks := [task for task in self.tasks if task.get_loop() is loop]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


class _Abandoned(Exception):
    """Stops a request whose caller has left."""


class _Exchange:
    def __init__(self, pool: Pool, request: httpx.Request, reads_body: bool, close: Any) -> None:
        is_in_memory = isinstance(request.stream, httpx.ByteStream)
        self._attempt = Attempt(request.method, request.headers, is_in_memory, close)
        self._pool, self._request, self._reads_body = pool, request, reads_body
        self._own_trace = request.extensions.get("trace")
        self._step: str | None = None
        self._is_traced = self._is_sent = self._is_abandoned = False
        self._lock = threading.Lock()

    def _copy(self, **extensions: object) -> httpx.Request:
        request = self._request
        return httpx.Request(
            request.method,
            request.url,
            headers=request.headers,
            stream=request.stream,
            extensions={**request.extensions, **extensions},
        )

    def _note(self, event: str, info: dict[str, Any]) -> None:
        step, _, stage = event.rpartition(".")
        with self._lock:
            self._is_traced = self._pool.is_traced = True
            if stage == "started":
                if self._is_abandoned and step in _SAFE_STEPS:
                    raise _Abandoned
                if step.endswith(".send_request_headers") and info["request"].method != b"CONNECT":
                    self._is_sent = True
                self._step = step

    def _abandon(self, error: BaseException) -> None:
        with self._lock:
            self._is_abandoned = True
        if not self._is_sent and (self._is_traced or isinstance(error, _NEVER_SENT)):
            self._attempt.had_no_effect()


class BlockingExchange(_Exchange):
    def run(self, send: Callable[[httpx.Request], httpx.Response]) -> httpx.Response:
        attempt, remaining = self._attempt, self._attempt.context.remaining
        try:
            # A body's iterator, or a transport that runs an application, may need this thread.
            if remaining is not None and self._pool.is_traced and attempt.is_in_memory:
                return self._run_apart(send, remaining)
            return self._fetch(send, "pool")
        except BaseException as error:
            self._abandon(error)
            raise

    def _run_apart(
        self, send: Callable[[httpx.Request], httpx.Response], seconds: float
    ) -> httpx.Response:
        done = Signal()
        outcomes: list[httpx.Response | BaseException] = []

        def close_unclaimed() -> None:
            with contextlib.suppress(IndexError):
                if isinstance(outcome := outcomes.pop(), httpx.Response):
                    outcome.close()

        def work() -> None:
            try:
                outcomes.append(self._fetch(send))
            except BaseException as error:
                outcomes.append(error)
            done.abort()
            if self._is_abandoned:
                close_unclaimed()

        context = contextvars.copy_context()
        thread = threading.Thread(target=context.run, args=[work], name="carpool-http", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # there are no new threads at exit
            return self._fetch(send, "pool")
        try:
            if not done.wait(seconds + 2 * GRACE):
                raise httpx.TimeoutException("the deadline has passed", request=self._request)
        except BaseException as error:
            self._abandon(error)
            close_unclaimed()
            raise
        if isinstance(outcomes[0], BaseException):
            raise cast("BaseException", outcomes.pop())
        return outcomes[0]

    def _fetch(self, send: Callable[[httpx.Request], httpx.Response], *more: str) -> httpx.Response:
        own = self._request.extensions.get("timeout", {})
        phases = "connect", "write", "read", *more
        timeouts = {**own, **{phase: self._attempt.capped(own.get(phase)) for phase in phases}}
        entered = _ATTEMPT.set(self._attempt)
        try:
            response = send(self._copy(timeout=timeouts, trace=self._trace))
            try:
                self._attempt.answered(response)
                if self._reads_body:
                    response.read()
            except BaseException:
                response.close()
                raise
        finally:
            _ATTEMPT.reset(entered)
        # A streamed body is read later, outside the pipeline, by this same dictionary.
        timeouts["read"] = own.get("read")
        return response

    def _trace(self, event: str, info: dict[str, Any]) -> None:
        if self._own_trace is not None:
            self._own_trace(event, info)
        if event.endswith((".connect_tcp.complete", "_socket.complete", ".start_tls.complete")):
            _keep_to_deadlines(info["return_value"])
        if not event.endswith(".start_tls.started"):  # which would leave the socket open
            self._note(event, info)


def _keep_to_deadlines(stream: Any) -> None:
    """httpx's timeouts are for one read or write each, so a trickle never runs into them."""
    read, write = stream.read, stream.write

    def allowed(timeout: float | None, late: type[Exception]) -> float | None:
        if (attempt := _ATTEMPT.get()) is None:
            return timeout
        if attempt.context.remaining == 0:
            raise late("the deadline has passed")
        return attempt.capped(timeout)

    def read_in_time(max_bytes: int, timeout: float | None = None) -> Any:
        return read(max_bytes, allowed(timeout, httpx.ReadTimeout))

    def write_in_time(buffer: bytes, timeout: float | None = None) -> None:
        for start in range(0, len(buffer), _PIECE):
            write(buffer[start : start + _PIECE], allowed(timeout, httpx.WriteTimeout))

    stream.read, stream.write = read_in_time, write_in_time


class AsyncExchange(_Exchange):
    _bare_socket: Any = None  # connected, and not yet any connection's to close

    async def run(
        self, send: Callable[[httpx.Request], Coroutine[Any, Any, httpx.Response]]
    ) -> httpx.Response:
        task = self._pool.start(self._fetch(send))
        try:
            await asyncio.wait([task])
            return cast("httpx.Response", task.result())
        except BaseException as error:
            self._abandon(error)
            task.add_done_callback(self._close_unclaimed)
            if self._step in _CONNECTING:
                task.get_loop().call_later(_TIME_TO_CONNECT, self._cancel, task)
            elif self._cancel(task) and isinstance(error, asyncio.CancelledError):
                await asyncio.wait([task])  # so that a limit's place is not free before it is
            raise

    def _cancel(self, task: asyncio.Task[Any]) -> bool:
        return (self._step in _SAFE_STEPS or not self._pool.is_traced) and task.cancel()

    def _close_unclaimed(self, task: asyncio.Task[httpx.Response]) -> None:
        if not task.cancelled() and task.exception() is None and not task.result().is_closed:
            self._pool.start(task.result().aclose())

    async def _fetch(
        self, send: Callable[[httpx.Request], Coroutine[Any, Any, httpx.Response]]
    ) -> httpx.Response:
        try:
            response = await send(self._copy(trace=self._trace))
        finally:
            if self._bare_socket is not None:
                await self._bare_socket.aclose()
        try:
            self._attempt.answered(response)
            if self._reads_body:
                await response.aread()
        except BaseException:
            await response.aclose()
            raise
        response.stream = _ClosesWhole(cast("httpx.AsyncByteStream", response.stream), self._pool)
        return response

    async def _trace(self, event: str, info: dict[str, Any]) -> None:
        self._step = None
        if event.startswith("connection.connect_") and event.endswith(".complete"):
            self._bare_socket = info["return_value"]
        elif not event.startswith("connection.start_tls") or event.endswith(".complete"):
            self._bare_socket = None
        if self._own_trace is not None:
            await self._own_trace(event, info)
        self._note(event, info)


class _ClosesWhole(httpx.AsyncByteStream):
    """A body whose closing is not cut short if its reader is cancelled."""

    def __init__(self, stream: httpx.AsyncByteStream, pool: Pool) -> None:
        self._stream, self._pool = stream, pool

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        await asyncio.shield(self._pool.start(self._stream.aclose()))
