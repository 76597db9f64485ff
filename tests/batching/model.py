"""A slow and obvious account of which batches leave, and when."""

import dataclasses
import math
import statistics
from typing import NamedTuple


class Item(NamedTuple):
    serial: int
    key: int
    partition: int
    weight: int


@dataclasses.dataclass(eq=False)
class Batch:
    partition: int
    deadline: int
    slots: dict = dataclasses.field(default_factory=dict)  # item -> the callers that want it


class Model:
    def __init__(self, max_size, max_wait, keyed, max_weight, padded, max_concurrency):
        self.max_size, self.max_wait, self.keyed = max_size, max_wait, keyed
        self.max_weight = max_weight or math.inf
        self.places = max_concurrency or math.inf
        self.padded, self.now = padded, 0
        self.waiting, self.due, self.sent = [], [], []
        self.callers = {}  # the first item of a batch that was sent -> that batch's callers
        self.superseded = set()
        # For the automatic wait: the first item of the last batch to leave, while that runs.
        self.leader, self.started, self.durations = None, {}, []

    def wait(self):
        if self.max_wait != "auto":
            return self.max_wait
        if self.leader is None:
            return 0
        return max(statistics.median_low(self.durations[-8:] or [50]), 1)

    def weigh(self, weights):
        return max(weights) * len(weights) if self.padded else sum(weights)

    def load(self, item, caller, is_write=False):
        batches = [batch for batch in self.waiting if batch.partition == item.partition]
        for batch in batches if self.keyed else []:
            for other, callers in batch.slots.items():
                if other.key == item.key and other not in self.superseded:
                    if not is_write:
                        return callers.add(caller)
                    self.superseded.add(other)  # No two items are equal.
        if batches and not self._fits(batches[-1], item.weight):
            self._make_due(batches.pop())
            batches = []
        if not batches:
            batches = [Batch(item.partition, self.now + self.wait())]
            self.waiting += batches
        batch = batches[-1]
        batch.slots[item] = {caller}
        weight = self.weigh([each.weight for each in batch.slots])
        if weight >= self.max_weight or not self._fits(batch, 0):
            self._make_due(batch)
        self._send()

    def give_up(self, caller):
        for batch in self.waiting:
            batch.slots = {
                item: rest for item, was in batch.slots.items() if (rest := was - {caller})
            }
        self.waiting = [batch for batch in self.waiting if batch.slots]
        self.due = [batch for batch in self.due if batch.slots]

    def advance(self, milliseconds):
        self.now += milliseconds
        self.flush(self.now)

    def flush(self, until=math.inf):
        for batch in self.waiting:
            if batch.deadline <= until:
                self._make_due(batch)
        self._send()

    def finish(self, items):
        self.places += 1
        self.durations.append(self.now - self.started.get(items[0], 0))
        if self.max_wait == "auto" and self.leader == items[0]:
            self.leader = None
            for batch in self.waiting:
                batch.deadline = self.now
        self._send()

    def _fits(self, batch, weight):
        weights = [weight, *(each.weight for each in batch.slots)]
        return len(weights) <= self.max_size and self.weigh(weights) <= self.max_weight

    def _make_due(self, batch):
        if batch not in self.due:
            self.due.append(batch)

    def _send(self):
        while self.due and self.places:
            self.places -= 1
            self.waiting.remove(batch := self.due.pop(0))
            self.sent.append(list(batch.slots))
            self.leader = self.sent[-1][0]
            self.started[self.leader] = self.now
            self.callers[self.sent[-1][0]] = set().union(*batch.slots.values())
