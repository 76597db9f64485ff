"""Backfills an embedding for each article from an HTTP service, while the application writes.

The function runs outside any transaction, with up to 96 articles in a call and two calls at once.
A pipeline retries the requests that the service turns away.
"""

import asyncio
import contextlib
import hashlib
import http.server
import json
import sqlite3
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from pathlib import Path

from carpool.migrations import Migrations
from carpool.resilience import Pipeline, RateLimit, Retry

ARTICLES = 2_000


def embedding_of(text):
    return [byte / 255 for byte in hashlib.sha256(text.encode()).digest()[:8]]


class Service(http.server.BaseHTTPRequestHandler):
    """Takes 50 ms for a request, turns every seventh away, and bills each text."""

    def do_POST(self):
        texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.requests += 1
            if self.server.requests % 7 == 0:
                self.send_error(503)
                return
            self.server.billed.update(texts)
        if "Article 1000" in texts:
            self.server.meanwhile()
        time.sleep(0.05)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(list(map(embedding_of, texts))).encode())

    def log_message(self, *arguments):
        pass


def post(url, texts):
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxies.open(url, json.dumps(texts).encode(), timeout=10) as response:
        return json.load(response)


def sql(path, statement, rows=((),)):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        return [found for row in rows for found in connection.execute(statement, row)]


def backfill(path, url):
    pipeline = Pipeline(Retry(max_retries=5, delay="20ms"), RateLimit(50, max_wait="1m"))
    migrations = Migrations(path)

    @pipeline
    async def embed(texts):
        return await asyncio.to_thread(post, url, texts)

    @migrations.define_bulk(
        "embed",
        "articles",
        columns=["body"],
        external=True,
        max_size=96,
        parallelize=2,
        verify="embedding IS NOT NULL",
    )
    async def add_embeddings(ctx, articles):
        vectors = await embed([article["body"] for article in articles])
        return [{"embedding": vector} for vector in vectors]

    (status,) = migrations.run_sync()
    return status


def main(service, path):
    sql(path, "CREATE TABLE articles (id INTEGER PRIMARY KEY, body, views, embedding)")
    rows = [(key, f"Article {key}") for key in range(ARTICLES)]
    sql(path, "INSERT INTO articles VALUES (?, ?, 0, NULL)", rows)

    def application():
        """It counts a view of every article, and edits one whose text is at the service."""
        sql(path, "UPDATE articles SET views = views + 1")
        sql(path, "UPDATE articles SET body = 'Article 1000, corrected' WHERE id = 1000")

    service.meanwhile = application
    status = backfill(path, "http://{}:{}/embed".format(*service.server_address))
    print(f"{status.changed:,} articles, {service.requests} requests, {status.batches} batches")
    print(f"{service.billed.total():,} texts were billed: each once, and the edited one anew")

    for body, views, embedding in sql(path, "SELECT body, views, embedding FROM articles"):
        assert (json.loads(embedding), views) == (embedding_of(body), 1)
    assert service.billed.total() == len(service.billed) == ARTICLES + 1


if __name__ == "__main__":
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Service) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        server.lock, server.requests, server.billed = threading.Lock(), 0, Counter()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        main(server, Path(folder, "news.db"))
        server.shutdown()
