"""Public names for what is defined in private modules."""

import inspect
from collections.abc import Mapping
from typing import Any


def publish(namespace: Mapping[str, Any]) -> None:
    """Have the errors and functions of a module's `__all__` show that module as their own."""
    for name in namespace["__all__"]:
        value = namespace.get(name)
        # `inspect` finds a class's source by its module. Tracebacks name errors, so those move.
        is_error = inspect.isclass(value) and issubclass(value, BaseException)
        if is_error or inspect.isfunction(value):
            home = value.__module__
            if home.startswith("carpool.") and "._" in home:
                value.__module__ = namespace["__name__"]
