"""Empty selections, awkward values, and unusual ways for a function or a read to end."""

import asyncio
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest

from carpool.migrations import Limits, Migrations, Range
from tests.migrations import backends
from tests.migrations.helpers import failure, increment, stop_after, unhurried
from tests.servers import wait_until


def test_a_dry_run_of_an_update_that_selects_nothing(db, migrations):
    db.items(3)
    migrations.update("m", "items", set=db.set_increment("n"), where=db.where_at_least("n", 1))
    (status,) = migrations.run_sync(dry_run=True)
    assert (status.processed, status.preview) == (3, [])


def test_text_in_bulk_keeps_quotes_and_backslashes(sql_db):
    texts = ['","', "\\", '\\"', "", "NULL", "{a,b}", " "]
    sql_db.items(len(texts), text=str)
    migrations = Migrations(sql_db.url)
    migrations.define("m", "items")(lambda ctx, row: {"text": texts[row["id"] - 1]})
    migrations.run_sync()
    assert sql_db.column("text") == texts


def test_a_nul_in_postgres_text_names_its_row(postgres):
    postgres.items(3, text=str)
    migrations = Migrations(postgres.url)
    migrations.define("m", "items")(lambda ctx, row: {"text": "a\0b" if row["id"] == 2 else "c"})
    (status,) = migrations.run_sync(check=False)
    assert "items.id = 2" in status.error
    assert postgres.column("text") == ["1", "2", "3"]


@pytest.mark.parametrize("parallelize", [False, True])
def test_a_nested_value_may_be_used_again(postgres, parallelize):
    postgres.items(3)
    postgres.sql("ALTER TABLE items ADD doc jsonb")
    migrations, shared = Migrations(postgres.url), {"ids": [0]}

    @migrations.define("m", "items", parallelize=parallelize)
    def fill(ctx, row):
        shared["ids"][0] = row["id"]
        return {"doc": shared}

    migrations.run_sync()
    assert postgres.column("doc") == [{"ids": [key]} for key in (1, 2, 3)]


@pytest.mark.parametrize("argument", ["where", "set"])
def test_a_misspelt_quoted_column_is_not_text(sql_db, argument):
    sql_db.items(3, title=str)
    migrations = Migrations(sql_db.standard_url)
    sql = {"where": '"titel" IS NOT NULL', "set": 'title = "titel"'}
    migrations.update("m", "items", **{"set": "n = 1"} | {argument: sql[argument]})
    with pytest.raises(LookupError, match="Did you mean 'title'"):
        migrations.run_sync()


def test_a_datetime_is_converted_as_the_server_would(postgres):
    postgres.sql("CREATE TABLE items (id date PRIMARY KEY, at timestamp)")
    postgres.sql("INSERT INTO items VALUES ('2020-01-01'), ('2020-01-02')")
    migrations = Migrations(postgres.url + "?options=-ctimezone%3DUTC")
    noon = datetime(2020, 1, 1, 12)
    in_karachi = noon.replace(tzinfo=timezone(timedelta(hours=5)))
    until_noon = Range("items_pkey", lt=noon)
    migrations.define("m", "items", ranges=until_noon)(lambda ctx, row: {"at": in_karachi})
    migrations.run_sync()
    assert postgres.column("at") == [datetime(2020, 1, 1, 7), None]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("daterange", "[-infinity,2020-01-01)"),
        ("daterange", "empty"),
        ("int4multirange", "{[1,3),[7,)}"),
        ("box[]", "{(1,1),(0,0);(3,3),(2,2)}"),
    ],
)
def test_awkward_types_are_written_back_unchanged(postgres, kind, text):
    postgres.sql(f"CREATE TABLE items (id int PRIMARY KEY, value {kind})")
    postgres.insert("items", [{"id": 1, "value": text}])
    migrations = Migrations(postgres.url)
    migrations.define("m", "items")(lambda ctx, row: row)
    assert migrations.run_sync()[0].changed == 1
    assert postgres.sql("SELECT value::text FROM items") == [(text,)]


def test_a_row_that_cannot_be_read_is_named_after_the_rows_before_it(sql_db):
    sql_db.items(30, doc=lambda key: "{" if key == 21 else "{}")
    where = {
        backends.Sqlite: "json(doc) <> ''",
        backends.Postgres: "doc::json IS NOT NULL",
        backends.Mysql: "(SELECT 1 UNION SELECT 2 FROM dual WHERE NOT json_valid(doc))",
    }[type(sql_db)]
    migrations = Migrations(sql_db.url)
    migrations.define("m", "items", where=where)(increment)
    assert failure(migrations, match="(?i)json|more than 1 row").key == 21
    assert sql_db.column() == [1] * 20 + [0] * 10


def test_very_large_rows_are_read_a_few_at_a_time(sql_db):
    sql_db.items(40, body=lambda key: "x" * 2_000_000)
    migrations = Migrations(sql_db.url, limits=Limits(time=None))
    migrations.define("m", "items")(increment)
    tracemalloc.start()
    try:
        migrations.run_sync()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 40_000_000


@pytest.mark.parametrize(
    ("method", "sql", "written"),
    [
        ("query", "WITH one AS (SELECT 1) SELECT * FROM one", 0),
        ("execute", "SELECT * FROM other", 0),
        ("query", "UPDATE other SET n = 1", 5),
    ],
)
def test_raw_sql_is_metered_by_what_it_does(sql_db, method, sql, written):
    sql_db.items(1)
    sql_db.items(5, "other")
    migrations = unhurried(sql_db.url)

    @migrations.define("m", "items")
    async def call(ctx, row):
        await getattr(ctx, method)(sql)

    migrations.run_sync()
    assert migrations.history_sync("m")["rows_written"].tolist() == [written]


@pytest.mark.parametrize("kind", ["in order", "parallelize", "step"])
def test_a_cancelled_error_of_the_functions_own_is_a_failure(sqlite, kind):
    sqlite.items(3)
    migrations = Migrations(sqlite.url)

    async def gives_up(*_):
        raise asyncio.CancelledError

    if kind == "step":
        migrations.step("m")(gives_up)
    else:
        migrations.define("m", "items", parallelize=kind == "parallelize")(gives_up)
    assert failure(migrations, match="CancelledError").status.state == "failed"


def test_a_cursor_of_the_last_unfinished_shard_keeps_its_end(postgres):
    postgres.items(100)
    migrations, broken = unhurried(postgres.url), unhurried(postgres.url)
    migrations.define("m", "items")(increment)

    @broken.define("m", "items")
    def first_shard_fails(ctx, row):
        if row["id"] == 1:
            wait_until(lambda: postgres.column()[-1], "the second shard")
            raise RuntimeError
        return increment(ctx, row)

    with ThreadPoolExecutor(2) as threads:
        status = failure(broken, shards=2, executor=threads).status
    (status,) = migrations.run_sync("m", cursor=status.cursor, fixed_batch_size=9, **stop_after(1))
    migrations.run_sync("m", cursor=status.cursor)
    assert postgres.column() == [1] * 100


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("host=db dbname=shop password=secret", "list of keywords"),
        ("jdbc:postgresql://db/shop", "Leave out 'jdbc:'"),
        ('"postgresql://db/shop"', "in quotes"),
    ],
)
def test_what_is_nearly_a_url_is_not_taken_for_a_path(url, advice):
    with pytest.raises(ValueError, match=advice):
        Migrations(url)
