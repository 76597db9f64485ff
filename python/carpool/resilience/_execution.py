"""What all the attempts and strategies of one execution share."""

import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from carpool._core.clock import Clock
from carpool.resilience._events import Listener
from carpool.resilience._strategy import Discard, Origin

Invocation: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Mode:
    """What is the same for every execution of one pipeline by one method."""

    clock: Clock
    listener: Listener | None
    blocking: bool
    # For a stream: takes what the function returned, and returns when the stream has ended.
    pump: Callable[[Any, Any], Awaitable[None]] | None = None


@dataclass(slots=True)
class Notes:
    """What few executions need. It is made on first use."""

    repeatable: bool = True
    committed: bool = False
    on_discard: Discard | None = None
    data: dict[object, Any] = field(default_factory=dict)
    # An error that stands in for the caller's cancellation.
    interruption: Exception | None = None
    # The errors of this execution's own strategies. Weak, or endless retries would keep them all.
    origins: weakref.WeakKeyDictionary[Exception, Origin] | None = None
    # What the fast path's attempt raised, with its watcher's tally, until the strategies see it.
    failure: tuple[BaseException, object] | None = None

    def record(self, error: Exception, origin: Origin) -> None:
        if self.origins is None:
            self.origins = weakref.WeakKeyDictionary()
        self.origins[error] = origin
