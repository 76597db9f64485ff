"""The example's apps under a real uvicorn, which is told to stop."""

import contextlib
import signal
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def loop_factory():
    """No loop is needed, so each test runs once."""


@pytest.mark.posix
@pytest.mark.parametrize("app", ["starlette_app", "django_app"])
def test_sigterm_loses_no_row(app, tmp_path):
    httpx, *_ = map(pytest.importorskip, ["httpx", "uvicorn", "starlette", "django"])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}/home"
        command = ["uvicorn", f"page_views:{app}", f"--app-dir={EXAMPLES}", f"--fd={fd}"]
        server = subprocess.Popen([sys.executable, "-m", *command], cwd=tmp_path, pass_fds=[fd])
    with server, httpx.Client(timeout=None, trust_env=False) as client:
        try:
            assert {client.get(url).status_code for _ in range(50)} == {200}
        finally:
            server.send_signal(signal.SIGTERM)
    with contextlib.closing(sqlite3.connect(tmp_path / "views.db")) as db:
        assert db.execute("SELECT count(*) FROM views").fetchone() == (50,)
