import importlib
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [("httpx", "httpx", "http"), ("otel", "opentelemetry", "otel"), ("redis", "redis", "redis")],
)
def test_a_missing_package_gives_the_install_command(monkeypatch, module, package, extra):
    monkeypatch.delitem(sys.modules, f"carpool.contrib.{module}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"pip install 'carpool\[{extra}\]'"):
        importlib.import_module(f"carpool.contrib.{module}")
