"""What the SQL stores share: a blocking connection on a thread of its own, state, and tables."""

import asyncio
import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar

from carpool.migrations._model.errors import SetupError, unknown
from carpool.migrations._model.values import Row
from carpool.migrations.stores._protocol import (
    STATE_FIELDS,
    STATE_KEYS,
    Found,
    Key,
    Kind,
    Record,
    Room,
    Verdict,
)
from carpool.migrations.stores._sql.json import JsonCodec
from carpool.migrations.stores._sql.keyset import Column, Ordered
from carpool.migrations.stores._sql.pages import Pager, Pages, Tuples
from carpool.migrations.stores._sql.text import quote

# Named parameters, for a dialect that cannot write every value as a literal.
Params: TypeAlias = dict[str, Any]


class _OnStore(Protocol):
    @property
    def store(self) -> "SqlStore": ...


_P = ParamSpec("_P")
_R = TypeVar("_R")
_S = TypeVar("_S", bound=_OnStore)


def threaded(
    method: Callable[Concatenate[_S, _P], _R],
) -> Callable[Concatenate[_S, _P], Coroutine[Any, Any, _R]]:
    """Make a blocking method awaitable, by running it on its store's thread."""

    async def call(self: _S, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return await self.store.on_thread(functools.partial(method, self, *args, **kwargs))

    return call


@functools.cache
def _dict_maker(width: int) -> Callable[..., list[Row]]:
    """A function of rows and their columns' names. A dict display is thrice as fast as `zip`."""
    names = "".join(f", name{at}" for at in range(width))
    items = ", ".join(f"name{at}: row[{at}]" for at in range(width))
    return eval(f"lambda rows{names}: [{{{items}}} for row in rows]")  # type: ignore[no-any-return]


def where(conditions: Iterable[str]) -> str:
    return f" WHERE {text}" if (text := " AND ".join(conditions)) else ""


class _TakenError(Exception):
    """Another runner created the same state record first."""


class SqlStore(ABC):
    single_writer = False
    driver_error: type[Exception]

    def __init__(self, state_prefix: str) -> None:
        self.json = JsonCodec()
        self._state_prefix = state_prefix
        self._has_state = False
        self._thread: ThreadPoolExecutor | None = None
        self._tables: dict[str, SqlTable] = {}
        self._by_sql: dict[str, SqlTable] = {}

    @property
    def store(self) -> "SqlStore":
        return self

    @abstractmethod
    def run(self, sql: str, params: Any = None) -> Any:
        """Execute one of our own statements, connecting if need be, and return the cursor."""

    @abstractmethod
    def literal(self, params: Params, column: Column | None, value: Any) -> str:
        """SQL for a value that `SqlTable.encode` or `SqlTable.exact` gave."""

    @abstractmethod
    def _describe(self, name: str) -> "SqlTable": ...

    @abstractmethod
    def _state_exists(self) -> bool: ...

    @abstractmethod
    def _verdict(self, error: BaseException) -> Verdict: ...

    @abstractmethod
    def _interrupt(self) -> None:
        """Stop the running statement. Called from another thread."""

    @abstractmethod
    def _disconnect(self) -> None: ...

    def _call(self, work: Callable[[], _R]) -> _R:
        return work()

    async def on_thread(self, work: Callable[[], _R]) -> _R:
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "carpool-database")
        job = self._thread.submit(self._call, work)
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            if job.running():
                with contextlib.suppress(self.driver_error):
                    self._interrupt()
            raise

    async def close(self) -> None:
        if self._thread is not None:
            thread, self._thread = self._thread, None
            closed = thread.submit(self._disconnect)
            thread.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closed))

    def verdict(self, error: BaseException) -> Verdict:
        return Verdict.CONFLICT if isinstance(error, _TakenError) else self._verdict(error)

    async def table(self, name: str) -> "SqlTable":
        if name not in self._tables:
            table = await self.on_thread(lambda: self._describe(name))
            self._tables[name] = self._by_sql.setdefault(table.sql, table)
        return self._tables[name]

    def forget_tables(self) -> None:
        """An earlier migration of the series may have altered any of them."""
        self._tables.clear()
        self._by_sql.clear()

    def _state_table(self, kind: Kind) -> str:
        return f"{self._state_prefix}carpool_{kind}"

    def _create_state_tables(self) -> None:
        for kind, fields in STATE_FIELDS.items():
            columns = [
                f"{quote(name)} {'TEXT' if type_ is str else 'BIGINT'}"
                for name, type_ in fields.items()
            ]
            self.run(
                f"CREATE TABLE IF NOT EXISTS {self._state_table(kind)} "
                f"({', '.join(columns)}, PRIMARY KEY ({', '.join(STATE_KEYS[kind])}))"
            )

    def _matching(self, params: Params, equal: Record) -> str:
        return where(
            f"{quote(name)} "
            + ("IS NULL" if value is None else f"= {self.literal(params, None, value)}")
            for name, value in equal.items()
        )

    @threaded
    def load(self, /, kind: Kind, **equal: object) -> list[Record]:
        self._has_state = self._has_state or self._state_exists()
        if not self._has_state:
            return []
        params: Params = {}
        sql = f"SELECT * FROM {self._state_table(kind)}{self._matching(params, equal)}"
        cursor = self.run(sql, params)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    @threaded
    def add(self, kind: Kind, record: Record) -> None:
        params: Params = {}
        values = ", ".join(self.literal(params, None, value) for value in record.values())
        sql = (
            f"INSERT INTO {self._state_table(kind)} ({', '.join(map(quote, record))}) "
            f"VALUES ({values}) ON CONFLICT DO NOTHING"
        )
        if not self.run(sql, params).rowcount:
            raise _TakenError

    @threaded
    def change(self, /, kind: Kind, values: Record, **equal: object) -> int:
        params: Params = {}
        assignments = ", ".join(
            f"{quote(name)} = {self.literal(params, None, value)}" for name, value in values.items()
        )
        sql = f"UPDATE {self._state_table(kind)} SET {assignments}{self._matching(params, equal)}"
        return int(self.run(sql, params).rowcount)

    @threaded
    def remove(self, /, kind: Kind, **equal: object) -> None:
        params: Params = {}
        self.run(f"DELETE FROM {self._state_table(kind)}{self._matching(params, equal)}", params)


class SqlTable(ABC):
    """A table, and how its dialect reads and writes it."""

    store: SqlStore
    name: str
    sql: str
    columns: dict[str, Column]
    visible: list[Column]  # what SELECT * gives
    key: tuple[str, ...]
    key_order: list[Ordered]
    by_key: str  # what to put after FROM to walk the table in that order
    identity: list[Column]  # what singles out a scanned row, even one whose key is NULL
    entangled: bool
    computed: Collection[str]
    pager: Pager

    @abstractmethod
    def index(self, name: str) -> tuple[str, list[Ordered], list[Ordered]]:
        """What to put after FROM to walk an index, its columns, and those that break ties."""

    @abstractmethod
    def pages(self, sql: str, params: Any, limit: float) -> Pages:
        """At most `limit` rows of this table, as many at a time as its `pager` says."""

    @abstractmethod
    def strays(self) -> int:
        """A count that rises when `update_rows` or `delete_rows` changes other rows as well."""

    @abstractmethod
    def encode(self, column: Column, value: Any) -> Any:
        """A user's value in the form that the database is sent."""

    @abstractmethod
    def update_rows(
        self, columns: Sequence[Column], identities: Sequence[Any], values: Sequence[Any]
    ) -> None:
        """Update many rows. `identities` and `values` each hold one list per column."""

    @abstractmethod
    def delete_rows(self, identities: Sequence[Any]) -> None: ...

    @abstractmethod
    def _joined(self, columns: Sequence[Column], wanted: Sequence[Key], nulls: list[str]) -> Pages:
        """The rows that match each of `wanted`, in key order, each ending in its place there."""

    def shown(self, column: Column) -> str:
        """SQL for the value that `decode` turns into what the user sees."""
        return column.sql

    def exact(self, column: Column) -> str:
        """SQL for a value that `literal` turns back into the very same."""
        return column.sql

    def decode(self, columns: Sequence[Column], rows: Tuples) -> list[Row]:
        """Rows as dicts. Values beyond `columns` are left out."""
        return _dict_maker(len(columns))(rows, *(column.name for column in columns))

    def as_read(self, column: Column, values: list[Any], read: Iterable[Any]) -> list[Any]:
        """`values`, but with what was `read` wherever encoding them would rewrite it needlessly."""
        return values

    def strictly(self, sql: str) -> str:
        """The user's SQL, in a form in which the database refuses any name it does not know."""
        return sql

    def locked(self, order: Sequence[Ordered]) -> tuple[list[str], str]:
        """Conditions and a suffix that make a scan lock what it reads, if it should."""
        return [], ""

    def estimate(self, source: str, params: Params) -> int:
        return int(self.store.run(f"SELECT count(*) FROM {source}", params).fetchone()[0])

    def column(self, name: object) -> Column:
        if name not in self.columns:
            raise unknown("column", name, self.columns, f"table {self.name!r}")
        return self.columns[name]

    def unwalkable(self, index: str, why: str) -> SetupError:
        return SetupError(
            f"index {index!r} of table {self.name!r} cannot be walked, because {why}. "
            "Use an ordinary index on plain columns."
        )

    def touched(self, names: Iterable[str], columns: Collection[str]) -> set[str]:
        return {name for name in names if name in columns}

    def alters(self, before: Row, patch: Row, column: str) -> bool:
        old, new = before[column], patch[column]
        if old is new or isinstance(old, list):
            # An array may have been edited in place.
            return isinstance(old, list) and (column not in self.key or old != new)
        described = self.columns[column]
        return bool(self.encode(described, old) != self.encode(described, new))

    def literal(self, params: Params, column: Column, value: Any) -> str:
        return self.store.literal(params, column, self.encode(column, value))

    def with_key(self, params: Params, key: Key) -> list[str]:
        columns = [self.columns[name] for name in self.key]
        return [
            f"{column.sql} {column.op('=')} {self.literal(params, column, value)}"
            for column, value in zip(columns, key, strict=True)
        ]

    @threaded
    def find(self, columns: Sequence[str], wanted: Sequence[Key], room: Room) -> Found:
        described = [self.column(name) for name in columns]
        # NULL needs another operator than "=", so each pattern of NULLs is a query of its own.
        patterns: dict[tuple[bool, ...], list[int]] = {}
        if type(None) in map(type, itertools.chain.from_iterable(wanted)):
            for place, values in enumerate(wanted):
                patterns.setdefault(tuple(value is None for value in values), []).append(place)
        elif wanted:
            patterns[(False,) * len(columns)] = list(range(len(wanted)))
        groups: list[list[Row]] = [[] for _ in wanted]
        total = 0
        for pattern, places in patterns.items():
            given = [at for at, null in enumerate(pattern) if not null]
            nulls = [f"{described[at].sql} IS NULL" for at, null in enumerate(pattern) if null]
            keys = [wanted[place] for place in places]
            if nulls:
                keys = [tuple(key[at] for at in given) for key in keys]
            pages = self._joined([described[at] for at in given], keys, nulls)
            rows, nbytes = self.pager.gather(pages, room)
            for raw, row in zip(rows, self.decode(self.visible, rows), strict=True):
                groups[places[raw[-1]]].append(row)
            total += nbytes
        return Found(groups, total)

    @threaded
    def insert(self, row: Row) -> Key:
        params: Params = {}
        values = ", ".join(self.literal(params, self.column(name), row[name]) for name in row)
        body = f"({', '.join(map(quote, row))}) VALUES ({values})" if row else "DEFAULT VALUES"
        returning = f" RETURNING {', '.join(map(quote, self.key))}" if self.key else ""
        cursor = self.store.run(f"INSERT INTO {self.sql} {body}{returning}", params)
        return tuple(keys[0]) if self.key and (keys := cursor.fetchall()) else ()

    @threaded
    def patch(self, key: Key, patch: Row) -> int:
        params: Params = {}
        matching = where(self.with_key(params, key))
        values = {self.column(name): patch[name] for name in patch if name not in self.key}
        # A whole row has its generated columns too. The database rejects any other value.
        for column in [column for column in values if column.generated]:
            sql = f"SELECT {column.sql} FROM {self.sql}{matching}"
            if self.store.run(sql, params).fetchall() in ([], [(values[column],)]):
                del values[column]
        if not values:
            return len(self.store.run(f"SELECT 1 FROM {self.sql}{matching}", params).fetchall())
        assignments = ", ".join(
            f"{quote(column.name)} = {self.literal(params, column, value)}"
            for column, value in values.items()
        )
        sql = f"UPDATE {self.sql} SET {assignments}{matching}"
        return int(self.store.run(sql, params).rowcount)

    @threaded
    def delete(self, key: Key) -> int:
        params: Params = {}
        sql = f"DELETE FROM {self.sql}{where(self.with_key(params, key))}"
        return int(self.store.run(sql, params).rowcount)
