"""An HTTP server that answers as each path tells it to, and serves as a proxy too."""

import collections
import contextlib
import http.server
import selectors
import socket
import threading
import urllib.parse


class Scripted(http.server.BaseHTTPRequestHandler):
    """The path lists its answers in turn, and the last repeats. "429-2" has a Retry-After."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        bodies = self.server.bodies[self.path]
        bodies.append(self.read_body())
        self.server.headers.append(self.headers)
        answers = urllib.parse.urlsplit(self.path).path.split("/")[1:]
        status, _, hint = answers[min(len(bodies), len(answers)) - 1].partition("-")
        self.close_connection = status in ("drop", "hang", "cut", "endless")
        if status == "hang":
            self.rfile.read()
        if status in ("drop", "hang"):
            return
        if status == "late":
            self.server.go_on.wait()
        self.send_response(int(status) if status.isdigit() else 200)
        if status == "slowheaders":
            self.flush_headers()
            self.trickle(b"X: y\r\n")
        if hint:
            self.send_header(
                *(("Location", f"/{hint}") if status == "303" else ("Retry-After", hint))
            )
        self.send_header("Set-Cookie", "seen=1")
        if status != "endless":
            self.send_header("Content-Length", "4")
        self.end_headers()
        if status == "endless":
            self.trickle(b"x")
        if status == "latebody":
            self.server.go_on.wait()
        self.wfile.write(b"bo" if status == "cut" else b"body")

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def do_CONNECT(self):
        self.server.bodies[self.path].append(b"")
        self.close_connection = True
        port = int(self.path.rpartition(":")[2])
        with (
            socket.create_connection(("127.0.0.1", port)) as far,
            selectors.DefaultSelector() as ends,
        ):
            self.send_response(200)
            self.end_headers()
            ends.register(far, selectors.EVENT_READ, self.connection)
            ends.register(self.connection, selectors.EVENT_READ, far)
            while True:
                for end, _ in ends.select():
                    if not (data := end.fileobj.recv(65536)):
                        return
                    end.data.sendall(data)

    def trickle(self, piece):
        while not self.server.go_on.wait(0.02):
            self.wfile.write(piece)

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        return body + self.rfile.readline().strip()

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        pass


@contextlib.contextmanager
def scripted(tls=None):
    with Server(("127.0.0.1", 0), Scripted) as server:
        if tls is not None:
            server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        server.bodies, server.headers = collections.defaultdict(list), []
        server.go_on = threading.Event()
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.go_on.set()
            server.shutdown()
