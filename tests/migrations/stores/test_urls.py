"""A URL as people type it works, or the message names the cause."""

import sys

import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine

from carpool.migrations import Migrations, SetupError
from carpool.migrations.stores._mongodb.url import connection_string
from carpool.migrations.stores._postgres.url import connection_options
from carpool.migrations.stores._registry import Address
from tests.migrations import backends
from tests.migrations.helpers import increment


def parse(url):
    return Address.of(url).source.last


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
        ("postgresql://host:99999/db", "not of the form user:password@host:port/database"),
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
        ("h/db?options=-c%20search_path=a", {"options": "-c search_path=a"}),
        ("h/db", {"keepalives": "1", "connect_timeout": "10"}),
        ("h/db?keepalives=0&connect_timeout=3", {"keepalives": "0", "connect_timeout": "3"}),
    ],
)
def test_what_postgresql_is_asked_for(rest, expected):
    options = connection_options(parse(f"postgresql://{rest}"))
    assert {name: options[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("query", "cause"),
    [("sslmod=require", "did you mean 'sslmode'"), ("client_encoding=LATIN1", "must be UTF8")],
)
def test_a_parameter_that_postgresql_cannot_obey(query, cause):
    with pytest.raises(SetupError, match=cause):
        connection_options(parse(f"postgresql://h/db?{query}"))


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("me:a+b%2B@h:1,[::1]/db", "mongodb://me:a%20b%2B@h:1,[::1]/db?"),
        ("%2Ftmp%2Fm.sock/db", "mongodb://%2Ftmp%2Fm.sock/db?"),
        ("h/db?authSource=admin;tls=true", "&authsource=admin&tls=true"),
        ("h/db", "sockettimeoutms=21000"),
        ("h/db?socketTimeoutMS=5", "sockettimeoutms=5"),
    ],
)
def test_what_mongodb_is_asked_for(rest, expected):
    assert expected in connection_string(parse(f"mongodb://{rest}"), time_limit=1)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("replicaSat=a", "'replicaSat' is unknown"),
        ("tls=maybe", "'tls' .* cannot have that value"),
        ("tlsCAFile=absent.pem", "'tlsCAFile' names a file that cannot be read"),
    ],
)
def test_a_parameter_that_pymongo_would_ignore(query, cause):
    with pytest.raises(SetupError, match=cause):
        connection_string(parse(f"mongodb://h/db?{query}"), None)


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


def test_a_password_in_a_sqlalchemy_url_is_taken_as_it_is():
    url = parse(sqlalchemy.URL.create("postgresql", "me", "p@s/ %41+", "h", 1, "db"))
    assert (url.password, str(url)) == ("p@s/ %41+", "postgresql://me:***@h:1/db")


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
        Address.of(f"{scheme}://127.0.0.1/shop").store()
