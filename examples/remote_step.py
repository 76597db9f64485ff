"""Migrates skewed documents in an HTTP service that limits what one request may touch.

The service runs its own transactions, so this is a `step`. A SQLite file keeps the progress.
"""

import asyncio
import contextlib
import http.client
import http.server
import json
import random
import tempfile
import threading
from pathlib import Path

from carpool import Signal
from carpool.migrations import LimitExceededError, Migrations, Progress

LIMITS = {"bytes": 1_000_000, "documents": 2_000}


class Service(http.server.BaseHTTPRequestHandler):
    """Upgrades `count` documents from `start` on: all of them, or with a 413 none."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        page = self.server.documents[asked["start"] : asked["start"] + asked["count"]]
        usage = {"bytes": sum(len(document["body"]) for document in page), "documents": len(page)}
        crossed = [metric for metric, limit in LIMITS.items() if usage[metric] > limit]
        if not crossed:
            for document in page:
                document["version"] = 2  # Harmless to repeat, as a step has to be.
        self.send_response(413 if crossed else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"crossed": crossed, "usage": usage}).encode())

    def log_message(self, *arguments):
        pass


def post(address, body):
    with contextlib.closing(http.client.HTTPConnection(*address)) as connection:
        connection.request("POST", "/upgrade", json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)


def main(service, state):
    migrations = Migrations(state)

    @migrations.step("upgrade_documents", limits=LIMITS | {"time": "5s"})
    async def upgrade(cursor, size):
        start = cursor or 0
        body = {"start": start, "count": size}
        status, answer = await asyncio.to_thread(post, service.server_address, body)
        if status == 413:
            raise LimitExceededError(answer["crossed"][0])
        count = answer["usage"]["documents"]
        return Progress(start + count, count, done=count < size, usage=answer["usage"])

    # Stop after the first batch, as a deploy might. The next run resumes.
    stop = Signal()
    (first,) = migrations.run_sync(signal=stop, on_batch=lambda _: stop.abort(), check=False)
    assert (first.state, first.processed) == ("cancelled", 100)
    (status,) = migrations.run_sync()

    history = migrations.history_sync(upgrade)
    print(f"{status.processed:,} documents in {status.batches} requests, {status.retries} refused")
    print("sizes:", *history["size"])
    assert all(document["version"] == 2 for document in service.documents)
    assert status.processed == len(service.documents)
    assert status.retries > 0
    assert history["size"].min() < 100 < history["size"][-1]


if __name__ == "__main__":
    chance = random.Random(0)
    sizes = [round(chance.lognormvariate(6, 1)) for _ in range(20_000)]
    sizes[8_000:8_200] = [50_000] * 200
    with (
        http.server.HTTPServer(("127.0.0.1", 0), Service) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        server.documents = [{"version": 1, "body": "x" * size} for size in sizes]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        Path(folder, "progress.db").touch()
        main(server, Path(folder, "progress.db"))
        server.shutdown()
