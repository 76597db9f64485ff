"""The strategy protocol: what a strategy is, what it is given, and what it reports."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

from carpool._core.clock import Clock
from carpool._core.context import ExecutionContext
from carpool._core.durations import Duration
from carpool._core.options import wrong_type
from carpool.resilience._errors import RejectedError, strategy_name
from carpool.resilience._outcome import Outcome

_E = TypeVar("_E", bound=RejectedError)

# Times this close, in seconds, are the same: sums of delays are not exact in floating point.
SLACK = 1e-9

Origin: TypeAlias = Literal["call", "timeout", "rejection", "caller"]
Discard: TypeAlias = Callable[[Any], object]


@dataclass(frozen=True, slots=True)
class Event:
    """Something that a strategy did.

    Attributes:
        kind: What happened. Each strategy lists its kinds, and your own may add more.
        strategy: The strategy that did it.
        outcome: What is being retried or replaced, or the error of a timeout or rejection.
        attempt: Which retry or hedge is about to start, from 1. On giving up, the attempts made.
        delay: Seconds until the retry.
        state: The circuit's new state.
        limit: The new limit of an `AdaptiveConcurrency`.
        reason: Why a `Retry` gave up.
        pipeline: The `name=` of the pipeline. `emit` fills this in, and the next.
        function: The qualified name of the function that was called.
    """

    kind: str
    strategy: Strategy
    _: KW_ONLY
    outcome: Outcome[Any] | None = None
    attempt: int | None = None
    delay: float | None = None
    state: str | None = None
    limit: int | None = None
    reason: str | None = None
    pipeline: str | None = None
    function: str | None = None

    @property
    def name(self) -> str | None:
        """The `name=` of the strategy."""
        return strategy_name(self.strategy)


class Tracker(Protocol):
    """What became of the calls in a `with context.track()` block."""

    @property
    def spared(self) -> bool:
        """Whether the service was left alone: the call was rejected, answered by a `Cache`, or
        given up in a queue."""

    @property
    def latency(self) -> float:
        """Seconds from the function's first start until now, or until a stream's first item."""

    def __enter__(self) -> Tracker: ...
    def __exit__(self, *_: object) -> None: ...


class Gate(Protocol):
    """One wake-up for one waiter. `StrategyContext.gate` makes one, and `wait` waits at it."""

    def open(self) -> bool:
        """Wake the waiter, from any thread. False if it cannot wake, as its loop is closed."""


class StrategyContext(ExecutionContext):
    """A strategy's view of one execution. Its waits serve async and blocking callers alike."""

    __slots__ = ()

    @property
    @abstractmethod
    def fn(self) -> Callable[..., Any]:
        """The function that is called."""

    @property
    @abstractmethod
    def args(self) -> tuple[Any, ...]:
        """The positional arguments of the call."""

    @property
    @abstractmethod
    def kwargs(self) -> Mapping[str, Any]:
        """The keyword arguments of the call."""

    @property
    @abstractmethod
    def blocking(self) -> bool:
        """True under the `_sync` methods, where there is no event loop to await."""

    @property
    @abstractmethod
    def streaming(self) -> bool:
        """True under `stream` and `stream_sync`, where `call` returns None when the stream ends."""

    @property
    @abstractmethod
    def committed(self) -> bool:
        """True once a stream has given an item. Its errors must then reach the caller."""

    @property
    @abstractmethod
    def data(self) -> dict[object, Any]:
        """Notes that last for this execution. Use your strategy as the key."""

    @property
    @abstractmethod
    def clock(self) -> Clock:
        """The pipeline's clock. Keep this, and not the context, to tell the time between calls."""

    @abstractmethod
    def now(self) -> float:
        """The time on the pipeline's clock, in seconds."""

    @abstractmethod
    async def sleep(self, duration: Duration) -> None:
        """Wait on the pipeline's clock. Raises the signal's reason as soon as it aborts."""

    @abstractmethod
    def gate(self) -> Gate:
        """A new gate, by which another call can wake this one."""

    @abstractmethod
    async def wait(self, gate: Gate, timeout: Duration | None = None) -> None:
        """`sleep`, until `gate` is opened or `timeout` passes."""

    @abstractmethod
    def raise_if_aborted(self) -> None:
        """`signal.raise_if_aborted()`, but cheaper. Call it before you replace an error."""

    @abstractmethod
    def origin(self, error: Exception) -> Origin:
        """Where an error that `call` raised comes from.

        Returns:
            `"timeout"` or `"rejection"` if an inner strategy of this pipeline raised it.
                `"caller"` if the call was cancelled, aborted from outside or made wrongly, so that
                the error says nothing about the service. Otherwise `"call"`.
        """

    @abstractmethod
    def track(self, on_start: Callable[[], object] | None = None) -> Tracker:
        """Follow a `call`, to count or charge only one that reached the service.

        `on_start` is called just before the function, which may be after further queues.
        """

    @abstractmethod
    def on_retry_after(self, callback: Callable[[float], object], /) -> None:
        """Have `callback` get the seconds of each `Retry-After` that this execution learns of."""

    @abstractmethod
    def report_retry_after(self, outcome: Outcome[Any], seconds: float | None = None) -> None:
        """Tell the limits around this call of the wait that `outcome` asks for, if any.

        Pass `seconds` if you have read that yourself. A wait counts for an hour at most.
        """

    @abstractmethod
    def emit(self, event: Event) -> None:
        """Hand `event` to the pipeline's `on_event`."""

    @abstractmethod
    def reject(self, strategy: Strategy, error: _E) -> _E:
        """Report that `strategy` refuses the call. Returns `error`, for you to raise."""

    @abstractmethod
    async def discard(self, result: object, on_discard: Discard | None = None) -> bool:
        """Release a result that nobody will see, by `on_discard` and the execution's callback.

        Their errors are logged. Returns False if there is neither.
        """


Call: TypeAlias = Callable[[StrategyContext], Awaitable[Any]]


class Strategy(Protocol):
    """A rule around a call. Any object with this one method can go in a pipeline.

    It may also have a `name`, for events and errors, and define `fast_path()` beside `run`; see
    `FastPath`. `PerKey` looks for a `forgettable_at` method.
    """

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        """Return the result. `await call(context)` runs the inner strategies and the function.

        Await nothing else but the context's methods, and it works for blocking callers too.
        """


@dataclass(frozen=True, kw_only=True)
class FastPath:
    """A strategy's promise that a first attempt which succeeds has no need of its `run`.

    A strategy opts in by returning one from `fast_path()`, defined in the same class as `run`, so
    a subclass that overrides `run` is opted out. If all of a pipeline's strategies opt in, the
    first attempt is made without them. Should it raise, they all run, and their first `call` raises
    that error. They may be followed by a `CircuitBreaker`, and then by a `Timeout`.
    """


def check_name(name: object) -> str | None:
    if name is None or (isinstance(name, str) and name.strip() and name.isprintable()):
        return name
    if isinstance(name, str):
        raise ValueError(f"name must be printable text that is not blank, not {name!r}")
    raise wrong_type("name", "text", name)


def check_strategy(strategy: Strategy, name: str = "a strategy") -> Strategy:
    if isinstance(strategy, type):
        raise TypeError(f"{name} must be an instance: write {strategy.__name__}(...)")
    if callable(getattr(strategy, "run", None)):
        return strategy
    if hasattr(strategy, "execute_sync"):
        raise TypeError(
            "a Pipeline is not a strategy: nest it, as outer.execute(inner.execute, fn)"
        )
    raise wrong_type(name, "an object with `async def run(call, context)`", strategy)
