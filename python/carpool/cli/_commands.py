"""The commands. A context's `obj` holds the `Migrations` objects, if the caller found them."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from carpool.cli import _demo, _fleet, _loading, _plot, _report
from carpool.cli import _flags as flags
from carpool.cli._choosing import knowing
from carpool.cli._cluster import cluster
from carpool.cli._series import run_command
from carpool.cli._setup import setup_command
from carpool.cli._status import status_command
from carpool.cli._terminal import Exit, Terminal, printable, stdout_to_stderr
from carpool.cli._undo import diff_command, undo_command
from carpool.migrations import Migrations, SetupError, Status


def run(
    context: typer.Context,
    file: Annotated[
        str, typer.Argument(metavar="FILE_OR_MODULE", help="Where the migrations are defined.")
    ],
    names: flags.Names = None,
    db: flags.Database = None,
    state_schema: flags.StateSchema = None,
    schemas: flags.Schemas = None,
    jobs: flags.Jobs = None,
    dry_run: flags.DryRun = False,
    dry_run_all: flags.DryRunAll = False,
    reset: flags.Reset = False,
    cursor: flags.Cursor = None,
    accept_skipped: flags.AcceptSkipped = False,
    accept_edit: flags.AcceptEdit = False,
    fixed_batch_size: flags.FixedBatchSize = None,
    pause: flags.Pause = None,
    max_time: flags.MaxTime = None,
    max_rows: flags.MaxRows = None,
    max_lag: flags.MaxLag = None,
    replicas: flags.Replicas = None,
    shards: flags.Shards = None,
    scheduler: flags.Scheduler = None,
    as_json: flags.Json = False,
) -> Exit:
    """Run migrations in order. Finished ones are skipped, and unfinished ones resume."""
    _check_replicas(replicas, max_lag)
    if max_rows is not None and ((shards or 1) > 1 or scheduler is not None):
        raise SetupError("--max-rows counts rows in one process, so run it without shards")
    found = _find(context, file, db, state_schema, as_json, schemas)
    command = _on_schemas(schemas, jobs, run_command, _fleet.run_command)
    with contextlib.ExitStack() as stack:
        executor, workers = None, 1
        if scheduler is not None:
            executor, workers = stack.enter_context(cluster(scheduler))
        return command(
            found,
            names,
            as_json=as_json,
            dry_run="all" if dry_run_all else dry_run,
            reset=reset,
            cursor=cursor,
            accept_skipped=accept_skipped,
            accept_edit=accept_edit,
            fixed_batch_size=fixed_batch_size,
            pause=pause,
            max_time=max_time,
            max_rows=max_rows,
            max_lag=max_lag,
            replicas=replicas or None,
            shards=shards or max(workers, 1),
            executor=executor,
        )


def status(
    context: typer.Context,
    names: flags.Names = None,
    file: flags.File = None,
    db: flags.Database = None,
    state_schema: flags.StateSchema = None,
    schemas: flags.Schemas = None,
    jobs: flags.Jobs = None,
    check: flags.Check = False,
    watch: flags.Watch = False,
    as_json: flags.Json = False,
) -> Exit:
    """Show where migrations stand. With --file, also those that have not started."""
    found = _find(context, file, db, state_schema, as_json, schemas)
    command = _on_schemas(schemas, jobs, status_command, _fleet.status_command)
    return command(found, names, watch=watch, check=check, as_json=as_json)


def _request(
    verb: str,
    help_: str,
    send: Callable[[Migrations, str], Status],
    effect: Callable[[Status], str],
) -> Callable[..., None]:
    """A command that asks one thing of one migration, and says what that did."""

    def command(
        context: typer.Context,
        name: flags.Name,
        file: flags.File = None,
        db: flags.Database = None,
        state_schema: flags.StateSchema = None,
        as_json: flags.Json = False,
    ) -> None:
        found = _find(context, file, db, state_schema, as_json)
        statuses = [send(migrations, name) for migrations in knowing(found, name)]
        if as_json:
            print(_report.as_json(statuses))
        else:
            Terminal().say("\n".join(f"{printable(name)} {effect(each)}" for each in statuses))

    command.__name__, command.__doc__ = verb, help_
    return command


def _after_cancel(status: Status) -> str:
    if status.state == "done" and status.waiting_for:
        return "is done. A series that is waiting for its resume will stop."
    return "will stop after its batch" if status.runner else f"is not running ({status.state})"


def _after_pause(status: Status) -> str:
    if status.state == "done":
        held = "Its next round, or the rest of its series, waits until it is resumed."
        return f"is done. {held if status.waiting_for else 'There is nothing to pause.'}"
    if status.runner:
        return "will wait after its batch, until it is resumed"
    return "is not running. Its next run will wait until it is resumed."


def _after_resume(status: Status) -> str:
    return "goes on" if status.runner else f"is not paused, and not running ({status.state})"


cancel = _request(
    "cancel",
    "Stop a running migration after its batch. The next run resumes it.",
    lambda migrations, name: migrations.cancel_sync(name),
    _after_cancel,
)
pause = _request(
    "pause",
    "Have a migration wait, with no lock held, until it is resumed. This outlasts a restart.",
    lambda migrations, name: migrations.pause_sync(name),
    _after_pause,
)
resume = _request(
    "resume",
    "Let a paused migration go on.",
    lambda migrations, name: migrations.resume_sync(name),
    _after_resume,
)
forget = _request(
    "forget",
    "Remove a migration's progress. The next run starts it over.",
    lambda migrations, name: migrations.forget_sync(name),
    lambda _: "is forgotten. The rows that it changed stay as they are.",
)

finalize = _request(
    "finalize",
    "Drop the old values that a reversible migration keeps.",
    lambda migrations, name: migrations.finalize_sync(name),
    lambda _: "keeps no old values now, and cannot be undone",
)


def diff(
    context: typer.Context,
    name: flags.Name,
    file: flags.File = None,
    db: flags.Database = None,
    state_schema: flags.StateSchema = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="List this many changes.")] = 100,
    as_json: flags.Json = False,
) -> None:
    """Show what a reversible migration has changed, old beside new."""
    found = _find(context, file, db, state_schema, as_json)
    diff_command(knowing(found, name), name, limit, as_json=as_json)


def undo(
    context: typer.Context,
    name: flags.Name,
    file: flags.File = None,
    db: flags.Database = None,
    state_schema: flags.StateSchema = None,
    accept_skipped: flags.AcceptSkipped = False,
    fixed_batch_size: flags.FixedBatchSize = None,
    pause: flags.Pause = None,
    max_time: flags.MaxTime = None,
    max_rows: flags.MaxRows = None,
    max_lag: flags.MaxLag = None,
    replicas: flags.Replicas = None,
    as_json: flags.Json = False,
) -> Exit:
    """Take a reversible migration back. Rows that have been changed since are left."""
    _check_replicas(replicas, max_lag)
    return undo_command(
        knowing(_find(context, file, db, state_schema, as_json), name),
        name,
        as_json=as_json,
        accept_skipped=accept_skipped,
        fixed_batch_size=fixed_batch_size,
        pause=pause,
        max_time=max_time,
        max_rows=max_rows,
        max_lag=max_lag,
        replicas=replicas or None,
    )


def _check_replicas(replicas: list[str] | None, max_lag: float | None) -> None:
    if replicas and max_lag is None:
        raise SetupError("--replica needs --max-lag, which says how far behind it may be")


def skipped(
    context: typer.Context,
    name: flags.Name,
    file: flags.File = None,
    db: flags.Database = None,
    state_schema: flags.StateSchema = None,
    as_json: flags.Json = False,
) -> None:
    """List the rows that were skipped, or that miss verify."""
    found = _find(context, file, db, state_schema, as_json)
    rows = [row for migrations in knowing(found, name) for row in migrations.skipped_sync(name)]
    if as_json:
        print(_report.as_json(rows))
    else:
        lines = "\n".join(map(_report.skipped_row, rows))
        Terminal().say(lines or f"{printable(name)} has no skipped rows")


def plot(
    context: typer.Context,
    name: flags.Name,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="A .png, .svg or .pdf to write.")
    ],
    file: flags.File = None,
    db: flags.Database = None,
    state_schema: flags.StateSchema = None,
) -> None:
    """Draw the batch size, and each metric's share of its limit."""
    migrations = knowing(_find(context, file, db, state_schema), name)[0]
    (now,) = migrations.status_sync(name)
    _plot.draw(name, migrations.history_sync(name), now.limits, Path(os.path.expanduser(output)))
    Terminal().say(f"Wrote {output}")


def setup(
    context: typer.Context,
    file: flags.File = None,
    db: flags.Database = None,
    state_schema: flags.StateSchema = None,
    grant: Annotated[
        list[str] | None,
        typer.Option(metavar="ROLE", help="Let this role use the tables too. Repeatable."),
    ] = None,
    sql: Annotated[bool, typer.Option("--sql", help="Print the SQL, and run nothing.")] = False,
) -> None:
    """Create or upgrade carpool's own tables, and close them to other roles."""
    setup_command(_find(context, file, db, state_schema, sql), grant or [], sql=sql)


def demo() -> None:
    """Show a Batcher, a migration and an undo at work on real data."""
    _demo.run(Terminal())


def _on_schemas(
    schemas: list[str] | None,
    jobs: int | None,
    on_one: Callable[..., Exit],
    on_many: Callable[..., Exit],
) -> Callable[..., Exit]:
    if jobs is not None and not schemas:
        raise SetupError("--jobs says how many tenants to work on at once, so it needs --schema")
    return functools.partial(on_many, schemas=schemas, jobs=jobs or 1) if schemas else on_one


def _find(
    context: typer.Context,
    file: str | None,
    db: str | None,
    state_schema: str | None,
    as_json: bool = False,
    schemas: list[str] | None = None,
) -> list[Migrations]:
    """The objects to work on, pointed at the database that the flags name."""
    if schemas and state_schema is not None:
        raise SetupError("each tenant of --schema keeps its own state, so leave --state-schema out")
    # First, so that the pieces of a URL that the shell has split are not taken for names.
    found: list[Migrations] = [Migrations(db)]
    if context.obj is not None:
        if not (found := context.obj):
            raise SetupError("no Migrations object was found")
    elif file is not None:
        with stdout_to_stderr(as_json):
            found = [_loading.load(file, found[0].mask)]
    try:
        return [each.using(db, state_schema=state_schema) for each in found]
    except ValueError as error:
        raise SetupError(str(error).replace("state_schema", "--state-schema")) from None


_ON_ONE_TENANT: list[Callable[..., object]] = [cancel, pause, resume, forget, skipped]
_ON_ONE_TENANT += [diff, undo, finalize, plot, setup]
ON_MIGRATIONS: list[Callable[..., object]] = [run, status]
ON_MIGRATIONS += [_fleet.for_each_schema(command, _find) for command in _ON_ONE_TENANT]
