"""A run and its undo leave every value as it was, whatever its type."""

import itertools

import bson
import pytest
from bson.raw_bson import RawBSONDocument
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from carpool.migrations import DELETE, UNSET
from carpool.migrations.stores._mongodb import fields
from tests.migrations.helpers import failure, unhurried

# For each type, SQL for values that a driver or a cast would bend.
POSTGRES = {
    "bigint": ["-9223372036854775808", "0"],
    "varchar(3)": ["'a '", "''", "'NULL'::varchar(3)"],
    "text": ["""'"{,}\\ 🚗'""", "'NULL'"],
    "char(4)": ["'a'", "''"],
    "numeric": ["1.500", "'NaN'", "1e40"],
    "real": ["0.1", "'-0'", "'Infinity'"],
    "float8": ["0.1::float8 + 0.2", "5e-324", "'NaN'"],
    "boolean": ["true", "false"],
    "bytea": ["'\\x00ff'", "''"],
    "json": ["""'{"a" : 1.0, "a": 2}'""", "'null'"],
    "jsonb": ["'[1.10, 1e30]'", "'null'", """'"x"'"""],
    "timestamptz": ["'2024-10-27 01:30:00.000001+00'", "'infinity'", "'0044-03-15 BC'"],
    "date": ["'-infinity'", "'12345-01-01'"],
    "timetz": ["'24:00+05:30'"],
    "interval": ["'1 mon -30 days 25:00:00'", "'-1 year'"],
    "int[]": ["'[0:1]={1,NULL}'", "'{{1},{2}}'", "'{}'"],
    "text[]": ["""'{"NULL",NULL,""}'"""],
    "tstzrange": ["'empty'", "'[2020-01-01,infinity)'"],
    "bit varying": ["B'0010'"],
    "bit(3)": ["B'010'"],
    "inet": ["'10.0.0.1'", "'10.0.0.1/8'"],
    "point": ["'(0.1,2)'"],
    "xml": ["'<a  b=\"1\"/>'"],
    "money": ["12.34"],
    "tsvector": ["'a:1 b'"],
    "uuid": ["'00000000-0000-0000-0000-000000000001'"],
}
MYSQL = {
    "BIGINT UNSIGNED": ["18446744073709551615", "0"],
    "DECIMAL(40, 10)": ["-123456789012345678901234567890.5", "0"],
    "FLOAT": ["0.1", "16777217", "1e-45"],
    "DOUBLE": ["0.30000000000000004e0", "5e-324"],
    "VARCHAR(9)": ["'a '", "''", "'🚗''\\\\'"],
    "VARCHAR(9) CHARACTER SET cp932": ["X'8790'", "X'81E0'"],
    "TEXT CHARACTER SET latin1": ["X'81E9'"],
    "BINARY(3)": ["X'00FF'"],
    "BLOB": ["X''", "X'80'"],
    "BIT(64)": ["18446744073709551615", "1"],
    "ENUM('2', '1')": ["'1'", "'2'", "'neither'"],
    "SET('a', 'b')": ["'b,a'", "''"],
    "JSON": [
        """'{"a" : 1.0, "b": 18446744073709551615}'""",
        "'null'",
        """JSON_OBJECT('é"\\\\.', JSON_ARRAY(1e20, -0.00000010, '1.10'), '', 0.00)""",
        "JSON_EXTRACT(JSON_ARRAY(1.10), '$[0]')",
    ],
    "DATE": ["'0000-00-00'", "'2021-02-30'", "'2020-00-00'"],
    "DATETIME(6)": ["'0000-00-00'", "'9999-12-31 23:59:59.999999'"],
    "TIMESTAMP(3) NULL": ["'0000-00-00'", "'2024-10-27 01:30:00.001'"],
    "TIME(6)": ["'-838:59:58.000001'"],
    "YEAR": ["0", "2155"],
    "POINT": ["POINT(0.1, 2)"],
}
ANY = ["1", "1.0", "'1'", "X'31'", "9223372036854775807", "9e999", "'a' || char(0) || 'b'", "''"]
SQLITE = dict.fromkeys(["", "INTEGER", "REAL", "TEXT", "NUMERIC", "BLOB"], ANY)
TYPES = {
    "sqlite": (SQLITE, "quote({0}) || hex({0})"),
    "postgres": (POSTGRES, "{}::text"),
    "mysql": (MYSQL, "HEX(CAST({} AS BINARY))"),
    "mariadb": (MYSQL, "HEX(CAST({} AS BINARY))"),
}
ROWS = 9  # as many as the longest list has values, and a NULL


def seeded(examples):
    return settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@pytest.mark.parametrize("store", TYPES)
def test_sql_values_come_back_exactly(request, store):
    db, (types, exactly), numbers = request.getfixturevalue(store), TYPES[store], itertools.count()
    names = [f"c{at}" for at in range(len(types))]
    columns = ", ".join(f"{name} {type_}" for name, type_ in zip(names, types, strict=True))
    with db.connect() as connection:
        if types is MYSQL:
            connection.execute("SET sql_mode = 'ALLOW_INVALID_DATES'")
        connection.execute(f"CREATE TABLE items (id INTEGER PRIMARY KEY, {columns})")
        for key in range(ROWS):
            values = ([*each, "NULL"][key % (len(each) + 1)] for each in types.values())
            connection.execute(f"INSERT INTO items VALUES ({key}, {', '.join(values)})")
    select = f"SELECT id, {', '.join(map(exactly.format, names))} FROM items ORDER BY id"
    before = db.sql(select)
    # The undo's session renders moments in another way than the run's.
    zone = {"postgres": "options=-ctimezone%3DAsia/Kolkata"}.get(store, "time_zone=%2B05:30")
    joined = f"{db.url}{'&' if '?' in db.url else '?'}{zone}"
    elsewhere = unhurried(db.url if types is SQLITE else joined)

    def there_and_back(writes):
        name, migrations = f"m{next(numbers)}", unhurried(db.url)
        migrations.define(name, "items", reversible=True)(lambda ctx, row: writes[row["id"]])
        (status,) = migrations.run_sync()
        assert len(migrations.diff_sync(name)) == status.undoable
        elsewhere.undo_sync(name)
        assert db.sql(select) == before

    there_and_back([DELETE] * ROWS)
    there_and_back([dict.fromkeys(names)] * ROWS)
    write = st.just(DELETE) | st.none() | st.dictionaries(st.sampled_from(names), st.none())
    seeded(4)(given(st.lists(write, min_size=ROWS, max_size=ROWS))(there_and_back))()

    # And the other way: each value must be recognised as the one that the migration stored.
    if types is not MYSQL:
        db.sql("CREATE TABLE copies AS SELECT * FROM items")
        db.sql(f"UPDATE items SET {', '.join(f'{name} = NULL' for name in names)}")
        before, migrations = db.sql(select), unhurried(db.url)
        listed = ", ".join(names)
        fill = f"({listed}) = (SELECT {listed} FROM copies WHERE copies.id = items.id)"
        migrations.update("fill", "items", set=fill, reversible=True)
        assert migrations.run_sync()[0].undoable
        elsewhere.undo_sync("fill")
        assert db.sql(select) == before


def test_text_that_the_column_cuts_short_is_recognised(postgres):
    postgres.sql("CREATE TABLE items (id int PRIMARY KEY, code varchar(2), at timestamptz)")
    postgres.sql("INSERT INTO items VALUES (1, 'a')")
    migrations = unhurried(postgres.url)
    migrations.update("m", "items", set="code = 'bb  ', at = now()", reversible=True)
    migrations.run_sync()
    (change,) = migrations.diff_sync("m")
    assert change.values["code"] == "bb" and change.values["at"].tzinfo
    migrations.undo_sync("m")
    assert postgres.rows("items") == [{"id": 1, "code": "a", "at": None}]


@pytest.mark.parametrize("value", ["0.12345678901234567890123", "CURDATE()", "X'FF'"])
@pytest.mark.parametrize("write", [DELETE, {"doc": {"n": 1}}])
def test_mysql_json_that_no_text_brings_back_is_refused(mysql, value, write):
    mysql.sql("CREATE TABLE items (id int PRIMARY KEY, n int, doc JSON)")
    mysql.sql(f"INSERT INTO items VALUES (1, 0, '[0.1]'), (2, 0, JSON_OBJECT('a', {value}))")
    select = "SELECT id, n, CAST(doc AS CHAR), JSON_TYPE(doc->'$.a') FROM items ORDER BY id"
    before, migrations = mysql.sql(select), unhurried(mysql.url)

    migrations.define("beside", "items", reversible=True)(lambda ctx, row: {**row, "n": 1})
    migrations.run_sync()
    migrations.undo_sync("beside")
    assert mysql.sql(select) == before

    migrations = unhurried(mysql.url)
    migrations.define("m", "items", reversible=True)(lambda ctx, row: write)
    assert failure(migrations, match="Make it plain JSON first").key == 2
    migrations.undo_sync("m")
    assert mysql.sql(select) == before

    mysql.sql("UPDATE items SET `doc` = CAST(`doc` AS CHAR)")
    before = mysql.sql(select)
    assert migrations.run_sync()[0].undoable == 2
    migrations.undo_sync("m")
    assert mysql.sql(select) == before


NAMES = st.sampled_from(["a", "b", "c", "d.e", ""])
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-2, 2),
    st.integers(-2, 2).map(bson.Int64),
    st.floats(),
    st.text("ab", max_size=2),
    st.binary(max_size=2),
    st.sampled_from(
        [
            bson.Decimal128("1.50"),
            bson.Regex("a", "i"),
            bson.Code("f", {"x": 1}),
            bson.Timestamp(1, 2),
            bson.MinKey(),
            bson.DatetimeMS(2**62),
            bson.ObjectId(b"twelve bytes"),
            bson.Binary(b"x", 0x80),
        ]
    ),
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner), max_leaves=6
)
DOCUMENTS = st.dictionaries(NAMES, VALUES)


@seeded(200)
@given(DOCUMENTS, DOCUMENTS)
def test_any_document_is_rebuilt_from_any_other_and_their_differences(one, other):
    old, new = bson.encode(one), bson.encode(other)
    assert fields.reverted(new, fields.differences(old, new)) == old


def test_documents_come_back_byte_for_byte(mongo):
    numbers = itertools.count()
    patches = st.dictionaries(st.sampled_from("abcz"), VALUES | st.just(UNSET))

    @seeded(5)
    @given(st.lists(st.tuples(DOCUMENTS, patches | st.just(DELETE)), min_size=8, max_size=8))
    def there_and_back(cases):
        name, migrations = f"m{next(numbers)}", unhurried(mongo.url)
        collection = mongo.database.get_collection(name, bson.CodecOptions(RawBSONDocument))
        collection.insert_many([{"_id": {"k": at}} | each for at, (each, _) in enumerate(cases)])
        # A symbol and an undefined, which the driver reads as other types.
        old = [(b"_id", b"\x10\0\0\0\0"), (b"a", b"\x0e\x02\0\0\0s\0"), (b"b", b"\x06")]
        collection.insert_one(RawBSONDocument(fields.document(old)))
        before = [each.raw for each in collection.find(sort=[("_id", 1)])]
        migrations.define(name, name, reversible=True)(
            lambda ctx, row: cases[row["_id"]["k"]][1] if row["_id"] else {"a": 1, "b": UNSET}
        )
        (status,) = migrations.run_sync()
        assert len(migrations.diff_sync(name)) == status.undoable
        migrations.undo_sync(name)
        assert [each.raw for each in collection.find(sort=[("_id", 1)])] == before

    there_and_back()


def test_the_application_keeps_its_change_to_a_neighbouring_field(mongo):
    mongo.create("items", [{"_id": 1, "address": {"fax": "1", "city": "Oslo"}}])
    migrations = unhurried(mongo.url)
    migrations.update("m", "items", set={"$unset": {"address.fax": 1}}, reversible=True)
    migrations.run_sync()
    (change,) = migrations.diff_sync("m")
    assert (change.before, change.values) == ({"address.fax": "1"}, {"address.fax": UNSET})
    mongo.database.items.update_one({}, {"$set": {"address.city": "Bergen"}})
    migrations.undo_sync("m")
    assert list(mongo.rows("items")[0]["address"].items()) == [("fax", "1"), ("city", "Bergen")]
