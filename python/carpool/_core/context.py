"""What running code can learn about the pipeline execution that it is in."""

from abc import abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from carpool._core.signal import AMBIENT, Ambient, Signal

# The batch that this code runs in, or None. Others may be waiting for its place or its lock.
RUNNING: ContextVar[Any] = ContextVar("carpool.batch", default=None)


class ExecutionContext:
    """One attempt of a pipeline execution, as `current_context()` returns it.

    An execution is one call of `execute` or its kin. An attempt is one call of the function.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def attempt(self) -> int:
        """How many times this execution called the function before, so 0 at first."""

    @property
    @abstractmethod
    def signal(self) -> Signal:
        """Aborts when a strategy or the caller gives up on this attempt."""

    @property
    @abstractmethod
    def remaining(self) -> float | None:
        """Seconds to the nearest deadline, those of enclosing executions included; or None."""

    @property
    @abstractmethod
    def repeatable(self) -> bool:
        """Whether this execution may start another attempt."""

    @abstractmethod
    def set_repeatable(self, repeatable: bool, /) -> None:
        """Forbid further attempts, before a step that must not happen twice; or allow them again.

        `Retry` and `Hedging` then pass this attempt's outcome on. Any other strategy that calls
        again gets `NotRepeatableError`. That binds enclosing executions too. In a hedge that comes
        second, it raises `NotRepeatableError`. True also vouches for a one-shot iterator among the
        arguments.
        """

    @abstractmethod
    def on_discard(self, callback: Callable[[Any], object], /) -> None:
        """Have `callback(result)` release each result of this execution that a strategy drops.

        It is for code that cannot choose the strategies' own `on_discard=`. It may be async,
        unless the caller is blocking. A later callback replaces an earlier one.
        """

    def __repr__(self) -> str:
        return f"<ExecutionContext attempt={self.attempt} remaining={self.remaining}>"


class AmbientContext(Ambient, ExecutionContext):
    """An execution context, as one of the things that code runs inside."""

    __slots__ = ()


def current_context() -> ExecutionContext | None:
    """The context of the pipeline execution that this code runs in, or None outside any."""
    node = AMBIENT.get()
    # Asking for the signal also makes it. The context may be kept past its end, when it would be
    # too late to learn what aborted in time.
    while node is not None:
        if isinstance(node, AmbientContext) and node.known_signal() is not None:
            return node
        node = node.parent
    return None
