"""The strategy protocol, and the context through which a strategy waits and reports."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from carpool._core.context import ExecutionContext, Invocation
from carpool._core.durations import Duration, to_seconds
from carpool._core.errors import AbortedError
from carpool.resilience._errors import RejectedError
from carpool.resilience._events import Event, report
from carpool.resilience._gate import Gate, LoopGate, ThreadGate
from carpool.resilience._outcome import Failure

if TYPE_CHECKING:
    from carpool.resilience._strategies.circuit_breaker import Window
    from carpool.resilience._strategies.timeout import Expiry

_E = TypeVar("_E", bound=RejectedError)

# The ways in which a caller stops waiting for a call.
CANCELLATIONS = (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit)

# Times this close, in seconds, are the same: sums of delays are not exact in floating point.
SLACK = 1e-9


class StrategyContext(ExecutionContext):
    """A strategy's view of one execution: `attempt`, `signal` and `remaining`, and more."""

    # One class serves the root and every branch: the interpreter's caches hold one type each.
    __slots__ = (
        "_blocking",
        "_cancelling",
        "_expiry",
        "_failure",
        "_interruption",
        "_on_event",
        "_task",
        "_window",
    )

    # Only the root has these.
    _blocking: bool
    _on_event: Callable[[Event], object] | None
    _failure: BaseException | None  # see `Chain`
    _window: Window | None  # with `_failure`: the spell in which the breaker let that attempt in
    _interruption: Exception | None  # an error that stands in for the caller's cancellation
    # Only a Timeout's branch has these: the task to cancel (None in any other context), and its
    # count of cancellations that are no concern of this call.
    _task: asyncio.Task[Any] | None
    _cancelling: int
    _expiry: Expiry | None

    @property
    def args(self) -> tuple[Any, ...]:
        """The positional arguments of the call."""
        return self._invocation()[1]

    @property
    def kwargs(self) -> Mapping[str, Any]:
        """The keyword arguments of the call."""
        return self._invocation()[2]

    @property
    def blocking(self) -> bool:
        """True under `execute_sync` and `settle_sync`, where there is no event loop to await."""
        return (self._root or self)._blocking

    def now(self) -> float:
        """The time on the pipeline's clock, in seconds."""
        return self._clock.now()

    async def sleep(self, duration: Duration) -> None:
        """Wait on the pipeline's clock. Raises the signal's reason as soon as it aborts."""
        await self._wait(self._gate(), to_seconds(duration, "duration"))

    def emit(self, event: Event) -> None:
        """Hand `event` to the pipeline's `on_event`."""
        report((self._root or self)._on_event, event)

    def _invocation(self) -> Invocation:
        call = (self._root or self)._call
        if call is None:
            raise RuntimeError("this execution is over; a strategy must finish its calls first")
        return call

    def _branch(self) -> StrategyContext:
        """A context that can be given up alone. Its maker must `_end` it."""
        branch = StrategyContext()
        branch._root = self if self._root is None else self._root
        branch._parent = self
        branch._clock = self._clock
        branch._ended = False
        branch._attempt = branch._deadline = branch._reason = None
        branch._signal = branch._obeyed = branch._task = None
        return branch

    def _abandon(self, why: str = "the caller was cancelled") -> None:
        """Abort the signal after a cancellation, with an enclosing reason if there is one."""
        reason = self.signal.reason if self._is_aborted() else None
        self._give_up(AbortedError(why) if reason is None else reason)

    def _raise_if_aborted(self) -> None:
        if self._is_aborted():
            self.signal.raise_if_aborted()

    def _gate(self) -> Gate:
        return ThreadGate() if self.blocking else LoopGate()

    async def _wait(self, gate: Gate, seconds: float) -> None:
        """Wait until `gate` is opened or `seconds` pass, unless the signal aborts."""
        signal = self.signal
        try:
            signal._subscribe(gate, gate.interrupt)
            await gate.wait(self._clock, seconds)
        finally:
            signal._callbacks.pop(gate, None)
        signal.raise_if_aborted()

    def _rejection(self, strategy: Strategy, error: _E) -> _E:
        self.emit(Event("rejection", strategy, outcome=Failure(error)))
        return error


Call: TypeAlias = Callable[[StrategyContext], Awaitable[Any]]


class Strategy(Protocol):
    """A rule around a call. Any object with this one method can go in a pipeline."""

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        """Return the result. `await call(context)` runs the inner strategies and the function.

        Await nothing else but `context.sleep`, and the strategy works for blocking callers too.
        """
