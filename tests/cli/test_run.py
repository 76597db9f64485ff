import os
import re
import signal
import subprocess

import pytest

from tests.cli.conftest import INCREMENT
from tests.servers import free_port

FAIL_AT_150 = """
@migrations.define("fail", "items")
def fail(ctx, row):
    print("chatter")
    assert row["id"] != 150, "not this one"

migrations.update("last", "items", set="n = n + 10")
"""
# Waits an hour after its first batch, which it announces on standard output.
STALLED = "run", "backfill.py", "--pause", "1h"


def test_a_run_changes_each_row_once_and_a_second_skips_it(carpool, app):
    first = carpool("run", "backfill.py").out
    assert "increment: 100 of 300 rows (33%), batch size" in first
    assert first.endswith("increment: done, 300 rows scanned, 300 changed, in 2 batches\n")
    assert carpool("run", "backfill.py").out == "increment: already done\n"
    assert app.column() == [1] * 300


def test_a_failure_names_the_row_and_ends_the_series(carpool, app):
    carpool.write(INCREMENT, FAIL_AT_150)
    error = carpool("run", "backfill.py", exits=1).err
    assert "fail stopped at items.id = 150: AssertionError: not this one" in error
    assert re.findall(r'File ".*?(\w+\.py)"', error) == ["backfill.py"]
    assert app.column() == [1] * 300


@pytest.mark.parametrize("patch", ["json.loads('{')", "{'n': 'text'}"])
def test_a_traceback_has_no_frame_of_a_library(carpool, postgres, patch):
    postgres.items(3)
    carpool.write(f"import json\nmigrations.define('m', 'items')(lambda ctx, row: {patch})")
    error = carpool("run", "backfill.py", "--db", postgres.url, exits=1).err
    assert re.findall(r'File ".*?(\w+\.py)"', error) == ["backfill.py"] * ("json" in patch)
    assert re.search(r"items.id = 1: .*\n0 rows are done", error, re.DOTALL)


def test_a_name_that_looks_like_a_password_is_shown(carpool, app):
    name = "reset_password=null"
    carpool.write(INCREMENT.replace('"increment"', repr(name)))
    assert f"{name}: done" in carpool("run", "backfill.py", name).out
    assert carpool.json("status", "--db", "app.db")[0]["name"] == name


def test_json_is_alone_on_standard_output(carpool, app):
    carpool.write("import os; os.write(1, b'at import')\n", INCREMENT, FAIL_AT_150)
    statuses = carpool.json("run", "backfill.py", exits=1)
    assert [(each["name"], each["state"], each["processed"]) for each in statuses] == [
        ("increment", "done", 300),
        ("fail", "failed", 100),
        ("last", "not_started", 0),
    ]


def test_sys_exit_in_a_migration_is_no_success(carpool, app):
    carpool.write("import sys; migrations.define('m', 'items')(lambda ctx, row: sys.exit(0))")
    assert [each["processed"] for each in carpool.json("run", "backfill.py", exits=1)] == [0]


def test_json_lists_what_ran_before_one_that_cannot_start(carpool, app):
    carpool.write(INCREMENT, "migrations.update('next', 'nothing', set='n = 1')")
    statuses = carpool.json("run", "backfill.py", exits=2)
    assert [each["state"] for each in statuses] == ["done", "not_started"]


def test_a_dry_run_shows_its_changes_and_writes_nothing(carpool, app):
    carpool.write(
        INCREMENT,
        """
        @migrations.define("odd", "items", initial_batch_size=1)
        def odd(ctx, row):
            return {"n": float("inf")}

        migrations.step("remote")(lambda cursor, size: 1 / 0)
        """,
    )
    out = carpool("run", "backfill.py", "--dry-run").out
    assert "  patch items 1: n = 1 (was 0)\n" in out
    assert "and 80 more" in out
    assert out.count("skipped remote") == 1
    _, odd, _ = carpool.json("run", "backfill.py", "--dry-run")
    change = {"action": "patch", "table": "items", "key": 1, "values": {"n": "inf"}}
    assert odd["preview"] == [change | {"before": {"id": 1, "n": 0}}]
    assert (app.column(), app.tables()) == ([0] * 300, {"items"})


def test_reset_cursor_and_a_fixed_size(carpool, app):
    carpool.write(INCREMENT, FAIL_AT_150)
    _, failed, _ = carpool.json("run", "backfill.py", exits=1)
    (again,) = carpool.json("run", "backfill.py", "increment", "--reset", "--fixed-batch-size", 30)
    assert again["batches"] == 10
    carpool("run", "backfill.py", "increment", "--cursor", failed["cursor"], "--pause", "0.001")
    assert app.column() == [2] * 100 + [3] * 200


@pytest.mark.posix
@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "cancel"])
def test_stopping_leaves_a_run_that_resumes(carpool, app, how):
    with carpool.start(*STALLED) as runner:
        runner.stdout.readline()
        if how == "cancel":
            assert "will stop" in carpool("cancel", "increment", "--db", "app.db").out
        else:
            runner.send_signal(getattr(signal, how))
        _, error = runner.communicate()
    assert runner.returncode == 3
    assert error == "increment is not finished: it was cancelled. Run again to go on.\n"
    assert app.column() == [1] * 100 + [0] * 200
    carpool("run", "backfill.py")
    assert app.column() == [1] * 300


@pytest.mark.parametrize("call", ["wait", "lambda *row: asyncio.to_thread(wait, *row)"])
def test_a_stopped_run_exits_though_a_call_never_returns(carpool, app, call):
    carpool.write(f"""
        import asyncio, threading

        def wait(ctx, row):
            threading.Event().wait()

        migrations.define("hung", "items", external=True)({call})
        """)
    assert "reached max_time" in carpool("run", "backfill.py", "--max-time", "1s", exits=3).err


@pytest.mark.posix
def test_a_second_ctrl_c_rolls_the_batch_back(carpool, app):
    carpool.write("""
        import asyncio

        @migrations.define("stuck", "items")
        async def stuck(ctx, row):
            await ctx.execute("UPDATE items SET n = 7")
            print("stuck", flush=True)
            await asyncio.Event().wait()
        """)
    with carpool.start("run", "backfill.py") as runner:
        for expected in "stuck", "Stopping":
            assert runner.stdout.readline().startswith(expected)
            runner.send_signal(signal.SIGINT)
        _, error = runner.communicate()
    assert (runner.returncode, "Traceback" in error) == (3, False)
    assert app.column() == [0] * 300


def test_a_second_runner_gives_way(carpool, app):
    with carpool.start(*STALLED) as runner:
        try:
            runner.stdout.readline()
            second = carpool("run", "backfill.py", exits=3)
        finally:
            runner.kill()
    assert "Waiting to see if its runner is alive" in second.out
    assert "is being run by another process" in second.err
    assert app.column() == [1] * 100 + [0] * 200


@pytest.mark.posix
def test_a_terminal_gets_a_bar(carpool, app):
    ours, theirs = os.openpty()
    carpool.environment |= {"TERM": "xterm", "COLUMNS": "80"}
    with carpool.start(*STALLED, stdout=theirs, stderr=subprocess.DEVNULL) as runner:
        shown = b""
        while b"limited by" not in shown:
            shown += os.read(ours, 4096)
        runner.kill()
    os.close(ours), os.close(theirs)
    assert "\N{BOX DRAWINGS HEAVY HORIZONTAL}".encode() in shown
    assert b"100 of 300 rows (33%)" in shown


def test_db_and_state_schema_override_the_file_and_shards_run(carpool, app, postgres):
    postgres.items(500)
    where = "--db", postgres.url, "--state-schema", "ops"
    carpool.write(INCREMENT.replace("    return", "    print('from a worker')\n    return"))
    (status,) = carpool.json("run", "backfill.py", "--shards", 2, *where)
    assert (status["state"], postgres.column(), app.column()) == ("done", [1] * 500, [0] * 300)
    assert [each["name"] for each in carpool.json("status", *where)] == ["increment"]
    assert carpool.json("status", "--db", postgres.url) == []


@pytest.mark.parametrize("workers", [1, 2])
def test_a_scheduler_gets_a_shard_for_each_worker(carpool, postgres, workers):
    from distributed import LocalCluster

    postgres.items(500)
    carpool.write("import os\nmigrations.define('m', 'items')(lambda ctx, row: {'n': os.getpid()})")
    with LocalCluster(
        n_workers=workers, processes=False, protocol="tcp", dashboard_address=None
    ) as cluster:
        carpool(
            "run", "backfill.py", "--db", postgres.url, "--scheduler", cluster.scheduler_address
        )
    assert postgres.column() == [os.getpid()] * 500
    assert len(postgres.rows("carpool_checkpoints")) == workers


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "Missing argument"),
        (["pause", "--db", "app.db"], "Missing argument"),
        (["plot", "m", "--db", "app.db"], "Missing option"),
        (["run", "backfill.py", "incremnt"], "Did you mean 'increment'?"),
        (["run", "backfill.py", "--reset"], "--reset needs the names"),
        (["run", "backfill.py", "--pause", "soon"], "--pause='soon' is not a duration"),
        (["run", "backfill.py", "--pause", "-1"], "--pause must be a duration of zero or more"),
        (["run", "backfill.py", "--fixed-batch-size", "0"], "--fixed-batch-size"),
        (["run", "backfill.py", "--cursor", "x"], "is not a cursor"),
        (["run", "backfill.py", "--shards", "2"], "shards do not work on SQLite"),
        (["run", "backfill.py", "--db", "ap.db"], "'ap.db' does not exist"),
        (["run", "backfill.py", "--db", "oracle://h/db"], "the scheme 'oracle'"),
        (["run", "backfill.py", "--max-time", "1 night"], "--max-time='1 night' is not a"),
        (["run", "backfill.py", "--replica", "other.db"], "--replica needs --max-lag"),
        (["run", "backfill.py", "--state-schema", ""], "--state-schema must be"),
        (["run", "backfill.py", "--scheduler", "nope://x"], "unknown address scheme"),
        (["status"], "Pass --db URL, or set CARPOOL_DATABASE_URL"),
        (["status", "--db", "backfill.py"], "not a database"),
        (["cancel", "other", "--db", "app.db"], "there is no migration 'other'"),
    ],
)
def test_wrong_usage_is_explained_and_writes_nothing(carpool, app, arguments, message):
    done = carpool(*arguments, exits=2)
    assert message in done.err
    assert done.err.count("\n") <= 2
    assert app.tables() == {"items"}


def test_an_unknown_table_gets_the_nearest_name(carpool, app):
    carpool.write(INCREMENT.replace('"items"', '"itmes"'))
    assert "Did you mean 'items'?" in carpool("run", "backfill.py", exits=2).err


@pytest.mark.parametrize(
    ("arguments", "exits"),
    [
        (["status", "--db", "{}"], 1),
        (["run", "backfill.py", "--db", "{}"], 1),
        (["run", "backfill.py", "{}"], 2),
        (["run", "{}"], 2),
        (["demo", "{}"], 2),
        (["run", "leaky.py"], 1),
    ],
)
def test_no_output_shows_a_password(carpool, app, arguments, exits):
    url = f"postgresql://me:hunter2@127.0.0.1:{free_port()}/shop"
    leaky = f"migrations.define('m', 'items')(lambda ctx, row: open({url!r}))"
    carpool.write(leaky, name="leaky.py")
    done = carpool(*(each.format(url) for each in arguments), exits=exits)
    assert "***" in done.err
    assert "hunter2" not in done.out + done.err
