"""Bulk writes, outside calls, verification, estimates and replica lag on MongoDB."""

import itertools
import threading

import pytest
from bson import DBRef, Decimal128

from carpool.migrations import UNSET, Limits, Migrations, Range, SetupError
from carpool.migrations.stores._mongodb import range_scan
from carpool.migrations.stores._mongodb.values import projected, projection
from tests.migrations import backends
from tests.migrations.helpers import failure, increment, stop_after
from tests.servers import wait_until
from tests.servers.mongodb import mongodb

CASELESS = {"locale": "en", "strength": 2}


@pytest.fixture
def migrations(mongo):
    return Migrations(mongo.url, limits=Limits(time=None))


def commands_run(mongo):
    counts = mongo.database.command("serverStatus")["metrics"]["commands"]
    return sum(counts[name]["total"] for name in ("aggregate", "insert", "update", "delete"))


def test_writes_to_other_collections_travel_in_bulk(mongo, migrations):
    mongo.items(300)
    for name in "patched", "deleted":
        mongo.items(200, table=name)
    for name in "copies", "merged":
        mongo.create(name, [])
    mongo.index("merged", "by_code", "code", unique=True)
    answers = {}

    @migrations.define("m", "items", parallelize=True)
    async def spread(ctx, row):
        key = row["_id"]
        answers[key] = (
            await ctx.insert("copies", row),
            await ctx.patch("patched", key, {"n": key}),
            await ctx.delete("deleted", key),
            await ctx.upsert("merged", {"_id": -key, "code": key % 100, "n": 1}, on=["code"]),
        )

    before = commands_run(mongo)
    migrations.run_sync(fixed_batch_size=300)
    assert commands_run(mongo) - before < 80
    merged = {row["code"]: row["_id"] for row in mongo.rows("merged")}
    assert answers == {k: (k, k <= 200, k <= 200, merged[k % 100]) for k in range(1, 301)}
    assert (mongo.rows("copies"), mongo.rows("deleted")) == (mongo.rows("items"), [])
    assert (mongo.column(table="patched"), len(merged)) == (list(range(1, 201)), 100)


@pytest.mark.parametrize("key", [1, 1.0, Decimal128("1"), "A"])
async def test_a_key_that_repeats_in_one_write(mongo, migrations, key):
    stored = "a" if key == "A" else 1
    collation = CASELESS if key == "A" else None
    mongo.create("others", [{"_id": stored, "n": 0, "a": {"b": 0}}], collation=collation)
    async with mongo.transaction() as store:
        table = await store.table("others")
        keys = [(key,), (2,), (stored,), (key,)]
        patches = [{"n": 1, "a": {"c": 1}}, {"n": 9}, {"a.b": 2}, {"_id": key, "n": 0}]
        assert await table.patch_many(keys, patches) == [True, False, True, True]
    assert mongo.rows("others") == [{"_id": stored, "n": 0, "a": {"c": 1, "b": 2}}]
    async with mongo.transaction() as store:
        table = await store.table("others")
        assert await table.delete_many(keys) == [True, False, False, False]
    assert mongo.rows("others") == []


def test_upsert_patches_what_exists(mongo, migrations):
    mongo.items(2)
    mongo.create("others", [{"_id": 1, "kept": 1, "gone": 1}])
    migrations.define("m", "items")(
        lambda ctx, row: discard(ctx.upsert("others", row | {"gone": UNSET}))
    )
    migrations.run_sync()
    assert mongo.rows("others") == [{"_id": 1, "kept": 1, "n": 0}, {"_id": 2, "n": 0}]


async def discard(call):
    await call


@pytest.mark.parametrize(
    ("row", "on", "complaint"),
    [
        ({"plain": 1}, ["plain"], "needs a unique index"),
        ({"sparse": 1}, ["sparse"], "needs a unique index"),
        ({"_id": 1, "a.b": 1}, None, "cannot write the field 'a.b'"),
    ],
)
def test_an_upsert_that_could_go_astray(mongo, migrations, row, on, complaint):
    mongo.items(1)
    mongo.index("others", "plain", "plain")
    mongo.index("others", "sparse", "sparse", unique=True, sparse=True)
    migrations.define("m", "items")(lambda ctx, _: discard(ctx.upsert("others", row, on=on)))
    failure(migrations, match=complaint)
    assert mongo.rows("others") == []


@pytest.mark.parametrize("ranges", [None, Range("by_rank")])
def test_an_outside_call_is_repeated_only_for_a_change_that_matters(mongo, migrations, ranges):
    live = {1: "stats.views", 2: "text.body", 3: "stats.score", 4: "text.draft"}
    rows = [{"_id": k, "rank": -k, "text": {"body": 1}, "stats": {"views": 0}} for k in live]
    mongo.create("items", rows)
    mongo.index("items", "by_rank", "rank")
    calls = []

    @migrations.define("m", "items", ranges=ranges, columns=["text.body"], external=True)
    def score(ctx, row):
        assert row == {"_id": row["_id"], "text": {"body": row["text"]["body"]}}
        if row["_id"] not in calls:
            mongo.add("items", live[row["_id"]], _id=row["_id"])
        calls.append(row["_id"])
        return {"stats.score": 10 * row["text"]["body"]}

    migrations.run_sync()
    assert sorted(calls) == [1, 2, 2, 3, 3, 4]
    stats = [(each["views"], each["score"]) for each in mongo.column("stats")]
    assert stats == [(1, 10), (0, 20), (0, 10), (0, 10)]


def test_narrowing_a_document_here_agrees_with_the_server(mongo):
    inner = [1, None, {}, {"b": 1, "c": 2}, {"b": {"c": 1, "d": 2}}, {"b.c": 1}]
    values = [*inner, inner, [inner, 2], DBRef("others", 1, b=3)]
    mongo.create("items", [{"_id": at, "a": v, "a.b": 0, "z": 1} for at, v in enumerate(values)])
    for paths in map(projection, itertools.combinations(["a", "a.b", "a.b.c", "z", "y.x"], 2)):
        narrowed = mongo.database.items.aggregate([{"$sort": {"_id": 1}}, {"$project": paths}])
        assert [projected(row, paths) for row in mongo.rows("items")] == list(narrowed)


@pytest.mark.parametrize("ranges", [None, Range("by_rank")])
def test_verify_counts_a_missing_field_as_a_miss(mongo, migrations, ranges):
    mongo.items(6, rank=abs)
    mongo.index("items", "by_rank", "rank")
    left_out = {2, 5, 6}
    options = {"where": {"rank": {"$lt": 6}}, "verify": {"tag": {"$gt": 0}}, "idempotent": True}
    migrations.define("m", "items", ranges=ranges, **options)(
        lambda ctx, row: None if row["_id"] in left_out else {"tag": 1}
    )
    assert migrations.run_sync(check=False)[0].state == "partial"
    assert [row.key for row in migrations.skipped_sync("m")] == [2, 5]
    left_out.clear()
    assert migrations.run_sync()[0].state == "done"
    assert [row.get("tag") for row in mongo.rows("items")] == [1] * 5 + [None]


def test_a_purge_by_ranges(mongo, migrations):
    mongo.items(20, rank=lambda key: key % 5)
    mongo.index("items", "by_rank", "rank")
    ranges = [Range("by_rank", gte=3), Range("by_rank", gte=2)]
    migrations.delete("m", "items", where={"_id": {"$gt": 10}}, ranges=ranges)
    assert migrations.run_sync(fixed_batch_size=3)[0].changed == 6
    assert mongo.column("_id") == [*range(1, 12), 15, 16, 20]


@pytest.mark.parametrize("most_counted", [10, 1000])
def test_the_total_of_overlapping_ranges(mongo, migrations, monkeypatch, most_counted):
    # A sample this large holds the whole collection, so its answer is exact too.
    monkeypatch.setattr(range_scan, "_MOST_COUNTED", most_counted)
    mongo.items(100, rank=abs)
    mongo.index("items", "by_rank", "rank")
    ranges = [Range("by_rank", lte=30), Range("by_rank", gt=20, lte=70)]
    migrations.define("m", "items", ranges=ranges)(increment)
    migrations.run_sync(fixed_batch_size=5, **stop_after(2))
    assert migrations.status_sync()[0].total == 70


def test_max_lag_waits_for_a_secondary_that_is_held_back():
    with (
        mongodb() as primary,
        mongodb("--replSet", "rs0", replica_set=False) as secondary,
        primary.client() as client,
        secondary.client() as held,
    ):
        mongo = backends.Mongo(primary, client)
        mongo.items(20)
        config = client.admin.command("replSetGetConfig")["config"]
        member = {"_id": 1, "host": f"127.0.0.1:{secondary.port}", "votes": 0, "priority": 0}
        config |= {"version": config["version"] + 1, "members": [*config["members"], member]}
        client.admin.command("replSetReconfig", config)
        wait_until(
            lambda: client.admin.command("replSetGetStatus")["members"][1]["state"] == 2,
            "the secondary",
        )
        migrations = Migrations(mongo.url)
        migrations.define("m", "items")(increment)
        held.admin.command("configureFailPoint", "stopReplProducer", mode="alwaysOn")
        options = {"max_lag": "100ms", "fixed_batch_size": 1, "pause": "50ms"}
        runner = threading.Thread(target=migrations.run_sync, kwargs=options)
        runner.start()
        try:
            wait_until(lambda: "lag" in (migrations.status_sync()[0].waiting_for or ""), "a wait")
            assert 0 in mongo.column()
        finally:
            held.admin.command("configureFailPoint", "stopReplProducer", mode="off")
            runner.join()
        assert mongo.column() == [1] * 20


def test_max_lag_names_the_role_that_it_needs(mongo, migrations):
    mongo.items(1)
    migrations.define("m", "items")(increment)
    mongo.fail("replSetGetStatus", errorCode=13)
    with pytest.raises(SetupError, match="clusterMonitor"):
        migrations.run_sync(max_lag=1)
    assert mongo.column() == [0]
