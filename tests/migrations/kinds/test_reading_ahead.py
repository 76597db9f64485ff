"""Lookups that follow a foreign key are made ahead of the function, and change no answer."""

import pytest

from carpool.migrations import Limits, Migrations
from tests.migrations.helpers import failure


def owner_of(key):
    """Some rows have no owner, and owners above 500 do not exist."""
    return None if key % 50 == 0 else key * 7 % 601


def weight_of(owner):
    return 10 * owner if owner and owner <= 500 else -1


@pytest.fixture
def shop(db):
    db.items(600, owner=owner_of)
    db.items(500, "owners", weight=weight_of)
    return db


def weigh(db, key_of=lambda row: row["owner"], **limits):
    migrations = Migrations(db.url, limits=Limits(time=None, lock_time=None, **limits))

    @migrations.define("m", "items", parallelize=40)
    async def copy_weight(ctx, row):
        owner = await ctx.get("owners", key_of(row))
        return {"n": owner.pop("weight") if owner else -1}

    return migrations


def test_a_foreign_key_takes_one_query_for_each_batch(shop):
    migrations = weigh(shop)
    migrations.run_sync(fixed_batch_size=200)
    assert shop.column() == list(map(weight_of, shop.column("owner")))
    # The scan, the lookup and the write. The first batch has a wave to learn from as well.
    assert migrations.history_sync("m")["queries"].tolist() == [4, 3, 3]


def test_a_guess_that_stops_being_right(shop):
    weigh(shop, lambda row: row["owner"] if row[shop.key] <= 100 else row[shop.key]).run_sync()
    keys = [owner_of(key) if key <= 100 else key for key in range(1, 601)]
    assert shop.column() == list(map(weight_of, keys))


def test_a_reference_lasts_for_as_long_as_it_is_followed(sqlite):
    sqlite.items(3000, owner=lambda key: key % 500 + 1)
    sqlite.items(500, "owners", weight=weight_of)
    migrations = weigh(sqlite, lambda row: row["owner"] if row["id"] <= 2500 else None)
    migrations.run_sync(fixed_batch_size=100)
    # One batch reads ahead in vain.
    assert migrations.history_sync("m")["queries"].tolist() == [4] + [3] * 25 + [2] * 4


def test_nothing_is_read_ahead_for_a_function_that_looks_up_only_some(shop):
    migrations = weigh(shop, lambda row: row["owner"] if row[shop.key] % 2 else 1)
    migrations.run_sync(fixed_batch_size=600)
    assert migrations.history_sync("m")["rows_read"].sum() <= 600 + 301


def test_rows_that_turn_out_large_are_still_found(sqlite):
    sqlite.items(300, owner=lambda key: key)
    sqlite.items(300, "owners", weight=weight_of, body=lambda key: "x" * 30_000 * (key > 60))
    weigh(sqlite).run_sync(fixed_batch_size=300)
    assert sqlite.column() == list(map(weight_of, range(1, 301)))


@pytest.mark.parametrize("asked_for", [False, True])
def test_a_key_that_the_database_rejects_fails_only_a_row_that_asks_for_it(postgres, asked_for):
    postgres.items(120, owner=lambda key: "none" if key == 100 else str(key))
    postgres.items(120, "owners", weight=weight_of)
    migrations = weigh(
        postgres, lambda row: row["owner"] if asked_for or row["id"] != 100 else None
    )
    if asked_for:
        assert failure(migrations, match="none").key == 100
    else:
        migrations.run_sync()
        assert postgres.column() == [-1 if key == 100 else 10 * key for key in range(1, 121)]


def test_no_row_sees_what_another_did_to_a_nested_value(postgres):
    postgres.items(20)
    postgres.sql("CREATE TABLE owners (id int PRIMARY KEY, tags int[])")
    postgres.sql("INSERT INTO owners VALUES (1, '{7}')")
    migrations = Migrations(postgres.url)

    @migrations.define("m", "items", parallelize=4)
    async def take_tag(ctx, row):
        return {"n": (await ctx.get("owners", 1))["tags"].pop()}

    migrations.run_sync()
    assert postgres.column() == [7] * 20


def test_what_is_read_ahead_does_not_stop_a_batch_early(sqlite):
    tables = ["a", "b", "c"]
    for table in "items", *tables:
        sqlite.items(1500, table)
    migrations = Migrations(
        sqlite.url, limits=Limits(time=None, lock_time=None, rows_read=1000), target=0.8
    )

    @migrations.define("m", "items", parallelize=40)
    async def look_up(ctx, row):
        for table in tables:
            await ctx.get(table, row["id"])

    migrations.run_sync()
    assert set(migrations.history_sync("m")["rows"][1:-1].tolist()) == {200}
