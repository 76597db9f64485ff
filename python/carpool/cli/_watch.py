"""`carpool status`, once or as it changes."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.live import Live

from carpool.cli import _report
from carpool.cli._terminal import console
from carpool.migrations import Status

_POLL_SECONDS = 1
_PIPE_WIDTH = 1000  # so that no name or error is wrapped


def show(fetch: Callable[[], list[Status]], *, watch: bool, as_json: bool) -> None:
    out = console(sys.stdout)
    if not out.is_terminal:
        out.width = _PIPE_WIDTH
    with contextlib.ExitStack() as stack:
        live = None
        if watch and out.is_interactive and not as_json:
            live = stack.enter_context(Live(console=out, auto_refresh=False))
        for statuses in _changes(fetch) if watch else [fetch()]:
            if as_json:
                print(_report.as_json(statuses), flush=True)
            elif live is not None:
                live.update(_report.table(statuses, out.width), refresh=True)
            else:
                out.print(_report.table(statuses, out.width))


def _changes(fetch: Callable[[], list[Status]]) -> Iterator[list[Status]]:
    """Until Ctrl-C, or all are done at two looks in a row: between, a series starts its next."""
    last = None
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            if (statuses := fetch()) != last:
                yield statuses
            elif statuses and all(status.state == "done" for status in statuses):
                return
            last = statuses
            time.sleep(_POLL_SECONDS)
