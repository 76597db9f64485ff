"""Redis, which keeps nothing on disk."""

import contextlib
import shutil
import socket
import subprocess
import tempfile

from tests.servers import free_port, missing, wait_until


class Redis:
    def __init__(self, program, folder, options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._command = [
            *(program, "--bind", "127.0.0.1", "--port", str(self.port)),
            *("--dir", folder, "--save", "", *options),
        ]
        self.process = None

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._answers, "redis-server")

    def _answers(self):
        assert self.process.poll() is None, "redis-server did not start"
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as c:
            c.sendall(b"PING\r\n")
            return c.recv(5) == b"+PONG"
        return False

    def stop(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def redis(*options):
    """A new server, with no password."""
    program = shutil.which("redis-server")
    if program is None:
        missing("Redis", "apt-get install redis-server, or put redis-server on PATH")
    with tempfile.TemporaryDirectory(prefix="carpool-redis-") as folder:
        server = Redis(program, folder, options)
        try:
            server.start()
            yield server
        finally:
            server.stop()
