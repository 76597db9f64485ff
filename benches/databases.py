"""The tables that migrations are measured on, and the loops that people write by hand.

`items` has small rows, each with one of 10,000 `owners`. `documents` has rows of given sizes.
Servers run with their default settings, so every commit is durable.
"""

import contextlib
import itertools
import random
import sqlite3

import psycopg
import pymongo

OWNERS = 10_000
PAGE = 100
TUNED_PAGE = 5_000
FIRST_COUNT = 2
_TEXT = random.Random(0).randbytes(2**20).hex()


def item_rows(count):
    return (
        (key, key * 7919 % OWNERS, key % 10, f"Item {key}", f"item.{key}@example.com", 0)
        for key in range(count)
    )


def owner_rows():
    return ((key, f"Owner {key}") for key in range(OWNERS))


def document_rows(sizes):
    # SQLite stores 0 and 1 in no bytes, so a run that went from 1 to 2 would rewrite whole rows.
    return ((key, FIRST_COUNT, _TEXT[key : key + size]) for key, size in enumerate(sizes.tolist()))


TABLES = {
    "items": {"id": int, "owner_id": int, "kind": int, "name": str, "email": str, "n": int},
    "owners": {"id": int, "name": str},
    "documents": {"id": int, "n": int, "body": str},
}


class Sql:
    def run(self, *statements):
        with self.connect() as connection:
            for statement in statements:
                cursor = connection.execute(statement)
            rows = cursor.fetchall() if cursor.description else None
            connection.commit()
        return rows

    def create(self, table, rows):
        columns = [f"{n} {'INTEGER' if t is int else 'TEXT'}" for n, t in TABLES[table].items()]
        self.drop(table)
        self.run(f"CREATE TABLE {table} ({', '.join(columns)}, PRIMARY KEY (id))")
        self.fill(table, rows)

    def drop(self, table):
        self.run(f"DROP TABLE IF EXISTS {table}")

    def index_kinds(self):
        self.run("CREATE INDEX by_kind ON items (kind, id)")

    def count(self, table, **equal):
        matching = " AND ".join(f"{name} = {value}" for name, value in equal.items())
        return self.run(f"SELECT count(*) FROM {table} WHERE {matching}")[0][0]

    def count_named_after_owner(self):
        return self.count("items", name="'Owner ' || owner_id")

    def _by_hand(self, assignment, value):
        select = f"SELECT * FROM items WHERE id > {self.mark} ORDER BY id LIMIT {PAGE}"
        update = f"UPDATE items SET {assignment} = {self.mark} WHERE id = {self.mark}"
        with self.connect() as connection:
            cursor, last = connection.cursor(), -1
            while rows := cursor.execute(select, [last]).fetchall():
                cursor.executemany(update, [(value(cursor, row), row[0]) for row in rows])
                connection.commit()
                last = rows[-1][0]

    def patch_by_hand(self):
        self._by_hand("n", lambda cursor, row: row[5] + 1)

    def look_up_by_hand(self):
        owner = f"SELECT * FROM owners WHERE id = {self.mark}"
        self._by_hand("name", lambda cursor, row: cursor.execute(owner, [row[1]]).fetchone()[1])

    def update_at_once(self):
        self.run("UPDATE items SET n = n + 1")


class Sqlite(Sql):
    name, mark = "SQLite", "?"

    def __init__(self, path, journal_mode="DELETE"):
        self.url = str(path)
        self.run(f"PRAGMA journal_mode = {journal_mode}")

    def connect(self):
        return contextlib.closing(sqlite3.connect(self.url))

    def fill(self, table, rows):
        with self.connect() as connection, connection:
            marks = ", ".join("?" * len(TABLES[table]))
            connection.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)


class Postgres(Sql):
    name, mark = "PostgreSQL", "%s"

    def __init__(self, url):
        self.url = url

    def connect(self):
        return psycopg.connect(self.url)

    def fill(self, table, rows):
        with psycopg.connect(self.url, autocommit=True) as connection:
            with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
            connection.execute(f"VACUUM ANALYZE {table}")
            connection.execute("CHECKPOINT")

    def _tuned(self, column, type_, values):
        """What an expert writes: large locked pages, with one UPDATE and one commit for each."""
        select = f"SELECT * FROM items WHERE id > %s ORDER BY id LIMIT {TUNED_PAGE} FOR UPDATE"
        update = (
            f"UPDATE items SET {column} = new.value "
            f"FROM unnest(%b::integer[], %b::{type_}[]) AS new (id, value) WHERE items.id = new.id"
        )
        with self.connect() as connection:
            # Left alone, the planner may join a page against the whole table.
            connection.execute("SET enable_hashjoin = off; SET enable_mergejoin = off")
            cursor, last = connection.cursor(binary=True), -1
            while rows := cursor.execute(select, [last]).fetchall():
                cursor.execute(update, [[row[0] for row in rows], values(cursor, rows)])
                connection.commit()
                last = rows[-1][0]

    def patch_tuned(self):
        self._tuned("n", "integer", lambda cursor, rows: [row[5] + 1 for row in rows])

    def look_up_tuned(self):
        def names(cursor, rows):
            wanted = list({row[1] for row in rows})
            found = cursor.execute("SELECT * FROM owners WHERE id = ANY (%b::integer[])", [wanted])
            owners = {owner[0]: owner for owner in found.fetchall()}
            return [owners[row[1]][1] for row in rows]

        self._tuned("name", "text", names)


class Mongo:
    name = "MongoDB"

    def __init__(self, url, client):
        self.url, self._client, self._database = url, client, client.get_default_database()

    def create(self, table, rows):
        self.drop(table)
        names = ["_id", *list(TABLES[table])[1:]]
        documents = (dict(zip(names, row, strict=True)) for row in rows)
        while some := list(itertools.islice(documents, 1000)):
            self._database[table].insert_many(some)
        self._client.admin.command("fsync")

    def drop(self, table):
        self._database.drop_collection(table)

    def index_kinds(self):
        self._database.items.create_index(["kind", "_id"], name="by_kind")

    def count(self, table, **equal):
        return self._database[table].count_documents(equal)

    def patch_by_hand(self):
        items, last = self._database.items, -1
        with self._client.start_session() as session:
            while True:
                with session.start_transaction():
                    after = {"_id": {"$gt": last}}
                    page = list(items.find(after, sort=["_id"], limit=PAGE, session=session))
                    if not page:
                        return
                    patches = [
                        pymongo.UpdateOne({"_id": each["_id"]}, {"$set": {"n": each["n"] + 1}})
                        for each in page
                    ]
                    items.bulk_write(patches, session=session)
                last = page[-1]["_id"]
