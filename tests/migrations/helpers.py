"""Migrations and hooks that many tests share."""

import contextlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from carpool import Signal
from carpool.migrations import Limits, MigrationFailedError, Migrations

# A time limit that no batch reaches, however busy the machine is.
AMPLE = "30s"

# For a test of the engine's own logic, which asks nothing of a store that other tests do not.
logic = pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
logic_on_a_server = pytest.mark.parametrize("server_db", ["postgres"], indirect=True)


def increment(ctx, row):
    """Not idempotent, so a row that is handled twice or never shows it."""
    return {"n": row["n"] + 1}


def unhurried(url, **options):
    """`Migrations` whose batches do not depend on speed, unless `limits` says otherwise."""
    return Migrations(url, **{"limits": Limits(time=AMPLE, lock_time=None)} | options)


def counting(url, **options):
    """One migration, "m", that increments every row of "items"."""
    migrations = unhurried(url, **options)
    migrations.define("m", "items")(increment)
    return migrations


def stop_after(batches):
    """Arguments for `run` that cancel it after this many batches in all."""
    signal = Signal()

    def on_batch(status):
        if status.batches >= batches:
            signal.abort()

    return {"signal": signal, "on_batch": on_batch, "check": False}


def failure(migrations, *names, match=None, **options):
    with pytest.raises(MigrationFailedError, match=match) as caught:
        migrations.run_sync(*names, **options)
    return caught.value


def losing_commits(db, monkeypatch, *, landed):
    """Cut the connection at every third commit, just before it or just after it has `landed`."""
    store = type(Migrations(db.url)._address(None).store())
    commit, calls = store.commit, itertools.count()

    async def unlucky(self):
        if next(calls) % 3:
            return await commit(self)
        if landed:
            await commit(self)
        db.kill_connections()
        # The error that the store really gives, as if it had come instead of the commit's reply.
        await (self.load("migrations") if landed else commit(self))

    monkeypatch.setattr(store, "commit", unlucky)


@contextlib.contextmanager
def runner_process(url, *arguments, **environment):
    """`script.py` with a short lease, once it has committed a batch. Killed on leaving."""
    command = [sys.executable, "-m", "tests.migrations.script", url, *map(str, arguments)]
    environment = os.environ | {"LEASE_SECONDS": "1"} | environment
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, env=environment, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline(), "the runner ended without a batch"
            yield process
        finally:
            process.kill()
