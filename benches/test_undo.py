"""What keeping the old values costs a migration on PostgreSQL, and how quick its undo is."""

import pytest

from benches import backfills, databases
from benches.processes import in_new_process
from carpool.migrations import Migrations
from tests.servers.postgres import postgres as postgres_server

ROWS = 200_000
REVERSIBLE = {"reversible": True}
PLAIN, UNDO = "a plain run", "its undo"


@pytest.fixture
def postgres():
    with postgres_server() as server:
        yield databases.Postgres(server.url())


def start_afresh(postgres, rows):
    postgres.run("DROP TABLE IF EXISTS carpool_undo, carpool_undo_totals")
    postgres.create("items", databases.item_rows(rows))


def test_time(bench, postgres):
    def setup(name):
        start_afresh(postgres, ROWS)
        if name == UNDO:
            backfills.migrate(postgres.url, define=REVERSIBLE)
        return name

    contenders = {
        "carpool": lambda _: backfills.migrate(postgres.url, define=REVERSIBLE),
        PLAIN: lambda _: backfills.migrate(postgres.url),
        UNDO: lambda _: Migrations(postgres.url).undo_sync("m"),
    }
    for workload, names in {"reversible": ["carpool", PLAIN], "its undo": [UNDO, PLAIN]}.items():
        bench.race(
            "Undo",
            f"PostgreSQL, a patch per row, {workload}",
            {name: contenders[name] for name in names},
            setup=setup,
            check=lambda _, name: postgres.count("items", n=int(name != UNDO)) == ROWS,
            per=(ROWS, "row"),
            target=1 / 1.5,
            clock="wall",
            rounds=5,
            warmup=0,
        )


def test_memory(bench, postgres):
    peaks = {}
    for name, define in {"plain": None, "reversible": REVERSIBLE}.items():
        start_afresh(postgres, 5 * ROWS)
        measure = backfills.seconds_and_peak_megabytes
        _, peaks[name] = in_new_process(measure, postgres.url, "items", define)
    met = peaks["reversible"] < 1.1 * peaks["plain"]
    bench.figures("Undo memory", "peak MB on a million rows", peaks, target="within 10%", met=met)
