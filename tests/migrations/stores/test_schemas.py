"""What real schemas do behind a patch: triggers, cascades, generated columns, roles, extensions."""

import pytest

from carpool.migrations import DELETE, Migrations, Range
from tests.migrations import backends
from tests.migrations.helpers import failure, increment, stop_after, unhurried
from tests.migrations.stores.test_keys import recorded


def after_update(db, statement):
    if isinstance(db, backends.Sqlite):
        return db.sql(f"CREATE TRIGGER t AFTER UPDATE OF n ON items BEGIN {statement}; END")
    if isinstance(db, backends.Mysql):
        return db.sql(f"CREATE TRIGGER t AFTER UPDATE ON items FOR EACH ROW {statement}")
    db.trigger("AFTER UPDATE OF n", "items", statement)


@pytest.mark.parametrize("through", ["return", "ctx"])
def test_a_patch_may_not_move_a_generated_column_of_the_scan(sql_db, through):
    sql_db.sql(
        "CREATE TABLE items (id integer PRIMARY KEY, n integer, other integer, "
        "twice integer GENERATED ALWAYS AS (n * 2) STORED)"
    )
    sql_db.insert("items", [{"id": key, "n": key, "other": 0} for key in range(5)])
    sql_db.index("items", "by_twice", "twice")
    migrations = Migrations(sql_db.url)
    for column in "other", "n":

        async def patch(ctx, row, column=column):
            values = {column: row[column] + 1}
            if through == "return":
                return values
            await ctx.patch("items", row["id"], values)

        migrations.define(column, "items", ranges=Range("by_twice"))(patch)
    assert failure(migrations, match="changes 'twice', which the scan is ordered by").key == 0
    assert (sql_db.column("other"), sql_db.column()) == ([1] * 5, [0, 1, 2, 3, 4])


# In MySQL a trigger cannot write to its own table.
@pytest.mark.parametrize("sql_db", ["sqlite", "postgres"], indirect=True)
def test_a_row_sees_what_an_earlier_patchs_trigger_did_to_it(sql_db):
    sql_db.items(6, carried=lambda key: 0)
    after_update(sql_db, "UPDATE items SET carried = new.n WHERE id = new.id + 1")
    migrations = Migrations(sql_db.url)
    migrations.define("m", "items")(lambda ctx, row: {"n": row["carried"] + 1})
    migrations.run_sync()
    assert sql_db.column() == [1, 2, 3, 4, 5, 6]


def test_a_trigger_that_leaves_other_rows_alone_keeps_patches_in_bulk(sql_db):
    sql_db.items(50, stamp=lambda key: 0)
    sql_db.create("audit", [{"id": 0}])
    own_row = "; UPDATE items SET stamp = 1 WHERE id = new.id" * isinstance(sql_db, backends.Sqlite)
    after_update(sql_db, "INSERT INTO audit VALUES (new.id)" + own_row)
    migrations = unhurried(sql_db.url)
    migrations.define("m", "items")(increment)
    migrations.run_sync()
    assert migrations.history_sync("m")[["queries", "outcome"]].tolist() == [(2, "committed")]
    assert len(sql_db.rows("audit")) == 51


def test_cascades_follow_the_order_of_the_rows(sql_db):
    sql_db.sql(
        "CREATE TABLE items (id integer PRIMARY KEY, "
        "parent integer, FOREIGN KEY (parent) REFERENCES items (id) ON DELETE CASCADE)"
    )
    parents = {1: None, 3: None, 2: 3, 4: 3, 5: None}
    sql_db.insert("items", [{"id": key, "parent": parent} for key, parent in parents.items()])
    migrations = unhurried(sql_db.url)
    migrations.define("m", "items")(
        lambda ctx, row: DELETE if row["id"] in (1, 3) else {"parent": None}
    )
    migrations.run_sync()
    assert sql_db.column("id") == [2, 5]


def test_sqlite_enforces_foreign_keys_unless_told_not_to(sqlite):
    sqlite.sql("CREATE TABLE items (id integer PRIMARY KEY, n integer REFERENCES items)")
    sqlite.insert("items", [{"id": 1, "n": 1}])
    migrations = unhurried(sqlite.url)
    migrations.define("m", "items")(increment)
    assert failure(migrations, match="FOREIGN KEY").key == 1
    assert migrations.run_sync(url=sqlite.url + "?foreign_keys=off")[0].state == "done"


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("kind", ["define", "update"])
def test_a_deferred_constraint_names_its_row(postgres, kind, dry_run):
    postgres.items(9, parent=lambda key: 1)
    postgres.sql("ALTER TABLE items ADD FOREIGN KEY (parent) REFERENCES items INITIALLY DEFERRED")
    migrations = Migrations(postgres.url)
    if kind == "define":
        migrations.define("m", "items")(lambda ctx, row: {"parent": row["id"] * 2})
    else:
        migrations.update("m", "items", set="parent = id * 2")
    assert failure(migrations, match="foreign key", dry_run=dry_run).key == 5


def test_an_extensions_key_type_off_the_search_path(postgres):
    postgres.sql("CREATE EXTENSION citext; CREATE SCHEMA app")
    postgres.sql("CREATE TABLE app.items (id citext PRIMARY KEY, n integer DEFAULT 0)")
    postgres.sql("INSERT INTO app.items SELECT unnest('{a,B,c,D,e,F,g}'::text[])")
    migrations = Migrations(postgres.url + "?options=-csearch_path%3Dapp")
    migrations.define("m", "items")(increment)
    migrations.run_sync(fixed_batch_size=2)
    assert postgres.sql("SELECT n FROM app.items") == [(1,)] * 7


def test_the_same_name_in_another_schema_is_another_table(postgres):
    postgres.items(200)
    postgres.sql("CREATE SCHEMA other; CREATE TABLE other.items (LIKE items INCLUDING ALL)")
    first, second = unhurried(postgres.url), unhurried(postgres.url)
    first.define("m", "items")(increment)
    second.define("m", "other.items")(increment)
    first.run_sync(**stop_after(1))
    with pytest.raises(ValueError, match="reset"):
        second.run_sync()


def test_an_index_that_was_made_again_in_another_order_asks_for_a_reset(db, migrations):
    db.items(200, rank=lambda key: key)
    db.index("items", "by_rank", "rank")
    migrations.define("m", "items", ranges=Range("by_rank"))(increment)
    migrations.run_sync(**stop_after(1))
    if isinstance(db, backends.Mongo):
        db.database.items.drop_index("by_rank")
    else:
        db.drop_index("items", "by_rank")
    db.index("items", "by_rank", "-rank")
    with pytest.raises(ValueError, match="reset"):
        migrations.run_sync()


@pytest.mark.parametrize(
    "key", ["integer PRIMARY KEY)", "text PRIMARY KEY)", "text PRIMARY KEY) WITHOUT ROWID"]
)
def test_sqlite_walks_the_key_though_an_index_suits_where(sqlite, key, monkeypatch):
    sqlite.sql(f"CREATE TABLE items (n integer, kind text, id {key}")
    sqlite.insert("items", [{"n": 0, "kind": "new", "id": key} for key in range(300)])
    sqlite.index("items", "by_kind", "kind")
    migrations = Migrations(sqlite.url)
    migrations.define("m", "items", where="kind = 'new'")(increment)
    scans = [each for each in recorded(sqlite, migrations, monkeypatch) if "kind =" in each[0]]
    plans = [str(sqlite.sql(f"EXPLAIN QUERY PLAN {sql}", params)) for sql, params in scans]
    assert plans
    assert not any("by_kind" in plan for plan in plans)
