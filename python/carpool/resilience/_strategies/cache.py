"""Answer a call from an earlier one."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, cast

from carpool._core.context import RUNNING
from carpool._core.durations import Duration, to_seconds
from carpool._core.options import plain_function, whole_number
from carpool._core.values import one_shots_in
from carpool.resilience._errors import MisuseError
from carpool.resilience._frame import Frame
from carpool.resilience._outcome import Failure, Success
from carpool.resilience._repeats import has_one_shot_argument
from carpool.resilience._state import Stateful, releasing
from carpool.resilience._strategy import SLACK, Call, Event, Gate, StrategyContext, check_name

# The `id` of each flight whose call this code runs inside. To wait for one would be a deadlock.
_INSIDE: ContextVar[tuple[object, ...]] = ContextVar("carpool.cache", default=())


@dataclass(slots=True)
class _Entry:
    value: Any
    expires: float


@dataclass(slots=True, eq=False)
class _Flight:
    """A call that others with the same key wait for."""

    key: Hashable
    id: object = field(default_factory=object)  # unlike the flight, it keeps no result alive
    waiters: set[Gate] = field(default_factory=set)
    batch: object = field(default_factory=RUNNING.get)  # the one that its leader runs in
    outcome: Success[Any] | Failure | None = None  # None also if its caller gave up
    is_shared: bool = True  # False if its result can be used only once
    is_banned: bool = False  # it must not be repeated, by any of those who share it
    traceback: TracebackType | None = None


class _Shelf:
    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self.entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # the last used comes last
        self.flights: dict[Hashable, _Flight] = {}
        # Re-entrant, because the collector may close an abandoned call at any point.
        self.lock = threading.RLock()

    def fresh(self, key: Hashable, now: float) -> _Entry | None:
        with self.lock:
            entry = self.entries.get(key)
            if entry is None or now >= entry.expires - SLACK:
                return None
            self.entries.move_to_end(key)
            return entry

    def store(self, key: Hashable, entry: _Entry) -> None:
        with self.lock:
            self.entries.pop(key, None)
            if len(self.entries) >= self._max_size:
                self.entries.popitem(last=False)
            self.entries[key] = entry

    def land(self, flight: _Flight) -> None:
        with self.lock:
            if self.flights.get(flight.key) is flight:
                del self.flights[flight.key]
        for gate in flight.waiters.copy():
            gate.open()


class Cache(Stateful[_Shelf]):
    """Keeps results by function and arguments, and makes one call at a time for each key.

    Callers who arrive during that call share its result or its error, and errors are not kept.
    If its caller is cancelled, one of the others makes the call instead. Everyone gets the same
    object, as with `functools.cache`. A result that reading uses up, such as a generator or a
    file, is neither kept nor shared. It emits `"cache_hit"`, `"cache_miss"` and `"cache_stale"`.

    Args:
        ttl: How long a result is used. Zero only shares calls that overlap.
        key: Gets the call's arguments, and returns what identifies them, which must be hashable.
            By default, the arguments themselves and their types, so that 1 and True differ.
        max_size: The most results to keep. The one unused for longest goes first.
        stale_on_error: How long past its `ttl` a result may stand in for a call that fails.
        name: Tells it from others, in events, errors and metrics.
    """

    def __init__(
        self,
        ttl: Duration,
        *,
        key: Callable[..., Hashable] | None = None,
        max_size: int = 1024,
        stale_on_error: Duration | None = None,
        name: str | None = None,
    ) -> None:
        self.name = check_name(name)
        self._ttl = to_seconds(ttl, "ttl")
        self._key = plain_function(key, "key")
        self._max_size = whole_number(max_size, "max_size")
        self._grace = 0 if stale_on_error is None else to_seconds(stale_on_error, "stale_on_error")
        self._start()

    def _new_state(self) -> _Shelf:
        return _Shelf(self._max_size)

    def clear(self) -> None:
        """Forget every result, and those of the calls that are running now."""
        self._give_order("clear")

    def _obey(self) -> None:
        self._state = self._new_state()

    def forgettable_at(self, last_call: float) -> float:
        with (shelf := self._state).lock:
            ends = (entry.expires + self._grace for entry in shelf.entries.values())
            return max(ends, default=-math.inf)

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        if context.streaming:
            return await call(context)
        shelf, key = self._state, self._key_of(context)
        if (entry := shelf.fresh(key, context.now())) is not None:
            return self._hit(entry.value, context)
        if self._key is None and has_one_shot_argument(*cast("Frame", context).invocation()):
            return await call(context)  # the same object will hold other items next time
        try:
            return await releasing(shelf.land, _Flight(key), self._fetch, shelf, call, context)
        except Exception as error:
            entry = shelf.entries.get(key) if self._grace else None
            is_usable = entry is not None and context.now() < entry.expires + self._grace - SLACK
            if entry is None or not is_usable or context.origin(error) == "caller":
                raise
            context.emit(Event("cache_stale", self, outcome=Failure(error)))
            return entry.value

    def _hit(self, value: object, context: StrategyContext) -> object:
        cast("Frame", context).spare()
        context.emit(Event("cache_hit", self))
        return value

    def _key_of(self, context: StrategyContext) -> Hashable:
        args, kwargs = context.args, context.kwargs
        key: Any
        if self._key is None:
            named = tuple((name, kwargs[name], type(kwargs[name])) for name in sorted(kwargs))
            key = context.fn, args, tuple(map(type, args)), named
        else:
            key = context.fn, self._key(*args, **kwargs)
        try:
            hash(key)
        except TypeError as error:
            raise MisuseError(
                f"Cache cannot look this call up ({error}). "
                "Give it key=, a function from the call's arguments to something hashable."
            ) from None
        return cast("Hashable", key)

    async def _fetch(
        self, own: _Flight, shelf: _Shelf, call: Call, context: StrategyContext
    ) -> Any:
        """Share the call that is in flight for this key, or make `own` that call."""
        frame = cast("Frame", context)
        while True:
            gate = context.gate()
            with shelf.lock:
                if (entry := shelf.fresh(own.key, context.now())) is not None:
                    value = entry.value
                    break
                flight = shelf.flights.setdefault(own.key, own)
                flight.waiters.add(gate)
            if flight is own:
                return await self._lead(own, shelf, call, context)
            # A leader outside this batch may be waiting for the batch's own place or lock.
            if flight.id in _INSIDE.get() or RUNNING.get() not in (None, flight.batch):
                return await call(context)
            try:
                await context.wait(gate)
            finally:
                flight.waiters.discard(gate)
            if not flight.is_shared:
                return await call(context)
            if flight.is_banned and flight.outcome is not None:
                frame.ban(math.inf)
            if isinstance(flight.outcome, Failure):
                frame.spare()
                # Many callers raise this one object; its traceback must not grow with each.
                raise flight.outcome.error.with_traceback(flight.traceback)
            if flight.outcome is not None:
                value = flight.outcome.value
                break
        return self._hit(value, context)

    async def _lead(
        self, flight: _Flight, shelf: _Shelf, call: Call, context: StrategyContext
    ) -> Any:
        context.emit(Event("cache_miss", self))
        entered = _INSIDE.set((*_INSIDE.get(), flight.id))
        try:
            value = await call(context)
        except Exception as error:
            if context.origin(error) != "caller":
                flight.outcome, flight.traceback = Failure(error), error.__traceback__
            raise
        finally:
            flight.is_banned = bool(cast("Frame", context).noted().bans)
            # An abandoned coroutine is closed in whichever context the collector runs in.
            with contextlib.suppress(ValueError):
                _INSIDE.reset(entered)
        if any(True for _ in one_shots_in(value)):
            flight.is_shared = False
            return value
        flight.outcome = Success(value)
        if self._ttl or self._grace:
            shelf.store(flight.key, _Entry(value, context.now() + self._ttl))
        return value
