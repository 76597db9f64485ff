"""The demo's data: Python's source files, and the functions and classes in them."""

import contextlib
import os
import re
import sqlite3
import statistics
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from carpool import CarpoolError
from carpool.migrations import Limits, SetupError

_SCHEMA = """
CREATE TABLE modules (id INTEGER PRIMARY KEY, path TEXT NOT NULL, source TEXT NOT NULL);
CREATE TABLE definitions (
  id INTEGER PRIMARY KEY, module_id INTEGER NOT NULL REFERENCES modules, name TEXT NOT NULL,
  start INTEGER NOT NULL, stop INTEGER NOT NULL, code TEXT, times_migrated INTEGER DEFAULT 0);
"""
_DEFINITION = re.compile(r"^[ \t]*(?:async )?(?:def|class) (\w+)", re.MULTILINE)
# Not every installation has the tests, and the rest is not the standard library.
_LEFT_OUT = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}


class WrongResultError(CarpoolError):
    """The demo checks what it computes, and this was not it."""


def connect(path: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(path, check_same_thread=False))


def build(path: Path) -> str:
    """Fill a new database, and describe it."""
    root = Path(sysconfig.get_path("stdlib"))
    sizes, defined = [], 0
    with connect(path) as database, database:
        database.executescript(_SCHEMA)
        for module, file in enumerate(_sources(root), 1):
            source = file.read_text(encoding="utf-8", errors="replace")
            found = list(_DEFINITION.finditer(source))
            stops = [match.start() for match in found[1:]] + [len(source)]
            database.execute(
                "INSERT INTO modules VALUES (?, ?, ?)",
                (module, file.relative_to(root).as_posix(), source),
            )
            database.executemany(
                "INSERT INTO definitions (module_id, name, start, stop) VALUES (?, ?, ?, ?)",
                [(module, m[1], m.start(), stop) for m, stop in zip(found, stops, strict=False)],
            )
            sizes.append(len(source))
            defined += len(found)
    if not defined:
        raise SetupError(f"the demo reads Python's own .py files, and there are none in {root}")
    total, median, largest = (
        Limits.format("bytes", f(sizes)) for f in (sum, statistics.median, max)
    )
    return (
        f"A temporary SQLite file holds this Python's standard library:\n"
        f"  modules      {len(sizes):,} files, {total} (median {median}, largest {largest})\n"
        f"  definitions  {defined:,} functions and classes"
    )


def _sources(root: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(set(folders) - _LEFT_OUT)
        yield from (Path(folder, name) for name in sorted(files) if name.endswith(".py"))
