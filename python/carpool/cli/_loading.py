"""Finding the `Migrations` in the user's file or module."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from carpool.cli._choosing import unknown
from carpool.cli._frames import own_frames
from carpool.migrations import Migrations, SetupError, defining_only


def load(target: str, mask: Callable[[str], str]) -> Migrations:
    """`target` is a path or a module's name, and may end in `:VARIABLE`."""
    source, _, variable = target.rpartition(":")
    if not (source and variable.isidentifier()) or os.path.exists(target):
        source, variable = target, ""
    module = _import(source, mask)
    found = {name: each for name, each in vars(module).items() if isinstance(each, Migrations)}
    if variable:
        if variable not in found:
            raise unknown(f"Migrations object in {source} named", variable, found)
        found = {variable: found[variable]}
    used = {each: name for name, each in found.items() if each.definitions}
    if not used:
        lack = "defines no migration" if found else "has no Migrations object at its top level"
        raise SetupError(f"{source} {lack}")
    if len(used) > 1:
        choices = ", ".join(f"{source}:{name}" for name in used.values())
        raise SetupError(f"{source} has several Migrations objects. Run one of: {choices}")
    return next(iter(used))


def _import(source: str, mask: Callable[[str], str]) -> ModuleType:
    path = Path(os.path.expanduser(source))
    is_module = all(part.isidentifier() for part in source.split(".")) and path.suffix != ".py"
    if os.path.isdir(path) and not is_module:
        path /= "__init__.py"
    if not (is_module or os.path.isfile(path)):
        raise _missing("file", source, path)
    sys.path.insert(0, os.getcwd())
    try:
        with defining_only():
            if os.path.isfile(path) and (path.suffix or not is_module):
                return _import_file(path.absolute())
            return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise _missing("file or module", source, path) from None
        frames = own_frames(error, [source])
        where = "".join(f" at {frame.filename}, line {frame.lineno}" for frame in frames[-1:])
        reason = mask(f"{type(error).__name__}: {error}")
        raise SetupError(f"{source} failed to import{where}: {reason}") from None


def _import_file(path: Path) -> ModuleType:
    root, names = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, names = root.parent, [root.name, *names]
    sys.path.insert(0, str(root))
    if root != path.parent and "." not in path.stem:
        # Part of a package, so its relative imports need that. As a script it sees its siblings.
        sys.path.append(str(path.parent))
        return importlib.import_module(".".join(names))
    name = path.stem
    if name in sys.modules or name in sys.stdlib_module_names or "." in name:
        name = "carpool_migrations_file"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _missing(what: str, source: str, path: Path) -> SetupError:
    if re.search(r"[@=]|://", source):
        return SetupError(
            f"there is no {what} ***. If that is a database's URL, put --db before it."
        )
    folder = path.parent
    return unknown(what, source, map(str, folder.glob("*.py")) if os.path.isdir(folder) else ())
