"""Values and names in the SQL stores."""

import datetime
import pickle
import uuid
from decimal import Decimal

import numpy as np
import pytest

from carpool.migrations import DELETE, JSON_NULL, UNSET, Migrations, Range
from tests.migrations.backends import quote
from tests.migrations.helpers import failure, increment

DOCUMENT = '{"big": 12345678901234567890.123456789, "price": 10.50, "tiny": 1e-400, "half": 0.5}'
POSTGRES_VALUES = [
    ("real", "0.1"),
    ("float8", "-Infinity"),
    ("numeric", "12345678901234567890.1234567890"),
    ("numeric", "NaN"),
    ("money", "12.34"),
    ("text", 'a "b" \\ {c}, NULL \n é %s $1'),
    ("text", "NULL"),
    ("char(4)", "ab"),
    ("bytea", "\\x00ff5c"),
    ("boolean", "f"),
    ("bit(3)", "101"),
    ("uuid", "a" * 32),
    ("timestamptz", "infinity"),
    ("timestamptz", "2020-03-29 01:30:00.000001+05:30"),
    ("timestamp", "0044-03-15 12:00 BC"),
    ("date", "-infinity"),
    ("time", "24:00"),
    ("timetz", "01:02:03+04"),
    ("interval", "1 year 1 mon -3 days 25:00:00.5"),
    ("interval[]", '{"1 mon"}'),
    ("inet", "10.0.0.1/8"),
    ("int4range", "[1,5)"),
    ("tstzrange", "[2020-01-01,infinity)"),
    ("point", "(1.5,2)"),
    ("int[]", "{{1,2},{3,NULL}}"),
    ("int[]", "{}"),
    ("text[]", '{"a\\"b","NULL",NULL,"c\\\\"}'),
    ("jsonb[]", '{"{\\"a\\": 1.10}","[1]","null",NULL}'),
    ("jsonb", DOCUMENT),
    ("jsonb", "null"),
    ("jsonb", '"text"'),
    ("jsonb", "[1, true, null]"),
    ("jsonb", "1" + "0" * 5000),
    ("json", '{ "b" : 1E2,  "b" : "\\u00e9" }'),
    ("json", "null"),
    ("jsonb", None),
]


@pytest.mark.parametrize("through", ["return", "ctx"])
def test_postgres_values_are_unchanged_by_a_round_trip(postgres, through):
    values = [each for each in POSTGRES_VALUES if through == "return" or each[0] != "json"]
    columns = ", ".join(f"c{at} {type_}" for at, (type_, _) in enumerate(values))
    postgres.sql(f"CREATE TABLE items (id int PRIMARY KEY, {columns})")
    postgres.insert("items", [{"id": 1} | {f"c{at}": text for at, (_, text) in enumerate(values)}])
    as_text = f"SELECT {', '.join(f'c{at}::text' for at in range(len(values)))}, xmin FROM items"
    ((*before, version),) = postgres.sql(as_text)
    migrations = Migrations(postgres.url)

    @migrations.define("m", "items")
    async def write_back(ctx, row):
        if through == "return":
            return row
        await ctx.patch("items", 1, await ctx.get("items", 1))

    migrations.run_sync()
    ((*after, new_version),) = postgres.sql(as_text)
    assert after == before
    assert new_version != version


def test_json_documents_are_edited_in_place_without_rounding(postgres):
    postgres.sql("CREATE TABLE items (id int PRIMARY KEY, b jsonb, j json)")
    postgres.insert("items", [{"id": 1, "b": DOCUMENT, "j": DOCUMENT}])
    migrations = Migrations(postgres.url)

    @migrations.define("m", "items")
    async def edit(ctx, row):
        assert await ctx.query("SELECT b FROM items") == [{"b": row["b"]}]
        assert row["b"]["big"] == Decimal("12345678901234567890.123456789")
        assert (type(row["b"]["half"]), row["b"]["price"]) == (float, 10.5)
        row["b"]["new"] = row["j"]["new"] = [Decimal("1.000000000000000000001"), JSON_NULL]
        return {"b": row["b"], "j": row["j"]}

    migrations.run_sync()
    for column in "bj":
        fields = f"{column}->>'big', {column}->>'price', {column}->>'new'"
        assert postgres.sql(f"SELECT {fields} FROM items") == [
            ("12345678901234567890.123456789", "10.50", "[1.000000000000000000001, null]")
        ]


def test_patches_are_encoded_by_the_columns_type(postgres):
    cases = [
        ("jsonb", [1, "a"], '[1, "a"]'),
        ("jsonb", JSON_NULL, "null"),
        ("jsonb", None, None),
        ("json", {"a": np.int64(1)}, '{"a": 1}'),
        ("jsonb[]", [{"a": 1}], '{"{\\"a\\": 1}"}'),
        ("text[]", ["a", None], "{a,NULL}"),
        ("float8[]", np.array([0.5, 1]), "{0.5,1}"),
        ("int", 4 / 2, "2"),
        ("int", "12", "12"),
        ("int", np.int32(5), "5"),
        ("int", UNSET, None),
        ("text", 5, "5"),
        ("numeric(5, 2)", 1, "1.00"),
        ("uuid", uuid.UUID(int=1), str(uuid.UUID(int=1))),
        ("date", datetime.date(2020, 1, 2), "2020-01-02"),
        ("interval", datetime.timedelta(days=-1, seconds=5), "-1 days +00:00:05"),
    ]
    columns = ", ".join(f"c{at} {type_}" for at, (type_, _, _) in enumerate(cases))
    postgres.sql(f"CREATE TABLE items (id int PRIMARY KEY, {columns})")
    postgres.sql("INSERT INTO items VALUES (1), (2)")
    patch = {f"c{at}": value for at, (_, value, _) in enumerate(cases)}
    migrations = Migrations(postgres.url)

    @migrations.define("m", "items")
    async def write(ctx, row):
        await ctx.insert("items", patch | {"id": row["id"] + 10})
        return patch

    migrations.run_sync()
    written = postgres.sql(f"SELECT {', '.join(f'{name}::text' for name in patch)} FROM items")
    assert written == [tuple(text for _, _, text in cases)] * 4


@pytest.mark.parametrize(
    ("type_", "value", "complaint"),
    [
        ("varchar(3)", "four", "too long"),
        ("short", "four", "too long"),
        ("varchar(3)[]", ["four"], "too long"),
        ("smallint", 1 << 20, "out of range"),
        ("text", "a\0b", "NUL"),
        ("text", {"a": 1}, "cannot hold a dict"),
        ("jsonb", float("nan"), "JSON"),
    ],
)
def test_a_value_that_does_not_fit_names_its_row(postgres, type_, value, complaint):
    postgres.sql("CREATE DOMAIN short AS varchar(3)")
    postgres.sql(f"CREATE TABLE items AS SELECT generate_series(1, 5) AS id, NULL::{type_} AS v")
    postgres.sql("ALTER TABLE items ADD PRIMARY KEY (id)")
    migrations = Migrations(postgres.url)
    migrations.define("m", "items")(lambda ctx, row: {"v": value if row["id"] == 4 else None})
    assert failure(migrations, match=complaint).key == 4


def test_sqlite_values(sqlite):
    sqlite.sql("CREATE TABLE items (id INTEGER PRIMARY KEY, v)")
    cases = [
        (0.1, 0.1),
        (b"\0\xff", b"\0\xff"),
        ("a\0b", "a\0b"),
        (np.int64(3), 3),
        ({"a": [1, Decimal("0.10")]}, '{"a": [1, 0.10]}'),
        (JSON_NULL, "null"),
        (Decimal("1.50"), "1.50"),
        (datetime.datetime(2020, 1, 2, 3, 4), "2020-01-02 03:04:00"),
    ]
    sqlite.insert("items", [{"id": key} for key in range(len(cases))])
    migrations = Migrations(sqlite.url)
    migrations.define("write", "items")(lambda ctx, row: {"v": cases[row["id"]][0]})
    migrations.define("write back", "items")(lambda ctx, row: row)
    migrations.run_sync()
    assert sqlite.column("v") == [stored for _, stored in cases]


def test_generated_columns_are_not_written_back(sql_db):
    twice = "twice int GENERATED ALWAYS AS (n * 2) STORED"
    sql_db.sql(f"CREATE TABLE items (id int PRIMARY KEY, n int, {twice})")
    sql_db.insert("items", [{"id": 1, "n": 1}, {"id": 2, "n": 2}])
    migrations = Migrations(sql_db.url)
    migrations.define("whole", "items")(lambda ctx, row: row | increment(ctx, row))

    @migrations.define("through ctx", "items")
    async def through_ctx(ctx, row):
        await ctx.patch("items", row["id"], row | increment(ctx, row))

    migrations.define("forged", "items")(lambda ctx, row: {"twice": 0})
    assert failure(migrations, match="forged stopped").key == 1
    assert sql_db.column("twice") == [6, 8]


@pytest.mark.parametrize(
    "name", ["order", "Two Words", 'a"b', "it's", "100%s", "a.b", "? :x $1", "é\\"]
)
def test_names_are_data(sql_db, name):
    sql_db.sql(
        f"CREATE TABLE {quote(name)} ({quote(name)} int PRIMARY KEY, {quote(name + '2')} int)"
    )
    sql_db.insert(name, [{name: key, name + "2": key} for key in range(5)])
    sql_db.index(name, name + " index", name + "2")
    migrations = Migrations(sql_db.url)
    ranges = Range(name + " index", gte=1)

    @migrations.define(name, name, ranges=ranges, idempotent=True, parallelize=True)
    async def everything(ctx, row):
        key = row[name]
        assert [await ctx.get(name, key)] == await ctx.find(name, **{name + "2": key}) == [row]
        await ctx.insert(name, {name: key + 10})
        await ctx.patch(name, key + 10, {name + "2": 0})
        await ctx.delete(name, 0)
        return DELETE if key == 4 else {name + "2": -key}

    migrations.run_sync(fixed_batch_size=3)
    assert sql_db.column(name + "2", name) == [-1, -2, -3, 0, 0, 0, 0]
    assert migrations.status_sync()[0].name == name


def test_where_and_set_are_verbatim(sql_db):
    sql_db.items(4, note=lambda key: ["50%", "why?", "%s :a $1", "plain"][key - 1])
    migrations = Migrations(sql_db.standard_url)
    where = "items.note LIKE '%0%' OR note = 'why?' OR note = '%s :a $1' -- not the last"
    migrations.define("m", "items", where=where)(increment)
    migrations.update("u", "items", set="note = note || '%?', n = (n + 3) % 3;", where=where)
    migrations.run_sync(fixed_batch_size=3)
    assert sql_db.column() == [1, 1, 1, 0]
    assert sql_db.column("note") == ["50%%?", "why?%?", "%s :a $1%?", "plain"]


def test_a_composite_key_is_a_tuple(sql_db):
    sql_db.sql("CREATE TABLE pairs (a int, b varchar(9), n int, PRIMARY KEY (b, a))")
    sql_db.insert("pairs", [{"a": 1, "b": "x", "n": 5}, {"a": 2, "b": "x", "n": 0}])
    migrations = Migrations(sql_db.url)

    @migrations.define("m", "pairs")
    async def divide(ctx, row):
        return {"n": 1 // (await ctx.get("pairs", (row["b"], row["a"])))["n"]}

    assert failure(migrations, match=r"pairs.\(b, a\) = \('x', 2\)").key == ("x", 2)


def test_schemas_and_the_search_path(postgres):
    postgres.sql('CREATE SCHEMA "Shop"; CREATE SCHEMA elsewhere')
    for table in '"Shop".items', "elsewhere.items":
        postgres.sql(
            f"CREATE TABLE {table} (id int PRIMARY KEY, n int); INSERT INTO {table} VALUES (1, 0)"
        )
    url = postgres.url + "?options=-csearch_path%3Delsewhere"
    for schema, table in (None, "items"), ("Own State", "Shop.items"):
        migrations = Migrations(url, state_schema=schema)
        migrations.define("m", table)(increment)
        migrations.run_sync()
    assert (
        postgres.sql('SELECT n FROM "Shop".items UNION ALL SELECT n FROM elsewhere.items')
        == [(1,)] * 2
    )
    homes = "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'carpool%' ORDER BY 1"
    assert postgres.sql(homes) == [("Own State",), ("public",)]


def test_special_values_keep_their_identity():
    assert pickle.loads(pickle.dumps([DELETE, UNSET, JSON_NULL])) == [DELETE, UNSET, JSON_NULL]
    assert repr([DELETE, UNSET]) == "[DELETE, UNSET]"
