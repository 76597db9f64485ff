"""State that was written in format 1 reads as it did then, and resumes."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from bson import json_util

from tests.migrations.format_1 import scenarios

HERE = Path(__file__).parent


def restore(db, store):
    if store == "mongo":
        for name, dumped in json_util.loads((HERE / "mongo.json").read_text()).items():
            db.create(name, dumped["documents"])
            for index, about in dumped["indexes"].items():
                if index != "_id_":
                    fields, unique = [tuple(f) for f in about["key"]], about.get("unique", False)
                    db.database[name].create_index(fields, name=index, unique=unique)
        return
    with db.connect() as connection:
        run = connection.executescript if store == "sqlite" else connection.execute
        run((HERE / f"{store}.sql").read_text())


@pytest.fixture(params=["sqlite", "postgres", "mongo"])
def store(request):
    return request.param


@pytest.fixture
def db(request, store):
    db = request.getfixturevalue(store)
    restore(db, store)
    return db


@pytest.fixture
def reported(store):
    """Each migration's status and history, as the release that wrote them gave them."""
    return json.loads((HERE / f"{store}.status.json").read_text())


@pytest.fixture
def migrations(db):
    return scenarios.define(db, mended=True)


def contents(db):
    return {table: db.rows(table) for table in db.tables()}


def test_reading_gives_what_it_gave_and_writes_nothing(db, migrations, reported):
    before = contents(db)
    for status in migrations.status_sync():
        now = json.loads(json.dumps(dataclasses.asdict(status), default=str))
        now["history"] = migrations.history_sync(status.name)["rows"].tolist()
        then = reported[status.name]
        assert {field: now[field] for field in then} == then
    assert contents(db) == before


def test_every_migration_resumes(db, migrations):
    statuses = migrations.run_sync()
    assert {(status.state, status.processed) for status in statuses} == {("done", scenarios.ROWS)}
    for table in scenarios.TABLES:
        assert db.column(table=table) == [1] * scenarios.ROWS


@pytest.mark.parametrize("store", ["postgres", "mongo"])
def test_shards_resume_as_shards(db, migrations):
    with ThreadPoolExecutor(3) as threads:
        (status,) = migrations.run_sync("sharded", shards=3, executor=threads)
    assert (status.processed, db.column(table="sharded")) == (scenarios.ROWS, [1] * scenarios.ROWS)


def test_cursors_stay_valid(db, migrations, reported):
    cursors = {name: then["cursor"] for name, then in reported.items() if then["state"] != "done"}
    for name, cursor in cursors.items():
        if cursor is not None:
            (status,) = migrations.run_sync(name, cursor=cursor)
            assert status.state == "done"
            assert name == "remote" or db.column(table=name) == [1] * scenarios.ROWS
