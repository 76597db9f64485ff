"""What one process knows of a shared quota, and what it has yet to tell Redis. No I/O."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from carpool.contrib.redis._ledger import SLOTS, Ledger, Rules
from carpool.contrib.redis._script import TICKS
from carpool.resilience import Gate


@dataclass(eq=False)
class Turn:
    """One call's claim to permits."""

    cost: float
    gate: Gate | None = None
    asked_at: float = 0.0  # on the pipeline's clock
    sent_at: float = 0.0  # the same, but after any wait for a connection
    ahead: float = 0.0  # the cost of other workers' waiters that go first
    taken_at: float | None = None
    room: float = 0.0  # how far from full that left a bucket
    is_local: bool = False


class Account:
    """Times are Redis's, in ticks. Its callers hold `lock`."""

    def __init__(self, rules: Rules, share: float | None, clock: Callable[[], float]) -> None:
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self.line: OrderedDict[Turn, None] = OrderedDict()
        self.is_dirty = False
        self._rules, self._given_share, self._clock = rules, share, clock
        self._worker = os.urandom(8).hex()
        self._line_cost = 0.0
        # The last reply, and when it came. While Redis is away the ledger goes on from there.
        self._known: dict[str, Any] = {"at": math.floor(time.time() * TICKS)}
        self._known_at = clock()
        self._ledger = Ledger(rules, self._known)
        self._hold = 0.0
        self._changes: dict[int, list[float]] = {}
        # This process's part of the state's `recent`, and its time.
        self._own, self._own_at = 0.0, 0.0

    def now(self) -> float:
        return float(self._known["at"] + round((self._clock() - self._known_at) * TICKS))

    # The line

    def join(self, turn: Turn) -> None:
        self.line[turn] = None
        self._line_cost += turn.cost

    def leave(self, turn: Turn) -> None:
        if turn in self.line:
            del self.line[turn]
            self._line_cost = self._line_cost - turn.cost if self.line else 0.0
            self.wake_first()
            self.is_dirty |= not self.line and turn.taken_at is None

    def first(self) -> Turn | None:
        return next(iter(self.line), None)

    def wake_first(self) -> None:
        if (first := self.first()) is not None and first.gate is not None:
            first.gate.open()

    def _ahead_of(self, turn: Turn) -> float:
        return 0.0 if turn is self.first() or not turn.cost else self._line_cost

    def wait_for(self, turn: Turn, is_local: bool) -> float:
        """The fewest seconds that it must wait."""
        self._ledger.advance(self.now())
        self._ledger.hold = max(self._ledger.hold, self._hold)
        if is_local:
            cost = self._ahead_of(turn) / self._share(turn.cost) + self._needed(turn.cost)
        else:
            cost = self._ahead_of(turn) + turn.ahead + turn.cost
        return self._ledger.time_for(cost) / TICKS

    # With Redis

    def request(self, turn: Turn | None) -> dict[str, Any]:
        now, changes = self.now(), list(self._changes.values())
        self._changes, self.is_dirty = {}, False
        if turn is not None:
            turn.sent_at = self._clock()
        is_recent = now < max(self._known["at"] + self._rules.span, self._known.get("hold", 0))
        return vars(self._rules) | {
            "worker": self._worker,
            "epoch": self._known.get("epoch") if is_recent else None,
            "changes": changes,
            "hold": self._hold - now if self._hold > now else None,
            "has_waiters": bool(self.line),
            "cost": turn and turn.cost,
            "ahead": turn and self._ahead_of(turn),
            "is_first": turn is not None and turn is self.first(),
        }

    def seed(self) -> dict[str, Any]:
        """What to restore a lost key from."""
        return self._known

    def replied(self, turn: Turn | None, reply: list[Any], was_seeded: bool) -> None:
        is_granted, ahead, state = reply
        is_new = state["epoch"] != self._known.get("epoch")
        if is_new and not was_seeded:
            self._own = 0.0
        if is_new or state["serial"] > self._known["serial"]:
            held_for = self._hold - self.now()
            self._known, self._known_at = state, self._clock()
            self._hold = state["at"] + held_for if held_for > 0 else 0.0
            self._ledger = Ledger(self._rules, state)
        if turn is not None:
            turn.ahead = ahead
            if is_granted:
                turn.taken_at, turn.room = state["at"], self._rules.size - state["permits"]
                self._own, self._own_at = self._own_by(state["at"]) + turn.cost, state["at"]

    def failed(self, request: dict[str, Any]) -> None:
        """It may have arrived all the same, so only what it took is sent again."""
        for at, cost in request["changes"]:
            if cost > 0:
                self._owe(at, cost)

    def _owe(self, at: float, cost: float) -> None:
        entry = self._changes.setdefault(self._rules.slot(at), [at, 0.0])
        entry[:] = max(entry[0], at), entry[1] + cost
        oldest = next(iter(self._changes))
        if self._changes[oldest][0] + self._rules.span <= self.now():
            del self._changes[oldest]
        self.is_dirty = True

    # Without Redis

    def take_locally(self, turn: Turn) -> None:
        """Each call counts for those that the other workers make beside it."""
        if not self.wait_for(turn, True):
            turn.taken_at, turn.is_local = self.now(), True
            self._change(turn, turn.taken_at, turn.cost)
            turn.room = self._rules.size - self._ledger.permits

    def _share(self, cost: float) -> float:
        if self._given_share is not None:
            return self._given_share
        own = max(self._own_by(self._known["at"]), cost)
        share = own / max(self._known.get("recent", 0), own) if own else 1.0
        return float(f"{share:.3g}")

    def _needed(self, cost: float) -> float:
        if self._given_share is not None:
            return cost  # the fallback keeps it to its share, which is here rounded up
        return min(cost / self._share(cost), self._rules.size)

    def _own_by(self, at: float) -> float:
        return self._own * math.exp(-max(at - self._own_at, 0) / self._rules.span)

    # After the taking

    def start(self, turn: Turn) -> None:
        """A call counts from its start, which is a little after Redis's answer, or after a further
        queue. A small difference can wait for the next request.
        """
        if turn.taken_at is None or self._rules.is_bucket:
            return
        lag = math.ceil((self._clock() - turn.sent_at) * TICKS)
        at, was_dirty = self.now() if turn.is_local else turn.taken_at + lag, self.is_dirty
        self._change(turn, turn.taken_at, -turn.cost)
        self._change(turn, at, turn.cost)
        self.is_dirty = was_dirty or at - turn.taken_at > self._rules.span / SLOTS
        turn.taken_at = at

    def correct(self, turn: Turn, cost: float) -> None:
        """Settle what a call has cost after all. Zero gives its permits back."""
        at, turn.taken_at = turn.taken_at, None
        if at is None or cost == turn.cost:
            return
        now, rules, back = self.now(), self._rules, turn.cost - cost
        if rules.is_bucket:
            # Permits that would have overflowed by now, had they stayed, do not come back.
            back = min(back, max(turn.room - (now - at) * rules.size / rules.span, 0))
        self._change(turn, now if back < 0 or rules.is_bucket else at, -back)
        self.wake_first()

    def _change(self, turn: Turn, at: float, cost: float) -> None:
        self._owe(at, cost)
        self._ledger.advance(self.now())
        counted = cost / self._share(turn.cost) if turn.is_local else cost
        self._ledger.change(at, min(counted, max(self._rules.size, cost)))

    def hold(self, seconds: float) -> None:
        if (until := self.now() + seconds * TICKS) > self._hold:
            self._hold, self.is_dirty = until, True
            self.wake_first()
