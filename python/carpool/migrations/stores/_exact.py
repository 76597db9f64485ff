"""A table's rows as exact values: what a reversible migration reads, and what its undo writes."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from carpool.migrations._model.deltas import Columns, Delta, picked
from carpool.migrations._model.values import Row

# Why an undo leaves a row as it is.
CHANGED = "it has been changed since the migration wrote it"
GONE = "it has been deleted since the migration wrote it"
TAKEN = "another row has been given its key since the migration deleted it"


class Images(NamedTuple):
    """Some columns of the rows that were found."""

    places: Sequence[int]  # where each stands among those that were asked for; ascending
    ids: Columns
    values: Columns
    nbytes: int = 0

    def only(self, kept: Sequence[int]) -> "Images":
        if len(kept) == len(self.places):
            return self
        places = [self.places[at] for at in kept]
        return Images(places, picked(self.ids, kept), picked(self.values, kept), self.nbytes)


class ExactTable(Protocol):
    """It serves one transaction. Rows that it has read stay as they are until that ends.

    Reading may stop once it is past `max_bytes`.
    """

    @property
    def inserted(self) -> int | None:
        """How many rows the `Table` has inserted. None if no row can appear in a transaction."""

    async def numbering(self) -> int:
        """What rises when the database gives the rows new keys, as SQLite's VACUUM can."""

    def columns(self, names: Iterable[str] | None) -> list[str]:
        """What to read, to see what a patch with these names does. With None, to see a whole row.

        The key is left out, and so is what the database computes from other columns.
        """

    def assigned(self, assignments: Any) -> list[str]:
        """`columns`, for an update's `set`."""

    def ids(self, scan: Any, refs: Sequence[Any]) -> Columns:
        """Of rows that this scan has read."""

    def as_read(self, scan: Any, refs: Sequence[Any], columns: Sequence[str]) -> Columns | None:
        """Their values, if the refs hold them exactly."""

    def as_stored(self, columns: Sequence[str], patches: list[Row]) -> Columns | None:
        """The values that these patches leave, if that is sure without reading them back."""

    async def read(self, ids: Columns, columns: Sequence[str], max_bytes: float) -> Images: ...

    async def find(
        self, by: Sequence[str], wanted: Sequence[Any], columns: Sequence[str], max_bytes: float
    ) -> Images:
        """`read`, by tuples of the user's values in the unique columns `by`."""

    def patches(
        self, ids: Columns, columns: Sequence[str], old: Columns, new: Columns
    ) -> list[Delta]:
        """What differs between two readings of the same rows."""

    async def referrers(self) -> set[str]:
        """The bare names of the tables that have a foreign key to this one, which is enforced."""

    async def refuse_cascade(self, ids: Columns, columns: Sequence[str] | None) -> None:
        """Raise if a foreign key would lose data once these columns change, or with None the rows
        are deleted.
        """

    def refuse_inexact(self, delta: Delta) -> None:
        """Raise if one of its old values could not be put back as it was."""

    async def undo(self, delta: Delta, volatile: set[str]) -> dict[int, str]:
        """Take the change back. By their places, the rows that it leaves, and why.

        `volatile` has the columns that triggers were seen to set in an undo, and it adds to them.
        They do not show that an inserted row has been changed.
        """

    async def shown(self, delta: Delta) -> tuple[list[Any], list[Row], list[Row]]:
        """Each row's key, old values and new values, as a migration's function is given them."""


def differing(one: Columns, other: Columns, ignored: Collection[int] = ()) -> set[int]:
    """The places at which two readings of the same rows differ."""
    return {
        at
        for number, pair in enumerate(zip(one, other, strict=True))
        if number not in ignored
        for at, (a, b) in enumerate(zip(*pair, strict=True))
        if a != b
    }
