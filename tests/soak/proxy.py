"""A loopback proxy that cuts connections, at once or around a commit."""

import contextlib
import re
import socket
import threading
import time

_COMMIT = re.compile(rb"COMMIT(?!TED)|commitTransaction")
# Long enough for a runner to reconnect and read its checkpoint first.
_LATE_BY = 0.15


def _hang_up(*ends):
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


class Proxy:
    """Passes what it gets on `port` to a server on `server_port`."""

    def __init__(self, server_port):
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._clients = set()
        self._trap = []  # at most one, which the first commit pops
        _in_thread(self._accept)

    def close(self):
        _hang_up(self._listener)
        self._listener.close()
        self.cut()

    def cut(self):
        """Cut every connection. Returns whether there was any."""
        clients = list(self._clients)
        _hang_up(*clients)
        return bool(clients)

    def cut_at_commit(self, how, seconds):
        """Cut the next connection to commit. Returns whether one did within `seconds`.

        The commit is "lost" on its way, or "unanswered", or arrives "late", after the cut.
        """
        sprung = threading.Event()
        self._trap.append((how, sprung))
        sprung.wait(seconds)
        try:
            self._trap.pop()
        except IndexError:
            return True
        return False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                _in_thread(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with (
            client,
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self._server_port)) as server,
        ):
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            muted = threading.Event()
            answers = _in_thread(self._pass_answers, server, client, muted)
            self._clients.add(client)
            try:
                self._pass_requests(client, server, muted, answers)
            finally:
                self._clients.discard(client)
                _hang_up(client, server)
                answers.join()

    def _pass_answers(self, server, client, muted):
        with contextlib.suppress(OSError):
            while (answer := server.recv(1 << 16)) and not muted.is_set():
                client.sendall(answer)
        _hang_up(client)

    def _pass_requests(self, client, server, muted, answers):
        while request := client.recv(1 << 16):
            if not (self._trap and _COMMIT.search(request) and (how := self._spring())):
                server.sendall(request)
                continue
            muted.set()
            if how == "late":
                _hang_up(client)
                time.sleep(_LATE_BY)
            if how != "lost":
                server.sendall(request)
                answers.join(5)
            return

    def _spring(self):
        with contextlib.suppress(IndexError):
            how, sprung = self._trap.pop()
            sprung.set()
            return how
