"""MongoDB, as a replica set of one."""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import pymongo

from tests.servers import free_port, missing, wait_until


class MongoDB:
    def __init__(self, program, folder, replica_set, arguments):
        self.port, self._replica_set, self._log = free_port(), replica_set, folder / "log"
        self._command = [
            *(program, "--dbpath", folder, "--logpath", self._log, "--logappend"),
            *("--bind_ip", "127.0.0.1", "--port", str(self.port), "--nounixsocket"),
            *("--setParameter", "enableTestCommands=1"),
            *("--setParameter", "diagnosticDataCollectionEnabled=false"),
            # On a busy machine the default, 5 ms, fails a transaction that conflicts with nothing.
            *("--setParameter", "maxTransactionLockRequestTimeoutMillis=250"),
            *(("--replSet", "rs0") if replica_set else ()),
            *arguments,
        ]
        self._process = None

    def url(self, database="test"):
        return f"mongodb://127.0.0.1:{self.port}/{database}"

    def client(self, **options):
        return pymongo.MongoClient(self.url(), directConnection=True, **options)

    def start(self):
        is_new = self._process is None
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        with self.client(serverSelectionTimeoutMS=500) as client:

            def hello():
                assert self._process.poll() is None, self._log.read_text()[-4000:]
                with contextlib.suppress(pymongo.errors.ConnectionFailure):
                    return client.admin.command("hello")
                return {}

            wait_until(hello, "mongod")
            if is_new and self._replica_set:
                member = {"_id": 0, "host": f"127.0.0.1:{self.port}"}
                client.admin.command("replSetInitiate", {"_id": "rs0", "members": [member]})
            if self._replica_set:
                wait_until(lambda: hello().get("isWritablePrimary"), "a primary")

    def stop(self):
        """Without a checkpoint, like a crash."""
        self._process.kill()
        self._process.wait()


@contextlib.contextmanager
def mongodb(*arguments, replica_set=True):
    """A new server, given these arguments too. It needs no password, and allows fail points."""
    program = shutil.which("mongod")
    if program is None:
        missing("MongoDB", "micromamba install -c conda-forge mongodb, or put mongod on PATH")
    with tempfile.TemporaryDirectory(prefix="carpool-mongodb-") as folder:
        server = MongoDB(program, Path(folder), replica_set, arguments)
        try:
            server.start()
            yield server
        finally:
            server.stop()
