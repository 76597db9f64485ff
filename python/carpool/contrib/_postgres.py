"""Giving carpool's PostgreSQL connections the settings that a framework gives its own."""

import re
from collections.abc import Mapping


def startup_options(given: str | None, settings: Mapping[str, str | None]) -> str:
    """libpq's `options`: those that were `given`, and then each setting that has a value."""
    # The server splits these at spaces, unless a backslash comes first.
    added = (
        f"-c {name}=" + re.sub(r"[\\\s]", r"\\\g<0>", value)
        for name, value in settings.items()
        if value
    )
    return " ".join([given or "", *added]).strip()
