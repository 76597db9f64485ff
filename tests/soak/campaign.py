"""Rounds: each migrates a new database to its end under faults, and is then checked."""

import collections
import contextlib
import itertools
import random
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.soak import checker, faults
from tests.soak.crew import Crew, Stalled
from tests.soak.migration import NAME, Definer
from tests.soak.runner import LEASE_SECONDS
from tests.soak.scenario import KINDS, Scenario
from tests.soak.stores import STORES
from tests.soak.writer import Writer


@dataclass
class Tally:
    rounds: int = 0
    undos: int = 0
    live_writes: int = 0
    faults: collections.Counter = field(default_factory=collections.Counter)
    endings: collections.Counter = field(default_factory=collections.Counter)
    findings: list[str] = field(default_factory=list)

    def __add__(self, other):
        return Tally(**{name: value + getattr(other, name) for name, value in vars(self).items()})


class Round:
    def __init__(self, store, db, scenario, seed, folder, sabotage):
        self.store, self._db, self._scenario = store, db, scenario
        self.random = random.Random(seed)
        self._define = Definer(scenario, db, Path(folder, "steps"))
        self.operator = self._define(db.url)
        self.crew = Crew(self._define, store.url_for_runners(db), sabotage)
        self.ddl = collections.deque(store.harmless_ddl(db, scenario))
        self._writer = Writer(store, db, scenario, self.crew, seed)
        self._faults = faults.ON_EVERY_STORE | (faults.ON_SERVERS if store.server else {})
        self._tally = Tally(rounds=1)

    def play(self, first_faults):
        self._scenario.create_tables(self._db)
        with contextlib.closing(self.crew):
            try:
                self._migrate_and_check(first_faults)
                if self._scenario.flaw and not self._tally.findings:
                    self._mend()
                    self._migrate_and_check(first_faults)
                if self._scenario.reversible and not (self._tally.findings or self.crew.complaints):
                    self._undo_and_check(first_faults)
            except Stalled as error:
                self._tally.findings.append(str(error))
        self._tally.findings += self.crew.complaints
        self._tally.endings = self.crew.endings
        self._tally.live_writes = self._writer.acknowledged.total()
        return self._tally

    def _run_under_faults(self, first_faults):
        """False if a runner has complained."""
        crew = self.crew
        with self._writer.writing():
            while not crew.ending and not crew.complaints:
                # Half of the faults strike the recovery from the one before.
                if self.random.random() < 0.5:
                    crew.expect_batch()
                crew.keep_one_running()
                # Early in a batch, or at any time up to its commit.
                time.sleep(self.random.uniform(0, self.random.choice([0.02, 0.06])))
                self._strike(first_faults)
            if crew.complaints:
                return False
            crew.wait_until_gone()
        return True

    def _undo_and_check(self, first_faults):
        self._define.undoing, self.crew.ending, self._tally.undos = True, None, 1
        if not self._run_under_faults(first_faults):
            return
        # A rival may have begun to try the rows that are left again, and so emptied their list.
        self.operator.undo_sync(NAME, check=False)
        left = [(row.error.split("'")[1], row.key) for row in self.operator.skipped_sync(NAME)]
        status = self.operator.undo_sync(NAME, accept_skipped=True)
        found = checker.findings_after_undo(self._scenario, self._db, self._writer, status, left)
        self._tally.findings += found

    def _migrate_and_check(self, first_faults):
        if not self._run_under_faults(first_faults):
            return
        if self._scenario.recurring:  # A rival may have begun another round, and been killed.
            self.operator.run_sync(NAME)
        (status,) = self.operator.status_sync(NAME)
        if (status.state, self.crew.ending) == ("cancelled", "partial"):
            # A rival had begun to try the skipped rows again when a cancel reached it.
            (status,) = self.operator.run_sync(NAME, check=False)
        if status.state == "running":
            # The last runner was killed, or cut off, before it could give its lease back.
            time.sleep(1.1 * LEASE_SECONDS)
            (status,) = self.operator.status_sync(NAME)
        skipped = self.operator.skipped_sync(NAME) if self._scenario.flaw else []
        self._tally.findings += checker.findings(
            self._scenario,
            self._db,
            self._writer,
            status,
            [row.key for row in skipped],
            mended=self._define.mended,
            step_log=self._define.step_log,
        )

    def _strike(self, first_faults):
        if (runner := self.crew.target()) is None:
            return
        weights = [weight for _, weight in self._faults.values()]
        (name,) = first_faults[:1] or self.random.choices(list(self._faults), weights)
        if self._faults[name][0](self, runner):
            self._tally.faults[name] += 1
            del first_faults[:1]

    def _mend(self):
        self._define.mended, self.crew.ending = True, None
        if self._scenario.flaw == "misses":
            self._db.add("items", "mark", bad=1)


def rounds(store, seed, rows, sabotage=None, kinds=KINDS):
    """The tally of one round after another, for ever. Each fault comes once before any repeats.

    The seed decides the scenarios and the order of the faults. Where each lands is up to the clock.
    """
    first_faults = [*faults.ON_EVERY_STORE, *(faults.ON_SERVERS if store.server else ())]
    for number, kind in enumerate(itertools.cycle(kinds)):
        own_seed = f"{seed}/{number}"
        abilities = {"can_shard": bool(store.server), "has_models": store.has_models}
        scenario = Scenario.pick(random.Random(own_seed), kind, rows, **abilities)
        with store.database() as db, tempfile.TemporaryDirectory() as folder:
            tally = Round(store, db, scenario, own_seed, folder, sabotage).play(first_faults)
        tally.findings = [f"seed {own_seed}, {scenario}: {text}" for text in tally.findings[:5]]
        yield tally


def job(store_name, seed, rows, least_faults, seconds, progress):
    """Rounds on a new server, until there have been that many faults or the time is up.

    After each, `progress` holds the tally so far under this job's seed.
    """
    total, deadline = Tally(), time.monotonic() + seconds
    with STORES[store_name]() as store:
        for tally in rounds(store, seed, rows):
            total += tally
            progress[seed] = total
            for finding in tally.findings:
                print(f"{store_name}, {finding}", flush=True)
            if total.faults.total() >= least_faults or time.monotonic() > deadline:
                return total
