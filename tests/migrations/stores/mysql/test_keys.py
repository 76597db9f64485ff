"""Any key, and any range of any index: the rows are a plain query's, and the index finds them."""

import asyncio
import datetime
import itertools
import math
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from carpool.migrations import DELETE, Limits, Migrations, Range, SetupError
from carpool.migrations.stores._protocol import Mode, ReadBudget, Selection
from carpool.migrations.stores._registry import Address
from tests.migrations.helpers import increment, stop_after

_names = map("t{}".format, itertools.count())
shared_database = settings(suppress_health_check=list(HealthCheck))
# As old data was written.
LENIENT = "SET sql_mode = 'ALLOW_INVALID_DATES', time_zone = '+00:00'"

# Each type with values that are hard to order or to carry, as SQL. Some equal each other.
TYPES = {
    "bigint": ["-9223372036854775808", "0", "9007199254740992", "9007199254740993"],
    "bigint unsigned": ["0", "9223372036854775807", "18446744073709551614", "18446744073709551615"],
    "decimal(40, 30)": ["-1", "1", "1.000000000000000000000000000001", "10"],
    "float": ["0.1", "0.10000001", "16777216", "16777218", "-3.4e38", "1e-40"],
    "float(7, 2)": ["0.1", "0.11", "-5.55"],
    "double": ["0.1", "0.30000000000000004", "0.3", "-1.7976931348623157e308", "5e-324"],
    "varchar(9) COLLATE utf8mb4_bin": [
        "''",
        "'a'",
        "'a '",
        r"'a\t'",
        "'A'",
        r"'\\'",
        "'😀'",
        "''''",
    ],
    "varchar(9) COLLATE utf8mb4_unicode_ci": ["'a'", "'A'", "'ß'", "'ss'", "'é'", "'f'", r"'\0x'"],
    "char(3) COLLATE latin1_german2_ci": ["'ä'", "'ae'", "'af'", "'B'", "'€'", "'%s'"],
    "varchar(9) COLLATE utf16_general_ci": ["'a'", "'B'", "'日'"],
    # The first three are one character in Unicode.
    "varchar(9) COLLATE cp932_bin": ["x'81e6'", "x'879a'", "x'fa5b'", "'a'", "x'955c'"],
    "varbinary(9)": ["x''", "x'00'", "x'0000'", "x'20'", "x'ff'", "x'5c27'"],
    "binary(2)": ["x'0000'", "x'6120'", "x'6100'", "x'ffff'"],
    "enum('z', 'a', '1', 'it''s')": ["0", "1", "2", "3", "4"],
    "set('z', 'a', '1')": ["0", "1", "2", "3", "4", "7"],
    "bit(64)": ["0", "2", "10", "18446744073709551615"],
    "year": ["0", "1901", "2000", "2155"],
    "date": ["'0000-00-00'", "'0001-01-01'", "'2020-02-01'", "'9999-12-31'"],
    "datetime(6)": ["'0000-00-00'", "'2020-01-01'", "'2020-01-01 00:00:00.000001'"],
    "timestamp(3)": [
        "0",
        "'1970-01-01 00:00:01'",
        "'2020-06-01 00:00:00.001'",
        "'2038-01-19 03:14'",
    ],
    "time(1)": ["'-838:59:59'", "'-00:00:00.1'", "'00:00:00'", "'20:00:00'", "'100:00:00'"],
}
MARIADB_TYPES = {
    "uuid": [f"'{a * 8}-0000-1000-8000-{b * 12}'" for a, b in ("0f", "f0", "11")],
    "inet6": ["'::1'", "'::ffff:10.0.0.1'", "'2001:db8::1'", "'ff::'"],
}
# No literal names these, so the index finds only their neighbourhood.
UNNAMED = {
    "date ": ["'2020-00-00'", "'2020-02-00'", "'2020-02-28'", "'2020-02-31'", "'0000-01-01'"],
    "datetime(1) ": ["'2020-01-00 10:00:00.5'", "'2020-01-00 10:00:00'", "'2019-12-31 23:00'"],
    "timestamp ": [
        f"'2020-10-25 {time}'" for time in ("00:15", "00:45", "01:15", "01:45", "02:15")
    ],
    f"set({', '.join(repr(f'm{at}') for at in range(63))})": ["1", "2", str(2**62), str(2**62 + 1)],
}


@pytest.fixture
def types(db):
    return TYPES | (MARIADB_TYPES if db.is_mariadb else {})


@pytest.fixture
def url(db, seasons):
    return f"{db.url}?time_zone={seasons}"


def create(db, columns, keys, rows):
    """A table of these columns, `id` and `n`. Rows that repeat a unique key are left out."""
    table = next(_names)
    listed = "".join(f"{name} {type_}, " for name, type_ in columns.items())
    values = ", ".join(f"({', '.join(row)}, {at}, 0)" for at, row in enumerate(rows))
    db.sql(
        f"{LENIENT}; CREATE TABLE {table} ({listed}id int NOT NULL, n int, {keys});"
        f"INSERT IGNORE INTO {table} VALUES {values}; ANALYZE TABLE {table}"
    )
    return table


def directed(data, names):
    return ", ".join(name + data.draw(st.sampled_from(["", " DESC"])) for name in names)


def column(db, name, table, clauses=""):
    return [value for (value,) in db.sql(f"SELECT {name} FROM {table} {clauses}")]


def test_each_type_as_the_key(db, url, types):
    for type_, values in (types | UNNAMED).items():
        table = create(db, {"k": f"{type_} NOT NULL"}, "PRIMARY KEY (k)", [[v] for v in values])
        ordered, seen = column(db, "id", table, "ORDER BY k"), []
        migrations = Migrations(url, limits=Limits(time=None))
        migrations.define(table, table)(
            lambda ctx, row, seen=seen: seen.append(row["id"]) or row | increment(ctx, row)
        )
        migrations.update(f"update {table}", table, set="n = n + 10")
        migrations.run_sync(fixed_batch_size=2)
        assert (type_, seen) == (type_, ordered)
        assert (type_, column(db, "n", table)) == (type_, [11] * len(ordered))


@settings(shared_database, max_examples=20)
@given(data=st.data())
def test_every_composite_key_is_visited_once(db, url, types, data):
    types = types | UNNAMED
    chosen = {name: data.draw(st.sampled_from(list(types))) for name in "ab"}
    rows = data.draw(st.permutations([*itertools.product(*map(types.get, chosen.values()))]))
    key = directed(data, chosen)
    columns = {name: f"{type_} NOT NULL" for name, type_ in chosen.items()}
    table = create(db, columns, f"PRIMARY KEY ({key})", rows[:12])
    ordered, seen = column(db, "id", table, f"ORDER BY {key}"), []

    migrations = Migrations(url, limits=Limits(time=None))

    @migrations.define(table, table, where=data.draw(st.sampled_from([None, "n >= 0"])))
    async def change(ctx, row):
        seen.append(row["id"])
        assert [each["id"] for each in await ctx.find(table, id=row["id"])] == [row["id"]]
        return DELETE if row["id"] % 4 == 3 else increment(ctx, row)

    migrations.update(f"update {table}", table, set="n = n + 10")
    size = data.draw(st.integers(2, 5))
    migrations.run_sync(fixed_batch_size=size, **stop_after(1))
    migrations.run_sync(fixed_batch_size=size)
    assert seen == ordered
    left = db.sql(f"SELECT id, n FROM {table} ORDER BY {key}")
    assert left == [(id_, 11) for id_ in ordered if id_ % 4 != 3]


@settings(shared_database, max_examples=25)
@given(data=st.data())
def test_ranges_visit_what_a_query_selects(db, url, seasons, types, data):
    types = types | UNNAMED
    chosen = {name: data.draw(st.sampled_from(list(types))) for name in "ab"}
    pairs = st.tuples(*(st.sampled_from(["NULL", *types[type_]]) for type_ in chosen.values()))
    rows = data.draw(st.lists(pairs, min_size=4, max_size=14))
    index, key = directed(data, chosen), directed(data, ["id"])
    unique = data.draw(st.sampled_from(["", "UNIQUE"]))
    columns = {name: f"{type_} NULL" for name, type_ in chosen.items()}
    table = create(db, columns, f"PRIMARY KEY ({key}), {unique} KEY ab ({index})", rows)

    with db.connect() as connection:
        connection.execute(f"SET time_zone = '{seasons}'")
        stored = connection.execute(f"SELECT a, b FROM {table} ORDER BY id").fetchall()
        ranges, expected = [], []
        for _ in range(data.draw(st.integers(1, 2))):
            range_, tests, params = draw_range(data, chosen, stored)
            ranges.append(range_)
            query = (
                f"SELECT id FROM {table} IGNORE INDEX (ab) WHERE {tests} ORDER BY {index}, {key}"
            )
            selected = connection.execute(query, params).fetchall()
            expected += [id_ for (id_,) in selected if id_ not in expected]

    migrations, seen = Migrations(url, limits=Limits(time=None)), []
    migrations.define(table, table, ranges=ranges)(
        lambda ctx, row: seen.append(row["id"]) or increment(ctx, row)
    )
    migrations.update(f"update {table}", table, set="n = n + 10", ranges=ranges, idempotent=True)
    migrations.run_sync(fixed_batch_size=data.draw(st.integers(2, 5)))
    assert seen == expected
    changed = db.sql(f"SELECT id, n FROM {table} WHERE n <> 0 ORDER BY id")
    assert changed == [(id_, 11) for id_ in sorted(expected)]


def draw_range(data, chosen, stored):
    """A range by values that the table holds, and the same as SQL with its parameters."""

    def values(name):
        # A plain query cannot name these as the driver gives them.
        if chosen[name] in UNNAMED or chosen[name].startswith(("float", "bit")):
            return []
        if "cp932" in chosen[name]:
            return ["a"]
        held = [row["ab".index(name)] for row in stored]
        return [value for value in held if value is not None and "0000-00-00" not in str(value)]

    eq, bounds = {}, {}
    for name in "ab"[: data.draw(st.integers(0, 2))]:
        eq[name] = data.draw(st.sampled_from([None, *values(name)]))
    free = "ab"[len(eq) :][:1]
    if free and values(free) and not chosen[free].startswith(("enum", "set")):
        for names in ("gt", "gte"), ("lt", "lte"):
            if name := data.draw(st.sampled_from([None, *names])):
                bounds[name] = data.draw(st.sampled_from(values(free)))
    symbols = {"gt": ">", "gte": ">=", "lt": "<", "lte": "<="}
    tests = [f"{name} <=> %s" for name in eq] + [f"{free} {symbols[name]} %s" for name in bounds]
    params = [*eq.values(), *bounds.values()]
    return Range("ab", eq=eq, **bounds), " AND ".join(tests) or "TRUE", params


@settings(shared_database, max_examples=30)
@given(data=st.data())
def test_a_batch_seeks_to_its_rows(db, url, types, data):
    """However deep in the table, and in a run of equal values, a batch reads about its own rows."""
    chosen = {name: data.draw(st.sampled_from(list(types))) for name in "ab"}
    is_key, index = data.draw(st.booleans()), directed(data, chosen)
    nulls, draw = ["NULL"] * (not is_key), random.Random(0).choice
    rows = [[draw(types[type_] + nulls) for type_ in chosen.values()] for _ in range(2000)]
    columns = {name: type_ + " NOT" * is_key + " NULL" for name, type_ in chosen.items()}
    keys = f"PRIMARY KEY ({index}, id)" if is_key else f"PRIMARY KEY (id), KEY ab ({index})"
    table = create(db, columns, keys, rows)
    selection = Selection(table, () if is_key else (Range("ab"),), set="n = n + 1")
    skipped = data.draw(st.integers(500, 1500))
    assert max(asyncio.run(rows_read(url, selection, skipped, size=4))) <= 50


@pytest.mark.parametrize("skipped", [500, 1500], ids=["among NULLs", "among values"])
def test_a_batch_seeks_in_a_unique_index_that_has_nulls(db, skipped):
    rows = [["NULL" if at % 2 else str(-at)] for at in range(2000)]
    table = create(db, {"k": "int"}, "PRIMARY KEY (id), UNIQUE k (k)", rows)
    selection = Selection(table, (Range("k"),), set="n = n + 1")
    assert max(asyncio.run(rows_read(db.url, selection, skipped, size=4))) <= 50


def test_long_keys_that_begin_alike_are_told_apart(db, migrations):
    rows = [["NULL", f"CONCAT(REPEAT('日', 700), '{end}')"] for end in "dbca"]
    columns = {"a": "int", "b": "varchar(701) COLLATE utf8mb4_unicode_ci"}
    table, seen = create(db, columns, "PRIMARY KEY (id), UNIQUE ab (a, b)", rows), []
    migrations.define("m", table, ranges=[Range("ab")])(lambda ctx, row: seen.append(row["b"][-1]))
    migrations.run_sync(fixed_batch_size=1)
    assert seen == list("abcd")


async def rows_read(url, selection, skipped, size):
    """How many rows the server reads to fetch a batch, to patch it, and to update it in place."""
    store = Address.of(url).store()
    counts = []

    async def count():
        sql = (
            "SHOW SESSION STATUS WHERE Variable_name IN ('Handler_read_next', 'Handler_read_prev')"
        )
        (status,) = (await store.raw(sql, None, ReadBudget(math.inf, math.inf))).groups
        counts.append(sum(int(row["Value"]) for row in status))

    try:
        await store.begin(Mode.READ, None)
        (scan,) = await store.scans(selection)
        await store.commit()
        await store.begin(Mode.LOCKING, None)
        upto = await scan.last()
        after = (await scan.window(None, upto, skipped)).end
        await count()
        chunk = await scan.read(after, upto, size, math.inf)
        await count()
        await scan.write(chunk.refs, [{"n": 1}] * size)
        await count()
        assert await scan.update(after, (await scan.window(after, upto, size)).end) == size
        await count()
    finally:
        await store.close()
    return [later - earlier for earlier, later in itertools.pairwise(counts)]


@pytest.mark.parametrize(
    ("type_", "stored", "bounds", "selected"),
    [
        ("int", "1, 2, 3", {"gt": 1.5, "lte": "2.5"}, [1]),
        ("float", "0.1, 0.2, 0.3", {"gte": 0.1, "lte": 0.2}, [0, 1]),
        ("bit(8)", "2, 10, 100", {"gt": b"\x02", "lt": 100}, [1]),
        ("date", "'2020-01-01', '2020-01-02'", {"gte": datetime.datetime(2020, 1, 1, 12)}, [1]),
        ("date", "'0000-00-00', '2020-01-02'", {"eq": {"k": "0000-00-00"}}, [0]),
        ("date NOT NULL", "'0000-00-00', '2020-01-02'", {"eq": {"k": None}}, []),
        ("enum('2', '1')", "'1', '2'", {"eq": {"k": "1"}}, [0]),
        ("varchar(5)", "'0', 'a', '00'", {"eq": {"k": 0}}, [0]),
    ],
)
def test_a_bound_means_what_it_says(db, migrations, type_, stored, bounds, selected):
    table = create(db, {"k": type_}, "PRIMARY KEY (id), KEY k (k)", zip(stored.split(", ")))
    migrations.define("m", table, ranges=[Range("k", **bounds)])(increment)
    migrations.run_sync()
    assert column(db, "id", table, "WHERE n = 1 ORDER BY id") == selected


@pytest.mark.parametrize("type_", ["date", "timestamp"])
def test_a_zero_date_is_a_key_like_any_other(db, migrations, type_):
    rows = [["'0000-00-00'"], ["'2020-01-01'"]]
    table = create(db, {"k": f"{type_} NOT NULL"}, "PRIMARY KEY (k)", rows)

    @migrations.define("m", table, parallelize=True)
    async def through_ctx(ctx, row):
        assert await ctx.find(table, k=None) == []
        assert await ctx.patch(table, row["k"], increment(ctx, await ctx.get(table, row["k"])))

    migrations.run_sync()
    assert column(db, "n", table) == [1, 1]


def test_an_enum_takes_no_bounds(db, migrations):
    table = create(db, {"k": "enum('z', 'a')"}, "PRIMARY KEY (id), KEY k (k)", [["'a'"]])
    migrations.define("m", table, ranges=[Range("k", gte="b")])(increment)
    with pytest.raises(SetupError, match=r"'k' is .*enum.* eq"):
        migrations.run_sync()


def test_the_users_sql_keeps_the_users_time_zone(db, url):
    times = UNNAMED["timestamp "]
    table = create(db, {"k": "timestamp NOT NULL"}, "PRIMARY KEY (k)", zip(times))
    migrations = Migrations(url, limits=Limits(time=None))
    migrations.update("m", table, set="n = hour(k) * 100 + minute(k)", where="hour(k) = 2")
    migrations.run_sync(fixed_batch_size=1, **stop_after(2))
    migrations.run_sync(fixed_batch_size=1)
    assert column(db, "n", table, "ORDER BY k") == [215, 245, 215, 245, 0]


def test_a_generated_invisible_key_is_in_each_row(mysql):
    if mysql.server.version() < (8, 0, 30):
        pytest.skip("this version of MySQL generates no keys")
    mysql.sql(
        "SET sql_generate_invisible_primary_key = ON; CREATE TABLE t (n int, x int INVISIBLE);"
        "INSERT INTO t VALUES (0), (0)"
    )
    migrations, seen = Migrations(mysql.url, limits=Limits(time=None)), []
    migrations.define("m", "t")(lambda ctx, row: seen.append(dict(row)) or increment(ctx, row))
    with mysql.server.set_globally(show_gipk_in_create_table_and_information_schema=0):
        migrations.run_sync()
    assert seen == [{"my_row_id": 1, "n": 0}, {"my_row_id": 2, "n": 0}]
    assert column(mysql, "n", "t") == [1, 1]
