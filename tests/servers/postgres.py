"""PostgreSQL and PgBouncer."""

import contextlib
import glob
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.servers import free_port, missing, wait_until

# Both refuse to run as root.
_AS_USER = {"user": "postgres"} if hasattr(os, "geteuid") and os.geteuid() == 0 else {}


def _find(program, *folders):
    return shutil.which(program, path=os.pathsep.join([os.environ["PATH"], *folders]))


@contextlib.contextmanager
def _scratch():
    with tempfile.TemporaryDirectory(prefix="carpool-postgres-") as folder:
        if _AS_USER:
            shutil.chown(folder, **_AS_USER)
        yield Path(folder)


class Postgres:
    def __init__(self, programs, folder):
        self._programs, self._folder = programs, folder
        self.port = free_port()

    def url(self, database="postgres", *, port=None):
        return f"postgresql://postgres@127.0.0.1:{port or self.port}/{database}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", self._folder / "data", *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **_AS_USER)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        self._run("pg_ctl", "-w", "-l", self._folder / "log", "start")

    def stop(self):
        """Without a checkpoint, like a crash."""
        self._run("pg_ctl", "-w", "-m", "immediate", "stop")

    def restart(self):
        self.stop()
        self.start()


@contextlib.contextmanager
def postgres(**settings):
    """A new server with these settings. The user `postgres` needs no password."""
    initdb = _find("initdb", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True))
    if initdb is None:
        missing("PostgreSQL", "apt-get install postgresql, or put its initdb on PATH")
    with _scratch() as folder:
        server = Postgres(Path(initdb).resolve().parent, folder)
        server._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        own = {"listen_addresses": "127.0.0.1", "port": server.port, "unix_socket_directories": ""}
        with (folder / "data" / "postgresql.conf").open("a") as conf:
            conf.writelines(f"{name} = '{value}'\n" for name, value in (own | settings).items())
        server.start()
        try:
            yield server
        finally:
            server.stop()


@contextlib.contextmanager
def pgbouncer(server):
    """The port of a pooler in transaction mode, which rotates over its server connections."""
    program = _find("pgbouncer", "/usr/sbin")
    if program is None:
        missing("PgBouncer", "apt-get install pgbouncer")
    port = free_port()

    def is_up():
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(server.url(port=port)):
            return True

    with _scratch() as folder:
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\nmin_pool_size = 3\n"
        )
        with subprocess.Popen([program, "-q", "pgbouncer.ini"], cwd=folder, **_AS_USER) as process:
            try:
                wait_until(is_up, "PgBouncer")
                yield port
            finally:
                process.kill()
