"""A migration's function, how it is to be called, and what a run learns of it."""

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from carpool.migrations._kinds.rows.references import Reference

# How many calls run at once under `parallelize=True`.
_DEFAULT_WIDTH = 500


class Function:
    """`rows_per_call` is None for a function that takes one row, and not a list of them.

    One that `only_reads` its list is given the page as it is, so no dict need be made for a row.
    """

    def __init__(
        self,
        call: Callable[..., Any],
        *,
        parallelize: bool | int,
        external: bool,
        rows_per_call: int | None,
        only_reads: bool,
    ) -> None:
        self.call, self.external = call, external
        self.width = _DEFAULT_WIDTH if parallelize is True else parallelize or 1  # calls at once
        self.rows_per_call, self.only_reads = rows_per_call, only_reads
        # By the table as the function names it. Each lasts while it keeps proving right.
        self.references: dict[object, Reference] = {}
        is_plain = not any(map(inspect.iscoroutinefunction, (call, type(call).__call__)))
        # Whether it writes through `ctx`, or reads what the batch may write. None until its first
        # batch has shown, since calling it again to find out would repeat what it does besides.
        self.uses_transaction: bool | None = False if is_plain or external else None
        # Any other stays on the caller's thread, to which a connection of its own may be tied.
        self.threads = None
        if external and is_plain:
            self.threads = ThreadPoolExecutor(self.width, "carpool-external")

    def close(self) -> None:
        if self.threads is not None:
            self.threads.shutdown(wait=False, cancel_futures=True)
