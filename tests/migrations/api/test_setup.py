"""Mistakes in setting up give a short message that names the cause, and write nothing."""

import pickle
import shutil
import socket
import sys
from pathlib import Path

import pytest

from carpool import CarpoolError
from carpool.migrations import Limits, Migrations, Progress, Range
from tests.migrations import backends
from tests.migrations.helpers import failure, increment, unhurried


def refusal(db, match, table="items", **options):
    tables, migrations = db.tables(), Migrations(db.url)
    if "set" in options:
        migrations.update("m", table, **options)
    else:
        migrations.define("m", table, **options)(increment)
    with pytest.raises(CarpoolError, match=match) as caught:
        migrations.run_sync(check=False)
    assert "\n" not in str(pickle.loads(pickle.dumps(caught.value)))
    assert db.tables() == tables


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"table": "itmes"}, "no table 'itmes'. Did you mean 'items'"),
        ({"columns": ["rnak"]}, "no column 'rnak' in table 'items'. Did you mean 'rank'"),
        ({"where": "rnak > 1"}, "Did you mean 'rank'"),
        ({"set": "rnak = 1"}, "Did you mean 'rank'"),
        ({"where": "n >"}, "syntax error|SQL syntax"),
        ({"where": {"rank": 1}}, "where must be SQL text"),
        ({"set": 'n = 1, "id" = id + 1'}, "primary key must not change"),
        ({"set": "(n, ID) = (1, 2)"}, "primary key must not change"),
        ({"ranges": Range("by_rnak")}, "no index 'by_rnak' .* Did you mean 'by_rank'"),
        ({"ranges": Range("by_rank", eq={"rnak": 1})}, "Did you mean 'rank'"),
        ({"ranges": Range("by_rank", eq={"n": 1})}, "leading columns"),
        ({"ranges": Range("by_rank", eq={"rank": 1, "n": 1}, gt=1)}, "none is left for gt"),
        ({"ranges": Range("by_rank", gt=object())}, "rejects"),
        ({"ranges": Range("some")}, "partial"),
        ({"ranges": Range("computed")}, "expression"),
        ({"table": "viewed"}, "no primary key"),
    ],
)
def test_what_the_database_does_not_have(sql_db, options, match):
    is_mysql = isinstance(sql_db, backends.Mysql)
    if is_mysql and match in ("partial", "expression"):
        pytest.skip("MySQL's and MariaDB's kinds of index have a test of their own")
    sql_db.items(3, rank=abs)
    sql_db.index("items", "by_rank", "rank", "n")
    if not is_mysql:
        sql_db.sql('CREATE INDEX "some" ON items (rank) WHERE n = 0')
        sql_db.sql("CREATE INDEX computed ON items ((rank + 1))")
    sql_db.sql("CREATE VIEW viewed AS SELECT * FROM items")
    refusal(sql_db, match, **options)


def test_what_postgres_cannot_walk(postgres):
    postgres.items(1, note=str)
    postgres.sql("CREATE INDEX hashed ON items USING hash (n)")
    postgres.sql("CREATE INDEX patterns ON items (note text_pattern_ops)")
    postgres.sql("CREATE TABLE keyless (code int UNIQUE)")
    refusal(postgres, "hash index", ranges=Range("hashed"))
    refusal(postgres, "operator class", ranges=Range("patterns"))
    refusal(postgres, "no primary key or unique NOT NULL index", "keyless")


def test_a_role_that_may_not_create_the_state(postgres):
    postgres.items(1)
    postgres.sql("CREATE ROLE worker LOGIN; GRANT ALL ON items TO worker")
    migrations = Migrations(postgres.url.replace("postgres@", "worker@"))
    migrations.define("m", "items")(increment)
    with pytest.raises(CarpoolError, match="state_schema"):
        migrations.run_sync()


def test_the_key_may_appear_on_the_right_of_set(sql_db):
    sql_db.items(2, note=str)
    migrations = Migrations(sql_db.url)
    migrations.update(
        "m", "ITEMS", set="n = coalesce(n, id) + id, note = ', id = 1' /* , id = 2 */"
    )
    migrations.run_sync()
    assert sql_db.column() == [1, 2]


def test_an_unknown_column_in_a_patch(sql_db):
    sql_db.items(3, rank=abs)
    migrations = Migrations(sql_db.url)
    migrations.define("m", "items")(lambda ctx, row: {"n": 1, "rnak": 1})
    assert failure(migrations, match="Did you mean 'rank'").key == 1
    assert sql_db.column() == [0] * 3


def test_an_unknown_migration(migrations):
    migrations.define("backfill", "items")(increment)
    with pytest.raises(LookupError, match="Did you mean 'backfill'"):
        migrations.run_sync("backfil")


@pytest.mark.parametrize(
    "url",
    [
        "sqlite:///my app.db",
        "SQLite+aiosqlite:///my%20app.db?cache=shared",
        " ./my app.db\n",
        Path("my app.db"),
    ],
)
def test_ways_to_name_a_sqlite_file(tmp_path, monkeypatch, url):
    db = backends.Sqlite(tmp_path / "my app.db")
    db.items(1)
    monkeypatch.chdir(tmp_path)
    migrations = Migrations("never opened.db")
    migrations.define("m", "items")(increment)
    migrations.run_sync(url=url)
    assert db.column() == [1]


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg2", "POSTGRESQL+asyncpg"])
def test_ways_to_name_postgres(postgres, scheme):
    assert Migrations(postgres.url.replace("postgresql", scheme)).status_sync() == []


def test_files_that_are_no_database(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"absent\.db"):
        Migrations(tmp_path / "absent.db").status_sync()
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(CarpoolError, match="not a database"):
        Migrations(__file__).status_sync()
    with pytest.raises(CarpoolError, match="in-memory"):
        Migrations("sqlite:///:memory:").status_sync()
    monkeypatch.delenv("CARPOOL_DATABASE_URL", raising=False)
    with pytest.raises(CarpoolError, match="CARPOOL_DATABASE_URL"):
        Migrations().status_sync()


@pytest.mark.parametrize(
    "form", ["me:hunter2@{}/db", "me:hunter2%zz@{}/db", "{}/db?password=hunter2"]
)
def test_an_unreachable_server_is_named_without_its_password(form):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*reserved.getsockname())
        with pytest.raises(CarpoolError, match=f"cannot connect to .*{address}") as caught:
            Migrations("postgresql://" + form.format(address)).status_sync()
    assert "hunter2" not in str(caught.value)
    assert caught.value.__cause__ is None


def test_a_missing_extra(postgres, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "carpool.migrations.stores._postgres.store", raising=False)
    with pytest.raises(ImportError, match="`postgres` extra"):
        Migrations(postgres.url).status_sync()


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (lambda m: Migrations("oracle://db/x"), "url"),
        (lambda m: Migrations(5), "url"),
        (lambda m: Migrations(initial_batch_size=0), "initial_batch_size"),
        (lambda m: Migrations(limits={"time": 1}), "limits"),
        (lambda m: Migrations(target=2), "target"),
        (lambda m: Migrations(reconnect=3), "reconnect"),
        (lambda m: Migrations(state_schema=""), "state_schema"),
        (lambda m: Limits(bytes_read="16MiB"), "bytes_read"),
        (lambda m: Limits(queries=0), "queries"),
        (lambda m: Limits(time=0), "time"),
        (lambda m: Limits(time="soon"), "time"),
        (lambda m: Range("i", gt=1, gte=2), "gt or gte"),
        (lambda m: Range("i", eq=[1]), "eq"),
        (lambda m: Progress(None, -1, False), "processed"),
        (lambda m: m.define("taken", "t"), "already defined"),
        (lambda m: m.define("x" * 1000, "t"), "name"),
        (lambda m: m.define("m", "a\0b"), "table"),
        (lambda m: m.define("m", "t", ranges=[]), "ranges"),
        (lambda m: m.define("m", "t", ranges="by_rank"), "ranges"),
        (lambda m: m.define("m", "t", where=" "), "where"),
        (lambda m: m.define("m", "t", columns=[1]), "columns"),
        (lambda m: m.define("m", "t", parallelize=0), "parallelize"),
        (lambda m: m.define("m", "t", parallelize="many"), "parallelize"),
        (lambda m: m.define("m", object()), "table"),
        (lambda m: m.define("m", "t", external="yes"), "external"),
        (lambda m: m.define("m", "t", skip_on="ValueError"), "skip_on"),
        (lambda m: m.define("m", "t", max_skipped=-1), "max_skipped"),
        (lambda m: m.define("m", "t", verify=""), "verify"),
        (lambda m: m.define("m", "t", verify=lambda row: True), "verify"),
        (lambda m: m.define("m", "t", allow_row_security=1), "allow_row_security"),
        (lambda m: m.delete("m", "t", where=None), "where"),
        (lambda m: m.using(state_schema=""), "state_schema"),
        (lambda m: m.run_sync(dry_run="every"), "dry_run"),
        (lambda m: m.run_sync(max_time="tonight"), "max_time"),
        (lambda m: m.run_sync(max_lag=-1), "max_lag"),
        (lambda m: m.run_sync(replicas="postgresql://127.0.0.1/x"), "max_lag"),
        (lambda m: m.run_sync(accept_skipped="yes"), "accept_skipped"),
        (lambda m: m.define("m", "t")(lambda row: None), r"\(ctx, row\)"),
        (lambda m: m.update("m", "t", set=""), "set"),
        (lambda m: m.update("m", "t", set="n = 1", ranges=Range("i")), "idempotent"),
        (lambda m: m.step("m", limits={"bytes": -1}), "limits"),
        (lambda m: m.run_sync(fixed_batch_size=0), "fixed_batch_size"),
        (lambda m: m.run_sync(pause="5"), "pause"),
        (lambda m: m.run_sync(throttle=True), "throttle"),
        (lambda m: m.run_sync(signal="stop"), "signal"),
        (lambda m: m.run_sync(shards=10**6), "shards"),
        (lambda m: m.run_sync(shards=2), "SQLite"),
        (lambda m: m.run_sync(executor=2), "executor"),
        (lambda m: m.run_sync(increment), "definition or its name"),
        (lambda m: m.status_sync(limit=0), "limit"),
    ],
)
def test_bad_options_name_the_argument(sqlite, make, argument):
    migrations = Migrations(sqlite.url)
    migrations.define("taken", "t")(increment)
    with pytest.raises((TypeError, ValueError), match=argument):
        make(migrations)


def test_state_of_format_1_still_resumes(tmp_path):
    """The file holds 30 rows, and the state of three migrations that were each stopped."""
    db = backends.Sqlite(shutil.copy(Path(__file__).with_name("format_1.sqlite"), tmp_path))
    migrations, cursors = unhurried(db.url), []
    migrations.define("finished", "items")(increment)
    ranges = [Range("by_rank", eq={"rank": 0}), Range("by_rank", gte=1)]
    migrations.define("partial", "items", ranges=ranges)(increment)
    migrations.step("remote")(
        lambda cursor, size: cursors.append(cursor) or Progress(None, 1, True)
    )
    before = migrations.status_sync()
    assert [(s.state, s.processed) for s in before] == [
        ("done", 30),
        ("cancelled", 14),
        ("failed", 4),
    ]
    assert list(migrations.history_sync("partial")["rows"]) == [4, 4, 2, 4]
    migrations.run_sync()
    assert (db.column(), cursors) == ([2] * 30, [{"page": 2}])


@pytest.mark.parametrize("method", ["run_sync", "status_sync"])
def test_a_url_in_place_of_a_name_shows_no_password(sqlite, method):
    sqlite.items(1)
    with pytest.raises(LookupError, match=r"no migration 'postgresql://app:\*\*\*@"):
        getattr(Migrations(sqlite.url), method)("postgresql://app:SECRET@127.0.0.1/shop")
