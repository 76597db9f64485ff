"""Wrote the fixtures here. It must be run with carpool at commit 183b2c0, which writes format 1:

python -m tests.migrations.format_1.write
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.migrations import backends, dumps
from tests.migrations.format_1 import scenarios
from tests.migrations.helpers import stop_after
from tests.servers.mongodb import mongodb
from tests.servers.postgres import postgres

_LABEL_ORDERS = {"sqlite": "COLLATE NOCASE DESC", "postgres": 'COLLATE "C" DESC NULLS FIRST'}


def half_run(db, store):
    for table in scenarios.TABLES:
        db.items(scenarios.ROWS, table, rank=lambda key: key % 3, label=lambda key: "aBcD"[key % 4])
    db.index("ranged", "by_rank", "rank")
    if (label_order := _LABEL_ORDERS.get(store)) is None:
        db.index("collated", "by_label", "-label")
    else:
        db.sql(f"CREATE INDEX by_label ON collated (label {label_order}, rank)")
    migrations = scenarios.define(db, mended=False)
    migrations.run_sync("finished", "failed", fixed_batch_size=5, check=False)
    for name in "ranged", "collated", "updated", "remote":
        migrations.run_sync(name, fixed_batch_size=5, **stop_after(4))
    if store != "sqlite":
        with ThreadPoolExecutor(3) as threads:
            options = {"shards": 3, "executor": threads, "pause": "1h"}
            migrations.run_sync("sharded", fixed_batch_size=5, **options, **stop_after(3))
    return migrations


def databases():
    with tempfile.TemporaryDirectory() as folder:
        yield backends.Sqlite(Path(folder, "app.db")), "sqlite"
    with postgres() as server:
        yield backends.Postgres(server), "postgres"
    with mongodb() as server, server.client() as client:
        yield backends.Mongo(server, client), "mongo"


if __name__ == "__main__":
    for db, store in databases():
        dumps.write_fixture(db, store, Path(__file__).parent, half_run(db, store))
