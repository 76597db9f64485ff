"""`done` means that this definition went over every row of this table."""

import base64
import itertools
import json
import zlib

import pytest

from carpool.migrations import MigrationIncompleteError, Migrations, Progress, Range, SetupError
from carpool.migrations.stores._postgres.store import PostgresStore
from tests.migrations import dumps
from tests.migrations.helpers import counting, failure, increment, logic, stop_after, unhurried


@pytest.fixture
def tenants(postgres):
    """Gives the migrations of the tenant with this schema. Both have a table `items`."""
    for schema in "a", "b":
        postgres.sql(
            f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.items (id int PRIMARY KEY, n int); "
            f"INSERT INTO {schema}.items SELECT id, 0 FROM generate_series(1, 10) AS id"
        )
    joint = "&" if "?" in postgres.url else "?"
    return lambda schema, **options: counting(
        f"{postgres.url}{joint}options=-csearch_path%3D{schema}", **options
    )


def total(db, table):
    return db.sql(f"SELECT sum(n) FROM {table}")[0][0]


@pytest.mark.parametrize("finished", [True, False])
def test_a_name_that_ran_on_another_tenants_table(postgres, tenants, finished):
    tenants("a").run_sync(fixed_batch_size=5, **({} if finished else stop_after(1)))
    with pytest.raises(SetupError, match=r"'a\.items'.*'b\.items'.*state_schema"):
        tenants("b").run_sync()
    assert total(postgres, "b.items") == 0
    assert tenants("b", state_schema="b").run_sync()[0].state == "done"
    assert total(postgres, "b.items") == 10


def test_the_gate_does_not_take_another_tenants_word(tenants):
    tenants("a").run_sync()
    assert tenants("a").require_done_sync()[0].state == "done"
    with pytest.raises(SetupError, match="state_schema"):
        tenants("b").require_done_sync("m")


def test_a_tenants_table_that_hides_the_recorded_one(postgres, tenants):
    postgres.items(3)
    counting(postgres.url).run_sync()
    with pytest.raises(SetupError, match=r"'items'.*'a\.items'"):
        tenants("a").run_sync()


def test_a_tenant_whose_table_is_not_to_be_found(tenants):
    tenants("a").run_sync()
    with pytest.raises(SetupError, match=r"ran on the table 'a\.items'"):
        tenants("misspelt").require_done_sync()


def test_a_finished_name_is_not_shared_by_a_step_and_a_table(sqlite):
    sqlite.items(1)
    step = Migrations(sqlite.url)
    step.step("m")(lambda cursor, size: Progress(1, 1, done=True))
    for first, second in itertools.permutations([step, counting(sqlite.url)]):
        first.run_sync("m", reset=True)
        with pytest.raises(SetupError, match="name of another migration"):
            second.run_sync()


def replace_the_table(db):
    if db.key == "_id":
        db.database.drop_collection("items")
    else:
        db.sql("DROP TABLE items")
    db.items(4)


@pytest.mark.parametrize("store", ["postgres", "mongo"])
@pytest.mark.parametrize("running", [False, True])
def test_a_table_that_is_replaced_half_way(request, store, running):
    (db := request.getfixturevalue(store)).items(4)
    migrations = counting(db.url)
    if running:
        swap = {"on_batch": lambda status: replace_the_table(db)}
        failure(migrations, match="replaced by another", fixed_batch_size=2, **swap)
    else:
        migrations.run_sync(fixed_batch_size=2, **stop_after(1))
        replace_the_table(db)
    cursor = migrations.status_sync()[0].cursor
    with pytest.raises(SetupError, match=f"replaced.*reset.*{cursor}"):
        migrations.run_sync()
    assert db.column() == [0] * 4
    assert (migrations.run_sync(cursor=cursor)[0].state, db.column()) == ("done", [0, 0, 1, 1])
    replace_the_table(db)
    assert migrations.run_sync()[0].state == "done"


@pytest.mark.parametrize("store", ["postgres", "mongo"])
def test_a_restored_dump_resumes(request, store, tmp_path):
    (db := request.getfixturevalue(store)).items(4)
    counting(db.url).run_sync(fixed_batch_size=2, **stop_after(1))
    dumps.dump(db, store, tmp_path)
    for table in db.tables():
        db.sql(f"DROP TABLE {table}") if store == "postgres" else db.database[table].drop()
    dumps.restore(db, store, tmp_path)
    assert (counting(db.url).run_sync()[0].processed, db.column()) == (4, [1] * 4)


@logic
def test_a_verify_that_is_given_to_a_finished_migration_is_checked(db, migrations):
    db.items(2)
    counting(db.url).run_sync()
    db.insert("items", [{db.key: 3, "n": 0}])
    migrations.define("m", "items", verify=db.where_at_least("n", 1))(increment)
    for attempt in migrations.require_done_sync, migrations.run_sync:
        with pytest.raises(MigrationIncompleteError):
            attempt()
    assert ([row.key for row in migrations.skipped_sync("m")], db.column()) == ([3], [1, 1, 0])
    db.add("items", "n", **{db.key: 3})
    assert migrations.run_sync() == migrations.require_done_sync()


def test_a_finished_name_is_not_reused_for_another_table(db):
    db.items(3)
    db.items(3, table="others")
    counting(db.url).run_sync()
    reused = Migrations(db.url)
    reused.define("m", "others")(increment)
    with pytest.raises(SetupError, match="another name"):
        reused.run_sync()
    assert db.column(table="others") == [0] * 3


def test_a_finished_migration_stays_done_when_its_table_is_renamed(sql_db):
    sql_db.items(3)
    counting(sql_db.url).run_sync()
    sql_db.sql("ALTER TABLE items RENAME TO things")
    renamed = Migrations(sql_db.url)
    renamed.define("m", "things")(increment)
    for migrations in counting(sql_db.url), renamed:
        assert migrations.run_sync()[0].state == "done"
        migrations.require_done_sync()
    assert sql_db.column(table="things") == [1] * 3


@pytest.fixture
def half_run(db):
    """Ten of twenty rows are scanned, of which the first five were not selected."""
    db.items(20, rank=abs, other=lambda key: 0)
    migrations = unhurried(db.url)
    migrations.update("m", "items", set=db.set_increment("n"), where=db.where_at_least("rank", 6))
    return migrations.run_sync(fixed_batch_size=10, **stop_after(1))[0]


EDITS = {
    "where": lambda db, m: m.update("m", "items", set=db.set_increment("n")),
    "set": lambda db, m: m.update(
        "m", "items", set=db.set_increment("other"), where=db.where_at_least("rank", 6)
    ),
    "delete": lambda db, m: m.delete("m", "items", where=db.where_at_least("rank", 6)),
    "define": lambda db, m: m.define("m", "items", where=db.where_at_least("rank", 6))(increment),
}


@logic
@pytest.mark.parametrize("edit", EDITS)
def test_a_definition_that_changed_half_way_is_refused(db, migrations, half_run, edit):
    before = db.rows("items")
    EDITS[edit](db, migrations)
    for dry_run in False, True:
        with pytest.raises(SetupError, match=rf"(?s){edit}.*reset.*{half_run.cursor}"):
            migrations.run_sync(dry_run=dry_run)
    assert (db.rows("items"), migrations.status_sync()) == (before, [half_run])


@logic
def test_a_cursor_carries_on_after_an_edit(db, migrations, half_run):
    EDITS["where"](db, migrations)
    assert migrations.run_sync(cursor=half_run.cursor)[0].state == "done"
    assert db.column() == [0] * 5 + [1] * 15


@pytest.mark.parametrize(("edit", "left"), [("where", [1, 1, 1]), ("delete", [0])])
def test_a_cursor_carries_on_from_a_function_that_skipped_a_row(sqlite, edit, left):
    sqlite.items(3, rank=lambda key: 9)
    skipping, edited = unhurried(sqlite.url), unhurried(sqlite.url)
    skipping.define("m", "items", skip_on=KeyError)(lambda ctx, row: row["absent"])
    (status,) = skipping.run_sync(fixed_batch_size=1, **stop_after(1))
    EDITS[edit](sqlite, edited)
    assert (edited.run_sync(cursor=status.cursor)[0].state, sqlite.column()) == ("done", left)


@logic
def test_an_edit_before_any_row_was_scanned_needs_no_reset(db, migrations):
    db.items(4, rank=abs)
    migrations.define("m", "items", where=db.where_at_least("rank", 0))(lambda ctx, row: 1 / 0)
    failure(migrations)
    assert counting(db.url).run_sync()[0].changed == 4


def packed(*parts):
    return base64.urlsafe_b64encode(zlib.compress(json.dumps(parts).encode())).decode()


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({0: 4}, "newer release"),
        ({0: 1}, "another table"),
        ({0: 0}, "not a cursor"),
        ({0: "2"}, "not a cursor"),
        ({2: -1}, "not a cursor"),
        ({2: 1}, "other ranges"),
        ({3: []}, "not a cursor"),
        ({3: [[1]]}, "not a cursor"),
    ],
)
def test_every_part_of_a_cursor_is_checked(sqlite, change, why):
    sqlite.items(4)
    migrations = counting(sqlite.url)
    (status,) = migrations.run_sync(fixed_batch_size=2, **stop_after(1))
    parts = json.loads(zlib.decompress(base64.urlsafe_b64decode(status.cursor + "==")))
    with pytest.raises(SetupError, match=why):
        migrations.run_sync(cursor=packed(*(dict(enumerate(parts)) | change).values()))
    assert migrations.status_sync() == [status]


def after_the_first_batch(db, statement):
    return {"fixed_batch_size": 2, "on_batch": lambda s: s.batches == 1 and db.sql(statement)}


def test_a_column_that_is_widened_during_the_run(postgres):
    postgres.items(4)
    postgres.sql("ALTER TABLE items ADD share real")
    migrations = Migrations(postgres.url)
    migrations.define("m", "items")(lambda ctx, row: {"share": 0.1234567890123})
    widen = "ALTER TABLE items ALTER share TYPE double precision"
    migrations.run_sync(**after_the_first_batch(postgres, widen))
    assert postgres.column("share")[2:] == [0.1234567890123] * 2


def test_a_run_goes_on_when_an_unrelated_column_is_dropped(sql_db):
    sql_db.items(6, spare=abs)
    drop = after_the_first_batch(sql_db, "ALTER TABLE items DROP COLUMN spare")
    assert counting(sql_db.url).run_sync(**drop)[0].processed == 6
    assert sql_db.column() == [1] * 6


def test_a_table_that_is_altered_while_it_is_being_described(postgres, monkeypatch):
    postgres.items(4)
    describe, calls = PostgresStore._describe, itertools.count()

    def overtaken(store, name):
        described = describe(store, name)
        if not (call := next(calls)) % 2:
            postgres.sql(f"ALTER TABLE items ADD spare_{call} int")
        return described

    monkeypatch.setattr(PostgresStore, "_describe", overtaken)
    added = after_the_first_batch(postgres, "ALTER TABLE items ADD spare int")
    assert counting(postgres.url).run_sync(**added)[0].state == "done"
    assert (postgres.column(), next(calls)) == ([1] * 4, 4)


@pytest.mark.parametrize("replacement", [None, "-rank"])
def test_a_run_stops_when_its_index_changes(sql_db, replacement):
    sql_db.items(6, rank=abs)
    sql_db.index("items", "by_rank", "rank")
    migrations = Migrations(sql_db.url)
    migrations.define("m", "items", ranges=Range("by_rank"))(increment)

    def replace_the_index(status):
        sql_db.drop_index("items", "by_rank")
        if replacement:
            sql_db.index("items", "by_rank", replacement)

    failure(migrations, match="during the run", fixed_batch_size=2, on_batch=replace_the_index)
    assert sql_db.column() == [1, 1, 0, 0, 0, 0]


@logic
def test_the_gate_passes_only_what_is_done(db):
    db.items(4)
    migrations, bare = counting(db.url), Migrations(db.url)
    with pytest.raises(MigrationIncompleteError, match="knows of no migration"):
        bare.require_done_sync()
    with pytest.raises(MigrationIncompleteError, match="m is not started"):
        bare.require_done_sync("m")
    assert db.tables() == {"items"}
    migrations.run_sync(fixed_batch_size=2, **stop_after(1))
    with pytest.raises(MigrationIncompleteError, match="m is cancelled") as caught:
        bare.require_done_sync()
    assert [status.processed for status in caught.value.statuses] == [2]
    migrations.run_sync()
    assert [status.state for status in bare.require_done_sync()] == ["done"]
    migrations.define("later", "items")(increment)
    with pytest.raises(MigrationIncompleteError, match="later is not started"):
        migrations.require_done_sync()
    assert db.column() == [1] * 4
