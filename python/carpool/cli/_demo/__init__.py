"""`carpool demo`: a Batcher and a migration, on the standard library's own source code."""

import asyncio
import tempfile
from pathlib import Path

from rich.console import Console

from carpool.cli._demo import _library, _lookups, _migration
from carpool.cli._terminal import say


def run(out: Console) -> None:
    with tempfile.TemporaryDirectory(prefix="carpool-demo-") as folder:
        path = Path(folder, "library.db")
        say(out, _library.build(path))
        asyncio.run(_lookups.compare(path, out))
        asyncio.run(_migration.compare(path, out))
