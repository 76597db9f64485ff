"""A function that does not return, and the stand-in for `ctx` in a unit test."""

import asyncio
import contextlib
import inspect
from unittest.mock import create_autospec

import pytest

from carpool import Signal
from carpool.migrations import Limits, MigrationContext, Migrations
from tests.migrations.helpers import failure, increment, logic

both_ways = pytest.mark.parametrize("parallelize", [False, True])


async def for_ever():
    await asyncio.Event().wait()


async def swallowing():
    with contextlib.suppress(asyncio.CancelledError):
        await for_ever()


async def converting():
    try:
        await for_ever()
    except asyncio.CancelledError:
        raise ValueError("gave up") from None


@both_ways
@pytest.mark.parametrize("wait", [for_ever, swallowing, converting])
def test_a_call_is_cancelled_at_the_time_limit(sqlite, parallelize, wait):
    sqlite.items(2)
    migrations = Migrations(sqlite.url, limits=Limits(time="200ms"))

    @migrations.define("m", "items", parallelize=parallelize, skip_on=Exception)
    async def hang(ctx, row):
        if row["id"] == 1:
            await wait()
        return increment(ctx, row)

    error = failure(migrations, match="time limit of 0.2 s")
    assert (error.key, error.status.skipped, sqlite.column()) == (1, 0, [0, 0])
    assert set(migrations.history_sync("m")["outcome"]) == {"timeout"}


@logic
def test_a_call_that_hangs_once_costs_only_a_retry(db):
    db.items(4)
    migrations, hangs = Migrations(db.url), [3]

    @migrations.define("m", "items")
    async def hang(ctx, row):
        await ctx.get("items", 1)
        if row[db.key] in hangs:
            hangs.clear()
            await for_ever()
        return increment(ctx, row)

    migrations.run_sync()
    assert (migrations.history_sync("m")["outcome"][0], db.column()) == ("timeout", [1] * 4)


@pytest.mark.parametrize("kind", ["rows", "step"])
async def test_a_stop_reaches_a_wait_that_has_no_limit(sqlite, kind):
    sqlite.items(2)
    migrations, stop = Migrations(sqlite.url, limits=Limits(time=None)), Signal()

    async def hang(*_):
        stop.abort()
        await for_ever()

    (migrations.step("m") if kind == "step" else migrations.define("m", "items"))(hang)
    (status,) = await migrations.run(signal=stop, check=False)
    assert (status.state, status.processed) == ("cancelled", 0)
    assert asyncio.all_tasks() == {asyncio.current_task()}


@both_ways
def test_a_rows_own_timeout_touches_no_other_row(sqlite, parallelize):
    sqlite.items(6)
    migrations = Migrations(sqlite.url, limits=Limits(time=None))

    @migrations.define("m", "items", parallelize=parallelize and 2)
    async def impatient(ctx, row):
        try:
            async with asyncio.timeout(0 if row["id"] % 2 else None):
                await asyncio.sleep(0)
        except TimeoutError:
            return {"n": -1}
        return increment(ctx, await ctx.get("items", row["id"]))

    migrations.run_sync()
    assert sqlite.column() == [-1, 1] * 3


@both_ways
def test_a_write_that_is_cancelled_fails_its_row(sqlite, parallelize):
    sqlite.items(2)
    sqlite.items(2, "other")
    migrations = Migrations(sqlite.url)

    @migrations.define("m", "items", parallelize=parallelize)
    async def impatient(ctx, row):
        await ctx.get("other", 1)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await ctx.patch("other", row["id"], {"n": 1})
        return {"n": 1}

    failure(migrations, match="was cancelled, so what it did is unknown")
    assert sqlite.column() == sqlite.column(table="other") == [0, 0]


@logic
@both_ways
@pytest.mark.parametrize("method", ["get", "delete"])
def test_a_row_that_gives_up_on_a_call_can_be_skipped(db, parallelize, method):
    db.items(3)
    db.items(3, "other")
    migrations = Migrations(db.url, limits=Limits(time=None))

    @migrations.define("m", "items", parallelize=parallelize, skip_on=TimeoutError)
    async def impatient(ctx, row):
        await ctx.find("other", n=0)
        if row[db.key] == 2:
            async with asyncio.timeout(0):
                await getattr(ctx, method)("other", 2)
        return increment(ctx, row)

    (status,) = migrations.run_sync(check=False)
    assert (status.state, db.column(), len(db.rows("other"))) == ("partial", [1, 0, 1], 3)


async def test_create_autospec_gives_methods_that_can_be_awaited():
    migrations = Migrations()

    @migrations.define("m", "tracks")
    async def album_title(ctx, track):
        return {"album_title": (await ctx.get("albums", track["album_id"]))["title"]}

    ctx = create_autospec(MigrationContext, instance=True)
    ctx.get.return_value = {"title": "Blue Train"}
    assert await album_title(ctx, {"album_id": 1}) == {"album_title": "Blue Train"}
    ctx.get.assert_awaited_once_with("albums", 1)
    methods = [name for name in vars(MigrationContext) if not name.startswith("_")]
    assert all(inspect.iscoroutinefunction(getattr(MigrationContext, name)) for name in methods)


def test_the_real_ctx_is_a_migration_context_with_the_same_signatures(sqlite):
    sqlite.items(1)
    migrations, given = Migrations(sqlite.url), []
    migrations.define("m", "items")(lambda ctx, row: given.append(ctx))
    migrations.run_sync()
    assert isinstance(given[0], MigrationContext)
    for name, method in vars(MigrationContext).items():
        if not name.startswith("_"):
            real = vars(type(given[0]))[name]
            assert [*inspect.signature(real).parameters] == [*inspect.signature(method).parameters]
