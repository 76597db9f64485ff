"""Wrote the fixtures here. It must be run with carpool at commit 183b2c0, which writes format 1:

python -m tests.migrations.format_1.write
"""

import dataclasses
import json
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bson import json_util

from tests.migrations import backends
from tests.migrations.format_1 import scenarios
from tests.migrations.helpers import stop_after
from tests.servers.mongodb import mongodb
from tests.servers.postgres import postgres

HERE = Path(__file__).parent


def half_run(db, store, label_order):
    for table in scenarios.TABLES:
        db.items(scenarios.ROWS, table, rank=lambda key: key % 3, label=lambda key: "aBcD"[key % 4])
    db.index("ranged", "by_rank", "rank")
    if label_order is None:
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
    reported = {
        status.name: dataclasses.asdict(status)
        | {"history": migrations.history_sync(status.name)["rows"].tolist()}
        for status in migrations.status_sync()
    }
    (HERE / f"{store}.status.json").write_text(json.dumps(reported, indent=1, default=str) + "\n")


def main():
    with tempfile.TemporaryDirectory() as folder:
        db = backends.Sqlite(Path(folder, "app.db"))
        half_run(db, "sqlite", "COLLATE NOCASE DESC")
        with db.connect() as connection:
            (HERE / "sqlite.sql").write_text("\n".join(connection.iterdump()) + "\n")

    with postgres() as server:
        db = backends.Postgres(server)
        half_run(db, "postgres", 'COLLATE "C" DESC NULLS FIRST')
        command = ["pg_dump", "--no-owner", "--rows-per-insert=100", db.url]
        lines = subprocess.check_output(command, text=True).splitlines(keepends=True)
        kept = [line for line in lines if line.strip() and not line.startswith(("--", "\\"))]
        (HERE / "postgres.sql").write_text("".join(kept))

    with mongodb() as server, server.client() as client:
        db = backends.Mongo(server, client)
        half_run(db, "mongo", None)
        dump = {
            name: {"indexes": db.database[name].index_information(), "documents": db.rows(name)}
            for name in sorted(db.tables())
        }
        text = json_util.dumps(dump, json_options=json_util.CANONICAL_JSON_OPTIONS)
        (HERE / "mongo.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
