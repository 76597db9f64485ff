"""Page views are answered at once and stored in batches, under Starlette or Django.

Run this file for a demonstration, or serve it: `uvicorn page_views:starlette_app`, or
`uvicorn page_views:django_app`. Each closes its batcher in the lifespan, because uvicorn ends on
SIGTERM by raising the signal again, and then `atexit` never runs.
"""

import asyncio
import contextlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import httpx
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.http import HttpResponse
from django.urls import path
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from carpool import Batcher, ThreadBatcher


def insert(pages):
    with contextlib.closing(sqlite3.connect("views.db")) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS views (page TEXT)")
        db.executemany("INSERT INTO views VALUES (?)", [(page,) for page in pages])


# Nobody waits for these rows, so they can wait for company.
OPTIONS = {"results": False, "max_wait": "1m"}

views = Batcher(insert, executor=ThreadPoolExecutor(1), **OPTIONS)


async def count_view(request):
    await views.put(request.path_params["page"])
    return Response()


@contextlib.asynccontextmanager
async def lifespan(app):
    async with views:
        yield


starlette_app = Starlette(routes=[Route("/{page}", count_view)], lifespan=lifespan)

# For the ORM, take `ThreadBatcher` from `carpool.contrib.django`.
threaded_views = ThreadBatcher(insert, **OPTIONS)


def django_view(request, page):
    threaded_views.put(page)
    return HttpResponse()


urlpatterns = [path("<page>", django_view)]
settings.configure(ROOT_URLCONF=__name__)
django_handler = get_asgi_application()


async def django_app(scope, receive, send):
    """Django has no lifespan of its own, so this goes around it in asgi.py."""
    if scope["type"] != "lifespan":
        return await django_handler(scope, receive, send)
    await receive()
    await send({"type": "lifespan.startup.complete"})
    await receive()
    await asyncio.to_thread(threaded_views.close, timeout="20s")
    return await send({"type": "lifespan.shutdown.complete"})


async def main():
    transport = httpx.ASGITransport(starlette_app)
    async with (
        lifespan(None),
        httpx.AsyncClient(transport=transport, base_url="http://a") as client,
    ):
        await asyncio.gather(*(client.get(f"/page-{n}") for n in range(50)))
    with contextlib.closing(sqlite3.connect("views.db")) as db:
        (rows,) = db.execute("SELECT count(*) FROM views").fetchone()
    print(f"{views.stats().items} views in {views.stats().batches} batch, {rows} rows in all")
    assert rows >= views.stats().items == 50


if __name__ == "__main__":
    asyncio.run(main())
