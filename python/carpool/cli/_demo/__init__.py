"""`carpool demo`: a Batcher and a migration, on the standard library's own source code."""

import asyncio
import tempfile
from pathlib import Path

from carpool.cli._demo import _library, _lookups, _migration
from carpool.cli._terminal import Terminal


def run(terminal: Terminal) -> None:
    with tempfile.TemporaryDirectory(prefix="carpool-demo-") as folder:
        path = Path(folder, "library.db")
        terminal.say(_library.build(path))
        asyncio.run(_lookups.compare(path, terminal))
        asyncio.run(_migration.compare(path, terminal))
