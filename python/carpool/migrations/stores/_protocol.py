"""What a database must provide. Everything above this is the same for every store.

A store is one connection, used from one event loop, and is given one call at a time. Calls made
between `begin` and `commit` belong to that transaction. After any error there, the next call is
`rollback`. Errors are the driver's own, for `classify` to sort, or a `SetupError`.

A `Table` or `Scan` never works from a stale description. Any call on one may raise
`SchemaChanged`: roll back, and call `scans` again.
"""

import enum
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from carpool._core.errors import CarpoolError
from carpool.migrations._model.checkpoint import Position as Position
from carpool.migrations._model.errors import SetupError, shown
from carpool.migrations._model.plan import Sorting
from carpool.migrations._model.specs import Range, bounds_of
from carpool.migrations._model.state import Record, StateTable
from carpool.migrations._model.types import ValueType
from carpool.migrations._model.values import Row, Special
from carpool.migrations.stores._exact import ExactTable

_T = TypeVar("_T")

# The store's own handle on a scanned row. It is unaffected by what `fn` does to the row's dict.
Ref: TypeAlias = Any
# A patch, or DELETE.
Write: TypeAlias = Row | Special
# One value for each of a table's key columns.
Key: TypeAlias = tuple[Any, ...]
Verb: TypeAlias = Literal["INSERT", "UPDATE", "DELETE"]


class ErrorClass(enum.Enum):
    """What to do about an error. The values are outcomes in a migration's history."""

    TIMEOUT = "timeout"  # halve the batch, blaming the time limit
    TOO_LARGE = "limit"  # halve the batch: the server has a limit of its own
    CONFLICT = "conflict"  # halve the batch; a single row gets a few more tries
    RECONNECT = "reconnect"  # also for a busy database, and a commit whose result is unknown
    # Stop at once. The server cannot go on (a full disk, a refused login), whatever the row.
    HALT = "halted"
    FATAL = "error"  # stop, or skip the row: the statement or its values are at fault


class Mode(enum.Enum):
    """The kind of transaction. In both that write, no write may come from a stale read."""

    READ = enum.auto()
    # Nobody else is expected to write these rows.
    OPTIMISTIC = enum.auto()
    # Others are: a store that can lock rows as it reads them does, and waits rather than fails.
    LOCKING = enum.auto()


@dataclass(frozen=True)
class Selection:
    """What a migration walks. No ranges means the whole table, in key order."""

    table: str
    ranges: tuple[Range, ...] = ()
    where: Any = None
    columns: tuple[str, ...] | None = None
    set: Any = None
    verify: Any = None  # for `Scan.misses`
    allow_row_security: bool = False  # without it, any table that may hide rows is refused
    # Refs show a change to the columns that `columns` leaves out too, for `Scan.differs`.
    watches_hidden: bool = False
    # Given a column's name and a value of a range, it gives that value as the column stores it.
    to_stored: Callable[[str, Any], Any] | None = None
    # Other tables that hold a part of each row, which `where` joins once, by the row's key.
    parts: tuple[str, ...] = ()
    # Awaited in the transaction that opens the scans. It may raise `SetupError`.
    on_open: Callable[["Store"], Awaitable[None]] | None = None


class WriteIgnoredError(CarpoolError, RuntimeError):
    """The database reported no error, and did not make the write."""

    def __str__(self) -> str:
        return f"a trigger or rule on {self.args[0]!r} cancelled the write, so it was not made"


def check_fit(range_: Range, indexed: Sequence[str]) -> None:
    """Raise unless the range fits an index on these columns."""
    eq = list(range_.eq or ())
    if set(eq) != set(indexed[: len(eq)]):
        raise SetupError(
            f"eq must fix the leading columns of index {range_.index!r}, which are "
            f"{', '.join(map(repr, indexed))} in that order; it has {shown(eq)}"
        )
    if (bounds := bounds_of(range_)) and len(eq) == len(indexed):
        raise SetupError(
            f"eq fixes every column of index {range_.index!r}, "
            f"so none is left for {' and '.join(bounds)}"
        )


class ReadBudget(NamedTuple):
    """How much more a batch may read. Either may be infinite."""

    rows: float
    nbytes: float


class Found(NamedTuple):
    """Rows that a lookup or a query read. Reading may stop once they exceed the `ReadBudget`."""

    groups: list[list[Row]]
    nbytes: int
    written: int | None = None  # by a raw statement; None if it is known to have only read


class Got(NamedTuple):
    """Rows that were read by their keys."""

    found: list[Any]  # for each key, None or what `as_row` makes a new dict of
    as_row: Callable[[Any], Row]
    nbytes: int


class Window(NamedTuple):
    """The next `scanned` rows of a range, whether or not `where` selects them."""

    scanned: int
    end: Position  # of the last one; or `upto`, if there were fewer than were asked for
    repeats: int  # how many of them an earlier range holds too


class Page(NamedTuple):
    """A stretch of a range, and the rows in it that `where` selects and no earlier range holds."""

    rows: Sequence[Row]
    refs: Sequence[Ref]
    offsets: Sequence[int]  # for each row, how many were scanned up to and including it
    repeated: Sequence[int]  # the same, for each row that an earlier range holds
    scanned: int
    end: Position  # of the last row scanned; unused if there is none
    exhausted: bool  # true only if no row lies between `end` and `upto`
    nbytes: int
    stamp: object = None  # `Scan.stamp`, as it was read
    # A store leaves these to the reader.
    read_outside: bool = False  # the transaction that is to write it
    after: Position | None = None
    failing: Any = None  # the skip of a row that ends it, and is known to fail


class Written(NamedTuple):
    rows: int  # as the database counts them
    others: bool  # triggers or cascades may have changed other rows of the table as well


class IndirectWrite(NamedTuple):
    """What a trigger, a cascade or the user's SQL may do to rows that carpool cannot name."""

    verb: Verb
    table: str
    is_scanned: bool
    columns: Collection[str] | None  # those of the scanned table that it names, if that is known
    is_read: bool = False  # a subquery in `where` or `set` may read what it writes


class Fetched(NamedTuple):
    """Rows that were asked for by their ids. The first three run side by side."""

    places: list[int]  # where each one's id stands among those asked for; ascending
    rows: Sequence[Row]
    refs: Sequence[Ref]
    nbytes: int


class Table(Protocol):
    """A table or collection. A store gives one object for it, however its name is spelled."""

    name: str  # the same for every session, whatever its search path
    key: tuple[str, ...]  # empty if it has none
    # A write here can show in another table, or the reverse: triggers, cascades, views.
    has_side_effects: bool
    has_triggers: bool  # or rules. Either may alter any column of a write, or cancel it
    computed: Collection[str]  # columns that the database sets by itself when a row is written

    async def value_types(self) -> Mapping[str, ValueType] | None:
        """Of every column. None if each row has fields of its own."""

    async def is_empty(self) -> bool:
        """Whether it surely has no row. It needs no key."""

    async def find(
        self, columns: Sequence[str], wanted: Sequence[Key], budget: ReadBudget
    ) -> Found:
        """In one query, a group of whole rows for each of `wanted`. None matches NULL."""

    async def get_many(self, keys: Sequence[Any], budget: ReadBudget) -> Got:
        """`find` by a key of one column, none of them None.

        It makes as few objects as it can for each key, which would keep the garbage collector busy.
        """

    # Each of these takes a few queries however many rows it is given, and answers for each in
    # order. Rows may name different columns. A key may repeat, and the later write then wins.

    async def insert_many(self, rows: Sequence[Row]) -> list[Key]:
        """A key is empty if the table has none."""

    async def upsert_many(self, rows: Sequence[Row], on: Sequence[str]) -> list[Key]:
        """Insert each row, or patch the one that has its values in the unique columns `on`.

        Every row has all of `on`. The key of a row that exists is never changed.
        """

    async def patch_many(self, keys: Sequence[Key], patches: Sequence[Row]) -> list[bool]:
        """Whether there was such a row. A patch's key columns are unchanged: skip them."""

    async def delete_many(self, keys: Sequence[Key]) -> list[bool]:
        """Whether there was such a row."""

    def shares_rows(self, other: "Table") -> bool:
        """Whether the other is this table, or is above or below it as with a partition."""

    def touched(self, names: Iterable[str], columns: Collection[str]) -> set[str]:
        """Those of `columns` that a patch with these names writes to."""

    def alters(self, before: Row, patch: Row, column: str) -> bool:
        """Whether the patch gives a column that it touches another value. In doubt, it does."""


class Scan(Protocol):
    """One range of a `Selection`. `after` is exclusive, or None for the start; `upto` inclusive."""

    @property
    def table(self) -> Table: ...

    ordered_by: tuple[str, ...]  # the index's columns, then whatever breaks ties
    # What else decides the order: directions, collations, types. Stored, to notice a change.
    sortings: tuple[Sorting | str, ...]
    bounded_by: tuple[str, ...]  # the columns that decide whether a row is in the range
    assigned: Collection[str]  # the columns that `set` names, if a subquery could read them
    selects_by_row: bool  # `where` has no subquery
    has_versions: bool  # `write` can be asked to leave out the rows that have changed

    async def last(self) -> Position | None:
        """The position of the range's last row, or one just after it. None if it has none."""

    def misses(self) -> "Scan":
        """The same, selecting only those of its rows that `verify` is not true of."""

    def anywhere(self) -> "Scan":
        """The same without `where`, and whose `fetch` finds a row outside the ranges too."""

    def subqueries_read(self, table: Table) -> frozenset[str] | None:
        """The columns of any table that subqueries in `where` and `set` may read.

        None if they do not read that table at all.
        """

    async def statement_writes(self, statement: Any) -> Sequence[IndirectWrite]:
        """All that a statement which `raw` has taken may write."""

    async def set_off_by(
        self, table: Table, verb: Verb, columns: frozenset[str]
    ) -> Sequence[IndirectWrite]:
        """All that a write to these columns of any table may lead to, and that `set` may."""

    async def estimate(self) -> int:
        """Roughly how many rows the range holds. It is quick, however large the table."""

    async def window(self, after: Position | None, upto: Position, limit: int) -> Window: ...

    async def key_after(self, after: Position | None, upto: Position) -> Key | None:
        """The key of the next row, whether or not `where` selects it."""

    async def read(
        self, after: Position | None, upto: Position, limit: int, max_bytes: float
    ) -> Page:
        """Scan up to `limit` rows, as they now are in this transaction.

        The page ends before the row that would take it past `max_bytes`, unless that is its
        first, and not much more than that is ever held in memory.
        """

    async def stamp(self) -> object:
        """What stays equal for as long as nobody else writes to the database. None if unknown."""

    async def write(
        self, refs: Sequence[Ref], writes: Sequence[Write], *, if_unchanged: bool = False
    ) -> Written:
        """Apply each write to its row, in bulk. A patch's key columns are unchanged: skip them.

        A value that is as it was read stays just as it is stored. The rows were read in this
        transaction, or else `if_unchanged` leaves out those that have changed since, or are no
        longer selected. A write that a trigger cancels raises `WriteIgnoredError`.
        """

    async def lock(self, refs: Sequence[Ref]) -> None:
        """Keep rows that this transaction has read as they were, or raise a CONFLICT."""

    async def fetch(self, row_ids: Sequence[str]) -> Fetched:
        """These rows as they now are, and as safe to write as `read`'s.

        One that is gone, that `where` does not select or that is in no range is left out.
        """

    def row_id(self, ref: Ref) -> str:
        """A lossless name for the row, which may be stored."""

    def differs(self, old: Ref, new: Ref, patched: Collection[str]) -> bool:
        """Whether two readings of a row differ in a column that is shown, or that a patch names.

        The second needs `Selection.watches_hidden`.
        """

    async def update(self, after: Position | None, upto: Position) -> int:
        """Apply the selection's `set` to the rows that `read` would give, and count them.

        The interval is that of the last `window`, which was taken in this transaction.
        """

    async def update_rows(self, refs: Sequence[Ref]) -> int:
        """Apply `set` to rows that were read or fetched in this transaction, and count them."""

    async def delete(self, after: Position | None, upto: Position) -> int:
        """Like `update`, but deletes the rows."""

    async def holds(self, key: Key, upto: Position) -> bool:
        """Whether the row with this key is now in the range, at or before `upto`."""

    def position(self, ref: Ref) -> Position: ...

    def key(self, ref: Ref) -> Key: ...

    def original(self, ref: Ref) -> Row:
        """The row as read: its key, what any range is ordered by, and what subqueries read."""

    def nbytes(self, refs: Sequence[Ref]) -> int:
        """What these rows add to a page's `nbytes`."""


class Connection(Protocol):
    """The one transaction that carpool's state and the user's data share."""

    # True if a batch locks out all other writers, and with them shards and lease renewals.
    single_writer: bool

    async def connect(self) -> None:
        """Connect for the first time, or raise a `SetupError` that says why not."""

    async def close(self) -> None:
        """Never raises. Any later call connects again, and fails with a RECONNECT error."""

    def classify(self, error: BaseException) -> ErrorClass: ...

    async def hand_over(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Run a coroutine that awaits nothing but this store.

        A store with a thread of its own runs all of it there. So a transaction takes one hand-off,
        and ends even while a user's function blocks the event loop.
        """

    async def begin(self, mode: Mode, time_limit: float | None) -> None:
        """Start a transaction in which the server bounds each statement by `time_limit`."""

    async def commit(self) -> None: ...

    async def rollback(self) -> None:
        """Never raises, and does nothing outside a transaction."""


class StateStore(Connection, Protocol):
    """carpool's own tables, as `_model.state` declares them. A step needs no more."""

    async def now(self, *, fresh: bool = False) -> int:
        """The database's clock, in milliseconds since 1970. Also called in transactions.

        With `fresh` it is asked for, and not counted on from an earlier reading.
        """

    async def create_state(self) -> None:
        """Create the missing tables. Called outside a transaction, maybe by two runners at once."""

    async def state_id(self) -> str | None:
        """The `table_id` of carpool's own first table, which a restored dump has anew."""

    async def load(self, table: StateTable, /, **equal: object) -> list[Record]:
        """The matching records in any order; none if that table was never created."""

    async def count(self, table: StateTable, /, **equal: object) -> int:
        """How many records `load` would give."""

    async def add(self, table: StateTable, /, *records: Record) -> None:
        """Insert records that have the same fields. A key that is taken is a CONFLICT."""

    async def change(self, table: StateTable, values: Record, /, **equal: object) -> int:
        """Update the matching records (None matches None), and return how many matched."""

    async def remove(self, table: StateTable, /, **equal: object) -> None:
        """Delete the matching records, if that table was ever created."""


class DataStore(Connection, Protocol):
    """The user's tables. Every call is made in a transaction."""

    async def table(self, name: str) -> Table:
        """Look a table up, from a cache after the first time."""

    def exact(self, table: Table) -> ExactTable:
        """The same table, for a reversible migration and its undo. It makes no query."""

    def forget_tables(self) -> None:
        """Empty that cache."""

    async def has_table(self, name: str) -> bool:
        """Whether there is still a table whose `Table.name` is exactly this."""

    async def table_id(self, name: str) -> str | None:
        """What tells the table with this `Table.name` from one that later takes the name.

        None if there is no such table, or if the database replaces a table in order to alter it.
        """

    async def scans(self, selection: Selection) -> Sequence[Scan]:
        """One scan for each range, or a `SetupError`. Called in a READ transaction.

        It empties the cache of tables.
        """

    async def raw(self, statement: Any, params: Any, budget: ReadBudget | None) -> Found:
        """Run `ctx.query` (one group of rows), or with no budget `ctx.execute` (no group).

        For `ctx.execute`, `nbytes` is what it wrote apart from `params`, if that is known.
        A statement that would end the transaction raises `RefusedError`.
        """

    async def check_deferred(self) -> None:
        """Raise now for any constraint that would otherwise fail the commit."""


class Store(StateStore, DataStore, Protocol):
    """What the registry opens."""

    def another(self) -> "Store | None":
        """A second store like this one, not yet connected, if it can read while this one writes."""
