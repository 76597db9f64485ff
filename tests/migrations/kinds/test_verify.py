"""`verify`: a second pass finds the rows that the first one missed."""

import pytest

from carpool.migrations import Migrations, Range
from tests.migrations.helpers import increment, logic, stop_after

every_kind = pytest.mark.parametrize("kind", ["define", "external", "update"])


def fill(db, migrations, kind, seen=None, **options):
    """A migration that adds 1 to `n`, which must then be at least 1."""
    options["verify"] = db.where_at_least("n", 1)
    if kind == "update":
        migrations.update("m", "items", set=db.set_increment("n"), **options)
        return

    @migrations.define("m", "items", external=kind == "external", **options)
    def add_one(ctx, row):
        if seen is not None:
            seen.append(row[db.key])
        return {"n": row["n"] + 1}


def old_code(db):
    """Arguments for `run`: after the first batch, row 2 is set back and row 99 is inserted."""

    def on_batch(status):
        if status.batches == 1:
            db.add("items", "n", -1, **{db.key: 2})
            db.insert("items", [{db.key: 99, "n": 0}])

    return {"on_batch": on_batch, "fixed_batch_size": 4, "check": False}


def missed(migrations):
    return [row.key for row in migrations.skipped_sync("m")]


@every_kind
def test_an_idempotent_migration_handles_the_misses_once_more(db, migrations, kind):
    db.items(10)
    fill(db, migrations, kind, idempotent=True)
    (status,) = migrations.run_sync(**old_code(db))
    assert (status.state, status.processed, status.changed) == ("done", 10, 12)
    assert db.column() == [1] * 11


@logic
@every_kind
def test_any_other_lists_them_and_later_only_checks_them(db, migrations, kind):
    db.items(10)
    fill(db, migrations, kind)
    (status,) = migrations.run_sync(**old_code(db))
    assert (status.state, missed(migrations)) == ("partial", [2, 99])
    assert "verify" in migrations.skipped_sync("m")[0].error

    db.add("items", "n", 1, **{db.key: 99})
    (status,) = migrations.run_sync(check=False)
    assert (status.state, missed(migrations), db.column()[1]) == ("partial", [2], 0)

    db.add("items", "n", 1, **{db.key: 2})
    assert migrations.run_sync()[0].state == "done"
    assert db.column() == [1] * 11


@logic
@every_kind
def test_a_row_that_still_misses_is_handled_again_by_the_next_run(db, migrations, kind):
    db.items(3)
    db.add("items", "n", -3, **{db.key: 2})
    fill(db, migrations, kind, idempotent=True)
    states = [migrations.run_sync(check=False)[0].state for _ in range(3)]
    assert states == ["partial", "partial", "done"]
    assert db.column() == [1, 1, 1]


def test_null_is_a_miss_and_rows_outside_where_are_not(db, migrations):
    db.items(6, tier=lambda key: key, mark=lambda key: None if key % 2 else 1)
    where, verify = db.where_at_least("tier", 3), db.where_at_least("mark", 1)
    migrations.define("m", "items", where=where, verify=verify)(lambda ctx, row: None)
    migrations.run_sync(check=False)
    assert missed(migrations) == [3, 5]


def unfilled(db):
    return {"n": 0} if db.key == "_id" else "n = 0"


@every_kind
@pytest.mark.parametrize("idempotent", [False, True])
def test_a_row_that_its_own_write_takes_out_of_where(db, migrations, kind, idempotent):
    db.items(5, wanted=lambda key: 2 if key in (2, 5) else 1)
    db.add("items", "n", 1, **{db.key: 5})
    verify = {"$expr": {"$gte": ["$n", "$wanted"]}} if db.key == "_id" else "n >= wanted"
    options = {"where": unfilled(db), "verify": verify, "idempotent": idempotent}
    if kind == "update":
        migrations.update("m", "items", set=db.set_increment("n"), **options)
    else:
        migrations.define("m", "items", external=kind == "external", **options)(increment)
    (status,) = migrations.run_sync(check=False)
    assert (status.state, missed(migrations), db.column()) == ("partial", [2], [1] * 5)
    if not idempotent:
        assert migrations.run_sync(check=False)[0].state == "partial"
        db.add("items", "n", 1, **{db.key: 2})
    assert (migrations.run_sync()[0].state, db.column()) == ("done", [1, 2, 1, 1, 1])


@logic
@every_kind
def test_a_row_that_its_own_write_takes_out_of_the_range(db, migrations, kind):
    db.items(3)
    db.add("items", "n", -1, **{db.key: 2})
    db.index("items", "by_n", "n")
    fill(db, migrations, kind, ranges=Range("by_n", lt=0), idempotent=True)
    assert (migrations.run_sync(check=False)[0].state, missed(migrations)) == ("partial", [2])
    assert (migrations.run_sync()[0].state, db.column()) == ("done", [0, 1, 0])


def test_a_miss_that_somebody_else_takes_out_of_where_is_let_go(db, migrations):
    db.items(2)
    options = {"where": unfilled(db), "verify": db.where_at_least("n", 1)}
    migrations.define("m", "items", **options)(lambda ctx, row: None)
    assert (migrations.run_sync(check=False)[0].state, missed(migrations)) == ("partial", [1, 2])
    db.add("items", "n", -1)
    assert migrations.run_sync()[0].state == "done"


def test_the_pass_resumes(db, migrations):
    db.items(12)
    db.add("items", "n", -1)
    fill(db, migrations, "define", seen := [], idempotent=True)
    (status,) = migrations.run_sync(fixed_batch_size=4, **stop_after(4))
    assert (status.state, db.column()) == ("cancelled", [1] * 4 + [0] * 8)
    assert migrations.run_sync()[0].state == "done"
    assert seen == [*range(1, 13)] * 2


@logic
@pytest.mark.parametrize("external", [False, True])
def test_a_skipped_row_keeps_its_error_and_is_verified_once_mended(db, migrations, external):
    db.items(3)
    results, seen = {1: 1, 3: 1}, []
    options = {"skip_on": KeyError, "idempotent": True, "external": external}

    @migrations.define("m", "items", verify=db.where_at_least("n", 1), **options)
    def look_up(ctx, row):
        seen.append(row[db.key])
        return {"n": results[row[db.key]]}

    migrations.run_sync(check=False)
    assert (seen, migrations.skipped_sync("m")[0].error) == ([1, 2, 3], "KeyError: 2")
    results[2] = 0
    migrations.run_sync(check=False)
    assert "verify" in migrations.skipped_sync("m")[0].error
    results[2] = 1
    assert migrations.run_sync()[0].state == "done"


def test_a_misspelt_verify_is_refused_before_any_change(sql_db):
    sql_db.items(3, title=str)
    migrations = Migrations(sql_db.url)
    migrations.update("m", "items", set="n = 1", verify="titel IS NOT NULL")
    with pytest.raises(LookupError, match="Did you mean 'title'"):
        migrations.run_sync()
    assert sql_db.column() == [0] * 3
