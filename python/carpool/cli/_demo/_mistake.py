"""The demo's last part: a migration with a mistake in it is seen, and taken back."""

from pathlib import Path
from typing import Any

from carpool.cli._demo._library import WrongResultError, connect
from carpool.cli._terminal import Terminal
from carpool.migrations import MigrationContext, Migrations

_SHOWN = 3


def drop_extension(ctx: MigrationContext, module: dict[str, Any]) -> dict[str, Any]:
    return {"path": module["path"].strip(".py")}  # It should be removesuffix.


async def undo(path: Path, terminal: Terminal) -> None:
    terminal.say("\n3. A migration with a mistake in it is undone", "bold")
    terminal.say(' It drops the extension of each path with strip(".py"), which takes too much.')
    before, migrations = _paths(path), Migrations(path)
    migrations.define("paths", "modules", columns=["path"], reversible=True)(drop_extension)
    (status,) = await migrations.run()
    pairs = [
        (change.before["path"], change.values["path"])
        for change in await migrations.diff("paths", limit=status.undoable)
        if change.before and change.values
    ]
    wrong = [(old, new) for old, new in pairs if old != f"{new}.py"]
    terminal.say(f" The diff has {len(pairs):,} changes, and {len(wrong):,} are wrong:")
    terminal.say("\n".join(f"   {old} -> {new}" for old, new in wrong[:_SHOWN]), "red")
    await migrations.undo("paths")
    if _paths(path) != before:
        raise WrongResultError("the undo left a wrong row")
    terminal.say(" Checked: after the undo, every path is as it was.", "green")


def _paths(path: Path) -> list[Any]:
    with connect(path) as database:
        return database.execute("SELECT id, path FROM modules ORDER BY id").fetchall()
