"""What a strategy remembers between calls, and how a call is sure to give back what it took."""

import math
import os
import time
import weakref
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from carpool._core.signal import SET_ONCE

_S = TypeVar("_S")

# What a strategy has learnt about a service says nothing after this many seconds without a call.
STALE_AFTER = 600.0


class Stateful(Generic[_S]):
    """Keeps all that changes in `_state`, of which each process has its own.

    To unpickle it where it already lives gives that same object, so that a pool's tasks share one
    limit. A call reads `_state` once, so that it gives back to the state that it took from.
    """

    _state: _S
    # The last thing that its owner told it, and when. Unlike the state, this travels with a copy.
    _order: tuple[int, object] = (0, None)

    @abstractmethod
    def _new_state(self) -> _S: ...

    def _start(self) -> None:
        """Call this once the options are set."""
        self._identity = os.getpid(), os.urandom(16)
        self._state = self._new_state()
        _LIVE[self._identity] = self

    def _give_order(self, order: object) -> None:
        self._order = max(time.time_ns(), self._order[0] + 1), order
        self._obey()

    def _obey(self) -> None:
        """Bring the state in line with `_order`."""

    def __reduce__(self) -> tuple[Any, ...]:
        options = {name: value for name, value in vars(self).items() if name != "_state"}
        return _find, (type(self), self._identity), options

    def __setstate__(self, options: dict[str, Any]) -> None:
        with SET_ONCE:
            if "_state" not in vars(self):
                vars(self).update(options)
                self._state = self._new_state()
                return
            if (order := options.get("_order", self._order))[0] <= self._order[0]:
                return
            self._order = order
        self._obey()


def forgettable_at(strategy: object, last_call: float) -> float:
    """The time from which a strategy that gets no more calls is as good as a new one."""
    if (own := getattr(strategy, "forgettable_at", None)) is not None:
        return float(own(last_call))
    has_state = getattr(strategy, "__dict__", None) or getattr(strategy, "__slots__", None)
    return last_call + STALE_AFTER if has_state else -math.inf


class _Copies:
    """Keeps unpickled strategies alive between one task of a pool and the next."""

    def __init__(self) -> None:
        self._kept: dict[object, tuple[Stateful[Any], float]] = {}
        self._sweep_at = 64

    def keep(self, identity: object, strategy: Stateful[Any]) -> None:
        now = time.monotonic()
        if len(self._kept) >= self._sweep_at:
            for key, (each, used) in list(self._kept.items()):
                if hasattr(each, "_state") and forgettable_at(each, used) <= now:
                    del self._kept[key]
            self._sweep_at = max(2 * len(self._kept), 64)
        self._kept[identity] = strategy, now


_LIVE: weakref.WeakValueDictionary[object, Stateful[Any]] = weakref.WeakValueDictionary()
_COPIES = _Copies()


def _find(kind: type[Stateful[Any]], identity: tuple[int, bytes]) -> Stateful[Any]:
    with SET_ONCE:
        strategy = found = _LIVE.get(identity)
        if strategy is None:
            strategy = _LIVE[identity] = kind.__new__(kind)
        if found is None or identity[0] != os.getpid():
            _COPIES.keep(identity, strategy)
        return strategy


def _restart_all() -> None:
    for reference in _LIVE.valuerefs():
        if (strategy := reference()) is not None and hasattr(strategy, "_state"):
            strategy._state = strategy._new_state()  # noqa: SLF001


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)


async def releasing(
    release: Callable[[Any], None], ticket: object, work: Callable[..., Awaitable[Any]], *args: Any
) -> Any:
    """Await `work(ticket, *args)`, and then `release(ticket)`, wherever a Ctrl-C may land.

    `work` is what takes something in the ticket's name. `release` must be safe to call when
    nothing was taken, and again after it was interrupted.
    """
    try:
        return await work(ticket, *args)
    finally:
        try:
            release(ticket)
        except BaseException:
            release(ticket)
            raise
