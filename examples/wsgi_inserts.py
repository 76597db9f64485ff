"""A threaded WSGI app whose requests share transactions through a ThreadBatcher."""

import concurrent.futures
import contextlib
import http.client
import socketserver
import sqlite3
import tempfile
import threading
from pathlib import Path
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from carpool import ThreadBatcher

REQUESTS = 200


def make_app(events):
    def app(environ, start_response):
        name = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])).decode()
        try:
            events.load(name, timeout="30s")  # Returns once the row is committed.
        except sqlite3.IntegrityError:
            start_response("409 Conflict", [])
        else:
            start_response("201 Created", [])
        return []

    return app


class Server(socketserver.ThreadingMixIn, WSGIServer):
    request_queue_size = 64


class QuietHandler(WSGIRequestHandler):
    def log_message(self, *arguments):
        pass


def post(server, name):
    with contextlib.closing(http.client.HTTPConnection(*server.server_address)) as connection:
        connection.request("POST", "/events", name)
        return connection.getresponse().status


def main(db):
    db.execute("CREATE TABLE events (name TEXT PRIMARY KEY)")

    def insert(names):
        with db:
            db.executemany("INSERT INTO events VALUES (?)", [(name,) for name in names])

    # A duplicate fails its transaction. Splitting finds it, so that only its request is refused.
    events = ThreadBatcher(insert, max_wait="20ms", results=False, split_on=sqlite3.IntegrityError)
    with events, make_server("127.0.0.1", 0, make_app(events), Server, QuietHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        names = [f"event {number}" for number in range(REQUESTS)] + ["event 7"]
        with concurrent.futures.ThreadPoolExecutor(32) as clients:
            statuses = list(clients.map(lambda name: post(server, name), names))
        server.shutdown()

    (rows,) = db.execute("SELECT count(*) FROM events").fetchone()
    print(f"{len(names)} requests, {events.stats().batches} batches, {rows} rows")
    assert (rows, statuses.count(201), statuses.count(409)) == (REQUESTS, REQUESTS, 1)
    assert events.stats().batches < len(names)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # Only the batcher's one thread uses the connection while the server is up.
        connection = sqlite3.connect(Path(folder, "events.db"), check_same_thread=False)
        with contextlib.closing(connection):
            main(connection)
