"""Any key, and any range of any index: the rows visited are those that a plain query selects."""

import itertools
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from carpool.migrations import Limits, Migrations, Range
from carpool.migrations.stores._registry import Address
from carpool.migrations.stores._sql.keyset import Keyset
from carpool.migrations.stores._sql.scan import SqlScan
from carpool.migrations.stores._sql.schema import Column, Ordered
from tests.migrations import backends
from tests.migrations.helpers import increment, stop_after, unhurried

_names = map("t{}".format, itertools.count())
shared_database = settings(suppress_health_check=list(HealthCheck))

# Each type with values that are hard to order or to carry, as SQL. Some equal each other.
SQLITE_TYPES = {
    "INTEGER": ["-9223372036854775808", "0", "7", "9223372036854775807"],
    "TEXT": ["''", "'a'", "'A'", "'a b'", "'é'", "'10'", "'9'", "'it''s'"],
    "TEXT COLLATE NOCASE": ["'a'", "'A'", "'b'", "'B'", "'_'"],
    "TEXT COLLATE RTRIM": ["'a'", "'a '", "'b'"],
    "REAL": ["0.1", "0.30000000000000004", "0.3", "-9e999", "9e999", "5e-324"],
    "BLOB": ["x''", "x'00'", "x'ff'", "1", "1.0", "1.5", "'1'"],
}
POSTGRES_TYPES = {
    "bigint": ["-9223372036854775807", "0", "7", "9223372036854775807"],
    "text": ["''", "'a'", "'A'", "'NULL'", "'é'", r"'\'", "'it''s'", "'{\",%s}'"],
    'text COLLATE "en-x-icu"': ["'a'", "'A'", "'b'", "'B'", "'é'", "'f'", "'_z'"],
    "text COLLATE caseless": ["'a'", "'A'", "'b'", "'B'"],
    "char(3)": ["'a'", "'a b'", "'abc'"],
    "real": ["0.1", "0.3", "'-Infinity'", "'Infinity'", "'NaN'", "1e-30"],
    "float8": ["0.1", "0.30000000000000004", "0.3", "'-0'", "0"],
    "numeric": ["1", "1.0", "1.00000000000000000000000001", "'NaN'", "-5"],
    "uuid": [f"'{digit * 32}'" for digit in "09af"],
    "timestamptz": ["'-infinity'", "'infinity'", "'2020-01-01 00:00:00.000001Z'", "'2020-01-01Z'"],
    "date": ["'0044-03-15 BC'", "'2020-02-01'", "'2020-01-02'", "'12000-01-01'"],
    "interval": ["'1 mon'", "'30 days'", "'-1 day 1 hour'", "'1 us'"],
    "bytea": [r"'\x'", r"'\x00'", r"'\xff'"],
    "boolean": ["true", "false"],
    "mood": ["'sad'", "'ok'", "'happy'"],
    "int[]": ["'{}'", "'{1}'", "'{1,NULL}'", "'{10}'", "'{2}'"],
}


@given(st.data())
@settings(max_examples=300)
def test_segments_cover_an_interval_in_order(data):
    flags = data.draw(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=3))
    order = [Ordered(Column(str(at), ""), *each) for at, each in enumerate(flags)]

    def rank(row):
        return [
            (-9 if each.nulls_first else 9)
            if value is None
            else -value
            if each.descending
            else value
            for each, value in zip(order, row, strict=True)
        ]

    def holds(term, row):
        value = row[int(term.ordered.column.name)]
        if term.value is None:
            return (value is None) == (term.operator == "=")
        operator = "==" if term.operator == "=" else term.operator
        return value is not None and eval(f"{value} {operator} {term.value}")

    rows = sorted(itertools.product([None, 1, 2, 3], repeat=len(order)), key=rank)
    after, upto = data.draw(st.sampled_from([None, *rows])), data.draw(st.sampled_from(rows))
    keyset = Keyset(order, lambda _, a, b: (a > b) - (a < b))
    covered = [
        row
        for segment in keyset.segments(after, upto)
        for row in rows
        if all(holds(term, row) for term in segment.terms)
    ]
    assert covered == rows[0 if after is None else rows.index(after) + 1 : rows.index(upto) + 1]


@pytest.fixture(params=["sqlite", "postgres"])
def sql_db(request):
    """MySQL's types and indexes are in mysql/test_keys.py."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def types(sql_db):
    if isinstance(sql_db, backends.Sqlite):
        return SQLITE_TYPES
    sql_db.sql("CREATE TYPE mood AS ENUM ('sad', 'ok', 'happy')")
    sql_db.sql(
        "CREATE COLLATION caseless "
        "(provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
    )
    # Settings under which a careless cursor would be rounded or misread.
    for setting in "extra_float_digits = -3", "DateStyle = 'SQL, DMY'", "IntervalStyle = iso_8601":
        sql_db.sql(f"ALTER DATABASE {sql_db.database} SET {setting}")
    return POSTGRES_TYPES


@settings(shared_database, max_examples=25)
@given(data=st.data())
def test_every_key_is_visited_once(sql_db, types, data):
    is_sqlite, table = types is SQLITE_TYPES, next(_names)
    chosen = data.draw(st.lists(st.sampled_from(list(types)), min_size=1, max_size=2))
    suffix = data.draw(st.sampled_from(["", " WITHOUT ROWID"])) if is_sqlite else ""
    nulls = ["NULL", "NULL"] if is_sqlite and not suffix and chosen != ["INTEGER"] else []
    columns = "".join(f"k{at} {type_}, " for at, type_ in enumerate(chosen))
    directions = st.sampled_from(["", " DESC"] if is_sqlite else [""])
    key = ", ".join(f"k{at}{data.draw(directions)}" for at in range(len(chosen)))
    sql_db.sql(f"CREATE TABLE {table} ({columns}n int, PRIMARY KEY ({key})){suffix}")
    rows = data.draw(st.permutations([*itertools.product(*(types[t] + nulls for t in chosen))]))
    values = ", ".join(f"({', '.join(row)}, 0)" for row in rows[:16])
    sql_db.sql(f"INSERT INTO {table} VALUES {values} ON CONFLICT DO NOTHING")

    migrations = unhurried(sql_db.url)
    where = data.draw(st.sampled_from([None, "n >= 0"]))
    migrations.define(table, table, where=where)(increment)
    migrations.update(f"update {table}", table, set="n = n + 10")
    size = data.draw(st.integers(1, 5))
    migrations.run_sync(fixed_batch_size=size, **stop_after(1))
    statuses = migrations.run_sync(fixed_batch_size=size)
    counts = sql_db.sql(f"SELECT n FROM {table}")
    assert counts == [(11,)] * statuses[0].processed == [(11,)] * statuses[1].processed


@settings(shared_database, max_examples=30)
@given(data=st.data())
def test_ranges_visit_what_a_query_selects(sql_db, types, data):
    is_sqlite, table = types is SQLITE_TYPES, next(_names)
    columns = {name: data.draw(st.sampled_from(list(types))) for name in "ab"}
    suffix = data.draw(st.sampled_from(["", " WITHOUT ROWID"])) if is_sqlite else ""
    sql_db.sql(
        f"CREATE TABLE {table} "
        f"(id int PRIMARY KEY, a {columns['a']}, b {columns['b']}, n int){suffix}"
    )
    cells = [st.sampled_from([*types[columns[name]], "NULL"]) for name in "ab"]
    rows = data.draw(st.lists(st.tuples(*cells), min_size=8, max_size=24))
    values = ", ".join(f"({key * 7 % 25}, {a}, {b}, 0)" for key, (a, b) in enumerate(rows))
    sql_db.sql(f"INSERT INTO {table} VALUES {values}")

    def some_value(name):
        """A value from the table, for a Range and as SQL."""
        key = data.draw(st.integers(0, len(rows) - 1)) * 7 % 25
        select = f"SELECT {name} FROM {table} WHERE id = {key}"
        if is_sqlite:
            return sql_db.sql(select)[0][0], f"({select})"
        with sql_db.connect() as connection:
            connection.execute("SET extra_float_digits = 3")
            return connection.execute(f"SELECT ({select})::text").fetchone()[0], f"({select})"

    ranges, selects = [], []
    ways = ["", " DESC"] + ([] if is_sqlite else [" NULLS FIRST", " DESC NULLS LAST"])
    for number in range(data.draw(st.integers(1, 3))):
        indexed = data.draw(st.sampled_from(["a", "b", "ab", "ba"]))
        listed = ", ".join(name + data.draw(st.sampled_from(ways)) for name in indexed)
        sql_db.sql(f"CREATE INDEX {table}_{number} ON {table} ({listed})")
        fixed = data.draw(st.integers(0, len(indexed)))
        eq, bounds, conditions = {}, {}, ["1 = 1"]
        for name in indexed[:fixed]:
            eq[name], sql = some_value(name)
            conditions.append(f"{name} IS NULL" if eq[name] is None else f"{name} = {sql}")
        for choices in ({"gt": ">", "gte": ">="}, {"lt": "<", "lte": "<="})[
            : 2 * (fixed < len(indexed))
        ]:
            value, sql = some_value(indexed[fixed])
            if (bound := data.draw(st.sampled_from([None, *choices]))) and value is not None:
                bounds[bound] = value
                conditions.append(f"{indexed[fixed]} {choices[bound]} {sql}")
        ranges.append(Range(f"{table}_{number}", eq=eq, **bounds))
        selects.append(" AND ".join(conditions))

    migrations = unhurried(sql_db.url)
    migrations.define(table, table, ranges=ranges, columns=["n"])(increment)
    migrations.update(f"update {table}", table, ranges=ranges, set="n = n + 10", idempotent=True)
    statuses = migrations.run_sync(fixed_batch_size=data.draw(st.integers(1, 6)))
    wanted = sql_db.sql(f"SELECT id, 11 FROM {table} WHERE {' OR '.join(selects)} ORDER BY id")
    assert sql_db.sql(f"SELECT id, n FROM {table} WHERE n > 0 ORDER BY id") == wanted
    assert [status.processed for status in statuses] == [len(wanted)] * 2


def test_sqlite_keys_of_other_shapes(sqlite):
    sqlite.sql("CREATE TABLE bare (n int)")
    sqlite.sql("CREATE TABLE shadowed (rowid text, n int)")
    sqlite.sql("CREATE TABLE uniquely (code text NOT NULL UNIQUE, n int)")
    migrations = unhurried(sqlite.url)
    for table, extra in ("bare", None), ("shadowed", "rowid"), ("uniquely", "code"):
        codes = "abc" if table == "uniquely" else "aaa"
        sqlite.insert(table, [{"n": 0} | ({extra: code} if extra else {}) for code in codes])
        migrations.define(table, table)(increment)
    seen = []
    migrations.define("keys", "uniquely", columns=[])(lambda ctx, row: seen.append(row))
    migrations.define("rowids", "bare", columns=[])(lambda ctx, row: seen.append(row))
    migrations.run_sync(fixed_batch_size=2)
    assert [sqlite.column(table=t) for t in ("bare", "shadowed", "uniquely")] == [[1] * 3] * 3
    assert seen == [{"code": code} for code in "abc"] + [{"rowid": key} for key in (1, 2, 3)]


def test_a_text_key_survives_new_rowids(sqlite):
    sqlite.sql("CREATE TABLE items (id text PRIMARY KEY, n int)")
    sqlite.insert("items", [{"id": key, "n": 0} for key in "abcdef"])
    migrations = unhurried(sqlite.url)
    migrations.define("m", "items")(increment)
    migrations.run_sync(fixed_batch_size=2, **stop_after(1))
    sqlite.sql("UPDATE items SET rowid = rowid + 100")
    migrations.run_sync()
    assert sqlite.column() == [1] * 6


def test_postgres_keys_of_other_shapes(postgres):
    postgres.sql("CREATE TABLE uniquely (code text NOT NULL, n int, UNIQUE (code) INCLUDE (n))")
    postgres.sql("CREATE TABLE parted (id int PRIMARY KEY, n int) PARTITION BY HASH (id)")
    for part in 0, 1:
        postgres.sql(
            f"CREATE TABLE p{part} PARTITION OF parted "
            f"FOR VALUES WITH (MODULUS 2, REMAINDER {part})"
        )
    migrations = Migrations(postgres.url)
    for table in "uniquely", "parted":
        postgres.sql(f"INSERT INTO {table} SELECT i, 0 FROM generate_series(1, 20) AS i")
        migrations.define(table, table)(increment)
    migrations.run_sync(fixed_batch_size=3)
    assert postgres.column(table="uniquely") == postgres.column(table="parted") == [1] * 20


def test_a_cursor_that_does_not_advance_fails(sql_db, monkeypatch):
    sql_db.items(10)
    position = SqlScan.position
    monkeypatch.setattr(SqlScan, "position", lambda self, ref: min(position(self, ref), [4]))
    migrations = Migrations(sql_db.url)
    migrations.define("m", "items")(increment)
    assert "did not advance" in migrations.run_sync(fixed_batch_size=4, check=False)[0].error
    assert sql_db.column() == [1] * 4 + [0] * 6


def long_run(db):
    """20,000 rows, of which the odd ones share one value in the index."""
    db.sql("CREATE TABLE items (id INTEGER PRIMARY KEY, kind int, n int)")
    db.sql(
        "INSERT INTO items WITH RECURSIVE r (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM r "
        "WHERE i < 20000) SELECT i, CASE WHEN i % 2 = 1 THEN 5 ELSE i + 10 END, 0 FROM r"
    )
    db.index("items", "by_kind", "kind")
    migrations = Migrations(db.url, limits=Limits(time=None))
    ranges = Range("by_kind", gte=5, lt=1000)
    migrations.define("define", "items", ranges=ranges)(increment)
    migrations.define("where", "items", ranges=ranges, where="id % 3 = 0")(increment)
    migrations.update("update", "items", ranges=ranges, set="n = 0", idempotent=True)
    return migrations


def recorded(db, migrations, monkeypatch):
    """The statements on the table that a run makes, in order."""
    connection, statements = type(Address.of(db.url).store().connection), []
    run = connection.run

    def recording(self, sql, params=None, **options):
        if '"items"."kind"' in sql and not sql.startswith("EXPLAIN") and "1 = 0" not in sql[-6:]:
            statements.append((sql, params))
        return run(self, sql, params, **options)

    monkeypatch.setattr(connection, "run", recording)
    migrations.run_sync(fixed_batch_size=500)
    return statements


def test_sqlite_seeks_deep_into_a_run_of_equal_values(sqlite, monkeypatch):
    statements = recorded(sqlite, long_run(sqlite), monkeypatch)
    assert len(statements) > 60
    with sqlite.connect() as connection:
        for sql, params in statements:
            plan = str(connection.execute(f"EXPLAIN QUERY PLAN {sql}", params).fetchall())
            assert "INDEX by_kind (kind" in plan
            assert "TEMP B-TREE" not in plan
            assert ("rowid>?" in plan) == ('"items"."id" >' in sql)


def test_postgres_reads_little_deep_in_a_run_of_equal_values(postgres, monkeypatch):
    migrations = long_run(postgres)
    postgres.sql("ANALYZE items")
    statements = recorded(postgres, migrations, monkeypatch)
    deep = [sql for sql, _ in statements if '"items"."id" > 1' in sql]
    assert len(deep) > 20

    def scans(node):
        if "Scan" in node["Node Type"] and "Relation Name" in node:
            yield node
        for child in node.get("Plans", ()):
            yield from scans(child)

    with postgres.connect() as connection:
        for script in deep:
            with connection.transaction():
                for sql in script.split("; "):
                    if sql.startswith("SET "):
                        connection.execute(sql)
                    else:
                        sql = sql.partition("CURSOR FOR ")[2] or sql
                        ((plan,),) = connection.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}")
            for scan in scans(plan[0]["Plan"]):
                assert scan["Node Type"].startswith("Index"), json.dumps(plan)
                assert scan["Actual Rows"] + scan.get("Rows Removed by Filter", 0) < 2500, sql
