"""MongoDB, through pymongo's async client. It needs a replica set, for transactions."""

from collections.abc import Mapping
from typing import Any

from bson import Int64
from bson.codec_options import CodecOptions, DatetimeConversion
from pymongo.errors import ConnectionFailure, DuplicateKeyError, OperationFailure, PyMongoError

from carpool.migrations._model.errors import (
    RefusedError,
    SetupError,
    UnreachableError,
    shown,
    unknown,
)
from carpool.migrations.stores._mongodb import errors as errors
from carpool.migrations.stores._mongodb.client import cannot_connect
from carpool.migrations.stores._mongodb.collection import MongoCollection
from carpool.migrations.stores._mongodb.link import Link
from carpool.migrations.stores._mongodb.scan import MongoScan
from carpool.migrations.stores._mongodb.selection import open_scans
from carpool.migrations.stores._protocol import (
    STATE_FIELDS,
    STATE_KEYS,
    Found,
    Kind,
    Mode,
    Record,
    Room,
    Selection,
    Verdict,
)

_WRITE_COMMANDS = "insert", "update", "delete"
_MILLISECONDS: CodecOptions[Record] = CodecOptions(
    datetime_conversion=DatetimeConversion.DATETIME_MS
)


class MongoStore:
    single_writer = False

    def __init__(self, url: str) -> None:
        self._url, self._link = url, Link(url)
        self._collections: dict[str, MongoCollection] = {}

    async def connect(self) -> None:
        try:
            # A query, because `hello` is answered without a password.
            await self.load("migrations", name="")
        except PyMongoError as error:
            kind = UnreachableError if isinstance(error, ConnectionFailure) else SetupError
            raise kind(cannot_connect(self._url, error)) from None

    async def close(self) -> None:
        await self._link.close()

    def verdict(self, error: BaseException) -> Verdict:
        return errors.verdict(error)

    async def begin(self, mode: Mode, time_limit: float | None = None) -> None:
        await self._link.begin(mode, time_limit)

    async def check_deferred(self) -> None:
        """MongoDB defers no check."""

    async def commit(self) -> None:
        await self._link.commit()

    async def rollback(self) -> None:
        await self._link.rollback()

    async def now(self) -> int:
        database = await self._link.database()
        return int((await database.command("hello", codec_options=_MILLISECONDS))["localTime"])

    async def _listed(self, **query: Any) -> list[Record]:
        database = (await self._link.database()).with_options(self._link.codec.options)
        return [dict(each) async for each in await database.list_collections(**query)]

    async def _names(self) -> list[str]:
        listed = await self._listed(nameOnly=True, authorizedCollections=True)
        return [each["name"] for each in listed if not each["name"].startswith("system.")]

    async def create_state(self) -> None:
        for name in {f"carpool_{kind}" for kind in STATE_FIELDS}.difference(await self._names()):
            try:
                await self._link.ask({"create": name, "writeConcern": {"w": "majority"}})
            except OperationFailure as error:
                if error.code == errors.UNAUTHORIZED:
                    raise SetupError(
                        f"cannot create the collection {name}. Grant the user the role readWrite "
                        "on this database."
                    ) from error
                if error.code != errors.NAMESPACE_EXISTS:
                    raise

    async def load(self, kind: Kind, **equal: object) -> list[Record]:
        pipeline = [{"$match": _matching(kind, equal)}]
        raws = await self._link.read(f"carpool_{kind}", pipeline, is_state=True)
        return [
            {name: _plain(record.get(name)) for name in STATE_FIELDS[kind]}
            for record in self._link.codec.decode_all(raws)
        ]

    async def add(self, kind: Kind, record: Record) -> None:
        command = {"insert": f"carpool_{kind}", "documents": [_matching(kind, record)]}
        try:
            await self._link.write(command, is_state=True)
        except DuplicateKeyError as error:
            raise errors.TryAgain("another runner created the same record first") from error

    async def change(self, kind: Kind, values: Record, **equal: object) -> int:
        statement = {"q": _matching(kind, equal), "u": {"$set": values}, "multi": True}
        command = {"update": f"carpool_{kind}", "updates": [statement]}
        return await self._link.write(command, is_state=True)

    async def remove(self, kind: Kind, **equal: object) -> None:
        statement = {"q": _matching(kind, equal), "limit": 0}
        await self._link.write({"delete": f"carpool_{kind}", "deletes": [statement]}, is_state=True)

    async def table(self, name: str) -> MongoCollection:
        if name not in self._collections:
            if not (listed := await self._listed(filter={"name": name})):
                database = await self._link.database()
                raise unknown(
                    "collection", name, await self._names(), f"database {database.name!r}"
                )
            self._collections[name] = MongoCollection(self._link, listed[0])
        return self._collections[name]

    async def scans(self, selection: Selection) -> list[MongoScan]:
        # An earlier migration of the series may have altered any of them.
        self._collections.clear()
        return await open_scans(await self.table(selection.table), selection)

    async def raw(self, statement: Any, params: Any, room: Room | None) -> Found:
        if room is None:
            return await self._execute(statement, params)
        if not isinstance(statement, str) or not isinstance(params, Mapping | list):
            raise RefusedError(
                "on MongoDB, ctx.query takes a collection's name, and then a filter or a pipeline"
            )
        collection = await self.table(statement)
        read = collection.aggregate if isinstance(params, list) else collection.matching
        rows, nbytes = await read(params, room)  # type: ignore[arg-type]
        return Found([rows], nbytes)

    async def _execute(self, command: Any, params: Any) -> Found:
        name = next(iter(command), None) if isinstance(command, Mapping) else None
        if name not in _WRITE_COMMANDS or params is not None:
            raise RefusedError(
                "on MongoDB, ctx.execute takes one insert, update or delete command, such as "
                '{"delete": "carts", "deletes": [{"q": {"owner": 7}, "limit": 0}]}, '
                f"not {shown(command)}"
            )
        await self.table(command[name])
        return Found([], len(self._link.codec.encode(command)), await self._link.write(command))


def _matching(kind: Kind, fields: Record) -> Record:
    """The fields, and the `_id` that they make up if they include the record's whole key."""
    if not fields.keys() >= set(STATE_KEYS[kind]):
        return fields
    return {"_id": {name: fields[name] for name in STATE_KEYS[kind]}} | fields


def _plain(value: Any) -> Any:
    return int(value) if type(value) is Int64 else value
