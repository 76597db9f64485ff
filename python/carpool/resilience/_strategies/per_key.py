"""A strategy for each host, tenant or other key."""

from __future__ import annotations

import heapq
import inspect
import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from carpool._core.options import function, plain_function, whole_number
from carpool.resilience._errors import ConcurrencyRejectedError, MisuseError
from carpool.resilience._state import Stateful, forgettable_at, releasing
from carpool.resilience._strategy import (
    SLACK,
    Call,
    Event,
    Strategy,
    StrategyContext,
    check_name,
    check_strategy,
)


@dataclass(slots=True, eq=False)
class _Ticket:
    key: Hashable
    now: Callable[[], float]


class _Registry:
    def __init__(self) -> None:
        self.strategies: dict[Hashable, Strategy] = {}
        self.busy: dict[Hashable, set[_Ticket]] = {}
        # The keys with no call running, and when their last one ended. The last used comes last.
        self.idle: OrderedDict[Hashable, float] = OrderedDict()
        # Idle keys that were found to have something to remember, and a heap of until when. So a
        # full registry refuses a new key without looking at every old one.
        self.resting: dict[Hashable, float] = {}
        self._wake_ups: list[tuple[float, int, Hashable]] = []
        self._numbers = itertools.count()
        # Re-entrant, because the collector may close an abandoned call at any point.
        self.lock = threading.RLock()

    def enter(self, ticket: _Ticket) -> None:
        self.busy.setdefault(ticket.key, set()).add(ticket)
        self.idle.pop(ticket.key, None)
        self.resting.pop(ticket.key, None)

    def wake(self, key: Hashable) -> None:
        if key in self.resting:
            self.idle[key] = self.resting.pop(key)
            self.idle.move_to_end(key, last=False)

    def evict(self, now: float) -> bool:
        """Drop a strategy that is as good as new, if there is one."""
        if len(self._wake_ups) > 2 * len(self.strategies):  # most are out of date
            self._wake_ups.clear()
            for key in list(self.resting):
                self.wake(key)
        while self._wake_ups and self._wake_ups[0][0] <= now + SLACK:
            self.wake(heapq.heappop(self._wake_ups)[2])
        while self.idle:
            key, last_call = next(iter(self.idle.items()))
            moment = forgettable_at(self.strategies[key], last_call)
            if moment <= now + SLACK:
                del self.strategies[key], self.idle[key]
                return True
            # It may be changed from outside, so it is looked at again before long.
            heapq.heappush(self._wake_ups, (min(moment, now + 60), next(self._numbers), key))
            self.resting[key] = self.idle.pop(key)
        return False

    def leave(self, ticket: _Ticket) -> None:
        with self.lock:
            tickets = self.busy.get(ticket.key)
            if tickets is not None:
                tickets.discard(ticket)
                if not tickets:
                    if ticket.key in self.strategies:
                        self.idle[ticket.key] = ticket.now()
                    del self.busy[ticket.key]


class PerKey(Stateful[_Registry]):
    """Gives each key a strategy of its own, so that one host or tenant cannot harm the others.

    It emits `"eviction"` and `"rejection"`, and the strategies emit their own events.

    Args:
        factory: Makes the strategy for a key. It is passed the key, if it needs an argument.
        key: Gets the call's arguments, and returns their key, which must be hashable.
        max_keys: The most strategies to keep. To make room, one is dropped that has no call and is
            as good as new, such as a limit that has all its permits back. If there is none, a
            call with a new key is rejected with `ConcurrencyRejectedError`. What a breaker or an
            `AdaptiveConcurrency` has learnt lapses after ten minutes without a call. So does the
            state of your own strategy, unless its `forgettable_at(last_call)` gives another time
            on the pipeline's clock.
        name: Tells it from others, in events, errors and metrics.
    """

    def __init__(
        self,
        factory: Callable[[], Strategy] | Callable[[Any], Strategy],
        *,
        key: Callable[..., Hashable],
        max_keys: int = 10_000,
        name: str | None = None,
    ) -> None:
        self.name = check_name(name)
        self._factory: Callable[..., Strategy] = plain_function(
            function(factory, "factory"), "factory"
        )
        self._passes_key = _needs_an_argument(factory)
        self._key = plain_function(function(key, "key"), "key")
        self._max_keys = whole_number(max_keys, "max_keys")
        self._start()

    def _new_state(self) -> _Registry:
        return _Registry()

    def get(self, key: Hashable) -> Strategy | None:
        """The strategy that `key` has now, if any."""
        with (registry := self._state).lock:
            registry.wake(key)  # the caller may be about to reset it
            return registry.strategies.get(key)

    def forgettable_at(self, last_call: float) -> float:
        strategies = self._state.strategies.copy().values()
        return max((forgettable_at(each, last_call) for each in strategies), default=-math.inf)

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        registry, key = self._state, self._key(*context.args, **context.kwargs)
        try:
            hash(key)
        except TypeError as error:
            raise MisuseError(f"the result of PerKey's key must be hashable ({error})") from None
        ticket = _Ticket(key, context.clock.now)
        return await releasing(registry.leave, ticket, self._use, registry, call, context)

    async def _use(
        self, ticket: _Ticket, registry: _Registry, call: Call, context: StrategyContext
    ) -> Any:
        with registry.lock:
            registry.enter(ticket)
            strategy = registry.strategies.get(ticket.key)
        if strategy is None:
            strategy = self._add(ticket.key, registry, context)
        return await strategy.run(call, context)

    def _add(self, key: Hashable, registry: _Registry, context: StrategyContext) -> Strategy:
        # The factory is user code, so it runs outside the lock, and another thread may win.
        made = self._factory(key) if self._passes_key else self._factory()
        check_strategy(made, "the result of factory")
        with registry.lock:
            is_full = key not in registry.strategies and len(registry.strategies) >= self._max_keys
            has_room = not is_full or registry.evict(context.now())
            if has_room:
                made = registry.strategies.setdefault(key, made)
        if not has_room:
            message = f"all max_keys={self._max_keys} keys have calls running, or state to keep"
            raise context.reject(self, ConcurrencyRejectedError(message))
        if is_full:
            context.emit(Event("eviction", self))
        return made


def _needs_an_argument(factory: Callable[..., object]) -> bool:
    try:
        inspect.signature(factory).bind()
    except TypeError:
        return True
    return False
