"""The way out to the user. Names, values and messages stay data, and passwords stay hidden."""

import contextlib
import enum
import os
import re
import sys
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from carpool.migrations._model.errors import SetupError, UnreachableError
from carpool.migrations.stores._urls import hide_password

_MAY_HOLD_PASSWORD = re.compile(r":/+\S+|password\s*=\s*(?:'[^']*'|\S*)", re.IGNORECASE)


class Exit(enum.IntEnum):
    DONE = 0
    FAILED = 1
    WRONG_USAGE = 2
    NOT_FINISHED = 3

    @classmethod
    def of(cls, error: SetupError) -> "Exit":
        return cls.FAILED if isinstance(error, UnreachableError) else cls.WRONG_USAGE


def without_passwords(text: str) -> str:
    return _MAY_HOLD_PASSWORD.sub(lambda match: hide_password(match[0]), text)


def printable(text: str, *, keep: str = "") -> str:
    """`text` with whatever a terminal would obey spelled out, except the characters in `keep`."""
    return "".join(
        char if char.isprintable() or char in keep else repr(char)[1:-1]
        for char in without_passwords(text)
    )


def console(file: TextIO) -> Console:
    return Console(file=file, markup=False, emoji=False, highlight=False)


def say(to: Console, text: str, style: str = "") -> None:
    """Lines are left unwrapped, so that they can be searched for and copied."""
    to.print(Text(printable(text, keep="\n"), style), soft_wrap=True)


def count(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep standard output clear of what a migration prints, here or in a worker process."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
