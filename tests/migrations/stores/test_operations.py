"""The store protocol's own operations, on every store."""

import contextlib
import math

import pytest

from carpool.migrations import RefusedError
from carpool.migrations._model.state import STATE_FIELDS
from carpool.migrations.stores._protocol import ErrorClass, Mode, ReadBudget, Selection
from carpool.migrations.stores._registry import Address


@contextlib.asynccontextmanager
async def opened(db):
    store = Address.of(db.url).store()
    await store.connect()
    try:
        yield store
    finally:
        await store.rollback()
        await store.close()


@contextlib.asynccontextmanager
async def transaction(store, mode=Mode.LOCKING):
    await store.begin(mode, None)
    yield
    await store.commit()


@contextlib.asynccontextmanager
async def writing(db, table="items"):
    async with opened(db) as store, transaction(store):
        yield await store.table(table)


async def scan_of(store, table="items", **selection):
    """The table's scan, and all that it reads."""
    async with transaction(store, Mode.READ):
        (scan,) = await store.scans(Selection(table, **selection))
        return scan, await scan.read(None, await scan.last(), 1000, math.inf)


async def test_state_tables_that_are_missing_read_as_empty_and_are_added(db):
    record = dict.fromkeys(STATE_FIELDS["skipped"]) | {"name": "m"}
    async with opened(db) as store:
        assert (await store.load("skipped"), await store.count("skipped")) == ([], 0)
        await store.remove("skipped", name="m")
        assert not db.tables()
        await store.create_state()
        async with transaction(store):
            await store.add("skipped", *(record | {"id": str(n)} for n in range(120)))
        assert await store.count("skipped", name="m") == 120
        assert await store.load("skipped", name="m", id="7") == [record | {"id": "7"}]
        await store.begin(Mode.LOCKING, None)
        with pytest.raises(Exception) as caught:
            await store.add("skipped", record | {"id": "new"}, record | {"id": "7"})
        assert store.classify(caught.value) is ErrorClass.CONFLICT


async def test_new_state_tables_wait_for_no_lock_on_the_old(postgres):
    async with opened(postgres) as store:
        await store.create_state()
    postgres.sql("DROP TABLE carpool_runs, carpool_skipped")
    with postgres.connect() as other, other.transaction():
        other.execute("LOCK carpool_migrations, carpool_checkpoints, carpool_history")
        async with opened(postgres) as store:
            await store.create_state()
    assert postgres.tables() == {f"carpool_{name}" for name in STATE_FIELDS}


async def test_rows_are_got_in_the_order_of_their_keys(db):
    db.items(1500)
    keys = [7, 0, *range(1500, 0, -1), 7]
    async with writing(db) as table:
        found, as_row, nbytes = await table.get_many(keys, ReadBudget(math.inf, math.inf))
        rows = [each and as_row(each) for each in found]
        assert (rows, nbytes >= 16 * 1500) == (
            [{db.key: k, "n": 0} if k else None for k in keys],
            True,
        )
        # Reading stops early, and leaves the connection ready for more.
        assert (await table.get_many(keys, ReadBudget(10, math.inf))).nbytes > 16 * 10
        found, as_row, _ = await table.get_many([2.0], ReadBudget(10, math.inf))
        assert list(map(as_row, found)) == [{db.key: 2, "n": 0}]


async def test_inserts_give_their_keys_in_order(db):
    db.items(1, label=str)
    rows = [{db.key: 9, "n": 1}, {db.key: 3, "n": 2, "label": "x"}, {db.key: 5, "n": 3}]
    async with writing(db) as table:
        assert await table.insert_many(rows) == [(9,), (3,), (5,)]
    assert db.column() == [0, 2, 3, 1]


async def test_the_later_of_two_patches_to_a_row_wins(db):
    db.items(3, label=str)
    keys = [(2,), (7,), (1,), (2,), (3,)]
    patches = [{"n": 1, "label": "a"}, {"n": 2}, {"n": 3}, {"n": 4}, {db.key: 3}]
    async with writing(db) as table:
        assert await table.patch_many(keys, patches) == [True, False, True, True, True]
    assert (db.column(), db.column("label")) == ([3, 4, 0], ["1", "a", "3"])


async def test_a_row_is_deleted_once(db):
    db.items(3)
    async with writing(db) as table:
        assert await table.delete_many([(3,), (7,), (1,), (3,)]) == [True, False, True, False]
    assert db.column(db.key) == [2]


async def test_an_upsert_patches_or_inserts_and_keeps_keys(db):
    db.items(2, code=lambda key: 10 * key)
    db.index("items", "by_code", "code", unique=True)
    rows = [
        {db.key: 5, "code": 50, "n": 1},
        {db.key: 6, "code": 20, "n": 2},
        {db.key: 5, "code": 50, "n": 3},
    ]
    async with writing(db) as table:
        assert await table.upsert_many(rows, ["code"]) == [(5,), (2,), (5,)]
        assert await table.upsert_many([{db.key: 1, "n": 4}], [db.key]) == [(1,)]
        with pytest.raises(RefusedError, match="unique"):
            await table.upsert_many([{"n": 4}], ["n"])
    assert list(map(db.column, [db.key, "n", "code"])) == [[1, 2, 5], [4, 2, 3], [10, 20, 50]]


async def test_an_upsert_of_a_row_that_exists_needs_no_other_column(sql_db):
    sql_db.sql("CREATE TABLE items (id integer PRIMARY KEY, n integer, needed integer NOT NULL)")
    sql_db.insert("items", [{"id": 1, "n": 0, "needed": 5}])
    async with writing(sql_db) as table:
        await table.upsert_many([{"id": 1, "n": 1}], ["id"])
    assert sql_db.rows("items") == [{"id": 1, "n": 1, "needed": 5}]


async def test_an_upsert_that_loses_a_race_is_a_conflict(postgres):
    postgres.items(1)
    async with opened(postgres) as store:
        await store.begin(Mode.OPTIMISTIC, None)
        table = await store.table("items")
        postgres.insert("items", [{"id": 2, "n": 7}])
        with pytest.raises(Exception) as caught:
            await table.upsert_many([{"id": 2, "n": 1}], ["id"])
        assert store.classify(caught.value) is ErrorClass.CONFLICT


async def test_rows_are_fetched_as_they_now_are(db):
    db.items(300, busy=lambda key: 0, result=lambda key: 0)
    async with opened(db) as store:
        selection = {"where": db.where_at_least("n", 0), "columns": ("n",), "watches_hidden": True}
        scan, old = await scan_of(store, **selection)
        for key, column, amount in (1, "n", -1), (2, "n", 1), (3, "busy", 1), (4, "result", 1):
            db.add("items", column, amount, **{db.key: key})
        async with transaction(store):
            await scan.table.delete_many([(5,)])
            now = await scan.fetch(list(map(scan.row_id, old.refs)))
    assert now.places == [1, 2, 3, *range(5, 300)]
    assert now.rows[0] == {db.key: 2, "n": 1}
    pairs = zip(now.places, now.refs, strict=True)
    assert [at for at, ref in pairs if scan.differs(old.refs[at], ref, ["result"])] == [1, 3]


async def test_a_row_id_outlasts_the_sessions_time_zone(postgres):
    postgres.sql("CREATE TABLE items (at timestamptz, raw bytea, PRIMARY KEY (at, raw))")
    postgres.sql(r"INSERT INTO items VALUES (now(), '\x00'), (now(), '\xff')")
    async with opened(postgres) as store:
        scan, chunk = await scan_of(store)
    postgres.sql(f"ALTER DATABASE {postgres.database} SET TimeZone = 'Asia/Tokyo'")
    async with opened(postgres) as store:
        later, _ = await scan_of(store)
        async with transaction(store):
            fetched = await later.fetch([scan.row_id(ref) for ref in reversed(chunk.refs)])
    assert list(fetched.rows) == list(chunk.rows)[::-1]


async def test_row_ids_tell_sqlites_null_keys_apart(sqlite):
    sqlite.sql("CREATE TABLE items (id text PRIMARY KEY, n integer)")
    sqlite.sql("INSERT INTO items VALUES (NULL, 1), (NULL, 2), ('a', 3)")
    async with opened(sqlite) as store:
        scan, chunk = await scan_of(store)
        sqlite.sql("UPDATE items SET rowid = 50 WHERE id = 'a'")
        async with transaction(store):
            fetched = await scan.fetch([scan.row_id(ref) for ref in chunk.refs[1:]])
    assert [row["n"] for row in fetched.rows] == [2, 3]


async def test_misses_are_the_selected_rows_that_verify_is_not_true_of(db):
    db.items(5, score=lambda key: {1: 0, 2: 5, 3: None, 4: 0, 5: 9}[key])
    async with opened(db) as store:
        where, verify = db.where_at_least(db.key, 2), db.where_at_least("score", 1)
        scan, _ = await scan_of(store, where=where, verify=verify, set=db.set_increment("n"))
        async with transaction(store):
            misses, last = scan.misses(), await scan.last()
            chunk = await misses.read(None, last, 10, math.inf)
            assert ([row[db.key] for row in chunk.rows], chunk.scanned) == ([3, 4], 5)
            assert await misses.update_rows(chunk.refs[:1]) == 1
        assert db.column() == [0, 0, 1, 0, 0]
        async with transaction(store):
            window = await misses.window(None, last, 10)
            assert await misses.delete(None, window.end) == 2
    assert db.column(db.key) == [1, 2, 5]
