"""VACUUM gives new rowids to the rows of a table that has no key."""

import pytest

from carpool.migrations import SetupError
from tests.migrations.helpers import counting, failure, stop_after


def with_gaps(db, key=""):
    db.sql(f"CREATE TABLE items (id TEXT {key}, n INTEGER)")
    db.insert("items", [{"id": f"{at:02}", "n": 0} for at in range(60)])
    db.sql("DELETE FROM items WHERE id % 2")
    return counting(db.url)


def test_each_vacuum_between_runs_is_refused(sqlite):
    migrations = with_gaps(sqlite)
    for _ in range(2):
        migrations.run_sync("m", fixed_batch_size=10, reset=True, **stop_after(1))
        before = sqlite.column()
        sqlite.sql("VACUUM")
        with pytest.raises(SetupError, match="VACUUM"):
            migrations.run_sync()
        assert sqlite.column() == before


def test_a_vacuum_during_a_run_fails_it(sqlite):
    def vacuum(status):
        if status.batches == 1:
            sqlite.sql("VACUUM")

    failure(with_gaps(sqlite), fixed_batch_size=10, on_batch=vacuum, match="VACUUM")
    assert sqlite.column() == [1] * 10 + [0] * 20


@pytest.mark.parametrize(
    ("key", "statement"), [("", "CREATE TABLE other (a)"), ("PRIMARY KEY", "VACUUM")]
)
def test_what_moves_no_position_is_let_be(sqlite, key, statement):
    migrations = with_gaps(sqlite, key)
    migrations.run_sync(fixed_batch_size=10, **stop_after(1))
    sqlite.sql(statement)
    migrations.run_sync()
    assert sqlite.column() == [1] * 30
