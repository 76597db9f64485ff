"""Mistakes in setting up MongoDB give a short message that names the cause, and write nothing."""

import socket

import dns.asyncresolver
import pytest
from pymongo.asynchronous.client_session import AsyncClientSession
from pymongo.errors import ConfigurationError

from carpool import CarpoolError
from carpool.migrations import Migrations, Range
from carpool.migrations._model.state import STATE_FIELDS
from carpool.migrations.stores._mongodb import client as clients
from tests.migrations.api.test_setup import refusal
from tests.migrations.helpers import increment
from tests.servers.mongodb import mongodb


def test_what_the_database_does_not_have(mongo):
    mongo.items(3, rank=abs)
    mongo.index("items", "by_rank", "rank", "n")
    mongo.database.create_collection("viewed", viewOn="items")
    mongo.database.create_collection("ring", capped=True, size=4096)
    mongo.database.create_collection("series", timeseries={"timeField": "at"})
    for options, match in [
        ({"table": "itmes"}, "no collection 'itmes' in database .* Did you mean 'items'"),
        ({"table": "viewed"}, "is a view"),
        ({"table": "ring"}, "is a capped collection"),
        ({"table": "series"}, "is a timeseries"),
        ({"columns": ["$rank"]}, "rejects"),
        ({"where": "rank > 1"}, "where must be a filter"),
        ({"where": {"rank": {"$above": 1}}}, r"unknown operator: \$above$"),
        ({"verify": "rank > 1"}, "verify must be a filter"),
        ({"verify": {"rank": {"$above": 1}}}, "unknown operator"),
        ({"where": {"rank": {1, 2}}}, "cannot encode"),
        ({"set": "n = 1"}, "set must be a pipeline or an update document"),
        ({"set": {"n": 1}}, "set must be a pipeline or an update document"),
        ({"set": {"$add": {"n": 1}}}, r"Unknown modifier: \$add"),
        ({"set": [{"$group": {"_id": 1}}]}, r"\$group"),
        ({"set": {"$inc": {"_id": 1}}}, "primary key must not change"),
        ({"ranges": Range("by_rnak")}, "no index 'by_rnak' .* Did you mean 'by_rank'"),
        ({"ranges": Range("by_rank", eq={"n": 1})}, "leading columns"),
        ({"ranges": Range("by_rank", eq={"rank": 1, "n": 1}, gt=1)}, "none is left for gt"),
        ({"ranges": Range("by_rank", gt=object())}, "cannot encode"),
        ({"ranges": Range("by_rank", gt=2**70)}, "8-byte"),
    ]:
        refusal(mongo, match, **options)


def test_indexes_that_cannot_be_walked(mongo):
    mongo.create("items", [{"_id": "one", "n": 0, "tags": ["a", "b"]}])
    for why, fields, options in [
        ("multikey", [("n", 1), ("tags", 1)], {}),
        ("partial", "a", {"partialFilterExpression": {"n": 0}}),
        ("sparse", "b", {"sparse": True}),
        ("hidden", "c", {"hidden": True}),
        ("collation", "d", {"collation": {"locale": "en", "strength": 2}}),
        ("hashed", [("e", "hashed")], {}),
        ("text", [("f", "text")], {}),
        ("2dsphere", [("g", "2dsphere")], {}),
        ("2d index", [("h", "2d")], {}),
        ("wildcard", "i.$**", {}),
    ]:
        name = mongo.database.items.create_index(fields, **options)
        refusal(mongo, f"cannot be walked, because .*{why}", ranges=Range(name))


def test_a_standalone_server():
    with mongodb(replica_set=False) as server, server.client() as client:
        client.test.items.insert_one({"n": 0})
        migrations = Migrations(server.url())
        migrations.define("m", "items")(increment)
        with pytest.raises(CarpoolError, match=r"not in a replica set.*--replSet.*rs.initiate"):
            migrations.run_sync()
        with pytest.raises(CarpoolError, match="belongs to the replica set that the URL names"):
            migrations.run_sync(url=server.url() + "?replicaSet=rs0")
        assert client.test.list_collection_names() == ["items"]


def test_a_server_that_is_too_old(mongo, monkeypatch):
    newest = mongo.client.admin.command("hello")["maxWireVersion"]
    monkeypatch.setattr(clients, "_OLDEST_WIRE_VERSION", newest + 1)
    refusal(mongo, r"too old: carpool needs MongoDB 5\.0")


def test_a_replica_set_that_was_never_initiated():
    with mongodb("--replSet", "new", replica_set=False) as server:
        for options in "", "?directConnection=true":
            with pytest.raises(ConnectionError, match=r"not ready.*rs.initiate"):
                Migrations(server.url() + options).status_sync()


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("mongodb://me:hunter2@{}/db", "(?i)refused|connect call failed"),
        ("mongodb://me:hunter2@{}", "names no database"),
        ("mongodb://me:hunter2@{}/?authSource=admin", "names no database"),
        ("mongodb://me:hunter2%zz@{}/db", "must be escaped"),
        ("mongodb+srv://me:hunter2@{}/db", "must not include a port"),
    ],
)
def test_a_url_that_cannot_work_is_named_without_its_password(form, cause):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*reserved.getsockname())
        with pytest.raises(CarpoolError, match=cause) as caught:
            Migrations(form.format(address)).status_sync()
    message = str(caught.value)
    assert (address in message, "hunter2" in message, len(message) < 250) == (True, False, True)
    assert caught.value.__cause__ is None


def test_a_url_whose_password_has_no_sure_end_is_not_shown():
    with pytest.raises(CarpoolError, match=r"mongodb://\*\*\*: .* must be escaped") as caught:
        Migrations("mongodb://me:hunter2/hunter2@localhost/db")
    assert "hunter2" not in str(caught.value)


def test_a_wrong_password(mongo):
    with pytest.raises(ConnectionError, match=r"me:\*\*\*@.*Authentication failed$"):
        Migrations(mongo.url.replace("//", "//me:hunter2@")).status_sync()


def test_a_user_who_may_not_create_the_state(mongo):
    mongo.items(1)
    mongo.fail("create", errorCode=13)
    refusal(mongo, "Grant the user the role readWrite")


def test_the_url_cannot_weaken_the_guarantees(mongo):
    mongo.items(3)
    options = "?w=0&readPreference=secondary&readConcernLevel=available&timeoutMS=1&appName=a"
    migrations = Migrations(mongo.url.replace("mongodb", "MongoDB") + options)
    migrations.define("m", "items")(increment)
    assert migrations.run_sync()[0].state == "done"
    assert mongo.column() == [1] * 3
    assert mongo.tables() == {"items", *(f"carpool_{kind}" for kind in STATE_FIELDS)}


def test_an_srv_url(mongo, monkeypatch):
    records = {"SRV": f"0 0 {mongo.server.port} 127.0.0.1.", "TXT": "replicaSet=rs0"}

    async def resolve(name, kind, **options):
        if kind not in records:
            raise dns.resolver.NXDOMAIN
        return [dns.rdata.from_text("IN", kind, records[kind])]

    monkeypatch.setattr(dns.asyncresolver, "resolve", resolve)
    mongo.items(3)
    # The driver wants each host in the domain of the name that it looked up.
    migrations = Migrations(f"mongodb+srv://cluster.0.0.1/{mongo.database.name}?tls=false")
    migrations.define("m", "items")(increment)
    migrations.run_sync()
    assert mongo.column() == [1] * 3
    records.clear()
    with pytest.raises(ConnectionError, match=r"cannot connect to mongodb\+srv.*does not exist"):
        migrations.status_sync()


def test_a_connection_from_before_the_server_was_ready_is_made_anew(mongo, monkeypatch):
    mongo.items(3)
    commit = AsyncClientSession.commit_transaction

    async def without_sessions(self):
        monkeypatch.setattr(AsyncClientSession, "commit_transaction", commit)
        raise ConfigurationError("Sessions are not supported by this MongoDB deployment")

    def on_batch(status):
        if status.processed == 1:
            monkeypatch.setattr(AsyncClientSession, "commit_transaction", without_sessions)

    migrations = Migrations(mongo.url)
    migrations.define("m", "items")(increment)
    migrations.run_sync(fixed_batch_size=1, on_batch=on_batch)
    assert mongo.column() == [1] * 3
