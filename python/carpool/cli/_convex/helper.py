"""Puts carpool.ts into a Convex project."""

import hashlib
import json
from importlib import resources
from pathlib import Path

from carpool.migrations import SetupError


def functions_folder(project: Path) -> Path:
    """Where the project keeps its Convex functions."""
    config, name = project / "convex.json", "convex"
    if config.exists():
        try:
            name = str(json.loads(config.read_bytes()).get("functions", name))
        except (OSError, ValueError, AttributeError) as error:
            raise SetupError(f"{config} cannot be read as a JSON object: {error}") from None
    if not (folder := project / name).is_dir():
        raise SetupError(
            f"there is no folder {folder} here. Run this at the root of a Convex project."
        )
    return folder


def install(path: Path) -> bool:
    """Write the helper, unless it is there already. Returns whether it was written."""
    source = resources.files(__package__).joinpath("carpool.ts").read_text("utf-8")
    wanted = _signed(source)
    try:
        if path.exists():
            found = path.read_text("utf-8-sig", errors="replace")
            if found in (wanted, source):
                return False
            if found != _signed(found.partition("\n")[2]):
                raise SetupError(
                    f"{path} has been edited, or is not carpool's, so it is left as it is. "
                    "Move it away and run this again."
                )
        path.write_text(wanted, "utf-8", newline="\n")
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
    return True


def _signed(source: str) -> str:
    """With a checksum, by which a later release can tell that nobody has edited the file."""
    checksum = hashlib.sha256(source.encode()).hexdigest()[:16]
    return f"// Written by `carpool convex init` (checksum {checksum}).\n{source}"
