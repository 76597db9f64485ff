"""`status`, `cancel`, `plot` and `demo`."""

import json
import re

from carpool.migrations import Migrations, Progress
from tests.migrations.helpers import increment, stop_after

AWKWARD = "[red]$x^$ :smile: \x1b[2J\r\n"


def half_done(app, name="increment"):
    migrations = Migrations(app.url)
    migrations.define(name, "items")(increment)
    migrations.run_sync(**stop_after(1))
    return migrations


def test_status_reads_the_database_alone(carpool, app):
    assert carpool("status", "--db", "app.db").out == "No migration has started in this database.\n"
    half_done(app)
    carpool.environment["CARPOOL_DATABASE_URL"] = app.url
    _, row, _, note = carpool("status").out.splitlines()
    assert note.endswith("stopped by signal")
    assert row.split()[:6] == ["increment", "cancelled", "100", "100", "1", "0"]
    (status,) = carpool.json("status", "increment")
    assert (status["state"], status["processed"], status["finished_at"]) == ("cancelled", 100, None)


def test_watching_ends_when_all_are_done(carpool, app):
    migrations = half_done(app)
    with carpool.start("status", "--db", "app.db", "--watch", "--json") as watcher:
        first = watcher.stdout.readline()
        migrations.run_sync()
        lines = [first, *watcher.stdout]
    states = [json.loads(line)[0]["state"] for line in lines]
    assert (states[0], states[-1], watcher.returncode) == ("cancelled", "done", 0)


def test_cancelling_what_is_not_running_does_not_stop_the_next_run(carpool, app):
    migrations = half_done(app)
    assert "is not running (cancelled)" in carpool("cancel", "increment", "--db", "app.db").out
    assert migrations.run_sync()[0].state == "done"


def test_names_and_values_stay_data_on_a_terminal(carpool, app):
    carpool.write(f"migrations.define({AWKWARD!r}, 'items')(lambda ctx, row: {{'n': {AWKWARD!r}}})")
    for arguments in ["run", "backfill.py", "--dry-run"], ["run", "backfill.py"], ["status"]:
        out = carpool(*arguments, "--db", "app.db").out
        assert r"[red]$x^$ :smile: \x1b[2J\r" in out
        assert "\x1b" not in out
    assert carpool.json("status", "--db", "app.db")[0]["name"] == AWKWARD


def test_a_plot_has_the_size_and_each_limit(carpool, app):
    half_done(app, AWKWARD)
    carpool("plot", AWKWARD, "--db", "app.db", "-o", "run.svg")
    labels = re.findall("<!-- (.*) -->", (carpool.folder / "run.svg").read_text())
    assert {"batch size", "bytes_read (16 MiB)", "time (1 s)"} <= set(labels)
    assert "cannot write" in carpool("plot", AWKWARD, "--db", "app.db", "-o", "a/b", exits=2).err


def test_a_step_is_plotted_with_its_own_metrics(carpool, app):
    migrations = Migrations(app.url)
    step = migrations.step("remote", limits={"rows": 50, "unreported": 1})
    step(lambda cursor, size: Progress(1, 5, True, {"rows": 5}))
    migrations.run_sync()
    carpool("plot", "remote", "--db", "app.db", "-o", "run.png")
    assert (carpool.folder / "run.png").read_bytes().startswith(b"\x89PNG")


def test_state_that_may_not_be_read_is_explained(carpool, postgres):
    postgres.items(300)
    half_done(postgres)
    postgres.sql("DROP ROLE IF EXISTS guest; CREATE ROLE guest LOGIN")
    url = postgres.url.replace("postgres@", "guest@")
    (line,) = carpool("status", "--db", url, exits=2).err.splitlines()
    assert "permission denied for table carpool_migrations" in line


def test_the_demo_saves_queries_and_transactions_and_recovers(carpool):
    out = carpool("demo").out
    rows = re.findall(r"^ (a query each|Batcher|adaptive|fixed [\d,]+)((?: +[\d,]+ )+)", out, re.M)
    counts = {label: [int(n) for n in row.replace(",", "").split()] for label, row in rows}
    assert counts["a query each"][0] == 10_000 > 100 * counts["Batcher"][0]
    assert counts["adaptive"][0] < counts["fixed 100"][0] / 5
    assert counts["fixed 10,000"][1] > 0
    assert out.count("Checked") == 3 and " are wrong:" in out
    assert list(carpool.folder.iterdir()) == []
