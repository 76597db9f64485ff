"""What programs can rely on, as data.

At a release: python -m tests.released.surface COMMAND... > tests/released/surface.json
"""

import importlib
import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys

import carpool


def is_public(name):
    return name != "self" and not name.startswith("_")


def signature(function):
    """Each parameter's name, its place if it has one, and whether it may be left out."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # native, or not callable
        return
    for place, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) or not is_public(each.name):
            continue
        if each.kind is not each.KEYWORD_ONLY:
            yield f"({each.name} at {place})"
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"({each.name}=)"
        if each.default is not each.empty:
            yield f"({each.name} is optional)"


def facts(value):
    yield from signature(value)
    if not inspect.isclass(value):
        return
    if issubclass(value, BaseException):
        bases = (base.__name__ for base in value.__mro__[1:])
        yield from (f"is a {name}" for name in bases if not name.startswith("_"))
        return
    for name in {*dir(value), *getattr(value, "__dataclass_fields__", ())}:
        if is_public(name):
            yield f".{name}"
            yield from (f".{name}{fact}" for fact in signature(getattr(value, name, None)))


def facts_of(path):
    """`path` is a public name, such as "carpool.Batcher", or a command, such as "carpool run"."""
    if " " not in path:
        return set(facts(pkgutil.resolve_name(path)))
    command = [sys.executable, "-m", *path.split(), "--help"]
    shown = subprocess.check_output(command, text=True, env=os.environ | {"COLUMNS": "200"})
    return set(re.findall(r"--[a-z][a-z-]+", shown))


def public_names():
    found = (each.name for each in pkgutil.walk_packages(carpool.__path__, "carpool."))
    for module in "carpool", *(name for name in found if "._" not in name):
        exported = getattr(importlib.import_module(module), "__all__", ())
        yield from (f"{module}.{name}" for name in exported)


if __name__ == "__main__":
    paths = [*public_names(), *(f"carpool {command}" for command in sys.argv[1:])]
    lines = (f" {json.dumps(path)}: {json.dumps(sorted(facts_of(path)))}" for path in paths)
    print("{", ",\n".join(lines), "}", sep="\n")
