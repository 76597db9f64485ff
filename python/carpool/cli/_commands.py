"""The commands, their flags, and the exit status."""

import asyncio
import contextlib
import io
import math
import os
import signal
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, NoReturn, TypeAlias

import typer

from carpool._core.durations import to_seconds
from carpool.cli import _demo, _loading, _plot, _report, _series, _watch
from carpool.cli._terminal import Exit, console, printable, say, stdout_to_stderr
from carpool.migrations import Migrations
from carpool.migrations._model.errors import SetupError
from carpool.migrations._model.specs import checked_name
from carpool.migrations.stores._urls import ENVIRONMENT_VARIABLE, checked_url

# What typer returns for a KeyboardInterrupt.
_TYPER_INTERRUPTED = 130

app = typer.Typer(
    help="Run and inspect online data migrations.",
    epilog="Exit status: 0 done, 1 failed, 2 wrong usage, 3 not finished.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Name: TypeAlias = Annotated[str, typer.Argument(metavar="NAME", help="The migration.")]
Names: TypeAlias = Annotated[
    list[str] | None, typer.Argument(metavar="NAME", help="Migrations; by default all.")
]
Database: TypeAlias = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="URL",
        help="sqlite:///path or a path, postgresql://... or mongodb://... By default the URL in "
        f"the file that is run, or else ${ENVIRONMENT_VARIABLE}.",
    ),
]
StateSchema: TypeAlias = Annotated[
    str | None, typer.Option(metavar="SCHEMA", help="Where PostgreSQL keeps carpool's tables.")
]
Json: TypeAlias = Annotated[
    bool, typer.Option("--json", help="Print a list of statuses, and nothing else, on stdout.")
]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"carpool {version('carpool')}")
        raise typer.Exit


@app.callback()
def _carpool(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    target: Annotated[
        str, typer.Argument(metavar="FILE_OR_MODULE", help="Where the migrations are defined.")
    ],
    names: Names = None,
    db: Database = None,
    state_schema: StateSchema = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show one batch of each, and roll it back.")
    ] = False,
    reset: Annotated[
        bool, typer.Option("--reset", help="Start the named migrations over.")
    ] = False,
    fixed_batch_size: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Use this size instead of adapting.")
    ] = None,
    cursor: Annotated[
        str | None, typer.Option(metavar="C", help="Start from a cursor of status --json.")
    ] = None,
    pause: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Rest between batches, such as 50ms.")
    ] = None,
    shards: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Run this many key intervals at once.")
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Run shards on Dask; by default one for each worker."),
    ] = None,
    as_json: Json = False,
) -> Exit:
    """Run migrations in order. Finished ones are skipped, and partial ones resume."""
    if reset and not names:
        raise SetupError("--reset needs the names of the migrations to start over")
    with contextlib.ExitStack() as stack:
        if as_json:
            stack.enter_context(stdout_to_stderr())
        migrations = _pointed(_loading.load(target), db, state_schema)
        chosen = [migrations._definition(name).name for name in names or migrations._definitions]
        chosen = list(dict.fromkeys(chosen))
        if cursor is not None and len(chosen) != 1:
            raise SetupError("--cursor belongs to one migration, so name exactly one")
        rest = None if pause is None else _seconds(pause, "--pause")
        executor, workers = None, 1
        if scheduler is not None:
            executor, workers = stack.enter_context(_series.cluster(scheduler))
        statuses, outcome = asyncio.run(
            _series.run_series(
                migrations,
                chosen,
                dry_run=dry_run,
                reset=reset,
                fixed_batch_size=fixed_batch_size,
                cursor=cursor,
                pause=rest,
                shards=shards or max(workers, 1),
                executor=executor,
            )
        )
    if as_json:
        print(_report.as_json(statuses))
    return outcome


@app.command()
def status(
    names: Names = None,
    db: Database = None,
    state_schema: StateSchema = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it up to date until all are done, or Ctrl-C.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show where migrations stand."""
    migrations = _pointed(Migrations(), db, state_schema)
    _watch.show(lambda: migrations.status_sync(*names or ()), watch=watch, as_json=as_json)


@app.command()
def cancel(name: Name, db: Database = None, state_schema: StateSchema = None) -> None:
    """Stop a running migration after its batch. The next run resumes it."""
    state = _pointed(Migrations(), db, state_schema).cancel_sync(name).state
    effect = "will stop after its batch" if state == "running" else f"is not running ({state})"
    say(console(sys.stdout), f"{printable(name)} {effect}")


@app.command()
def plot(
    name: Name,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="A .png, .svg or .pdf to write.")
    ],
    db: Database = None,
    state_schema: StateSchema = None,
) -> None:
    """Draw the batch size, and each metric's share of its limit."""
    migrations = _pointed(Migrations(), db, state_schema)
    limits = asyncio.run(migrations._stored_limits(name))
    _plot.draw(name, migrations.history_sync(name), limits, output.expanduser())
    say(console(sys.stdout), f"Wrote {output}")


@app.command()
def demo() -> None:
    """Show a Batcher and a migration at work on real data."""
    _demo.run(console(sys.stdout))


def _pointed(migrations: Migrations, db: str | None, state_schema: str | None) -> Migrations:
    if db is not None:
        migrations._url = checked_url(db)
    if state_schema is not None:
        with _as_usage():
            migrations._state_schema = checked_name(state_schema, "--state-schema")
    if migrations._url is None and not os.environ.get(ENVIRONMENT_VARIABLE):
        raise SetupError(f"no database is given. Pass --db URL, or set {ENVIRONMENT_VARIABLE}.")
    return migrations


def _seconds(text: str, flag: str) -> float:
    """A command line has only text, so here a bare number is seconds, as a number is in Python."""
    duration: float | str = text
    with contextlib.suppress(ValueError):
        duration = number if math.isfinite(number := float(text)) else text
    with _as_usage():
        return to_seconds(duration, flag)


@contextlib.contextmanager
def _as_usage() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SetupError(str(error)) from None


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        outcome = app(sys.argv[1:] or ["--help"], prog_name="carpool", standalone_mode=False)
    except typer.TyperException as error:
        _fail(f"{error.format_message()}\nTry 'carpool --help'.", Exit.WRONG_USAGE)
    except SetupError as error:
        _fail(str(error), Exit.of(error))
    sys.exit(Exit.NOT_FINISHED if outcome == _TYPER_INTERRUPTED else outcome)


def _fail(message: str, outcome: Exit) -> NoReturn:
    say(console(sys.stderr), f"carpool: {message}")
    sys.exit(outcome)
