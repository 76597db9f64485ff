"""Any `_id`, and any range of any index: the documents visited are those that a query selects."""

import datetime
import itertools
import math
import uuid

import bson
import pytest
from bson import Binary, DatetimeMS, Decimal128, Int64, MaxKey, MinKey, ObjectId, Regex, Timestamp
from bson.raw_bson import RawBSONDocument
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from carpool.migrations import UNSET, Limits, Migrations, Range
from carpool.migrations.stores._mongodb import keys as _mongodb_keys
from tests.migrations.helpers import failure, increment, stop_after, unhurried

_names = map("c{}".format, itertools.count())
CASELESS = {"locale": "en", "strength": 2}

# In the server's order. No two are equal.
IDS = [
    *(MinKey(), None, math.nan, -math.inf, 0, 0.1, Decimal128("0.1000000000000001"), 1),
    *(Int64(2**53), Int64(2**53 + 1), Decimal128("1E+400"), "", "$n", "1", "A", "a", "é"),
    *({}, {"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": {"b": [1]}}, b"", b"\xff"),
    *(Binary(b"0" * 16, 3), uuid.UUID(int=1), ObjectId("0" * 24), ObjectId("f" * 24), False, True),
    *(DatetimeMS(-(2**62)), datetime.datetime(2020, 1, 2), DatetimeMS(2**62), Timestamp(1, 1)),
    MaxKey(),
]
# Several of these are equal, at least under a collation. UNSET stands for a missing field.
VALUES = [
    *(UNSET, None, MinKey(), math.nan, 1, 1.0, Decimal128("1.0"), 2, "a", "A", "b", "$a", {"x": 1}),
    *(b"", True, DatetimeMS(2**62), Regex("a"), MaxKey()),
]


def encoded(values):
    options = bson.CodecOptions(uuid_representation=bson.UuidRepresentation.STANDARD)
    return [bson.encode({"": value}, codec_options=options) for value in values]


@pytest.mark.parametrize("size", [1, 5])
def test_every_type_of_id_is_visited_once(mongo, size):
    mongo.create("items", [{"_id": key, "n": 0, "same": 0} for key in reversed(IDS)])
    mongo.index("items", "tied", "same")
    migrations, seen = unhurried(mongo.url), []

    @migrations.define("whole", "items")
    def whole(ctx, row):
        seen.append(row["_id"])
        return row | increment(ctx, row)

    migrations.define("filtered", "items", where={"n": 1})(increment)
    migrations.define("by id", "items", ranges=Range("_id_"))(increment)
    migrations.define("tied", "items", ranges=Range("tied"))(increment)
    migrations.update("update", "items", set={"$inc": {"n": 10}})
    migrations.run_sync(fixed_batch_size=size, **stop_after(3))
    statuses = migrations.run_sync(fixed_batch_size=size)
    assert encoded(seen) == encoded(IDS)
    assert mongo.column() == [14] * len(IDS)
    assert [status.processed for status in statuses] == [len(IDS)] * 5


@pytest.mark.parametrize("keys", [IDS, [0, False, 1, True, "1", b"1", ObjectId()]])
def test_every_type_of_id_is_looked_up(mongo, keys):
    mongo.create("others", [{"_id": key, "at": at} for at, key in enumerate(keys)])
    mongo.create("items", [{"_id": at, "other": key} for at, key in enumerate(keys)])
    migrations = Migrations(mongo.url)

    @migrations.define("m", "items", parallelize=True)
    async def look_up(ctx, row):
        (other,) = await ctx.find("others", _id=row["other"])
        return {"n": other["at"]}

    migrations.run_sync()
    assert mongo.column() == list(range(len(keys)))


@pytest.mark.parametrize(
    "options",
    [{"collation": CASELESS}, {"clusteredIndex": {"key": {"_id": 1}, "unique": True}}],
    ids=["collated", "clustered"],
)
def test_collections_of_other_kinds(mongo, options):
    keys = [1, "a", "B", "c", "D", "é", "f", "_z", ObjectId()]
    mongo.create("items", [{"_id": key, "n": 0, "kind": "x"} for key in keys], **options)
    mongo.index("items", "by_kind", "kind")
    migrations = Migrations(mongo.url)
    migrations.define("whole", "items")(increment)
    migrations.define("ranges", "items", ranges=[Range("_id_", lt="c"), Range("by_kind")])(
        increment
    )
    migrations.update("update", "items", set={"$inc": {"n": 1}})
    migrations.run_sync(fixed_batch_size=2)
    assert mongo.column() == [3] * len(keys)


@settings(suppress_health_check=list(HealthCheck), max_examples=15)
@given(data=st.data())
def test_ranges_visit_what_a_query_selects(mongo, monkeypatch, data):
    monkeypatch.setattr(_mongodb_keys, "_SHORT_RUN", data.draw(st.sampled_from([0, 256])))
    monkeypatch.setattr(_mongodb_keys, "_REMEMBERED", 1)
    collection = mongo.database[next(_names)]
    some = st.sampled_from(data.draw(st.lists(st.sampled_from(VALUES), min_size=2, max_size=6)))
    collation = data.draw(st.sampled_from([None, CASELESS]))
    ids = data.draw(st.permutations(range(24) if collation else IDS))
    pairs = data.draw(st.lists(st.tuples(some, some), min_size=12, max_size=24))
    rows = []
    for key, (a, b) in zip(ids, pairs, strict=False):
        fields = ({} if a is UNSET else {"a": a}) | ({} if b is UNSET else {"in": {"b": b}})
        rows.append({"_id": key, "n": 0} | fields)
    collection.insert_many(rows)

    ranges, wanted = [], set()
    bounds = some.filter(lambda v: v is not None and v is not UNSET and type(v) is not Regex)
    for _ in range(data.draw(st.integers(1, 3))):
        fields = data.draw(st.permutations(["a", "in.b"]))[: data.draw(st.integers(1, 2))]
        fields += data.draw(st.sampled_from([[], [], ["_id"]]))
        index = [(field, data.draw(st.sampled_from([1, -1]))) for field in fields]
        collated = data.draw(st.sampled_from([collation, None]))
        name = collection.create_index(index, name=f"{index} {collated}", collation=collated)
        fixed = data.draw(st.integers(0, min(len(fields) - ("_id" in fields), 2)))
        eq = {field: None if (v := data.draw(some)) is UNSET else v for field in fields[:fixed]}
        names = data.draw(st.sampled_from([[], [], ["gt"], ["lte"], ["gte", "lt"]]))
        limits = {each: data.draw(bounds) for each in names if fixed < len(fields)}
        ranges.append(Range(name, eq=eq, **limits))
        query = {field: {"$eq": value} for field, value in eq.items()}
        if limits:
            query[fields[fixed]] = {f"${each}": value for each, value in limits.items()}
        found = collection.find(query, collation=collated).hint([("$natural", 1)])
        wanted.update(encoded(each["_id"] for each in found))

    migrations = unhurried(mongo.url)
    migrations.define(collection.name, collection.name, ranges=ranges, columns=["n"])(increment)
    options = {"ranges": ranges, "set": {"$inc": {"n": 10}}, "idempotent": True}
    migrations.update(f"update {collection.name}", collection.name, **options)
    statuses = migrations.run_sync(fixed_batch_size=data.draw(st.integers(1, 6)))
    changed = list(collection.find({"n": {"$ne": 0}}))
    assert set(encoded(each["_id"] for each in changed)) == wanted
    assert [each["n"] for each in changed] == [11] * len(wanted)
    assert [status.processed for status in statuses] == [len(wanted)] * 2


def test_a_unique_index_is_walked_in_its_order(mongo):
    mongo.create("items", [{"_id": key, "code": -key} for key in range(9)] + [{"_id": 9}])
    mongo.index("items", "by_code", "-code", unique=True)
    migrations, seen = unhurried(mongo.url), []
    migrations.define("m", "items", ranges=Range("by_code"))(lambda _, row: seen.append(row["_id"]))
    migrations.run_sync(fixed_batch_size=3)
    assert seen == list(range(10))


@pytest.mark.parametrize("change", [{"unique": False}, {"collation": {"locale": "en"}}])
def test_an_index_that_was_made_again_with_other_options_asks_for_a_reset(mongo, change):
    options = {"unique": True, "collation": CASELESS}
    mongo.items(4, code=str)
    mongo.index("items", "by_code", "code", **options)
    migrations = unhurried(mongo.url)
    migrations.define("m", "items", ranges=Range("by_code"))(increment)
    migrations.run_sync(fixed_batch_size=2, **stop_after(1))
    mongo.database.items.drop_index("by_code")
    mongo.index("items", "by_code", "code", **options | change)
    with pytest.raises(ValueError, match="reset"):
        migrations.run_sync()


@pytest.mark.parametrize("kind", ["array", "undefined"])
def test_a_value_that_has_no_place_in_the_order_stops_the_run(mongo, kind):
    mongo.items(10, rank=abs)
    mongo.index("items", "by_rank", "-rank")
    odd = {"_id": 11, "n": 0, "rank": [3, 4]}
    if kind == "undefined":
        odd = RawBSONDocument(bson.encode(odd | {"rank": None}).replace(b"\nrank", b"\6rank"))
    mongo.insert("items", [{"_id": 12, "n": 0, "rank": MinKey()}])
    migrations = Migrations(mongo.url)
    migrations.define("m", "items", ranges=Range("by_rank"))(increment)

    def spoil(status):
        if status.batches == 1:
            mongo.insert("items", [odd])

    failure(migrations, fixed_batch_size=2, on_batch=spoil, match=f"_id 11 has .* type {kind}")
    assert max(mongo.column()) == 1


def test_scans_read_little_also_deep_in_a_run_of_equal_values(mongo):
    # Half of the `_id`s are text, and half of the documents share one value in the index.
    rows = [
        {"_id": key if key % 4 < 2 else str(key), "n": 0, "kind": 5 if key % 2 else key + 10}
        for key in range(6000)
    ]
    mongo.create("items", rows)
    mongo.index("items", "by_kind", "kind")
    migrations = Migrations(mongo.url, limits=Limits(time=None))
    for name, ranges in ("whole", None), ("range", Range("by_kind", gte=5, lt=1000)):
        migrations.define(name, "items", ranges=ranges)(lambda ctx, row: None)
        migrations.define(f"{name} where", "items", ranges=ranges, where={"n": 1})(increment)
        options = {"where": {"n": 1}, "set": {"$inc": {"n": 1}}, "idempotent": True}
        migrations.update(f"{name} update", "items", ranges=ranges, **options)

    def examined():
        counts = mongo.database.command("serverStatus")["metrics"]["queryExecutor"]
        return counts["scanned"] + counts["scannedObjects"]

    for each in migrations.status_sync():
        before = examined()
        (status,) = migrations.run_sync(each.name, fixed_batch_size=100)
        # Starting each batch from the top of the run would take 50 for each document.
        assert 2 * 3000 < examined() - before < 12 * status.processed, each.name


def test_a_long_run_shows_documents_as_they_now_are(mongo):
    mongo.items(600, state=lambda key: "waiting")
    mongo.index("items", "by_state", "state")
    migrations = Migrations(mongo.url)
    migrations.define("m", "items", ranges=Range("by_state", eq={"state": "waiting"}))(increment)

    def meddle(status):
        if status.batches == 1:
            middle = {"_id": {"$gt": 100, "$lte": 400}}
            mongo.database.items.update_many(middle, {"$set": {"state": "gone"}})
            mongo.add("items", "n", 10, _id=500)

    migrations.run_sync(fixed_batch_size=50, on_batch=meddle)
    assert mongo.column() == [1] * 100 + [0] * 300 + [1] * 99 + [11] + [1] * 100


def test_a_run_that_takes_longer_to_sort_than_a_batch_may(mongo, monkeypatch):
    monkeypatch.setattr(_mongodb_keys, "_SHORT_RUN", 0)
    sort, sorts = _mongodb_keys.Keys._sort, []

    async def slowly(self, *args):
        sorts.append(mongo.fail("aggregate", blockConnection=True, blockTimeMS=3100))
        await sort(self, *args)

    monkeypatch.setattr(_mongodb_keys.Keys, "_sort", slowly)
    mongo.items(5, kind=lambda key: 0)
    mongo.index("items", "by_kind", "kind")
    migrations = Migrations(mongo.url, limits=Limits(time="3s"))
    migrations.define("m", "items", ranges=Range("by_kind"))(increment)
    (status,) = migrations.run_sync(fixed_batch_size=1)
    assert (mongo.column(), status.retries, len(sorts)) == ([1] * 5, 1, 1)


@pytest.mark.parametrize("how", [{"errorCode": 43}, {"closeConnection": True}])
def test_a_long_run_whose_cursor_is_lost(mongo, monkeypatch, how):
    monkeypatch.setattr(_mongodb_keys, "PAGE", 50)
    mongo.items(600, kind=lambda key: 0)
    mongo.index("items", "by_kind", "kind")
    migrations = Migrations(mongo.url, limits=Limits(time=None))
    migrations.define("m", "items", ranges=Range("by_kind"))(increment)
    mongo.fail("getMore", **how)
    (status,) = migrations.run_sync(fixed_batch_size=100)
    assert (mongo.column(), status.retries) == ([1] * 600, 1)


@pytest.mark.parametrize(
    ("patch", "allowed"),
    [
        ({"in.rank": 9}, False),
        ({"in": {"rank": 9}}, False),
        ({"in": UNSET}, False),
        ({"in.rank.deeper": 1}, False),
        ({"in": {"rank": 1, "more": 2}}, True),
        ({"in.rank": 1, "in.ranking": 2}, True),
    ],
)
def test_a_nested_field_that_the_scan_is_ordered_by(mongo, patch, allowed):
    mongo.create("items", [{"_id": 1, "in": {"rank": 1}}])
    mongo.index("items", "by_rank", "in.rank")
    migrations = Migrations(mongo.url)
    migrations.define("m", "items", ranges=Range("by_rank"), columns=[])(lambda ctx, row: patch)
    (status,) = migrations.run_sync(check=False)
    assert status.changed == 1 if allowed else "scan is ordered by" in status.error
