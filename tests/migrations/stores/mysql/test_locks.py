"""Beside a live application: no update is lost, no deadlock is made, and no wait is endless."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool.migrations import Limits, Migrations, Range
from carpool.migrations.stores._sql.table import SqlTable
from tests.migrations.helpers import failure, increment, unhurried
from tests.servers import wait_until

BY_KIND = {"ranges": [Range("by_kind")], "idempotent": True}


@pytest.fixture
def items(db):
    db.items(6, kind=lambda key: -key)
    db.index("items", "by_kind", "kind")


async def under_locks(ctx, row):
    await ctx.query("SELECT 1")
    return increment(ctx, row)


async def through_get(ctx, row):
    await ctx.patch("items", row["id"], increment(ctx, await ctx.get("items", row["id"])))


async def through_find(ctx, row):
    (item,) = await ctx.find("items", kind=-row["id"])
    await ctx.patch("items", item["id"], increment(ctx, item))


def define(db, migrations, way):
    """Add one to each item."""
    if way in ("get", "find"):
        db.items(6, "others")
        migrations.define("m", "others")(through_get if way == "get" else through_find)
    elif way.startswith("update"):
        migrations.update("m", "items", set="n = n + 1", **BY_KIND if "index" in way else {})
    elif "index" in way:
        migrations.define("m", "items", **BY_KIND)(under_locks)
    else:
        migrations.define("m", "items")(increment)


WAYS = ["patch", "patch by index", "update", "update by index", "get", "find"]


@pytest.mark.parametrize("way", WAYS)
def test_a_live_writer_loses_no_update(db, items, migrations, way):
    define(db, migrations, way)
    stop, added = threading.Event(), [0] * 6

    def write():
        with db.connect() as connection:
            while not stop.is_set():
                at = sum(added) * 5 % 6
                connection.execute(f"UPDATE items SET n = n + 1000 WHERE id = {at + 1}")
                added[at] += 1

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            wait_until(lambda: sum(added), "the writer")
            for _ in range(3):
                migrations.run_sync("m", reset=True, fixed_batch_size=2)
        finally:
            stop.set()
        writer.result()
    assert db.column() == [3 + 1000 * count for count in added]


@pytest.mark.parametrize("way", ["patch by index", "update by index", "find"])
def test_waiting_for_a_row_holds_none_of_its_index_entries(db, items, migrations, way):
    """Or the application, which has the row and goes on to change that entry, would deadlock."""
    define(db, migrations, way)
    with ThreadPoolExecutor(1) as pool, db.holding("items", 3) as application:
        run = pool.submit(migrations.run_sync)
        db.until_someone_waits()
        application.execute("UPDATE items SET kind = 0 WHERE id = 3")
        application.execute("UPDATE items SET kind = -3, n = 10 WHERE id = 3")
    assert run.result()[0].retries == 0
    assert db.column() == [1, 1, 11, 1, 1, 1]


def test_a_row_that_vanishes_during_the_wait_does_not_end_the_range(db, items, migrations):
    define(db, migrations, "patch by index")
    with ThreadPoolExecutor(1) as pool, db.holding("items", 5) as application:
        run = pool.submit(migrations.run_sync, fixed_batch_size=3)
        db.until_someone_waits()
        application.execute("DELETE FROM items WHERE id = 5")
    assert run.result()[0].processed == 5
    assert db.column() == [1] * 5


def test_a_table_that_is_only_read_is_soon_locked_for_sharing(db, items, migrations):
    db.items(1, "parents")
    shareable = []

    @migrations.define("m", "items")
    async def look(ctx, row):
        await ctx.get("parents", 1)
        shareable.append(bool(db.sql(f"SELECT 1 FROM parents {share} SKIP LOCKED")))

    share = "LOCK IN SHARE MODE" if db.is_mariadb else "FOR SHARE"
    migrations.run_sync(fixed_batch_size=2)
    assert shareable == [False] * 2 + [True] * 4


def test_a_table_that_the_user_may_only_read_can_be_looked_up_and_copied(db, items, account):
    db.items(1, "parents", bonus=lambda key: 7)
    user, url = account("SELECT, CREATE")
    migrations = Migrations(db.url, limits=Limits(time=None))
    migrations.update("creates the state", "items", set="n = n")
    migrations.run_sync()
    for table in db.tables() - {"parents"}:
        db.sql(f"GRANT INSERT, UPDATE, DELETE ON {table} TO {user}@'%'")

    @migrations.define("m", "items")
    async def look(ctx, row):
        return {"n": (await ctx.get("parents", 1))["bonus"]}

    @migrations.define("copy", "parents")
    async def copy(ctx, row):
        await ctx.insert("items", {"id": 7, "n": row["bonus"]})

    migrations.run_sync(look, copy, url=url)
    assert db.column() == [7] * 7


@pytest.mark.parametrize("options", ["", "WITH MAX_USER_CONNECTIONS 2"])
def test_the_time_limit_ends_an_update(db, items, account, options):
    migrations = Migrations(account(options=options)[1], limits=Limits(time="300ms"))
    migrations.update("m", "items", set="n = 1 + sleep(if(id = 1, 3600, 0))")
    assert failure(migrations, fixed_batch_size=1, match="time").key == 1
    assert list(migrations.history_sync("m")["outcome"]) == ["timeout"]
    assert db.column() == [0] * 6


@pytest.mark.parametrize("lock", ["UPDATE items SET n = 10", "LOCK TABLES items WRITE"])
@pytest.mark.parametrize("way", ["patch", "update"])
def test_a_wait_for_a_lock_is_a_conflict_and_is_tried_again(db, items, short_lock_waits, way, lock):
    migrations = unhurried(db.url)
    define(db, migrations, way)
    locked, go_on = threading.Event(), threading.Event()

    def on_batch(status):
        locked.set()
        go_on.wait()

    with ThreadPoolExecutor(1) as pool, db.connect() as application:
        run = pool.submit(migrations.run_sync, fixed_batch_size=1, on_batch=on_batch)
        locked.wait()
        application.execute(f"BEGIN; {lock}")
        go_on.set()
        wait_until(lambda: run.done() or len(migrations.history_sync("m")) > 1, "a retry")
        application.execute("ROLLBACK; UNLOCK TABLES")
    assert run.result()[0].state == "done"
    assert migrations.history_sync("m")["outcome"][1] == "conflict"
    assert db.column() == [1] * 6


def test_a_deadlock_with_ddl_at_the_start_is_tried_again(db, items, migrations, monkeypatch):
    """The check of `set` asks for a second lock on the table, behind DDL that awaits its first."""
    try_update, altering = SqlTable.try_update, []

    def overtaken(*arguments):
        if not altering:
            altering.append(pool.submit(db.sql, "ALTER TABLE items ADD spare int"))
            waiting = "SELECT 1 FROM information_schema.processlist WHERE state LIKE '%metadata%'"
            wait_until(lambda: db.sql(waiting), "the DDL to wait")
        return try_update(*arguments)

    monkeypatch.setattr(SqlTable, "try_update", overtaken)
    define(db, migrations, "update")
    with ThreadPoolExecutor(1) as pool:
        migrations.run_sync()
    altering[0].result()
    assert db.column() == [1] * 6
