"""A seeded campaign of faults. SOAK_FAULTS sets how many, and SOAK_SEED which."""

import collections
import os
import random

import pytest

from tests.convex.commands import running
from tests.convex.deployments import (
    CONFLICT,
    NAME,
    REDACTED,
    SYSTEM_TIMEOUT,
    TIMEOUT,
    TOO_MANY_WRITES,
    refusal,
)

FAULTS = {
    "conflict": CONFLICT,
    "timeout": TIMEOUT,
    "system timeout": SYSTEM_TIMEOUT,
    "redacted": REDACTED,
    "too many writes": TOO_MANY_WRITES,
    "overloaded": refusal(503, "Overloaded"),
    "lost request": {"action": "drop"},
    "lost answer": {"action": "lose"},
    "gateway timeout": {"action": "lose", "answer": {"status": 504, "body": ""}},
    "late request": {"action": "late"},
}
ACTION_FAULTS = FAULTS | {"killed action": {"action": "kill"}, "hung action": {"action": "hang"}}
# So low that the larger documents cross them.
LIMITS = {"bytesRead": 30_000, "databaseQueries": 60}


def draw(rng, count, faults=FAULTS):
    """Names of faults for the next batches. None lets a batch through."""
    return [rng.choice([*faults, *[None] * 6]) for _ in range(count)]


def inject(deployment, names, *last):
    deployment.inject(*[ACTION_FAULTS.get(name, {}) for name in names], *last)


def seed(deployment, rng):
    jobs = 0
    for _ in range(6):
        small, large = rng.randint(60, 100), rng.randint(0, 12)
        deployment.seed(small).seed(large, size=2000)
        jobs += small + large
    return jobs


def from_python(deployment, folder, rng, met):
    jobs = seed(deployment, rng)

    # The killed runner has a local file of its own, so that nobody waits for its lease.
    survivable = [name for name in draw(rng, 4) if name != "conflict"]
    inject(deployment, survivable, {"action": "hang"})
    home = dict.fromkeys(["XDG_CONFIG_HOME", "HOME", "APPDATA"], str(folder))
    with running(deployment, "--fixed-batch-size", "20", batches=len(survivable) + 1, **home):
        met.update([*survivable, "kill -9"])

    migrations = deployment.migrations(folder / "state.db")
    names = draw(rng, 150)
    inject(deployment, names)
    while (status := migrations.run_sync(check=False)[0]).state != "done":
        # A streak of faults may halve a batch down to one document, and end the run.
        assert "one document" in status.error
        met["failed run"] += 1
    met.update(names[: len(names) - deployment.control("log")["faults"]])
    met["limit"] += deployment.control("log")["limitsCrossed"]

    assert (status.processed, deployment.visits()) == (jobs, {1: jobs})
    assert deployment.record(NAME)["isDone"]


def inside(deployment, folder, rng, met):
    """A series of two, among commands that start it again, cancel it, or give it to another."""
    jobs, series = seed(deployment, rng), [NAME, "migrations:inParallel"]
    names = draw(rng, 150, ACTION_FAULTS)
    hand_over = {"path": "carpool:handOver", "action": rng.choice(["kill", "drop", "lose"])}
    inject(deployment, names, hand_over)

    while "Already done" not in deployment.command("run", names=series):
        deployment.advance(batches=rng.randint(1, 12))
        event = rng.choice(["cancel", "component", None, None, None])
        if event == "cancel":
            for name in series:
                deployment.command("cancel", name=name)
            assert deployment.scheduled() == []
        elif event == "component":
            deployment.post(rng.choice(series), batchSize=rng.choice([5, 100]))
        met[event] += 1
    deployment.advance()
    met.update(names[: len(deployment.sizes())])
    met["limit"] += deployment.control("log")["limitsCrossed"]

    assert (deployment.scheduled(), deployment.visits()) == ([], {2: jobs})
    assert [deployment.record(name)["processed"] for name in series] == [jobs, jobs]


@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    ("one_round", "kinds"),
    [
        (from_python, [*FAULTS, "limit", "kill -9"]),
        (inside, [*ACTION_FAULTS, "limit", "cancel", "component"]),
    ],
    ids=["from Python", "inside"],
)
def test_each_document_is_changed_once(convex_server, tmp_path, one_round, kinds):
    wanted = int(os.environ.get("SOAK_FAULTS", "150"))
    rng = random.Random(int(os.environ.get("SOAK_SEED", "1")))
    met = collections.Counter()

    while sum(met[kind] for kind in kinds) < wanted or not all(met[kind] for kind in kinds):
        met["round"] += 1
        with convex_server.deployment(limits=LIMITS, redact=rng.random() < 0.5) as deployment:
            one_round(deployment, tmp_path / str(met["round"]), rng, met)

    print({kind: count for kind, count in met.items() if kind})
