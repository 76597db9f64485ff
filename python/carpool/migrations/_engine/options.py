"""The options of `Migrations.run`, once they are checked."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Literal

from carpool.migrations._model.status import Status
from carpool.migrations.stores._registry import Address


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    fixed_batch_size: int | None = None
    dry_run: bool | Literal["all"] = False
    reset: bool = False
    cursor: str | None = None
    accept_skipped: bool = False
    pause: float = 0
    throttle: Callable[[], object] | None = None
    max_time: float | None = None
    max_lag: float | None = None
    replicas: tuple[Address, ...] = ()
    shards: int = 1
    executor: Executor | None = None
    on_batch: Callable[[Status], object] | None = None
    # In a dry run, the migrations before this one whose changes were not kept.
    undone: tuple[str, ...] = ()
    only_if_empty: bool = False  # leave a migration alone unless it has no row to scan

    @property
    def restart(self) -> bool:
        return self.reset or self.cursor is not None
