"""What a breaker and a timeout offer, so that a first attempt can be made without them."""

import itertools
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from carpool.resilience._attempt import TimeLimit
from carpool.resilience._strategy import Call, FastPath, StrategyContext


class Tally:
    """The successes of the calls that a `Watcher` lets in.

    Before `calm_until` it would let any call in, and no success can change that. A success then
    just takes a number, which is atomic and needs no lock.
    """

    def __init__(self) -> None:
        self.calm_until = -math.inf
        self.numbers = itertools.count(1)


class Watcher:
    """What a strategy that counts calls does in place of `run`.

    Args:
        admit: Returns the call's tally; or None, to send it through `run`.
        succeeded: Gets the tally and the context of a success that came after the calm.
        failed: Gets the tally, a `call` that raises the attempt's error, and the context. It goes
            on as `run` would, once that has let a call in.
    """

    def __init__(
        self,
        admit: Callable[[], Tally | None],
        succeeded: Callable[[Any, StrategyContext], None],
        failed: Callable[[Any, Call, StrategyContext], Awaitable[Any]],
    ) -> None:
        self._admit, self.succeeded, self.failed = admit, succeeded, failed
        self.last = Tally()

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (self._admit, self.succeeded, self.failed)

    def admit(self) -> Tally | None:
        if (tally := self._admit()) is not None:
            self.last = tally
        return tally


@dataclass(frozen=True, kw_only=True)
class WatchedPath(FastPath):
    """The fast path of a strategy that counts calls. Only a `TimedPath` may be further in."""

    watcher: Watcher


@dataclass(frozen=True, kw_only=True)
class TimedPath(FastPath):
    """The fast path of an innermost strategy whose `run` only calls under `limit`, in a branch."""

    limit: TimeLimit
