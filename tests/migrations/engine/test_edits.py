"""`done` is about the definition as it is now."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carpool.migrations import MigrationIncompleteError, Range, SetupError
from carpool.migrations._model.edits import differs
from tests.migrations import dumps
from tests.migrations.helpers import increment, logic, stop_after, unhurried


def defined(db, function=increment, table="items", name="m", **options):
    migrations = unhurried(db.url)
    migrations.define(name, table, **options)(function)
    return migrations


def assert_refused(migrations, match):
    for attempt in migrations.run_sync, migrations.require_done_sync:
        with pytest.raises(SetupError, match=rf"(?s){match}.*reset.*accept_edit"):
            attempt()


@logic
def test_a_trial_does_not_pass_for_the_whole_table(db):
    db.items(6, rank=abs)
    trial = defined(db, where=db.where_at_least("rank", 5))
    before = trial.run_sync()
    whole = defined(db)
    assert_refused(whole, "ran with where=.*5.*now has where=None")
    with pytest.raises(SetupError, match="needs the names"):
        whole.run_sync(accept_edit=True)
    whole.run_sync("m", accept_edit=True, dry_run=True)
    assert_refused(whole, "where")
    assert whole.run_sync("m", accept_edit=True) == before
    assert whole.run_sync() == whole.require_done_sync() == before
    assert db.column() == [0] * 4 + [1] * 2
    assert_refused(trial, "where")


EDITS = {
    "set": lambda m: m.update("m", "items", set="n = 2", where="id > 1"),
    "delete": lambda m: m.delete("m", "items", where="id > 1"),
    "define": lambda m: m.define("m", "items", where="id > 1")(increment),
    "ranges": lambda m: m.update(
        "m", "items", set="n = 1", where="id > 1", ranges=Range("gone"), idempotent=True
    ),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("dropped", [False, True])
def test_each_edit_of_a_finished_migration(sqlite, edit, dropped):
    sqlite.items(2)
    first, edited = unhurried(sqlite.url), unhurried(sqlite.url)
    first.update("m", "items", set="n = 1", where="id > 1")
    first.run_sync()
    if dropped:
        sqlite.sql("DROP TABLE items")
    EDITS[edit](edited)
    assert_refused(edited, edit)
    edited.run_sync("m", accept_edit=True)
    assert [status.changed for status in edited.require_done_sync()] == [1]


def test_an_edit_that_is_accepted_half_way_keeps_the_counts(sqlite):
    sqlite.items(6)
    defined(sqlite, where="id > 1").run_sync(fixed_batch_size=3, **stop_after(1))
    (status,) = defined(sqlite, where="id > 4").run_sync("m", accept_edit=True)
    assert (status.processed, sqlite.column()) == (6, [0, 1, 1, 0, 1, 1])


def test_other_ranges_cannot_be_accepted_half_way(sqlite):
    sqlite.items(6, rank=abs)
    sqlite.index("items", "by_rank", "rank")
    defined(sqlite).run_sync(fixed_batch_size=3, **stop_after(1))
    with pytest.raises(SetupError, match="does not apply"):
        defined(sqlite, ranges=Range("by_rank")).run_sync("m", accept_edit=True)


def test_the_difference_in_a_long_clause_is_shown(sqlite):
    sqlite.items(1)
    padding = " AND n < 100" * 50
    defined(sqlite, where=f"1{padding} AND id < 77{padding}").run_sync()
    assert_refused(defined(sqlite, where=f"1{padding} AND id < 88{padding}"), "id < 77.*id < 88")


def test_spacing_is_no_edit(sqlite):
    sqlite.items(4)
    defined(sqlite, where="id<=3", verify="n>0").run_sync(fixed_batch_size=2, **stop_after(1))
    done = defined(sqlite, where="id <= 3\n", verify="n > 0").run_sync()
    assert defined(sqlite, where="\tid\r\n  <=3", verify=" n >0").require_done_sync() == done


@given(st.lists(st.sampled_from(["", " ", "\n", "\t  ", "\r\n"]), min_size=13, max_size=13))
def test_spacing_between_any_two_tokens(gaps):
    tokens = ["(", '"a b"', "<=", "'it''s  so'", ")", "=", "f", "(", "$$ x $$", "#>>", "1", ")", ""]
    assert not differs("".join(map(str.__add__, tokens, gaps)), " ".join(tokens))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a = 'x y'", "a = 'x  y'"),
        ("a = 'x''y'", "a = 'x' 'y'"),
        (r"a = 'x\' y'", r"a = 'x\'  y'"),
        ('"a b" = 1', '"a  b" = 1'),
        ("a = $t$ x $t$", "a = $t$x$t$"),
        ("a -- b\nAND c", "a -- b AND c"),
        ("a - -1", "a --1"),
        ("/* it's */ a = ' '", "/* it's */ a = ''"),
        ("NOT a", "NOTa"),
        ({"a": 1}, {"a": True}),
    ],
)
def test_what_only_looks_like_spacing(old, new):
    assert differs(old, new)


@logic
def test_a_verify_that_comes_after_rows_have_left_the_where(db):
    db.items(4, rank=lambda key: 1)
    options = {"function": lambda ctx, row: {"rank": 0}, "where": db.where_at_least("rank", 1)}
    defined(db, **options).run_sync()
    checked = defined(db, verify=db.where_at_least("n", 1), **options)
    assert_refused(checked, "now has verify=")
    db.add("items", "rank", **{db.key: 2})
    assert checked.run_sync("m", accept_edit=True, check=False)[0].state == "partial"
    assert [row.key for row in checked.skipped_sync("m")] == [2]


def test_a_verify_is_checked_on_a_table_that_was_renamed(sqlite):
    sqlite.items(3)
    defined(sqlite).run_sync()
    sqlite.sql("ALTER TABLE items RENAME TO things")
    sqlite.add("things", "n", -1, id=2)
    (status,) = defined(sqlite, table="things", verify="n = 1").run_sync(check=False)
    assert (status.state, status.processed, status.skipped) == ("partial", 3, 1)
    assert sqlite.column(table="things") == [1, 0, 1]


@pytest.mark.parametrize("name", ["sharded", "collated", "finished"])
def test_a_verify_is_checked_on_a_migration_of_format_1(postgres, name):
    dumps.restore(postgres, "postgres", Path(__file__).parents[1] / "format_1")
    postgres.add(name, "n", -5, id=3)
    ranges = Range("by_label") if name == "collated" else None
    migrations = defined(postgres, table=name, name=name, ranges=ranges, verify="n = 1")
    assert migrations.run_sync(check=False)[0].state == "partial"
    assert [row.key for row in migrations.skipped_sync(name)] == [3]


def test_a_verify_that_an_upgrade_recorded_but_never_checked(sqlite):
    sqlite.items(2)
    defined(sqlite).run_sync()
    plan = json.loads(sqlite.rows("carpool_migrations")[0]["plan"]) | {"verify": "n = 2"}
    sqlite.sql("UPDATE carpool_migrations SET plan = ?", [json.dumps(plan)])
    assert defined(sqlite, verify="n = 2").run_sync(check=False)[0].skipped == 2


def picky(*bad):
    return lambda ctx, row: {"n": row["n"] + 1 // (row.get("id", row.get("_id")) not in bad)}


@pytest.mark.parametrize("half_way", [False, True])
def test_a_skipped_row_that_changes_its_key_is_still_verified(sqlite, half_way):
    sqlite.items(6)
    migrations = defined(sqlite, picky(2), skip_on=ZeroDivisionError, verify="n = 1")
    migrations.run_sync(fixed_batch_size=3, **stop_after(3 if half_way else 9))
    sqlite.sql("UPDATE items SET id = 0 WHERE id = 2")
    assert migrations.run_sync(check=False)[0].state == "partial"
    assert [row.key for row in migrations.skipped_sync("m")] == [0]


@logic
def test_accepted_rows_are_left_alone_when_verify_is_added(db):
    db.items(4)
    skipping = defined(db, picky(2), skip_on=ZeroDivisionError)
    skipping.run_sync(check=False)
    skipping.run_sync(accept_skipped=True)
    db.add("items", "n", **{db.key: 2})
    db.add("items", "n", -1, **{db.key: 4})
    checked = defined(db, verify=db.where_at_least("n", 1))
    assert checked.run_sync(dry_run=True)[0].preview == []
    with pytest.raises(MigrationIncompleteError, match="has 1 row "):
        checked.run_sync()
    db.add("items", "n", **{db.key: 4})
    assert (checked.run_sync()[0].skipped, db.column()) == (1, [1] * 4)


def test_only_rows_that_were_listed_before_are_accepted(sqlite):
    sqlite.items(6)
    migrations = defined(sqlite, picky(1, 5), skip_on=ZeroDivisionError)
    migrations.define("later", "items", skip_on=ZeroDivisionError)(picky(3))
    migrations.run_sync(fixed_batch_size=3, **stop_after(1))
    for states in ["partial", "not_started"], ["done", "partial"], ["done", "done"]:
        statuses = migrations.run_sync(accept_skipped=True, check=False)
        assert [status.state for status in statuses] == states


def test_an_empty_table_needs_no_key_to_be_marked_done(sql_db):
    sql_db.sql("CREATE TABLE items (n int)")
    migrations = defined(sql_db, where="n > 0", verify="n > 1")
    assert migrations.mark_done_if_empty_sync("m").state == "done"
    sql_db.sql("INSERT INTO items VALUES (1)")
    assert migrations.run_sync() == migrations.require_done_sync()


def test_a_table_with_rows_and_no_key_is_not(postgres):
    postgres.sql("CREATE TABLE items (n int); INSERT INTO items VALUES (1)")
    with pytest.raises(SetupError, match="key"):
        defined(postgres).mark_done_if_empty_sync("m")
    assert postgres.tables() == {"items"}
