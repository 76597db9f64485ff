import contextlib
import os

import pytest

from tests.convex import deployments


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    """Keeps every test away from the deployments and the files of whoever runs it."""
    for variable in list(os.environ):
        if "CONVEX_" in variable:
            monkeypatch.delenv(variable)
    for variable in "XDG_CONFIG_HOME", "HOME", "APPDATA":
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def convex_server():
    with deployments.server() as server:
        yield server


@pytest.fixture
def deploy(convex_server):
    """Starts a deployment, which lasts as long as the test."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(convex_server.deployment(**options))


@pytest.fixture
def deployment(deploy):
    return deploy()


@pytest.fixture
def database(tmp_path):
    return tmp_path / "state.db"
