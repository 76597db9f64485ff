"""A strategy for each host, tenant or other key."""

from __future__ import annotations

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from carpool._core.options import function, plain_function, whole_number
from carpool.resilience._errors import ConcurrencyRejectedError, MisuseError
from carpool.resilience._state import Stateful, releasing
from carpool.resilience._strategy import Call, Event, Strategy, StrategyContext, check_strategy


@dataclass(slots=True, eq=False)
class _Ticket:
    key: Hashable


class _Registry:
    def __init__(self) -> None:
        self.strategies: dict[Hashable, Strategy] = {}
        self.busy: dict[Hashable, set[_Ticket]] = {}
        self.idle: OrderedDict[Hashable, None] = OrderedDict()  # the last used comes last
        # Re-entrant, because the collector may close an abandoned call at any point.
        self.lock = threading.RLock()

    def enter(self, ticket: _Ticket) -> None:
        self.busy.setdefault(ticket.key, set()).add(ticket)
        self.idle.pop(ticket.key, None)

    def evict(self) -> bool:
        if not self.idle:
            return False
        oldest = next(iter(self.idle))
        del self.strategies[oldest], self.idle[oldest]
        return True

    def leave(self, ticket: _Ticket) -> None:
        with self.lock:
            tickets = self.busy.get(ticket.key)
            if tickets is not None:
                tickets.discard(ticket)
                if not tickets:
                    del self.busy[ticket.key]
                    if ticket.key in self.strategies:
                        self.idle[ticket.key] = None


class PerKey(Stateful[_Registry]):
    """Gives each key a strategy of its own, so that one host or tenant cannot harm the others.

    It emits `"eviction"` and `"rejection"`, and the strategies emit their own events.

    Args:
        factory: Makes the strategy for a key. It is passed the key, if it needs an argument.
        key: Gets the call's arguments, and returns their key, which must be hashable.
        max_keys: The most strategies to keep. To make room, the one that has been without a call
            for longest is dropped, with what it knew. If every one has a call running or waiting,
            a call with a new key is rejected with `ConcurrencyRejectedError`.
    """

    def __init__(
        self,
        factory: Callable[[], Strategy] | Callable[[Any], Strategy],
        *,
        key: Callable[..., Hashable],
        max_keys: int = 10_000,
    ) -> None:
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
        return self._state.strategies.get(key)

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        registry, key = self._state, self._key(*context.args, **context.kwargs)
        try:
            hash(key)
        except TypeError as error:
            raise MisuseError(f"the result of PerKey's key must be hashable ({error})") from None
        return await releasing(registry.leave, _Ticket(key), self._use, registry, call, context)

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
            has_room = not is_full or registry.evict()
            if has_room:
                made = registry.strategies.setdefault(key, made)
        if not has_room:
            message = f"all max_keys={self._max_keys} keys have calls in progress"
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
