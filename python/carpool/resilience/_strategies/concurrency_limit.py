"""Bound the calls that run at once."""

import math
import threading
from collections import OrderedDict
from typing import Any

from carpool._core.options import whole_number
from carpool.resilience._errors import ConcurrencyRejectedError
from carpool.resilience._gate import Gate
from carpool.resilience._strategy import Call, StrategyContext


class ConcurrencyLimit:
    """Lets `limit` calls run at once, and `max_queued` more (`None`: any number) wait in order.

    Any other call raises `ConcurrencyRejectedError`.
    """

    def __init__(self, limit: int, *, max_queued: int | None = 0) -> None:
        self._limit = whole_number(limit, "limit")
        self._max_queued = (
            math.inf
            if max_queued is None or max_queued == math.inf
            else whole_number(max_queued, "max_queued", least=0)
        )
        # Re-entrant, because the collector may close an abandoned call at any point.
        self._lock = threading.RLock()
        self._running = 0
        # A place passes straight to the first waiter, so nobody overtakes.
        self._queue: OrderedDict[Gate, None] = OrderedDict()
        self._handed: set[Gate] = set()

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        gate = self._enter(context)
        try:
            if gate is not None:
                await context._wait(gate, math.inf)
            return await call(context)
        finally:
            self._leave(gate)

    def _enter(self, context: StrategyContext) -> Gate | None:
        """Take a place now (None), join the queue for one, or reject the call."""
        with self._lock:
            if self._running < self._limit:
                self._running += 1
                return None
            if len(self._queue) < self._max_queued:
                gate = context._gate()
                self._queue[gate] = None
                return gate
        message = f"all {self._limit} places are taken and max_queued={self._max_queued} is reached"
        raise context._rejection(self, ConcurrencyRejectedError(message))

    def _leave(self, gate: Gate | None) -> None:
        with self._lock:
            if gate is not None:
                if gate not in self._handed:
                    self._queue.pop(gate, None)
                    return
                self._handed.remove(gate)
            while self._queue:
                first, _ = self._queue.popitem(last=False)
                if first.open():
                    self._handed.add(first)
                    return
            self._running -= 1
