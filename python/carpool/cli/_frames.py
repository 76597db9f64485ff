"""The part of a traceback that is in the user's own code."""

import os
import site
import sysconfig
import traceback
from collections.abc import Collection
from pathlib import Path

_NOT_THE_USERS = (
    "<",  # generated code, and the frozen importlib
    *(
        os.path.join(folder, "")
        for folder in (
            str(Path(__file__).parents[1]),
            sysconfig.get_path("stdlib"),
            site.getusersitepackages(),
            *(each for each in site.getsitepackages() if each.endswith("-packages")),
        )
    ),
)


def own_frames(error: BaseException, modules: Collection[str]) -> traceback.StackSummary:
    """Installed code counts as the user's if it is in the same package as one of `modules`."""
    packages = {module.partition(".")[0] for module in modules} - {"carpool"}
    return traceback.StackSummary.extract(
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS)
        or frame.f_globals.get("__name__", "").partition(".")[0] in packages
    )


def own_traceback(error: BaseException | None, modules: Collection[str]) -> str:
    """Where the user's function raised. The message that follows it says what."""
    frames = [] if error is None else own_frames(error, modules).format()
    notes = [f"{note}\n" for note in getattr(error, "__notes__", ())]
    return "".join(["Traceback (most recent call last):\n"] * bool(frames) + frames + notes)
