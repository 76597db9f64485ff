"""The options of `Migrations.run` once they are checked, and the engine's timings."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Literal

from carpool.migrations._model.status import Status
from carpool.migrations.stores._registry import Address


@dataclass(frozen=True, kw_only=True)
class Timings:
    """How long a run waits, in seconds, and how much it keeps. Tests set `Migrations.timings`.

    Attributes:
        lease: How long after its last renewal a dead runner's lease lapses.
        renewals_per_lease: How often it is renewed in that time.
        grace: How long the batch under way has to commit after a stop.
        stuck_margin: How long after its time limit a batch counts as stuck.
        conflict_backoff: The rests before each new try of a single row that conflicts.
        history_length: The attempts that `history` gives.
        shard_stretch: The keys that one transaction counts, in cutting shards.
    """

    lease: float = 8
    renewals_per_lease: int = 8
    grace: float = 3
    stuck_margin: float = 2
    conflict_backoff: tuple[float, ...] = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
    history_length: int = 1000
    shard_stretch: int = 100_000


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    timings: Timings
    fixed_batch_size: int | None = None
    dry_run: bool | Literal["all"] = False
    reset: bool = False
    cursor: str | None = None
    accept_skipped: bool = False
    accept_edit: bool = False
    pause: float = 0
    throttle: Callable[[], object] | None = None
    max_time: float | None = None
    max_rows: int | None = None  # what is left of it, in a series
    max_lag: float | None = None
    replicas: tuple[Address, ...] = ()
    shards: int = 1
    executor: Executor | None = None
    on_batch: Callable[[Status], object] | None = None
    # In a dry run, the migrations before this one whose changes were not kept.
    undone: tuple[str, ...] = ()
    undo: bool = False  # take the migration back
    only_if_empty: bool = False  # leave a migration alone unless it has no row to scan

    @property
    def restart(self) -> bool:
        return self.reset or self.cursor is not None
