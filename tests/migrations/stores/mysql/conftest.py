import contextlib
import functools
import itertools
import shutil
import subprocess

import pytest

from carpool.migrations import Limits, Migrations
from tests.servers import missing
from tests.servers import mysql as servers

_users = map("user_{}".format, itertools.count())


@pytest.fixture(params=["mysql", "mariadb"])
def db(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def migrations(db):
    return Migrations(db.url, limits=Limits(time=None))


@pytest.fixture
def account(db):
    """Makes a user with these privileges on the test's database, and gives its name and URL."""
    made = []

    def make(privileges="SELECT, INSERT, UPDATE, DELETE, CREATE", options=""):
        made.append(user := next(_users))
        db.sql(f"CREATE USER {user}@'%' {options}")
        if privileges:
            db.sql(f"GRANT {privileges} ON {db.database}.* TO {user}@'%'")
        return user, db.url.replace("root@", f"{user}@")

    yield make
    for user in made:
        db.sql(f"DROP USER {user}@'%'")


@pytest.fixture
def seasons(db):
    """A time zone at +01:00, with summer time from 29 March to 25 October 2020, at 01:00 UTC."""
    db.server.sql(
        "USE mysql; INSERT IGNORE INTO time_zone VALUES (1, 'N');"
        "INSERT IGNORE INTO time_zone_name VALUES ('Seasons', 1);"
        "INSERT IGNORE INTO time_zone_transition_type VALUES "
        "(1, 0, 3600, 0, 'W'), (1, 1, 7200, 1, 'S');"
        "INSERT IGNORE INTO time_zone_transition VALUES (1, 1585443600, 1), (1, 1603587600, 0)"
    )
    return "Seasons"


def _certificate(folder, name):
    """For 127.0.0.1, and signed by itself. Its key is also there under the password "hunter2"."""
    if shutil.which("openssl") is None:
        missing("OpenSSL", "apt-get install openssl")
    for command in (
        f"req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -addext subjectAltName=IP:127.0.0.1 "
        f"-keyout {name}.key -out {name}.pem",
        f"pkey -in {name}.key -aes128 -passout pass:hunter2 -out {name}.locked",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    for name in "own", "other":
        _certificate(folder, name)
    return folder


@pytest.fixture(scope="session")
def second_servers(certificates):
    """Gives another server of a kind, which has TLS and can be made a replica."""
    own = certificates / "own.pem"
    settings = servers.QUICK | {"ssl_ca": own, "ssl_cert": own, "ssl_key": own.with_suffix(".key")}
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda kind: stack.enter_context(getattr(servers, kind)(**settings)))


@pytest.fixture
def second_server(db, second_servers):
    return second_servers(db.server.scheme)
