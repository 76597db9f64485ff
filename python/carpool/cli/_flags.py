"""The arguments and flags that commands share."""

import contextlib
import math
from typing import Annotated, Any, TypeAlias

import typer

from carpool import to_seconds


def _duration(flag: str, help_: str) -> Any:
    def seconds(text: str) -> float:
        # A command line has only text, so a bare number is seconds, as a number is in Python.
        duration: float | str = text
        with contextlib.suppress(ValueError):
            duration = number if math.isfinite(number := float(text)) else text
        try:
            return to_seconds(duration, flag)
        except ValueError as error:
            raise _Mistake(str(error)) from None

    return typer.Option(flag, metavar="DURATION", parser=seconds, help=help_)


class _Mistake(typer.BadParameter):
    """Its message names the flag already."""

    def format_message(self) -> str:
        return self.message


def _switch(flag: str, help_: str) -> Any:
    return typer.Option(flag, help=help_)


Name: TypeAlias = Annotated[str, typer.Argument(metavar="NAME", help="The migration.")]
Names: TypeAlias = Annotated[
    list[str] | None, typer.Argument(metavar="NAME", help="Migrations; by default all.")
]
File: TypeAlias = Annotated[
    str | None,
    typer.Option("--file", metavar="FILE", help="The file or module that defines the migrations."),
]
Database: TypeAlias = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="URL",
        help="A database URL, or a SQLite file. By default that of the migrations, or else "
        "$CARPOOL_DATABASE_URL.",
    ),
]
StateSchema: TypeAlias = Annotated[
    str | None, typer.Option(metavar="SCHEMA", help="The schema that holds carpool's tables.")
]
Schemas: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        "--schema", metavar="NAME", help="A tenant, or a pattern such as 'tenant_*'. Repeatable."
    ),
]
Jobs: TypeAlias = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Work on this many of the schemas at once.")
]
Json: TypeAlias = Annotated[bool, _switch("--json", "Print JSON, and nothing else, on stdout.")]

DryRun: TypeAlias = Annotated[bool, _switch("--dry-run", "Show one batch of each, rolled back.")]
DryRunAll: TypeAlias = Annotated[
    bool, _switch("--dry-run-all", "Roll back every batch, and list the rows that would fail.")
]
Reset: TypeAlias = Annotated[bool, _switch("--reset", "Start the named migrations over.")]
AcceptSkipped: TypeAlias = Annotated[
    bool, _switch("--accept-skipped", "Do without the skipped rows that are listed already.")
]
AcceptEdit: TypeAlias = Annotated[
    bool, _switch("--accept-edit", "Record the named migrations' edited definitions as right.")
]
MaxRows: TypeAlias = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Stop after exactly this many selected rows.")
]
FixedBatchSize: TypeAlias = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Use this size instead of adapting.")
]
Cursor: TypeAlias = Annotated[
    str | None, typer.Option(metavar="C", help="Start from a cursor of status --json.")
]
Pause: TypeAlias = Annotated[
    float | None, _duration("--pause", "Rest between batches, such as 50ms.")
]
MaxTime: TypeAlias = Annotated[
    float | None, _duration("--max-time", "Stop between batches after this long, such as 2h.")
]
MaxLag: TypeAlias = Annotated[
    float | None,
    _duration("--max-lag", "Wait while a replica is further behind than this."),
]
Replicas: TypeAlias = Annotated[
    list[str] | None,
    typer.Option("--replica", metavar="URL", help="A replica for --max-lag. Repeatable."),
]
Shards: TypeAlias = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Run this many key intervals at once.")
]
Scheduler: TypeAlias = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run shards on Dask; by default one for each worker."),
]

Watch: TypeAlias = Annotated[
    bool, _switch("--watch", "Keep it up to date until all are done, or Ctrl-C.")
]
Check: TypeAlias = Annotated[bool, _switch("--check", "Exit with 3 unless all are done.")]
