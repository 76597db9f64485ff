"""`carpool.cli.execute`: the commands on objects that another program has found."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool.cli import execute
from carpool.migrations import Migrations
from tests.migrations import backends
from tests.migrations.helpers import increment


@pytest.fixture
def project(sqlite, tmp_path):
    """Two objects on one database, and a third that has a name of theirs on another."""
    other = backends.Sqlite(tmp_path / "other.db")
    found = []
    for db, name in (sqlite, "first"), (sqlite, "second"), (other, "first"):
        found.append(Migrations(db.url))
        found[-1].define(name, "items")(increment)
    for db in sqlite, other:
        db.items(2)

    def manage(*arguments):
        return execute(arguments, migrations=found, program="manage.py carpool")

    manage.counts = lambda: (sqlite.column()[0], other.column()[0])
    return manage


def test_commands_reach_the_objects_that_define_a_name(project, capsys):
    assert (project("run", "first"), project.counts()) == (0, (1, 1))
    assert project("status", "--check") == 3
    assert (project("run"), project.counts()) == (0, (2, 1))
    assert (project("forget", "second"), project("run"), project.counts()) == (0, 0, (3, 1))
    capsys.readouterr()
    assert project("status", "--json") == 0
    listed = json.loads(capsys.readouterr().out)
    assert [each["name"] for each in listed] == ["first", "second", "first"]


def test_no_command_takes_a_file(project, capsys):
    assert project("run", "--help") == 0
    usage = capsys.readouterr().out.splitlines()[0]
    assert re.fullmatch(r"Usage: manage.py carpool run \[OPTIONS] \W*NAME\W*", usage)
    assert (project("status", "--file", "a.py"), project("run", "frist")) == (2, 2)
    assert "Did you mean 'first'" in capsys.readouterr().err


def test_it_runs_in_any_thread_and_leaves_logging_as_it_was(project):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(project, "run", "--json").result() == 0
    logger = logging.getLogger("carpool")
    assert (logger.level, logger.propagate, project.counts()) == (logging.NOTSET, True, (2, 1))
