"""A URL as people type it works, or the message names the cause."""

import sys

import psycopg
import pymongo
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine

from carpool.migrations import Migrations, SetupError
from tests.migrations import backends
from tests.migrations.helpers import increment


@pytest.fixture
def asked_of(monkeypatch):
    """What the driver is given for a URL. Nothing connects."""

    class Asked(BaseException):
        pass

    def record(*arguments, **keywords):
        raise Asked(arguments[-1] if arguments else keywords)

    def ask(url):
        with pytest.raises(Asked) as caught:
            Migrations(url).status_sync()
        return caught.value.args[0]

    monkeypatch.setattr(psycopg, "connect", record)
    monkeypatch.setattr(pymongo.AsyncMongoClient, "__init__", record)
    return ask


def migrate(url, **options):
    migrations = Migrations(url)
    migrations.define("m", "items")(increment)
    return migrations.run_sync(**options)


@pytest.mark.parametrize(
    ("name", "url"),
    [
        *(("x.db", url) for url in ("file:x.db", "sqlite:x.db", "sqlite://x.db", "./x.db")),
        ("x.db", "\N{BYTE ORDER MARK}sqlite:///x.db\r\n"),
        ("x.db", "x.db?foreign_keys=on"),
        ("x.db", "sqlite:///file:x.db?mode=rw&uri=true&timeout=5&check_same_thread=False"),
        ("x.db", "file://{}/x.db"),
        ("x.db", "sqlite:///{}/x.db"),
        ("x.db", "sqlite:///~/x.db"),
        ("~x.db", "sqlite:///~x.db"),
        ("é #1.db", "sqlite:///%C3%A9%20%231.db"),
        ("100%.db", "100%.db"),
        ("a=b@c.db", "a=b@c.db"),
        ("shop@2024.db", "shop@2024.db"),
        ("shop@2024", "./shop@2024"),
        ("12:30.db", "./12:30.db"),
        ("a?b.db", "sqlite:///a%3Fb.db"),
        ("a%41.db", "a%41.db"),
        ("a=b@c.db", "a=b@c.db?foreign_keys=on"),
    ],
)
@pytest.mark.posix
def test_ways_to_name_a_file(tmp_path, monkeypatch, name, url):
    db = backends.Sqlite(tmp_path / name)
    db.items(1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    migrate(url.format(tmp_path))
    assert db.column() == [1]


@pytest.mark.posix
@pytest.mark.parametrize("name", ["shop@2024", "app:x@host", "x.db?mode=no", "sqlite:a%41"])
def test_a_file_of_that_name_changes_no_meaning(tmp_path, monkeypatch, name):
    def refusal():
        with pytest.raises(SetupError) as caught:
            Migrations(name).status_sync()
        return str(caught.value)

    monkeypatch.chdir(tmp_path)
    before = refusal()
    for each in name, name.removeprefix("sqlite:"):
        (tmp_path / each).touch()
    assert refusal() == before
    assert Migrations(tmp_path / name).status_sync() == []


def test_a_read_only_file_is_read_and_not_written(sqlite):
    sqlite.items(1)
    assert Migrations(sqlite.url + "?mode=ro").status_sync() == []
    with pytest.raises(Exception, match=r"read-?only"):
        migrate(sqlite.url + "?mode=ro")
    assert (sqlite.column(), sqlite.tables()) == ([0], {"items"})


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("foreign_key=on", "'foreign_key' is unknown .did you mean 'foreign_keys'"),
        ("mode=readonly", "'mode' must be one of ro, rw"),
        ("timeout=soon", "'timeout' must be a number of seconds"),
        ("foreign_keys", "not of the form name=value"),
    ],
)
def test_a_parameter_that_sqlite_would_ignore(sqlite, query, cause):
    sqlite.items(1)
    with pytest.raises(SetupError, match=cause):
        migrate(f"{sqlite.url}?{query}")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("sslmode=disable host=h", "is a list of keywords"),
        ("Server=h;Uid=app;Pwd=x", "is a list of keywords"),
        ("app:x@host/db", "has no scheme"),
        ("localhost:5432/db", "has no scheme"),
        ("postgresql:/host/db", "needs :// after its scheme"),
        ("'postgresql://host/db'", "is in quotes"),
        ("jdbc:postgresql://host/db", "Leave out 'jdbc:'"),
        ("${DATABASE_URL}", "did not expand"),
        ("DATABASE_URL=postgresql://host/db", "something in front of its scheme"),
        ("oracle://host/db", "the scheme 'oracle'"),
        ("postgresql://me:p@ss@host/db", "must be escaped: write @ as %40"),
        ("postgresql://me:p/ss@host/db", "must be escaped: .* / as %2F"),
        ("postgresql://me:100%@host/db", "must be escaped as %25"),
        ("postgresql://host:99999/db", "not of the form scheme://user:password@host:port/database"),
        ("postgresql://host/db&sslmode=require", r"\?name=value&name=value"),
        ("postgresql://host/\ndb", "line break"),
        (" ", "is empty"),
        pytest.param("postgresql://" + ":@" * 10**6, "longer than", id="huge"),
    ],
)
def test_a_url_that_cannot_work_is_refused_when_it_is_given(url, cause):
    with pytest.raises(SetupError, match=cause):
        Migrations(url)


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("me:p%40s+s?#@h:1/d%20b", {"user": "me", "password": "p@s+s?#", "dbname": "d b"}),
        ("[::1]:1,b/db", {"host": "::1,b", "port": "1,"}),
        ("/db?host=a:1&host=b:2", {"host": "a,b", "port": "1,2"}),
        ("%2Frun%2Fpg/db", {"host": "/run/pg"}),
        ("/db?host=/run/pg&user=me@corp", {"host": "/run/pg", "user": "me@corp"}),
        ("h/db?ssl=true", {"sslmode": "require"}),
        ("h/db?options=-c%20search_path=a%20endpoint=x", {"options": "endpoint=x"}),
        ("h/db", {"keepalives": "1", "connect_timeout": "10"}),
        ("h/db?keepalives=0&connect_timeout=3", {"keepalives": "0", "connect_timeout": "3"}),
    ],
)
def test_what_postgresql_is_asked_for(asked_of, rest, expected):
    options = asked_of(f"postgresql://{rest}")
    assert {name: options[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("query", "cause"),
    [("sslmod=require", "did you mean 'sslmode'"), ("client_encoding=LATIN1", "must be UTF8")],
)
def test_a_parameter_that_postgresql_cannot_obey(asked_of, query, cause):
    with pytest.raises(SetupError, match=cause):
        asked_of(f"postgresql://h/db?{query}")


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("me:a+b%2B@h:1,[::1]/db", "mongodb://me:a%20b%2B@h:1,[::1]/db?"),
        ("%2Ftmp%2Fm.sock/db", "mongodb://%2Ftmp%2Fm.sock/db?"),
        ("h/db?authSource=admin;tls=true", "&authsource=admin&tls=true"),
        ("h/db", "sockettimeoutms="),
        ("h/db?socketTimeoutMS=5", "sockettimeoutms=5"),
    ],
)
def test_what_mongodb_is_asked_for(asked_of, rest, expected):
    assert expected in asked_of(f"mongodb://{rest}")


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("replicaSat=a", "'replicaSat' is unknown"),
        ("tls=maybe", "'tls' .* cannot have that value"),
        ("tlsCAFile=absent.pem", "'tlsCAFile' names a file that cannot be read"),
    ],
)
def test_a_parameter_that_pymongo_would_ignore(asked_of, query, cause):
    with pytest.raises(SetupError, match=cause):
        asked_of(f"mongodb://h/db?{query}")


@pytest.mark.parametrize("make", [sqlalchemy.make_url, sqlalchemy.create_engine, "async"])
@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_sqlalchemys_objects(request, store, make):
    db = request.getfixturevalue(store)
    db.items(1)
    url = db.url.replace("postgresql:", "postgresql+psycopg:")
    if make == "async":
        make, url = create_async_engine, url.replace("sqlite:", "sqlite+aiosqlite:")
    migrate(make(url))
    assert db.column() == [1]


def test_a_password_in_a_sqlalchemy_url_is_taken_as_it_is(asked_of):
    url = sqlalchemy.URL.create("postgresql", "me", "p@s/ %41+", "127.0.0.1", 1, "db")
    assert asked_of(url)["password"] == "p@s/ %41+"


def test_a_function_is_asked_for_the_url_at_each_connection(server_db):
    server_db.items(6)
    asked, marks = [], []

    def url():
        asked.append(len(marks))
        if asked.count(1) == 1 and marks:
            raise TimeoutError("the secret store is slow to answer")
        return server_db.url

    def cut_once(status):
        if not marks:
            server_db.kill_connections()
            marks.append(status)

    Migrations(url)
    assert asked == []
    migrate(url, fixed_batch_size=2, on_batch=cut_once)
    assert (server_db.column(), asked.count(1) >= 2) == ([1] * 6, True)


@pytest.mark.parametrize(
    ("scheme", "driver", "error", "extra"),
    [
        ("postgresql", "psycopg", ModuleNotFoundError, "postgres"),
        ("postgresql", "psycopg", ImportError, "postgres-binary"),  # for want of libpq
        ("mysql", "pymysql", ModuleNotFoundError, "mysql"),
        ("mongodb", "pymongo", ModuleNotFoundError, "mongodb"),
    ],
)
def test_a_missing_driver(tmp_path, monkeypatch, scheme, driver, error, extra):
    (tmp_path / f"{driver}.py").write_text(f"raise {error.__name__}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, driver, raising=False)
    with pytest.raises(ImportError, match=f"`{extra}` extra"):
        Migrations(f"{scheme}://127.0.0.1/shop").status_sync()
