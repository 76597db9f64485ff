import contextlib
import itertools

from carpool.migrations.stores._protocol import Mode
from carpool.migrations.stores._registry import Address
from tests.migrations.backends.base import Backend


class Mongo(Backend):
    key = "_id"
    _numbers = itertools.count()

    def __init__(self, server, client):
        self.server, self.client = server, client
        self.database = client[f"test_{next(self._numbers)}"]
        self.url = server.url(self.database.name)

    def create(self, table, rows, **options):
        self.database.create_collection(table, **options)
        self.insert(table, rows)

    def insert(self, table, rows):
        if rows:
            self.database[table].insert_many(rows)

    def rows(self, table):
        return list(self.database[table].find().sort("_id"))

    def index(self, table, name, *columns, **options):
        fields = [(c.lstrip("-"), -1 if c.startswith("-") else 1) for c in columns]
        self.database[table].create_index(fields, name=name, **options)

    def add(self, table, column, amount=1, **equal):
        self.database[table].update_many(equal, {"$inc": {column: amount}})

    @contextlib.contextmanager
    def holding(self, table, key):
        with self.client.start_session() as session, session.start_transaction():
            # An update that changes nothing takes no lock.
            for amount in 1, -1:
                update = {"$inc": {"n": amount}}
                self.database[table].update_one({"_id": key}, update, session=session)
            yield session

    @contextlib.asynccontextmanager
    async def transaction(self, time_limit=None):
        """A store in a transaction, which commits if the block ends without an error."""
        store = Address.of(self.url).store()
        try:
            await store.begin(Mode.OPTIMISTIC, time_limit)
            yield store
            await store.commit()
        finally:
            await store.close()

    def tables(self):
        return set(self.database.list_collection_names()) - {"system.profile", "system.views"}

    def where_at_least(self, column, value):
        return {column: {"$gte": value}}

    def set_increment(self, column):
        return {"$inc": {column: 1}}

    def fail(self, *commands, times=1, skip=0, **how):
        """Have the server fail the next of these commands, or with `skip` all after so many."""
        mode = {"skip": skip} if skip else {"times": times}
        data = {"failCommands": commands, **how}
        self.client.admin.command("configureFailPoint", "failCommand", mode=mode, data=data)

    def stop_failing(self):
        self.client.admin.command("configureFailPoint", "failCommand", mode="off")

    def kill_connections(self):
        """The server hangs up at the next statement. It cannot be made to while a client idles."""
        self.fail("aggregate", "update", "commitTransaction", closeConnection=True)

    def drop(self):
        self.stop_failing()
        self.client.admin.command("killAllSessions", [])
        self.client.drop_database(self.database)
