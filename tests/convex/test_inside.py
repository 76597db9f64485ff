"""`carpool:run`, `status` and `cancel`: migrations that the deployment runs itself."""

import pytest

from carpool.batching import BatchSizer
from carpool.migrations import MigrationIncompleteError
from tests.convex.deployments import (
    BATCH,
    CONFLICT,
    NAME,
    SYSTEM_TIMEOUT,
    TIMEOUT,
    TOO_MANY_WRITES,
)
from tests.convex.test_answers import LIMITS
from tests.migrations.helpers import stop_after

SECOND = "migrations:inParallel"
RUNNING = ["carpool:watch", "carpool:work"]
HALF_THE_RATE = 2 * 2**20


def states(deployment):
    return {each["name"]: each["state"] for each in deployment.command("status")}


def begun(deployment, *names, jobs=50):
    """A run in batches of 10, after the first."""
    deployment.seed(jobs).command("run", names=names or [NAME], batchSize=10)
    return deployment.advance(batches=1)


def test_from_start_to_done(deployment):
    deployment.seed(3000)
    assert deployment.command("status", name=NAME)["state"] == "notStarted"

    assert f"Started {NAME} on test" in deployment.command("run", names=[NAME])

    assert (states(deployment), deployment.scheduled()) == ({NAME: "running"}, RUNNING)
    status = deployment.advance(10).command("status", name=NAME)
    assert (status["state"], status["processed"], deployment.scheduled()) == ("done", 3000, [])
    assert deployment.visits() == {1: 3000}
    assert 1900 < max(deployment.sizes()) <= 2048
    assert {each["state"] for each in deployment.call("testing:statuses")} == {"success"}
    assert "Already done" in deployment.command("run", names=[NAME])
    assert deployment.scheduled() == []


def test_an_empty_table(deployment):
    assert deployment.finish()["state"] == "done"


@pytest.mark.parametrize("metric", LIMITS)
def test_a_limit_halves_the_batch_and_then_sizes_it(deploy, metric):
    deployment = deploy(limits=LIMITS[metric]).seed(120, size=1000)

    deployment.command("run", names=["migrations:notify" if "scheduled" in metric else NAME])

    assert deployment.advance(60).visits() == {1: 120}
    assert deployment.sizes()[:3] == [100, 50, 25]
    assert max(deployment.sizes()[3:]) < 20


@pytest.mark.parametrize("novel", [False, True])
def test_every_metric_counts_known_or_not(deploy, novel):
    deployment = deploy(novel=novel).seed(30)

    deployment.finish("migrations:archive")

    assert (deployment.sizes()[:6], deployment.visits()) == ([100, 50, 25, 12, 6, 5], {1: 30})


@pytest.mark.parametrize("fault", [CONFLICT, TIMEOUT, SYSTEM_TIMEOUT, {"action": "lose"}])
def test_halving_and_the_return_to_a_fixed_size(deployment, fault):
    deployment.seed(200).inject(fault, fault)

    deployment.finish(batchSize=40)

    assert (deployment.sizes()[:7], deployment.visits()) == ([40, 20, 10, 10, 20, 40, 40], {1: 200})


def test_time_counts_and_a_timeout_lowers_its_limit(deployment):
    deployment.seed(200).inject({"delay": 10}, TIMEOUT | {"delay": 2}, {"delay": 2})

    deployment.finish()

    assert deployment.sizes()[:4] == [100, 50, 25, 12]


def test_a_busy_deployment_is_waited_for(deployment):
    deployment.seed(5).inject(*[TOO_MANY_WRITES] * 40)

    assert deployment.finish()["state"] == "done"
    assert deployment.sizes() == [100] * 41


@pytest.mark.parametrize("delay", [0.05, 60])
def test_a_conflict_at_one_document_is_tried_again_but_not_for_ever(deployment, delay):
    passing = [TOO_MANY_WRITES] * 10 + [CONFLICT] * 5
    deployment.seed(3).inject(*passing, {}, CONFLICT | {"lasting": True, "delay": delay})

    status = deployment.finish(batchSize=1)

    assert (status["state"], status["processed"]) == ("failed", 1)
    assert '"jobs" table changed' in status["error"]


@pytest.mark.parametrize("names", [[[NAME]], [[NAME, SECOND]], [[NAME], [SECOND]]])
def test_writes_leave_half_to_the_application(deployment, names):
    deployment.seed(150).seed(30, size=200_000).seed(150)

    for series in names:
        deployment.command("run", names=series)
        deployment.advance(batches=2)

    assert deployment.advance().visits() == {sum(map(len, names)): 330}
    assert HALF_THE_RATE / 4 < deployment.busiest_second() <= HALF_THE_RATE


def test_one_large_document_after_smaller_ones_is_paced_too(deployment):
    deployment.seed(30, size=50_000).seed(1, size=900_000).inject({"delay": 0.001, "lasting": True})

    assert deployment.finish(batchSize=1)["processed"] == 31
    assert deployment.busiest_second() <= HALF_THE_RATE


@pytest.mark.parametrize("redact", [False, True], ids=["development", "production"])
def test_it_fails_at_one_document_ends_its_series_and_resumes(deploy, database, redact):
    deployment = deploy(redact=redact).seed(15).seed(1, status="broken").seed(4)
    deployment.migrations(database).run_sync(check=False)

    status = deployment.finish(NAME, SECOND)

    assert (status["state"], status["processed"]) == ("failed", 15)
    assert status["error"].startswith("A batch of one document failed: this job has no owner\nRun")
    assert (deployment.record()["state"], deployment.record(SECOND)) == ("failed", None)
    assert deployment.migrations(database).status_sync()[0].error == status["error"]
    answer = deployment.post("carpool:run", names=[NAME], dryRun=True)
    assert "no owner" in answer["errorData"]
    assert redact or "Document failed" in answer["logLines"][0]

    deployment.call("testing:mend")
    deployment.command("run", names=[NAME, SECOND])
    assert "error" not in deployment.command("status", name=NAME)
    assert deployment.advance().visits() == {2: 20}


def test_one_document_over_a_limit(deploy):
    deployment = deploy(limits={"bytesRead": 20_000}).seed(3).seed(1, size=30_000)

    status = deployment.finish()

    assert (status["state"], "Too many bytes read" in status["error"]) == ("failed", True)
    assert deployment.visits() == {1: 3, 0: 1}


def test_a_series_runs_in_order_and_skips_what_is_done(deployment):
    deployment.seed(5).finish("ranged:openJobs")

    begun(deployment, NAME, "ranged:openJobs", SECOND, "internal.migrations.addPriority")

    assert states(deployment) == {"ranged:openJobs": "done", NAME: "running", SECOND: "waiting"}
    assert deployment.advance().visits() == {3: 5, 2: 50}
    sent = [each["args"]["name"] for each in deployment.requests(BATCH)]
    assert sent == ["ranged:openJobs"] * 3 + [NAME] * 6 + [SECOND] * 6


def test_it_hands_over_in_good_time_and_keeps_its_size(deployment):
    deployment.seed(350).inject(*[{"delay": 9}] * 7, {"delay": 5, "lasting": True})

    assert deployment.finish()["state"] == "done"

    shifts = {}
    for each in deployment.requests(BATCH):
        shifts.setdefault(each["args"]["worker"], []).append(each)
    assert len(shifts) > 2
    assert max(shift[-1]["at"] - shift[0]["at"] for shift in shifts.values()) < 310
    assert (set(deployment.sizes()[7:]), deployment.visits()) == ({1}, {1: 350})


@pytest.mark.parametrize(("action", "minutes"), [("kill", 2), ("hang", 37)])
@pytest.mark.parametrize("path", [BATCH, "carpool:handOver"])
def test_an_action_that_dies_is_restarted(deployment, path, action, minutes):
    begun(deployment, NAME, SECOND).inject({"path": path, "action": action})

    deployment.advance(60 * minutes)

    assert (deployment.visits(), states(deployment)) == ({2: 50}, {NAME: "done", SECOND: "done"})
    # One that hangs after its hand-over is left for Convex to end.
    assert deployment.scheduled() in ([], ["carpool:work"] * (action == "hang"))


@pytest.mark.parametrize("args", [{}, {"reset": True}, {"names": ["ranged:openJobs", SECOND]}])
def test_a_second_run_does_nothing(deployment, args):
    begun(deployment, NAME, SECOND)

    assert "already running" in deployment.command("run", **{"names": [NAME]} | args)

    assert deployment.scheduled() == RUNNING
    assert deployment.advance().visits() == {2: 50}


@pytest.mark.parametrize("moment", ["before it starts", "between batches", "dead"])
def test_cancel(deployment, moment):
    deployment.seed(50).command("run", names=[NAME, SECOND], batchSize=10)
    if moment != "before it starts":
        deployment.advance(batches=1)
    if moment == "dead":
        deployment.inject({"action": "kill"})
        assert states(deployment.advance(10))[NAME] == "running"
    before = deployment.visits()

    assert f"Cancelled {NAME}, {SECOND}" in deployment.command("cancel", name=NAME)

    assert deployment.scheduled() == []
    assert deployment.advance().visits() == before
    assert states(deployment) == ({NAME: "stopped"} if 1 in before else {})
    assert "nothing was cancelled" in deployment.command("cancel", name=NAME)
    assert (deployment.finish()["state"], deployment.visits()) == ("done", {1: 50})


def test_a_cancelled_worker_leaves_the_next_run_alone(deployment):
    begun(deployment).command("cancel", name=NAME)

    assert (deployment.finish()["state"], deployment.visits()) == ("done", {1: 50})


def test_cancelling_one_that_waits_lets_the_earlier_finish(deployment):
    begun(deployment, NAME, SECOND).command("cancel", name=SECOND)

    assert (deployment.advance().visits(), deployment.scheduled()) == ({1: 50}, [])


def test_cancelling_the_worker_in_the_dashboard_stops_it(deployment):
    begun(deployment).call("testing:scheduled", cancel="carpool:work")

    assert states(deployment) == {NAME: "stopped"}
    assert (deployment.advance(1).scheduled(), deployment.visits()) == ([], {1: 10, 0: 40})


def test_a_reset_covers_its_whole_series_and_happens_once(deployment):
    deployment.seed(30).finish(NAME, SECOND)
    deployment.inject({}, {"action": "kill"})

    deployment.command("run", names=[NAME, SECOND], reset=True, batchSize=10)
    deployment.advance(batches=4).command("cancel", name=SECOND)

    assert states(deployment.advance()) == {NAME: "done", SECOND: "stopped"}
    assert deployment.finish(SECOND)["processed"] == 30
    assert deployment.visits() == {4: 30}


@pytest.mark.parametrize(("size", "count"), [(10, 100), (100_000, 10), (900_000, 1)])
def test_a_dry_run_shows_examples_and_changes_nothing(deployment, size, count):
    deployment.seed({10: 120, 100_000: 50, 900_000: 11}[size], size=size)
    before = deployment.visits()

    answer = deployment.post("carpool:run", names=[NAME], dryRun=True, reset=True)

    assert answer["value"] == f"The dry run on test rolled back {count} documents of {NAME}."
    assert any("before:" in line and "priority: 1" in line for line in answer["logLines"])
    assert (deployment.visits(), deployment.scheduled()) == (before, [])
    assert deployment.call("testing:statuses") == []


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"names": []}, "names is empty"),
        ({"names": [NAME, "migrations:addPrority"]}, "no function migrations:addPrority"),
        ({"names": ["addPriority"]}, "no function addPriority"),
        ({"names": [NAME, "testing:wipe"]}, "testing:wipe is not a migration"),
        ({"names": ["testing:visits"]}, "testing:visits is not a migration"),
        ({"names": ["migrations:runIt"]}, "migrations:runIt is not a migration"),
        ({"names": ["carpool:keep"]}, "carpool:keep is not a migration"),
        ({"names": ["carpool:runs"]}, "no function carpool:runs"),
        ({"batchSize": 0}, "whole number of 1 or more, not 0"),
        ({"batchSize": 2.5}, "whole number of 1 or more, not 2.5"),
        ({"names": NAME}, "Validator error"),
        ({"dryrun": True}, "dryrun"),
    ],
)
def test_a_wrong_name_or_argument_changes_nothing(deployment, args, message):
    deployment.seed(3).finish()
    before = deployment.call("testing:statuses")

    answer = deployment.post("carpool:run", **{"names": [NAME], "reset": True} | args)

    assert message in answer.get("errorData", answer["errorMessage"])
    assert (deployment.call("testing:statuses"), deployment.scheduled()) == (before, [])
    assert deployment.advance().visits() == {1: 3}


@pytest.mark.parametrize(("function", "kind"), [("status", "query"), ("cancel", "mutation")])
@pytest.mark.parametrize("name", ["migrations:addPrority", "carpool:runs"])
def test_asking_about_a_wrong_name(deployment, function, kind, name):
    answer = begun(deployment).post(f"carpool:{function}", kind=kind, name=name)

    assert f"no function {name}" in answer["errorData"]


def test_each_runner_finishes_what_another_began(deployment, database):
    migrations = begun(deployment, jobs=300).migrations(database)
    with pytest.raises(MigrationIncompleteError, match="carpool:cancel") as caught:
        migrations.run_sync()
    assert caught.value.statuses[0].state == "running"

    deployment.command("cancel", name=NAME)
    migrations.run_sync(fixed_batch_size=10, **stop_after(1))
    deployment.post(NAME)
    assert "already running" in deployment.command("run", names=[NAME])
    deployment.command("cancel", name=NAME)

    assert deployment.command("status", name=NAME)["processed"] == 120
    assert (deployment.finish()["state"], deployment.visits()) == ("done", {1: 300})


def test_a_series_goes_on_after_the_component_took_over(deployment):
    begun(deployment, NAME, SECOND, jobs=150).post(NAME, batchSize=1)

    assert (deployment.advance().visits(), deployment.scheduled()) == ({2: 150}, [])
    assert any(each["value"].get("refused") for each in deployment.requests(BATCH))


# A first size, whether it is fixed, and steps with the size that follows each. A step is a failure
# (None), or a count (None for a full batch) and its shares of two limits.
RULE = {
    "grows to half": (100, False, [((None, [0.05, 0.01]), 1000), ((None, [0.5, 0.1]), 1000)]),
    "the tightest limit decides": (100, False, [((None, [0.1, 0.8]), 62)]),
    "whole on paper": (7, False, [((None, [0.07, 0]), 50)]),
    "never below one": (1, False, [((None, [0.9, 0]), 1), (None, None)]),
    "no usage doubles": (10, False, [((None, [0, 0]), 20)]),
    "at most a million": (100, False, [((None, [1e-9, 0]), 1_000_000)]),
    "a short batch says little": (100, False, [((10, [0.01, 0]), 100), ((0, [0.01, 0]), 100)]),
    "unless it was too much": (100, False, [((10, [0.9, 0]), 5)]),
    "halves down to one": (5, False, [(None, 2), (None, 1), (None, None)]),
    "stays down until the failed batch has gone by": (
        40,
        False,
        [(None, 20), (None, 10), ((None, [0.01, 0]), 10), ((None, [0.01, 0]), 20)],
    ),
    "and then grows": (40, False, [(None, 20), ((None, [0.1, 0]), 20), ((None, [0.1, 0]), 100)]),
    "returns to a fixed size": (8, True, [(None, 4), *[((None, [0.9, 0]), n) for n in (4, 8, 8)]]),
}


@pytest.mark.parametrize("case", RULE)
def test_the_rule_is_that_of_batch_sizer(deployment, case):
    first, fixed, table = RULE[case]
    steps, expected = map(list, zip(*table, strict=True))
    sizer = BatchSizer(
        {"a": 1, "b": 1}, initial=first, target=0.5, max_size=first if fixed else 1_000_000
    )

    def in_python(step):
        if step is not None:
            count = sizer.size if step[0] is None else step[0]
            sizer.record(count, {} if fixed else dict(zip("ab", step[1], strict=True)))
        elif sizer.size == 1:
            return None
        else:
            sizer.record_failure(sizer.size)
        return sizer.size

    assert deployment.call("testing:sizes", first=first, fixed=fixed, steps=steps) == expected
    assert [in_python(step) for step in steps] == expected
