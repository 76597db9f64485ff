"""A value is stored as it was given, or refused. What was read can be written back."""

import enum
import json
import math
import random
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pymysql
import pytest

from carpool.migrations import JSON_NULL, UNSET, Limits, MigrationFailedError, Migrations
from tests.migrations.helpers import failure

ID = uuid.UUID("12345678-0000-4000-8000-00000000abcd")
AWKWARD = "'\"\\%s\0\n\x1a 日😀 "
Colour = enum.Enum("Colour", {"RED": "red"}, type=str)
# The type, what is written, and what is then read.
STORED = [
    ("int", True, 1),
    ("int", 2.0, 2),
    ("int", "12", 12),
    ("int", np.int8(3), 3),
    ("int", UNSET, None),
    ("bigint", -(2**63), -(2**63)),
    ("bigint unsigned", 2**64 - 1, 2**64 - 1),
    ("decimal(5, 2)", 0.1, Decimal("0.10")),
    ("decimal(5, 2)", Decimal("1.2000"), Decimal("1.20")),
    ("decimal(65, 30)", Decimal(f"{'9' * 35}.{'1' * 30}"), Decimal(f"{'9' * 35}.{'1' * 30}")),
    ("float", 0.1, 0.1),
    ("float", np.float32(1 / 3), 0.33333334),
    ("float", 3.4028235e38, 3.4028235e38),
    ("float(7, 2)", 1.1, 1.1),
    ("double", 0.30000000000000004, 0.30000000000000004),
    ("double", 5e-324, 5e-324),
    ("varchar(20)", AWKWARD, AWKWARD),
    ("varchar(20)", "null", "null"),
    ("varchar(20)", 7, "7"),
    ("varchar(20)", Colour.RED, "red"),
    ("varchar(5) CHARSET latin1", "é€", "é€"),
    ("longtext", "é" * 70_000, "é" * 70_000),
    ("char(32)", ID, ID.hex),
    ("char(36)", ID, str(ID)),
    ("binary(16)", ID, ID.bytes),
    ("blob", bytes(range(256)), bytes(range(256))),
    ("blob", b"", b""),
    ("bit(10)", 5, b"\x00\x05"),
    ("bit(64)", b"\xff" * 8, b"\xff" * 8),
    ("enum('2', '1')", "1", "1"),
    ("enum('2', '1')", 2, "2"),
    ("set('a', 'b')", {"b", "a"}, "a,b"),
    ("year", 0, 0),
    ("date", datetime(2020, 1, 2), date(2020, 1, 2)),
    ("datetime(3)", datetime(1, 1, 2, 3, 4, 5, 6000), datetime(1, 1, 2, 3, 4, 5, 6000)),
    ("datetime", datetime(2020, 6, 1, tzinfo=UTC), datetime(2020, 6, 1, 2)),
    ("timestamp", datetime(2020, 1, 1, tzinfo=UTC), datetime(2020, 1, 1, 1)),
    ("time(1)", -timedelta(hours=100, seconds=0.5), -timedelta(hours=100, seconds=0.5)),
    ("time", time(1, 2, 3), timedelta(seconds=3723)),
    ("json", {"a": [1, 2.5, None, AWKWARD]}, {"a": [1, 2.5, None, AWKWARD]}),
    ("json", "text", "text"),
    ("json", JSON_NULL, JSON_NULL),
]
# The server would store each of these as something else, most of them without an error.
ALTERED = [
    ("int", 1.5),
    ("int", "1.5"),
    ("int", "1x"),
    ("tinyint", 128),
    ("bigint", 2**63),
    ("decimal(5, 2)", Decimal("1.234")),
    ("decimal(5, 2)", 0.1 + 0.2),
    ("float", 0.1234567890123),
    ("float", 16_777_217),
    ("float", 1e39),
    ("float", 1e-50),
    ("float(7, 2)", 1.125),
    ("double", 2**53 + 1),
    ("double", math.nan),
    ("double(7, 2)", 0.001),
    ("varchar(3)", "abcd"),
    ("varchar(3)", "ab    "),
    ("tinytext", "a" * 255 + " "),
    ("text", "a" * 65_537),
    ("blob", b"a" * 65_537),
    ("char(3)", "a "),
    ("varchar(3) CHARSET latin1", "日"),
    ("varchar(3) CHARSET utf8mb3", "😀"),
    ("binary(4)", b"a"),
    ("varbinary(1)", b"ab"),
    ("bit(2)", 4),
    ("enum('a', 'b')", "2"),
    ("enum('a', 'b')", 2),
    ("enum('a', 'b')", "c"),
    ("set('a', 'b')", "a,c"),
    ("year", 5),
    ("date", datetime(2020, 1, 1, 10)),
    ("date", "2020-02-31"),
    ("datetime", datetime(2020, 1, 1, 0, 0, 0, 600_000)),
    ("datetime(3)", "2020-01-01 00:00:00.0001"),
    ("timestamp(3)", datetime(2020, 1, 1, 0, 0, 0, 1)),
    ("timestamp", datetime(2020, 3, 29, 2, 30)),  # the clocks skip it
    ("time", timedelta(seconds=0.5)),
    ("time", timedelta(hours=839)),
]


@pytest.fixture
def migrations(db, seasons):
    """On a session that would cut values short, if carpool let it."""
    return Migrations(f"{db.url}?sql_mode=&time_zone={seasons}", limits=Limits(time=None))


def create(db, types):
    columns = ", ".join(f"c{at} {type_} NULL" for at, type_ in enumerate(types))
    db.sql(f"CREATE TABLE t (id int PRIMARY KEY, {columns}); INSERT INTO t (id) VALUES (1)")


def by_column(values):
    return {f"c{at}": value for at, value in enumerate(values)}


@pytest.mark.parametrize("mode", ["", "NO_BACKSLASH_ESCAPES,ANSI_QUOTES"])
def test_each_value_is_stored_and_found_as_given(db, seasons, mode):
    types, given, expected = zip(*STORED, strict=True)
    create(db, types)
    url = f"{db.url}?sql_mode={mode}&time_zone={seasons}"
    migrations, rows = Migrations(url, limits=Limits(time=None, bytes_read=None)), []

    @migrations.define("write", "t", where="id = 1", idempotent=True)
    async def write(ctx, row):
        await ctx.insert("t", {"id": -1} | by_column(given))
        await ctx.insert("t", {"id": -2})
        await ctx.patch("t", -2, by_column(given))
        await ctx.upsert("t", {"id": -3} | by_column(given))
        return by_column(given)

    @migrations.define("read", "t")
    async def read(ctx, row):
        rows.append(row)
        if row["id"] == 1:
            for (name, value), type_ in zip(by_column(given).items(), types, strict=True):
                if type_ != "json" and value is not UNSET:
                    assert (type_, len(await ctx.find("t", **{name: value}))) == (type_, 4)

    migrations.run_sync()
    assert rows == [{"id": key} | by_column(expected) for key in (-3, -2, -1, 1)]


@pytest.mark.parametrize("way", ["return", "insert"])
def test_a_value_that_would_be_altered_is_refused(db, migrations, way):
    create(db, [type_ for type_, _ in ALTERED])
    before = db.rows("t")
    for name, (type_, value) in by_column(ALTERED).items():

        @migrations.define(name, "t", idempotent=True)
        async def write(ctx, row, name=name, value=value):
            if way == "return":
                return {name: value}
            await ctx.insert("t", {"id": -1, name: value})

        (status,) = migrations.run_sync(name, check=False)
        assert (type_, value, status.state) == (type_, value, "failed")
        assert name in status.error
    assert db.rows("t") == before


def test_a_refused_value_can_be_skipped(db, migrations):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, price decimal(5, 2), code varchar(2))")
    db.insert("t", [{"id": key} for key in range(1, 5)])
    patches = {2: {"price": Decimal("0.125")}, 3: {"code": "ab "}}
    migrations.define("m", "t", skip_on=pymysql.DataError)(
        lambda ctx, row: patches.get(row["id"], {"price": 1})
    )
    (status,) = migrations.run_sync(check=False)
    assert status.state == "partial"
    assert [each.key for each in migrations.skipped_sync("m")] == [2, 3]
    assert db.column("price", "t") == [1, None, None, 1]


@pytest.mark.parametrize("assignment", ["c0 = 1 / 3", "c1 = 'ab  '", "c2 = '2020-01-01 10:00'"])
def test_sql_that_cuts_a_value_short_is_refused(db, migrations, assignment):
    create(db, ["decimal(5, 2)", "varchar(2)", "date"])
    migrations.update("update", "t", set=assignment)

    @migrations.define("execute", "t")
    async def execute(ctx, row):
        await ctx.execute(f"UPDATE t SET {assignment}")

    for name in "update", "execute":
        failure(migrations, name, match=f"{assignment[:2]}.*Round or trim")
    assert db.sql("SELECT * FROM t") == [(1, None, None, None)]


@pytest.mark.parametrize("way", ["return", "patch"])
def test_a_row_that_is_written_back_is_unchanged(db, seasons, way):
    old = {
        "float": "0.1234567",
        "double(7, 2)": "0.1",
        "date": "'0000-00-00'",
        "datetime": "'2020-02-00 10:00'",
        "timestamp": "'2020-10-25 00:30'",  # 02:30, before the clocks go back
        "timestamp(1)": "'2020-10-25 01:30'",  # and after
        "varchar(3) CHARSET cp932": "x'fa5b'",
        "enum('a')": "0",
        "json": """'{"b":  1.50, "a": 1e2}'""",
        "json ": "JSON_ARRAY(CAST(1.50 AS DECIMAL(5, 2)), DATE '2020-01-01')",
        "point": "POINT(1, 2)",
        "bit(3)": "5",
        "int": "0",
    }
    if way == "patch":  # which writes a document from its Python value
        old |= {"json": "'[1]'", "json ": "'[1, 2]'"}
    create(db, old)
    assignments = ", ".join(f"{name} = {value}" for name, value in by_column(old.values()).items())
    db.sql(f"SET sql_mode = '', time_zone = '+00:00'; UPDATE t SET {assignments}")
    exact = "SELECT *, c0 + 0e0, hex(c6), json_type(json_extract(c9, '$[1]')), c12 = 1 FROM t"
    (before,) = db.sql(exact)
    migrations = Migrations(f"{db.url}?time_zone={seasons}", limits=Limits(time=None))

    @migrations.define("m", "t")
    async def write_back(ctx, row):
        if way == "return":
            return row | {"c12": 1}
        await ctx.patch("t", 1, await ctx.get("t", 1) | {"c12": 1})

    migrations.run_sync()
    assert db.sql(exact) == [(*before[:13], 1, *before[14:-1], 1)]


def test_a_moment_that_the_zone_cannot_name_is_refused(db, migrations):
    create(db, ["timestamp"])
    moments = [datetime(2020, 10, 25, hour, 30, tzinfo=UTC) for hour in (0, 1)]
    for at, moment in enumerate(moments):
        migrations.define(f"m{at}", "t")(lambda ctx, row, moment=moment: {"c0": moment})
    migrations.run_sync("m0")
    failure(migrations, "m1", match="time_zone=%2B00:00")
    assert db.sql("SELECT unix_timestamp(c0) FROM t") == [(moments[0].timestamp(),)]
    migrations.run_sync("m1", url=f"{db.url}?time_zone=%2B00:00")
    assert db.sql("SELECT unix_timestamp(c0) FROM t") == [(moments[1].timestamp(),)]


def test_a_time_that_was_read_in_the_repeated_hour_is_not_copied(db, migrations, seasons):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, a timestamp NULL, b timestamp NULL)")
    db.sql("INSERT INTO t (id, a) VALUES (1, '2020-10-25 05:00'), (2, from_unixtime(1603589400))")
    migrations.define("m", "t")(lambda ctx, row: row | {"b": row["a"]})
    assert failure(migrations, match="%2B00:00", url=f"{db.url}?time_zone={seasons}").key == 2
    migrations.run_sync(url=f"{db.url}?time_zone=%2B00:00")
    assert db.sql("SELECT unix_timestamp(b) - unix_timestamp(a) FROM t") == [(0,), (0,)]


def test_numbers_in_json_are_kept_or_refused(db, migrations):
    create(db, ["json"])
    draw, seen = random.Random(0), []
    doubles = [draw.uniform(-1, 1) * 10 ** draw.randint(-20, 20) for _ in range(2000)]
    long = [Decimal("0.12345678901234567890123"), 2**70]
    migrations.define("doubles", "t")(lambda ctx, row: {"c0": doubles})
    migrations.define("long", "t")(lambda ctx, row: seen.append(row["c0"]) or {"c0": long})
    migrations.define("read", "t")(lambda ctx, row: seen.append(row["c0"]))
    if db.is_mariadb:
        migrations.run_sync()
        assert seen == [doubles, long]
    else:
        failure(migrations, match="0.12345678901234567890123.* as a string")
        # As the server itself reads them: older versions can be off in the last digit.
        ((parsed,),) = db.sql("SELECT CAST(%s AS JSON)", [json.dumps(doubles)])
        assert seen[0] == json.loads(parsed) == pytest.approx(doubles, rel=1e-15, abs=0)


def test_a_lookup_finds_only_equal_values(db, migrations):
    db.sql(
        "CREATE TABLE t (id bigint PRIMARY KEY, code varchar(5) CHARSET latin1, KEY (code));"
        f"INSERT INTO t VALUES (0, '?'), (2, 'a'), ({2**53}, NULL), ({2**63 - 1}, '0')"
    )
    found = []

    @migrations.define("m", "t", where="id = 0")
    async def look(ctx, row):
        found.extend([await ctx.get("t", key) for key in (1.5, 2**53 + 1, 2**63, "2")])
        found.extend([len(await ctx.find("t", code=code)) for code in ("日", "A", 0, None)])

    migrations.run_sync()
    assert found == [None, None, None, {"id": 2, "code": "a"}, 0, 1, 1, 1]


def test_writes_are_cut_to_fit_a_packet(db, migrations):
    db.items(40, body=lambda key: "x" * 300)
    migrations.define("many", "items")(lambda ctx, row: {"body": "y" * 10_000})
    migrations.define("one", "items")(lambda ctx, row: {"body": "z" * 100_000})
    with db.server.set_globally(max_allowed_packet=65_536):
        (status,) = migrations.run_sync("many")
        with pytest.raises(MigrationFailedError, match=r"id = 1\b.*max_allowed_packet of 65,536"):
            migrations.run_sync("one")
    assert (status.batches, status.retries) == (1, 0)
    assert db.column("body") == ["y" * 10_000] * 40


def test_a_vector_takes_a_list(mysql):
    if mysql.server.version() < (9,):
        pytest.skip("this version of MySQL has no VECTOR")
    create(mysql, ["vector(2)"])
    migrations = Migrations(mysql.url, limits=Limits(time=None))
    migrations.define("write", "t")(lambda ctx, row: {"c0": [0.1, -2]})
    migrations.define("write back", "t")(lambda ctx, row: row)
    migrations.define("too fine", "t")(lambda ctx, row: {"c0": [1 / 3, 0]})
    failure(migrations, match="too fine.*float32")
    assert mysql.sql("SELECT CAST(c0 AS BINARY) FROM t") == [(np.float32([0.1, -2]).tobytes(),)]
