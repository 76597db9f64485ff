"""Who hears of an event: a pipeline's `on_event`, and the observers of all pipelines."""

import logging
import weakref
from collections.abc import Callable, Sequence

from carpool._core.observers import Observers
from carpool.resilience._strategy import Event, Strategy

_log = logging.getLogger("carpool.resilience")

_OBSERVERS = Observers[Event]()


def observe_events(observer: Callable[[Event], object]) -> Callable[[], None]:
    """Call `observer` with the events of every pipeline in this process, as if it were `on_event`.

    Returns:
        A function that removes the observer.
    """
    return _OBSERVERS.add(observer)


class Listener:
    """The `on_event` of one pipeline."""

    def __init__(self, on_event: Callable[[Event], object], strategies: Sequence[Strategy]) -> None:
        self.on_event = on_event
        self.strategies = strategies
        _LISTENERS[id(self)] = self

    def hear(self, event: Event) -> None:
        try:
            self.on_event(event)
        except Exception:
            _log.exception("on_event failed on a %r event", event.kind)


_LISTENERS: weakref.WeakValueDictionary[int, Listener] = weakref.WeakValueDictionary()


def report(event: Event, *listeners: Listener | None) -> None:
    for listener in listeners:
        if listener is not None:
            listener.hear(event)
    if _OBSERVERS:
        _OBSERVERS.notify(event)


def announce(event: Event) -> None:
    """Report an event that no call is behind, to every pipeline that holds its strategy."""
    listeners: list[Listener] = []
    for reference in _LISTENERS.valuerefs():
        if (
            (listener := reference()) is not None
            and any(strategy is event.strategy for strategy in listener.strategies)
            and all(listener.on_event != other.on_event for other in listeners)
        ):
            listeners.append(listener)
    report(event, *listeners)
