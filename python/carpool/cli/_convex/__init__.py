"""`carpool convex`: migrations of a Convex deployment, with no Python file and no database."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, TypeAlias
from urllib.parse import quote

import typer

from carpool.cli._convex import helper
from carpool.cli._flags import (
    Check,
    Cursor,
    DryRun,
    FixedBatchSize,
    Json,
    MaxTime,
    Names,
    Pause,
    Reset,
    Watch,
)
from carpool.cli._series import run_command
from carpool.cli._status import status_command
from carpool.cli._terminal import Exit, Terminal
from carpool.migrations import ConvexDeployment, Migrations, SetupError

app = typer.Typer(
    help="Run migrations of Convex's @convex-dev/migrations component.",
    epilog="The key is read from CONVEX_DEPLOY_KEY or CONVEX_SELF_HOSTED_ADMIN_KEY, in the "
    "environment, .env.local or .env.",
    rich_markup_mode=None,
)

Url: TypeAlias = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="The deployment. By default CONVEX_URL, CONVEX_SELF_HOSTED_URL or the key's.",
    ),
]


@app.command()
def init() -> None:
    """Write convex/carpool.ts, the functions that carpool calls."""
    path = helper.functions_folder(Path()) / "carpool.ts"
    if helper.install(path):
        Terminal().say(f"Wrote {path}. Deploy it with `npx convex dev` or `npx convex deploy`.")
    else:
        Terminal().say(f"{path} is up to date.")


@app.command()
def run(
    names: Annotated[
        list[str], typer.Argument(metavar="NAME", help="Such as migrations:addPriority.")
    ],
    url: Url = None,
    dry_run: DryRun = False,
    reset: Reset = False,
    fixed_batch_size: FixedBatchSize = None,
    cursor: Cursor = None,
    pause: Pause = None,
    max_time: MaxTime = None,
    as_json: Json = False,
) -> Exit:
    """Run migrations in order. Finished ones are skipped, and partial ones resume.

    Stop it with Ctrl-C or SIGTERM: no cancel inside the deployment reaches it.
    """
    migrations, defined = _migrations(ConvexDeployment(url), names)
    return run_command(
        [migrations],
        defined,
        as_json=as_json,
        dry_run=dry_run,
        reset=reset,
        fixed_batch_size=fixed_batch_size,
        cursor=cursor,
        pause=pause,
        max_time=max_time,
    )


@app.command()
def status(
    names: Names = None,
    url: Url = None,
    watch: Watch = False,
    check: Check = False,
    as_json: Json = False,
) -> Exit:
    """Show where migrations stand, whichever tool started them."""
    if check and not names:
        raise SetupError(
            "--check needs the names of the migrations: a deployment lists only those that "
            "have started."
        )
    deployment = ConvexDeployment(url)
    if not (names := names or deployment.started_sync()):
        Terminal().say("[]" if as_json else f"No migration has started on {deployment.url}.")
        return Exit.DONE
    migrations, defined = _migrations(deployment, names)
    return status_command([migrations], defined, watch=watch, check=check, as_json=as_json)


def _migrations(deployment: ConvexDeployment, names: Iterable[str]) -> tuple[Migrations, list[str]]:
    migrations = Migrations(_local_file(deployment.url))
    try:
        defined = [migrations.convex(name, url=deployment.url) for name in dict.fromkeys(names)]
    except ValueError as error:
        raise SetupError(str(error)) from None
    return migrations, [definition.name for definition in defined]


def _local_file(url: str) -> Path:
    """Where the batch size and the history are kept. Progress is not, so it is safe to lose."""
    name = quote(url.partition("://")[2].replace(":", "_"), safe="")
    path = Path(typer.get_app_dir("carpool"), "convex", f"{name}.db")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch()
    except OSError as error:
        raise SetupError(
            f"cannot create {path}: {error.strerror}. On Linux, set XDG_CONFIG_HOME to a folder "
            "that can be written to."
        ) from None
    return path
