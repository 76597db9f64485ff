"""A long series from the command line, and the memory of a dry run of every batch."""

import contextlib
import io
import resource
import sys

import numpy as np
import pytest

from benches.databases import Postgres, document_rows, item_rows
from benches.processes import in_new_process
from carpool.cli import execute
from carpool.migrations import Migrations
from tests.servers.postgres import postgres


@pytest.fixture(scope="module")
def db():
    with postgres() as server:
        yield Postgres(server.url())


def series(db, count):
    migrations = Migrations(db.url)
    for number in range(count):
        migrations.update(f"m{number}", "items", set="n = n + 1")
    return migrations


def finish(db, count):
    """One real run, and copies of its state."""
    series(db, 1).run_sync()
    for table in "migrations", "checkpoints", "runs", "controls":
        db.run(
            f"INSERT INTO carpool_{table} SELECT (jsonb_populate_record(t, "
            f"jsonb_build_object('name', 'm' || n))).* FROM carpool_{table} AS t, "
            f"generate_series(1, {count - 1}) AS n"
        )
    db.run("ANALYZE")


def from_the_command_line(migrations):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert execute(["run"], migrations=[migrations]) == 0
    return out.getvalue().count("already done")


def test_finished_migrations(bench, db):
    db.create("items", item_rows(1))
    finish(db, 1000)
    few, many = series(db, 250), series(db, 1000)
    bench.race(
        "A long series",
        "1,000 finished migrations, on PostgreSQL",
        {
            "carpool run": lambda: from_the_command_line(many),
            "run_sync": lambda: len(many.run_sync()),
            "carpool run, 250 four times": lambda: sum(map(from_the_command_line, [few] * 4)),
        },
        check=lambda count: count == 1000,
        per=(1000, "migration"),
        target={"run_sync": 0.7, "carpool run, 250 four times": 0.7},
        clock="wall",
        rounds=3,
        warmup=0,
    )


def peak_megabytes(url, dry_run):
    migrations = Migrations(url)
    migrations.define("rewrite", "documents")(lambda ctx, row: {"body": row["body"][::-1]})
    assert migrations.run_sync(dry_run=dry_run)[0].changed == 1500
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def test_the_memory_of_a_dry_run(bench, db):
    db.create("documents", document_rows(np.full(1500, 400_000)))
    dry, real = (in_new_process(peak_megabytes, db.url, each) for each in ("all", False))
    bench.figures(
        "Dry run memory",
        "peak MB, rewriting 1,500 rows of 400 KB",
        {'dry_run="all"': round(dry), "real run": round(real)},
        target="within 100",
        met=dry < real + 100,
    )
