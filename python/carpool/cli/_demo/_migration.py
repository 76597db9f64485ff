"""The demo's second part: a migration that sizes its own batches, beside fixed sizes."""

import shutil
import time
from pathlib import Path
from typing import Any

from rich.table import Table

from carpool.cli._demo._library import WrongResultError, connect
from carpool.cli._demo._lookups import numbers
from carpool.cli._progress import Display
from carpool.cli._terminal import Terminal
from carpool.migrations import Limits, MigrationContext, Migrations

_MIB = 2
_SIZES = {"adaptive": None, "fixed 100": 100, "fixed 10,000": 10_000}
_SIZES_SHOWN = 10


async def copy_code(ctx: MigrationContext, definition: dict[str, Any]) -> dict[str, Any]:
    module = await ctx.get("modules", definition["module_id"])
    assert module is not None
    return {
        "code": module["source"][definition["start"] : definition["stop"]],
        "times_migrated": definition["times_migrated"] + 1,
    }


async def compare(original: Path, terminal: Terminal) -> None:
    terminal.say("\n2. A migration copies each definition's code out of its module", "bold")
    terminal.say(f" A transaction may read {_MIB} MiB.")
    results = Table("", *numbers("transactions", "rolled back", "queries", "time"), box=None)
    courses = []
    for label, fixed in _SIZES.items():
        path = Path(shutil.copy(original, original.with_name("migrated.db")))
        migrations = Migrations(path, limits=Limits(bytes_read=_MIB << 20))
        migrations.define(label, "definitions", parallelize=True)(copy_code)
        started = time.perf_counter()
        with Display(terminal, label) as display:
            (status,) = await migrations.run(fixed_batch_size=fixed, on_batch=display.update)
        seconds = time.perf_counter() - started
        _check(path, label)
        history = await migrations.history(label)
        counts = status.batches, status.retries, int(history["queries"].sum())
        results.add_row(label, *(f"{each:,}" for each in counts), f"{seconds:.2f} s")
        if fixed is None or status.retries:
            sizes = [
                f"{each['size']:,}" + ("" if each["outcome"] == "committed" else "*")
                for each in history[:_SIZES_SHOWN]
            ]
            courses.append(f" {label}: {' '.join(sizes)}" + " ..." * (len(history) > len(sizes)))
    terminal.out.print(results)
    terminal.say(
        "\n".join(["\n The first batch sizes (* crossed a limit and was halved):", *courses])
    )
    terminal.say(" Checked: each run changed every row exactly once, and rightly.", "green")


def _check(path: Path, label: str) -> None:
    with connect(path) as database:
        sources = dict(database.execute("SELECT id, source FROM modules"))
        rows = database.execute(
            "SELECT module_id, start, stop, code, times_migrated FROM definitions"
        )
        for module, start, stop, code, times in rows:
            if (code, times) != (sources[module][start:stop], 1):
                raise WrongResultError(f"the {label} migration left a wrong row")
