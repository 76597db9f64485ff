"""Signals, which say "give up", and the scopes that make work obey them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import TracebackType
from typing import Any, TypeAlias

from carpool._core.durations import Duration, to_seconds
from carpool._core.errors import AbortedError
from carpool._core.options import function, plain_function, wrong_type

# The innermost execution or scope.
AMBIENT: ContextVar[Ambient | None] = ContextVar("carpool", default=None)

# Held only to set a field once. Re-entrant, because a SIGINT handler may abort a signal.
SET_ONCE = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=SET_ONCE.acquire, after_in_parent=SET_ONCE.release, after_in_child=SET_ONCE.release
    )

_log = logging.getLogger("carpool")

Callback: TypeAlias = Callable[[BaseException], object]


class Signal:
    """Tells work to give up. It aborts once, for good, and is safe across threads."""

    __slots__ = ("__weakref__", "_callbacks", "_reason", "_traceback")

    def __init__(self) -> None:
        self._reason: BaseException | None = None
        self._traceback: TracebackType | None = None
        # Shared with native code, with no lock: a subscriber stores its entry and then reads
        # `_reason`, abort does the reverse, and whoever pops an entry is the one to call it.
        self._callbacks: dict[object, Callback | _Link] = {}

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

        `fn` gets the reason if it needs an argument. An error in it is logged. It runs in the
        thread that aborts, which for a blocking `Timeout` is one that serves that call alone.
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
        repeated = isinstance(outer, Scope) and outer.signal is self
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
        # Followers are walked with a stack, since scopes can nest deeper than calls may.
        stack = [self._mark(reason, traceback)]
        interrupt = None
        while stack:
            callback = next(stack[-1], None)
            if callback is None:
                stack.pop()
            elif isinstance(callback, _Link):
                if (follower := callback.follower()) is not None:
                    stack.append(Signal._mark(follower, reason, traceback))
            else:
                try:
                    _call(callback, reason)
                except (KeyboardInterrupt, SystemExit) as error:
                    interrupt = error
        if interrupt is not None:
            raise interrupt

    def _mark(
        self, reason: BaseException, traceback: TracebackType | None
    ) -> Iterator[Callback | _Link]:
        """Set the reason, unless there is one, and take the callbacks one at a time."""
        with SET_ONCE:
            if self._reason is not None:
                return
            self._traceback = traceback
            self._reason = reason
        for token in self._callbacks.copy():
            if (callback := self._callbacks.pop(token, None)) is not None:
                yield callback

    def _subscribe(self, token: object, callback: Callback) -> None:
        self._callbacks[token] = callback
        if self._reason is not None and self._callbacks.pop(token, None) is not None:
            _call(callback, self._reason)

    def _follow(self, source: Signal) -> _Link:
        link = _Link(self, source._callbacks)
        source._callbacks[link.token] = link
        if source._reason is not None:
            link.cut()
            self._abort(source._reason, source._traceback)
        return link


class LinkedSignal(Signal):
    """A signal that aborts when any of its sources does. It holds them; they do not hold it."""

    __slots__ = ("_links", "sources")

    def __init__(self, *sources: Signal) -> None:
        super().__init__()
        self.sources = sources
        self._links = [self._follow(source) for source in sources]

    def give_up(self, reason: BaseException) -> None:
        """`abort`, for a reason whose traceback so far is of no interest."""
        self._abort(reason, None)

    def subscribe(self, token: object, callback: Callback) -> None:
        """`add_callback` for carpool's own waits, which go on when the signal retires."""
        self._subscribe(token, callback)

    def unsubscribe(self, token: object) -> None:
        self._callbacks.pop(token, None)

    def retire(self) -> None:
        """The attempt that owned this signal is over, so a later abort must not reach its
        callbacks. Loads and executions that outlive it still need to hear from the sources.
        """
        if self._reason is None:
            for token in self._callbacks.copy():
                if isinstance(token, _UserCallback):
                    self._callbacks.pop(token, None)
        if self._reason is not None or not self._callbacks:
            for link in self._links:
                link.cut()


class _Link:
    """A follower's entry among the callbacks of its source. It goes when the follower is freed."""

    __slots__ = ("_pop", "follower", "token")

    def __init__(self, follower: Signal, callbacks: dict[object, Callback | _Link]) -> None:
        self.token = object()
        # No Python code runs when the follower is freed: a Ctrl-C that landed there would be lost.
        self._pop: Callable[[Any], object] = functools.partial(callbacks.pop, self.token)
        self.follower = weakref.ref(follower, self._pop)

    def cut(self) -> None:
        self._pop(None)


def _call(callback: Callable[[BaseException], object], reason: BaseException) -> None:
    try:
        callback(reason)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:
        _log.exception("the signal callback %r failed", callback)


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


class Ambient:
    """A scope or an execution that code runs inside. They nest, and each knows its parent."""

    # Native code reads `_obeyed`, and failing that calls `_resolve()`, just as `obeyed` does.
    __slots__ = ("_obeyed", "parent")

    parent: Ambient | None
    _obeyed: Signal | None

    def obeyed(self) -> Signal | None:
        """The one signal that stands for this and everything live around it."""
        return self._obeyed or self._resolve()

    def known_signal(self) -> Signal | None:
        """`obeyed`, if that can be told without asking the parent."""
        return self._obeyed

    def within(self, outer: Signal | None) -> Signal | None:
        """`obeyed`, given the parent's."""
        return outer

    def _resolve(self) -> Signal | None:
        unknown = []
        node: Ambient | None = self
        signal = None
        while node is not None and (signal := node.known_signal()) is None:
            unknown.append(node)
            node = node.parent
        for node in reversed(unknown):
            signal = node.within(signal)
        return signal


class Scope(Ambient):
    """One `with signal.scope():`. It lasts as long as any task that was started inside."""

    __slots__ = ("_joined", "settled", "signal")

    def __init__(self, signal: Signal, parent: Ambient | None) -> None:
        self.signal = signal
        self.parent = parent
        self._joined: LinkedSignal | None = None
        self._obeyed = signal if parent is None else None
        # An enclosing execution may end first, which changes what there is to obey.
        self.settled: bool = parent is None or (isinstance(parent, Scope) and parent.settled)

    def within(self, outer: Signal | None) -> Signal:
        if outer is None:
            return self.signal
        joined = self._joined
        if joined is None or joined.sources[0] is not outer:
            joined = self._joined = LinkedSignal(outer, self.signal)
        if self.settled:
            self._obeyed = joined
        return joined


def obeyed_signal() -> Signal | None:
    """The one signal that the running code obeys, if any."""
    ambient = AMBIENT.get()
    return None if ambient is None else ambient.obeyed()
