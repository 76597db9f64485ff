"""A Strawberry service on PostgreSQL, with four ways to fetch what its resolvers ask for.

`uvicorn --factory benches.graphql_app:from_environment` serves the way that LOADER names.
"""

import asyncio
import collections
import contextlib
import contextvars
import os

import psycopg
import strawberry
import strawberry.dataloader
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from strawberry.asgi import GraphQL
from strawberry.extensions import ParserCache, ValidationCache

import carpool
import carpool.compat.strawberry

ARTISTS, ALBUMS, TRACKS_EACH, PAGE = 500, 5_000, 5, 20
CONNECTIONS = 8
QUERY = (
    "query($after: Int!) "
    "{ albums(after: $after) { title artist { name } tracks { title artist { name } } } }"
)
SCHEMA = f"""
    CREATE TABLE artists AS SELECT id, 'Artist ' || id AS name
        FROM generate_series(0, {ARTISTS - 1}) id;
    CREATE TABLE albums AS SELECT id, 'Album ' || id AS title, id * 7 % {ARTISTS} AS artist_id
        FROM generate_series(0, {ALBUMS - 1}) id;
    CREATE TABLE tracks AS SELECT id, 'Track ' || id AS title, id / {TRACKS_EACH} AS album_id,
            (id / {TRACKS_EACH} * 7 + id % {TRACKS_EACH} / 4) % {ARTISTS} AS artist_id
        FROM generate_series(0, {ALBUMS * TRACKS_EACH - 1}) id;
    ALTER TABLE artists ADD PRIMARY KEY (id);
    ALTER TABLE albums ADD PRIMARY KEY (id);
    CREATE INDEX ON tracks (album_id);
    ANALYZE;
"""

counts = collections.Counter()
pool = asyncio.Queue()


async def select(query, *values):
    counts["queries"] += 1
    connection = await pool.get()
    try:
        return await (await connection.execute(query, values)).fetchall()
    finally:
        pool.put_nowait(connection)


async def artists(ids):
    names = dict(await select("SELECT id, name FROM artists WHERE id = ANY(%s)", ids))
    return [Artist(name=names[id]) for id in ids]


async def tracks(album_ids):
    query = "SELECT album_id, title, artist_id FROM tracks WHERE album_id = ANY(%s) ORDER BY id"
    found = collections.defaultdict(list)
    for album_id, title, artist_id in await select(query, album_ids):
        found[album_id].append(Track(title=title, artist_id=artist_id))
    return [found[id] for id in album_ids]


@strawberry.type
class Artist:
    name: str


@strawberry.type
class Track:
    title: str
    artist_id: strawberry.Private[int]

    @strawberry.field
    async def artist(self, info: strawberry.Info) -> Artist:
        return await info.context[artists](self.artist_id)


@strawberry.type
class Album(Track):
    id: strawberry.Private[int]

    @strawberry.field
    async def tracks(self, info: strawberry.Info) -> list[Track]:
        return await info.context[tracks](self.id)


@strawberry.type
class Query:
    @strawberry.field
    async def albums(self, after: int) -> list[Album]:
        counts["requests"] += 1
        query = "SELECT id, title, artist_id FROM albums WHERE id > %s ORDER BY id LIMIT %s"
        rows = await select(query, after, PAGE)
        return [Album(id=id, title=title, artist_id=artist_id) for id, title, artist_id in rows]


def one_by_one(bulk):
    async def load(key):
        return (await bulk([key]))[0]

    return load


SHARED = {
    bulk: carpool.Batcher(
        bulk, max_size=1_000, max_wait=0, key=carpool.identity, context=contextvars.Context()
    )
    for bulk in (artists, tracks)
}

# Each gives a request its `load` for one bulk function.
LOADERS = {
    "no loader": one_by_one,
    "Strawberry's DataLoader": lambda bulk: strawberry.dataloader.DataLoader(bulk).load,
    "carpool's drop-in": lambda bulk: carpool.compat.strawberry.DataLoader(bulk).load,
    "one Batcher for all requests": lambda bulk: SHARED[bulk].load,
}


def from_environment():
    loader = LOADERS[os.environ["LOADER"]]

    class Service(GraphQL):
        async def get_context(self, request, response):
            return {artists: loader(artists), tracks: loader(tracks)}

    @contextlib.asynccontextmanager
    async def lifespan(app):
        for _ in range(CONNECTIONS):
            url = os.environ["DATABASE_URL"]
            pool.put_nowait(await psycopg.AsyncConnection.connect(url, autocommit=True))
        yield

    schema = strawberry.Schema(Query, extensions=[ParserCache, ValidationCache])
    routes = [Route("/graphql", Service(schema)), Route("/counts", lambda _: JSONResponse(counts))]
    return Starlette(routes=routes, lifespan=lifespan)
