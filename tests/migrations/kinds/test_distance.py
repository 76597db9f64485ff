"""A batch's round trips hold its locks at any size, so they are no reason to shrink it."""

import pytest

from benches.distance import delayed
from carpool.migrations._kinds.scan import kind
from tests.migrations.helpers import counting, increment, unhurried


def test_the_allowance_counts_real_round_trips(postgres, monkeypatch):
    async def noted(store, measure=kind.lock_allowance):
        allowances.append(await measure(store))
        return allowances[-1]

    allowances = []
    monkeypatch.setattr(kind, "lock_allowance", noted)
    postgres.items(3)
    with delayed(postgres.url, 0.01) as url:
        counting(url).run_sync()
    # The proxy's delay is a lower bound, however busy the machine is.
    assert min(allowances) > 0.05


@pytest.mark.parametrize("undoing", [False, True])
def test_a_batch_that_is_quicker_than_its_allowance_has_no_lock_time(sqlite, monkeypatch, undoing):
    """As when the round trips were measured at a busy moment."""

    async def slow(store):
        return 60

    monkeypatch.setattr(kind, "_round_trip", slow)
    sqlite.items(30)
    migrations = unhurried(sqlite.url)
    migrations.define("m", "items", reversible=True)(increment)
    migrations.run_sync()
    if undoing:
        migrations.undo_sync("m", max_rows=10, check=False)
    assert set(migrations.history_sync("m")["lock_time"]) == {0}
    migrations.undo_sync("m")
    assert sqlite.column() == [0] * 30
