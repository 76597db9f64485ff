"""MongoDB, through pymongo's async client. It needs a replica set, for transactions."""

from collections.abc import Mapping, Sequence
from typing import Any

from carpool.migrations._model.errors import RefusedError, SetupError, shown, unknown
from carpool.migrations.stores._lag import Primary, Replica
from carpool.migrations.stores._mongodb import lag
from carpool.migrations.stores._mongodb.collection import Collection
from carpool.migrations.stores._mongodb.connection import OWN_TIME_LIMIT
from carpool.migrations.stores._mongodb.exact import MongoExactTable
from carpool.migrations.stores._mongodb.scan import MongoScan
from carpool.migrations.stores._mongodb.selection import open_scans
from carpool.migrations.stores._mongodb.state import MongoState
from carpool.migrations.stores._mongodb.table import MongoTable
from carpool.migrations.stores._protocol import Found, ReadBudget, Selection
from carpool.migrations.stores._settings import StoreSettings, has_no_schemas
from carpool.migrations.stores._urls import UrlSource

_WRITE_COMMANDS = "insert", "update", "delete"


class MongoStore(MongoState):
    """The state stays in the URL's database, since MongoDB has no schemas."""

    def __init__(self, source: UrlSource, settings: StoreSettings) -> None:
        if settings.schema:
            raise has_no_schemas("MongoDB")
        super().__init__(source)
        self._tables: dict[str, MongoTable] = {}

    def another(self) -> None:
        """The driver shares the event loop with the user's function, so nothing can overlap."""

    async def schemas(self) -> list[str]:
        raise has_no_schemas("MongoDB")

    async def table(self, name: str) -> MongoTable:
        if name not in self._tables:
            if (listed := await self.describe(name)) is None:
                within = f"database {self.source.last.database!r}"
                raise unknown("collection", name, await self.names(), within)
            self._tables[name] = MongoTable(Collection(self, listed))
        return self._tables[name]

    def forget_tables(self) -> None:
        self._tables.clear()

    def exact(self, table: Any) -> MongoExactTable:
        return MongoExactTable(table)

    async def has_table(self, name: str) -> bool:
        return await self.describe(name) is not None

    async def table_id(self, name: str) -> str | None:
        listed = await self.describe(name)
        uuid = listed and listed["info"].get("uuid")
        # Its type depends on the URL's uuidRepresentation.
        return bytes(getattr(uuid, "bytes", uuid)).hex() if uuid else None

    async def state_id(self) -> str | None:
        return await self.table_id("carpool_migrations")

    async def scans(self, selection: Selection) -> list[MongoScan]:
        self.forget_tables()
        return await open_scans(await self.table(selection.table), selection)

    async def raw(self, statement: Any, params: Any, budget: ReadBudget | None) -> Found:
        if budget is None:
            return await self._execute(statement, params)
        if not isinstance(statement, str) or not isinstance(params, Mapping | list):
            raise RefusedError(
                "on MongoDB, ctx.query takes a collection's name, and then a filter or a pipeline"
            )
        if not isinstance(params, list):
            params = [{"$match": params}, {"$sort": {"_id": 1}}]
        elif any(isinstance(stage, Mapping) and {"$out", "$merge"} & {*stage} for stage in params):
            # The server says so too, but a read for an outside call is in no transaction.
            raise RefusedError("$out and $merge write, and cannot be used in a transaction")
        raws = await (await self.table(statement)).collection.read_within(params, budget)
        return Found([self.codec.decode_all(raws)], sum(map(len, raws)))

    async def _execute(self, command: Any, params: Any) -> Found:
        name = next(iter(command), None) if isinstance(command, Mapping) else None
        if name not in _WRITE_COMMANDS or params is not None:
            raise RefusedError(
                "on MongoDB, ctx.execute takes one insert, update or delete command, such as "
                '{"delete": "carts", "deletes": [{"q": {"owner": 7}, "limit": 0}]}, '
                f"not {shown(command)}"
            )
        collection = (await self.table(command[name])).collection
        return Found([], len(self.codec.encode(command)), await collection.write(command))

    async def check_deferred(self) -> None:
        """MongoDB defers no check."""

    async def as_primary(self, *, has_named_replicas: bool) -> Primary:
        client = (await self.database(OWN_TIME_LIMIT)).client
        # A router knows of no replicas, so those that are named stand for its shards.
        if has_named_replicas and await client.is_mongos:
            return Primary()
        return Primary(await lag.members(client))

    async def as_replica(self, log: str) -> Replica:
        """A URL of any member leads to the primary, which knows of them all."""
        members = await lag.members((await self.database(OWN_TIME_LIMIT)).client)
        return max(members, key=lambda each: each.reported)

    async def set_up(self, roles: Sequence[str]) -> None:
        if roles:
            raise SetupError("on MongoDB, setup grants nothing. Give each user the role readWrite.")
        await self.create_state()

    def setup_script(self, roles: Sequence[str]) -> str:
        raise SetupError("MongoDB takes no SQL. Run setup without asking for it.")
