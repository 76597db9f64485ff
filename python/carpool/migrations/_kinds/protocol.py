"""What a kind of migration gives the engine: one batch, from this position at this size.

For each attempt the engine does this, and after an error rolls back and asks for another batch:

    batch = kind.batch(request)
    await batch.prepare()             # no transaction is open
    async with transaction:
        result = await batch.apply()  # the checkpoint is saved in the same transaction

A batch changes nothing of the engine's, and may be cancelled at any await.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from carpool._core.signal import Signal
from carpool.migrations._model.deltas import Delta
from carpool.migrations._model.errors import FatalError
from carpool.migrations._model.plan import Plan
from carpool.migrations._model.status import Change, Status
from carpool.migrations.stores._protocol import ErrorClass, Position, Store, Window


class Replay(Exception):
    """The kind has learnt something from this attempt: roll back, and ask for the batch again."""


class Unreadable(Exception):
    """The scan failed on some row, as its cause says: halve the batch until that row is first."""


class Conflict(Exception):
    """Somebody else changed what the batch was about to write."""


class Skip(NamedTuple):
    """A row that was left as it was."""

    row_id: str  # the store's lossless name for it
    range_index: int
    key: object  # as users see it
    error: str
    # It was handled, or lay outside the first pass, and does not meet `verify`.
    unverified: bool = False
    place: str = ""  # how a message names it
    departed: bool = False  # it is unverified, and being handled took it out of the selection


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the engine asks of one batch."""

    range_index: int
    after: Position | None  # exclusive; None is the range's start
    upto: Position | None  # inclusive
    uppers: Sequence[Position | None]  # where each range ends
    size: int
    # The same for every attempt at a batch, and another once the engine has accepted a result.
    number: int
    limits: Mapping[str, float]
    stop_share: float | None  # how much of any limit ends the batch early; None never does
    stop: Signal  # aborts when the run is to end
    dry_run: bool = False
    skipped: Set[str] = frozenset()  # the `row_id` of each row that is stored as skipped
    # The second pass: it finds the rows that miss `verify`, and passes over those in `skipped`.
    verifying: bool = False
    # Stored rows of this range, to try in place of the scan. The result's `scanned` says how many
    # of the first were dealt with, and its `skipped` which of those are still not in order.
    revisit: Sequence[Skip] = ()
    skip_any: bool = False  # skip every row that fails, whatever `skip_on` says
    preview: bool = False  # list the changes in the result
    reversible: bool = False  # give the `deltas`, and refuse a write that they could not undo
    most_selected: int | None = None  # end the batch once it has handled this many selected rows
    # Whether the next batch is likely to follow at once, so that work on it may begin meanwhile.
    more_to_come: bool = False


@dataclass(frozen=True, kw_only=True)
class Result:
    """What one batch did."""

    position: Position | None
    done: bool
    scanned: int
    repeats: int = 0  # scanned, but already counted in an earlier range
    selected: int = 0  # scanned, and handed to the migration
    changed: int = 0
    skipped: Sequence[Skip] = ()
    preview: Sequence[Change] = ()  # of a dry run
    deltas: Sequence[Delta] = ()  # in the order of their writes
    total: int | None = None  # every row processed so far, where another system keeps count
    rest: float = 0  # seconds to leave before the next batch


class Batch(ABC):
    """One attempt. `usage` and `available` can be read at any time, also after an error."""

    # The rows that were left, if it found fewer than were asked for: the number to halve.
    available: int | None = None
    # The size that it was begun at, if that was before the request.
    size: int | None = None
    # True, after `prepare`, if `apply` awaits nothing but the store. See `Connection.hand_over`.
    only_writes = False

    async def prepare(self) -> None:  # noqa: B027
        """Do what must hold no lock, such as calling another system."""

    def prefetch(self) -> None:  # noqa: B027
        """Called as it is handed over: start on the next batch, in the background."""

    @abstractmethod
    async def apply(self) -> Result:
        """Do the rest, in the transaction of the checkpoint."""

    @abstractmethod
    def usage(self) -> dict[str, float]: ...


class Kind(ABC):
    """One run of one migration, in one process."""

    # False if it runs its own transactions, so that ours holds only the checkpoint.
    transactional: bool = True
    # False if a batch cannot be rolled back, so that a dry run skips it.
    can_dry_run: bool = True
    # False if no write can come from a stale read, so that waiting for locks is always best.
    reads_first: bool = False
    # How many rows it works on at once. A batch of fewer would hold its locks no shorter.
    width: int = 1

    @abstractmethod
    async def open(self, store: Store) -> None:
        """Look up what it needs, in a READ transaction. It may be opened again between batches."""

    async def close(self) -> None:  # noqa: B027
        """Called once at the end, even if it was never opened."""

    @abstractmethod
    def plan(self) -> Plan:
        """What its positions are positions in. Called after `open`."""

    @abstractmethod
    def batch(self, request: Request) -> Batch: ...

    def classify(self, error: BaseException) -> ErrorClass | None:
        """What to do about an error of its own. None leaves that to the store."""
        return ErrorClass.CONFLICT if isinstance(error, Conflict) else None

    async def locate(self, request: Request) -> tuple[object, str]:
        """The key of a batch's first row, and how a message names it. In a READ transaction."""
        return None, ""

    async def estimate(self) -> int | None:
        """Roughly how many rows there are in all. In a READ transaction."""
        return None


class TableKind(Kind):
    """A kind that walks the ranges of a table. Both methods are called in a READ transaction."""

    @abstractmethod
    async def uppers(self) -> list[Position | None]:
        """Where each range now ends. None for one that is empty."""

    @abstractmethod
    async def window(
        self, range_index: int, after: Position | None, upto: Position, count: int
    ) -> Window:
        """The next `count` rows of a range, for cutting it into shards."""


class RemoteKind(Kind):
    """A kind whose checkpoint another system keeps. Ours holds only lease, size and history."""

    transactional = False

    def plan(self) -> Plan:
        return Plan("remote")

    @property
    @abstractmethod
    def limits(self) -> Mapping[str, float]:
        """The limits to size by. They may change with any attempt."""

    @abstractmethod
    async def status(self, stored: Status) -> Status:
        """`stored`, corrected by what the other system says. Needs no `open`."""

    @abstractmethod
    async def rewind(self, cursor: str | None) -> None:
        """Have the next batch start at the other system's `cursor`, or at the beginning."""

    @abstractmethod
    def too_much(self, error: Exception) -> FatalError:
        """The failure for a batch of one that still does not go through."""
