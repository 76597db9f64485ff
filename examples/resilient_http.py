"""Calls an HTTP server that hangs, fails and answers 429, from async and from blocking code."""

import asyncio
import collections
import contextlib
import http.client
import http.server
import io
import threading
import time

from carpool import current_context
from carpool.resilience import (
    CircuitBreaker,
    CircuitOpenError,
    Failure,
    Fallback,
    Hedging,
    Pipeline,
    Retry,
    Timeout,
)

RETRY_AFTER = 1


class Moody(http.server.BaseHTTPRequestHandler):
    """The path lists its answers in turn: /hang/503/200 works at the third request."""

    def do_GET(self):
        arrivals = self.server.arrivals[self.path]
        arrivals.append(time.monotonic())
        answers = self.path.split("/")[1:]
        answer = answers[min(len(arrivals), len(answers)) - 1]
        if answer == "hang":
            self.rfile.read()  # until the client hangs up
            return
        self.send_response(int(answer))
        if answer == "429":
            self.send_header("Retry-After", str(RETRY_AFTER))
        self.end_headers()
        if answer == "200":
            self.wfile.write(b"fresh")

    def log_message(self, *arguments):
        pass


class StatusError(Exception):
    def __init__(self, status, headers):
        super().__init__(status)
        self.status = status
        self.retry_after = headers["Retry-After"]  # Retry waits at least this long.


def is_transient(error):
    if isinstance(error, StatusError):
        return error.status == 429 or error.status >= 500
    return isinstance(error, OSError)  # as TimeoutRejectedError is


async def get(address, path):
    reader, writer = await asyncio.open_connection(*address)
    with contextlib.closing(writer):
        writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        response = io.BytesIO(await reader.read())
    status = int(response.readline().split()[1])
    headers = http.client.parse_headers(response)
    if status != 200:
        raise StatusError(status, headers)
    return response.read()


def get_blocking(address, path):
    # Nothing can interrupt a blocking call, so the socket is given the time that is left.
    connection = http.client.HTTPConnection(*address, timeout=current_context().remaining)
    with contextlib.closing(connection):
        connection.request("GET", path)
        response = connection.getresponse()
        if response.status != 200:
            raise StatusError(response.status, response.headers)
        return response.read()


def show(event):
    print(f"  {event.kind}: {event.state or event.outcome or 'no answer yet'}")


async def main(address, arrivals):
    retrying = Pipeline(
        Retry(max_retries=5, delay="10ms", on=is_transient), Timeout("1s"), on_event=show
    )

    print("A request that hangs, fails and is throttled:")
    assert await retrying.execute(get, address, "/hang/503/429/200") == b"fresh"
    _, _, throttled, served, *_ = arrivals["/hang/503/429/200"]
    assert served - throttled >= RETRY_AFTER

    print("The same pipeline in blocking code:")
    body = await asyncio.to_thread(retrying.execute_sync, get_blocking, address, "/hang/500/200")
    assert body == b"fresh"

    print("A 404 is not retried.")
    match await retrying.settle(get, address, "/404/200"):
        case Failure(StatusError(status=404)):
            assert len(arrivals["/404/200"]) == 1
        case outcome:
            raise AssertionError(outcome)

    print("A second attempt overtakes one that hangs:")
    hedging = Pipeline(Hedging(delay="50ms"), on_event=show)
    assert await hedging.execute(get, address, "/hang/200") == b"fresh"

    print("A server that is down is left alone, and callers get a stale answer:")
    breaker = CircuitBreaker(consecutive_failures=3, break_for="1m", on=is_transient)
    stale = Fallback(value=b"stale", on=CircuitOpenError)
    guarded = Pipeline(stale, Retry(delay="10ms"), breaker, Timeout("10s"), on_event=show)
    assert [await guarded.execute(get, address, "/503") for _ in range(2)] == [b"stale"] * 2
    assert (breaker.state, len(arrivals["/503"])) == ("open", 3)


if __name__ == "__main__":
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Moody) as server:
        server.arrivals = collections.defaultdict(list)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        asyncio.run(main(server.server_address, server.arrivals))
        server.shutdown()
