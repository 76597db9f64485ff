"""Mutations sent to Convex, beside the component's own runner at its fixed size of 100.

All run the real component under convex-test, with Convex's limits. Its speed says nothing of a
deployment's, so mutations are counted and nothing is timed.
"""

import pytest

from tests.convex import deployments
from tests.convex.deployments import NAME

TABLE = "Convex: mutations sent"
# Runs of documents: how many, and the bytes in each.
UNIFORM = [(30_000, 100)]
CLUSTERED = [(2_000, 100), (150, 200_000)] * 3 + [(2_000, 100)]


@pytest.fixture(scope="module")
def server():
    with deployments.server() as server:
        yield server


def seeded(deployment, runs):
    for count, size in runs:
        deployment.seed(count, size=size)
    return deployment


def with_the_component(server, runs):
    """Its mutations, and the documents that it got through."""
    with server.deployment() as deployment:
        seeded(deployment, runs).post(NAME)
        record = deployment.advance().record()
        assert deployment.visits()[1] == record["processed"]
        assert record["state"] in ("success", "failed")
        return 1 + deployment.control("log")["scheduled"], record["processed"]


def with_carpool(server, runs, database):
    """Its mutations, those that failed included, and the documents that it got through."""
    with server.deployment() as deployment:
        (status,) = seeded(deployment, runs).migrations(database).run_sync()
        assert deployment.visits() == {1: sum(count for count, _ in runs)}
        return len(deployment.sizes()), status.processed


def inside(server, runs):
    """The mutations of `carpool:run`, with those that start it, watch it and end it."""
    with server.deployment() as deployment:
        assert seeded(deployment, runs).finish()["state"] == "done"
        assert deployment.visits() == {1: sum(count for count, _ in runs)}
        sent = [each for each in deployment.requests() if each["path"] != "carpool:status"]
        return len(sent) + deployment.call("testing:watches")


def compare(server, runs, database):
    ours, our_documents = with_carpool(server, runs, database)
    theirs, their_documents = with_the_component(server, runs)
    return {
        "carpool": ours,
        "inside the deployment": inside(server, runs),
        "fixed 100": theirs,
        "documents done by carpool": our_documents,
        "documents done by fixed 100": their_documents,
    }


def keeps_up(values):
    return values["inside the deployment"] <= 1.25 * values["carpool"]


def test_uniform_small_documents(bench, server, tmp_path):
    values = compare(server, UNIFORM, tmp_path / "state.db")
    bench.figures(
        TABLE,
        "30,000 documents of 100 bytes",
        values,
        target="a tenth of the mutations, or fewer; inside, at most 1.25 times as many",
        met=10 * values["carpool"] <= values["fixed 100"] and keeps_up(values),
    )


def test_clusters_of_large_documents(bench, server, tmp_path):
    values = compare(server, CLUSTERED, tmp_path / "state.db")
    bench.figures(
        TABLE,
        "8,000 of 100 bytes, with 3 clusters of 150 of 200 kB",
        values,
        target="fixed 100 fails, and carpool finishes; inside, at most 1.25 times as many",
        met=values["documents done by fixed 100"] < values["documents done by carpool"]
        and keeps_up(values),
    )
