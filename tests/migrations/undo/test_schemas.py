"""An undo beside foreign keys, triggers and columns that the database sets."""

import pytest

from carpool.migrations import DELETE
from tests.migrations import backends
from tests.migrations.helpers import failure, unhurried
from tests.migrations.undo.test_undo import left_by, reversible


def with_children(db, rule=""):
    db.items(6)
    db.sql(
        "CREATE TABLE kids (id INTEGER PRIMARY KEY, item INTEGER, "
        f"FOREIGN KEY (item) REFERENCES items (id) {rule})"
    )
    db.insert("kids", [{"id": 1, "item": 4}])


def with_stamp(db):
    """Each update of a row raises its `stamp`."""
    db.items(4, other=lambda key: 0, stamp=lambda key: 0)
    if isinstance(db, backends.Postgres):
        db.sql(
            "CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS "
            "'BEGIN NEW.stamp = OLD.stamp + 1; RETURN NEW; END'"
        )
        when, body = "BEFORE", "EXECUTE FUNCTION stamp()"
    elif isinstance(db, backends.Sqlite):
        when, body = "AFTER", "BEGIN UPDATE items SET stamp = OLD.stamp + 1 WHERE id = NEW.id; END"
    else:
        when, body = "BEFORE", "SET NEW.stamp = OLD.stamp + 1"
    db.sql(f"CREATE TRIGGER stamping {when} UPDATE ON items FOR EACH ROW {body}")


@pytest.mark.parametrize("rule", ["CASCADE", "SET NULL"])
def test_a_delete_that_cascades_is_refused(sql_db, rule):
    with_children(sql_db, f"ON DELETE {rule}")
    before, migrations = sql_db.rows("items"), unhurried(sql_db.url)
    migrations.delete("m", "items", where="n = 0", reversible=True)
    assert failure(migrations, fixed_batch_size=2, match="cascades to rows of 'kids'").key == 4
    assert sql_db.rows("kids") == [{"id": 1, "item": 4}]
    migrations.undo_sync("m")
    assert sql_db.rows("items") == before


def test_children_that_are_deleted_first_come_back_after_their_parent(sql_db):
    with_children(sql_db, "ON DELETE CASCADE")
    before = sql_db.rows("items"), sql_db.rows("kids")

    async def purge(ctx, row):
        for kid in await ctx.find("kids", item=row["id"]):
            await ctx.delete("kids", kid["id"])
        return DELETE

    migrations = reversible(sql_db, purge)
    migrations.run_sync()
    migrations.undo_sync("m")
    assert (sql_db.rows("items"), sql_db.rows("kids")) == before


def test_an_inserted_row_stays_if_it_is_changed_or_referred_to(sql_db):
    with_children(sql_db, "ON DELETE CASCADE")
    sql_db.items(3, "sources")
    migrations = unhurried(sql_db.url)

    @migrations.define("m", "sources", reversible=True)
    async def copy(ctx, row):
        await ctx.insert("items", {"id": 10 + row["id"]})
        await ctx.insert("kids", {"id": 10 + row["id"], "item": 10 + row["id"]})

    migrations.run_sync()
    sql_db.insert("kids", [{"id": 2, "item": 11}])
    sql_db.sql("UPDATE items SET n = 1 WHERE id = 12")
    left = left_by(migrations)
    assert left.keys() == {11, 12} and "'kids' refers to it" in left[11]
    assert sql_db.column("id", "kids") == [1, 2]


def test_rows_that_refer_to_each_other_go_and_come_back(sql_db):
    sql_db.items(5)
    sql_db.sql(
        "CREATE TABLE chain (id INTEGER PRIMARY KEY, up INTEGER, "
        "FOREIGN KEY (up) REFERENCES chain (id))"
    )

    async def link(ctx, row):
        await ctx.insert("chain", {"id": row["id"], "up": row["id"] - 1 or None})

    migrations = reversible(sql_db, link, parallelize=True)
    migrations.run_sync()
    migrations.undo_sync("m")
    assert sql_db.rows("chain") == []


def test_a_deferred_key_is_met_by_a_second_pass(postgres):
    with_children(postgres, "DEFERRABLE INITIALLY DEFERRED")
    before = postgres.rows("items"), postgres.rows("kids")

    async def parent_first(ctx, row):
        if row["id"] == 4:
            await ctx.delete("items", 4)
            await ctx.delete("kids", 1)

    migrations = reversible(postgres, parent_first)
    migrations.run_sync()
    migrations.undo_sync("m", fixed_batch_size=1)
    assert (postgres.rows("items"), postgres.rows("kids")) == before


def test_a_column_that_a_trigger_sets_is_no_conflict(sql_db):
    with_stamp(sql_db)
    migrations = reversible(sql_db, lambda ctx, row: row | {"n": 1})
    migrations.run_sync()
    sql_db.add("items", "other", id=2)
    migrations.undo_sync("m")
    assert (sql_db.column(), sql_db.column("other")) == ([0] * 4, [0, 1, 0, 0])
    assert sql_db.column("stamp") == [2, 3, 2, 2]


def test_an_inserted_row_is_removed_though_its_undo_set_off_a_trigger(sql_db):
    with_stamp(sql_db)
    sql_db.items(1, "sources")
    migrations = unhurried(sql_db.url)

    @migrations.define("m", "sources", reversible=True)
    async def make(ctx, row):
        await ctx.insert("items", {"id": 9, "n": 0, "stamp": 0})
        await ctx.patch("items", 9, {"n": 1})

    migrations.run_sync()
    migrations.undo_sync("m", max_rows=1, check=False)
    migrations.undo_sync("m")
    assert sql_db.column("id") == [1, 2, 3, 4]


def test_a_restore_that_a_trigger_cancels_is_listed(sqlite):
    sqlite.items(3)
    migrations = reversible(sqlite)
    migrations.run_sync()
    sqlite.sql(
        "CREATE TRIGGER t BEFORE UPDATE ON items WHEN OLD.id = 2 BEGIN SELECT RAISE(IGNORE); END"
    )
    assert "cancelled the write" in left_by(migrations)[2]
    assert sqlite.column() == [0, 1, 0]


def test_generated_and_identity_columns_come_back(sql_db):
    key = {backends.Postgres: "GENERATED ALWAYS AS IDENTITY", backends.Mysql: "AUTO_INCREMENT"}
    sql_db.sql(
        f"CREATE TABLE items (id INTEGER {key.get(type(sql_db), '')} PRIMARY KEY, n INTEGER, "
        "twice INTEGER GENERATED ALWAYS AS (2 * n) STORED)"
    )
    sql_db.sql("INSERT INTO items (n) VALUES (1), (2), (3), (4)")
    before = sql_db.rows("items")
    migrations = reversible(sql_db, lambda ctx, row: DELETE if row["n"] % 2 else row | {"n": 9})
    migrations.run_sync()
    migrations.undo_sync("m")
    assert sql_db.rows("items") == before


def test_a_table_with_no_key_is_refused(postgres):
    postgres.items(1)
    postgres.sql("CREATE TABLE log (n INTEGER)")

    async def note(ctx, row):
        await ctx.insert("log", {"n": 1})

    failure(reversible(postgres, note), match="no primary key, so an undo")


def test_rowids_that_a_vacuum_has_renumbered_are_not_trusted(sqlite):
    sqlite.sql("CREATE TABLE items (name TEXT, n INTEGER)")
    sqlite.sql("INSERT INTO items VALUES ('a', 0), ('b', 0), ('c', 1)")
    migrations = reversible(sqlite, lambda ctx, row: DELETE if row["name"] == "a" else {"n": 1})
    migrations.run_sync()
    sqlite.sql("VACUUM")
    assert "VACUUM" in left_by(migrations)[2]
    assert sqlite.sql("SELECT * FROM items ORDER BY 1") == [("a", 0), ("b", 1), ("c", 1)]


@pytest.mark.parametrize("step", [1, 3, 50])
def test_keys_with_gaps_are_matched_with_their_own_values(postgres, step):
    postgres.items(200, label=lambda key: None if key % 7 else str(key))
    before = postgres.rows("items")
    patch = lambda ctx, row: None if row["id"] % step else {"n": None, "label": f"x{row['id']}"}  # noqa: E731
    migrations = reversible(postgres, patch)
    migrations.run_sync()
    postgres.sql("UPDATE items SET n = 1 WHERE id = 150")
    assert left_by(migrations).keys() == {150}
    before[149] |= {"n": 1, "label": "x150"}
    assert postgres.rows("items") == before


def test_a_timestamp_that_the_server_keeps_is_no_conflict(mariadb):
    mariadb.items(3, other=lambda key: 0)
    mariadb.sql("ALTER TABLE items ADD at TIMESTAMP(6) NULL ON UPDATE CURRENT_TIMESTAMP(6)")
    migrations = unhurried(mariadb.url)
    migrations.update("m", "items", set="N = n + 1", reversible=True)
    migrations.run_sync()
    mariadb.add("items", "other", id=2)
    migrations.undo_sync("m")
    assert (mariadb.column(), mariadb.column("other")) == ([0, 0, 0], [0, 1, 0])


def test_rows_are_found_again_by_a_key_of_several_types(sql_db):
    tail = {backends.Postgres: "PARTITION BY HASH (code)", backends.Sqlite: "WITHOUT ROWID"}
    sql_db.sql(
        "CREATE TABLE items (code VARCHAR(9), day DATE, price DECIMAL(5, 2), n INTEGER, "
        f"PRIMARY KEY (code, day, price)) {tail.get(type(sql_db), '')}"
    )
    for part in range(2 * isinstance(sql_db, backends.Postgres)):
        sql_db.sql(
            f"CREATE TABLE p{part} PARTITION OF items FOR VALUES WITH (MODULUS 2, REMAINDER {part})"
        )
    sql_db.insert(
        "items", [{"code": f"'{n}", "day": "2024-02-29", "price": "1.50", "n": n} for n in range(6)]
    )
    before = sql_db.rows("items")
    migrations = reversible(sql_db, lambda ctx, row: DELETE if row["n"] % 2 else {"n": 9})
    migrations.run_sync()
    assert migrations.diff_sync("m")[0].key[1:] == (before[0]["day"], before[0]["price"])
    migrations.undo_sync("m")
    assert sql_db.rows("items") == before
