"""The two ways to count a rate limit's permits. Neither waits, locks or reads a clock."""

from __future__ import annotations

import copy
import math
from collections import deque
from dataclasses import dataclass
from typing import TypeAlias

from carpool.resilience._strategy import SLACK

# Timers are always a little late. Permits gained in this many seconds do not overflow while calls
# wait, and are kept as long again, or no rate above the timers' own could be reached.
_JITTER = 0.005

# A log keeps this many calls apart. Further ones share entries, which each span this share of it.
_ENTRIES = 1000


@dataclass(slots=True, eq=False)
class _Entry:
    opened: float
    expires: float  # with the last of its calls, so sharing an entry only ever delays a permit
    cost: float


@dataclass(slots=True, eq=False)
class Charge:
    """The permits of one call."""

    cost: float
    is_taken: bool = False
    entry: _Entry | None = None  # in a log, once the call has started
    # In a bucket, when it was taken, and how far from full that left it.
    at: float = 0.0
    room: float = 0.0


class SlidingLog:
    """No stretch of `seconds` holds more than `size` permits.

    A call may wait in further queues, so its permits are held until it starts, and count from then.
    """

    def __init__(self, size: float, seconds: float) -> None:
        self._size, self._seconds = size * (1 + 1e-12), seconds  # sums of costs are not exact
        self._entries: deque[_Entry] = deque()
        self._used = 0.0
        self._held: dict[Charge, None] = {}
        self._held_cost = 0.0

    def advance(self, now: float, has_waiters: bool) -> None:
        entries = self._entries
        while entries and entries[0].expires <= now + SLACK:
            self._used -= entries[0].cost
            entries[0].expires = -math.inf
            del entries[0]
        if not entries:
            self._used = 0.0

    def time_for(self, cost: float, now: float) -> float:
        """The seconds until `cost` fits, if nothing else is taken."""
        excess = self._used + self._held_cost + cost - self._size
        if excess <= 0:
            return 0.0
        for entry in self._entries:
            if (excess := excess - entry.cost) <= 0:
                return max(entry.expires - now, 0.0)
        return self._seconds

    def take(self, charge: Charge, now: float, has_waited: bool) -> None:
        # There is no call between these, so no Ctrl-C either.
        self._held[charge] = None
        self._held_cost += charge.cost

    def start(self, charge: Charge, now: float) -> None:
        if charge in self._held:
            charge.entry = self._add(charge.cost, now)
            del self._held[charge]
            self._held_cost = self._held_cost - charge.cost if self._held else 0.0

    def correct(self, charge: Charge, cost: float, now: float) -> None:
        """A started call has turned out to cost this much."""
        if cost > charge.cost:
            self._add(cost - charge.cost, now)
        elif charge.entry is not None and charge.entry.expires > -math.inf:
            charge.entry.cost -= charge.cost - cost
            self._used -= charge.cost - cost

    def full_at(self) -> float:
        if self._held:
            return math.inf
        spent = (entry.expires for entry in reversed(self._entries) if entry.cost > 0)
        return next(spent, -math.inf)

    def draft(self, now: float) -> SlidingLog:
        """A copy to plan with."""
        draft = copy.copy(self)
        draft._entries = deque(_Entry(e.opened, e.expires, e.cost) for e in self._entries)  # noqa: SLF001
        draft._held, draft._held_cost = {}, 0.0  # noqa: SLF001
        draft._add(self._held_cost, now)  # noqa: SLF001
        return draft

    def _add(self, cost: float, now: float) -> _Entry:
        entries = self._entries
        reach = self._seconds / _ENTRIES if len(entries) >= _ENTRIES else 0.0
        if not entries or now - entries[-1].opened > reach:
            entries.append(_Entry(now, now, 0.0))
        entry = entries[-1]
        entry.expires = max(entry.expires, now + self._seconds)
        entry.cost += cost
        self._used += cost
        return entry


class Bucket:
    """Holds up to `size` permits, and gains one every `seconds_each`."""

    def __init__(self, size: float, seconds_each: float) -> None:
        self._permits = self._size = size
        self._seconds_each = seconds_each
        self._filled_at = math.inf
        # What the last waiter found, and until when the calls behind it may use that up.
        self._found, self._found_until = 0.0, -math.inf

    def advance(self, now: float, has_waiters: bool) -> None:
        permits = self._permits + max(now - self._filled_at, 0) / self._seconds_each
        if permits <= self._size:
            self._permits = permits
        elif has_waiters:
            has_stalled = (permits - self._size) * self._seconds_each > _JITTER
            self._permits = self._size if has_stalled else permits
        else:
            found = self._found if now < self._found_until else 0.0
            self._permits = min(permits, max(found, self._size))
        self._filled_at = now

    def time_for(self, cost: float, now: float) -> float:
        return max((cost - self._permits) * self._seconds_each, 0.0)

    def take(self, charge: Charge, now: float, has_waited: bool) -> None:
        if has_waited:
            self._found, self._found_until = self._permits, now + _JITTER
        self._permits -= charge.cost
        charge.at, charge.room = now, self._size - self._permits

    def start(self, charge: Charge, now: float) -> None:
        """A bucket counts from the taking."""

    def correct(self, charge: Charge, cost: float, now: float) -> None:
        # Permits that would have overflowed by now, had they stayed, do not come back.
        room = max(charge.room - (now - charge.at) / self._seconds_each, 0.0)
        self._permits = min(self._permits + min(charge.cost - cost, room), self._size)

    def full_at(self) -> float:
        missing = self._size - self._permits
        return self._filled_at + missing * self._seconds_each if missing > 0 else -math.inf

    def draft(self, now: float) -> Bucket:
        return copy.copy(self)


Meter: TypeAlias = SlidingLog | Bucket
