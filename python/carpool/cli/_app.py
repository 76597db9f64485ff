"""From a command line to an exit status."""

import contextlib
import functools
import inspect
import io
import itertools
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from typing import Annotated, Any, NoReturn

import typer

from carpool.cli import _commands, _convex
from carpool.cli._terminal import Exit, Terminal
from carpool.migrations import Migrations, SetupError

_EXIT_SECONDS = 3
# What typer returns for a KeyboardInterrupt.
_TYPER_INTERRUPTED = 130
# Every version of typer exports this error, but not its base, from which all usage errors derive.
_UsageError: Any = typer.BadParameter.__base__
_URL_FLAG = re.compile(r"--(db|replica|url)(=|$)")
_MAY_HOLD_A_PASSWORD = re.compile(r"[:@=]")
_LIKE_A_TIME = re.compile(r"[^@=/:]*\d:[^@=/]*")


def execute(
    arguments: Sequence[str],
    *,
    migrations: Iterable[Migrations] | None = None,
    program: str = "carpool",
) -> int:
    """Run one command of the command line, and return its exit status.

    It writes to `sys.stdout` and `sys.stderr`, and must not be called from a running event loop.

    Args:
        arguments: What follows the program's name, such as `["status", "--check"]`.
        migrations: The objects to work on, in order. With these, no command takes a file.
        program: What help and error messages call the program.
    """
    found = None if migrations is None else list(migrations)
    terminal, app = Terminal(found or ()), _app(takes_files=found is None)
    try:
        outcome = app([*arguments] or ["--help"], program, standalone_mode=False, obj=found)
        sys.stdout.flush()
    except _UsageError as error:
        message = _without_urls(error.format_message(), arguments)
        terminal.complain(f"carpool: {message}\nTry '{program} --help'.")
        return Exit.WRONG_USAGE
    except (SetupError, OSError) as error:
        return terminal.refuse(error)
    return Exit.NOT_FINISHED if outcome == _TYPER_INTERRUPTED else int(outcome or Exit.DONE)


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outcome = execute(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:
        # It has been reported, and Python would report it again as it exits.
        with contextlib.suppress(OSError):
            sys.stdout.close()
    if outcome != Exit.DONE:
        # Python waits for its threads as it exits, and a call that was given up may never return.
        deadline = threading.Timer(_EXIT_SECONDS, os._exit, [outcome])
        deadline.daemon = True
        deadline.start()
    sys.exit(outcome)


def _app(*, takes_files: bool) -> typer.Typer:
    app = typer.Typer(
        help="Run and inspect online data migrations.",
        epilog="Exit status: 0 done, 1 failed, 2 wrong usage, 3 not finished.",
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for command in _commands.ON_MIGRATIONS:
        app.command()(command if takes_files else _without_file(command))
    if takes_files:
        app.command()(_commands.demo)
        app.add_typer(_convex.app, name="convex")
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"carpool {version('carpool')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _without_file(command: Callable[..., object]) -> Callable[..., object]:
    reduced: Any = functools.wraps(command)(lambda **given: command(file=None, **given))
    parameters = inspect.signature(command).parameters.values()
    reduced.__signature__ = inspect.Signature([p for p in parameters if p.name != "file"])
    return reduced  # type: ignore[no-any-return]


def _without_urls(message: str, arguments: Sequence[str]) -> str:
    """A usage error quotes words that nothing has parsed, such as a URL that the shell split."""
    unsafe = {
        word
        for before, word in itertools.pairwise(["", *arguments])
        if _MAY_HOLD_A_PASSWORD.search(word)
        and not (before.startswith("--") and _LIKE_A_TIME.fullmatch(word))
    }
    for at, word in enumerate(arguments):
        if _URL_FLAG.match(word):
            unsafe.update(itertools.takewhile(lambda w: w[:2] != "--", arguments[at + 1 :]))
    for word in sorted(filter(None, unsafe), key=len, reverse=True):
        for spelling in word, repr(word)[1:-1]:
            message = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)", "***", message)
    return message
