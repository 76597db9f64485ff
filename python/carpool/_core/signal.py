"""Signals, which say "give up", and the scopes that make work obey them."""

from __future__ import annotations

import contextlib
import inspect
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import TracebackType
from typing import TYPE_CHECKING

from carpool._core.durations import Duration, to_seconds
from carpool._core.errors import AbortedError
from carpool._core.options import function, plain_function, wrong_type

if TYPE_CHECKING:
    from carpool._core.context import ExecutionContext

# The innermost execution or scope. Native code reads its `_obeyed`, and failing that calls its
# `_resolve()`, just as `obeyed_signal` does.
AMBIENT: ContextVar[ExecutionContext | Scope | None] = ContextVar("carpool", default=None)

# Held only to set a field once. Re-entrant, because a SIGINT handler may abort a signal.
SET_ONCE = threading.RLock()

_log = logging.getLogger("carpool")


class Signal:
    """Tells work to give up. It aborts once, for good, and is safe across threads."""

    __slots__ = ("__weakref__", "_callbacks", "_reason", "_sources", "_traceback")

    def __init__(self) -> None:
        self._reason: BaseException | None = None
        self._traceback: TracebackType | None = None
        # Shared with native code, with no lock: a subscriber stores its entry and then reads
        # `_reason`, abort does the reverse, and whoever pops an entry is the one to call it.
        self._callbacks: dict[object, Callable[[BaseException], object]] = {}
        self._sources: tuple[tuple[Signal, object], ...] = ()

    @property
    def aborted(self) -> bool:
        """Whether `abort` has been called."""
        return self._reason is not None

    @property
    def reason(self) -> BaseException | None:
        """The exception that work which gives up raises; None until the signal aborts."""
        return self._reason

    def abort(self, reason: BaseException | type[BaseException] | str | None = None) -> None:
        """Abort and run the callbacks, in this thread. Only the first call counts.

        The reason is an exception, an exception class, or the text for an `AbortedError`.
        """
        if reason is None:
            reason = AbortedError()
        elif isinstance(reason, str):
            reason = AbortedError(reason)
        elif isinstance(reason, type) and issubclass(reason, BaseException):
            reason = reason()
        elif not isinstance(reason, BaseException):
            raise wrong_type("reason", "an exception or text", reason)
        self._abort(reason, reason.__traceback__)

    def raise_if_aborted(self) -> None:
        """Raise the reason, if there is one."""
        if self._reason is not None:
            # Many callers raise this one object; its traceback must not grow with each.
            raise self._reason.with_traceback(self._traceback)

    def add_callback(
        self, fn: Callable[[], object] | Callable[[BaseException], object], /
    ) -> Callable[[], None]:
        """Call `fn` on abort, or now if that has happened. Returns a function that removes it.

        `fn` gets the reason if it needs an argument. An error in it is logged.
        """
        callback = _UserCallback(plain_function(function(fn, "fn"), "fn"))
        self._subscribe(callback, callback)

        def remove() -> None:
            self._callbacks.pop(callback, None)

        return remove

    def wait(self, timeout: Duration | None = None) -> bool:
        """Block until the signal aborts or `timeout` passes in real time. Returns `aborted`."""
        seconds = threading.TIMEOUT_MAX if timeout is None else to_seconds(timeout, "timeout")
        # Unlike an Event, a bare lock can be released by a signal handler on the waiting thread.
        gate = threading.Lock()
        gate.acquire()
        try:
            self._subscribe(gate, lambda _: gate.release())
            gate.acquire(timeout=min(seconds, threading.TIMEOUT_MAX))
        finally:
            self._callbacks.pop(gate, None)
        return self.aborted

    @contextlib.contextmanager
    def scope(self) -> Iterator[Signal]:
        """Make the loads and pipeline executions of a `with` block obey this signal.

        Tasks started in the block go on obeying it, and nested scopes obey all their signals.
        """
        outer = AMBIENT.get()
        repeated = isinstance(outer, Scope) and outer._signal is self
        token = AMBIENT.set(outer if repeated else Scope(self, outer))
        try:
            yield self
        finally:
            # An abandoned coroutine is closed in whichever context the collector runs in.
            with contextlib.suppress(ValueError):
                AMBIENT.reset(token)

    def __repr__(self) -> str:
        state = "not aborted" if self._reason is None else f"aborted: {self._reason!r}"
        return f"<Signal {state}>"

    def _abort(self, reason: BaseException, traceback: TracebackType | None) -> None:
        with SET_ONCE:
            if self._reason is not None:
                return
            self._traceback = traceback
            self._reason = reason
        interrupt = None
        for token in self._callbacks.copy():
            try:
                self._deliver(token, reason)
            except (KeyboardInterrupt, SystemExit) as error:
                interrupt = error
        if interrupt is not None:
            raise interrupt

    def _subscribe(self, token: object, callback: Callable[[BaseException], object]) -> None:
        self._callbacks[token] = callback
        if self._reason is not None:
            self._deliver(token, self._reason)

    def _deliver(self, token: object, reason: BaseException) -> None:
        callback = self._callbacks.pop(token, None)
        if callback is None:
            return
        try:
            callback(reason)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:
            _log.exception("the signal callback %r failed", callback)

    def _follow(self, source: Signal) -> None:
        """Abort when `source` does. The link goes when this signal is freed or retired."""
        token = object()
        callbacks = source._callbacks
        follower = weakref.ref(self, lambda _: callbacks.pop(token, None))

        def pass_on(reason: BaseException) -> None:
            if (signal := follower()) is not None:
                signal._abort(reason, signal._traceback_of(reason))

        self._sources += ((source, token),)
        source._subscribe(token, pass_on)

    def _traceback_of(self, reason: BaseException) -> TracebackType | None:
        return next((s._traceback for s, _ in self._sources if s._reason is reason), None)

    def _retire(self) -> None:
        """The attempt that owned this signal is over, so a later abort must not reach its
        callbacks. Loads and executions that outlive it still need to hear from the sources.
        """
        if self._reason is not None:
            self._unfollow()
            return
        for token in self._callbacks.copy():
            if isinstance(token, _UserCallback):
                self._callbacks.pop(token, None)
        if not self._callbacks:
            self._unfollow()

    def _unfollow(self) -> None:
        for source, token in self._sources:
            source._callbacks.pop(token, None)


class _UserCallback:
    """Passes the reason only to a function that needs it. Most are removed without being called,
    so the signature is not read until then.
    """

    __slots__ = ("_fn",)

    def __init__(self, fn: Callable[..., object]) -> None:
        self._fn = fn

    def __call__(self, reason: BaseException) -> object:
        try:
            inspect.signature(self._fn).bind()
        except TypeError:
            return self._fn(reason)
        except ValueError:
            # Built-ins such as `deque.append` and `socket.close` publish no signature.
            with contextlib.suppress(TypeError):
                return self._fn()
            return self._fn(reason)
        return self._fn()

    def __repr__(self) -> str:
        return repr(self._fn)


class Scope:
    """One `with signal.scope():`. It lasts as long as any task that was started inside."""

    __slots__ = ("_joined", "_obeyed", "_parent", "_settled", "_signal")

    def __init__(self, signal: Signal, parent: ExecutionContext | Scope | None) -> None:
        self._signal = signal
        self._parent = parent
        self._joined: Signal | None = None
        self._obeyed = signal if parent is None else None
        # An enclosing execution may end first, which changes what there is to obey.
        self._settled: bool = parent is None or (isinstance(parent, Scope) and parent._settled)

    def _resolve(self) -> Signal:
        outer = obeyed_signal(self._parent)
        if outer is None:
            return self._signal
        joined = self._joined
        if joined is None or joined._sources[0][0] is not outer:
            joined = Signal()
            joined._follow(outer)
            joined._follow(self._signal)
            self._joined = joined
        if self._settled:
            self._obeyed = joined
        return joined


def obeyed_signal(ambient: ExecutionContext | Scope | None) -> Signal | None:
    """The one signal that stands for `ambient` and everything live around it."""
    return None if ambient is None else ambient._obeyed or ambient._resolve()
