"""What a GraphQL service gains: Strawberry under uvicorn on PostgreSQL, loaded by wrk.

A request asks for 20 albums with their artists, their 100 tracks and those tracks' artists.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import httpx
import numpy as np
import psycopg

from benches.graphql_app import ALBUMS, LOADERS, PAGE, QUERY, SCHEMA
from tests.servers import free_port, missing, wait_until
from tests.servers.postgres import postgres

CLIENTS = 16
ROUNDS = 3
SECONDS = int(os.environ.get("CARPOOL_BENCH_SECONDS", "8"))

SCRIPT = f"""
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
request = function()
    local after = math.random(0, {ALBUMS - PAGE - 1})
    local body = '{{"query": "{QUERY}", "variables": {{"after": ' .. after .. '}}}}'
    return wrk.format(nil, nil, nil, body)
end
wrong = 0
response = function(status, headers, body)
    if status ~= 200 or body:find('"errors"') then wrong = wrong + 1 end
end
setup = function(thread) only = thread end
done = function(summary, latency)
    local errors = summary.errors
    print(string.format("[%f, %f, %d]", summary.requests / summary.duration * 1e6,
        latency:percentile(99) / 1e3,
        only:get("wrong") + errors.connect + errors.read + errors.write + errors.timeout))
end
"""


@contextlib.contextmanager
def service(loader, database):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "--factory", "benches.graphql_app:from_environment"]
    command += ["--port", str(port), "--log-level", "warning", "--loop", "uvloop"]
    variables = os.environ | {"LOADER": loader, "DATABASE_URL": database}
    with (
        subprocess.Popen(command, env=variables) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        try:
            wait_until(lambda: is_up(client), "uvicorn")
            yield client
        finally:
            server.kill()


def is_up(client):
    with contextlib.suppress(httpx.TransportError):
        return client.get("/counts").is_success


def answer(client):
    return client.post("/graphql", json={"query": QUERY, "variables": {"after": 7}}).json()


def load(client, script):
    """Requests a second, and the 99th percentile in milliseconds."""
    command = ["wrk", "-t1", f"-c{CLIENTS}", f"-d{SECONDS}s", "--timeout", "60s", "-s", script]
    report = subprocess.check_output([*command, str(client.base_url.join("/graphql"))], text=True)
    rate, tail, errors = json.loads(report.splitlines()[-1])
    assert errors == 0, report
    # It waits behind the requests that wrk left, which must not run into the next measurement.
    answer(client)
    return rate, tail


def test_graphql_service(bench, tmp_path):
    if shutil.which("wrk") is None:
        missing("wrk", "apt-get install wrk")
    (script := tmp_path / "albums.lua").write_text(SCRIPT)
    with postgres() as server, contextlib.ExitStack() as stack:
        with psycopg.connect(server.url(), autocommit=True) as connection:
            connection.execute(SCHEMA)
        clients = {name: stack.enter_context(service(name, server.url())) for name in LOADERS}
        first, *others = map(answer, clients.values())
        assert len(first["data"]["albums"]) == PAGE
        assert others == [first] * 3
        rounds = [[load(client, script) for client in clients.values()] for _ in range(ROUNDS)]
        for (name, client), (rate, tail) in zip(clients.items(), np.median(rounds, 0), strict=True):
            counts = client.get("/counts").json()
            figures = {
                "requests a second": rate,
                "99th percentile, ms": tail,
                "queries for each request": counts["queries"] / counts["requests"],
            }
            bench.figures(f"A GraphQL service, with {CLIENTS} clients", name, figures)
