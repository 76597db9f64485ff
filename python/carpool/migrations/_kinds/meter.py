"""What one attempt has used of its limits."""

import math
from collections.abc import Mapping
from time import perf_counter

from carpool.migrations._model.errors import OverLimit
from carpool.migrations._model.specs import METRICS, Limits
from carpool.migrations.stores._protocol import Found, ReadBudget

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
        self.limits = {metric: limits.get(metric, math.inf) for metric in METRICS}
        self.used: dict[str, float] = dict.fromkeys(METRICS, 0)
        self.clock = perf_counter
        self.started = self.clock()
        self._stops = dict.fromkeys(METRICS, math.inf)
        if stop_share is not None:
            self._stops = {metric: limit * stop_share for metric, limit in self.limits.items()}
            self._stops["time"] *= 1 - _TIME_RESERVE
        self._marks = self.limits if stop_share is None else self._stops
        self._before = self.used.copy()

    def start(self) -> None:
        """Count the time from now: waiting for the transaction to begin was not the batch's."""
        self.started = self.clock()

    def add(self, **amounts: float) -> None:
        """Count these and the time so far. Raises if any limit has been crossed."""
        used = self.usage()
        for metric, more in amounts.items():
            used[metric] += more
        for metric, limit in self.limits.items():
            if used[metric] > limit and metric in _AMOUNTS:
                did = _AMOUNTS[metric].format(Limits.format(metric, used[metric]))
                most = Limits.format(metric, limit)
                raise OverLimit(metric, f"{did}, over the {metric} limit of {most}")

    def add_found(self, found: Found) -> None:
        self.add(queries=1, rows_read=sum(map(len, found.groups)), bytes_read=found.nbytes)

    def usage(self) -> dict[str, float]:
        self.used["time"] = self.clock() - self.started
        return self.used

    def room(self) -> ReadBudget:
        limits, used = self.limits, self.used
        return ReadBudget(
            limits["rows_read"] - used["rows_read"], limits["bytes_read"] - used["bytes_read"]
        )

    def before_stop(self, metric: str) -> float:
        return self._stops[metric] - self.used[metric]

    def left(self, metric: str) -> float:
        """How much is left before a stop or, if the batch never stops early, before the limit."""
        return self._marks[metric] - self.used[metric]

    def read_ahead(self, rows: int, nbytes: int) -> None:
        """Count rows that are yet to be handled, and so say nothing about the next step's cost."""
        self.add(queries=1, rows_read=rows, bytes_read=nbytes)
        self.begin_step()

    def begin_step(self) -> None:
        """What has been used so far is no part of the step that `is_full` will look at."""
        self._before = self.used.copy()

    def is_full(self) -> bool:
        """Whether to stop early: near a limit, or where another step like the last crosses one."""
        used, before, self._before = self.used, self._before, self.used.copy()
        return any(
            used[metric] > stop or 2 * used[metric] - before[metric] > self.limits[metric]
            for metric, stop in self._stops.items()
            if stop < math.inf
        )
