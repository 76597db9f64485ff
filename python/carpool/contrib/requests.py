"""A requests adapter that sends each request through a pipeline."""

from __future__ import annotations

import contextlib
import copy
import functools
import socket
import threading
from contextvars import ContextVar
from typing import Any

from carpool import TimeoutRejectedError
from carpool.contrib._http import TRANSIENT_STATUSES, Attempt, check_pipeline, not_a_response
from carpool.resilience import Pipeline

try:
    import requests
    import requests.adapters
    import urllib3
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "carpool.contrib.requests needs requests, from carpool's `requests` extra", name=error.name
    ) from error

__all__ = ["Adapter", "transient"]

_TRANSIENT_ERRORS = (
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
    TimeoutRejectedError,
)

_EXCHANGE: ContextVar[_Exchange | None] = ContextVar("carpool.requests", default=None)


def transient(outcome: object) -> bool:
    """Whether an error or a response may be gone on another try. Use it as `on` and `on_result`.

    True for a connection that failed or broke, a timeout, and the statuses 408, 429, 502, 503
    and 504, also inside a `requests.HTTPError`. Given to a `CircuitBreaker`, it counts every other
    status from 500 up too: those are seldom worth a retry, but they are failures.
    """
    return _status(outcome) in TRANSIENT_STATUSES or isinstance(outcome, _TRANSIENT_ERRORS)


def _is_failure(outcome: object) -> bool:
    return transient(outcome) or _status(outcome) >= 500


transient.carpool_failure = _is_failure  # type: ignore[attr-defined]


def _status(outcome: object) -> int:
    response = outcome.response if isinstance(outcome, requests.HTTPError) else outcome
    return (response.status_code or 0) if isinstance(response, requests.Response) else 0


class Adapter(requests.adapters.HTTPAdapter):
    """Sends each request of a `requests.Session` through a pipeline. Mount it for both schemes.

    Its rules are those of `carpool.contrib.httpx.Client`. A deadline does not cut short the lookup
    of a host's name.

    Args:
        pipeline: Its strategies see one argument, the `requests.PreparedRequest`.
        options: Those of `requests.adapters.HTTPAdapter`, such as `pool_maxsize`.
    """

    __attrs__ = [*requests.adapters.HTTPAdapter.__attrs__, "_pipeline"]  # noqa: RUF012

    def __init__(self, pipeline: Pipeline, **options: Any) -> None:
        self._pipeline = check_pipeline(pipeline)
        super().__init__(**options)

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, **kwargs)
        _watch_pools(self.poolmanager)

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        return _watch_pools(super().proxy_manager_for(proxy, **options))

    def send(
        self,
        request: requests.PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        *args: Any,
        **options: Any,
    ) -> requests.Response:
        responses: list[requests.Response] = []
        plain_send = super().send

        def send(request: requests.PreparedRequest) -> requests.Response:
            with _Exchange(request) as exchange:
                response = plain_send(request, stream, exchange.capped(timeout), *args, **options)
                responses.append(exchange.hold(response))
                exchange.attempt.answered(response)
                if not stream:
                    response.content  # noqa: B018 - which reads it
            return response

        send.__qualname__ = "requests.Session.send"
        answer = None
        try:
            answer = self._pipeline.execute_sync(send, request)
        finally:
            for response in responses:
                if response is not answer:
                    response.close()
        if not isinstance(answer, requests.Response):
            raise not_a_response(answer, "requests")
        if answer not in responses:
            # A fallback's value serves many callers, and the session writes on what it gets.
            answer = copy.copy(answer)
            answer.headers, answer.history = answer.headers.copy(), []
            answer.request, answer.url = request, answer.url or request.url or ""
        return answer


class _Exchange:
    """One attempt. At the deadline it shuts its socket down, which ends any read or write."""

    def __init__(self, request: requests.PreparedRequest) -> None:
        is_in_memory = isinstance(request.body, None | str | bytes | bytearray)
        method, close = request.method or "", requests.Response.close
        self.attempt = Attempt(method, request.headers, is_in_memory, close)
        self.is_traced = self.is_sent = self._is_cut = False
        self._socket: Any = None
        self._response: requests.Response | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> _Exchange:
        self._entered = _EXCHANGE.set(self)
        self._unsubscribe = self.attempt.context.signal.add_callback(self._cut)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._unsubscribe()
        self.use(None)
        _EXCHANGE.reset(self._entered)
        if kind is not None and self.is_traced and not self.is_sent:
            self.attempt.had_no_effect()
        if self._response is not None and (kind is not None or self._is_cut):
            self._response.close()
        if kind is None and self._is_cut:
            self.attempt.context.raise_if_aborted()  # what looked like the end was the cut

    def capped(self, timeout: Any) -> Any:
        """Only the time to connect: a streamed body goes on under the timeout for reading."""
        if self.attempt.context.remaining is None:
            return timeout
        if isinstance(timeout, urllib3.Timeout):
            seconds = timeout.connect_timeout
            connect = self.attempt.capped(seconds if isinstance(seconds, int | float) else None)
            read = timeout.read_timeout if timeout.total is None else timeout.total
            return urllib3.Timeout(timeout.total, connect, read)
        first, *rest = timeout if isinstance(timeout, tuple) else (timeout, timeout)
        return self.attempt.capped(first), *rest

    def hold(self, response: requests.Response) -> requests.Response:
        self._response = response
        return response

    def use(self, sock: object) -> None:
        """This socket is the attempt's alone, until the next call."""
        with self._lock:
            self._socket = getattr(sock, "socket", sock)  # TLS inside TLS wraps one
        if self._socket is not None and self.attempt.context.remaining == 0:
            raise TimeoutError("the deadline has passed")

    def _cut(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._socket is not None and self.attempt.context.remaining == 0:
                self._is_cut = True
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


def _watch_pools(manager: Any) -> Any:
    pools = manager.pool_classes_by_scheme
    manager.pool_classes_by_scheme = {scheme: _watched(kind) for scheme, kind in pools.items()}
    return manager


@functools.cache
def _watched(kind: Any) -> Any:
    """A kind of urllib3 pool whose connections tell the running exchange what they do."""
    if hasattr(kind, "is_watched"):
        return kind

    class Connection(kind.ConnectionCls):  # type: ignore[misc]
        def putrequest(self, *args: Any, **kwargs: Any) -> None:
            if (exchange := _EXCHANGE.get()) is not None:
                if self.sock is None:
                    self.connect()
                exchange.use(self.sock)
                exchange.is_sent = True
            super().putrequest(*args, **kwargs)

        def send(self, data: Any) -> None:
            if (exchange := _EXCHANGE.get()) is not None:
                exchange.use(self.sock)  # also for a proxy's tunnel, which starts with no request
            super().send(data)

    class Pool(kind):  # type: ignore[misc]
        ConnectionCls, is_watched = Connection, True

        def urlopen(self, *args: Any, **kwargs: Any) -> Any:
            if (exchange := _EXCHANGE.get()) is None:
                return super().urlopen(*args, **kwargs)
            exchange.is_traced = True
            kwargs["pool_timeout"] = exchange.attempt.capped(None)
            response = super().urlopen(*args, **kwargs)
            release = response.release_conn

            def release_conn() -> None:
                exchange.use(None)  # before another request can have it
                vars(response).pop("release_conn", None)
                release()

            response.release_conn = release_conn
            return response

    # Error messages show these names.
    Connection.__name__, Pool.__name__ = kind.ConnectionCls.__name__, kind.__name__
    return Pool
