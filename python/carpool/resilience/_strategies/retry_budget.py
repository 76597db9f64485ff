"""Bound the extra attempts of all calls together."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import non_negative_number, positive_number, wrong_type
from carpool.resilience._state import Stateful
from carpool.resilience._strategy import SLACK, StrategyContext
from carpool.resilience._window import Window


@dataclass
class _Ledger:
    window: Window  # its marks are the extra attempts
    lock: threading.RLock = field(default_factory=threading.RLock)


class RetryBudget(Stateful[_Ledger]):
    """Keeps retries and hedges to a share of the calls, so that they cannot multiply an outage.

    Pass it as `budget=` to each `Retry` and `Hedging` that calls one service. When it is spent they
    emit `"budget_spent"`, make no further attempt, and pass on the error that they have.

    Args:
        ratio: The extra attempts allowed for each call in the window.
        min_per_second: Extra attempts allowed on top of those, so that a quiet client can retry.
        window: How long a call or an extra attempt counts.
    """

    def __init__(
        self, ratio: float = 0.2, min_per_second: float = 10, window: Duration = "10s"
    ) -> None:
        self._ratio = non_negative_number(ratio, "ratio")
        self._seconds = positive_number(to_seconds(window, "window"), "window")
        self._reserve = non_negative_number(min_per_second, "min_per_second") * self._seconds
        self._start()

    def _new_state(self) -> _Ledger:
        return _Ledger(Window(self._seconds))

    def forgettable_at(self, last_call: float) -> float:
        return last_call + self._seconds if self._state.window.marks else -math.inf

    def deposit(self, context: StrategyContext) -> None:
        """Count a call. An execution counts once, however many of its strategies do this."""
        if self not in context.data:
            context.data[self] = True
            ledger = self._state
            with ledger.lock:
                ledger.window.slide(context.now())
                ledger.window.add(1, 0)

    def withdraw(self, context: StrategyContext) -> bool:
        """Count an extra attempt, if the budget allows one. Returns whether it does."""
        ledger = self._state
        with ledger.lock:
            window = ledger.window
            window.slide(context.now())
            allowed = window.marks + 1 <= self._reserve + self._ratio * window.calls + SLACK
            window.add(0, allowed)
        return allowed


def check_budget(budget: RetryBudget | None) -> RetryBudget | None:
    if budget is not None and not isinstance(budget, RetryBudget):
        raise wrong_type("budget", "a RetryBudget", budget)
    return budget
