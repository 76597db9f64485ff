import asyncio
import collections
import contextlib
import http.server
import io
import socket
import threading

import httpx
import pytest

from carpool import CircuitOpenError, TimeoutRejectedError
from carpool.contrib.httpx import AsyncTransport, Transport, transient
from carpool.resilience import (
    CircuitBreaker,
    ConcurrencyLimit,
    Fallback,
    Hedging,
    NotRepeatableError,
    PerKey,
    Pipeline,
    Retry,
    Timeout,
)
from carpool.testing import FakeClock
from tests.servers import wait_until


class Scripted(http.server.BaseHTTPRequestHandler):
    """The path lists its answers in turn, and the last repeats."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        bodies = self.server.bodies[self.path]
        bodies.append(self.read_body())
        answers = self.path.split("/")[1:]
        status, _, retry_after = answers[min(len(bodies), len(answers)) - 1].partition("-")
        if status in ("drop", "hang"):
            self.close_connection = True
            if status == "hang":
                self.rfile.read()
            return
        if status == "late":
            self.server.go_on.wait()
        self.send_response(int(status) if status.isdigit() else 200)
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.send_header("Content-Length", "4")
        self.end_headers()
        if status == "trickle":
            self.server.go_on.wait()
        self.wfile.write(b"body")

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        return body + self.rfile.readline().strip()

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.bodies, server.go_on = collections.defaultdict(list), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.go_on.set()
        server.shutdown()


class Client:
    """Either kind of client, with so few connections that a leak makes the next request fail."""

    def __init__(self, blocking, url, stack):
        self.blocking, self.url, self.stack, self.events = blocking, url, stack, []
        self.runner = stack.enter_context(asyncio.Runner())

    def use(self, *strategies, connections=1, clock=None):
        pipeline = Pipeline(*strategies, clock=clock, on_event=self.events.append)
        inner = {"limits": httpx.Limits(max_connections=connections), "verify": False}
        options = {"base_url": self.url, "timeout": httpx.Timeout(None, pool=5)}
        if self.blocking:
            transport = Transport(pipeline, httpx.HTTPTransport(**inner))
            self.http = self.stack.enter_context(httpx.Client(transport=transport, **options))
        else:
            transport = AsyncTransport(pipeline, httpx.AsyncHTTPTransport(**inner))
            self.http = self.finish(httpx.AsyncClient(transport=transport, **options).__aenter__())
            self.stack.callback(lambda: self.finish(self.http.aclose()))

    def finish(self, value):
        return self.runner.run(value) if asyncio.iscoroutine(value) else value

    def request(self, *args, **kwargs):
        return self.finish(self.http.request(*args, **kwargs))

    def chunks(self):
        async def awaiting():
            yield b"once"

        return iter([b"once"]) if self.blocking else awaiting()


@pytest.fixture(params=["async", "blocking"])
def client(request, server):
    with contextlib.ExitStack() as stack:
        yield Client(request.param == "blocking", server.url, stack)


only_async = pytest.mark.parametrize("client", ["async"], indirect=True)


def retry(**options):
    return Retry(
        **{"max_retries": 6, "delay": 0, "on": transient, "on_result": transient} | options
    )


class Twice:
    async def run(self, call, context):
        await call(context)
        return await call(context)


def test_transient_failures_are_retried_on_one_connection(client, server):
    client.use(retry())
    assert client.request("GET", "/408/429/502/503/504/drop/200").text == "body"
    assert [client.request("GET", f"/{n}/200").status_code for n in (404, 500)] == [404, 500]
    last = client.request("GET", "/503")
    assert (last.status_code, last.text, len(server.bodies["/503"])) == (503, "body", 7)


def test_retry_after_is_honoured(client):
    client.use(retry(max_retry_after=9), clock=FakeClock() if client.blocking else None)
    assert client.request("GET", "/429-0.05/503-soon/200").status_code == 200
    assert [event.delay for event in client.events] == [0.05, 0]
    assert client.request("GET", "/429-10/200").status_code == 429


@pytest.mark.parametrize("method", ["POST", "PATCH"])
def test_an_unsafe_request_is_sent_once(client, server, method):
    client.use(retry())
    assert client.request(method, "/503/200", content=b"pay").status_code == 503
    with pytest.raises(httpx.RemoteProtocolError):
        client.request(method, "/drop/200", content=b"pay")
    client.use(Twice())
    with pytest.raises(NotRepeatableError):
        client.request(method, "/200", content=b"pay")
    assert list(server.bodies.values()) == [[b"pay"]] * 3
    assert client.events == []


def test_an_unsafe_request_that_times_out_is_not_retried(client, server):
    client.use(retry(), Timeout("200ms"))
    with pytest.raises(TimeoutRejectedError):
        client.request("POST", "/hang/200")
    assert [event.kind for event in client.events] == ["timeout"]
    assert len(server.bodies["/hang/200"]) <= 1


@pytest.mark.parametrize(("method", "headers"), [("PUT", {}), ("POST", {"idempotency-key": "7"})])
def test_a_safe_request_is_sent_again_if_its_body_can_be(client, server, method, headers):
    client.use(retry())
    assert client.request(method, "/drop/503/200", json=1, headers=headers).status_code == 200
    assert server.bodies["/drop/503/200"] == [b"1"] * 3
    for path, body in [
        ("/503/200", {"content": client.chunks()}),
        ("/502/200", {"files": {"file": io.BytesIO(b"once")}}),
    ]:
        assert client.request(method, path, headers=headers, **body).is_server_error
        assert [b"once" in each for each in server.bodies[path]] == [True]


def test_any_request_is_retried_if_it_never_left(client):
    client.use(retry(max_retries=2))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(httpx.ConnectError):
            url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
            client.request("POST", url, content=client.chunks())
    assert [event.kind for event in client.events] == ["retry"] * 2


def test_the_deadline_ends_a_hung_request_and_frees_its_connection(client):
    client.use(retry(max_retries=100), Timeout("200ms"))
    assert client.request("GET", "/hang/200").text == "body"
    assert [event.kind for event in client.events[:2]] == ["timeout", "retry"]


def test_the_deadline_does_not_reach_the_body(client, server):
    clock = FakeClock()
    client.use(Timeout("1s"), clock=clock)
    threading.Timer(1.3, server.go_on.set).start()
    assert client.request("GET", "/trickle").text == "body"


def test_responses_are_closed_however_they_are_dropped(client):
    for strategies in (
        [Fallback(action=lambda _: 1 / 0, on_result=transient)],
        [CircuitBreaker(on_result=lambda _: 1 / 0)],
        [retry(delay_for=lambda _: 1 / 0)],
    ):
        client.use(*strategies)
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                client.request("GET", "/503")
    client.use(Twice(), connections=2)
    assert [client.request("GET", "/200").text for _ in range(3)] == ["body"] * 3


def test_strategies_see_the_request(client):
    def breaker():
        return CircuitBreaker(min_calls=1, on_result=transient)

    client.use(PerKey(breaker, key=lambda request: request.url.path))
    client.request("GET", "/503")
    with pytest.raises(CircuitOpenError):
        client.request("GET", "/503")
    assert client.request("GET", "/200").status_code == 200


@only_async
def test_hedges_leak_no_connection(client):
    client.use(Hedging(delay="1h", on_result=transient), connections=2)
    assert [client.request("GET", "/503").status_code for _ in range(3)] == [503] * 3
    client.use(Hedging(delay="20ms", max_hedges=2), connections=3)
    for n in range(4):
        assert client.request("GET", "/hang" + "/200" * (n + 1)).is_success


@only_async
@pytest.mark.parametrize("inner", [[], [ConcurrencyLimit(1, max_queued=9)]])
def test_an_unsafe_request_is_never_hedged(client, server, inner):
    client.use(Hedging(delay=0, max_hedges=3, on=transient), *inner, connections=9)
    threading.Timer(0.1, server.go_on.set).start()
    assert client.request("POST", "/late", content=b"pay").text == "body"
    assert server.bodies["/late"] == [b"pay"]


@only_async
def test_a_caller_cancelled_during_the_delay_leaks_nothing(client):
    client.use(retry())

    async def leave():
        task = asyncio.create_task(client.http.get("/429-60"))
        await asyncio.to_thread(wait_until, lambda: client.events, "the first answer")
        assert (await client.http.get("/200")).text == "body"
        task.cancel()
        await asyncio.wait([task])

    client.finish(leave())
    assert client.request("GET", "/200").text == "body"


def test_transient_reads_a_status_error_too():
    def error(status):
        request = httpx.Request("GET", "/")
        return httpx.HTTPStatusError("", request=request, response=httpx.Response(status))

    assert [transient(each) for each in (error(503), error(400), KeyError(), None)] == [
        *(True, False, False, False)
    ]


def test_a_bad_argument_is_named():
    with pytest.raises(TypeError, match="pipeline"):
        Transport(Retry())
    with pytest.raises(TypeError, match="AsyncBaseTransport"):
        AsyncTransport(Pipeline(), httpx.HTTPTransport())
