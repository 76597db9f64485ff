"""Operating a run from another process: the gate, pausing, a time window and bad rows."""

import json
import os
import socket

import numpy as np
import pytest

from carpool.cli._report import as_json
from carpool.migrations import Change, Status
from tests.cli.conftest import INCREMENT
from tests.servers import wait_until

DB = "--db", "app.db"
SKIP_HUNDREDS = """
import os

@migrations.define("m", "items", skip_on=ValueError)
def fn(ctx, row):
    if row["id"] % 100 == 0 and not os.path.exists(f"mended {row['id']}"):
        raise ValueError("too \\x1b[1mround")
    return {"n": row["n"] + 1}
"""
# Takes each row's batch slowly until a file appears.
HELD = """
import os, time

@migrations.define("m", "items", limits=Limits(time=None))
def fn(ctx, row):
    if not os.path.exists("hurry"):
        time.sleep(0.02)
    return {"n": row["n"] + 1}
"""


def test_the_gate_opens_only_when_all_are_done(carpool, app):
    carpool.write(INCREMENT, "migrations.update('last', 'items', set='n = n + 10')")
    assert "knows of no migration" in carpool("status", "--check", *DB, exits=3).err
    assert app.tables() == {"items"}
    carpool("run", "backfill.py", "increment")
    carpool("status", "--check", *DB)
    assert "last" in carpool("status", "--check", "last", *DB, exits=3).err
    statuses = carpool.json("status", "--check", "--file", "backfill.py", exits=3)
    assert [each["state"] for each in statuses] == ["done", "not_started"]
    carpool("run", "backfill.py")
    carpool("status", "--check", "--file", "backfill.py")
    assert app.column() == [11] * 300


def test_pausing_and_resuming(carpool, app):
    carpool.write(HELD)
    with carpool.start("run", "backfill.py", "--fixed-batch-size", 1, "--pause", "200ms") as runner:
        try:
            runner.stdout.readline()
            assert "will wait" in carpool("pause", "m", *DB).out
            (paused,) = wait_until(
                lambda: [each for each in carpool.json("status", *DB) if each["waiting_for"]],
                "the runner to pause",
            )
            assert (paused["state"], paused["total"]) == ("paused", 300)
            assert paused["runner"] == f"{socket.gethostname()}:{runner.pid}"
            app.add("items", "n", 0)
            shown = carpool("status", *DB).out
            assert f"m: {paused['processed']} of 300 rows" in shown
            assert f"run by {paused['runner']}, waiting for " in shown
            assert "running" in carpool("forget", "m", *DB, exits=2).err
            assert carpool("resume", "m", *DB).out == "m goes on\n"
            wait_until(lambda: sum(app.column()) > paused["processed"] + 1, "more rows")
            (running,) = carpool.json("status", *DB)
            assert (running["state"], running["rate"] > 0, running["eta"] > 0) == ("running", 1, 1)
            carpool("cancel", "m", *DB)
            assert runner.wait() == 3
        finally:
            runner.kill()


def test_max_time_ends_the_whole_series_and_the_next_run_resumes(carpool, app):
    carpool.write(HELD, "migrations.update('last', 'items', set='n = n + 10')")
    window = "--max-time", "300ms", "--fixed-batch-size", 1
    statuses = carpool.json("run", "backfill.py", *window, exits=3)
    assert [each["state"] for each in statuses] == ["cancelled", "not_started"]
    (carpool.folder / "hurry").touch()
    carpool("run", "backfill.py", "--max-time", "1h", "--max-lag", "5")
    assert app.column() == [11] * 300
    carpool("run", "backfill.py", "--max-time", "1us")


def test_skipped_rows_are_listed_retried_and_accepted(carpool, app):
    carpool.write(SKIP_HUNDREDS)
    out = carpool("run", "backfill.py", exits=3).out
    assert "m: partial, 300 rows scanned, 297 changed, 3 skipped" in out
    assert "  100: ValueError: too \\x1b[1mround\n" in out
    assert "3 rows skipped" in carpool("status", "--check", *DB, exits=3).out
    (carpool.folder / "mended 200").touch()
    carpool("run", "backfill.py", exits=3)
    error = "ValueError: too \x1b[1mround"
    assert carpool.json("skipped", "m", *DB) == [{"key": k, "error": error} for k in (100, 300)]
    assert "m: done" in carpool("run", "backfill.py", "--accept-skipped").out
    assert app.column() == [int(key not in (100, 300)) for key in range(1, 301)]


def test_a_dry_run_of_everything_lists_the_rows_that_would_fail(carpool, app):
    carpool.write("migrations.define('m', 'items')(lambda _, row: {'n': 1 // (row['id'] % 150)})")
    out = carpool("run", "backfill.py", "--dry-run-all", exits=1).out
    assert "300 rows scanned" in out
    assert "2 rows would fail:\n  150: ZeroDivisionError" in out
    assert (app.column(), app.tables()) == ([0] * 300, {"items"})


def test_a_dry_run_says_whose_changes_it_lacked(carpool, app):
    carpool.write(INCREMENT, "migrations.define('m', 'items')(lambda _, row: {'n': 1 / row['n']})")
    done = carpool("run", "backfill.py", "--dry-run", exits=1)
    assert "patch items 1: n = 1 (was 0)" in done.out
    assert "without" in done.err.partition("ZeroDivisionError")[2]


def test_forgetting_starts_it_over(carpool, app):
    carpool("run", "backfill.py")
    assert "is forgotten" in carpool("forget", "increment", "--file", "backfill.py").out
    assert carpool.json("status", *DB) == []
    carpool("run", "backfill.py")
    assert app.column() == [2] * 300


def test_a_finished_name_does_not_cover_another_table(carpool, app):
    app.items(3, table="others")
    carpool("run", "backfill.py")
    carpool.write(INCREMENT.replace("items", "others"))
    for command in ["run"], ["status", "--check", "--file"]:
        assert "'items'" in carpool(*command, "backfill.py", exits=2).err


@pytest.mark.posix
@pytest.mark.parametrize("room", [0, 100_000], ids=["for the state", "for the rows"])
def test_a_full_disk(carpool, app, room):
    limit = os.path.getsize(carpool.folder / "app.db") + room
    carpool.write(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
        migrations.define("m", "items")(lambda ctx, row: {{"n": "x" * 10_000}})
        """)
    error = carpool("run", "backfill.py", exits=1).err
    assert ("disk" in error, "Traceback" in error, error.count("\n") <= 2) == (True, False, True)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_full_disk_for_the_output(carpool, app, flags):
    with open("/dev/full", "w") as full, carpool.start("status", *DB, *flags, stdout=full) as done:
        _, error = done.communicate()
    assert (done.returncode, error) == (1, "carpool: [Errno 28] No space left on device\n")


def test_an_edit_is_refused_until_it_is_accepted(carpool, app):
    carpool.write("migrations.update('m', 'items', set='n = 1', where='id <= 5')")
    carpool("run", "backfill.py")
    carpool.write("migrations.update('m', 'items', set='n = 1')")
    assert "where='id <= 5'" in carpool("run", "backfill.py", exits=2).err
    assert "m: already done" in carpool("run", "backfill.py", "m", "--accept-edit").out
    carpool("status", "--check", "--file", "backfill.py")


def test_each_migration_of_a_series_is_told_once_and_in_order(carpool, app):
    carpool.write("for name in 'abcd': migrations.update(name, 'items', set='n = n + 1')")
    carpool("run", "backfill.py", "a", "c")
    lines = carpool("run", "backfill.py", "--fixed-batch-size", 300).out.splitlines()
    assert [line.partition(",")[0] for line in lines if "done" in line] == [
        "a: already done",
        "b: done",
        "c: already done",
        "d: done",
    ]


def test_a_pause_outlasts_the_command_that_it_held(carpool, app):
    assert "next run will wait" in carpool("pause", "increment", "--file", "backfill.py").out
    (status,) = carpool.json("run", "backfill.py", "--max-time", "1s", exits=3)
    assert (status["state"], status["stopped_by"], sum(app.column())) == ("paused", "max_time", 0)
    assert "not running" in carpool("resume", "increment", *DB).out


def test_a_mistaken_duration_is_quoted_as_it_was_typed(carpool):
    assert "'1:30'" in carpool("run", "backfill.py", "--max-time", "1:30", exits=2).err


def test_arrays_in_a_preview_are_numbers():
    values = {"v": np.arange(2000) / 2, "n": np.int64(1), "bad": np.array([np.inf])}
    (shown,) = json.loads(as_json([Status(name="m", preview=[Change("patch", "t", 1, values)])]))
    expected = {"v": [n / 2 for n in range(2000)], "n": 1, "bad": ["inf"]}
    assert shown["preview"][0]["values"] == expected
