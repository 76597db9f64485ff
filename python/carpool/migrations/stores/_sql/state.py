"""carpool's own tables in a SQL database, and the transaction that they share with the data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

from carpool.migrations._model.state import STATE_FIELDS, STATE_KEYS, Record, StateTable
from carpool.migrations.stores._clock import Clock
from carpool.migrations.stores._protocol import ErrorClass, Mode
from carpool.migrations.stores._sql.connection import KeyTaken, SqlConnection, threaded
from carpool.migrations.stores._sql.dialect import Params
from carpool.migrations.stores._sql.text import where

_R = TypeVar("_R")

_RECORDS_AT_ONCE = 50
_BYTES_AT_ONCE = 1 << 19


def _in_groups(records: Sequence[Record]) -> Iterator[list[Record]]:
    """As many as one statement should hold. A large record goes alone."""
    group: list[Record] = []
    nbytes = 0
    for record in records:
        size = sum(len(value) for value in record.values() if isinstance(value, str | bytes))
        if group and (len(group) == _RECORDS_AT_ONCE or nbytes + size > _BYTES_AT_ONCE):
            yield group
            group, nbytes = [], 0
        group.append(record)
        nbytes += size
    if group:
        yield group


class SqlStateStore(ABC):
    single_writer = False

    def __init__(self, connection: SqlConnection, state_schema: str | None) -> None:
        self.connection, self.dialect = connection, connection.dialect
        self._prefix = "" if state_schema is None else f"{self.dialect.quote(state_schema)}."
        self._created: Collection[str] = ()
        self._last_reading = Clock()

    @abstractmethod
    def _clock(self) -> int:
        """Ask the database for the time, in milliseconds since 1970."""

    @abstractmethod
    def _existing(self, names: Sequence[str], /) -> Collection[str]:
        """Those of these tables that exist where the state is kept."""

    @abstractmethod
    def _create(self, roles: Sequence[str], *, on_request: bool) -> None:
        """Create the missing tables, which another runner may be doing. `setup` is a request."""

    @abstractmethod
    def _script(
        self, missing: Sequence[StateTable], tables: Sequence[StateTable], roles: Sequence[str]
    ) -> list[str]:
        """The statements that create the `missing` tables, and settle who may use `tables`."""

    def _refusal(self, error: Exception) -> Exception | None:
        """What to raise instead, if the error says that this role may not use carpool's tables."""
        return None

    async def now(self, *, fresh: bool = False) -> int:
        return await self._last_reading.now(lambda: self.call(self._clock), fresh=fresh)

    async def call(self, work: Callable[[], _R]) -> _R:
        return await self.connection.call(work)

    async def hand_over(self, work: Coroutine[Any, Any, _R]) -> _R:
        return await self.connection.hand_over(work)

    async def connect(self) -> None:
        await self.call(self.connection.connect)

    async def close(self) -> None:
        await self.connection.close()

    def classify(self, error: BaseException) -> ErrorClass:
        return self.connection.classify(error)

    @threaded
    def begin(self, mode: Mode, time_limit: float | None) -> None:
        self.connection.transactions += 1
        self.connection.begin(mode, time_limit)

    async def commit(self) -> None:
        await self.call(self.connection.commit)

    async def rollback(self) -> None:
        await self.connection.abandon()

    def _exists(self, table: StateTable) -> bool:
        return f"carpool_{table}" in self._created or table not in self._missing()

    def _name(self, table: StateTable) -> str:
        return f"{self._prefix}carpool_{table}"

    def _definition(self, table: StateTable) -> str:
        dialect, key = self.dialect, STATE_KEYS[table]
        columns = ", ".join(
            f"{dialect.quote(name)} {dialect.state_type(type_, is_key=name in key)}"
            for name, type_ in STATE_FIELDS[table].items()
        )
        return (
            f"CREATE TABLE IF NOT EXISTS {self._name(table)} "
            f"({columns}, PRIMARY KEY ({dialect.names(key)})){dialect.state_table_options}"
        )

    def _missing(self) -> list[StateTable]:
        self._created = self._existing([f"carpool_{each}" for each in STATE_FIELDS])
        return [table for table in STATE_FIELDS if f"carpool_{table}" not in self._created]

    @threaded
    def create_state(self) -> None:
        if len(self._created) < len(STATE_FIELDS) and self._missing():
            self._create((), on_request=False)

    @threaded
    def set_up(self, roles: Sequence[str]) -> None:
        self._create(roles, on_request=True)

    def setup_script(self, roles: Sequence[str]) -> str:
        statements = self._script([*STATE_FIELDS], [*STATE_FIELDS], roles)
        return "".join(f"{statement};\n" for statement in statements)

    def _run(self, sql: str, params: Params) -> Any:
        try:
            return self.connection.run(sql, params)
        except self.connection.driver_error as error:
            if refusal := self._refusal(error):
                raise refusal from error
            raise

    def _matching(self, params: Params, equal: Record) -> str:
        def test(value: Any) -> str:
            if isinstance(value, range):
                return f"BETWEEN {value.start} AND {value.stop - 1}"
            return "IS NULL" if value is None else f"= {self.dialect.bind(params, value)}"

        return where(f"{self.dialect.quote(name)} {test(value)}" for name, value in equal.items())

    def _select(self, what: str, table: StateTable, equal: Record) -> Sequence[Sequence[Any]]:
        if not self._exists(table):
            return []
        params: Params = {}
        sql = f"SELECT {what} FROM {self._name(table)}{self._matching(params, equal)}"
        return list(self._run(sql, params).fetchall())

    @threaded
    def load(self, table: StateTable, /, **equal: object) -> list[Record]:
        rows = self._select(self.dialect.names(STATE_FIELDS[table]), table, equal)
        return [dict(zip(STATE_FIELDS[table], row, strict=True)) for row in rows]

    @threaded
    def count(self, table: StateTable, /, **equal: object) -> int:
        return sum(count for (count,) in self._select("count(*)", table, equal))

    @threaded
    def add(self, table: StateTable, /, *records: Record) -> None:
        dialect = self.dialect
        for some in _in_groups(records):
            params: Params = {}
            rows = [
                ", ".join(dialect.bind(params, record[name]) for name in records[0])
                for record in some
            ]
            sql = (
                f"INSERT INTO {self._name(table)} ({dialect.names(records[0])}) "
                f"VALUES ({'), ('.join(rows)}){dialect.unless_taken}"
            )
            if self._run(sql, params).rowcount < len(rows):
                raise KeyTaken("another runner created the same record first")

    @threaded
    def change(self, table: StateTable, values: Record, /, **equal: object) -> int:
        if not self._exists(table):
            return 0
        params: Params = {}
        assignments = ", ".join(
            f"{self.dialect.quote(name)} = {self.dialect.bind(params, value)}"
            for name, value in values.items()
        )
        sql = f"UPDATE {self._name(table)} SET {assignments}{self._matching(params, equal)}"
        return int(self._run(sql, params).rowcount)

    @threaded
    def remove(self, table: StateTable, /, **equal: object) -> None:
        if self._exists(table):
            params: Params = {}
            sql = f"DELETE FROM {self._name(table)}{self._matching(params, equal)}"
            self._run(sql, params)
