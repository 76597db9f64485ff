"""`--schema` and `--jobs`."""

import json
import threading

import pytest

from carpool.cli import execute
from tests.migrations import backends
from tests.migrations.conftest import *  # noqa: F403 - the fixtures of the servers
from tests.migrations.helpers import increment, unhurried


class Fleet:
    """Three tenants, and a table of the same name outside them."""

    def __init__(self, db, capsys):
        self.db, self._capsys = db, capsys
        self.schemas = [f"{db.database}_{letter}" for letter in "abc"]
        self.pattern = f"{db.database}_*"
        db.items(1)
        for schema in self.schemas:
            db.sql(f"CREATE SCHEMA {schema}")
            db.sql(f"CREATE TABLE {schema}.items (id integer PRIMARY KEY, n integer)")
            db.sql(f"INSERT INTO {schema}.items VALUES (1, 0)")
        self.migrations = unhurried(db.url)
        self.migrations.define("m", "items")(increment)

    def __call__(self, *arguments, status=0, defined=True):
        found = [self.migrations if defined else unhurried(self.db.url)]
        outcome = execute(arguments, migrations=found)
        self.out, self.err = self._capsys.readouterr()
        assert outcome == status, self.out + self.err
        return self.out

    def counts(self):
        assert self.db.column() == [0]
        return [self.db.sql(f"SELECT n FROM {schema}.items")[0][0] for schema in self.schemas]


@pytest.fixture
def fleet(request, capsys):
    fleet = Fleet(db := request.getfixturevalue(getattr(request, "param", "postgres")), capsys)
    yield fleet
    for schema in fleet.schemas if isinstance(db, backends.Mysql) else ():
        db.sql(f"DROP SCHEMA {schema}")


@pytest.mark.parametrize("fleet", ["postgres", "mysql"], indirect=True)
def test_a_run_goes_on_past_a_failure_and_the_gate_waits_for_all(fleet):
    a, b, c = fleet.schemas
    fleet.db.sql(f"UPDATE {a}.items SET n = NULL")
    printed = fleet("run", "--schema", fleet.pattern, status=1)
    rows = [line.split()[:3] for line in printed.splitlines()]
    for schema, state in (a, "failed"), (b, "done"), (c, "done"):
        assert [f"{schema}:", "m", state] in rows
    assert "1 of 3 schemas" in fleet.err
    fleet("status", "--schema", fleet.pattern, "--check", status=3)
    fleet("status", "--schema", f"{b}, {c}", "--check")

    fleet.db.sql(f"UPDATE {a}.items SET n = 0")
    listed = json.loads(fleet("run", "--schema", a, "--schema", fleet.pattern, "--json"))
    assert [(each["schema"], each["state"]) for each in listed] == [(s, "done") for s in (a, b, c)]
    fleet("status", "--schema", fleet.pattern, "--check", "--jobs", "3")
    assert fleet.counts() == [1, 1, 1]


def test_jobs_run_at_once(fleet):
    barrier = threading.Barrier(3, timeout=60)
    fleet.migrations.define("together", "items")(lambda ctx, row: {"n": barrier.wait() + 1})
    fleet("run", "together", "--schema", fleet.pattern, "--jobs", "3")
    assert sorted(fleet.counts()) == [1, 2, 3]


def test_a_tenant_without_the_table_fails_alone(fleet):
    fleet.db.sql(f"ALTER TABLE {fleet.schemas[1]}.items RENAME TO old")
    fleet("run", "--schema", fleet.pattern, status=1)
    fleet.db.sql(f"ALTER TABLE {fleet.schemas[1]}.old RENAME TO items")
    assert fleet.counts() == [1, 0, 1]


def test_without_a_file_the_gate_sees_what_other_tenants_have_run(fleet):
    fleet.migrations.define("second", "items")(increment)
    fleet("run", "m", "--schema", fleet.pattern)
    fleet("status", "--schema", fleet.pattern, "--check", defined=False)
    fleet("run", "--schema", fleet.schemas[0])
    fleet("status", "--schema", fleet.pattern, "--check", defined=False, status=3)
    assert "2 of 3 schemas" in fleet.err


def test_a_dry_run_and_the_other_commands(fleet):
    assert fleet("run", "--schema", fleet.pattern, "--dry-run").count("n = 1 (was 0)") == 3
    answers = json.loads(fleet("pause", "m", "--schema", fleet.pattern, "--json"))
    assert {k: v[0]["state"] for k, v in answers.items()} == dict.fromkeys(fleet.schemas, "paused")
    fleet("resume", "m", "--schema", fleet.pattern)
    fleet("run", "--schema", fleet.pattern, "--max-time", "0", status=3)
    assert fleet.counts() == [0, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["run", "--schema", "nobody_*"], "matches 'nobody_*'"),
        (["status", "--check", "--schema", "nobody"], "matches 'nobody'"),
        (["run", "--schema", ""], "empty"),
        (["run", "--jobs", "2"], "--schema"),
        (["run", "--schema", "public", "--state-schema", "x"], "its own state"),
        (["status", "absent", "--schema", "public"], "absent"),
    ],
)
def test_mistakes(fleet, arguments, reason):
    fleet(*arguments, status=2)
    assert reason in fleet.err
