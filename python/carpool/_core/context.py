"""What running code can learn about the pipeline execution that it is in."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import Token
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast

from carpool._core.signal import AMBIENT, SET_ONCE, Scope, Signal, obeyed_signal

if TYPE_CHECKING:
    from carpool._core.clock import Clock

__all__ = [
    "AMBIENT",
    "ExecutionContext",
    "Invocation",
    "current_context",
    "get_ambient",
    "live_ambient",
    "set_ambient",
]

# Calling a method of an imported name binds it anew each time.
get_ambient, set_ambient, _reset_ambient = AMBIENT.get, AMBIENT.set, AMBIENT.reset

Invocation: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class ExecutionContext:
    """One attempt of a pipeline execution, as `current_context()` returns it."""

    # Contexts form a tree: a root for the execution, and a branch for each part of it that can be
    # given up alone. They are made for every call, so they have no __init__ (the pipeline fills
    # them in) and no signal until someone asks.
    __slots__ = (
        "_attempt",
        "_call",
        "_clock",
        "_deadline",
        "_enclosing",
        "_ended",
        "_obeyed",
        "_parent",
        "_reason",
        "_root",
        "_signal",
    )

    _root: Self | None  # None in the root itself, so that it needs no cycle collector
    _parent: ExecutionContext | Scope | None
    _clock: Clock
    _attempt: int | None  # in the root, the attempts so far; None in a branch that made no call
    _deadline: float | None
    _ended: bool
    _reason: BaseException | None  # why this very context was given up, not one around it
    _signal: Signal | None
    _obeyed: Signal | None  # `_signal`, until the context ends
    # Only the root has these: what is called, until the end; and the signal that the caller obeys.
    _call: Invocation | None
    _enclosing: Signal | None

    @property
    def attempt(self) -> int:
        """How many times this execution called the function before, so 0 at first."""
        return ((self._root or self)._attempt or 0) if self._attempt is None else self._attempt

    @property
    def signal(self) -> Signal:
        """Aborts when a strategy or the caller gives up on this attempt."""
        return self._signal or self._make_signal()

    @property
    def remaining(self) -> float | None:
        """Seconds to the nearest deadline, those of enclosing executions included; or None."""
        nearest = math.inf
        node: ExecutionContext | Scope | None = self
        while node is not None:
            if (
                isinstance(node, ExecutionContext)
                and node._deadline is not None
                and (node is self or node._is_live())
            ):
                nearest = min(nearest, node._deadline - node._clock.now())
            node = node._parent
        return None if nearest == math.inf else max(nearest, 0.0)

    def __repr__(self) -> str:
        return f"<ExecutionContext attempt={self.attempt} remaining={self.remaining}>"

    def _is_live(self) -> bool:
        """Whether tasks started here are still inside. Those of an abandoned attempt stay, and
        so stay aborted, until the whole execution is over.
        """
        if not self._ended:
            return True
        return self._reason is not None and (self._root or self)._call is not None

    def _trunk(self) -> ExecutionContext | None:
        """The context that this one branched from, or None for the root."""
        return None if self._root is None else cast("ExecutionContext", self._parent)

    def _source(self) -> Signal | None:
        """The signal that stands for everything around this context."""
        trunk = self._trunk()
        return self._enclosing if trunk is None else trunk.signal

    def _resolve(self) -> Signal | None:
        return self.signal if self._is_live() else obeyed_signal(self._parent)

    def _make_signal(self) -> Signal:
        signal = Signal()
        source = self._source()
        if self._reason is None and source is not None and not self._ended:
            signal._follow(source)
        with SET_ONCE:
            if self._signal is not None:
                return self._signal
            self._signal = self._obeyed = signal
        # Another thread may have given up or ended this context before it could see the signal.
        if self._reason is not None:
            signal._abort(self._reason, None)
        if self._ended:
            self._obeyed = None
        return signal

    def _is_aborted(self) -> bool:
        """`signal.aborted`, without making a signal."""
        node: ExecutionContext | None = self
        while node is not None:
            if node._reason is not None or (node._signal is not None and node._signal.aborted):
                return True
            node = node._trunk()
        enclosing = (self._root or self)._enclosing
        return enclosing is not None and enclosing.aborted

    def _give_up(self, reason: BaseException) -> None:
        if self._reason is None:
            self._reason = reason
            if self._signal is not None:
                self._signal._abort(reason, None)

    def _end(self, entered: Token[Any] | None = None) -> None:
        """`entered` is the token from making this the ambient context, if that was done."""
        self._ended = True
        if self._signal is not None:
            self._obeyed = None
            self._signal._retire()
        if entered is not None:
            try:  # noqa: SIM105 - suppress() would cost more than the rest of this method
                _reset_ambient(entered)
            except ValueError:
                pass  # An abandoned coroutine is closed in whichever context the collector runs in.


def live_ambient(node: ExecutionContext | Scope | None) -> ExecutionContext | Scope | None:
    """`node`, or the nearest thing around it that has not ended."""
    while isinstance(node, ExecutionContext) and not node._is_live():
        node = node._parent
    return node


def current_context() -> ExecutionContext | None:
    """The context of the pipeline execution that this code runs in, or None outside any."""
    node = live_ambient(get_ambient())
    while isinstance(node, Scope):
        node = live_ambient(node._parent)
    if node is not None and node._signal is None:
        # The context may be kept past its end, when it is too late to learn what aborted in time.
        node._make_signal()
    return node
