"""`carpool status`: once, as it changes, or as a gate."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from rich.live import Live

from carpool.cli import _report
from carpool.cli._choosing import defining, knowing
from carpool.cli._terminal import Exit, Terminal
from carpool.migrations import MigrationIncompleteError, Migrations, Status

_POLL_SECONDS = 1
_PIPE_WIDTH = 1000  # so that no name or error is wrapped


def status_command(
    found: Sequence[Migrations],
    names: Sequence[str] | None,
    *,
    watch: bool,
    check: bool,
    as_json: bool,
) -> Exit:
    terminal = Terminal(found)
    asked: dict[Migrations, list[str]] = {} if names else {each: [] for each in found}
    for name in names or ():
        for migrations in knowing(found, name):
            asked.setdefault(migrations, []).append(name)

    def fetch() -> list[Status]:
        return merged(found, {each: each.status_sync(*asked[each]) for each in asked})

    if watch or not check:
        show(terminal, changes(fetch) if watch else iter([fetch()]), watch, as_json)
    if not check:
        return Exit.DONE
    listed, complaints = {}, []
    for migrations, wanted in asked.items():
        try:
            listed[migrations] = migrations.require_done_sync(*wanted)
        except MigrationIncompleteError as error:
            listed[migrations] = error.statuses
            complaints.append(str(error))
    if not watch:
        show(terminal, iter([merged(found, listed)]), watch, as_json)
    for complaint in dict.fromkeys(complaints):
        terminal.complain(complaint)
    return Exit.NOT_FINISHED if complaints else Exit.DONE


def merged(found: Sequence[Migrations], listed: dict[Migrations, list[Status]]) -> list[Status]:
    """Objects that share a database each list all that has started in it."""
    unique = {
        (status.name, migrations if owners else status.started_at): status
        for migrations, statuses in listed.items()
        for status in statuses
        if migrations in (owners := defining(found, status.name)) or not owners
    }
    return list(unique.values())


def show(terminal: Terminal, looks: Iterator[list[Status]], watch: bool, as_json: bool) -> None:
    out = terminal.out
    if not out.is_terminal:
        out.width = _PIPE_WIDTH
    with contextlib.ExitStack() as stack:
        live = None
        if watch and out.is_interactive and not as_json:
            live = stack.enter_context(Live(console=out, auto_refresh=False))
        for statuses in looks:
            if as_json:
                print(_report.as_json(statuses), flush=True)
            elif live is not None:
                live.update(_report.table(statuses, out.width), refresh=True)
            else:
                out.print(_report.table(statuses, out.width))


def changes(fetch: Callable[[], list[Status]]) -> Iterator[list[Status]]:
    """Until Ctrl-C, or all are done at two looks in a row: between, a series starts its next."""
    last = None
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            statuses = fetch()
            seen = [(status, status.runner, status.waiting_for) for status in statuses]
            if seen != last:
                yield statuses
            elif statuses and all(status.state == "done" for status in statuses):
                return
            last = seen
            time.sleep(_POLL_SECONDS)
