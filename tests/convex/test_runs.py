"""Running, resuming, rewinding and asking, beside the component's own runner."""

import threading

import pytest

from carpool import Signal
from carpool.migrations import ConvexDeployment, Limits, MigrationIncompleteError, Progress
from tests.convex.deployments import BATCH, KEY, NAME
from tests.migrations.helpers import failure, stop_after
from tests.servers import wait_until

UNTIMED = {"time": None}


def start_component(deployment, **args):
    """As `npx convex run migrations:addPriority` does."""
    assert deployment.post(NAME, **args)["status"] == "success"


def component_ends(deployment):
    return deployment.advance().record()


def half_run(deployment, database, batches=1):
    migrations = deployment.migrations(database)
    (status,) = migrations.run_sync(fixed_batch_size=10, **stop_after(batches))
    assert (status.state, status.processed) == ("cancelled", 10 * batches)
    return migrations


@pytest.mark.parametrize("name", [NAME, "migrations:inParallel"])
def test_batches_grow_to_half_of_the_tightest_limit(deployment, database, name):
    migrations = deployment.seed(6000).migrations(database, name, limits=UNTIMED)

    (status,) = migrations.run_sync()

    assert (status.state, status.processed, status.changed) == ("done", 6000, None)
    assert (status.limiting, status.retries) == ("queries", 0)
    assert 1900 < max(deployment.sizes()) <= 2048
    assert status.started_at <= status.finished_at
    assert deployment.visits() == {1: 6000}
    assert deployment.control("log")["scheduled"] == 0


def test_large_documents_stop_the_component_but_not_carpool(deploy, database):
    deployment = deploy(limits={"bytesRead": 2**20})
    deployment.seed(150).seed(60, size=20_000).seed(150)
    start_component(deployment)
    assert component_ends(deployment)["state"] == "failed"
    migrations = deployment.migrations(database)
    (failed,) = migrations.status_sync(NAME)
    assert (failed.state, failed.processed, "logs say why" in failed.error) == ("failed", 100, True)

    (status,) = migrations.run_sync()

    assert (status.state, status.error, deployment.visits()) == ("done", None, {1: 360})


def test_an_empty_table(deployment, database):
    (status,) = deployment.migrations(database).run_sync()

    assert (status.state, status.processed) == ("done", 0)


def test_the_deployments_limits_and_their_overrides(deploy, database):
    deployment = deploy(limits={"documentsRead": 500})
    overrides = {"queries": 40, "bytes_read": None, "time": "1m"}
    migrations = deployment.seed(100).migrations(database, limits=overrides, initial_batch_size=10)

    (status,) = migrations.run_sync()

    assert status.limits == {
        "rows_read": 500,
        "bytes_written": 16 * 2**20,
        "rows_written": 16_000,
        "queries": 40,
        "functions_scheduled": 1000,
        "scheduled_bytes": 16 * 2**20,
        "files_read": 10,
        "files_written": 10,
        "file_read_bytes": 16 * 2**20,
        "file_write_bytes": 16 * 2**20,
        "write_rate": 2 * 2**20,
        "time": 60,
    }
    assert max(deployment.sizes()) <= 20
    first = migrations.history_sync(NAME)[0]
    assert first["rows_written"] == 12
    assert first["queries"] > 10


@pytest.mark.parametrize(("limits", "time"), [(None, 10), (Limits(time="3s"), 3)])
def test_the_time_limit(deployment, database, limits, time):
    (status,) = deployment.migrations(database, limits=limits).run_sync()

    assert (status.limits["time"], status.limits["queries"]) == (time, 4096)


def test_the_component_finishes_what_carpool_began(deployment, database):
    migrations = half_run(deployment.seed(250), database)

    start_component(deployment)

    assert component_ends(deployment)["state"] == "success"
    (status,) = migrations.status_sync(NAME)
    assert (status.state, status.processed, deployment.visits()) == ("done", 250, {1: 250})
    migrations.require_done_sync(NAME)
    migrations.run_sync()
    assert deployment.sizes() == [10]


def test_carpool_gives_way_to_the_component_and_finishes_what_that_began(deployment, database):
    start_component(deployment.seed(250))
    migrations = deployment.migrations(database)

    for options in {}, {"reset": True}:
        with pytest.raises(MigrationIncompleteError, match="carpool:cancel") as caught:
            migrations.run_sync(NAME, **options)
        assert [(s.state, s.processed) for s in caught.value.statuses] == [("running", 100)]

    deployment.call("testing:cancel", name=NAME)
    assert migrations.status_sync(NAME)[0].state == "cancelled"
    (status,) = migrations.run_sync()
    assert (status.state, status.processed, deployment.visits()) == ("done", 250, {1: 250})


def test_runners_that_share_no_database_change_each_document_once(deployment, tmp_path):
    deployment.seed(300)
    runners = [
        threading.Thread(
            target=deployment.migrations(tmp_path / f"{number}.db").run_sync,
            kwargs={"fixed_batch_size": 7 + number},
        )
        for number in range(3)
    ]
    for runner in runners:
        runner.start()
    for runner in runners:
        runner.join()

    assert deployment.visits() == {1: 300}


def test_done_on_one_deployment_is_not_done_on_another(deploy, database):
    staging, production = deploy().seed(5), deploy().seed(7)
    staging.migrations(database).run_sync()
    migrations = production.migrations(database)

    (status,) = migrations.status_sync()

    assert (status.state, status.processed, status.finished_at) == ("not_started", 0, None)
    with pytest.raises(MigrationIncompleteError):
        migrations.require_done_sync(NAME)
    (status,) = migrations.run_sync()
    assert (status.processed, production.visits()) == (7, {1: 7})


def test_the_database_is_safe_to_lose(deployment, database, tmp_path):
    half_run(deployment.seed(30), database)
    migrations = deployment.migrations(tmp_path / "new.db")

    assert [(s.state, s.processed) for s in migrations.status_sync()] == [("interrupted", 10)]
    assert [(s.state, s.processed) for s in migrations.run_sync()] == [("done", 30)]
    assert deployment.visits() == {1: 30}


def test_a_resumed_run_keeps_its_size(deployment, database):
    migrations = deployment.seed(2000).migrations(database, initial_batch_size=10, limits=UNTIMED)
    (stopped,) = migrations.run_sync(**stop_after(1))

    migrations.run_sync()

    assert deployment.sizes()[1] == stopped.batch_size > 10


def test_a_series_with_other_kinds(deployment, database):
    migrations = deployment.seed(3).seed(1, status="broken").migrations(database)
    seen = []

    @migrations.step("afterwards")
    async def afterwards(cursor, size):
        seen.append(deployment.visits())
        return Progress(None, 0, True)

    failure(migrations)
    deployment.call("testing:mend")

    assert [status.state for status in migrations.run_sync()] == ["done", "done"]
    assert seen == [{1: 4}]


def test_cancel_stops_it_after_its_batch(deployment, database):
    migrations = deployment.seed(30).migrations(database)

    (status,) = migrations.run_sync(
        fixed_batch_size=10, on_batch=lambda _: migrations.cancel(NAME), check=False
    )

    assert (status.state, deployment.visits()) == ("cancelled", {1: 10, 0: 20})


def test_a_stop_ends_the_wait_for_an_answer(deployment, database):
    deployment.seed(30).inject({"action": "hang"})
    signal = Signal()

    def stop():
        wait_until(lambda: deployment.record(), "the batch")
        signal.abort()

    threading.Thread(target=stop).start()
    (status,) = deployment.migrations(database).run_sync(
        fixed_batch_size=10, signal=signal, check=False
    )

    assert (status.state, status.processed) == ("cancelled", 10)


@pytest.mark.parametrize("redact", [False, True], ids=["development", "production"])
def test_a_dry_run_changes_nothing(deploy, database, redact):
    deployment = deploy(redact=redact).seed(150)
    migrations = deployment.migrations(database, "migrations:notify", limits=UNTIMED)

    (status,) = migrations.run_sync(dry_run=True)

    assert (status.state, status.processed, status.changed) == ("not_started", 100, None)
    assert (status.limiting, status.batch_size > 100) == ("functions_scheduled", True)
    assert deployment.visits() == {0: 150}
    assert deployment.call("testing:statuses") == []
    assert database.stat().st_size == 0


def test_a_dry_run_shows_examples_from_where_the_run_would_start(deployment, database, caplog):
    migrations = half_run(deployment.seed(10).seed(1, status="next"), database)

    migrations.run_sync(dry_run=True)

    (example,) = [message for message in caplog.messages if "Example change" in message]
    before, after = example.split("after:")
    assert ("'next'" in before, "priority" in before, "priority: 1" in after) == (True, False, True)
    assert deployment.visits() == {1: 10, 0: 1}


def test_a_dry_run_of_a_reset_changes_nothing(deployment, database):
    migrations = deployment.seed(20).migrations(database)
    migrations.run_sync()
    before = deployment.record()

    (status,) = migrations.run_sync(NAME, reset=True, dry_run=True)

    assert (status.processed, deployment.record(), deployment.visits()) == (20, before, {1: 20})


@pytest.mark.parametrize("action", [None, "drop", "lose", "late"])
@pytest.mark.parametrize("start", ["nothing", "failed at once", "half", "done"])
def test_a_reset_happens_once(deployment, database, start, action):
    migrations = deployment.migrations(database)
    deployment.seed(30, status="broken" if start == "failed at once" else "pending")
    if start == "failed at once":
        start_component(deployment)
        deployment.call("testing:mend")
    elif start == "half":
        half_run(deployment, database)
    elif start == "done":
        migrations.run_sync()
    before = deployment.visits()
    deployment.inject(*[{"action": action}] * 2)

    (status,) = migrations.run_sync(NAME, reset=True, fixed_batch_size=4)

    assert (status.state, status.processed) == ("done", 30)
    assert deployment.visits() == {visits + 1: jobs for visits, jobs in before.items()}


@pytest.mark.parametrize("action", [None, "lose", "late"])
@pytest.mark.parametrize(("more", "visits"), [(0, {1: 30}), (1, {1: 20, 2: 10})])
def test_a_cursor_rewinds_once(deployment, database, action, more, visits):
    migrations = half_run(deployment.seed(30), database)
    cursor = migrations.status_sync(NAME)[0].cursor
    if more:
        migrations.run_sync(fixed_batch_size=10, **stop_after(2))
    deployment.inject({"action": action})

    migrations.run_sync(NAME, cursor=cursor, fixed_batch_size=4)

    assert deployment.visits() == visits


def test_a_bad_cursor_loses_nothing(deployment, database):
    migrations = half_run(deployment.seed(30), database)
    before = deployment.record()

    failure(migrations, NAME, cursor="[nonsense", match="give it again")

    assert deployment.record() == before


def test_a_reset_that_is_stopped_before_its_first_batch_is_not_done(deployment, database):
    migrations = deployment.seed(5).migrations(database)
    migrations.run_sync()
    signal = Signal()

    def throttle():
        signal.abort()
        return True

    with pytest.raises(MigrationIncompleteError):
        migrations.run_sync(NAME, reset=True, signal=signal, throttle=throttle)


def test_no_cursor_is_sent_otherwise(deployment, database):
    half_run(deployment.seed(30), database).run_sync()

    assert {tuple(sorted(request["args"])) for request in deployment.requests(BATCH)} == {
        ("batchSize", "dryRun", "name", "room")
    }


def test_a_deployment_lists_what_has_started(deployment, database):
    asked = ConvexDeployment(deployment.url, key=KEY)
    assert asked.started_sync() == []

    deployment.migrations(database, "ranged:openJobs").run_sync()
    start_component(deployment)

    assert asked.started_sync() == ["ranged:openJobs", NAME]
