"""The command runs as users run it: in a process of its own, from a folder of theirs."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests.migrations.conftest import postgres, postgres_server, sqlite  # noqa: F401

PRELUDE = """\
from carpool.migrations import *

migrations = Migrations("sqlite:///app.db")
"""
INCREMENT = """
@migrations.define("increment", "items")
def increment(ctx, row):
    return {"n": row["n"] + 1}
"""


class Shell:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {k: v for k, v in os.environ.items() if k != "CARPOOL_DATABASE_URL"}

    def write(self, *parts, name="backfill.py", prelude=PRELUDE):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(prelude + "".join(map(textwrap.dedent, parts)), encoding="utf-8")

    def start(self, *arguments, **streams):
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "carpool", *map(str, arguments)],
            cwd=self.folder,
            env=self.environment,
            encoding="utf-8",
            **({"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams),
        )

    def __call__(self, *arguments, exits=0):
        with self.start(*arguments) as process:
            process.out, process.err = process.communicate()
        assert process.returncode == exits, process.out + process.err
        return process

    def json(self, *arguments, exits=0):
        return json.loads(self(*arguments, "--json", exits=exits).out, parse_constant=pytest.fail)


@pytest.fixture
def carpool(tmp_path):
    return Shell(tmp_path)


@pytest.fixture
def app(carpool, sqlite):  # noqa: F811
    """300 rows in app.db, and backfill.py with one migration."""
    sqlite.items(300)
    carpool.write(INCREMENT)
    return sqlite
