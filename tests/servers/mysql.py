"""MySQL and MariaDB, and a replica of either."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pymysql
from pymysql.constants import CLIENT

from tests.servers import free_port, missing, wait_until

# For tests that do not crash the machine: a commit still survives `stop`, which kills the process.
QUICK = {"innodb_flush_log_at_trx_commit": 2, "innodb_doublewrite": "OFF", "sync_binlog": 0}
_AS_USER = ["--user=root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []


class _Cursor(pymysql.cursors.Cursor):
    def fetchall(self):
        return list(super().fetchall())


class Connection(pymysql.Connection):
    """With `execute`, as the connections of sqlite3 and psycopg have."""

    def execute(self, statement, params=None):
        cursor = self.cursor(_Cursor)
        cursor.execute(statement, params)
        while cursor.description is None and cursor.nextset():
            pass
        return cursor


@functools.cache
def _find(name, *, is_mariadb):
    """MariaDB installs a `mysqld` too, so only its version tells them apart."""
    for folder in *os.get_exec_path(), "/usr/sbin":
        if program := shutil.which(name, path=folder):
            version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
            if version and ("MariaDB" in version) == is_mariadb:
                return program
    return None


class Server:
    """`scheme` is "mysql" or "mariadb". The user `root` needs no password."""

    def __init__(self, scheme, program, folder, settings):
        self.scheme, self.folder, self.port = scheme, folder, free_port()
        self.socket, self._log = folder / "socket", folder / "log"
        self._program, self._process = program, None
        own = {
            "datadir": folder / "data",
            "tmpdir": folder,
            "log_error": self._log,
            "bind_address": "127.0.0.1",
            "port": self.port,
            "socket": self.socket,
            "server_id": self.port,
            "log_bin": "binlog",
            "relay_log": "relay",
            "binlog_format": "ROW",
            "character_set_server": "utf8mb4",
            "performance_schema": "OFF",
        }
        if scheme == "mysql":
            own |= {"mysqlx": "OFF", "auto_generate_certs": "OFF"}
        self._options = [f"--{name}={value}" for name, value in (own | settings).items()]

    def url(self, database="mysql", *, port=None):
        return f"{self.scheme}://root@127.0.0.1:{port or self.port}/{database}"

    def connect(self, database=None, **options):
        """A new connection in autocommit mode, which takes several statements at once."""
        own = {"user": "root", "autocommit": True, "ssl_disabled": True}
        own |= {"client_flag": CLIENT.MULTI_STATEMENTS | CLIENT.FOUND_ROWS}
        return Connection(host="127.0.0.1", port=self.port, database=database, **own | options)

    def sql(self, statement, params=None):
        with self.connect() as connection:
            return connection.execute(statement, params).fetchall()

    def version(self):
        return tuple(map(int, re.findall(r"\d+", self.sql("SELECT version()")[0][0])[:3]))

    @contextlib.contextmanager
    def set_globally(self, **settings):
        """For the connections that are opened meanwhile."""
        assignments = "SET " + ", ".join(f"GLOBAL {name} = %s" for name in settings)
        with self.connect() as connection:
            names = ", ".join(f"@@GLOBAL.{name}" for name in settings)
            before = connection.execute(f"SELECT {names}").fetchone()
            connection.execute(assignments, [*settings.values()])
            try:
                yield
            finally:
                connection.execute(assignments, before)

    def _initialize(self):
        if self.scheme == "mysql":
            command = [self._program, "--no-defaults", "--initialize-insecure", *self._options]
        else:
            command = [shutil.which("mariadb-install-db"), "--no-defaults", "--skip-test-db"]
            command += ["--auth-root-authentication-method=normal", "--skip-name-resolve"]
            command += [f"--datadir={self.folder / 'data'}", f"--tmpdir={self.folder}"]
        done = subprocess.run([*command, *_AS_USER], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr + self._logged()

    def _logged(self):
        return self._log.read_text(errors="replace")[-4000:] if self._log.exists() else ""

    def _is_up(self):
        assert self._process.poll() is None, self._logged()
        with contextlib.suppress(pymysql.OperationalError), self.connect():
            return True

    def start(self):
        if self._process is None:
            self._initialize()
        command = [self._program, "--no-defaults", *self._options, *_AS_USER]
        self._process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_until(self._is_up, self.scheme, seconds=180)

    def stop(self):
        """Without a checkpoint, like a crash."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def restart(self):
        self.stop()
        self.start()

    def follow(self, primary, port=None):
        """Replicate whatever `primary` does from now on."""
        file, position, *_ = primary.sql("SHOW BINARY LOGS")[-1]
        word = "SOURCE" if self.scheme == "mysql" and self.version() >= (8, 0, 23) else "MASTER"
        change = "CHANGE REPLICATION SOURCE" if word == "SOURCE" else "CHANGE MASTER"
        self.sql(
            f"{change} TO {word}_HOST = '127.0.0.1', {word}_PORT = %s, {word}_USER = 'root', "
            f"{word}_SSL = 0, {word}_LOG_FILE = %s, {word}_LOG_POS = %s; START REPLICA",
            [port or primary.port, file, position],
        )

    def seconds_behind(self):
        """None if replication has stopped."""
        with self.connect() as connection:
            cursor = connection.execute("SHOW REPLICA STATUS")
            status = zip(cursor.description, cursor.fetchone(), strict=True)
            return next(value for (name, *_), value in status if name.startswith("Seconds_Behind"))


@contextlib.contextmanager
def _running(scheme, program, settings):
    with tempfile.TemporaryDirectory(prefix=f"carpool-{scheme}-") as folder:
        server = Server(scheme, program, Path(folder), settings)
        try:
            server.start()
            yield server
        finally:
            server.stop()


def mysql(**settings):
    """A context manager: a new MySQL server with these settings."""
    program = _find("mysqld", is_mariadb=False)
    if program is None:
        missing("MySQL", "micromamba install -c conda-forge mysql-server, or put mysqld on PATH")
    return _running("mysql", program, settings)


def mariadb(**settings):
    """A context manager: a new MariaDB server with these settings."""
    program = _find("mariadbd", is_mariadb=True)
    if program is None:
        missing("MariaDB", "apt-get install mariadb-server, or put mariadbd on PATH")
    return _running("mariadb", program, settings)
