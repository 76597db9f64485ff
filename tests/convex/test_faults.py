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
# So low that the larger documents cross them.
LIMITS = {"bytesRead": 30_000, "databaseQueries": 60}


def draw(rng, count):
    """Names of faults for the next batches. None lets a batch through."""
    return [rng.choice([*FAULTS, *[None] * 6]) for _ in range(count)]


def inject(deployment, names, *last):
    deployment.inject(*[FAULTS.get(name, {}) for name in names], *last)


def one_round(deployment, folder, rng, met):
    jobs = 0
    for _ in range(6):
        small, large = rng.randint(60, 100), rng.randint(0, 12)
        deployment.seed(small).seed(large, size=2000)
        jobs += small + large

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


@pytest.mark.timeout(0)
def test_each_document_is_changed_once(convex_server, tmp_path):
    wanted = int(os.environ.get("SOAK_FAULTS", "150"))
    rng = random.Random(int(os.environ.get("SOAK_SEED", "1")))
    met = collections.Counter()
    kinds = [*FAULTS, "limit", "kill -9"]

    while sum(met[kind] for kind in kinds) < wanted or not all(met[kind] for kind in kinds):
        met["round"] += 1
        with convex_server.deployment(limits=LIMITS, redact=rng.random() < 0.5) as deployment:
            one_round(deployment, tmp_path / str(met["round"]), rng, met)

    print({kind: count for kind, count in met.items() if kind})
