"""What strategies report to `on_event`."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from carpool.resilience._outcome import Outcome

if TYPE_CHECKING:
    from carpool.resilience._strategy import Strategy

_log = logging.getLogger("carpool.resilience")


@dataclass(frozen=True, slots=True)
class Event:
    """Something that a strategy did.

    `kind` is "retry", "timeout", "state_change", "rejection", "hedge" or "fallback", or whatever
    your own strategy emits. Fields that do not apply to a kind are None.
    """

    kind: str
    strategy: Strategy
    _: KW_ONLY
    outcome: Outcome[Any] | None = None
    """What is being retried or replaced, or the error of a timeout or rejection."""
    attempt: int | None = None
    """Which retry or hedge is about to start, from 1."""
    delay: float | None = None
    """Seconds until the retry."""
    state: str | None = None
    """The circuit's new state."""


def report(on_event: Callable[[Event], object] | None, event: Event) -> None:
    if on_event is not None:
        try:
            on_event(event)
        except Exception:
            _log.exception("on_event failed on a %r event", event.kind)
