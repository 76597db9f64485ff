"""httpx clients and transports that send each request through a pipeline."""

from __future__ import annotations

import contextlib
import copy
import datetime
import functools
import http.cookiejar
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Generic, Self, TypeVar

from carpool import TimeoutRejectedError
from carpool.contrib._http import TRANSIENT_STATUSES, check_pipeline, not_a_response
from carpool.resilience import Pipeline

try:
    import httpx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "carpool.contrib.httpx needs httpx, from carpool's `http` extra", name=error.name
    ) from error

from carpool.contrib._httpx_exchange import AsyncExchange, BlockingExchange, Pool

__all__ = ["AsyncClient", "AsyncTransport", "Client", "Transport", "transient"]

_C = TypeVar("_C", httpx.Client, httpx.AsyncClient)

_TRANSIENT_ERRORS = (
    httpx.TimeoutException,
    httpx.NetworkError,
    httpx.RemoteProtocolError,
    TimeoutRejectedError,
)
# The options of a client that say how it connects.
_CONNECTING = "verify cert trust_env http1 http2 proxy proxies mounts limits transport app".split()  # noqa: SIM905

# The transport whose caller will read the whole body anyway.
_READS_BODY: ContextVar[object] = ContextVar("carpool.httpx.reads_body", default=None)
# A request passes through two of httpx's clients, and only the caller's should log it.
_IS_INNER: ContextVar[bool] = ContextVar("carpool.httpx.is_inner", default=False)
logging.getLogger("httpx").addFilter(lambda _: not _IS_INNER.get())


def transient(outcome: object) -> bool:
    """Whether an error or a response may be gone on another try. Use it as `on` and `on_result`.

    True for a connection that failed or broke, a timeout, and the statuses 408, 429, 502, 503
    and 504, also inside an `httpx.HTTPStatusError`. Given to a `CircuitBreaker`, it counts every
    other status from 500 up too: those are seldom worth a retry, but they are failures.
    """
    return _status(outcome) in TRANSIENT_STATUSES or isinstance(outcome, _TRANSIENT_ERRORS)


def _is_failure(outcome: object) -> bool:
    return transient(outcome) or _status(outcome) >= 500


transient.carpool_failure = _is_failure  # type: ignore[attr-defined]


def _status(outcome: object) -> int:
    response = outcome.response if isinstance(outcome, httpx.HTTPStatusError) else outcome
    return response.status_code if isinstance(response, httpx.Response) else 0


class _Transport(Generic[_C]):
    """Sends by a plain client, as only that picks among proxies and mounts as httpx does."""

    def __init__(self, pipeline: Pipeline, kind: type[_C], options: dict[str, Any]) -> None:
        is_blocking = kind is httpx.Client
        base = httpx.BaseTransport if is_blocking else httpx.AsyncBaseTransport
        self._pipeline = check_pipeline(pipeline)
        self._transport: Any = options.get("transport")
        if self._transport is not None and not isinstance(self._transport, base):
            given = type(self._transport).__name__
            raise TypeError(f"transport must be an httpx.{base.__name__}, not {given}")
        no_cookies = http.cookiejar.CookieJar(
            http.cookiejar.DefaultCookiePolicy(allowed_domains=[])
        )
        self._connect: functools.partial[_C] = functools.partial(
            kind, cookies=no_cookies, **options
        )
        self._client: _C = self._connect()
        pooled = None | httpx.HTTPTransport | httpx.AsyncHTTPTransport
        self._pool = Pool(isinstance(self._transport, pooled) and not options.get("mounts"))

    @contextlib.contextmanager
    def _sender(self) -> Iterator[Any]:
        if self._client.is_closed:  # a transport may outlive the clients that it serves
            self._client = self._connect()
        entered = _IS_INNER.set(True)
        try:
            yield functools.partial(self._client.send, stream=True, auth=httpx.Auth())
        finally:
            with contextlib.suppress(ValueError):
                _IS_INNER.reset(entered)

    @contextlib.contextmanager
    def _reading_bodies(self, reads: bool) -> Iterator[None]:
        entered = _READS_BODY.set(self if reads else None)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # the collector closes it in any context
                _READS_BODY.reset(entered)


class Transport(_Transport[httpx.Client], httpx.BaseTransport):
    """The rules of `Client`, for a client that you do not make yourself.

    A transport cannot tell whether its caller streams, so it covers a request only up to the
    response's headers.

    Args:
        pipeline: Its strategies see one argument, the `httpx.Request`.
        transport: What sends the requests. By default they go as a plain client's do, by the
            environment's proxies too.
        options: Or give `httpx.Client`'s options for connecting, such as `verify` and `limits`.
    """

    def __init__(
        self, pipeline: Pipeline, transport: httpx.BaseTransport | None = None, **options: Any
    ) -> None:
        super().__init__(pipeline, httpx.Client, _checked(options) | {"transport": transport})

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        responses: list[httpx.Response] = []
        reads_body = _READS_BODY.get() is self

        def send(request: httpx.Request) -> httpx.Response:
            exchange = BlockingExchange(self._pool, request, reads_body, httpx.Response.close)
            with self._sender() as sender:
                responses.append(response := exchange.run(sender))
            return response

        send.__qualname__ = "httpx.Client.send"
        answer = None
        try:
            answer = self._pipeline.execute_sync(send, request)
            return _for_the_caller(answer, responses)
        finally:
            # A strategy of the user's own may have dropped some without a word.
            for response in responses:
                if response is not answer:
                    response.close()

    def __enter__(self) -> Self:
        if self._transport is not None:
            self._transport.__enter__()
        return self

    def close(self) -> None:
        self._client.close()


class AsyncTransport(_Transport[httpx.AsyncClient], httpx.AsyncBaseTransport):
    """`Transport`, for an `httpx.AsyncClient`."""

    def __init__(
        self, pipeline: Pipeline, transport: httpx.AsyncBaseTransport | None = None, **options: Any
    ) -> None:
        super().__init__(pipeline, httpx.AsyncClient, _checked(options) | {"transport": transport})

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        responses: list[httpx.Response] = []
        reads_body = _READS_BODY.get() is self

        async def send(request: httpx.Request) -> httpx.Response:
            exchange = AsyncExchange(self._pool, request, reads_body, httpx.Response.aclose)
            with self._sender() as sender:
                responses.append(response := await exchange.run(sender))
            return response

        send.__qualname__ = "httpx.AsyncClient.send"
        kept = None
        try:
            answer = await self._pipeline.execute(send, request)
            await _close(each for each in responses if each is not answer)
            kept = _for_the_caller(answer, responses)
            return kept
        finally:
            if kept is None:
                await _close(iter(responses))

    async def __aenter__(self) -> Self:
        if self._transport is not None:
            await self._transport.__aenter__()
        return self

    async def aclose(self) -> None:
        await self._pool.stop()
        await self._client.aclose()


class Client(httpx.Client):
    """An `httpx.Client` that sends each request, and each redirect, through a pipeline.

    An attempt includes the body, unless the caller streams it. `Retry-After` is obeyed, a deadline
    holds however slowly the bytes come, and responses that the caller will not see are closed. A
    request that may have been carried out is sent again only if its method is idempotent or it has
    an `Idempotency-Key` header, and its body is in memory. That binds enclosing pipelines too.

    Args:
        pipeline: Its strategies see one argument, the `httpx.Request`. A `Cache` in it never hits.
        options: Those of `httpx.Client`.
    """

    def __init__(self, pipeline: Pipeline, **options: Any) -> None:
        self._protected = Transport(pipeline, **_take_connecting(options))
        super().__init__(transport=self._protected, **options)

    def send(
        self, request: httpx.Request, *, stream: bool = False, **options: Any
    ) -> httpx.Response:
        with self._protected._reading_bodies(not stream):  # noqa: SLF001
            return super().send(request, stream=stream, **options)


class AsyncClient(httpx.AsyncClient):
    """`Client`, for async code. A request that is cancelled loses no pooled connection."""

    def __init__(self, pipeline: Pipeline, **options: Any) -> None:
        self._protected = AsyncTransport(pipeline, **_take_connecting(options))
        super().__init__(transport=self._protected, **options)

    async def send(
        self, request: httpx.Request, *, stream: bool = False, **options: Any
    ) -> httpx.Response:
        with self._protected._reading_bodies(not stream):  # noqa: SLF001
            return await super().send(request, stream=stream, **options)


def _take_connecting(options: dict[str, Any]) -> dict[str, Any]:
    taken = {name: options.pop(name) for name in _CONNECTING if name in options}
    options["trust_env"] = taken.get("trust_env", True)
    return taken


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    for name in options.keys() - _CONNECTING:
        raise TypeError(f"{name} is no option for connecting: give it to the client")
    return options


def _for_the_caller(answer: object, responses: list[httpx.Response]) -> httpx.Response:
    if not isinstance(answer, httpx.Response):
        raise not_a_response(answer, "httpx")
    if answer not in responses and answer.is_stream_consumed:
        # A fallback's value serves many callers, and the client writes on what it gets.
        answer = copy.copy(answer)
        answer.headers, answer.stream = answer.headers.copy(), httpx.ByteStream(b"")
        answer.elapsed = datetime.timedelta()
    answer.next_request = None
    return answer


async def _close(responses: Iterator[httpx.Response]) -> None:
    async with contextlib.AsyncExitStack() as closing:
        for response in responses:
            closing.push_async_callback(response.aclose)
