"""carpool's own records, a collection for each table of the state."""

from typing import Any

from bson import Int64
from bson.codec_options import CodecOptions, DatetimeConversion
from pymongo.errors import DuplicateKeyError, OperationFailure

from carpool.migrations._model.errors import SetupError
from carpool.migrations._model.state import STATE_FIELDS, STATE_KEYS, Record, StateTable
from carpool.migrations.stores._clock import Clock
from carpool.migrations.stores._mongodb import errors
from carpool.migrations.stores._mongodb.connection import MongoConnection
from carpool.migrations.stores._mongodb.writes import packed
from carpool.migrations.stores._urls import UrlSource

_MILLISECONDS: CodecOptions[Record] = CodecOptions(
    datetime_conversion=DatetimeConversion.DATETIME_MS
)


class MongoState(MongoConnection):
    def __init__(self, source: UrlSource) -> None:
        super().__init__(source)
        self._last_reading = Clock()

    async def now(self, *, fresh: bool = False) -> int:
        return await self._last_reading.now(self._clock, fresh=fresh)

    async def _clock(self) -> int:
        return int((await self.ask({"hello": 1}, _MILLISECONDS))["localTime"])

    async def create_state(self) -> None:
        for name in sorted({f"carpool_{table}" for table in STATE_FIELDS} - {*await self.names()}):
            try:
                await self.ask({"create": name, "writeConcern": {"w": "majority"}})
            except OperationFailure as error:
                if error.code == errors.UNAUTHORIZED:
                    raise SetupError(
                        f"cannot create the collection {name}. Grant the user the role readWrite "
                        "on this database."
                    ) from error
                if error.code != errors.NAMESPACE_EXISTS:
                    raise

    async def _select(self, table: StateTable, equal: Record, *stages: Record) -> list[Record]:
        pipeline = [{"$match": _matching(table, equal)}, *stages]
        raws = await self.read(f"carpool_{table}", pipeline, is_state=True)
        return self.codec.decode_all(raws)

    async def load(self, table: StateTable, /, **equal: object) -> list[Record]:
        return [
            {name: _plain(record.get(name)) for name in STATE_FIELDS[table]}
            for record in await self._select(table, equal)
        ]

    async def count(self, table: StateTable, /, **equal: object) -> int:
        return sum(int(each["n"]) for each in await self._select(table, equal, {"$count": "n"}))

    async def add(self, table: StateTable, /, *records: Record) -> None:
        try:
            for some in packed(self.codec, (_with_id(table, record) for record in records)):
                await self.write({"insert": f"carpool_{table}", "documents": some}, is_state=True)
        except DuplicateKeyError as error:
            raise errors.TryAgain("another runner created the same record first") from error

    async def change(self, table: StateTable, values: Record, /, **equal: object) -> int:
        statement = {"q": _matching(table, equal), "u": {"$set": values}, "multi": True}
        command = {"update": f"carpool_{table}", "updates": [statement]}
        return await self.write(command, is_state=True)

    async def remove(self, table: StateTable, /, **equal: object) -> None:
        statement = {"q": _matching(table, equal), "limit": 0}
        await self.write({"delete": f"carpool_{table}", "deletes": [statement]}, is_state=True)


def _matching(table: StateTable, equal: Record) -> Record:
    spans = {k: {"$gte": v.start, "$lt": v.stop} for k, v in equal.items() if isinstance(v, range)}
    fixed = {name: value for name, value in equal.items() if name not in spans}
    *leading, last = STATE_KEYS[table]
    if last in spans and fixed.keys() >= set(leading):
        # Documents compare field by field, so this is a stretch of the only index.
        prefix = {name: fixed[name] for name in leading}
        return (
            {"_id": {op: prefix | {last: end} for op, end in spans[last].items()}} | fixed | spans
        )
    return _with_id(table, fixed) | spans


def _with_id(table: StateTable, fields: Record) -> Record:
    """The fields, and the `_id` that they make up if they include the record's whole key."""
    if not fields.keys() >= set(STATE_KEYS[table]):
        return fields
    return {"_id": {name: fields[name] for name in STATE_KEYS[table]}} | fields


def _plain(value: Any) -> Any:
    return int(value) if type(value) is Int64 else value
