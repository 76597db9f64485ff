"""Public names for what is defined in private modules."""

import inspect
from collections.abc import Mapping
from typing import Any


def publish(namespace: Mapping[str, Any]) -> None:
    """Have a module's `__all__` show that module in tracebacks, reprs and pickles."""
    for name in namespace["__all__"]:
        value = namespace.get(name)
        if inspect.isclass(value) or inspect.isfunction(value):
            home = value.__module__
            if home.startswith("carpool.") and "._" in home:
                value.__module__ = namespace["__name__"]
