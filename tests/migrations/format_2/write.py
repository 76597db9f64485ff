"""Wrote the fixtures here. It must be run with a release of carpool that writes format 2:

python -m tests.migrations.format_2.write
"""

from pathlib import Path
from unittest import mock

from tests.migrations import backends, dumps
from tests.migrations.format_1 import write
from tests.migrations.format_2 import scenarios
from tests.migrations.helpers import stop_after
from tests.servers.mysql import mysql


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
    return migrations


def databases():
    yield from write.databases()
    with mysql() as server:
        yield backends.Mysql(server), "mysql"


if __name__ == "__main__":
    with mock.patch("socket.gethostname", return_value="deploy"):
        for db, store in databases():
            dumps.write_fixture(db, store, Path(__file__).parent, half_run(db, store))
