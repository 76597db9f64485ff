"""A value is stored as given, and one that was not changed stays as it is."""

import datetime as dt
import math
import sqlite3
from decimal import Decimal

import numpy as np
import psycopg
import pymysql
import pytest

from carpool.migrations import DELETE, MigrationFailedError
from tests.migrations import backends
from tests.migrations.helpers import counting, failure, unhurried
from tests.servers import postgres as servers

WAYS = {
    "return": None,
    "patch": lambda ctx, values: ctx.patch("items", 1, values),
    "insert": lambda ctx, values: ctx.insert("items", {"id": 0} | values),
    "upsert": lambda ctx, values: ctx.upsert("items", {"id": 1} | values),
}


def writing(db, type_, value, way="return", **options):
    db.sql("DROP TABLE IF EXISTS items")
    db.sql(f"CREATE TABLE items (id INTEGER PRIMARY KEY, v {type_})")
    db.sql("INSERT INTO items (id) VALUES (1)")
    migrations = unhurried(db.url)

    @migrations.define("m", "items", idempotent=True, **options)
    async def write(ctx, row):
        if WAYS[way] is None:
            return {"v": value}
        await WAYS[way](ctx, {"v": value})
        return None

    return migrations


def refused(db, type_, value, way="return"):
    error = failure(
        writing(db, type_, value, way), "m", reset=True, match="column 'v'.*would alter"
    )
    return error.key == 1 and db.rows("items") == [{"id": 1, "v": None}]


def copy(db, url=None, write="insert", **options):
    migrations = unhurried(url or db.url)

    @migrations.define("copy", "items", **options)
    async def archive(ctx, row):
        assert await getattr(ctx, write)("archive", row) == row["id"]

    migrations.run_sync("copy", reset=True)


@pytest.mark.parametrize("way", WAYS)
def test_nan_is_no_text(sql_db, way):
    assert refused(sql_db, "TEXT", math.nan, way)


@pytest.mark.parametrize("store", ["postgres", "mysql"])
@pytest.mark.parametrize("way", WAYS)
def test_a_fraction_is_no_integer(request, store, way):
    assert refused(request.getfixturevalue(store), "INTEGER", 1.5, way)


def test_such_a_row_can_be_skipped(sql_db):
    errors = sqlite3.DataError, psycopg.DataError, pymysql.DataError
    (status,) = writing(sql_db, "TEXT", math.nan, skip_on=errors).run_sync(check=False)
    assert (status.state, status.skipped) == ("partial", 1)


def test_what_postgres_would_alter(postgres):
    postgres.sql("CREATE DOMAIN whole AS int; CREATE TYPE pair AS (a int, b text)")
    for type_, value in [
        ("bigint", Decimal("0.5")),
        ("whole", "2.5"),
        ("int", np.float32(1.5)),
        ("char(9)", np.float32("nan")),
        ("text", Decimal("NaN")),
        ("text", b"abc"),
        ("text[]", ["a", math.nan]),
        ("pair", (1, math.nan)),
        ("pair", {"a": 1, "c": "x"}),
        ("date", dt.datetime(2020, 1, 1, 12)),
        ("date", "2020-01-01 12:00"),
        ("time", dt.time(12, tzinfo=dt.UTC)),
        ("float8", 2**53 + 1),
    ]:
        assert refused(postgres, type_, value), (type_, value)


def test_what_postgres_stores(postgres):
    for type_, value, stored in [
        ("int", 2.0, 2),
        ("float8[]", np.array([1e-300, -math.inf]), [1e-300, -math.inf]),
        ("numeric(3, 1)", 1.26, Decimal("1.3")),
        ("date", dt.datetime(2020, 1, 2), dt.date(2020, 1, 2)),
        ("timestamp", np.datetime64("2020-01-02", "ns"), dt.datetime(2020, 1, 2)),
    ]:
        writing(postgres, type_, value).run_sync("m", reset=True)
        assert postgres.column("v") == [stored]


def test_what_sqlite_would_alter(sqlite):
    for type_, value in [
        ("REAL", math.nan),
        ("", np.float32("nan")),
        ("REAL", 2**53 + 1),
        ("STRING", "007"),
        ("UUID", "1e5"),
        ("INTEGER", "9" * 25),
        ("DECIMAL(30, 20)", Decimal("1.00000000000000000001")),
    ]:
        assert refused(sqlite, type_, value), (type_, value)


def test_what_sqlite_stores(sqlite):
    for type_, value, stored in [
        ("INTEGER", 1.5, 1.5),
        ("INTEGER", "12", 12),
        ("TEXT", 0.1 + 0.2, "0.30000000000000004"),
        ("DECIMAL(5, 2)", Decimal("1.10"), 1.1),
        ("DATE", dt.date(2020, 1, 2), "2020-01-02"),
    ]:
        writing(sqlite, type_, value).run_sync("m", reset=True)
        assert sqlite.column("v") == [stored]


def test_a_fraction_can_still_be_looked_for(sql_db):
    sql_db.items(2)
    migrations, found = unhurried(sql_db.url), []

    @migrations.define("m", "items")
    async def look(ctx, row):
        found.extend([await ctx.get("items", 1.5), await ctx.patch("items", 1.5, {"n": 1})])

    migrations.run_sync()
    assert found == [None, False] * 2


@pytest.mark.parametrize("write", ["insert", "upsert"])
def test_a_row_with_a_generated_column_can_be_copied(sql_db, write):
    for table in "items", "archive":
        sql_db.sql(
            f"CREATE TABLE {table} "
            "(id INT PRIMARY KEY, n INT, g INT GENERATED ALWAYS AS (n * 2) STORED)"
        )
    sql_db.sql("INSERT INTO items (id, n) VALUES (1, 5), (2, 6)")
    if write == "upsert":
        sql_db.sql("INSERT INTO archive (id, n) VALUES (1, 0)")
    copy(sql_db, write=write, parallelize=True)
    assert sql_db.rows("archive") == sql_db.rows("items")


EXOTIC = [
    ("int[]", "[0:1]={5,6}", [5, 6]),
    ("text[]", '[-1:0][2:2]={{a},{"b c"}}', [["a"], ["b c"]]),
    ("json", '{"a":1,   "a":  [2.50]}', {"a": [2.5]}),
    ("mood[]", '[0:3]={sad,"so, so",NULL,"NULL"}', ["sad", "so, so", None, "NULL"]),
    ("mood[]", "{{sad},{sad}}", [["sad"], ["sad"]]),
    ("whole[]", "{1,2}", [1, 2]),
    ("moods", "{}", []),
    ("pair", r'(,"a ""b"" \\",{sad})', (None, 'a "b" \\', ["sad"])),
    ("pair[]", r'{"(2020-01-02,\"\",)",NULL}', [(dt.date(2020, 1, 2), "", None), None]),
    ("hstore", r'"a"=>NULL, "b\""=>"=>, "', {"a": None, 'b"': "=>, "}),
    ("hstore[]", r'{"\"a\"=>\"1\""}', [{"a": "1"}]),
    ("vector(2)", "[0.1,2]", [0.1, 2.0]),
    ("vector[]", '{"[1,2]"}', [[1.0, 2.0]]),
]


def test_types_that_the_catalog_describes():
    with servers.postgres_18(fsync="off") as server:
        db, seen = backends.Postgres(server), []
        has_vector = db.sql("SELECT FROM pg_available_extensions WHERE name = 'vector'")
        cases = [case for case in EXOTIC if has_vector or "vector" not in case[0]]
        names = [f"c{at}" for at in range(len(cases))]
        columns = ", ".join(f"c{at} {case[0]}" for at, case in enumerate(cases))
        db.sql(f"""
            CREATE EXTENSION hstore; {"CREATE EXTENSION vector;" if has_vector else ""}
            CREATE TYPE mood AS ENUM ('sad', 'so, so', 'NULL'); CREATE DOMAIN moods AS mood[];
            CREATE DOMAIN whole AS int; CREATE TYPE pair AS (day date, note text, moods moods);
            CREATE TABLE items (id int PRIMARY KEY GENERATED ALWAYS AS IDENTITY, n int, {columns});
            CREATE TABLE archive (LIKE items INCLUDING ALL); CREATE TABLE blank (LIKE items);
            ALTER TABLE blank ADD PRIMARY KEY (id); INSERT INTO blank (id) VALUES (1);
            ALTER TABLE items ALTER id RESTART 7""")
        db.insert("items", [{name: case[1] for name, case in zip(names, cases, strict=True)}])
        given = {name: case[2] for name, case in zip(names, cases, strict=True)}

        def texts(table):
            return list(db.sql(f"SELECT {', '.join(f'{n}::text' for n in names)} FROM {table}")[0])

        migrations = unhurried(db.url)

        @migrations.define("echo", "items")
        def echo(ctx, row):
            seen.append(row)
            return {**row, "n": 1, "c0": [*row["c0"]], "c2": {**row["c2"]}}

        migrations.define("fill", "blank")(lambda ctx, row: given)
        migrations.define("read", "blank")(lambda ctx, row: seen.append(row))
        migrations.run_sync()
        assert [{name: row[name] for name in names} for row in seen] == [given, given]
        copy(db)
        assert texts("items") == texts("archive") == [case[1] for case in cases]

        @migrations.define("edit", "items")
        def edit(ctx, row):
            row["c0"].append(7)
            row["c2"]["a"].append(3)
            return row

        migrations.run_sync(edit)
        assert texts("items")[:3:2] == ["[0:2]={5,6,7}", '{"a": [2.50, 3]}']


@pytest.mark.parametrize("external", [False, True])
def test_a_list_that_is_edited_in_place_is_written(postgres, external):
    postgres.sql("CREATE TABLE items (id int PRIMARY KEY, a int[], d jsonb)")
    postgres.sql("INSERT INTO items VALUES (1, '{1}', '[1]')")
    migrations = unhurried(postgres.url)

    @migrations.define("m", "items", external=external)
    def append(ctx, row):
        row["a"].append(2)
        row["d"].append(2)
        return row

    migrations.run_sync()
    assert postgres.rows("items") == [{"id": 1, "a": [1, 2], "d": [1, 2]}]


@pytest.mark.parametrize("way", ["get", "find", "upsert"])
def test_the_hour_that_comes_twice_has_two_keys(postgres, way):
    postgres.sql("""
        CREATE TABLE hours (at timestamptz PRIMARY KEY, n int);
        INSERT INTO hours VALUES ('2025-10-26 00:00Z', 1), ('2025-10-26 01:00Z', 2);
        CREATE TABLE items AS SELECT n AS id, at, 0 AS n FROM hours;
        ALTER TABLE items ADD PRIMARY KEY (id); CREATE TABLE copy (LIKE hours INCLUDING ALL)""")
    migrations = unhurried(postgres.url + "?options=-ctimezone%3DEurope/Berlin")

    @migrations.define("m", "items", parallelize=True)
    async def look(ctx, row):
        if way == "upsert":
            await ctx.upsert("copy", {"at": row["at"], "n": row["id"]})
        if way == "find":
            return {"n": (await ctx.find("hours", at=row["at"]))[0]["n"]}
        return {"n": (await ctx.get("hours" if way == "get" else "copy", row["at"]))["n"]}

    migrations.run_sync()
    assert postgres.column() == [1, 2]


def cancelling(db, event, table, condition):
    if db.url.startswith("sqlite"):
        db.sql(
            f"CREATE TRIGGER cancels BEFORE {event} ON {table} WHEN {condition} "
            "BEGIN SELECT RAISE(IGNORE); END"
        )
    else:
        row = "old" if event == "DELETE" else "new"
        body = f"IF {condition} THEN RETURN NULL; END IF; RETURN {row}"
        db.trigger(f"BEFORE {event}", table, body)


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
class TestCancelledWrites:
    @pytest.fixture
    def db(self, request, store):
        db = request.getfixturevalue(store)
        db.items(4)
        return db

    @pytest.mark.parametrize("kind", ["patch", "ctx.patch", "update", "DELETE", "delete"])
    def test_is_the_error_of_its_row(self, db, migrations, kind):
        cancelling(db, "DELETE" if kind.upper() == "DELETE" else "UPDATE", "items", "old.id = 2")

        async def write(ctx, row):
            if kind == "ctx.patch":
                await ctx.patch("items", row["id"], {"n": 1})
            return {"patch": {"n": 1}, "DELETE": DELETE}.get(kind)

        if kind == "update":
            migrations.update("m", "items", set="n = n + 1")
        elif kind == "delete":
            migrations.delete("m", "items", where="n = 0")
        else:
            migrations.define("m", "items")(write)
        assert failure(migrations, match="cancelled the write").key == 2

    def test_unless_the_row_holds_the_values(self, db, migrations):
        cancelling(db, "UPDATE", "items", "old.n = new.n")
        migrations.define("m", "items")(lambda ctx, row: {"n": row["id"] % 2})
        migrations.update("again", "items", set="n = id % 2")
        migrations.run_sync()
        assert db.column() == [1, 0, 1, 0]

    @pytest.mark.parametrize(
        ("key", "write"), [("PRIMARY KEY", "insert"), ("PRIMARY KEY", "upsert"), ("", "insert")]
    )
    def test_an_insert(self, db, migrations, key, write):
        db.sql(f"CREATE TABLE archive (id int {key}, n int)")
        cancelling(db, "INSERT", "archive", "new.id = 2")

        @migrations.define("m", "items", parallelize=True)
        async def archive(ctx, row):
            await getattr(ctx, write)("archive", row)

        assert failure(migrations, match="trigger").key == 2


def test_an_insert_that_its_table_would_ignore(sqlite):
    sqlite.items(2)
    sqlite.sql("CREATE TABLE archive (id INTEGER PRIMARY KEY, n UNIQUE ON CONFLICT REPLACE)")
    with pytest.raises(MigrationFailedError, match="UNIQUE"):
        copy(sqlite)


def test_a_rule_that_drops_an_update(postgres):
    postgres.items(2)
    postgres.sql("CREATE RULE kept AS ON UPDATE TO items WHERE old.id = 2 DO INSTEAD NOTHING")
    assert failure(counting(postgres.url), match="cancelled the write").key == 2


@pytest.mark.parametrize("store", ["mysql", "mariadb"])
class TestMysqlKeys:
    @pytest.fixture
    def db(self, request, store):
        return request.getfixturevalue(store)

    def test_an_id_of_zero_is_kept(self, db):
        db.create("items", [{"id": key, "n": key} for key in (0, 5)])
        db.sql("CREATE TABLE archive (id INT PRIMARY KEY AUTO_INCREMENT, n INT)")
        copy(db)
        assert db.rows("archive") == db.rows("items")

    @pytest.mark.parametrize("write", ["insert", "upsert"])
    @pytest.mark.parametrize("default", ["(uuid())", "(concat('k', code))", "trigger"])
    def test_a_key_that_the_server_makes_is_returned(self, db, migrations, write, default):
        db.items(3, tag=lambda key: "")
        clause = "''" if default == "trigger" else default
        db.sql(f"CREATE TABLE tags (code INT UNIQUE, id CHAR(36) PRIMARY KEY DEFAULT {clause})")
        if default == "trigger":
            db.sql("CREATE TRIGGER keyed BEFORE INSERT ON tags FOR EACH ROW SET new.id = uuid()")

        @migrations.define("m", "items", parallelize=True)
        async def tag(ctx, row):
            options = {"on": "code"} if write == "upsert" else {}
            return {"tag": await getattr(ctx, write)("tags", {"code": row["id"]}, **options)}

        migrations.run_sync()
        assert db.column("tag") == db.column("id", "tags")


def test_mysql_does_not_take_an_older_row_for_the_new_one(mysql):
    mysql.items(1)
    mysql.sql("CREATE TABLE archive (id INT PRIMARY KEY, n INT UNIQUE)")
    mysql.sql("INSERT INTO archive VALUES (1, 0)")
    mysql.sql(
        "CREATE TRIGGER moved BEFORE INSERT ON archive FOR EACH ROW SET new.id = 7, new.n = 7"
    )
    with pytest.raises(MigrationFailedError, match="MySQL does not say what it made"):
        copy(mysql)


def test_mariadb_copies_a_document_with_its_spacing(mariadb):
    for table in "items", "archive":
        mariadb.sql(f"CREATE TABLE {table} (id INT PRIMARY KEY, doc JSON)")
    mariadb.insert("items", [{"id": 1, "doc": '{"a":1,  "b":"\\u00e9"}'}])
    copy(mariadb)
    assert mariadb.rows("archive") == mariadb.rows("items")


def test_keys_that_only_the_database_takes_for_equal(sql_db):
    db, migrations = sql_db, unhurried(sql_db.url)
    type_, spellings = {
        "Sqlite": ("TEXT COLLATE NOCASE", ["a", "A"]),
        "Postgres": ("numeric", ["1.0", "1.00"]),
        "Mysql": ("VARCHAR(9) COLLATE utf8mb4_general_ci", ["a", "A"]),
    }[type(db).__name__]
    db.items(2)
    db.sql(f"CREATE TABLE tags (name {type_} PRIMARY KEY, n INT)")

    @migrations.define("m", "items", parallelize=True)
    async def tag(ctx, row):
        await ctx.upsert("tags", {"name": spellings[row["id"] - 1], "n": 7})
        return {"n": (await ctx.get("tags", spellings[-row["id"]]))["n"]}

    migrations.run_sync()
    assert (db.column(), db.column("n", "tags")) == ([7, 7], [7])


def test_keys_that_only_python_takes_for_equal(mongo):
    mongo.create("items", [{"_id": 1, "tag": 1}, {"_id": 2, "tag": True}])
    mongo.create("tags", [{"_id": 1, "n": 5}, {"_id": True, "n": 6}])
    migrations = unhurried(mongo.url)

    @migrations.define("m", "items", parallelize=True)
    async def tag(ctx, row):
        return {"n": (await ctx.get("tags", row["tag"]))["n"]}

    migrations.run_sync()
    assert mongo.column() == [5, 6]


def test_a_null_in_a_document_is_copied_as_it_is(postgres):
    postgres.sql("""
        CREATE TABLE items (id int PRIMARY KEY, a json, b jsonb[], c json[], d real, e bit(3));
        INSERT INTO items VALUES
          (1, 'null', ARRAY['null', NULL, '[1]']::jsonb[], ARRAY['{"a":1}']::json[], 0.1, '101'),
          (2, '"\\u00e9"', '{{1},{2}}', '[0:0]={1}', '-0', NULL);
        CREATE TABLE archive (LIKE items INCLUDING ALL)""")
    copy(postgres)
    assert postgres.sql("SELECT archive::text FROM archive") == postgres.sql(
        "SELECT items::text FROM items"
    )
