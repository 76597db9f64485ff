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
        self.programs, self._folder = programs, folder
        self.port = free_port()

    def url(self, database="postgres", *, port=None):
        return f"postgresql://postgres@127.0.0.1:{port or self.port}/{database}"

    def run(self, program, *arguments):
        command = [self.programs / program, "-D", self._folder / "data", *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **_AS_USER)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        self.run("pg_ctl", "-w", "-l", self._folder / "log", "start")

    def stop(self):
        """Without a checkpoint, like a crash."""
        self.run("pg_ctl", "-w", "-m", "immediate", "stop")

    def restart(self):
        self.stop()
        self.start()

    def require_password(self, role):
        hba = self._folder / "data" / "pg_hba.conf"
        hba.write_text(f"host all {role} 127.0.0.1/32 md5\n{hba.read_text()}")
        self.run("pg_ctl", "reload")

    @contextlib.contextmanager
    def running(self, settings):
        own = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        with (self._folder / "data" / "postgresql.conf").open("a") as conf:
            conf.writelines(f"{name} = '{value}'\n" for name, value in (own | settings).items())
        self.start()
        try:
            yield self
        finally:
            self.stop()


@contextlib.contextmanager
def _new(programs, settings):
    with _scratch() as folder:
        server = Postgres(programs, folder)
        server.run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        with server.running(settings):
            yield server


def postgres(**settings):
    """A new server with these settings. The user `postgres` needs no password."""
    initdb = _find("initdb", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True))
    if initdb is None:
        missing("PostgreSQL", "apt-get install postgresql, or put its initdb on PATH")
    return _new(Path(initdb).resolve().parent, settings)


def postgres_18(**settings):
    if not (programs := os.environ.get("CARPOOL_POSTGRES_18")):
        missing("PostgreSQL 18", "set CARPOOL_POSTGRES_18 to the folder of its initdb")
    return _new(Path(programs), settings)


@contextlib.contextmanager
def standby(primary, **settings):
    """A streaming replica of `primary`."""
    with _scratch() as folder:
        server = Postgres(primary.programs, folder)
        server.run("pg_basebackup", "-d", primary.url(), "-R", "-N", "-c", "fast")
        with server.running(settings):
            yield server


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
