"""`carpool setup`."""

from collections.abc import Sequence

from carpool.cli._terminal import Terminal
from carpool.migrations import Migrations, SetupError


def setup_command(found: Sequence[Migrations], roles: Sequence[str], *, sql: bool) -> None:
    try:
        scripts = [each.setup_sync(grant=roles, sql=sql) for each in found]
    except SetupError:
        raise
    except ValueError as error:
        raise SetupError(f"--{error}") from None
    if sql:
        print(*dict.fromkeys(scripts), sep="", end="")
    else:
        Terminal().say("carpool's tables are ready.")
