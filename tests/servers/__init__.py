"""Throwaway database servers on loopback, for the tests and the benchmarks."""

import os
import socket
import time

import pytest


def missing(what, how):
    """Skip the test that needs `what`, or fail it where every server must be there."""
    message = f"{what} is not installed: {how}"
    if os.environ.get("CARPOOL_REQUIRE_SERVERS") == "1":
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def free_port():
    """A closed connection lingers on it, so for a minute the system gives it to nobody else."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        with socket.create_connection(address):
            listener.accept()[0].close()
    return address[1]


def wait_until(condition, what, seconds=60):
    """Poll for something that another process brings about, and return it."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result
