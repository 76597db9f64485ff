"""What happens to MongoDB in the middle of a run never passes for the end of the scan."""

import contextlib
import socket
import threading

import pytest

from carpool.migrations import Limits, MigrationFailedError, Migrations, Range, SetupError
from carpool.migrations.stores._mongodb import url as mongo_url
from tests.migrations.helpers import failure, increment
from tests.migrations.stores.mongodb.test_store import attempts, failing_once


def after_the_first_batch(change):
    """Arguments for `run`."""
    changes = [change]
    return {"fixed_batch_size": 4, "on_batch": lambda _: changes and changes.pop()() and None}


def assert_stops(migrations, change, match):
    with pytest.raises((MigrationFailedError, SetupError), match=match):
        migrations.run_sync(**after_the_first_batch(change))
    (status,) = migrations.status_sync()
    assert (status.state != "done", status.processed) == (True, 4)


@pytest.fixture
def migrations(mongo):
    mongo.items(12, rank=abs)
    mongo.index("items", "by_rank", "rank")
    return Migrations(mongo.url, limits=Limits(time=None))


@pytest.mark.parametrize("kind", ["define", "update", "range"])
def test_a_collection_that_is_renamed(mongo, migrations, kind):
    if kind == "update":
        migrations.update("m", "items", set=mongo.set_increment("n"))
    else:
        ranges = Range("by_rank") if kind == "range" else None
        migrations.define("m", "items", ranges=ranges)(increment)
    assert_stops(migrations, lambda: mongo.database.items.rename("old"), "no collection 'items'")
    mongo.database.old.rename("items")
    migrations.run_sync()
    assert mongo.column() == [1] * 12


def test_a_collection_that_is_replaced(mongo, migrations):
    mongo.items(12, table="fresh")
    migrations.define("m", "items")(increment)
    fresh = mongo.database.fresh
    assert_stops(migrations, lambda: fresh.rename("items", dropTarget=True), "replaced.*reset")
    assert mongo.column() == [0] * 12


@pytest.mark.parametrize("call", ["get", "insert"])
def test_another_collection_that_is_dropped_is_neither_empty_nor_made_again(
    mongo, migrations, call
):
    mongo.items(12, table="others")

    @migrations.define("m", "items")
    async def fn(ctx, row):
        await (ctx.get("others", row["_id"]) if call == "get" else ctx.insert("others", {}))

    assert_stops(migrations, mongo.database.others.drop, "no collection 'others'")
    assert "others" not in mongo.tables()


@pytest.mark.parametrize(("again", "match"), [(None, "no index 'by_rank'"), ("-rank", "reset")])
def test_an_index_that_is_dropped_or_made_anew(mongo, migrations, again, match):
    def change():
        mongo.database.items.drop_index("by_rank")
        if again:
            mongo.index("items", "by_rank", again)

    migrations.define("m", "items", ranges=Range("by_rank"))(increment)
    assert_stops(migrations, change, match)
    assert mongo.column() == [1] * 4 + [0] * 8


def test_changes_that_do_not_matter(mongo, migrations):
    def change():
        mongo.index("items", "by_n", "n")
        mongo.database.command("collMod", "items", validator={"n": {"$gte": 0}})
        mongo.database.items.drop_index("by_rank")
        mongo.index("items", "by_rank", "rank")

    migrations.define("m", "items", ranges=Range("by_rank"))(increment)
    migrations.run_sync(**after_the_first_batch(change))
    assert mongo.column() == [1] * 12


@pytest.mark.parametrize(
    "how", [{"errorCode": 462}, {"errorCode": 433, "errorLabels": ["SystemOverloadedError"]}]
)
def test_a_server_that_sheds_load_is_waited_for(mongo, how):
    def shed():
        mongo.fail("update", "aggregate", "listCollections", times=4, **how)

    migrations = failing_once(mongo, shed, limits=Limits(time=None))
    shed()
    migrations.run_sync(fixed_batch_size=16)
    assert (mongo.column(), attempts(migrations)[-1]) == ([1] * 16, (16, "committed"))


TRANSACTION_TOO_OLD = 290


def test_a_timeout_in_writing_the_state_is_tried_again(mongo, migrations):
    migrations.define("m", "items")(increment)
    mongo.fail("insert", errorCode=TRANSACTION_TOO_OLD, times=2)
    (status,) = migrations.run_sync()
    assert (status.state, mongo.column()) == ("done", [1] * 12)


def test_a_timeout_in_recording_a_failed_batch_is_tried_again(mongo):
    def time_out():
        mongo.fail("update", errorCode=TRANSACTION_TOO_OLD, times=2)

    migrations = failing_once(mongo, time_out)
    migrations.run_sync(fixed_batch_size=16)
    assert (mongo.column(), attempts(migrations)[0]) == ([1] * 16, (16, "timeout"))


def test_a_full_disk_blames_no_document(mongo):
    migrations = failing_once(mongo, lambda: mongo.fail("update", errorCode=14031))
    assert failure(migrations).key is None
    assert mongo.column() == [0] * 16


@contextlib.contextmanager
def relay(port):
    """Yields its own port, and a function after which the connections so far drop every byte."""
    ends, silenced = [], set()

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in silenced:
                    sink.sendall(data)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                ends.extend(pair)
                for way in pair, pair[::-1]:
                    threading.Thread(target=pump, args=way, daemon=True).start()

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=serve, daemon=True).start()
    try:
        yield listener.getsockname()[1], lambda: silenced.update(ends)
    finally:
        for end in [listener, *ends]:
            with end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def test_connections_that_fall_silent_are_given_up(mongo, monkeypatch):
    monkeypatch.setattr(mongo_url, "_SILENCE_SECONDS", 1)
    mongo.items(12)
    with relay(mongo.server.port) as (port, silence):
        migrations = Migrations(
            f"mongodb://127.0.0.1:{port}/{mongo.database.name}?directConnection=true"
        )
        migrations.define("m", "items")(increment)
        migrations.run_sync(**after_the_first_batch(silence))
    assert mongo.column() == [1] * 12
