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

    def role(self, *grants, options=""):
        """The URL of a new role that has these grants, and may create carpool's tables."""
        role = f"role_{next(self._numbers)}"
        self.sql(f"CREATE ROLE {role} LOGIN {options}; GRANT CREATE ON SCHEMA public TO {role}")
        for grant in grants:
            self.sql(f"GRANT {grant} TO {role}")
        return self.url.replace("postgres@", f"{role}@")

    def trigger(self, when, table, body):
        """A row trigger, such as "BEFORE UPDATE", whose statements are `body`."""
        name = f"trigger_{next(self._numbers)}"
        self.sql(
            f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN {body}; RETURN new; END $$; "
            f"CREATE TRIGGER {name} {when} ON {table} FOR EACH ROW EXECUTE FUNCTION {name}()"
        )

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
