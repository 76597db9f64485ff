"""Each backend is a fixture of its own name. `db` and the like run a test on several."""

from dataclasses import replace

import pytest

from carpool.migrations import Migrations
from carpool.migrations.stores._mongodb import connection as _mongodb
from carpool.migrations.stores._mysql import session as _mysql
from carpool.migrations.stores._postgres import settings as _postgres
from tests.migrations import backends
from tests.migrations.helpers import unhurried
from tests.servers import mysql as mysql_servers
from tests.servers import postgres as servers
from tests.servers.mongodb import mongodb

SQL = ["sqlite", "postgres", "mysql", "mariadb"]
SERVERS = ["postgres", "mongo", "mysql", "mariadb"]


@pytest.fixture(scope="session")
def postgres_server():
    with servers.postgres(fsync="off", autovacuum="off") as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    backend = backends.Postgres(postgres_server)
    yield backend
    backend.drop()


@pytest.fixture(scope="session")
def mongo_server():
    with mongodb() as server:
        yield server


@pytest.fixture(scope="session")
def mongo_client(mongo_server):
    with mongo_server.client(
        uuidRepresentation="standard", datetime_conversion="DATETIME_AUTO"
    ) as client:
        yield client


@pytest.fixture
def mongo(mongo_server, mongo_client):
    backend = backends.Mongo(mongo_server, mongo_client)
    yield backend
    backend.drop()


@pytest.fixture(scope="session")
def mysql_server():
    with mysql_servers.mysql(**mysql_servers.QUICK) as server:
        yield server


@pytest.fixture
def mysql(mysql_server):
    backend = backends.Mysql(mysql_server)
    yield backend
    backend.drop()


@pytest.fixture(scope="session")
def mariadb_server():
    with mysql_servers.mariadb(**mysql_servers.QUICK) as server:
        yield server


@pytest.fixture
def mariadb(mariadb_server):
    backend = backends.Mysql(mariadb_server)
    yield backend
    backend.drop()


@pytest.fixture
def sqlite(tmp_path):
    return backends.Sqlite(tmp_path / "app.db")


@pytest.fixture(params=["sqlite", *SERVERS])
def db(request):
    """Every store: a test that uses this is part of the contract."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=SERVERS)
def server_db(request):
    """Every store that has connections to lose, and more than one writer."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=SQL)
def sql_db(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def migrations(db):
    return unhurried(db.url)


@pytest.fixture
def short_lock_waits(monkeypatch):
    """Gives up on a lock soon, though the time limit is ample."""
    monkeypatch.setattr(_mongodb, "_LONGEST_WAIT", 0.1)
    monkeypatch.setattr(_postgres, "_LONGEST_LOCK_WAIT", 0.15)
    monkeypatch.setattr(_mysql, "_LONGEST_LOCK_WAIT", 1)
    monkeypatch.setattr(_mysql, "_LOCK_WAIT_SHARE", 0.01)


@pytest.fixture
def timings(monkeypatch):
    """Changes these of the `Timings` of every `Migrations`, for one test."""

    def change(**changes):
        monkeypatch.setattr(Migrations, "timings", replace(Migrations.timings, **changes))

    return change


@pytest.fixture
def short_lease(timings):
    timings(lease=1)
