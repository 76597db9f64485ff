"""Finding the row that an error belongs to, and deciding whether it may be skipped.

Not every database has savepoints, so a row is undone by rolling its whole batch back. What that
attempt found out is kept for the next one.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from carpool.migrations._kinds.protocol import Replay, Skip
from carpool.migrations._model.errors import (
    FatalError,
    LimitExceededError,
    RefusedError,
    SetupError,
    shown,
)
from carpool.migrations.stores._protocol import Connection, ErrorClass, Key, Ref, Scan, Table

SkipOn: TypeAlias = Callable[[BaseException], object]

# After this many conflicts a batch locks its rows as it reads them, and so do some that follow.
_MOST_CONFLICTS = 2
_CONTENDED_BATCHES = 8
_FEWEST_ROWS = 8


class RowError(Exception):
    """One scanned row failed with `error`, or one call for `count` rows that begin with it."""

    def __init__(self, error: BaseException, ref: Ref, count: int = 1) -> None:
        super().__init__(f"a row of this batch failed: {type(error).__name__}")
        self.error, self.ref, self.count = error, ref, count


class BulkError(Exception):
    """Work on several rows at once went wrong, as its cause says, and any may be at fault."""


class OtherRowsChanged(BulkError):
    """A trigger or a cascade may have changed rows that had been read already."""


@dataclass
class Findings:
    """What the attempts at one batch have found out. Each `Replay` adds to it, so they end."""

    number: int
    skip_on: SkipOn | None
    skip_any: bool
    one_by_one: bool = False
    # The rows to skip unhandled, by their ids. The batch ends with the first of them, so that
    # many such rows do not each repeat all those before.
    bad: dict[str, Skip] = field(default_factory=dict)
    ends_before: str | None = None  # the row that stops the run, once those before it are stored
    changes_seen: int = 0  # how often a row turned out to have changed since it was read
    conflicts: int = 0
    scanned: int = 0  # by its last attempt
    # Earlier batches pass these on.
    most_rows: float = math.inf
    contended_for: int = 0
    changes_other_rows: bool = False

    def following(self, number: int) -> "Findings":
        """Those that the next batch starts with.

        A bad row wastes the work on the rows after it. So batches start small again, and double,
        which keeps that waste in proportion to the rows that go through.
        """
        contended = self.conflicts >= _MOST_CONFLICTS
        return Findings(
            number,
            self.skip_on,
            self.skip_any,
            most_rows=max(self.scanned // 2, _FEWEST_ROWS) if self.bad else 2.0 * self.most_rows,
            contended_for=_CONTENDED_BATCHES if contended else max(self.contended_for - 1, 0),
            changes_other_rows=self.changes_other_rows,
        )

    @property
    def is_contended(self) -> bool:
        return self.conflicts >= _MOST_CONFLICTS or self.contended_for > 0

    @property
    def has_faults(self) -> bool:
        return self.one_by_one or bool(self.bad) or self.ends_before is not None

    def may_skip(self, error: BaseException) -> bool:
        # Both are a ValueError, but they are faults of the migration and not of a row.
        if isinstance(error, SetupError):
            return False
        if self.skip_any or isinstance(error, RefusedError):
            return self.skip_any
        try:
            return self.skip_on is not None and bool(self.skip_on(error))
        except Exception as own:
            raise FatalError(f"skip_on raised {type(own).__name__}: {own}") from own

    def replay_one_by_one(self, error: BulkError) -> Exception:
        if self.one_by_one:
            return FatalError.of(error.__cause__ or error)
        self.one_by_one = True
        self.changes_other_rows |= isinstance(error, OtherRowsChanged)
        return Replay()

    def replay_without(self, skip: Skip) -> Replay:
        self.one_by_one = False
        self.bad[skip.row_id] = skip
        return Replay()

    def replay_up_to(self, row_id: str) -> Replay:
        self.one_by_one, self.ends_before = False, row_id
        return Replay()


def is_rows_fault(store: Connection, error: BaseException) -> bool:
    """Whether an error from the store is one that no retry mends, and has no row yet."""
    sorted_out = isinstance(error, LimitExceededError | RowError | BulkError | FatalError | Replay)
    return not sorted_out and store.classify(error) is ErrorClass.FATAL


@contextlib.contextmanager
def blaming(store: Connection, refs: Sequence[Ref]) -> Iterator[None]:
    """Lay what the store refuses at the door of these rows."""
    try:
        yield
    except Exception as error:
        if not is_rows_fault(store, error):
            raise
        raise RowError(error, refs[0]) if len(refs) == 1 else BulkError from error


def public_key(key: Key) -> Any:
    return key[0] if len(key) == 1 else key or None


def place_of(table: Table, key: Key) -> str:
    columns = table.key[0] if len(table.key) == 1 else f"({', '.join(table.key)})"
    return f"{table.name}.{columns} = {shown(public_key(key))}"


def fatal_at(scan: Scan, failed: RowError) -> FatalError:
    key = scan.key(failed.ref)
    place = place_of(scan.table, key)
    if failed.count > 1:
        return FatalError.of(failed.error, None, f"the {failed.count:,} rows from {place}")
    return FatalError.of(failed.error, public_key(key), place)


def skip_of(scan: Scan, range_index: int, ref: Ref, reason: str) -> Skip:
    key = scan.key(ref)
    place = place_of(scan.table, key)
    return Skip(scan.row_id(ref), range_index, public_key(key), reason, place=place)
