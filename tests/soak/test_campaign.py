"""A short, seeded campaign. `make soak` runs a long one."""

import itertools

import pytest

from tests.soak import faults, sabotage
from tests.soak.campaign import Tally, rounds
from tests.soak.scenario import KINDS, Scenario
from tests.soak.stores import STORES

pytestmark = [pytest.mark.posix, pytest.mark.timeout(900)]


@pytest.mark.parametrize("name", STORES)
def test_each_row_is_changed_once_and_each_live_write_is_kept(name):
    kinds = list(dict.fromkeys(KINDS))
    with STORES[name]() as store:
        tally = sum(itertools.islice(rounds(store, name, 24, kinds=kinds), len(kinds)), Tally())
    assert tally.findings == []
    assert tally.faults and tally.live_writes and tally.undos


@pytest.mark.parametrize("name", ["sqlite", "postgres"])
@pytest.mark.parametrize(
    ("broken", "fault"),
    [(sabotage.token_check_off, "freeze"), (sabotage.checkpoint_after_commit, "kill -9")],
)
def test_the_checker_catches_a_broken_runner(name, broken, fault, monkeypatch):
    # Mostly the fault that it cannot stand, so that a round or two is enough.
    monkeypatch.setitem(faults.ON_EVERY_STORE, fault, (faults.ON_EVERY_STORE[fault][0], 300))
    # With no bad row: each run tries those again first, and would seldom live to get past them.
    monkeypatch.setattr(
        Scenario, "pick", lambda _, kind, rows, **__: Scenario(kind=kind, rows=rows)
    )
    with STORES[name]() as store:
        tallies = itertools.islice(rounds(store, 1, 24, broken, kinds=["rows"]), 100)
        findings = (finding for tally in tallies for finding in tally.findings)
        assert any("was changed 2 times" in finding for finding in findings)
