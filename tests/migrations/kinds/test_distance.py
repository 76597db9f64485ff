"""A batch's round trips hold its locks at any size, so they are no reason to shrink it."""

from benches.distance import delayed
from carpool.migrations._kinds.scan import kind
from tests.migrations.helpers import counting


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
