"""Wrote the fixtures here. It must be run with carpool at commit 9131c3f, which writes format 2:

python -m tests.migrations.format_2.write
"""

import multiprocessing
import os
import time
from pathlib import Path
from unittest import mock

from tests.migrations import backends, dumps
from tests.migrations.format_1 import write
from tests.migrations.format_2 import scenarios
from tests.migrations.helpers import stop_after
from tests.servers.mysql import mariadb, mysql


def half_run(db, store):
    write.half_run(db, store)
    for table in scenarios.TABLES:
        db.items(scenarios.ROWS, table)
    migrations = scenarios.define(db, mended=False)
    migrations.run_sync("partial", fixed_batch_size=10, check=False)
    migrations.run_sync("accepted", accept_skipped=True)
    migrations.run_sync("purged", fixed_batch_size=10, **stop_after(2))
    # Stopped half-way through its second pass, which has found the row that old code undid.
    migrations.run_sync("verifying", fixed_batch_size=20, **stop_after(1))
    db.add("verifying", "n", -1, **{db.key: 3})
    migrations.run_sync("verifying", fixed_batch_size=20, **stop_after(3))
    runner = multiprocessing.get_context("fork").Process(target=die_paused, args=[migrations])
    runner.start()
    runner.join()
    while migrations.status_sync("paused")[0].runner:
        time.sleep(0.5)
    return migrations


def die_paused(migrations):
    def on_batch(status):
        migrations.pause_sync("paused")
        os._exit(0)

    migrations.run_sync("paused", fixed_batch_size=10, on_batch=on_batch)


def databases():
    yield from write.databases()
    with mysql() as server:
        yield backends.Mysql(server), "mysql"
    with mariadb() as server:
        yield backends.Mysql(server), "mariadb"


if __name__ == "__main__":
    with mock.patch("socket.gethostname", return_value="deploy"):
        for db, store in databases():
            dumps.write_fixture(db, store, Path(__file__).parent, half_run(db, store))
