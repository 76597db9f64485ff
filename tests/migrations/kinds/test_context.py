"""The contract for `ctx`, in order and in waves."""

import asyncio
import contextlib
import threading

import pytest

from carpool.migrations import DELETE, Limits, Migrations
from tests.migrations import backends
from tests.migrations.helpers import AMPLE, failure, increment, logic

both_ways = pytest.mark.parametrize("parallelize", [False, True])


@pytest.fixture
def shop(db):
    db.items(200, owner=lambda key: key % 7 + 1, label=lambda key: "")
    names = ["ann", "bob", "cy", "di", None, "ann"]
    db.create("owners", [{db.key: k, "n": 0, "name": name} for k, name in enumerate(names, 1)])
    return db


@both_ways
def test_get_and_find(shop, migrations, parallelize):
    @migrations.define("m", "items", parallelize=parallelize)
    async def label(ctx, row):
        owner = await ctx.get("owners", row["owner"])
        if owner is None:
            return {"label": "nobody"}
        # Popped, so that a dict shared between two rows would show.
        alike = await ctx.find("owners", name=owner.pop("name"), n=0)
        return {"label": " ".join(str(each[shop.key]) for each in alike)}

    migrations.run_sync()
    labels = {1: "1 6", 2: "2", 3: "3", 4: "4", 5: "5", 6: "1 6", 7: "nobody"}
    assert shop.column("label") == [labels[owner] for owner in shop.column("owner")]


def test_a_wave_makes_one_query_for_each_table(shop, migrations):
    @migrations.define("m", "items", parallelize=True)
    async def chain(ctx, row):
        first, _ = await asyncio.gather(ctx.get("items", 1), ctx.get("owners", row["owner"]))
        await ctx.find("owners", name="ann")
        return {"n": first["owner"]}

    migrations.run_sync(fixed_batch_size=100)
    # The scan, three lookups and the write.
    assert list(migrations.history_sync("m")["queries"]) == [5, 5]
    assert shop.column() == [2] * 200


@both_ways
def test_writes_to_other_tables(shop, migrations, parallelize):
    @migrations.define("m", "owners", parallelize=parallelize)
    async def write(ctx, row):
        key = row[shop.key]
        new = {shop.key: 1000 + key, "n": 9, "owner": key, "label": "new"}
        assert await ctx.insert("items", new) == 1000 + key
        assert await ctx.patch("items", key, {"n": 3})
        assert await ctx.delete("items", 10 + key)
        assert not await ctx.patch("items", 999, {"n": 3})
        assert not await ctx.delete("items", 999)

    migrations.run_sync()
    assert shop.column() == [3] * 6 + [0] * 188 + [9] * 6


def test_each_row_sees_the_patches_before_it(db, migrations):
    db.items(150)

    @migrations.define("m", "items")
    async def running_total(ctx, row):
        before = await ctx.get("items", row[db.key] - 1)
        return {"n": 1 + (before["n"] if before else 0)}

    migrations.run_sync()
    assert db.column() == list(range(1, 151))


@pytest.mark.parametrize("filtered", [False, True])
def test_a_later_row_that_the_batch_wrote_is_read_again(db, migrations, filtered):
    db.items(60)
    where = db.where_at_least("n", 0) if filtered else None

    @migrations.define("m", "items", where=where)
    async def push_forward(ctx, row):
        key = row[db.key]
        if key % 10 == 8:
            await ctx.delete("items", key + 1)
        await ctx.patch("items", key + 1 + (key % 10 == 8), {"n": row["n"] + 1})

    (status,) = migrations.run_sync()
    assert db.column() == list(range(54))
    assert status.processed == 54


def test_patches_stay_in_bulk_around_lookups_that_cannot_see_them(shop, migrations):
    @migrations.define("m", "items")
    async def look(ctx, row):
        await ctx.get("owners", 1)
        return {"n": 1}

    migrations.run_sync(fixed_batch_size=100)
    assert list(migrations.history_sync("m")["queries"]) == [102, 102]


def test_ctx_patch_may_not_change_a_key(shop, migrations):
    @migrations.define("m", "items")
    async def rekey(ctx, row):
        await ctx.patch("owners", 1, await ctx.get("owners", 1))
        await ctx.patch("owners", 1, {shop.key: 50})

    failure(migrations, match="primary key must not change")


@both_ways
def test_a_caught_database_error_still_dooms_the_batch(shop, migrations, parallelize):
    @migrations.define("m", "items", parallelize=parallelize)
    async def careless(ctx, row):
        if row[shop.key] == 5:
            with contextlib.suppress(Exception):
                await ctx.insert("owners", {shop.key: 1, "n": 0, "name": "twice"})
            with contextlib.suppress(Exception):
                await ctx.patch("owners", 2, {"n": 99})
        return increment(ctx, row)

    assert failure(migrations).key == 5
    assert set(shop.column()) == set(shop.column(table="owners")) == {0}


@logic
@both_ways
def test_a_caught_limit_error_still_halves_the_batch(shop, migrations, parallelize):
    @migrations.define(
        "m", "items", limits=Limits(rows_read=100, time=AMPLE), parallelize=parallelize
    )
    async def careless(ctx, row):
        with contextlib.suppress(Exception):
            await ctx.find("items", owner=row["owner"])
        return increment(ctx, row) if row[shop.key] < 12 else DELETE

    (status,) = migrations.run_sync(fixed_batch_size=8)
    assert status.retries > 0
    assert shop.column() == [1] * 11


@logic
@both_ways
@pytest.mark.parametrize("as_task", [False, True])
def test_a_call_that_is_never_awaited(shop, migrations, parallelize, as_task):
    tasks = []

    @migrations.define("m", "items", parallelize=parallelize)
    def forgetful(ctx, row):
        call = ctx.patch("owners", 1, {"n": 1})
        if as_task:
            tasks.append(asyncio.ensure_future(call))
            tasks[-1].add_done_callback(lambda task: task.cancelled() or task.exception())
        return {"n": 1}

    assert failure(migrations, match=r"ctx.patch\(\) was never awaited").key == 1
    assert set(shop.column()) == set(shop.column(table="owners")) == {0}


@logic
def test_a_call_after_its_row_has_ended(shop, migrations):
    kept = []

    @migrations.define("m", "items")
    async def hoard(ctx, row):
        kept.append(ctx)
        with contextlib.suppress(Exception):
            await kept[0].get("owners", 1)

    failure(migrations, match="after its row had ended")
    assert len(kept) == 2


@both_ways
def test_an_unknown_table_in_a_lookup(shop, migrations, parallelize):
    @migrations.define("m", "items", parallelize=parallelize)
    async def typo(ctx, row):
        await ctx.get("ownres", 1)

    assert failure(migrations, match="Did you mean 'owners'").key == 1


@logic
def test_an_error_in_a_wave_cancels_the_other_rows(shop, migrations):
    @migrations.define("m", "items", parallelize=True)
    async def one_fails(ctx, row):
        await ctx.get("owners", 1)
        if row[shop.key] == 30:
            raise KeyError("x")
        await asyncio.Event().wait()

    assert failure(migrations).key == 30


@logic
async def test_the_function_runs_on_the_callers_loop(shop, loop_factory):
    migrations, loops = Migrations(shop.url), set()

    @migrations.define("m", "items", parallelize=True)
    async def where_am_i(ctx, row):
        await ctx.get("owners", 1)
        loops.add(asyncio.get_running_loop())

    threads = {thread for thread in threading.enumerate() if thread.name == "carpool-lease"}
    await migrations.run()
    assert loops == {asyncio.get_running_loop()}
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert {thread for thread in threading.enumerate() if thread.name == "carpool-lease"} <= threads


async def test_the_loop_runs_while_the_database_makes_the_run_wait(db):
    db.items(10)
    migrations = Migrations(db.url)
    migrations.define("m", "items")(increment)
    with db.holding("items", 5):
        run = asyncio.create_task(migrations.run())
        # The run cannot end until this loop has turned often enough to let go of the row.
        for _ in range(200):
            await asyncio.to_thread(db.tables)
            if (await migrations.status("m"))[0].state == "running":
                break
        assert not run.done()
    await run
    assert db.column() == [1] * 10


def test_raw_sql(sql_db):
    sql_db.items(20)
    migrations, mark = Migrations(sql_db.url), sql_db.mark

    @migrations.define("m", "items")
    async def raw(ctx, row):
        assert row["n"] == row["id"] - 1
        done = await ctx.query(f"SELECT count(*) AS done FROM items WHERE n = {mark}", [-1])
        assert done == [{"done": row["id"] - 1}]
        assert await ctx.query("SELECT n FROM items WHERE '100%' = '?'") == []
        assert await ctx.query("UPDATE items SET n = n WHERE id = 0") == []
        if not isinstance(sql_db, backends.Mysql):
            returning = "UPDATE items SET n = n WHERE id = 1 RETURNING id"
            assert await ctx.query(returning) == [{"id": 1}]
        written = await ctx.execute(f"UPDATE items SET n = n + 1 WHERE id > {mark}", (row["id"],))
        assert written == 20 - row["id"]
        return {"n": -1}

    migrations.run_sync()
    assert sql_db.column() == [-1] * 20


@pytest.mark.parametrize(
    "statement",
    [
        "COMMIT",
        " ; end",
        "/* a */ -- b\n Rollback",
        "SAVEPOINT s",
        "UPDATE items SET n = 5; COMMIT",
    ],
)
def test_a_statement_may_not_end_the_transaction(sql_db, statement):
    sql_db.items(3)
    migrations = Migrations(sql_db.url)

    @migrations.define("m", "items")
    async def escape(ctx, row):
        if row["id"] == 2:
            with contextlib.suppress(Exception):
                await ctx.execute(statement)
        return {"n": 1}

    assert failure(migrations).key == 2
    assert sql_db.column() == [0] * 3


def test_a_lookup_sees_what_a_trigger_made_of_earlier_patches(sqlite):
    sqlite.items(5)
    sqlite.items(1, table="totals")
    sqlite.sql("CREATE TRIGGER t AFTER UPDATE ON items BEGIN UPDATE totals SET n = n + 1; END")
    migrations = Migrations(sqlite.url)

    @migrations.define("m", "items")
    async def copy_total(ctx, row):
        return {"n": (await ctx.get("totals", 1))["n"]}

    migrations.run_sync()
    assert sqlite.column() == [0, 1, 2, 3, 4]


def test_a_batched_lookup_that_fails_names_its_row(postgres):
    postgres.items(20)
    migrations = Migrations(postgres.url)

    @migrations.define("m", "items", parallelize=True)
    async def bad_key(ctx, row):
        await ctx.get("items", "twelve" if row["id"] == 12 else row["id"])

    assert failure(migrations, match="twelve").key == 12


def test_more_values_than_a_statement_has_parameters(sql_db):
    wide = {f"c{number}": lambda key: key for number in range(270)}
    sql_db.items(1000, **wide)
    migrations = Migrations(sql_db.url, limits=Limits(time=None))

    @migrations.define("m", "items", parallelize=True)
    async def look_up_by_every_column(ctx, row):
        (same,) = await ctx.find("items", **row)
        return same | {"n": same["id"]}

    migrations.run_sync(fixed_batch_size=1000)
    assert sql_db.column() == list(range(1, 1001))


def test_too_many_parameters_is_not_a_lost_connection(postgres):
    postgres.items(1)
    migrations = Migrations(postgres.url, limits=Limits(time=None))

    @migrations.define("m", "items")
    async def wide(ctx, row):
        await ctx.execute(f"SELECT 1 IN ({', '.join(['%s'] * 70_000)})", [1] * 70_000)

    assert failure(migrations, match="parameters").status.retries == 0
