import contextlib
import itertools

import pymysql

from tests.migrations.backends.base import SqlBackend, quote
from tests.servers import wait_until

# So that the tests' own SQL means here what it means on the other databases.
_STANDARD_SQL = "SET sql_mode = CONCAT(@@sql_mode, ',ANSI_QUOTES,PIPES_AS_CONCAT')"
_INDEXABLE = 255


def _type_of(values):
    if not any(type(value) is str for value in values):
        return "INTEGER"
    short = all(len(value) <= _INDEXABLE for value in values if value is not None)
    return f"VARCHAR({_INDEXABLE})" if short else "LONGTEXT"


class Mysql(SqlBackend):
    """MySQL or MariaDB, as its server is."""

    mark = "%s"
    _numbers = itertools.count()

    def __init__(self, server):
        self.server, self.database = server, f"test_{next(self._numbers)}"
        self.url, self.is_mariadb = server.url(self.database), server.scheme == "mariadb"
        self._own = set()
        server.sql(f"CREATE DATABASE {self.database} COLLATE utf8mb4_bin")

    @property
    def standard_url(self):
        return f"{self.url}?sql_mode=ANSI_QUOTES,PIPES_AS_CONCAT"

    @contextlib.contextmanager
    def connect(self):
        with self.server.connect(self.database, init_command=_STANDARD_SQL) as connection:
            self._own.add(connection.thread_id())
            yield connection

    def create(self, table, rows):
        columns = [f"{quote(name)} {_type_of([row[name] for row in rows])}" for name in rows[0]]
        self.sql(f"CREATE TABLE {quote(table)} ({', '.join(columns)}, PRIMARY KEY ({self.key}))")
        self.insert(table, rows)

    def where_at_least(self, column, value):
        return super().where_at_least(f"`{column}`", value)

    def drop_index(self, table, name):
        self.sql(f"DROP INDEX {quote(name)} ON {quote(table)}")

    def tables(self):
        return {name for name, kind in self.sql("SHOW FULL TABLES") if kind == "BASE TABLE"}

    def _kill(self, spared):
        connected = "SELECT id FROM information_schema.processlist WHERE db = %s"
        with self.server.connect() as connection:
            for (number,) in connection.execute(connected, [self.database]).fetchall():
                if number not in spared:
                    with contextlib.suppress(pymysql.OperationalError):  # it has just left
                        connection.execute(f"KILL {number}")

    def kill_connections(self):
        self._kill(spared=self._own)

    def until_someone_waits(self):
        # Not information_schema.innodb_trx, which is only refreshed while nobody polls it.
        waiting = "SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'"
        wait_until(lambda: int(self.server.sql(waiting)[0][1]), "a wait for a lock")

    def drop(self):
        self._kill(spared=())
        self.server.sql(f"DROP DATABASE {self.database}")
