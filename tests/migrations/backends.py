"""A fresh database for one test, as the application beside the migration would use it.

The contract suite uses only what `Backend` declares, so that it runs on every store.
"""

import contextlib
import itertools
import sqlite3
from abc import ABC, abstractmethod

import psycopg

from tests.servers import wait_until


class Backend(ABC):
    url: str
    key = "id"

    @abstractmethod
    def create(self, table, rows):
        """A table of these dicts, keyed by `self.key`. Values are integers, text or None."""

    @abstractmethod
    def insert(self, table, rows): ...

    @abstractmethod
    def rows(self, table):
        """Every row, in key order."""

    @abstractmethod
    def index(self, table, name, *columns, unique=False):
        """A column written "-name" is descending."""

    @abstractmethod
    def add(self, table, column, amount=1, **equal):
        """Add to a column of the matching rows, from any thread, in a transaction of its own."""

    @abstractmethod
    def holding(self, table, key):
        """A context manager: the application has written this row, and is yet to commit."""

    @abstractmethod
    def tables(self): ...

    @abstractmethod
    def where_at_least(self, column, value):
        """An argument for `where`."""

    @abstractmethod
    def set_increment(self, column):
        """An argument for `set`, which adds one."""

    def items(self, count, table="items", **columns):
        """Rows with the keys 1 to `count`, n = 0, and each of `columns` computed from the key."""
        rows = [
            {self.key: key, "n": 0} | {name: value(key) for name, value in columns.items()}
            for key in range(1, count + 1)
        ]
        self.create(table, rows)

    def column(self, name="n", table="items"):
        return [row[name] for row in self.rows(table)]


def quote(name):
    return '"' + name.replace('"', '""') + '"'


class SqlBackend(Backend):
    mark: str

    @abstractmethod
    def connect(self):
        """A new connection in autocommit mode, as a context manager."""

    def sql(self, statement, params=None):
        with self.connect() as connection:
            cursor = connection.execute(statement, *([] if params is None else [params]))
            return cursor.fetchall() if cursor.description else None

    def create(self, table, rows):
        columns = [
            f"{quote(name)} {'TEXT' if any(type(row[name]) is str for row in rows) else 'INTEGER'}"
            for name in rows[0]
        ]
        self.sql(f"CREATE TABLE {quote(table)} ({', '.join(columns)}, PRIMARY KEY ({self.key}))")
        self.insert(table, rows)

    def insert(self, table, rows):
        if not rows:
            return
        names, marks = ", ".join(map(quote, rows[0])), ", ".join([self.mark] * len(rows[0]))
        into = f"{quote(table)} ({names})".replace("%", "%%" if self.mark == "%s" else "%")
        with self.connect() as connection:
            connection.execute("BEGIN")
            values = [tuple(row.values()) for row in rows]
            connection.cursor().executemany(f"INSERT INTO {into} VALUES ({marks})", values)
            connection.execute("COMMIT")

    def rows(self, table):
        with self.connect() as connection:
            cursor = connection.execute(f"SELECT * FROM {quote(table)} ORDER BY 1")
            names = [column[0] for column in cursor.description]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def index(self, table, name, *columns, unique=False):
        listed = ", ".join(quote(c.lstrip("-")) + " DESC" * c.startswith("-") for c in columns)
        self.sql(f"CREATE {'UNIQUE ' * unique}INDEX {quote(name)} ON {quote(table)} ({listed})")

    def add(self, table, column, amount=1, **equal):
        matching = " AND ".join(f"{name} = {self.mark}" for name in equal) or "1 = 1"
        self.sql(
            f"UPDATE {table} SET {column} = {column} + {amount} WHERE {matching}", [*equal.values()]
        )

    @contextlib.contextmanager
    def holding(self, table, key):
        with self.connect() as connection:
            connection.execute("BEGIN")
            connection.execute(f"UPDATE {table} SET n = n WHERE id = {key}")
            yield connection
            connection.execute("COMMIT")

    def where_at_least(self, column, value):
        return f"{column} >= {value}"

    def set_increment(self, column):
        return f"{column} = {column} + 1"


class Sqlite(SqlBackend):
    mark = "?"

    def __init__(self, path):
        self.path, self.url = path, f"sqlite:///{path}"
        self.sql("VACUUM")

    @contextlib.contextmanager
    def connect(self):
        connection = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
        with contextlib.closing(connection):
            connection.execute("PRAGMA synchronous = OFF")
            yield connection

    def tables(self):
        return {name for (name,) in self.sql("SELECT name FROM sqlite_master WHERE type = 'table'")}


class Postgres(SqlBackend):
    mark = "%s"
    _numbers = itertools.count()

    def __init__(self, server):
        self.server, self.database = server, f"test_{next(self._numbers)}"
        self.url = server.url()
        self.sql(f"CREATE DATABASE {self.database}")
        self.url = server.url(self.database)

    def connect(self):
        return psycopg.connect(self.url, autocommit=True, application_name="application")

    def tables(self):
        user_tables = "SELECT relname FROM pg_stat_user_tables"
        return {name for (name,) in self.sql(user_tables)}

    def kill_connections(self):
        self.sql(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE application_name = 'carpool' AND datname = current_database()"
        )

    def until_someone_waits(self):
        waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
        wait_until(lambda: self.sql(waiting), "a wait for a lock")

    def drop(self):
        self.url = self.server.url()
        self.sql(f"DROP DATABASE {self.database} WITH (FORCE)")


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
