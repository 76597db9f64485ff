"""Finding the row that an error belongs to, and deciding whether it may be skipped.

Not every database has savepoints, so a row is undone by rolling its whole batch back. What that
attempt found out is kept for the next one.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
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


class RowError(Exception):
    """One scanned row failed with `error`."""

    def __init__(self, error: BaseException, ref: Ref) -> None:
        super().__init__(f"a row of this batch failed: {type(error).__name__}")
        self.error, self.ref = error, ref


class BulkError(Exception):
    """Work on several rows at once went wrong, as its cause says, and any may be at fault."""


class Findings:
    """What the attempts at one batch have found out. Each `Replay` adds to it, so they end."""

    def __init__(self, number: int, skip_on: SkipOn | None, *, skip_any: bool) -> None:
        self.number = number
        self._skip_on, self._skip_any = skip_on, skip_any
        self.one_by_one = False
        # The rows to skip unhandled, by their ids. The batch ends with the first of them, so
        # that many such rows do not each repeat all those before.
        self.bad: dict[str, Skip] = {}

    def may_skip(self, error: BaseException) -> bool:
        # Both are a ValueError, but they are faults of the migration and not of a row.
        if isinstance(error, SetupError):
            return False
        if self._skip_any or isinstance(error, RefusedError):
            return self._skip_any
        try:
            return self._skip_on is not None and bool(self._skip_on(error))
        except Exception as own:
            raise FatalError(f"skip_on raised {type(own).__name__}: {own}") from own

    def replay_one_by_one(self, error: BulkError) -> Exception:
        if self.one_by_one:
            return FatalError.of(error.__cause__ or error)
        self.one_by_one = True
        return Replay()

    def replay_without(self, skip: Skip) -> Replay:
        self.one_by_one = False
        self.bad[skip.row_id] = skip
        return Replay()


def is_rows_fault(store: Connection, error: BaseException) -> bool:
    """Whether an error from the store is one that no retry mends, and has no row yet."""
    sorted_out = isinstance(error, LimitExceededError | RowError | BulkError | FatalError)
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


def fatal_at(table: Table, key: Key, error: BaseException) -> FatalError:
    return FatalError.of(error, public_key(key), place_of(table, key))


def skip_of(scan: Scan, range_index: int, ref: Ref, reason: str) -> Skip:
    key = scan.key(ref)
    place = place_of(scan.table, key)
    return Skip(scan.row_id(ref), range_index, public_key(key), reason, place=place)
