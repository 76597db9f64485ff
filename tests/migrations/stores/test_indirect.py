"""Triggers and users' own statements are held to the same rules as carpool's writes."""

import pytest

from carpool.migrations import Range
from carpool.migrations.stores._sql.indirect import IndirectWrites
from carpool.migrations.stores._sql.text import TOKENS
from tests.migrations.helpers import failure, increment, unhurried


def after(db, event, table, statement):
    if db.url.startswith("postgres"):
        db.trigger(f"AFTER {event}", table, statement)
    else:
        head = f"CREATE TRIGGER on_{table}_{event} AFTER {event} ON {table} FOR EACH ROW"
        db.sql(f"{head} BEGIN {statement}; END")


def executing(db, statement, **options):
    migrations = unhurried(db.url)

    @migrations.define("m", "items", **options)
    async def each(ctx, row):
        await ctx.execute(statement(row) if callable(statement) else statement.format(**row))

    return migrations


def spaced(db):
    db.create("items", [{"id": 10 * key, "n": 0, "place": key} for key in range(9)])
    db.index("items", "by_place", "place")
    return db.rows("items")


@pytest.mark.parametrize(
    ("statement", "ranges", "message"),
    [
        ("UPDATE items SET n = n + 1, id = id + 25 WHERE id = {id}", (), "may change 'id'"),
        ("INSERT INTO items (id, n) VALUES ({id} + 25, 0)", (), "may insert a row"),
        ("INSERT INTO items VALUES ({id} + 25, 0, 0)", (), "may insert a row"),
        ("UPDATE items SET place = -1 WHERE id = 80", Range("by_place"), "may change 'place'"),
    ],
)
def test_a_statement_that_may_disturb_the_scan(sql_db, statement, ranges, message):
    before = spaced(sql_db)
    migrations = executing(sql_db, statement, **{"ranges": ranges} if ranges else {})
    assert failure(migrations, match=message, fixed_batch_size=2).key == 0
    assert sql_db.rows("items") == before


def test_statements_that_cannot_are_let_be(sql_db):
    spaced(sql_db)
    statement = "UPDATE items SET n = n + coalesce(1, id) WHERE id = {id} AND place IN (place, id)"
    executing(sql_db, statement, ranges=Range("by_place")).run_sync(fixed_batch_size=2)
    assert sql_db.column() == [1] * 9


def test_an_idempotent_migration_may_move_its_rows(sqlite):
    spaced(sqlite)
    statement = "UPDATE items SET n = 1, id = id + 25 WHERE id = {id} AND n = 0"
    executing(sqlite, statement, idempotent=True).run_sync(fixed_batch_size=2)
    assert sqlite.column("id") == list(range(25, 110, 10))


def test_an_insert_that_leaves_the_key_to_a_counter_comes_last(sql_db):
    key = {"po": "serial", "sq": "INTEGER"}.get(sql_db.url[:2], "int AUTO_INCREMENT")
    sql_db.sql(f"CREATE TABLE items (id {key} PRIMARY KEY, n int)")
    sql_db.insert("items", [{"n": 0}] * 5)
    executing(sql_db, "INSERT INTO items (n) VALUES ({n} + 1)").run_sync(fixed_batch_size=2)
    assert sql_db.column() == [0] * 5 + [1] * 5


@pytest.mark.parametrize("kind", ["define", "update"])
def test_a_trigger_that_inserts_under_a_random_key(postgres, kind):
    postgres.sql("CREATE TABLE items (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), n int)")
    postgres.insert("items", [{"n": 0}] * 9)
    after(postgres, "UPDATE", "items", "INSERT INTO items (n) VALUES (old.n)")
    migrations = unhurried(postgres.url)
    if kind == "define":
        migrations.define("m", "items")(increment)
    else:
        migrations.update("m", "items", set="n = n + 1")
    failure(migrations, match="a write to 'items' may insert", fixed_batch_size=2)
    assert postgres.column() == [0] * 9


@pytest.mark.parametrize(("read", "is_refused"), [("total", True), ("n", False)])
def test_a_trigger_that_changes_what_a_subquery_reads(sql_db, read, is_refused):
    sql_db.items(9)
    sql_db.create("sums", [{"id": 1, "n": 9, "total": 9}])
    sql_db.create("log", [{"id": 0}])
    after(sql_db, "DELETE", "items", "INSERT INTO log VALUES (old.id)")
    after(sql_db, "INSERT", "log", "UPDATE sums SET total = total - 1")
    after(sql_db, "UPDATE", "items", "DELETE FROM sums")
    migrations = unhurried(sql_db.url)
    migrations.delete("m", "items", where=f"(SELECT s.{read} FROM sums s) > 5")
    if is_refused:
        failure(migrations, match="may change 'sums', which a subquery", fixed_batch_size=2)
    else:
        migrations.run_sync(fixed_batch_size=2)
    assert len(sql_db.rows("items")) == 9 * is_refused


def test_a_trigger_on_a_table_that_ctx_writes_to(sql_db):
    before = spaced(sql_db)
    sql_db.create("log", [{"id": -1}])
    after(sql_db, "INSERT", "log", "INSERT INTO items (id, n) VALUES (new.id + 25, 0)")
    migrations = unhurried(sql_db.url)

    @migrations.define("m", "items")
    async def logged(ctx, row):
        await ctx.insert("log", {"id": row["id"]})

    failure(migrations, match="a write to 'log' may insert", fixed_batch_size=2)
    assert sql_db.rows("items") == before


@pytest.mark.parametrize("how", ["insert", "execute"])
def test_a_write_through_a_view(postgres, how):
    before = spaced(postgres)
    postgres.sql("CREATE VIEW shown AS SELECT * FROM items")
    migrations = unhurried(postgres.url)

    @migrations.define("m", "items")
    async def each(ctx, row):
        if how == "insert":
            await ctx.insert("shown", {"id": row["id"] + 25})
        else:
            await ctx.execute("UPDATE shown SET id = id + 25 WHERE id = %s", [row["id"]])

    failure(migrations, match="may insert|may change 'id'", fixed_batch_size=2)
    assert postgres.rows("items") == before


def test_a_function_that_set_calls(postgres):
    before = spaced(postgres)
    body = "INSERT INTO items VALUES ($1 + 25, 0) RETURNING 1"
    postgres.sql(f"CREATE FUNCTION twin(int) RETURNS int LANGUAGE sql AS '{body}'")
    migrations = unhurried(postgres.url)
    migrations.update("m", "items", set="n = n + twin(id)")
    failure(migrations, match="may insert a row", fixed_batch_size=2)
    assert postgres.rows("items") == before


@pytest.mark.parametrize(
    ("where", "left"),
    [
        ("(SELECT count(*) FROM kids) > 3", None),
        ("id IN (SELECT a.item FROM kids a JOIN kids b ON a.item <> b.item)", None),
        ("NOT EXISTS (SELECT 1 FROM kids WHERE item = items.id)", [1, 2, 3, 4, 5, 6]),
        ("id IN (SELECT item FROM kids)", [7, 8, 9]),
    ],
)
def test_a_cascade_into_what_a_subquery_reads(sql_db, where, left):
    sql_db.items(9)
    key = "FOREIGN KEY (item) REFERENCES items (id) ON DELETE CASCADE"
    sql_db.sql(f"CREATE TABLE kids (item INTEGER PRIMARY KEY, {key})")
    sql_db.insert("kids", [{"item": key} for key in range(1, 7)])
    migrations = unhurried(sql_db.url)
    migrations.delete("m", "items", where=where)
    if left is None:
        failure(migrations, match="may change 'kids', which a subquery", fixed_batch_size=2)
    else:
        migrations.run_sync(fixed_batch_size=2)
    assert sql_db.column("id") == (left or list(range(1, 10)))


@pytest.mark.parametrize("column", ["code", "n"])
def test_a_cascade_into_what_the_scan_is_ordered_by(sql_db, column):
    sql_db.sql("CREATE TABLE shops (id INTEGER PRIMARY KEY, n INTEGER, code INTEGER)")
    sql_db.insert("shops", [{"id": key, "code": key} for key in range(1, 5)])
    sql_db.index("shops", "by_code", "code", unique=True)
    key = "FOREIGN KEY (shop) REFERENCES shops (code) ON UPDATE CASCADE"
    sql_db.sql(f"CREATE TABLE items (id INTEGER PRIMARY KEY, n INTEGER, shop INTEGER, {key})")
    sql_db.index("items", "by_shop", "shop", "id")
    sql_db.insert("items", [{"id": key, "n": 0, "shop": key} for key in range(1, 5)])
    migrations = unhurried(sql_db.url)

    @migrations.define("m", "items", ranges=Range("by_shop"))
    async def each(ctx, row):
        await ctx.upsert("shops", {"code": 1, "n": 1}, on="code")
        await ctx.patch("shops", 4, {"id": 4, column: -row["id"]})
        return increment(ctx, row)

    if column == "code":
        failure(migrations, match="may change 'shop'", fixed_batch_size=2)
    else:
        migrations.run_sync(fixed_batch_size=2)
    assert sql_db.column() == [int(column == "n")] * 4


@pytest.mark.parametrize(
    "statement", ["SELECT shift({id})", "DO $$BEGIN PERFORM shift({id}); END$$"]
)
def test_a_function_that_a_query_calls(postgres, statement):
    before = spaced(postgres)
    body = "UPDATE items SET id = id + 25 WHERE id = $1"
    postgres.sql(f"CREATE FUNCTION shift(int) RETURNS void LANGUAGE sql AS '{body}'")
    migrations = unhurried(postgres.url)

    @migrations.define("m", "items", parallelize=True)
    async def shifting(ctx, row):
        await (ctx.query if "SELECT" in statement else ctx.execute)(statement.format(**row))

    failure(migrations, match="may change 'id'", fixed_batch_size=2)
    assert postgres.rows("items") == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ({"insert": "items", "documents": [{"_id": 4.5}]}, "may insert"),
        ({"updates": [{"q": {"_id": 4.5}, "u": {"$set": {"n": 0}}, "upsert": True}]}, "may insert"),
        ({"updates": [{"q": {"_id": 9}, "u": {"$inc": {"place": -9}}}]}, "may change 'place'"),
        ({"updates": [{"q": {"_id": 9}, "u": [{"$unset": "place"}]}]}, "may change 'place'"),
        ({"updates": [{"q": {"_id": 9}, "u": {"n": 1}}]}, "may change 'place'"),
        ({"updates": [{"q": {"_id": 9}, "u": {"$inc": {"n": 1}}}]}, None),
    ],
)
def test_a_command_on_mongodb(mongo, command, message):
    mongo.items(9, place=lambda key: key)
    mongo.index("items", "by_place", "place")
    command = command if "insert" in command else {"update": "items"} | command
    migrations = executing(mongo, lambda row: command, ranges=Range("by_place"))
    if message:
        failure(migrations, match=message, fixed_batch_size=2)
    else:
        migrations.run_sync(fixed_batch_size=2)
    assert mongo.column("place") == list(range(1, 10))
    assert mongo.column() == [0] * 8 + [0 if message else 9]


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT replace(a, 'UPDATE t SET b', '') FROM t FOR NO KEY UPDATE OF t", []),
        ("update only s.T as x set (A, b) = (1, c), d[e] = f(g, h) returning i, j", ["U T a b d"]),
        ("UPDATE OR IGNORE t SET a = 1 FROM u, v WHERE b = 1", ["U t a v"]),
        ("UPDATE t JOIN u ON t.a = u.a SET b = 1 ORDER BY c, d", ["U t b", "U u b"]),
        ("INSERT INTO t (a) VALUES (1) ON CONFLICT (a) DO UPDATE SET b = 2", ["I t a", "U t b"]),
        ("INSERT IGNORE t SET a = 1 ON DUPLICATE KEY UPDATE b = 2", ["I t a", "U t b"]),
        ("REPLACE INTO t (SELECT * FROM u)", ["D t", "I t"]),
        ("WITH d AS (UPDATE t SET a = 1) INSERT INTO u SELECT b, c FROM d", ["I u", "U t a"]),
        (
            "MERGE INTO t USING u ON a WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT (b)",
            ["D t", "I t b"],
        ),
        ("CREATE TRIGGER x UPDATE OF a ON t BEGIN DELETE FROM u; END", ["D u"]),
        ("DELETE", []),
    ],
)
def test_the_writes_that_a_text_names(sql, expected):
    writes = IndirectWrites(TOKENS, *[lambda *_: []] * 3).of_statement(sql)
    found = [" ".join([w.verb[0], w.table.name, *sorted(w.columns or ())]) for w in writes]
    assert sorted(found) == expected
