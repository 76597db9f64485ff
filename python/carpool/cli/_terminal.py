"""The way out to the user. Names and values stay data, and errors hold no password."""

import contextlib
import enum
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from carpool.migrations import Migrations, SetupError


class Exit(enum.IntEnum):
    DONE = 0
    FAILED = 1
    WRONG_USAGE = 2
    NOT_FINISHED = 3


class Terminal:
    """Lines are left unwrapped, so that they can be searched for and copied."""

    def __init__(self, found: Iterable[Migrations] = ()) -> None:
        self.out, self._errors = _console(sys.stdout), _console(sys.stderr)
        self._found = list(found) or [Migrations()]

    def say(self, text: str, style: str = "") -> None:
        self.out.print(Text(printable(text, keep="\n"), style), soft_wrap=True)

    def complain(self, text: str) -> None:
        """To standard error, without secrets: `text` may quote the user's code and its errors."""
        for migrations in self._found:
            text = migrations.mask(text)
        self._errors.print(Text(printable(text, keep="\n")), soft_wrap=True)

    def refuse(self, error: Exception) -> Exit:
        """Report what kept a command from its work: the user's mistake, or a broken system."""
        self.complain(f"carpool: {error}")
        is_mistake = isinstance(error, ValueError) and not isinstance(error, ConnectionError)
        return Exit.WRONG_USAGE if is_mistake else Exit.FAILED


def _console(file: TextIO) -> Console:
    return Console(file=file, markup=False, emoji=False, highlight=False)


def printable(text: str, *, keep: str = "") -> str:
    """`text` with whatever a terminal would obey spelled out, except the characters in `keep`."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def count(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


@contextlib.contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        message = f"{what} needs carpool's `{extra}` extra"
        raise SetupError(message) from error


@contextlib.contextmanager
def stdout_to_stderr(wanted: bool) -> Iterator[None]:
    """Keep standard output clear of what a migration prints, here or in a worker process."""
    if not wanted:
        yield
        return
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
