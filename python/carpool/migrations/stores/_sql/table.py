"""What each database must say of a table, and the statements on it that differ between them."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from carpool.migrations._model.dicts import Dicts, dict_maker
from carpool.migrations._model.errors import SetupError, unknown
from carpool.migrations._model.plan import Sorting
from carpool.migrations._model.types import ValueType
from carpool.migrations._model.values import Row, own_copy, same
from carpool.migrations.stores._protocol import Got, Key, ReadBudget, Selection
from carpool.migrations.stores._sql.connection import SqlConnection
from carpool.migrations.stores._sql.dialect import Params
from carpool.migrations.stores._sql.keyset import Term
from carpool.migrations.stores._sql.pages import Pager, Pages, Tuples
from carpool.migrations.stores._sql.schema import Column, Index, Ordered
from carpool.migrations.stores._sql.text import where
from carpool.migrations.stores._sql.words import Name


class Rows(NamedTuple):
    """Some rows of a table, as the clauses of a statement."""

    source: str
    conditions: list[str]
    params: Params
    order_by: str = ""
    filters: Sequence[str] = ()  # more conditions, which hold the user's SQL

    @property
    def where(self) -> str:
        return where([*self.conditions, *self.filters])

    def select(self, what: str) -> str:
        return f"SELECT {what} FROM {self.source}{self.where}{self.order_by}"


class Targets(NamedTuple):
    """The rows that one statement writes."""

    identities: Sequence[Sequence[Any]]  # exact, as a list for each column
    version: str = ""  # what `SqlTable.version` gave
    versions: Sequence[Any] | None = None  # a row for which that is now another is left out
    filters: Sequence[str] = ()  # and so is one that fails these


class Intent(enum.Enum):
    """Why rows are looked up, which decides how to lock them."""

    READ = enum.auto()  # a write may follow from what they hold
    WRITE = enum.auto()  # they are about to be written


class SqlTable(ABC):
    """Every method blocks, and is called on the connection's thread if it runs a statement.

    A value has three forms. The user's is what `decode` makes of what `shown` selects. An exact
    one is what `exact` selects, and never loses anything. `encode` turns the first into the second.
    """

    connection: SqlConnection
    name: str
    sql: str
    names: Sequence[Name]  # its own, and then those of the tables that it shares rows with
    columns: dict[str, Column]
    visible: list[Column]  # what SELECT * gives
    key: tuple[str, ...]
    key_order: list[Ordered]  # the key's columns, then a tie-breaker if they may be NULL
    by_key: str  # what to put after FROM to walk the table in that order
    identity: list[Column]  # what singles out a row for as long as a transaction lasts
    unique: Collection[frozenset[str]]  # the key's columns, and those of each whole unique index
    has_side_effects: bool
    has_triggers: bool
    computed: Collection[str]
    hides_rows = False  # row-level security applies to this role
    pager: Pager

    # What the catalog says.

    @abstractmethod
    def is_current(self) -> bool:
        """Whether the table is still as described. If so, keep it so until the transaction ends."""

    @abstractmethod
    def value_types(self) -> dict[str, ValueType]: ...

    @abstractmethod
    def index(self, name: str) -> Index: ...

    @abstractmethod
    def sorting(self, ordered: Ordered) -> Sorting:
        """All that decides this column's order."""

    def check(self, selection: Selection) -> None:
        """Raise a `SetupError` unless a scan can be sure to meet each row once."""
        if not self.key:
            raise SetupError(
                f"table {self.name!r} has no primary key or unique NOT NULL index, so its rows "
                "cannot be told apart. Add one, and run again."
            )

    def column(self, name: object) -> Column:
        if name not in self.columns:
            raise unknown("column", name, self.columns, f"table {self.name!r}")
        return self.columns[name]

    def identity_names(self) -> Iterable[str]:
        """Every name by which SQL can assign to the identity."""
        return (column.name for column in self.identity)

    def unwalkable(self, index: str, why: str) -> SetupError:
        return SetupError(
            f"index {index!r} of table {self.name!r} cannot be walked, because {why}. "
            "Use an ordinary index on plain columns."
        )

    # Values.

    @abstractmethod
    def encode(self, column: Column, value: Any) -> Any: ...

    @abstractmethod
    def literal(self, params: Params, column: Column, exact: Any) -> str: ...

    def user_literal(self, params: Params, column: Column, value: Any) -> str:
        return self.literal(params, column, self.encode(column, value))

    def assigned(self, params: Params, column: Column, value: Any) -> str:
        """`user_literal`, for a value that is to be stored, and so must fit."""
        return self.user_literal(params, column, value)

    def shown(self, column: Column) -> str:
        return column.sql

    @property
    def whole_row(self) -> str:
        return ", ".join(map(self.shown, self.visible))

    def exact(self, column: Column) -> str:
        return column.sql

    def decoder(self, column: Column) -> Callable[[Any], Any] | None:
        """What makes the user's value of one that `shown` selects, unless they are the same."""
        return None

    def decode(self, columns: Sequence[Column], rows: Tuples) -> list[Row]:
        """Rows as dicts. Values beyond `columns` are left out."""
        decoded = list(Dicts([column.name for column in columns], rows))
        for column in columns:
            if decoder := self.decoder(column):
                for row in decoded:
                    if row[column.name] is not None:
                        row[column.name] = decoder(row[column.name])
        return decoded

    def decode_lazily(self, columns: Sequence[Column], rows: Tuples) -> Sequence[Row]:
        """`decode`, put off for each row until it is asked for, if nothing can go wrong then."""
        if any(map(self.decoder, columns)):
            return self.decode(columns, rows)
        return Dicts([column.name for column in columns], rows)

    def to_json(self, column: Column, exact: Any) -> Any:
        """An exact value as part of a position."""
        return {"hex": exact.hex()} if type(exact) is bytes else exact

    def from_json(self, column: Column, value: Any) -> Any:
        return bytes.fromhex(value["hex"]) if type(value) is dict else value

    def is_lossless(self, column: Column) -> bool:
        """Whether every value that is read from it can be written back, and is stored the same."""
        return not column.generated

    def is_same(self, column: Column, one: Any, other: Any) -> bool:
        """Whether two of the user's values would be stored alike. In doubt, they would not."""
        return same(one, other) or bool(self.encode(column, one) == self.encode(column, other))

    def version(self, columns: Sequence[Column], fingerprints: Sequence[str]) -> str | None:
        """SQL for a short value that changes whenever any of these does, if a write can test it."""
        return None

    def fingerprint(self, column: Column) -> str:
        """SQL for something short that shows a change to its value. Of a long one, to its size."""
        return (
            f"CASE WHEN length({column.sql}) > 256 THEN length({column.sql}) ELSE {column.sql} END"
        )

    # Comparisons.

    def operator(self, column: Column, symbol: str) -> str:
        return symbol

    def condition(self, params: Params, term: Term, *, exact: bool) -> str:
        """Every comparison of a column with a value, whether `exact` or the user's, is this."""
        column, sql = term.ordered.column, self.connection.dialect.collated(term.ordered)
        if term.value is None:
            return f"{sql} IS {'' if term.operator == '=' else 'NOT '}NULL"
        literal = (self.literal if exact else self.user_literal)(params, column, term.value)
        return f"{sql} {self.operator(column, term.operator)} {literal}"

    @abstractmethod
    def compare(self, ordered: Ordered, one: Any, other: Any) -> int:
        """The sign of the database's own comparison of two exact values, neither of them NULL."""

    # Reading.

    def seek(self, sql: str, params: Params) -> Tuples:
        """The few or small rows of a query that follows an index. It has no SQL of the user's."""
        return list(self.connection.run(sql, params).fetchall())

    @abstractmethod
    def read(self, select: str, rows: Rows, order: Sequence[Ordered], limit: int) -> Pages:
        """The first `limit` rows, as many at a time as `pager` says. A write may follow from them.

        No other statement is run until the pages have ended or are closed.
        """

    @abstractmethod
    def join(
        self,
        select: str,
        columns: Sequence[Column],
        wanted: Sequence[Key],
        conditions: list[str],
        intent: Intent,
    ) -> Pages:
        """The rows that equal each of `wanted`, which are users' values, in `columns`.

        Each ends in its place in `wanted`, and those of one place come in key order.
        """

    def stamp(self) -> object:
        """See `Scan.stamp`."""
        return None

    def lock(self, rows: Iterable[Rows], count: int) -> None:  # noqa: B027
        """See `Scan.lock`. Most databases have locked the rows in reading them."""

    def get_many(self, keys: Sequence[Any], budget: ReadBudget) -> Got:
        key = [self.columns[name] for name in self.key]
        pages = self.join(self.whole_row, key, list(zip(keys)), [], Intent.READ)
        found, nbytes = self.pager.gather(pages, budget)
        return self._got(found, -1, range(len(keys)), nbytes)

    def _got(self, found: Tuples, at: int, wanted: Iterable[Any], nbytes: int) -> Got:
        """For each of `wanted`, the whole row that holds it `at` this place."""
        rows: Sequence[Any] = found
        as_row: Callable[[Any], Row] = dict_maker([column.name for column in self.visible])
        if any(map(self.decoder, self.visible)):
            rows, as_row = self.decode(self.visible, found), own_copy
        by_value = dict(zip(map(itemgetter(at), found), rows, strict=True))
        return Got(list(map(by_value.get, wanted)), as_row, nbytes)

    @abstractmethod
    def estimate(self, rows: Rows) -> int: ...

    # Writing.

    @abstractmethod
    def insert(
        self, columns: Sequence[Column], rows: Sequence[Sequence[Any]], unique: Sequence[str]
    ) -> list[Key]:
        """Insert rows, and give their keys in order.

        No row had their values in the `unique` columns just now. If one does, that is a CONFLICT.
        """

    @abstractmethod
    def update_rows(
        self, targets: Targets, values: Mapping[Column, Sequence[Any]], kept: Sequence[Column]
    ) -> int:
        """Give each row its own values, assign the `kept` columns to themselves, and count."""

    @abstractmethod
    def delete_rows(self, targets: Targets) -> int: ...

    @abstractmethod
    def other_rows_changed(self) -> int | None:
        """A count that rises when those two change other rows as well. None if it cannot tell."""

    def update_where(self, rows: Rows, assignments: str) -> int:
        sql = f"UPDATE {rows.source} SET {assignments}{rows.where}"
        return self.connection.write(sql, rows.params)

    def delete_where(self, rows: Rows) -> int:
        return self.connection.write(f"DELETE FROM {rows.source}{rows.where}", rows.params)

    def try_update(self, rows: Rows, assignments: str) -> str:
        """A statement that fails as `update_where` would on bad SQL, and does nothing."""
        return f"EXPLAIN UPDATE {rows.source} SET {assignments}{rows.where}"
