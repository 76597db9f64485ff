"""MongoDB's transactions under conflicts, failures and crashes. Every migration is n = n + 1."""

import asyncio
import itertools
import json
import threading

import pytest
from pymongo import WriteConcern
from pymongo.errors import OperationFailure

from carpool.migrations import Limits, Migrations, Range
from carpool.migrations.stores._mongodb.store import MongoStore
from carpool.resilience import Retry
from tests.migrations import backends
from tests.migrations.engine.test_guarantees import counting, writing
from tests.migrations.helpers import failure, increment, unhurried
from tests.servers import wait_until
from tests.servers.mongodb import mongodb


def failing_once(mongo, fail, **options):
    """A migration of 16 documents that calls `fail` in the middle of its first batch."""
    mongo.items(16)
    migrations, calls = unhurried(mongo.url, **options), itertools.count()

    @migrations.define("m", "items")
    async def fn(ctx, row):
        if next(calls) == 4:
            await ctx.get("items", 1)  # sends the patches so far
            fail()
        return increment(ctx, row)

    return migrations


def attempts(migrations):
    return migrations.history_sync("m")[["size", "outcome"]].tolist()


def open_transactions(mongo):
    return mongo.database.command("serverStatus")["transactions"]["currentOpen"]


@pytest.mark.parametrize(
    ("code", "outcome", "then"),
    [
        *((code, "conflict", 8) for code in (112, 24, 251, 246)),
        *((code, "timeout", 8) for code in (50, 290)),
        (388, "limit", 8),
        *((code, "reconnect", 16) for code in (6, 91, 262, 10107, 11602)),
    ],
)
def test_each_error_halves_or_reconnects(mongo, code, outcome, then):
    migrations = failing_once(mongo, lambda: mongo.fail("update", errorCode=code))
    migrations.run_sync(fixed_batch_size=16)
    assert attempts(migrations)[:2] == [(16, outcome), (then, "committed")]
    assert (mongo.column(), open_transactions(mongo)) == ([1] * 16, 0)


def test_a_statement_is_bounded_by_the_server(mongo):
    def stall():
        mongo.fail("update", blockConnection=True, blockTimeMS=2100)

    migrations = failing_once(mongo, stall, limits=Limits(time="2s"))
    migrations.run_sync(fixed_batch_size=16)
    assert attempts(migrations)[:2] == [(16, "timeout"), (8, "committed")]
    assert mongo.column() == [1] * 16


def test_a_transaction_that_expires(mongo):
    def lifetime(seconds):
        mongo.client.admin.command("setParameter", transactionLifetimeLimitSeconds=seconds)

    def outlast_it():
        lifetime(2)
        wait_until(lambda: not open_transactions(mongo), "the transaction to expire")
        lifetime(60)

    migrations = failing_once(mongo, outlast_it, limits=Limits(time=None))
    lifetime(1)
    try:
        migrations.run_sync(fixed_batch_size=16)
    finally:
        lifetime(60)
    assert attempts(migrations)[:2] == [(16, "conflict"), (8, "committed")]
    assert mongo.column() == [1] * 16


@pytest.mark.parametrize(
    ("how", "landed"),
    [
        ({"closeConnection": True}, False),
        ({"errorCode": 91}, False),
        ({"writeConcernError": {"code": 91, "errmsg": "shutting down"}}, True),
        ({"writeConcernError": {"code": 64, "errmsg": "no majority yet"}}, True),
    ],
)
def test_an_unknown_commit_result(mongo, how, landed):
    # The driver itself sends a commit a second time, for all but a lacking majority.
    times = 1 if "majority" in str(how) else 2
    migrations = failing_once(mongo, lambda: mongo.fail("commitTransaction", times=times, **how))
    (status,) = migrations.run_sync(fixed_batch_size=8)
    assert attempts(migrations) == [(8, "reconnect")] * (not landed) + [(8, "committed")] * 2
    assert (mongo.column(), status.processed) == ([1] * 16, 16)


def test_commits_ask_for_a_majority(mongo):
    def log_commands(level):
        mongo.client.admin.command("setParameter", logComponentVerbosity={"command": level})

    mongo.items(4)
    log_commands(1)
    try:
        counting(mongo.url + "?w=1").run_sync()
    finally:
        log_commands(-1)
    log = map(json.loads, mongo.client.admin.command("getLog", "global")["log"])
    commands = [line["attr"]["command"] for line in log if line["msg"] == "Slow query"]
    # The lease, the batch, and the lease again.
    commits = [each for each in commands if "commitTransaction" in each][-3:]
    assert [each["writeConcern"]["w"] for each in commits] == ["majority"] * 3


@pytest.mark.parametrize("kind", ["define", "update"])
def test_a_document_that_is_written_without_a_break_does_not_starve_the_run(mongo, kind):
    mongo.items(50)
    migrations = counting(mongo.url)
    migrations.update("update", "items", set=mongo.set_increment("n"))
    quickly = mongo.database.items.with_options(write_concern=WriteConcern(w=1))
    with writing(lambda: quickly.update_one({"_id": 25}, {"$inc": {"n": 10}})) as writes:
        migrations.run_sync("m" if kind == "define" else "update")
    hot = {25: 1 + 10 * len(writes)}
    assert mongo.rows("items") == [{"_id": key, "n": hot.get(key, 1)} for key in range(1, 51)]


def test_conflicts_where_a_validator_allows_no_other_field(mongo):
    schema = {"properties": {"_id": {}, "n": {}}, "additionalProperties": False}
    mongo.create("items", [{"_id": 1, "n": 0}], validator={"$jsonSchema": schema})
    migrations, meddle = unhurried(mongo.url), [10, 100]

    @migrations.define("m", "items")
    def overtaken(ctx, row):
        if meddle:
            mongo.add("items", "n", meddle.pop())
        return increment(ctx, row)

    assert migrations.run_sync()[0].retries == 2
    assert mongo.column() == [111]


@pytest.fixture
def with_password(tmp_path):
    """A server that asks for passwords, and a URL whose user has only the role readWrite."""
    (key := tmp_path / "key").write_text("shared by the members")
    key.chmod(0o600)
    with mongodb("--keyFile", key) as server, server.client() as first:
        first.admin.command("createUser", "root", pwd="root", roles=["root"])
        with server.client(username="root", password="root", authSource="admin") as root:
            backend = backends.Mongo(server, root)
            backend.database.command("createUser", "me", pwd="mine", roles=["readWrite"])
            backend.url = backend.url.replace("//", "//me:mine@")
            yield backend


@pytest.fixture(params=["mongo", "with_password"])
def either(request):
    return request.getfixturevalue(request.param)


async def test_a_frozen_runners_transaction_is_ended_and_a_slow_ones_is_not(either):
    mongo = either
    mongo.items(4)
    mongo.items(1, table="other")
    mongo.index("items", "by_n", "n")
    migrations = counting(mongo.url)
    migrations.update("u", "items", set={"$set": {"u": 1}}, ranges=Range("by_n"), idempotent=True)
    with pytest.raises(OperationFailure, match="aborted"):
        async with mongo.transaction(0.5) as frozen, mongo.transaction(60) as slow:
            for store, table in (frozen, "items"), (slow, "other"):
                await (await store.table(table)).patch_many([(1,)], [{"n": 100}])
            await migrations.run()
    assert (mongo.column(), mongo.column(table="other")) == ([1] * 4, [100])


async def test_a_cancelled_statement_leaves_no_transaction_open(mongo):
    mongo.items(2)
    async with mongo.transaction(60) as store:
        items = await store.table("items")
        await items.patch_many([(1,)], [{"n": 1}])
        mongo.fail("update", blockConnection=True, blockTimeMS=5000)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(items.patch_many([(2,)], [{"n": 1}]), 0.05)
        await store.rollback()
        assert open_transactions(mongo) == 0
    assert mongo.column() == [0, 0]


def test_a_password_that_is_changed_during_a_run(with_password, short_lease):
    mongo, passwords = with_password, ["mine"]
    mongo.items(8)

    def rotate(status):
        passwords.append(f"mine{status.batches}")
        mongo.database.command("updateUser", "me", pwd=passwords[-1])
        mongo.kill_connections()

    options = {
        "fixed_batch_size": 2,
        "on_batch": lambda status: status.batches < 3 and rotate(status),
    }
    assert failure(counting(mongo.url), match="Authentication failed", **options).key is None
    counting(lambda: mongo.url.replace("mine", passwords[-1])).run_sync(**options)
    assert mongo.column() == [1] * 8


def test_a_runner_that_dies_while_taking_the_lease(mongo, monkeypatch):
    mongo.items(4)
    migrations = counting(mongo.url)

    async def die(self):
        self.transaction = None
        raise SystemExit

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(MongoStore, "commit", die)
        migrations.run_sync()
    assert open_transactions(mongo) == 1
    migrations.run_sync()
    assert mongo.column() == [1] * 4


@pytest.fixture
def own_server():
    """The shared one would take long to replay its journal."""
    with mongodb() as server, server.client() as client:
        yield backends.Mongo(server, client)


def test_a_server_that_crashes_and_later_restarts(own_server, short_lease):
    mongo = own_server
    restart = threading.Thread(target=mongo.server.start)
    migrations = counting(mongo.url, reconnect=Retry(max_retries=1, delay=0))
    mongo.items(30)
    try:
        options = {"fixed_batch_size": 10, "on_batch": lambda _: mongo.server.stop()}
        assert failure(migrations, match="out of reach", **options).status.processed == 10
    finally:
        mongo.server.start()

    patient = Migrations(mongo.url, limits=Limits(time=None))

    @patient.define("m", "items")
    async def fn(ctx, row):
        if row["_id"] == 25 and restart.ident is None:
            await ctx.get("items", 1)
            mongo.server.stop()
            restart.start()
        return increment(ctx, row)

    patient.run_sync(fixed_batch_size=10)
    restart.join()
    assert mongo.column() == [1] * 30
