"""What a run does about each answer that a deployment can give."""

import pytest

from carpool.migrations import MigrationFailedError, Migrations, SetupError, UnreachableError
from carpool.resilience import Retry
from tests.convex.deployments import (
    CONFLICT,
    KEY,
    NAME,
    REDACTED,
    SYSTEM_TIMEOUT,
    TIMEOUT,
    TOO_MANY_WRITES,
    refusal,
    thrown,
)
from tests.migrations.helpers import failure
from tests.servers import free_port

# Each is lowered so that 40 documents of 1,000 bytes cross it, and 20 do not.
LIMITS = {
    "bytes_read": {"bytesRead": 60_000},
    "rows_read": {"documentsRead": 70},
    "bytes_written": {"bytesWritten": 35_000},
    "rows_written": {"documentsWritten": 30},
    "queries": {"databaseQueries": 40},
    "functions_scheduled": {"functionsScheduled": 30},
    "scheduled_bytes": {"scheduledFunctionArgsBytes": 30_000},
}


@pytest.mark.parametrize("redact", [False, True], ids=["development", "production"])
@pytest.mark.parametrize("metric", LIMITS)
def test_a_limit_halves_the_batch_and_then_sizes_it(deploy, database, metric, redact):
    deployment = deploy(limits=LIMITS[metric], redact=redact).seed(70, size=1000)
    name = "migrations:notify" if "scheduled" in metric else NAME
    migrations = deployment.migrations(database, name, initial_batch_size=40, limits={"time": None})

    (status,) = migrations.run_sync()

    assert deployment.sizes()[:2] == [40, 20]
    assert (status.state, status.retries, status.limiting) == ("done", 1, metric)
    assert deployment.visits() == {1: 70}


@pytest.mark.parametrize("metric", LIMITS)
def test_one_document_over_a_limit_names_it(deploy, database, metric):
    (field,) = LIMITS[metric]
    deployment = deploy(limits={field: 500 if "bytes" in metric else 2}).seed(2, size=1000)
    if metric == "functions_scheduled":
        deployment = deploy(limits={field: 0}).seed(2)
    migrations = deployment.migrations(
        database, "migrations:notify", initial_batch_size=2, limits={metric: 1000}
    )

    error = failure(migrations, match=f"one document alone is over the {metric} limit: .*Too ")

    assert deployment.sizes() == [2, 1]
    assert (error.status.state, deployment.visits()) == ("failed", {0: 2})


@pytest.mark.parametrize(
    "fault",
    [
        thrown("Uncaught Error: Too many bytes read in a single function execution"),
        thrown(data="Too many writes in a single function execution (limit: 16000)", status=560),
        thrown("JavaScript execution ran out of memory (maximum memory usage: 64 MB)"),
        TIMEOUT,
        SYSTEM_TIMEOUT,
        REDACTED,
        CONFLICT,
    ],
    ids=["message", "560", "memory", "timeout", "system timeout", "redacted", "conflict"],
)
def test_halving(deployment, database, fault):
    deployment.seed(60).inject(fault, fault)

    (status,) = deployment.migrations(database, initial_batch_size=40).run_sync()

    assert deployment.sizes()[:3] == [40, 20, 10]
    assert (status.state, status.retries, deployment.visits()) == ("done", 2, {1: 60})


@pytest.mark.parametrize("fault", [TIMEOUT, SYSTEM_TIMEOUT, REDACTED], ids=["js", "db", "redacted"])
def test_a_timeout_makes_its_round_trip_the_time_limit(deployment, database, fault):
    deployment.seed(5).inject(fault | {"delay": 1.1})
    migrations = deployment.migrations(database)

    (status,) = migrations.run_sync()

    round_trip = migrations.history_sync(NAME)["time"][0]
    assert round_trip > 1
    assert status.limits["time"] == pytest.approx(min(round_trip, 10))


def test_a_redacted_error_at_one_document_fails_with_the_request_id(deployment, database):
    deployment.seed(5).inject(REDACTED | {"lasting": True})

    failure(deployment.migrations(database, initial_batch_size=4), match="0123456789abcdef")

    assert deployment.sizes() == [4, 2, 1]


def test_a_conflict_at_one_document_is_tried_again(deployment, database):
    deployment.seed(3).inject(CONFLICT, CONFLICT, CONFLICT)

    deployment.migrations(database, initial_batch_size=2).run_sync()

    assert deployment.sizes()[:4] == [2, 1, 1, 1]
    assert deployment.visits() == {1: 3}


def test_a_conflict_that_lasts_fails_the_run(deployment, database):
    deployment.seed(3).inject(CONFLICT | {"lasting": True})

    failure(deployment.migrations(database, initial_batch_size=1), match="kept conflicting.*jobs")

    assert 2 < len(deployment.sizes()) < 10


@pytest.mark.parametrize(
    "fault",
    [
        TOO_MANY_WRITES,
        refusal(429, "TooManyConcurrentRequests"),
        refusal(500, "InternalServerError"),
        refusal(503, "Overloaded"),
        refusal(408, "ClientDisconnected"),
        {"answer": {"status": 502, "body": "<h1>Bad Gateway</h1>"}},
        {"action": "lose", "answer": {"status": 504, "body": ""}},
        {"action": "drop"},
        {"action": "lose"},
        {"action": "late"},
    ],
    ids=lambda fault: f"{fault.get('action', 'refuse')} {fault.get('answer', {}).get('status')}",
)
def test_retrying_at_the_same_size(deployment, database, fault):
    deployment.seed(100).inject(fault, fault)

    (status,) = deployment.migrations(database, initial_batch_size=10).run_sync()

    assert deployment.sizes()[:3] == [10, 10, 10]
    assert (status.state, status.processed, deployment.visits()) == ("done", 100, {1: 100})


def test_the_answer_of_the_last_batch_may_be_lost(deployment, database):
    deployment.seed(5).inject({"action": "lose"})

    (status,) = deployment.migrations(database).run_sync()

    assert (status.state, status.processed, deployment.visits()) == ("done", 5, {1: 5})


@pytest.mark.parametrize("path", ["carpool:version", "carpool:status"])
def test_queries_are_retried_too(deployment, database, path):
    deployment.seed(5).inject(*[refusal(503, "Overloaded") | {"path": path}] * 3)

    (status,) = deployment.migrations(database).run_sync()

    assert status.state == "done"


def test_an_outage_that_outlasts_reconnect_fails_the_run(deployment, database):
    deployment.seed(5).inject(refusal(503, "Overloaded") | {"lasting": True})
    database.touch()
    migrations = Migrations(database, reconnect=Retry(max_retries=2, delay="1ms"))
    migrations.convex(NAME, url=deployment.url, key=KEY)

    error = failure(migrations, match=f"{deployment.url} answered 503 Overloaded")

    assert "database" not in str(error)
    assert deployment.sizes() == [100, 100, 100]


def test_writes_leave_half_to_the_application_from_the_first_batch(deployment, database):
    migrations = deployment.seed(12, size=200_000).migrations(database)
    migrations.convex("migrations:inParallel", url=deployment.url, key=KEY, initial_batch_size=6)

    first, _ = migrations.run_sync()

    assert 2**20 < deployment.busiest_second() <= 2 * 2**20
    assert (first.limiting, deployment.visits()) == ("write_rate", {2: 12})


def test_a_larger_deployment_may_write_more(deploy, database):
    (status,) = deploy(deploymentClass="d1024").migrations(database).run_sync()

    assert status.limits["write_rate"] == 16 * 2**20


def test_pacing_can_be_lifted(deployment, database):
    deployment.seed(15, size=200_000).migrations(database, limits={"write_rate": None}).run_sync()

    assert (deployment.sizes(), deployment.visits()) == ([100], {1: 15})


@pytest.mark.parametrize(("novel", "metric"), [(False, "files_written"), (True, "gadgets_made")])
def test_every_metric_counts_known_or_not(deploy, database, novel, metric):
    deployment = deploy(novel=novel).seed(40)
    migrations = deployment.migrations(
        database, "migrations:archive", initial_batch_size=16, limits={"time": None}
    )

    (status,) = migrations.run_sync()

    assert deployment.sizes()[:4] == [16, 8, 5, 5]
    assert (status.limiting, status.limits[metric], deployment.visits()) == (metric, 10, {1: 40})


def test_a_failure_shows_the_log_lines_and_so_the_document(deployment, database):
    deployment.seed(1, status="broken")

    failure(deployment.migrations(database), match=r"(?s)no owner.*Document failed: \w*\d+;?jobs")


def test_a_limit_at_one_document_shows_the_log_lines(deploy, database):
    deployment = deploy(limits={"bytesWritten": 1000}).seed(1, size=2000)

    failure(deployment.migrations(database), match=r"(?s)bytes_written limit.*Document failed")


def test_a_function_that_is_no_migration_changes_nothing(deployment, database):
    failure(deployment.seed(3).migrations(database, "testing:wipe"), match="is not a migration")

    assert (deployment.visits(), deployment.call("testing:statuses")) == ({0: 3}, [])


@pytest.mark.parametrize("variable", ["CONVEX_DEPLOY_KEY", "CONVEX_SELF_HOSTED_ADMIN_KEY"])
def test_a_wrong_key_stops_at_once(deployment, database, monkeypatch, variable):
    monkeypatch.setenv(variable, "another|d3Jvbmc=")

    with pytest.raises(SetupError, match=f"refused the key in {variable} .401 BadAdminKey"):
        deployment.migrations(database, key=None).run_sync()

    assert len(deployment.requests()) == 1


def test_a_key_that_may_not_run_mutations_stops_at_once(deployment, database, monkeypatch):
    monkeypatch.setenv("CONVEX_DEPLOY_KEY", KEY)
    deployment.inject(refusal(403, "OperationNotPermitted", "You do not have permission"))

    failure(deployment.migrations(database, key=None), match=r"CONVEX_DEPLOY_KEY.*run internal")

    assert deployment.sizes() == [100]


@pytest.mark.parametrize("redact", [False, True], ids=["development", "production"])
def test_a_missing_helper_stops_at_once(deploy, database, redact):
    deployment = deploy(without="carpool", redact=redact)

    with pytest.raises(SetupError, match=r"Run `carpool convex init`.* and deploy"):
        deployment.migrations(database).run_sync()

    assert [request["path"] for request in deployment.requests()] == ["carpool:version"]


def returning(value):
    return {"answer": {"body": {"status": "success", "value": value}}}


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (refusal(404, "FunctionPathNotFound"), "carpool convex init"),
        (returning({"version": 0}), "another release. Run `carpool convex init`"),
        (returning({"version": 3.0}), "another release. Upgrade carpool"),
        (returning(None), "another release"),
        (thrown("Cannot run functions while this deployment is paused."), "is paused"),
        ({"answer": {"status": 200, "body": "<html>"}}, "Check the URL"),
        ({"answer": {"status": 404, "body": ""}}, "Check the URL"),
    ],
)
def test_other_answers_to_the_version_query(deployment, database, fault, advice):
    deployment.inject(fault | {"path": "carpool:version"})

    with pytest.raises(SetupError, match=advice):
        deployment.migrations(database).run_sync()

    assert len(deployment.requests()) == 1


def test_nothing_listening_stops_at_once(deployment, database, caplog):
    caplog.set_level("INFO", "carpool")
    url = f"http://127.0.0.1:{free_port()}"

    with pytest.raises(UnreachableError, match=f"cannot connect to {url}"):
        deployment.migrations(database, url=url).run_sync()

    assert "Trying again" not in caplog.text


@pytest.mark.parametrize("redact", [False, True], ids=["development", "production"])
def test_an_unknown_migration_stops_at_once(deploy, database, redact):
    deployment = deploy(redact=redact)

    with pytest.raises(SetupError, match=r"no function migrations:addPrority on .* Deploy it"):
        deployment.migrations(database, "migrations:addPrority").run_sync()

    assert deployment.sizes() == []


@pytest.mark.parametrize("redact", [False, True], ids=["development", "production"])
def test_the_users_error_stops_at_once_and_a_mend_resumes(deploy, database, redact):
    deployment = deploy(redact=redact).seed(15).seed(1, status="broken").seed(4)
    migrations = deployment.migrations(database)

    with pytest.raises(MigrationFailedError, match="this job has no owner") as caught:
        migrations.run_sync(fixed_batch_size=10)

    assert deployment.sizes() == [10, 10]
    assert (caught.value.status.processed, deployment.visits()) == (10, {1: 10, 0: 10})
    assert migrations.status_sync(NAME)[0].state == "failed"
    deployment.call("testing:mend")
    assert migrations.run_sync()[0].state == "done"
    assert deployment.visits() == {1: 20}
