"""httpx's clients and transports, and the requests adapter, keep to the same rules."""

import asyncio
import contextlib
import io
import logging
import pickle
import random
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import requests

from carpool import CircuitOpenError, RateLimitRejectedError, TimeoutRejectedError
from carpool.contrib import httpx as for_httpx
from carpool.contrib import requests as for_requests
from carpool.resilience import (
    CircuitBreaker,
    ConcurrencyLimit,
    Fallback,
    Hedging,
    NotRepeatableError,
    PerKey,
    Pipeline,
    RateLimit,
    Retry,
    Timeout,
)
from carpool.testing import FakeClock
from tests.servers import wait_until
from tests.servers.http import scripted

pytestmark = pytest.mark.filterwarnings("ignore:Unverified HTTPS")

BROKEN = httpx.TransportError, requests.ConnectionError, requests.exceptions.ChunkedEncodingError
CLIENTS = ["async", "blocking", "requests"]
TRANSPORTS = ["async transport", "blocking transport"]


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for scheme in "http", "https", "all", "no":
        monkeypatch.delenv(f"{scheme}_proxy", raising=False)
        monkeypatch.delenv(f"{scheme.upper()}_PROXY", raising=False)


@pytest.fixture
def server():
    with scripted() as server:
        yield server


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    pem = tmp_path_factory.mktemp("tls") / "server.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost".split()  # noqa: SIM905
    made = subprocess.run([*command, "-keyout", "-"], check=True, capture_output=True)
    pem.write_bytes(made.stdout)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    return context


class Client:
    """Any kind of client, with so few connections that a leak makes the next request fail."""

    def __init__(self, kind, url, stack):
        self.kind, self.url, self.stack, self.events = kind, url, stack, []
        self.blocking = not kind.startswith("async")
        self.runner = stack.enter_context(asyncio.Runner())

    def use(self, *strategies, connections=1, clock=None, **options):
        pipeline = Pipeline(*strategies, clock=clock, on_event=self.events.append)
        if self.kind == "requests":
            self.http = self.stack.enter_context(requests.Session())
            adapter = for_requests.Adapter(pipeline, pool_maxsize=connections, pool_block=True)
            self.http.mount("http://", adapter)
            self.http.mount("https://", adapter)
            return
        inner = {"limits": httpx.Limits(max_connections=connections), "verify": False}
        options |= {"base_url": self.url, "timeout": httpx.Timeout(None, pool=20)}
        prefix = "" if self.blocking else "Async"
        if self.kind in TRANSPORTS:
            transport = getattr(for_httpx, f"{prefix}Transport")(pipeline, **inner)
            self.http = getattr(httpx, f"{prefix}Client")(transport=transport, **options)
        else:
            self.http = getattr(for_httpx, f"{prefix}Client")(pipeline, **inner, **options)
        close = self.http.close if self.blocking else self.http.aclose
        self.stack.callback(lambda: self.finish(close()))

    def finish(self, value):
        return self.runner.run(value) if asyncio.iscoroutine(value) else value

    def send(self, method, path, content=None, stream=False, **options):
        """The response, or a coroutine for it."""
        url = path if "://" in path else self.url + path
        if self.kind == "requests":
            return self.http.request(
                method, url, data=content, stream=stream, verify=False, **options
            )
        request = self.http.build_request(method, url, content=content, **options)
        return self.http.send(request, stream=stream, follow_redirects=True)

    def request(self, *args, **options):
        return self.finish(self.send(*args, **options))

    def within(self, pipeline, *args, **options):
        """A request and `raise_for_status`, as one call of an enclosing pipeline."""

        async def awaiting():
            (await self.send(*args, **options)).raise_for_status()

        if self.blocking:
            return pipeline.settle_sync(lambda: self.send(*args, **options).raise_for_status())
        return self.finish(pipeline.settle(awaiting))

    def read(self, response):
        if self.kind == "requests":
            return response.content
        return self.finish(response.read() if self.blocking else response.aread())

    def chunks(self):
        async def awaiting():
            yield b"once"

        return iter([b"once"]) if self.blocking else awaiting()


@pytest.fixture(params=CLIENTS + TRANSPORTS)
def client(request, server):
    with contextlib.ExitStack() as stack:
        yield Client(request.param, server.url, stack)


def transient(outcome):
    return for_httpx.transient(outcome) or for_requests.transient(outcome)


def only(*kinds):
    return pytest.mark.parametrize("client", kinds, indirect=True)


only_async = only("async", "async transport")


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
    with pytest.raises(BROKEN):
        client.request(method, "/drop/200", content=b"pay")
    client.use(Twice())
    with pytest.raises(NotRepeatableError):
        client.request(method, "/200", content=b"pay")
    assert list(server.bodies.values()) == [[b"pay"]] * 3
    assert [event.reason for event in client.events] == ["not_repeatable"] * 2


def test_an_unsafe_request_that_times_out_is_not_retried(client, server):
    client.use(retry(max_retries=100), Timeout("200ms"))
    with pytest.raises(TimeoutRejectedError):
        client.request("POST", "/hang/200")
    assert client.events[-1].reason == "not_repeatable"
    assert len(server.bodies["/hang/200"]) <= 1


@pytest.mark.parametrize(("method", "headers"), [("PUT", {}), ("POST", {"idempotency-key": "7"})])
def test_a_safe_request_is_sent_again_if_its_body_can_be(client, server, method, headers):
    client.use(retry())
    assert client.request(method, "/drop/503/200", json=1, headers=headers).status_code == 200
    assert server.bodies["/drop/503/200"] == [b"1"] * 3
    for path in "/503/200", "/429/200":
        assert client.request(method, path, client.chunks(), headers=headers).status_code > 400
        assert server.bodies[path] == [b"once"]
    if client.kind != "requests":  # which reads files into memory
        files = {"file": io.BytesIO(b"once")}
        assert client.request(method, "/502/200", headers=headers, files=files).status_code == 502


def test_a_post_is_sent_again_after_a_429_and_only_then(client, server):
    client.use(retry())
    assert client.request("POST", "/429/429/503/200", b"pay").status_code == 503
    assert server.bodies["/429/429/503/200"] == [b"pay"] * 3


@pytest.mark.parametrize(
    ("path", "times"), [("/drop", 1), ("/503", 1), ("/cut", 1), ("/303-503", 1), ("/429", 4)]
)
def test_an_unsafe_request_binds_an_enclosing_retry(client, server, path, times):
    client.use()
    client.within(Pipeline(Retry(delay=0)), "POST", path, b"pay")
    client.within(Pipeline(Retry(delay=0)), "GET", "/504")
    assert (server.bodies[path], len(server.bodies["/504"])) == ([b"pay"] * times, 4)


@only("blocking", "requests")
def test_a_status_error_is_retried_after_the_wait_that_it_asks_for(client):
    client.use()
    clock = FakeClock()
    client.within(Pipeline(Retry(on=transient), clock=clock), "GET", "/503-2/429-3/200")
    assert clock.now() == 5


def test_a_retry_after_holds_every_limit_around_the_request(client):
    inner, outer = RateLimit(99), RateLimit(99)
    client.use(inner)
    assert client.request("GET", "/202-60").status_code == 202
    client.within(Pipeline(outer), "GET", "/429-600")
    for limit in inner, outer:
        error = Pipeline(limit).settle_sync(int).error
        assert (type(error), 300 < error.retry_after <= 600) == (RateLimitRejectedError, True)


def test_any_request_is_retried_if_it_never_left(client):
    client.use(retry(max_retries=2))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(BROKEN):
            url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
            client.request("POST", url, content=client.chunks())
    assert [event.kind for event in client.events] == ["retry", "retry", "gave_up"]


def test_the_deadline_ends_a_hung_request_and_frees_its_connection(client):
    client.use(retry(max_retries=100), Timeout("200ms"))
    assert client.request("GET", "/hang/200").text == "body"
    assert [event.kind for event in client.events[:2]] == ["timeout", "retry"]


@pytest.mark.parametrize(
    ("client", "path"),
    [
        *((kind, "/slowheaders") for kind in CLIENTS + TRANSPORTS),
        *((kind, "/endless") for kind in CLIENTS),
    ],
    indirect=["client"],
)
def test_the_deadline_ends_a_trickle_and_frees_its_connection(client, path):
    client.use(retry(max_retries=100), Timeout("200ms"))
    assert client.request("GET", f"/200{path}/200").text == "body"  # the next reuses a connection
    assert client.request("GET", f"/200{path}/200").text == "body"
    assert "timeout" in [event.kind for event in client.events]


@only(*CLIENTS)
def test_a_body_that_is_cut_short_is_retried_and_strategies_see_bodies(client):
    limit = RateLimit(5, per="1h", actual_cost=lambda response: len(response.text))
    client.use(retry(), limit)
    assert client.request("GET", "/cut/200").text == "body"
    with pytest.raises(RateLimitRejectedError):
        client.request("GET", "/200")


@only(*CLIENTS)
def test_a_body_keeps_its_place_under_a_limit(client, server):
    limit = ConcurrencyLimit(1)
    client.use(limit)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(client.request, "GET", "/latebody")
        wait_until(lambda: server.bodies["/latebody"], "the request")
        assert not server.go_on.wait(0.05)
        refused = Pipeline(limit).settle_sync(int)
        server.go_on.set()
    assert ("places are taken" in str(refused.error), reading.result().text) == (True, "body")


def test_a_caller_who_streams_gets_the_headers_and_no_deadline_for_the_body(client, server):
    client.use(retry(max_retries=100), Timeout("200ms"))
    response = client.request("GET", "/503/latebody", stream=True)
    threading.Timer(0.3, server.go_on.set).start()
    assert (response.status_code, client.read(response)) == (200, b"body")


@pytest.mark.parametrize("no_proxy", ["", "example.org, 127.0.0.1", "*"])
def test_the_environments_proxies_are_obeyed(client, server, tls, monkeypatch, no_proxy):
    with scripted() as proxy, scripted(tls) as secure:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", no_proxy)
        client.use(retry(max_retries=100), Timeout("500ms"))
        assert client.request("GET", "/503/200").text == "body"
        path = "/503/200" if no_proxy else "/503/slowheaders/200"
        assert client.request("GET", secure.url + path).text == "body"
    proxied = [] if no_proxy else [f"{server.url}/503/200", secure.url.removeprefix("https://")]
    assert (list(proxy.bodies), bool(server.bodies)) == (proxied, bool(no_proxy))


@only("async", "blocking")
def test_a_client_keeps_its_options_and_logs_a_request_once(client, server, caplog):
    with scripted() as proxy, caplog.at_level(logging.INFO, "httpx"):
        client.use(retry(), proxy=proxy.url, auth=("a", "b"), headers={"X": "y"})
        response = client.request("GET", "/503/200")
        client.http.cookies.clear()
        client.request("GET", "/200")
    sent = [(each["Authorization"], each["X"], each["Cookie"]) for each in proxy.headers]
    assert sent == [("Basic YTpi", "y", None)] * 3
    assert (len(caplog.records), response.elapsed.total_seconds() > 0) == (2, True)


def test_a_breaker_counts_the_500s_that_a_retry_leaves_alone(client, server):
    own = for_requests.transient if client.kind == "requests" else for_httpx.transient
    client.use(retry(), CircuitBreaker(on=own, on_result=own))
    assert [client.request("GET", "/500").status_code for _ in range(10)] == [500] * 10
    with pytest.raises(CircuitOpenError) as raised:
        client.request("GET", "/500")
    assert "status 500" in str(raised.value.__cause__)
    assert len(server.bodies["/500"]) == 10


def test_each_caller_gets_its_own_fallback_response(client):
    if client.kind == "requests":
        spare = requests.Response()
        spare.status_code, spare.raw = 200, io.BytesIO(b"spare")
    else:
        spare = httpx.Response(200, text="spare")
    client.use(Fallback(value=spare))
    client.request("GET", "/drop").headers["X"] = "mine"
    second = client.request("GET", "/drop")
    assert (second.text, "X" in second.headers) == ("spare", False)
    client.use(Fallback(value=None))
    with pytest.raises(TypeError, match="fallback"):
        client.request("GET", "/drop")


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

    client.use(PerKey(breaker, key=lambda request: str(request.url)))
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
def test_hedged_failures_do_not_hold_the_pool(client):
    client.use(Hedging(delay="1h", on_result=transient), connections=5)

    async def fetch():
        async with client.http.stream("GET", "/503") as response:
            return await response.aread()

    async def together():
        return await asyncio.gather(*(fetch() for _ in range(5)))

    assert client.finish(together()) == [b"body"] * 5


def assert_the_pool_is_whole(client, size):
    held = [client.request("GET", "/200", stream=True) for _ in range(size)]
    assert [client.read(response) for response in held] == [b"body"] * size


@only_async
@pytest.mark.parametrize("secure", [False, True])
def test_a_cancellation_at_any_moment_loses_no_connection(client, tls, secure):
    async def cancel_after(turns):
        task = asyncio.create_task(client.http.get(f"{client.url}/200"))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    async def churn():
        for turns in range(0, 40, 5 if secure else 1):
            await asyncio.gather(cancel_after(turns), cancel_after(turns + 2), cancel_after(turns))
            await asyncio.gather(
                client.http.get("/200"), client.http.get("/drop"), return_exceptions=True
            )

    with scripted(tls if secure else None) as server:
        client.url = server.url
        client.use(connections=2)
        client.finish(churn())
        assert_the_pool_is_whole(client, 2)


@only("blocking", "requests")
def test_deadlines_that_pass_together_lose_no_connection(client):
    client.use(connections=2)

    def impatient(seed):
        pipeline = Pipeline(Timeout(random.Random(seed).uniform(0.004, 0.006)))
        return client.within(pipeline, "GET", "/hang")

    with ThreadPoolExecutor(8) as pool:
        assert {type(each.error) for each in pool.map(impatient, range(160))} == {
            TimeoutRejectedError
        }
    assert_the_pool_is_whole(client, 2)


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


async def test_a_transport_that_is_not_httpxs_own_is_cancelled():
    ends = []

    async def hang(request):
        try:
            await asyncio.Event().wait()
        finally:
            ends.append(request.method)

    pipeline = Pipeline(retry(), Timeout("50ms"))
    async with for_httpx.AsyncClient(pipeline, transport=httpx.MockTransport(hang)) as client:
        with pytest.raises(TimeoutRejectedError):
            await client.post("http://127.0.0.1/")
        assert ends == ["POST"]


def test_a_transport_outlives_its_clients_and_an_adapter_pickles(server):
    transport = for_httpx.Transport(Pipeline(Retry()), httpx.HTTPTransport(verify=False))
    for _ in range(2):
        with httpx.Client(transport=transport) as client:
            assert client.get(f"{server.url}/200").text == "body"
    session = requests.Session()
    session.mount("http://", for_requests.Adapter(Pipeline(Retry(on=for_requests.transient))))
    with pickle.loads(pickle.dumps(session)) as session:
        assert session.get(f"{server.url}/drop/200", timeout=(9, 9)).text == "body"


def test_a_bad_argument_is_named():
    for kind in for_httpx.Transport, for_httpx.Client, for_httpx.AsyncClient, for_requests.Adapter:
        with pytest.raises(TypeError, match="pipeline"):
            kind(Retry())
    with pytest.raises(TypeError, match="AsyncBaseTransport"):
        for_httpx.AsyncTransport(Pipeline(), httpx.HTTPTransport())
    with pytest.raises(TypeError, match="headers"):
        for_httpx.Transport(Pipeline(), headers={})
