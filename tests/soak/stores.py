"""Each store as the campaign needs it: a server, fresh databases, and the application's writes."""

import contextlib
import itertools
import tempfile
from pathlib import Path

from tests.migrations import backends
from tests.servers import mysql, postgres
from tests.servers.mongodb import mongodb
from tests.soak.proxy import Proxy

# What one live write adds to `n`, so that `n` tells the application's writes from carpool's.
LIVE_STEP = 1000


class SqlStore:
    """`server` and `proxy` are None for a store that has neither."""

    has_models = True

    def __init__(self, new_backend, server=None, proxy=None):
        self._new_backend, self.server, self.proxy = new_backend, server, proxy

    @contextlib.contextmanager
    def database(self):
        backend = self._new_backend()
        yield backend
        if self.server:
            backend.drop()

    def url_for_runners(self, db):
        if self.proxy is None:
            return db.url
        return db.url.replace(f":{self.server.port}/", f":{self.proxy.port}/")

    @contextlib.contextmanager
    def live_writes(self, db):
        with db.connect() as connection:
            yield (
                lambda table, key, step: (
                    connection.execute(
                        f"UPDATE {table} SET n = n + {step}, live = live + 1 WHERE id = {key}"
                    ).rowcount
                )
            )

    def harmless_ddl(self, db, scenario):
        """Each is run in turn, over and over."""
        on_table = " ON items" if isinstance(db, backends.Mysql) else ""
        statements = [
            "ALTER TABLE items ADD COLUMN spare INTEGER",
            "CREATE INDEX by_album ON items (album)",
            "ALTER TABLE items DROP COLUMN spare",
            f"DROP INDEX by_album{on_table}",
        ]
        if scenario.reversible and scenario.kind == "delete":
            del statements[::2]  # A row cannot be put back whole once one of its columns has gone.
        return [lambda statement=statement: db.sql(statement) for statement in statements]


class MongoStore(SqlStore):
    has_models = False

    def url_for_runners(self, db):
        # Or the driver would learn the server's own port, and go round the proxy.
        return super().url_for_runners(db) + "?directConnection=true"

    @contextlib.contextmanager
    def live_writes(self, db):
        def write(table, key, step):
            update = {"$inc": {"n": step, "live": 1}}
            return db.database[table].update_one({"_id": key}, update).matched_count

        yield write

    def harmless_ddl(self, db, scenario):
        return [
            lambda: db.index("items", "by_album", "album"),
            lambda: db.database.items.drop_index("by_album"),
        ]


@contextlib.contextmanager
def _sqlite():
    modes, numbers = itertools.cycle(["WAL", "DELETE"]), itertools.count()
    with tempfile.TemporaryDirectory(prefix="carpool-soak-") as folder:

        def new_backend():
            backend = backends.Sqlite(Path(folder, f"{next(numbers)}.db"))
            backend.sql(f"PRAGMA journal_mode = {next(modes)}")
            return backend

        yield SqlStore(new_backend)


@contextlib.contextmanager
def _sql_server(started, backend):
    with started as server, contextlib.closing(Proxy(server.port)) as proxy:
        yield SqlStore(lambda: backend(server), server, proxy)


@contextlib.contextmanager
def _mongo():
    # Shortened like the lease: a dead runner's transaction holds up DDL for this long.
    with (
        mongodb("--setParameter", "transactionLifetimeLimitSeconds=2") as server,
        server.client() as client,
        contextlib.closing(Proxy(server.port)) as proxy,
    ):
        yield MongoStore(lambda: backends.Mongo(server, client), server, proxy)


STORES = {
    "sqlite": _sqlite,
    "postgres": lambda: _sql_server(postgres.postgres(fsync="off"), backends.Postgres),
    "mongo": _mongo,
    "mysql": lambda: _sql_server(mysql.mysql(**mysql.QUICK), backends.Mysql),
    "mariadb": lambda: _sql_server(mysql.mariadb(**mysql.QUICK), backends.Mysql),
}
