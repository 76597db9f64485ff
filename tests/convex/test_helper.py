"""carpool.ts: its types, who may call it, and `ranges`."""

import subprocess

import pytest

from tests.convex.deployments import HERE, NAME
from tests.migrations.helpers import failure, stop_after

RANGED = "ranged:openJobs"


def test_it_passes_the_type_check(convex_server):
    tsc = HERE / "node_modules/typescript/bin/tsc"
    done = subprocess.run(
        ["node", tsc, "--project", convex_server.project / "convex"], capture_output=True, text=True
    )

    assert (done.returncode, done.stdout) == (0, "")


def test_every_function_is_internal(deployment):
    is_internal = dict(deployment.seed(1).control("functions", module="carpool"))
    answer = deployment.post("carpool:batch", key=None, name=NAME, batchSize=1, dryRun=False)

    assert is_internal == dict.fromkeys(is_internal, True)
    assert {"run", "status", "cancel", "work", "batch"} <= is_internal.keys()
    assert "Could not find public function" in answer["errorMessage"]
    assert deployment.visits() == {0: 1}


def seed_ranges(deployment):
    """In another order than that of the ranges, of which the second, `paused`, is empty."""
    return deployment.seed(7, status="pending").seed(4, status="finished").seed(6, status="running")


IN_ORDER = ["running"] * 6 + ["pending"] * 7


@pytest.mark.parametrize("size", [1, 3, 6, 100])
def test_ranges_are_finished_in_order(deployment, database, size):
    migrations = seed_ranges(deployment).migrations(database, RANGED)

    (status,) = migrations.run_sync(fixed_batch_size=size)

    assert (status.state, status.processed) == ("done", 13)
    assert deployment.call("testing:visitOrder") == IN_ORDER
    assert deployment.visits() == {1: 13, 0: 4}


@pytest.mark.parametrize("batches", [1, 2, 3, 4])
def test_the_component_finishes_ranges_from_any_batch(deployment, database, batches):
    migrations = seed_ranges(deployment).migrations(database, RANGED)
    (status,) = migrations.run_sync(fixed_batch_size=4, **stop_after(batches))
    assert status.cursor.startswith("[")

    deployment.post(RANGED, batchSize=2)

    assert deployment.advance().record(RANGED)["isDone"]
    assert deployment.call("testing:visitOrder") == IN_ORDER


def test_a_document_that_moves_into_a_later_range_is_met_again(deployment, database):
    seed_ranges(deployment).migrations(database, "ranged:startJobs").run_sync()

    assert deployment.visits() == {2: 7, 1: 6, 0: 4}


def test_a_cursor_of_other_ranges_is_refused(deployment, database):
    migrations = seed_ranges(deployment).migrations(database, RANGED)
    (status,) = migrations.run_sync(fixed_batch_size=1, **stop_after(1))
    other = deployment.migrations(database, "ranged:startJobs")

    failure(other, "ranged:startJobs", cursor=status.cursor, match="not one of these ranges")

    assert deployment.visits() == {1: 1, 0: 16}
