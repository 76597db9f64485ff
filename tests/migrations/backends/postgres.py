import itertools

import psycopg

from tests.migrations.backends.base import SqlBackend
from tests.servers import wait_until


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
