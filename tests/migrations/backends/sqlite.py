import contextlib
import sqlite3

from tests.migrations.backends.base import SqlBackend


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
