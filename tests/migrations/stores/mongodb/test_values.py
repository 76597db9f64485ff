"""Documents, patches and `ctx` on MongoDB."""

import datetime
import math
import re
import uuid
from decimal import Decimal

import bson
import numpy as np
import pytest
from bson import Binary, Code, DatetimeMS, DBRef, Decimal128, Int64, MinKey, Regex, Timestamp
from bson.raw_bson import DEFAULT_RAW_BSON_OPTIONS, RawBSONDocument

from carpool.migrations import DELETE, JSON_NULL, UNSET, Change, Limits, Migrations
from tests.migrations.helpers import failure, increment, unhurried

# Few patches go out a statement each, and many alike ones share a statement.
few_or_many = pytest.mark.parametrize("count", [2, 20])

VALUES = {
    "int": 1,
    "long": Int64(1),
    "double": 1.0,
    "zero": -0.0,
    "nan": math.nan,
    "decimal": Decimal128("1.000000000000000000000000000000010"),
    "date": datetime.datetime(2020, 1, 2, 3, 4, 5, 6000),
    "ancient": DatetimeMS(-(2**62)),
    "remote": DatetimeMS(2**62),
    "uuid": Binary.from_uuid(uuid.UUID(int=1)),
    "legacy": Binary(b"0" * 16, 3),
    "bytes": b"\0\xff",
    "text": "$n\0é",
    "null": None,
    "stamp": Timestamp(1, 2),
    "regex": Regex("^a", "im"),
    "code": Code("f()"),
    "least": MinKey(),
    "ref": DBRef("others", 1),
    "nested": {"z": [Int64(1), {"$add": [1, 2]}], "a.b": {}, "_id": []},
}


def raw(mongo):
    items = mongo.database.get_collection("items", DEFAULT_RAW_BSON_OPTIONS)
    return [bytes(each.raw) for each in items.find().sort("_id")]


@few_or_many
def test_values_are_copied_without_loss(mongo, count):
    mongo.create("items", [{"_id": key, "old": VALUES} for key in range(count)])
    migrations = Migrations(mongo.url)
    migrations.define("m", "items")(lambda ctx, row: row["old"] | {"old": UNSET})
    migrations.run_sync()
    fields = dict(sorted(VALUES.items()))
    assert raw(mongo) == [bson.encode({"_id": key} | fields) for key in range(count)]


@few_or_many
@pytest.mark.parametrize("through", ["row", "ctx", "symbol", "undefined"])
def test_what_python_cannot_spell_survives_being_written_back(mongo, count, through):
    def document(key, n):
        odd = {"undefined": None, "symbol": "s", "a.b": 1, "$price": 2}
        data = bson.encode({"_id": key, "n": n} | VALUES | odd)
        return data.replace(b"\nundefined", b"\6undefined").replace(b"\2symbol", b"\16symbol")

    mongo.create("items", [RawBSONDocument(document(key, 0)) for key in range(count)])
    migrations = Migrations(mongo.url)

    @migrations.define("m", "items")
    async def write_back(ctx, row):
        row["n"] += 1
        if through == "ctx":
            await ctx.patch("items", row["_id"], row)
            return None
        return row if through == "row" else {"n": row["n"], through: row[through]}

    migrations.run_sync()
    assert raw(mongo) == [document(key, 1) for key in range(count)]


@pytest.mark.parametrize("through", ["row", "patch", "ctx"])
@pytest.mark.parametrize("name", ["a.b", "$price"])
def test_a_field_whose_name_reads_as_a_path_is_not_written_to_that_path(mongo, name, through):
    mongo.create("items", [{"_id": 1, name: 1, "n": 0}])
    migrations = Migrations(mongo.url)

    def adding(amount):
        async def fn(ctx, row):
            patch = {name: row[name] + amount, "n": 1}
            if through != "ctx":
                return row | patch if through == "row" else patch
            await ctx.patch("items", 1, patch)

        return fn

    migrations.define("same", "items")(adding(0))
    migrations.define("changed", "items")(adding(1))
    assert failure(migrations, match=re.escape(f"changes the field {name!r}")).key == 1
    assert mongo.rows("items") == [{"_id": 1, name: 1, "n": 1}]


@few_or_many
def test_an_empty_timestamp_beside_the_patch_stays_empty(mongo, count):
    mongo.items(count)
    mongo.database.items.update_many({}, {"$set": {"stamp": Timestamp(0, 0)}})
    migrations = Migrations(mongo.url)
    migrations.define("m", "items")(increment)
    migrations.run_sync()
    assert (mongo.column(), mongo.column("stamp")) == ([1] * count, [Timestamp(0, 0)] * count)


@few_or_many
def test_paths_unset_and_replacement(mongo, count):
    before = {"a": {"b": 1, "c": 2}, "list": [{"x": 1}, {"x": 2}], "whole": {"old": 1}, "gone": 1}
    mongo.create("items", [{"_id": key, "odd": 0} | before for key in range(count)])
    migrations = Migrations(mongo.url)
    paths = {"a.b": UNSET, "a.d.e": 3, "list.1.x": 4, "never.there": UNSET}
    migrations.define("paths", "items")(lambda ctx, row: paths)
    migrations.define("fields", "items")(lambda ctx, row: {"whole": {"new": 1}, "gone": UNSET})
    migrations.define("mixed", "items")(lambda ctx, row: {"odd": row["_id"] % 2 or UNSET})
    migrations.run_sync()
    after = {"a": {"c": 2, "d": {"e": 3}}, "list": [{"x": 1}, {"x": 4}], "whole": {"new": 1}}
    assert mongo.rows("items") == [
        {"_id": key} | after | ({"odd": 1} if key % 2 else {}) for key in range(count)
    ]


def test_other_python_values(mongo):
    mongo.items(1)
    patch = {"a": np.int32(5), "b": np.array([0.5]), "c": Decimal("1.50"), "d": JSON_NULL}
    patch["e"] = np.datetime64("2020-01-02T03:04:05", "ns")
    migrations = Migrations(mongo.url + "?tz_aware=true")
    migrations.define("m", "items")(lambda ctx, row: patch | {"n": datetime.datetime(2020, 1, 2)})
    migrations.define("zone", "items")(lambda ctx, row: {"n": row["n"].isoformat()})
    migrations.run_sync()
    stored = {"a": 5, "b": [0.5], "c": Decimal128("1.50"), "d": None}
    stored["e"] = datetime.datetime(2020, 1, 2, 3, 4, 5)
    assert mongo.rows("items") == [{"_id": 1, "n": "2020-01-02T00:00:00+00:00"} | stored]


@pytest.mark.parametrize(
    ("patch", "complaint"),
    [
        ({"$inc": {"n": 1}}, "For update operators"),
        ({1: 1}, "dotted paths"),
        ({"n": {1, 2}}, "cannot encode"),
        ({"n": 2**70}, "8-byte"),
        ({"n": {"a": UNSET}}, "UNSET removes a field by its path"),
        ({"n.deeper": 1}, "Cannot create field"),
        ({"n": -1}, "failed validation"),
        ({"_id": UNSET}, "primary key must not change"),
        ({"_id.a": 1}, "primary key must not change"),
    ],
)
def test_a_patch_that_cannot_be_written_names_its_document(mongo, patch, complaint):
    rows = [{"_id": key, "n": 0} for key in range(20)]
    mongo.create("items", rows, validator={"n": {"$not": {"$lt": 0}}})
    migrations = Migrations(mongo.url)
    migrations.define("m", "items")(lambda ctx, row: patch if row["_id"] == 13 else {"n": 1})
    assert failure(migrations, match=complaint).key == 13
    assert mongo.rows("items") == rows


def test_an_id_that_is_edited_in_place_is_still_a_changed_key(mongo):
    mongo.create("items", [{"_id": {"a": 1}}])
    migrations = Migrations(mongo.url)
    migrations.define("m", "items")(lambda ctx, row: row["_id"].update(a=2) or row)
    assert failure(migrations, match="primary key must not change").key == {"a": 1}


def test_a_document_that_cannot_be_decoded_is_named(mongo):
    broken = RawBSONDocument(bson.encode({"_id": 2, "text": "?"}).replace(b"?", b"\xff"))
    mongo.create("items", [{"_id": 1}, broken])
    migrations = Migrations(mongo.url)
    migrations.define("m", "items")(lambda ctx, row: None)
    failure(migrations, match="_id 2 cannot be read.*utf-8")


def test_columns_may_be_paths(mongo):
    mongo.create("items", [{"_id": 1, "a": {"b": 1, "c": 2}, "d": {"e": 3, "f": 4}, "g": 5}])
    migrations, seen = unhurried(mongo.url), []
    migrations.define("m", "items", columns=["a.b", "d", "d.e", "h"])(lambda _, r: seen.append(r))
    migrations.run_sync()
    assert seen == [{"_id": 1, "a": {"b": 1}, "d": {"e": 3, "f": 4}}]


def test_documents_near_the_size_limit(mongo):
    size = (16 << 20) - 100
    mongo.items(12, body=lambda key: "x" * (size if key in (3, 4) else 10), kind=lambda key: 0)
    migrations = Migrations(mongo.url, limits=Limits(time=None))

    @migrations.define("rewrite", "items")
    def rewrite(ctx, row):
        return {"n": row["n"] + 1, "body": "y" * size if row["_id"] == 9 else row["body"].upper()}

    migrations.define("overflow", "items")(lambda ctx, row: {"more": "z" * 100})
    assert failure(migrations, match="overflow stopped.*larger than").key == 3
    assert mongo.column() == [1] * 12
    ends = [(len(body), body[-1]) for body in mongo.column("body")]
    assert (ends[1:4], ends[8]) == ([(10, "X"), (size, "X"), (size, "X")], (size, "y"))


def test_more_patches_than_a_command_holds(mongo):
    mongo.items(20)
    migrations = Migrations(mongo.url, limits=Limits(time=None, bytes_written=None))
    migrations.define("m", "items", parallelize=True)(lambda ctx, row: {"n": "x" * (1 << 20)})
    assert migrations.run_sync()[0].batches == 1
    assert list(map(len, mongo.column())) == [1 << 20] * 20


def test_update_takes_a_pipeline_and_names_a_document_that_fails(mongo):
    mongo.items(9, text=lambda key: "seven" if key == 7 else str(key))
    migrations = Migrations(mongo.url)
    migrations.update("m", "items", set=[{"$set": {"n": {"$toInt": "$text"}}}, {"$unset": "text"}])
    (status,) = migrations.run_sync(dry_run=True, fixed_batch_size=1)
    assert status.preview == [Change("patch", "items", 1, {"n": 1, "text": UNSET})]
    assert failure(migrations, fixed_batch_size=3, match="seven").key == 7
    assert mongo.column() == [1, 2, 3, 4, 5, 6, 0, 0, 0]


@pytest.mark.parametrize("collation", [None, {"locale": "en", "strength": 2}])
def test_batched_finds_match_as_the_server_does(mongo, collation):
    plain = [1, 1.0, Int64(2), True, "a", "A", None, [1, "a", 1], [], b"a", VALUES["date"]]
    awkward = [Decimal128("1"), math.nan, {"$gt": 0}, Regex("a"), [[1]]]
    migrations, wanted, found = unhurried(mongo.url), {}, {}
    for name, values in ("plain", plain), ("awkward", plain + awkward):
        rows = [{"v": v, "in": {"v": v}, "each": [{"v": v}], "k": 0} for v in values] + [{"k": 0}]
        mongo.create(name, [row | {"_id": at} for at, row in enumerate(rows)], collation=collation)

        @migrations.define(name, name, parallelize=True)
        async def look(ctx, row, name=name):
            for fields in ["v"], ["in.v"], ["each.v"], ["k", "v"], []:
                equal = {field: row.get("k" if field == "k" else "v") for field in fields}
                case = name, row["_id"], *fields
                found[case] = [each["_id"] for each in await ctx.find(name, **equal)]
                wanted[case] = {field: {"$eq": value} for field, value in equal.items()}

    migrations.run_sync()
    assert len(found) == 5 * (12 + 17)
    assert found == {
        case: [each["_id"] for each in mongo.database[case[0]].find(query).sort("_id")]
        for case, query in wanted.items()
    }


def test_query_execute_and_insert(mongo):
    mongo.items(6)
    mongo.create("log", [])
    mongo.database.create_collection("seen", viewOn="items", pipeline=[{"$match": {"n": -1}}])
    migrations, keys = unhurried(mongo.url), []

    @migrations.define("m", "items")
    async def raw_commands(ctx, row):
        key = row["_id"]
        assert row["n"] == key - 1
        done = [{"_id": each, "n": -1} for each in range(1, key)]
        assert await ctx.find("seen") == await ctx.query("items", {"n": {"$lt": 0}}) == done
        assert await ctx.query("items", [{"$count": "all"}]) == [{"all": 6}]
        later = {"q": {"_id": {"$gt": key}}, "u": {"$inc": {"n": 1}}, "multi": True}
        assert await ctx.execute({"update": "items", "updates": [later]}) == 6 - key
        keys.append(await ctx.insert("log", {"text": "x" * 1000, "absent": UNSET}))
        return DELETE if key == 6 else {"n": -1}

    migrations.run_sync()
    assert mongo.column() == [-1] * 5
    assert mongo.rows("log") == [{"_id": key, "text": "x" * 1000} for key in sorted(keys)]
    assert migrations.history_sync("m")["bytes_written"].sum() > 6 * 1050


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda ctx: ctx.query("SELECT 1"), "takes a collection's name"),
        (lambda ctx: ctx.query("items", [{"$out": "copy"}]), "cannot be used in a transaction"),
        (lambda ctx: ctx.execute("UPDATE items SET n = 1"), "insert, update or delete command"),
        (lambda ctx: ctx.execute({"commitTransaction": 1}), "insert, update or delete command"),
        (lambda ctx: ctx.execute({"delete": "itmes", "deletes": []}), "Did you mean 'items'"),
        (lambda ctx: ctx.find("items", **{"$where": "true"}), "is not a field"),
    ],
)
def test_calls_that_mean_nothing_here(mongo, call, complaint):
    mongo.items(2)
    migrations = Migrations(mongo.url)
    migrations.define("m", "items")(lambda ctx, row: call(ctx) if row["_id"] == 2 else {"n": 1})
    assert failure(migrations, match=complaint).key == 2
    assert mongo.column() == [0, 0]
