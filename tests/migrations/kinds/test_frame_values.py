"""No value is bent on its way into a frame, or out of one."""

import datetime
import math
import uuid
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from carpool.migrations._kinds.frames.libraries import library
from carpool.migrations._kinds.frames.page import FramePage, Shape
from carpool.migrations._model.types import ValueType
from tests.migrations.helpers import failure, unhurried
from tests.migrations.kinds.test_frames import define, frame, nw, run  # noqa: F401

# ruff: noqa: F811

POSTGRES = {
    "bigint": ["9223372036854775807", "-9223372036854775808"],
    "float8": ["NaN", "-Infinity", "-0"],
    "real": ["0.1", "3.4e38"],
    "boolean": ["true", "false"],
    "text": ["", "NaN", "🚗"],
    "bytea": [r"\x00ff", ""],
    "numeric(10,2)": ["1.50", "-99999999.99", "NaN"],
    "numeric(60,25)": ["1.5", "9" * 35 + "." + "9" * 25],
    "numeric(3,-2)": ["12300"],
    "numeric": ["1.50", "0.33333333333333333333", "1" + "0" * 90 + ".10"],
    "date": ["0001-01-01", "9999-12-31", "infinity"],
    "time": ["23:59:59.999999", "00:00", "24:00"],
    "timetz": ["01:02:03+05:30"],
    "timestamp": ["0001-01-01 00:00:00.000001", "9999-12-31 23:59:59.999999", "-infinity"],
    "timestamptz": ["2020-10-25 00:30:00.000001+00", "2020-10-25 01:30+00", "0044-03-15 BC"],
    "interval": ["1 mon", "-00:00:00.000001", "1000000 years"],
    "uuid": [str(uuid.UUID(int=7))],
    "inet": ["10.0.0.1", "10.0.0.1/8"],
    "int4range": ["[1,5)", "empty"],
    "jsonb": ['{"a": [1, 1.0, 1.10, 12345678901234567890.123]}', "null", '"text"'],
    "bigint[]": ["{9223372036854775807,NULL}", "{}", "{{1,2},{3,4}}"],
    "float8[]": ["{NaN,NULL,0.1}"],
    "numeric[]": ["{1.50,NULL}"],
    "uuid[]": [f"{{{uuid.UUID(int=7)}}}"],
    "timestamptz[]": ['{"2020-01-01 00:00:00.000001+02",NULL}'],
    "jsonb[]": ['{"{}",1}'],
    "mood": ["calm"],
    "cost": ["1.250"],
}
MYSQL = {
    "bigint unsigned": [str(2**64 - 1), "1"],
    "bigint": [str(-(2**63))],
    "decimal(65,30)": ["1.5", "9" * 35 + "." + "9" * 30],
    "float": ["0.1"],
    "double": ["1e308"],
    "datetime(6)": ["9999-12-31 23:59:59.999999"],
    "timestamp(6) NULL": ["2020-01-01 00:00:00.000001"],
    "date": ["1000-01-01"],
    "time(6)": ["-838:59:58.000001"],
    "year": ["2024"],
    "bit(8)": ["a"],
    "varbinary(4)": ["ab"],
    "set('a','b')": ["a,b", ""],
    "json": ['{"a": 18446744073709551615}', "null"],
}
SQLITE = {
    "INTEGER": [2**63 - 1, 1.5, "text"],
    "REAL": [math.inf, 0.1, b"\x00"],
    "NUMERIC": [1, 2.5, 2**63 - 1],
    "TEXT": ["1", "", b"1"],
    "DATETIME": ["2020-01-01", 1577836800],
    "": [1, 1.0, "1"],
}


def backwards(rows):
    return rows[list(reversed(range(len(rows))))]


def check_types(db, frame, types, as_text):
    """Each type has a column `a`, and an empty `b` to copy it to."""
    columns = [f"{ab}{at} {type_}" for at, type_ in enumerate(types) for ab in "ab"]
    db.sql(f"CREATE TABLE items (id integer PRIMARY KEY, {', '.join(columns)})")
    for key in range(4):
        row = {f"a{at}": [None, *some, None, None][key] for at, some in enumerate(types.values())}
        db.insert("items", [{"id": key} | row])

    def read(ab):
        texts = ", ".join(as_text.format(f"{ab}{at}") for at in range(len(types)))
        rows = db.sql(f"SELECT {texts} FROM items ORDER BY id")
        return dict(zip(types, zip(*rows, strict=True), strict=True))

    def copy(rows):
        return backwards(rows).with_columns(**{f"b{at}": f"a{at}" for at in range(len(types))})

    before = read("a")
    # By itself, a row has the table's types. The last holds values that those cannot.
    for max_size in 1, 3, 4:
        db.sql(f"UPDATE items SET {', '.join(f'b{at} = NULL' for at in range(len(types)))}")
        assert run(db, frame, backwards, max_size=max_size).changed == 0
        run(db, frame, copy, max_size=max_size)
        assert read("a") == before
        assert read("b") == before


def test_postgres_types(postgres, frame):
    postgres.sql("CREATE TYPE mood AS ENUM ('calm'); CREATE DOMAIN cost AS numeric(6,3)")
    postgres.sql(
        "DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET timezone = ''Europe/Berlin''', "
        "current_database()); END $$"
    )
    check_types(postgres, frame, POSTGRES, "{}::text")


@pytest.mark.parametrize("server", ["mysql", "mariadb"])
def test_mysql_types(request, server, frame):
    check_types(request.getfixturevalue(server), frame, MYSQL, "CAST({} AS BINARY)")


def test_sqlite_types(sqlite, frame):
    check_types(sqlite, frame, SQLITE, "quote({})")


def spelled(document):
    return {name: (type(value), repr(value)) for name, value in document.items()}


def test_mongodb_types(mongo, frame):
    from bson import Binary, Decimal128, Int64, ObjectId

    fields = {
        "long": [Int64(1), Int64(2**63 - 1)],
        "number": [1, 2.5],
        "mixed": [True, 1],
        "money": [Decimal128("1.50"), Decimal128("2")],
        "ref": [ObjectId(), ObjectId()],
        "when": [datetime.datetime(2020, 1, 1, 0, 0, 0, 1000)] * 2,
        "data": [b"a", Binary(b"a", 128)],
        "inner": [{"a": 1}, {"b": [1.0, None]}],
        "list": [[1, 2.5], []],
        "nan": [math.nan, 1.0],
    }
    documents = [{name: pair[at] for name, pair in fields.items()} for at in (0, 1)] + [{}]
    mongo.create("items", documents)
    before = mongo.rows("items")
    assert run(mongo, frame, lambda rows: rows.sort("_id", descending=True)).changed == 0
    run(mongo, frame, lambda rows: rows.with_columns(**{f"{name}2": name for name in fields}))
    copies = [{f"{name}2": row[name] for name in fields if name in row} for row in before]
    for old, copy, new in zip(before, copies, mongo.rows("items"), strict=True):
        assert spelled(new) == spelled(old | copy)


def test_a_missing_field_is_null_in_the_frame_and_stays_missing(mongo, frame):
    mongo.create("items", [{"_id": 1, "n": 1}, {"_id": 2}, {"_id": 3, "n": None}])
    run(mongo, frame, lambda rows: rows.with_columns(nw.col("n") + 1), max_size=1)
    assert mongo.rows("items") == [{"_id": 1, "n": 2}, {"_id": 2}, {"_id": 3, "n": None}]


def test_types_are_the_tables_whatever_the_page_holds(postgres, frame):
    postgres.sql(
        "CREATE TABLE items (id int PRIMARY KEY, n bigint, net numeric(8,2), tax numeric, "
        "total numeric, at timestamptz, doc jsonb, tags text[])"
    )
    postgres.sql("INSERT INTO items VALUES (1), (3)")
    postgres.sql("INSERT INTO items VALUES (2, 1, 1.5, 0.125, NULL, now(), '{}', '{a}')")
    schemas = []

    def add(rows):
        native = rows.to_native()
        schemas.append(str(native.dtypes if frame == "pandas" else native.schema))
        return rows.with_columns(total=nw.col("net") + nw.col("tax"))

    assert run(postgres, frame, add, max_size=1).changed == 1
    assert schemas == schemas[:1] * 3
    totals = postgres.sql("SELECT total::text FROM items ORDER BY id")
    assert totals == [(None,), ("1.625",), (None,)]


def test_json_is_text(postgres, frame):
    postgres.sql("CREATE TABLE items (id int PRIMARY KEY, doc json)")
    postgres.sql("""INSERT INTO items VALUES (1, '{"a":  1}'), (2, '{"b":  1.10}'), (3, NULL)""")

    def replacing(old, new):
        return lambda rows: rows.with_columns(nw.col("doc").str.replace(old, new))

    assert run(postgres, frame, replacing('"a"', '"c"')).changed == 1
    assert run(postgres, frame, replacing(":", " :")).changed == 0
    assert (
        failure(define(postgres, frame, replacing('"b"', "b")), "m", reset=True, match="JSON").key
        == 2
    )
    docs = postgres.sql(
        "SELECT doc::jsonb ? 'c', doc::text LIKE '%:  1.10}' FROM items ORDER BY id"
    )
    assert docs == [(True, False), (False, True), (None, None)]


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_a_models_values_are_converted_around_the_frame(request, store, frame):
    sa = pytest.importorskip("sqlalchemy")
    from tests.contrib.sqlalchemy.conftest import App
    from tests.contrib.sqlalchemy.models import VALUES, Engineer, Thing

    app = App(request.getfixturevalue(store))
    app.add(Thing(id=uuid.UUID(int=1), **VALUES), Thing(id=uuid.UUID(int=2)))
    app.staff()
    before = app.db.rows("things")

    def shout(ctx, native):
        rows = backwards(nw.from_native(native))
        return rows.with_columns(nw.col("secret").str.to_uppercase()).to_native()

    migrations = unhurried(app.engine)
    for model in Thing, Engineer:
        migrations.define_bulk(model.__name__, model, frame=frame)(shout)
    assert [status.changed for status in migrations.run_sync()] == [1, 1]
    assert app.all(sa.select(Thing.secret).order_by(Thing.id)) == ["S3CRET", None]
    assert app.all(sa.select(Engineer.secret).order_by(Engineer.id)) == ["E", None]
    after = app.db.rows("things")
    assert "S3CRET" not in after[0]["secret"]
    assert after == [before[0] | {"secret": after[0]["secret"]}, before[1]]


ZONES = st.sampled_from([datetime.UTC, datetime.timezone(datetime.timedelta(hours=5.5))])
SCALARS = {
    ValueType("int"): st.integers(-(2**63), 2**63 - 1),
    ValueType("uint"): st.integers(0, 2**64 - 1),
    ValueType("float"): st.floats(),
    ValueType("bool"): st.booleans(),
    ValueType("text"): st.text(max_size=3) | st.just("\ud800"),
    ValueType("bytes"): st.binary(max_size=3),
    ValueType("decimal", (38, 9)): st.integers(1 - 10**38, 10**38 - 1).map(
        lambda digits: Decimal(f"{digits}e-9")
    ),
    ValueType("decimal"): st.builds("{}e{}".format, st.integers(), st.integers(-50, 50)).map(
        Decimal
    ),
    ValueType("date"): st.dates(),
    ValueType("time"): st.times().map(lambda time: time.replace(fold=0)),
    ValueType("datetime"): st.datetimes().map(lambda moment: moment.replace(fold=0)),
    ValueType("instant"): st.datetimes(timezones=ZONES),
    ValueType("duration"): st.timedeltas(),
    ValueType("label", parse=uuid.UUID): st.uuids(),
}
ANYTHING = st.one_of(
    *(values for type_, values in SCALARS.items() if type_.digits is None),
    st.dictionaries(st.text(max_size=1), st.integers(), max_size=2),
)
COLUMNS = st.sampled_from(
    [
        *SCALARS.items(),
        *((ValueType("null"), values) for values in SCALARS.values()),
        *(
            (ValueType("list", item=type_), st.lists(st.none() | values, max_size=2))
            for type_, values in SCALARS.items()
        ),
        (ValueType("json"), st.lists(st.integers() | st.text(max_size=2), max_size=2)),
        (ValueType("null"), ANYTHING),
        (ValueType("int"), st.integers() | st.text(max_size=1) | st.binary(max_size=1)),
    ]
)


def alike(one, other):
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(alike, one, other))
    if isinstance(one, float):
        return repr(one) == repr(other)
    return type(one) is type(other) and one == other


@settings(
    max_examples=200, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(COLUMNS, st.data())
def test_an_unchanged_frame_writes_nothing_and_a_changed_column_only_itself(frame, column, data):
    type_, values = column
    pairs = st.tuples(st.none() | values, st.none() | values)
    drawn = data.draw(st.lists(pairs, min_size=1, max_size=4))
    rows = [{"id": key, "a": a, "b": b, "copy": None} for key, (a, b) in enumerate(drawn)]
    order = data.draw(st.permutations(range(len(rows))))

    def results(edit):
        types = {"id": ValueType("int"), "a": type_, "b": type_, "copy": type_}
        page = FramePage(rows, Shape("t", ("id",), types, None), library(frame))
        return page.results(edit(nw.from_native(page.frame)[order]).to_native())

    assert results(lambda given: given) == [None] * len(rows)
    for row, patch in zip(rows, results(lambda given: given.with_columns(copy="a")), strict=True):
        if row["a"] is None:
            assert patch is None
        else:
            assert list(patch) == ["copy"]
            assert alike(row["a"], patch["copy"])
