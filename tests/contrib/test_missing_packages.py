import importlib
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [
        ("httpx", "httpx", "http"),
        ("otel", "opentelemetry", "otel"),
        ("redis", "redis", "redis"),
        ("requests",) * 3,
    ],
)
def test_a_missing_package_names_its_extra(monkeypatch, module, package, extra):
    monkeypatch.delitem(sys.modules, f"carpool.contrib.{module}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"carpool's `{extra}` extra"):
        importlib.import_module(f"carpool.contrib.{module}")
