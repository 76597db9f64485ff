"""`carpool demo`: a Batcher, a migration and an undo, on the standard library's own source code."""

import asyncio
import tempfile
from pathlib import Path

from carpool.cli._demo import _library, _lookups, _migration, _mistake
from carpool.cli._terminal import Terminal


def run(terminal: Terminal) -> None:
    with tempfile.TemporaryDirectory(prefix="carpool-demo-") as folder:
        path = Path(folder, "library.db")
        terminal.say(_library.build(path))
        asyncio.run(_lookups.compare(path, terminal))
        asyncio.run(_migration.compare(path, terminal))
        asyncio.run(_mistake.undo(path, terminal))
