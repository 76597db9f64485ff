"""A number of places for calls, and a queue for them."""

import math
import threading
from collections import OrderedDict

from carpool._core.options import whole_number
from carpool.resilience._errors import ConcurrencyRejectedError
from carpool.resilience._strategy import Gate, Strategy, StrategyContext


def queue_size(max_queued: int | None) -> float:
    if max_queued is None or max_queued == math.inf:
        return math.inf
    return whole_number(max_queued, "max_queued", least=0)


class Places:
    """Places are held by tickets, not counted, so that giving one back twice does no harm."""

    def __init__(self, limit: int, max_queued: float) -> None:
        self.limit = limit
        self.holders: set[object] = set()
        self.queue: OrderedDict[object, Gate] = OrderedDict()
        self._max_queued = max_queued
        # Re-entrant, because the collector may close an abandoned call at any point.
        self._lock = threading.RLock()

    def take(self, ticket: object, strategy: Strategy, context: StrategyContext) -> Gate | None:
        """Take a place now (None), join the queue and get a gate to wait at, or reject the call."""
        with self._lock:
            if len(self.holders) < self.limit and not self.queue:
                self.holders.add(ticket)
                return None
            if len(self.queue) < self._max_queued:
                gate = self.queue[ticket] = context.gate()
                return gate
        message = f"all {self.limit} places are taken and max_queued={self._max_queued} is reached"
        raise context.reject(strategy, ConcurrencyRejectedError(message))

    def leave(self, ticket: object) -> None:
        """Give up the ticket's place or its turn. Free places go straight to the first waiters."""
        with self._lock:
            self.holders.discard(ticket)
            self.queue.pop(ticket, None)
            while self.queue and len(self.holders) < self.limit:
                first, gate = next(iter(self.queue.items()))
                if gate.open() and first in self.queue:
                    self.holders.add(first)
                self.queue.pop(first, None)
