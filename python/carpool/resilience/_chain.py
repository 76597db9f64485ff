"""A pipeline's strategies, linked up: how an execution opens, runs and ends."""

import functools
import itertools
from collections.abc import Awaitable, Callable, Sequence
from types import MethodType
from typing import Any, NoReturn

from carpool._core.clock import Clock
from carpool._core.context import Invocation, get_ambient, live_ambient
from carpool._core.signal import obeyed_signal
from carpool.resilience._events import Event
from carpool.resilience._invoke import (
    Misuse,
    NeedsLoopError,
    Stopped,
    invoke,
    invoke_in_branch,
    original,
)
from carpool.resilience._judge import Judging
from carpool.resilience._strategies.circuit_breaker import CircuitBreaker, Window
from carpool.resilience._strategies.timeout import Timeout
from carpool.resilience._strategy import CANCELLATIONS, Call, Strategy, StrategyContext


class Chain:
    """Any execution can run through every strategy. The commonest pipelines have a shortcut too.

    Those are: strategies that only act on an error (most retries and fallbacks), then perhaps a
    breaker, then perhaps a timeout. While the breaker is closed, a success needs only the timeout
    and to be counted. So the first attempt is made with just that, in one context that is its own
    root. If it raises, the whole chain takes over, and its first call raises that error again.
    """

    __slots__ = ("_breaker", "_clock", "_on_event", "_shortcut", "_whole")

    def __init__(
        self,
        strategies: Sequence[Strategy],
        clock: Clock,
        on_event: Callable[[Event], object] | None,
    ) -> None:
        self._clock = clock
        self._on_event = on_event
        dormant = list(itertools.takewhile(_is_dormant, strategies))
        rest = list(strategies[len(dormant) :])
        # Each attempt needs a context of its own, and an innermost Timeout has just made one.
        timed = bool(rest) and type(rest[-1]) is Timeout
        innermost = invoke if timed else invoke_in_branch
        counted = bool(rest) and _only_counts(rest[0])
        self._breaker: Any = None
        self._shortcut: Any = None
        if len(rest) == counted + timed:
            self._breaker = rest[0] if counted else None
            self._shortcut = _link(rest[-1:] if timed else (), innermost)
        replay = functools.partial(_replay, self._breaker, _link(rest, innermost))
        self._whole = _link(dormant, replay)

    async def execute(self, call: Invocation, blocking: bool) -> Any:
        context = self._open(call, blocking)
        breaker = self._breaker
        window: Any = None if breaker is None else breaker._spell
        if self._shortcut is None or (breaker is not None and type(window) is not Window):
            return await self._run(context)
        try:
            result = await self._shortcut(context, context)
        except BaseException as error:
            context = _new_root(context, error, window)
        else:
            context._call = None
            if breaker is not None:
                if self._clock.now() < window.calm_until:
                    next(window.tally)
                else:
                    breaker._record(window, False, context)
            return result
        return await self._run(context)

    def _open(self, call: Invocation, blocking: bool) -> StrategyContext:
        """The root context of a new execution. Raises if the caller has already given up."""
        root = StrategyContext()
        root._call = call
        root._clock = self._clock
        root._on_event = self._on_event
        root._blocking = blocking
        root._attempt = 0
        root._ended = False
        root._root = root._deadline = root._reason = root._enclosing = root._failure = None
        root._signal = root._obeyed = root._task = root._interruption = None
        root._parent = ambient = get_ambient()
        if ambient is not None:
            root._parent = ambient = live_ambient(ambient)
            root._enclosing = enclosing = obeyed_signal(ambient)
            if enclosing is not None:
                enclosing.raise_if_aborted()
                if enclosing._sources:
                    # A retired signal goes on following its sources only while it has a listener.
                    root._make_signal()
        return root

    async def _run(self, root: StrategyContext) -> Any:
        """Run the whole chain, from the root's failure if it has one, and end the execution."""
        try:
            return await self._whole(root)
        except CANCELLATIONS:
            root._abandon()
            raise
        finally:
            root._call = None
            root._end()

    def drive(self, call: Invocation) -> Any:
        """Execute with no loop: blocking waits never suspend, so one step finishes the chain."""
        steps = self.execute(call, True)
        try:
            steps.send(None)
        except StopIteration as done:
            return done.value
        except Stopped as stopped:
            raise original(stopped) from None
        except Misuse as misuse:
            raise misuse.args[0] from None
        steps.close()
        raise NeedsLoopError(
            "a strategy awaited something that needs an event loop. "
            "In a blocking call it may await only call(context) and context.sleep()."
        )


def _is_dormant(strategy: Strategy) -> bool:
    return isinstance(strategy, Judging) and strategy._is_dormant()


def _only_counts(strategy: Strategy) -> bool:
    return type(strategy) is CircuitBreaker and strategy._on_result is None


def _link(strategies: Sequence[Strategy], call: Call) -> Call:
    for strategy in reversed(strategies):
        call = MethodType(strategy.run, call)  # a partial, but cheaper to call
    return call


def _new_root(
    first: StrategyContext, error: BaseException, window: Window | None
) -> StrategyContext:
    """Put a root above the attempt that raised on the shortcut, for the chain to go on from."""
    root = first._branch()
    root._root, root._parent, root._enclosing = None, first._parent, first._enclosing
    root._call, root._on_event, root._blocking = first._call, first._on_event, first._blocking
    root._failure, root._window, root._interruption = error, window, first._interruption
    root._attempt = 1
    if root._enclosing is not None:
        root._make_signal()  # takes over from the attempt's as a listener; see `_open`
    first._parent = first._root = root
    first._call = None
    return root


def _replay(breaker: Any, call: Call, root: StrategyContext) -> Awaitable[Any]:
    if root._failure is None:
        return call(root)
    if breaker is None:
        return _fail_again(root)
    return breaker.run(_fail_again, root, _admitted=root._window)  # type: ignore[no-any-return]


def _fail_again(root: Any) -> NoReturn:
    cause = root._failure.__context__
    try:
        raise root._failure
    except BaseException as error:
        error.__context__ = cause  # not whatever the caller happens to be handling
        root._failure = None
        raise
