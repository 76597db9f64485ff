"""What an undo does on every store."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from carpool.migrations import (
    DELETE,
    Change,
    ChangeCount,
    Limits,
    MigrationFailedError,
    MigrationIncompleteError,
    Migrations,
    Range,
    SetupError,
)
from carpool.migrations._engine.undo import UndoRunner
from carpool.migrations._kinds.undo.log import UndoLog
from tests.migrations.helpers import (
    AMPLE,
    failure,
    increment,
    losing_commits,
    stop_after,
    unhurried,
)


def reversible(db, function=increment, **options):
    migrations = unhurried(db.url)
    migrations.define("m", "items", reversible=True, **options)(function)
    return migrations


def left_by(migrations, **options):
    with pytest.raises(MigrationIncompleteError, match="could not restore"):
        migrations.undo_sync("m", **options)
    return {row.key: row.error for row in migrations.skipped_sync("m")}


def test_a_canary_is_seen_taken_back_and_run_again(db):
    db.items(30, label=str)
    before, migrations = db.rows("items"), reversible(db)
    (status,) = migrations.run_sync(max_rows=12, fixed_batch_size=5, check=False)
    assert status.undoable == 12
    changes = migrations.diff_sync("m", limit=3, offset=4)
    assert changes == [Change("patch", "items", key, {"n": 1}) for key in (5, 6, 7)]
    assert changes[0].before == {"n": 0}
    assert migrations.diff_counts_sync("m") == [
        ChangeCount("items", "patch", None, 12),
        ChangeCount("items", "patch", "n", 12),
    ]
    status = Migrations(db.url).undo_sync("m")
    assert (status.state, status.undoable, db.rows("items")) == ("not_started", 0, before)
    assert Migrations(db.url).undo_sync("m").state == "not_started"
    migrations.run_sync()
    assert db.column() == [1] * 30


@pytest.mark.parametrize("kind", ["update", "delete", "define_bulk", "external", "columns"])
def test_each_kind_is_taken_back(db, kind):
    db.items(300, label=str)
    before, migrations = db.rows("items"), unhurried(db.url)
    if kind == "update":
        migrations.update("m", "items", set=db.set_increment("n"), reversible=True)
    elif kind == "delete":
        migrations.delete("m", "items", where=db.where_at_least("n", 0), reversible=True)
    elif kind == "define_bulk":
        mixed = lambda ctx, rows: [DELETE if r[db.key] % 2 else {"label": None} for r in rows]  # noqa: E731
        migrations.define_bulk("m", "items", reversible=True)(mixed)
    else:
        options = {"external": True} if kind == "external" else {"columns": ["n"]}
        migrations.define("m", "items", reversible=True, **options)(lambda ctx, row: {"label": "x"})
    assert migrations.run_sync(fixed_batch_size=280)[0].undoable == 300
    assert db.rows("items") != before
    migrations.undo_sync("m", fixed_batch_size=70)
    assert db.rows("items") == before


@pytest.mark.parametrize("parallelize", [False, True])
def test_the_writes_of_ctx_are_taken_back_newest_first(db, parallelize):
    db.items(12)
    db.items(12, "others")
    before = db.rows("items"), db.rows("others")

    async def everything(ctx, row):
        key = row[db.key]
        await ctx.insert("others", {db.key: 100 + key, "n": 1})
        await ctx.patch("others", 100 + key, {"n": 2})
        await ctx.upsert("others", {db.key: 200 + key % 2, "n": key})
        await ctx.upsert("others", {db.key: key, "n": 3})
        await ctx.delete("others", key)
        await ctx.delete("others", 999)
        await ctx.patch("items", key, {"n": 7})
        return {"n": 8}

    migrations = reversible(db, everything, parallelize=parallelize)
    migrations.run_sync(fixed_batch_size=5)
    migrations.undo_sync("m", fixed_batch_size=7)
    assert (db.rows("items"), db.rows("others")) == before


def test_the_application_is_never_overwritten(db):
    db.items(6, other=lambda key: 0)
    migrations = reversible(db, lambda ctx, row: DELETE if row[db.key] > 4 else row | {"n": 1})
    migrations.run_sync()
    db.add("items", "other", 5, **{db.key: 1})
    db.add("items", "n", 5, **{db.key: 2})
    db.insert("items", [{db.key: 5, "n": 9, "other": 9}])
    left = left_by(migrations)
    assert (left.keys(), db.column()) == ({2, 5}, [0, 6, 0, 0, 9, 0])
    assert "changed since" in left[2] and "given its key" in left[5]
    assert db.column("other")[0] == 5
    (status,) = migrations.status_sync("m")
    assert (status.state, status.undoable, status.skipped) == ("undoing", 2, 2)
    assert {change.key for change in migrations.diff_sync("m")} == {2, 5}
    with pytest.raises(SetupError, match="being undone"):
        migrations.run_sync()
    with pytest.raises(MigrationIncompleteError, match="undoing"):
        migrations.require_done_sync()
    db.add("items", "n", -5, **{db.key: 2})
    assert left_by(migrations).keys() == {5}
    assert migrations.undo_sync("m", accept_skipped=True).state == "not_started"
    assert db.column() == [0, 0, 0, 0, 9, 0]
    assert migrations.diff_sync("m") == []


def test_an_earlier_change_stays_with_a_later_one(db):
    db.items(2)

    async def twice(ctx, row):
        await ctx.patch("items", row[db.key], {"n": 1})
        return {"n": 2}

    migrations = reversible(db, twice)
    migrations.run_sync()
    db.add("items", "n", -1, **{db.key: 1})
    assert left_by(migrations, fixed_batch_size=1).keys() == {1}
    assert db.column() == [1, 0]


def test_a_row_that_the_database_refuses_is_left_alone(db):
    db.items(9, code=lambda key: key)
    db.index("items", "by_code", "code", unique=True)
    migrations = reversible(db, lambda ctx, row: {"code": row["code"] + 100})
    migrations.run_sync()
    db.insert("items", [{db.key: 10, "n": 0, "code": 4}])
    assert left_by(migrations).keys() == {4}
    assert db.column("code") == [1, 2, 3, 104, 5, 6, 7, 8, 9, 4]


def test_values_go_back_along_a_unique_index(db):
    db.items(9, code=lambda key: key)
    db.index("items", "by_code", "code", unique=True)
    migrations = reversible(db, lambda ctx, row: {"code": row["code"] - 1})
    migrations.run_sync()
    migrations.undo_sync("m")
    assert db.column("code") == list(range(1, 10))


@pytest.mark.parametrize("paused", [False, True])
def test_a_pause_or_a_resume_that_comes_as_an_undo_ends(postgres, monkeypatch, paused):
    postgres.items(3)
    migrations = reversible(postgres)
    migrations.run_sync()

    async def raced(runner, stored, *ending, note_end=UndoRunner._note_end):
        postgres.sql(f"UPDATE carpool_controls SET paused = {int(paused)}")
        earlier = replace(stored, controls=stored.controls | {"paused": int(not paused)})
        return await note_end(runner, earlier, *ending)

    monkeypatch.setattr(UndoRunner, "_note_end", raced)
    migrations.undo_sync("m")
    assert migrations.status_sync("m")[0].state == ("paused" if paused else "not_started")


def test_an_undo_stops_resumes_and_pauses(db):
    db.items(20)
    migrations = reversible(db)
    migrations.run_sync()
    status = migrations.undo_sync("m", max_rows=3, check=False)
    assert (status.state, status.stopped_by, status.undoable) == ("undoing", "max_rows", 17)
    assert db.column() == [1] * 17 + [0] * 3
    status = migrations.undo_sync("m", fixed_batch_size=4, **stop_after(2))
    assert (status.changed, status.undoable, status.total) == (7, 13, 20)
    assert migrations.pause_sync("m").waiting_for == "resume"
    assert migrations.undo_sync("m", max_time=0.3, check=False).undoable == 13
    migrations.resume_sync("m")
    migrations.undo_sync("m", max_rows=13)
    assert db.column() == [0] * 20


def test_a_frozen_undo_that_a_rival_has_finished_does_not_fail(mysql, monkeypatch):
    mysql.items(3)
    migrations, records = reversible(mysql), UndoLog.records
    migrations.run_sync()

    def take_over():
        while mysql.rows("carpool_migrations"):
            mysql.sql("UPDATE carpool_migrations SET lease_expires = 0")
            unhurried(mysql.url).undo_sync("m", check=False)

    async def freezing(*arguments, **options):
        monkeypatch.setattr(UndoLog, "records", records)
        async for record in records(*arguments, **options):
            with ThreadPoolExecutor() as rival:
                rival.submit(take_over).result()
            yield record

    monkeypatch.setattr(UndoLog, "records", freezing)
    assert migrations.undo_sync("m").state == "not_started"
    assert mysql.column() == [0] * 3


@pytest.mark.parametrize("landed", [False, True])
def test_each_change_is_kept_and_undone_once_when_commits_are_lost(server_db, monkeypatch, landed):
    server_db.items(12)
    migrations = reversible(server_db)
    losing_commits(server_db, monkeypatch, landed=landed)
    assert migrations.run_sync(fixed_batch_size=3)[0].undoable == 12
    assert migrations.undo_sync("m", fixed_batch_size=3).state == "not_started"
    assert server_db.column() == [0] * 12


def test_skipped_rows_second_visits_and_a_failure_leave_a_true_record(db):
    db.items(12, place=lambda key: key)
    db.index("items", "by_place", "place")
    before, bad = db.rows("items"), {3, 11}

    def wander(ctx, row):
        if row[db.key] in bad:
            raise (KeyError if row[db.key] == 3 else OSError)("no")
        return {"n": 1, "place": row["place"] + 1 if row["place"] < 4 else row["place"]}

    options = {"ranges": Range("by_place"), "idempotent": True, "skip_on": KeyError}
    migrations = reversible(db, wander, verify=db.where_at_least("n", 1), **options)
    failure(migrations, fixed_batch_size=2)
    bad.remove(3)
    failure(migrations, fixed_batch_size=2)
    migrations.undo_sync("m")
    assert db.rows("items") == before


def test_shards_are_taken_back_together(postgres):
    postgres.items(60)
    migrations = reversible(postgres)
    assert migrations.run_sync(shards=2, fixed_batch_size=7)[0].undoable == 60
    migrations.undo_sync("m")
    assert postgres.column() == [0] * 60


def test_old_values_are_kept_until_they_are_finalized(db):
    db.items(70)
    migrations = reversible(db)
    migrations.run_sync(fixed_batch_size=1)
    for losing in lambda: migrations.forget_sync("m"), lambda: migrations.run_sync("m", reset=True):
        with pytest.raises(SetupError, match="finalize"):
            losing()
    assert migrations.run_sync("m", reset=True, dry_run=True)[0].preview
    status = migrations.finalize_sync("m")
    assert (status.state, status.undoable, db.rows("carpool_undo")) == ("done", 0, [])
    with pytest.raises(SetupError, match="finalized"):
        migrations.undo_sync("m")
    migrations.run_sync("m", reset=True)
    migrations.undo_sync("m")
    assert db.column() == [1] * 70


@pytest.mark.parametrize("first", [False, True])
def test_reversible_cannot_change_half_way(sqlite, first):
    sqlite.items(4)
    one, other = unhurried(sqlite.url), unhurried(sqlite.url)
    one.define("m", "items", reversible=first)(increment)
    other.define("m", "items", reversible=not first)(increment)
    (status,) = one.run_sync(max_rows=2, check=False)
    for options in {}, {"cursor": status.cursor}:
        with pytest.raises(SetupError, match="reversible=True"):
            other.run_sync("m", **options)
    assert sqlite.column() == [1, 1, 0, 0]


def test_an_undo_that_is_given_up_needs_a_reset(sqlite):
    sqlite.items(4)
    migrations = reversible(sqlite)
    migrations.run_sync()
    migrations.undo_sync("m", max_rows=2, check=False)
    assert migrations.finalize_sync("m").state == "undoing"
    with pytest.raises(SetupError, match="given up"):
        migrations.run_sync()
    assert migrations.run_sync("m", reset=True)[0].state == "done"


@pytest.mark.parametrize("method", ["execute", "query"])
@pytest.mark.parametrize("dry_run", [False, True])
def test_a_statement_of_the_users_own_is_refused(sqlite, method, dry_run):
    sqlite.items(2)

    async def own(ctx, row):
        await getattr(ctx, method)("UPDATE items SET n = 5")

    failure(reversible(sqlite, own, skip_on=Exception), dry_run=dry_run, match="reversible=True")
    assert sqlite.column() == [0, 0]


def test_a_dry_run_keeps_nothing(sqlite):
    sqlite.items(3)
    migrations = reversible(sqlite)
    migrations.run_sync(max_rows=1, check=False)
    migrations.run_sync(dry_run="all")
    assert migrations.status_sync("m")[0].undoable == 1


def test_large_rows_shrink_the_batches_of_a_purge(db):
    db.items(24, text=lambda key: "x" * 20_000)
    before = db.rows("items")
    migrations = unhurried(db.url, limits=Limits(bytes_read=100_000, time=AMPLE))
    migrations.delete("m", "items", where=db.where_at_least("n", 0), reversible=True)
    assert migrations.run_sync()[0].batches >= 5
    migrations.undo_sync("m")
    assert db.rows("items") == before


def test_a_dropped_column_stops_the_undo_and_loses_nothing(sql_db):
    sql_db.items(3)
    migrations = reversible(sql_db)
    migrations.run_sync()
    sql_db.sql("ALTER TABLE items RENAME COLUMN n TO m")
    with pytest.raises(MigrationFailedError, match=r"undo of m .* no longer has the column 'n'"):
        migrations.undo_sync("m")
    sql_db.sql("ALTER TABLE items RENAME COLUMN m TO n")
    migrations.undo_sync("m")
    assert sql_db.column() == [0, 0, 0]
