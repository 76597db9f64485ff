"""Who hears of an event: a pipeline's `on_event`, and the observers of all pipelines."""

import dataclasses
import logging
import weakref
from collections.abc import Callable, Sequence

from carpool._core.observers import Observers
from carpool.resilience._errors import label, name_of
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
    """The `on_event` and the name of one pipeline."""

    def __init__(
        self,
        on_event: Callable[[Event], object] | None,
        name: str | None,
        strategies: Sequence[Strategy],
    ) -> None:
        self.on_event, self.name, self.strategies = on_event, name, strategies
        _LISTENERS[id(self)] = self

    def __reduce__(self) -> tuple[object, ...]:
        return Listener, (self.on_event, self.name, self.strategies)

    def hear(self, event: Event) -> None:
        try:
            if self.on_event is not None:
                self.on_event(event)
        except Exception:
            source = label(event.pipeline, event.name) or type(event.strategy).__name__
            _log.exception("on_event failed on a %r event from %s", event.kind, source)


_LISTENERS: weakref.WeakValueDictionary[int, Listener] = weakref.WeakValueDictionary()


def report(event: Event, listener: Listener | None, fn: object) -> None:
    """Report an event of a call of `fn`."""
    if listener is None and not _OBSERVERS:
        return
    event = dataclasses.replace(
        event,
        pipeline=None if listener is None else listener.name,
        function=None if fn is None else name_of(fn),
    )
    if listener is not None:
        listener.hear(event)
    _OBSERVERS.notify(event)


def announce(event: Event) -> None:
    """Report an event that no call is behind, to every pipeline that holds its strategy."""
    holders = [
        listener
        for reference in _LISTENERS.valuerefs()
        if (listener := reference()) is not None
        and any(strategy is event.strategy for strategy in listener.strategies)
    ]
    for place, listener in enumerate(holders):
        if all(listener.on_event != other.on_event for other in holders[:place]):
            listener.hear(dataclasses.replace(event, pipeline=listener.name))
    name = next((listener.name for listener in holders if listener.name), None)
    _OBSERVERS.notify(dataclasses.replace(event, pipeline=name))
