"""What one attempt has used of its limits."""

import math
from collections.abc import Iterable, Mapping
from time import perf_counter

from carpool.migrations._model.errors import OverLimit
from carpool.migrations._model.specs import CALLS, METRICS, Limits
from carpool.migrations.stores._protocol import Found, ReadBudget

# The metrics that fail a batch. The others only size it.
_AMOUNTS = {
    "bytes_read": "reads {}",
    "rows_read": "reads {} rows",
    "bytes_written": "writes {}",
    "rows_written": "writes {} rows",
    "queries": "makes {} queries",
    "time": "takes {}",
}
# The last rows' writes and the commit still have to fit after an early stop.
_TIME_RESERVE = 0.1


class Meter:
    """`stop_share` is how much of any limit ends the batch early; None never does."""

    def __init__(self, limits: Mapping[str, float], stop_share: float | None) -> None:
        self.limits = {metric: limits.get(metric, math.inf) for metric in (*METRICS, CALLS)}
        self.used: dict[str, float] = dict.fromkeys(self.limits, 0)
        self.clock = perf_counter
        self._timed: tuple[str, ...] = ("time",)
        self._since = self.clock()
        self._locked_since = math.inf
        self._stops = dict.fromkeys(self.limits, math.inf)
        if stop_share is not None:
            self._stops = {metric: limit * stop_share for metric, limit in self.limits.items()}
            self._stops["time"] *= 1 - _TIME_RESERVE
            self._stops["lock_time"] = math.inf
        self._marks = self.limits if stop_share is None else self._stops
        self._before = self.used.copy()
        self._full = False

    def start(self) -> None:
        """Leave out the time since the last count, which was no part of the batch."""
        self._since = self.clock()

    def time_as(self, *metrics: str) -> None:
        """Count the time from now on toward these."""
        self.usage()
        self._timed = metrics

    def take_locks(self, allowance: float) -> None:
        """Its transaction has begun. `allowance` is the lock time that no size would save."""
        self._since, self._timed = self.clock(), ("time",)
        self._locked_since = self._since + allowance

    def add(self, **amounts: float) -> None:
        """Count these and the time so far. Raises if any limit has been crossed."""
        used = self.usage()
        for metric, more in amounts.items():
            used[metric] += more
        for metric, wording in _AMOUNTS.items():
            if used[metric] > (limit := self.limits[metric]):
                did = wording.format(Limits.format(metric, used[metric]))
                most = Limits.format(metric, limit)
                raise OverLimit(metric, f"{did}, over the {metric} limit of {most}")

    def add_found(self, found: Found) -> None:
        self.add(queries=1, rows_read=sum(map(len, found.groups)), bytes_read=found.nbytes)

    def usage(self) -> dict[str, float]:
        since, self._since = self._since, self.clock()
        for metric in self._timed:
            self.used[metric] += self._since - since
        self.used["lock_time"] = max(self._since - self._locked_since, 0)
        return self.used

    def usage_of(self, metrics: Iterable[str]) -> dict[str, float]:
        usage = self.usage()
        return {metric: usage[metric] for metric in metrics}

    def budget(self) -> ReadBudget:
        limits, used = self.limits, self.used
        return ReadBudget(
            limits["rows_read"] - used["rows_read"], limits["bytes_read"] - used["bytes_read"]
        )

    def before_stop(self, metric: str) -> float:
        return self._stops[metric] - self.used[metric]

    def left(self, metric: str) -> float:
        """How much is left before a stop or, if the batch never stops early, before the limit."""
        return self._marks[metric] - self.used[metric]

    def seconds_left(self) -> float:
        """Until the time that is being counted ends the batch early."""
        self.usage()
        return min(map(self.before_stop, self._timed), default=math.inf)

    def begin_step(self) -> None:
        """What has been used so far is no part of the step that `is_full` will look at."""
        self._before = self.used.copy()

    def is_full(self) -> bool:
        """Whether to stop early: near a limit, or where another step like the last crosses one."""
        used, before, self._before = self.usage(), self._before, self.used.copy()
        self._full = self._full or any(
            used[metric] > stop or 2 * used[metric] - before[metric] > self.limits[metric]
            for metric, stop in self._stops.items()
            if stop < math.inf
        )
        return self._full
