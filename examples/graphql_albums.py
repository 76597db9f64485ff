"""A Strawberry schema over SQLite, whose N+1 queries become one for each level."""

import asyncio
import collections
import json
import sqlite3

import strawberry

from carpool import Batcher, identity

db = sqlite3.connect(":memory:")
db.row_factory = sqlite3.Row
db.executescript("""
    CREATE TABLE artists (id INTEGER PRIMARY KEY, name TEXT);
    CREATE TABLE albums (id INTEGER PRIMARY KEY, artist_id INTEGER, title TEXT);
    CREATE TABLE tracks (id INTEGER PRIMARY KEY, album_id INTEGER, title TEXT);
""")
db.executemany("INSERT INTO artists VALUES (?, ?)", [(n, f"Artist {n}") for n in range(5)])
db.executemany("INSERT INTO albums VALUES (?, ?, ?)", [(n, n % 5, f"Album {n}") for n in range(20)])
db.executemany("INSERT INTO tracks VALUES (?, ?, ?)", [(n, n % 19, f"No. {n}") for n in range(90)])


def select(sql, ids):
    return db.execute(f"{sql} IN (SELECT value FROM json_each(?))", [json.dumps(ids)])


def artists_by_id(ids):
    # SQL promises no order and skips what it cannot find, so the result is a mapping.
    return {
        row["id"]: Artist(name=row["name"]) for row in select("SELECT * FROM artists WHERE id", ids)
    }


def tracks_by_album(ids):
    tracks = collections.defaultdict(list)
    for row in select("SELECT * FROM tracks WHERE album_id", ids):
        tracks[row["album_id"]].append(Track(title=row["title"], album_id=row["album_id"]))
    return tracks


def albums_by_id(ids):
    return {row["id"]: Album(**row) for row in select("SELECT * FROM albums WHERE id", ids)}


@strawberry.type
class Artist:
    name: str


@strawberry.type
class Track:
    title: str
    album_id: strawberry.Private[int]

    @strawberry.field
    async def album(self, info: strawberry.Info) -> "Album":
        return await info.context["albums"].load(self.album_id)


@strawberry.type
class Album:
    id: int
    title: str
    artist_id: strawberry.Private[int]

    @strawberry.field
    async def artist(self, info: strawberry.Info) -> Artist:
        return await info.context["artists"].load(self.artist_id)

    @strawberry.field
    async def tracks(self, info: strawberry.Info) -> list[Track]:
        return await info.context["tracks"].load(self.id)


@strawberry.type
class Query:
    @strawberry.field
    def albums(self) -> list[Album]:
        return [Album(**row) for row in db.execute("SELECT * FROM albums")]


schema = strawberry.Schema(Query)


async def run_query(max_size):
    bulk = {"artists": artists_by_id, "albums": albums_by_id, "tracks": tracks_by_album}
    batchers = {
        name: Batcher(run, max_size=max_size, max_wait=0, key=identity)
        for name, run in bulk.items()
    }
    queries = []
    db.set_trace_callback(queries.append)
    result = await schema.execute(
        "{ albums { title tracks { title album { artist { name } } } } }", context_value=batchers
    )
    assert not result.errors, result.errors
    return result.data, len(queries)


async def main():
    expected, one_by_one = await run_query(max_size=1)
    data, batched = await run_query(max_size=500)
    print(f"{one_by_one} queries one by one, {batched} in batches")
    assert (data, batched) == (expected, 4)


if __name__ == "__main__":
    asyncio.run(main())
