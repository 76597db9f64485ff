"""httpx transports that send each request through a pipeline."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Self, cast

from carpool import ExecutionContext, TimeoutRejectedError, current_context
from carpool.resilience import Pipeline

try:
    import httpx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "carpool.contrib.httpx needs httpx: pip install 'carpool[http]'", name=error.name
    ) from error

__all__ = ["AsyncTransport", "Transport", "transient"]

_IDEMPOTENT = frozenset(["GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"])
_TRANSIENT_STATUSES = frozenset([408, 429, 502, 503, 504])
_TRANSIENT_ERRORS = (
    httpx.TimeoutException,
    httpx.NetworkError,
    httpx.RemoteProtocolError,
    TimeoutRejectedError,
)
# After one of these, no byte of the request has left.
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
# httpx is given a moment more than the pipeline has, so that the error is the pipeline's timeout.
_GRACE = 0.01


def transient(outcome: object) -> bool:
    """Whether an error or a response may be gone on another try. Use it as `on` and `on_result`.

    True for a connection that failed or broke, a timeout, and the statuses 408, 429, 502, 503
    and 504, also inside an `httpx.HTTPStatusError`.
    """
    if isinstance(outcome, httpx.HTTPStatusError):
        outcome = outcome.response
    if isinstance(outcome, httpx.Response):
        return outcome.status_code in _TRANSIENT_STATUSES
    return isinstance(outcome, _TRANSIENT_ERRORS)


class Transport(httpx.BaseTransport):
    """Sends each request of an `httpx.Client` through a pipeline, up to the response's headers.

    `Retry` honours `Retry-After`, the pipeline's deadline caps httpx's timeouts, and responses
    that the caller will not see are closed. A request that may have arrived is sent again only if
    its method is idempotent or it has an `Idempotency-Key` header, and its body is in memory.

    Args:
        pipeline: Its strategies see one argument, the `httpx.Request`. A `Cache` in it never hits.
        transport: What sends the requests; by default a new `httpx.HTTPTransport`. Give `verify`,
            `limits` and `proxy` to this, since a client with a transport does not apply its own.
    """

    def __init__(self, pipeline: Pipeline, transport: httpx.BaseTransport | None = None) -> None:
        _check(pipeline, transport, httpx.BaseTransport)
        self._pipeline = pipeline
        self._transport = httpx.HTTPTransport() if transport is None else transport

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        responses: list[httpx.Response] = []

        def send(request: httpx.Request) -> httpx.Response:
            with _attempt(request, httpx.Response.close) as copy:
                responses.append(response := self._transport.handle_request(copy))
            return _with_hint(response)

        answer = None
        try:
            answer = self._pipeline.execute_sync(send, request)
            return answer
        finally:
            # A strategy of the user's own may have dropped some without a word.
            for response in responses:
                if response is not answer:
                    response.close()

    def __enter__(self) -> Self:
        self._transport.__enter__()
        return self

    def close(self) -> None:
        self._transport.close()


class AsyncTransport(httpx.AsyncBaseTransport):
    """`Transport`, for an `httpx.AsyncClient`.

    Args:
        pipeline: Its strategies see one argument, the `httpx.Request`.
        transport: What sends the requests; by default a new `httpx.AsyncHTTPTransport`.
    """

    def __init__(
        self, pipeline: Pipeline, transport: httpx.AsyncBaseTransport | None = None
    ) -> None:
        _check(pipeline, transport, httpx.AsyncBaseTransport)
        self._pipeline = pipeline
        self._transport = httpx.AsyncHTTPTransport() if transport is None else transport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        responses: list[httpx.Response] = []

        async def send(request: httpx.Request) -> httpx.Response:
            with _attempt(request, httpx.Response.aclose) as copy:
                responses.append(response := await self._transport.handle_async_request(copy))
            return _with_hint(response)

        answer = None
        try:
            answer = await self._pipeline.execute(send, request)
            return answer
        finally:
            async with contextlib.AsyncExitStack() as closing:
                for response in responses:
                    if response is not answer:
                        closing.push_async_callback(response.aclose)

    async def __aenter__(self) -> Self:
        await self._transport.__aenter__()
        return self

    async def aclose(self) -> None:
        await self._transport.aclose()


def _check(pipeline: object, transport: object, kind: type) -> None:
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"pipeline must be a Pipeline, not {type(pipeline).__name__}")
    if transport is not None and not isinstance(transport, kind):
        raise TypeError(
            f"transport must be an httpx.{kind.__name__}, not {type(transport).__name__}"
        )


@contextlib.contextmanager
def _attempt(request: httpx.Request, close: Any) -> Iterator[httpx.Request]:
    """The request to send in this attempt. Tells the pipeline whether another may follow."""
    context = cast("ExecutionContext", current_context())
    context.on_discard(close)
    context.set_repeatable(_is_safe_to_repeat(request))
    own = request.extensions.get("timeout", {})
    timeouts = dict(own)
    if (remaining := context.remaining) is not None:
        for phase in "pool", "connect", "write", "read":
            if own.get(phase) is None or own[phase] > remaining + _GRACE:
                timeouts[phase] = remaining + _GRACE
    try:
        # A copy, since hedged attempts have different deadlines at the same time.
        yield httpx.Request(
            request.method,
            request.url,
            headers=request.headers,
            stream=request.stream,
            extensions={**request.extensions, "timeout": timeouts},
        )
    except _NEVER_SENT:
        context.set_repeatable(True)
        raise
    # The body is read later, outside the pipeline, by this same dictionary.
    timeouts["read"] = own.get("read")


def _is_safe_to_repeat(request: httpx.Request) -> bool:
    is_idempotent = request.method in _IDEMPOTENT or bool(request.headers.get("Idempotency-Key"))
    return is_idempotent and isinstance(request.stream, httpx.ByteStream)


def _with_hint(response: httpx.Response) -> httpx.Response:
    """`Retry` looks for this attribute."""
    response.carpool_retry_after = response.headers.get("Retry-After")  # type: ignore[attr-defined]
    return response
