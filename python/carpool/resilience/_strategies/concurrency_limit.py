"""Bound the calls that run at once."""

import math
from typing import Any

from carpool._core.options import whole_number
from carpool.resilience._places import Places, queue_size
from carpool.resilience._state import Stateful, releasing
from carpool.resilience._strategy import Call, StrategyContext, check_name


class ConcurrencyLimit(Stateful[Places]):
    """Bounds the calls that run at once, and rejects the rest with `ConcurrencyRejectedError`.

    It emits `"rejection"`.

    Args:
        limit: How many calls may run at once.
        max_queued: How many more may wait, in order. None is any number.
        name: Tells it from others, in events, errors and metrics.
    """

    def __init__(self, limit: int, *, max_queued: int | None = 0, name: str | None = None) -> None:
        self.name = check_name(name)
        self._limit = whole_number(limit, "limit")
        self._max_queued = queue_size(max_queued)
        self._start()

    def _new_state(self) -> Places:
        return Places(self._limit, self._max_queued)

    def forgettable_at(self, last_call: float) -> float:
        return math.inf if self._state.holders else -math.inf

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        places = self._state
        return await releasing(places.leave, object(), self._hold, places, call, context)

    async def _hold(
        self, ticket: object, places: Places, call: Call, context: StrategyContext
    ) -> Any:
        if (gate := places.take(ticket, self, context)) is not None:
            await context.wait(gate)
        return await call(context)
