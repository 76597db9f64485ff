"""The user's SQL sees the user's settings, and values are still read and written exactly."""

from datetime import UTC, date, datetime, timedelta

import pytest

from carpool.migrations import Migrations
from tests.migrations.helpers import increment, unhurried

USERS = {"DateStyle": "German, DMY", "IntervalStyle": "iso_8601", "extra_float_digits": "-3"}
PLANNER = {"enable_seqscan": "on", "enable_bitmapscan": "on", "jit": "on"}
SEEN = "concat_ws('|', " + ", ".join(f"current_setting('{name}')" for name in USERS | PLANNER) + ")"
EXPECTED = "|".join((USERS | PLANNER).values())
NOTE = (
    "CREATE TABLE log (seen text); CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql "
    f"AS $$ BEGIN INSERT INTO log VALUES ({SEEN}); RETURN new; END $$"
)
MOMENT = datetime(2020, 1, 2, 3, 4, 5, 6, UTC)


@pytest.fixture
def migrations(postgres):
    postgres.items(5, seen=lambda key: "")
    for name, value in (USERS | PLANNER).items():
        postgres.sql(f"ALTER DATABASE {postgres.database} SET {name} = '{value}'")
    return unhurried(postgres.url)


@pytest.mark.parametrize("kind", ["define", "update", "ctx.patch", "ctx.execute"])
def test_a_trigger_sees_them(postgres, migrations, kind):
    postgres.trigger("BEFORE UPDATE", "items", f"new.seen = {SEEN} || date '2020-01-02'")

    async def write(ctx, row):
        if kind == "ctx.patch":
            await ctx.patch("items", row["id"], {"n": 1})
        elif kind == "ctx.execute":
            await ctx.execute("UPDATE items SET n = 1 WHERE id = %s", [row["id"]])
        else:
            return {"n": 1}

    if kind == "update":
        migrations.update("m", "items", set="n = 1")
    else:
        migrations.define("m", "items")(write)
    migrations.run_sync(fixed_batch_size=2)
    assert postgres.column("seen") == [EXPECTED + "02.01.2020"] * 5


@pytest.mark.parametrize("when", ["BEFORE", "AFTER"])
def test_a_trigger_for_each_statement_sees_them(postgres, migrations, when):
    postgres.sql(f"{NOTE}; CREATE TRIGGER each {when} UPDATE ON items EXECUTE FUNCTION note()")
    migrations.define("define", "items")(increment)
    migrations.update("update", "items", set="n = 5")
    migrations.run_sync()
    assert set(postgres.column("seen", "log")) == {EXPECTED}


def test_a_deferred_trigger_sees_them(postgres, migrations):
    postgres.sql(
        f"{NOTE}; CREATE CONSTRAINT TRIGGER late AFTER UPDATE ON items INITIALLY DEFERRED "
        "FOR EACH ROW EXECUTE FUNCTION note()"
    )
    migrations.define("m", "items")(increment)
    migrations.run_sync()
    assert postgres.column("seen", "log") == [EXPECTED] * 5


def test_set_where_and_verify_see_them(postgres, migrations):
    theirs = f"{SEEN} = '{EXPECTED}'"
    migrations.update("update", "items", set=f"seen = {SEEN}", where=theirs, verify=theirs)
    migrations.define("define", "items", where=f"{theirs} AND id <> 2", verify=theirs)(increment)
    migrations.run_sync(fixed_batch_size=2)
    assert (postgres.column("seen"), postgres.column()) == ([EXPECTED] * 5, [1, 0, 1, 1, 1])


@pytest.mark.parametrize("where", [None, "at::date::text = '02.01.2020'"])
@pytest.mark.parametrize("size", [10, 5000])
def test_rows_are_still_exact(postgres, migrations, where, size):
    postgres.sql(
        "CREATE TABLE events (at timestamptz PRIMARY KEY, span interval, ratio float8); "
        f"INSERT INTO events SELECT timestamptz '{MOMENT}' + i * interval '1 day', "
        "'1 day 2 us', 0.1::float8 + 0.2 FROM generate_series(0, 1) AS i"
    )
    seen = []

    @migrations.define("m", "events", where=where)
    async def look(ctx, row):
        query = await ctx.query("SELECT * FROM events WHERE at = %s; ", [row["at"]])
        seen.append((row, await ctx.get("events", row["at"]), *query))

    migrations.run_sync(fixed_batch_size=size)
    first = {"at": MOMENT, "span": timedelta(1, 0, 2), "ratio": 0.1 + 0.2}
    assert (seen[0], len(seen)) == ((first,) * 3, 1 if where else 2)


@pytest.mark.parametrize("parallelize", [False, True])
def test_a_default_sees_them_and_the_new_key_is_exact(postgres, migrations, parallelize):
    postgres.sql(
        f"CREATE TABLE log (at timestamptz, day date, seen text DEFAULT {SEEN}, "
        "PRIMARY KEY (at, day))"
    )
    keys = []

    @migrations.define("m", "items", parallelize=parallelize)
    async def note(ctx, row):
        keys.append(await ctx.insert("log", {"at": MOMENT, "day": date(2020, 1, row["id"])}))

    migrations.run_sync()
    assert keys == [(MOMENT, date(2020, 1, day)) for day in range(1, 6)]
    assert postgres.sql("SELECT seen FROM log") == [(EXPECTED,)] * 5


def test_a_query_sees_them(postgres, migrations):
    @migrations.define("m", "items")
    async def ask(ctx, row):
        return (await ctx.query(f"SELECT {SEEN} AS seen FROM generate_series(1, 300) -- all"))[-1]

    migrations.run_sync()
    assert postgres.column("seen") == [EXPECTED] * 5


def test_a_setting_that_the_function_makes_rounds_nothing(postgres):
    postgres.sql("CREATE TABLE items (id int PRIMARY KEY, n float8)")
    postgres.insert("items", [{"id": 1, "n": 0.1 + 0.2}])
    migrations = Migrations(postgres.url)

    @migrations.define("m", "items")
    async def negate(ctx, row):
        await ctx.execute("SET LOCAL extra_float_digits = -5")
        return {"n": -(await ctx.get("items", 1))["n"]}

    migrations.run_sync()
    assert postgres.column() == [-(0.1 + 0.2)]


def test_the_users_queries_are_planned_as_the_server_would(postgres):
    postgres.items(3)
    migrations = Migrations(postgres.url)

    @migrations.define("m", "items")
    async def ask(ctx, row):
        (setting,) = await ctx.query("SHOW enable_bitmapscan")
        return {"n": int(setting["enable_bitmapscan"] == "on")}

    migrations.run_sync()
    assert postgres.column() == [1] * 3
