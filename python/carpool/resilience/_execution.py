"""What all the attempts and strategies of one execution share."""

import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from carpool._core.clock import SYSTEM_CLOCK, Clock
from carpool.resilience._events import Listener
from carpool.resilience._repeats import Bans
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
    # Of the clock, and quicker to read from here.
    now: Callable[[], float] = field(init=False)
    is_real_time: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "now", self.clock.now)
        object.__setattr__(self, "is_real_time", self.clock is SYSTEM_CLOCK)

    @property
    def name(self) -> str | None:
        return None if self.listener is None else self.listener.name


@dataclass(slots=True)
class Notes:
    """What few executions need. It is made on first use."""

    bans: Bans = field(default_factory=Bans)
    # Whether another attempt could use the arguments. None until that is first asked.
    reusable: bool | None = None
    vouched: bool = False  # the last word was `set_repeatable(True)`
    committed_at: float | None = None  # when a stream gave its first item
    # The fast path's attempt, which no tracker follows, left the service alone.
    spared: bool = False
    on_retry_after: tuple[Callable[[float], object], ...] = ()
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
