"""Embeds 50,000 texts inside a provider's quotas on requests and on tokens, and gets no 429.

It needs carpool's `http` extra. The provider's "minute" lasts half a second here.
"""

import asyncio
import collections
import http.server
import json
import threading
import time
import zlib

from carpool import Batcher
from carpool.contrib.httpx import AsyncClient, transient
from carpool.resilience import Pipeline, RateLimit, Retry, Timeout

MINUTE, REQUESTS, TOKENS = 0.5, 30, 200_000
AT_ONCE, BATCH_TOKENS = 2, 20_000


def embedding(text):
    """A hash, in place of a model."""
    return list(zlib.crc32(text.encode()).to_bytes(4))


class Provider(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        now, tokens = time.monotonic(), sum(len(text.split()) for text in texts)
        recent = [cost for then, cost in self.server.served if then > now - MINUTE]
        status = 429 if len(recent) >= REQUESTS or sum(recent) + tokens > TOKENS else 200
        self.server.answers[status] += 1
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", str(MINUTE))
        else:
            self.server.served.append((now, tokens))
            self.send_header("Tokens-Used", str(tokens))
        self.end_headers()
        self.wfile.write(json.dumps([embedding(text) for text in texts]).encode())

    def log_message(self, *arguments):
        pass


def estimate(text):
    """Never too low. The provider counts its own way, and `actual_cost` gives the rest back."""
    return len(text) // 4 + 1


async def main(server):
    # The provider counts a request when it arrives, which may be in the next minute. So each limit
    # leaves room for the requests that are on their way.
    requests = RateLimit(REQUESTS - AT_ONCE, per=MINUTE, max_wait="1m", name="requests")
    tokens = RateLimit(
        TOKENS - AT_ONCE * BATCH_TOKENS,
        per=MINUTE,
        max_wait="1m",
        cost=lambda request: sum(map(estimate, json.loads(request.content))),
        actual_cost=lambda response: int(response.headers.get("Tokens-Used", 0)),
        name="tokens",
    )
    pipeline = Pipeline(Retry(on=transient, on_result=transient), requests, tokens, Timeout("30s"))
    url = f"http://127.0.0.1:{server.server_port}/embed"
    client = AsyncClient(pipeline, timeout=None, trust_env=False)

    async def embed_texts(texts):
        response = await client.post(url, json=texts)
        return response.raise_for_status().json()

    embed = Batcher(
        embed_texts, max_size=500, weight=estimate, max_weight=BATCH_TOKENS, max_concurrency=AT_ONCE
    )

    # Short texts run into the quota on requests, and long ones into that on tokens.
    texts = [f"ride {n} " + "shared " * (0 if n < 40_000 else 40) for n in range(50_000)]
    began = time.monotonic()
    async with client, embed:
        vectors = [vector async for vector in embed.map(texts)]

    print(f"{len(texts):,} texts in {time.monotonic() - began:.1f} s: {dict(server.answers)}")
    assert vectors == [embedding(text) for text in texts]
    assert server.answers.keys() == {200}


if __name__ == "__main__":
    with http.server.HTTPServer(("127.0.0.1", 0), Provider) as provider:
        provider.answers, provider.served = collections.Counter(), []
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        asyncio.run(main(provider))
        provider.shutdown()
