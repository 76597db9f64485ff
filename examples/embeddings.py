"""Embeds texts in batches capped by tokens, against a server that answers 413 and 429.

The server counts tokens its own way, as real ones do, so the cap here is only an estimate.
"""

import asyncio
import collections
import contextlib
import http.client
import http.server
import json
import random
import threading
import zlib

import numpy as np

from carpool import Batcher, identity
from carpool.resilience import Pipeline, Retry, Timeout

DIMENSIONS = 16


def embedding(text):
    """A hashed bag of words, in place of a model."""
    buckets = [zlib.crc32(word.encode()) % DIMENSIONS for word in text.split()]
    return np.bincount(buckets, minlength=DIMENSIONS).astype(np.float32)


class Model(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, body = 200, b""
        if self.server.answers.total() % 5 == 1:
            status = 429
        elif sum(len(text) // 4 for text in texts) > 600:
            status = 413
        else:
            body = np.stack([embedding(text) for text in texts]).tobytes()
        self.server.answers[status] += 1
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "0.01")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class TooLarge(Exception):
    pass


class Throttled(Exception):
    def __init__(self, retry_after):
        self.retry_after = retry_after  # Retry waits at least this long.


def request(address, texts):
    with contextlib.closing(http.client.HTTPConnection(*address)) as connection:
        connection.request("POST", "/embed", json.dumps(texts))
        response = connection.getresponse()
        if response.status == 413:
            raise TooLarge(f"{len(texts)} texts are too much for one request")
        if response.status == 429:
            raise Throttled(float(response.headers["Retry-After"]))
        return np.frombuffer(response.read(), np.float32).reshape(len(texts), DIMENSIONS)


async def main(server):
    embedder = Batcher(
        lambda texts: asyncio.to_thread(request, server.server_address, texts),
        max_size=64,
        max_wait="5ms",
        key=identity,
        weight=lambda text: len(text.split()),
        max_weight=500,
        max_concurrency=2,
        split_on=TooLarge,
        pipeline=Pipeline(Retry(max_retries=10, delay="1ms", on=Throttled), Timeout("30s")),
    )

    async def endpoint(text):
        """What a web framework would call for each request."""
        return await embedder.load(text)

    chance = random.Random(1)
    words = ["a", "ride", "shared", "together", "uncharacteristically"]
    texts = [" ".join(chance.choices(words, k=chance.randint(1, 40))) for _ in range(300)]
    async with embedder:
        *vectors, refused = await asyncio.gather(
            *map(endpoint, [*texts, "endless " * 1000]), return_exceptions=True
        )

    print(f"{len(texts)} texts in {embedder.stats().batches} batches; answers: {server.answers}")
    assert np.array_equal(vectors, [embedding(text) for text in texts])
    assert isinstance(refused, TooLarge)
    assert server.answers.keys() == {200, 413, 429}


if __name__ == "__main__":
    with http.server.HTTPServer(("127.0.0.1", 0), Model) as model:
        model.answers = collections.Counter()
        threading.Thread(target=model.serve_forever, daemon=True).start()
        asyncio.run(main(model))
        model.shutdown()
