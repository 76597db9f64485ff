"""What every backend can do. The contract tests use only this."""

import contextlib
from abc import ABC, abstractmethod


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

    @property
    def standard_url(self):
        """On which "name" is a name and || joins text, as in `connect`."""
        return self.url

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

    def drop_index(self, table, name):
        self.sql(f"DROP INDEX {quote(name)}")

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
