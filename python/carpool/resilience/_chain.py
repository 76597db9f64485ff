"""A pipeline's strategies, linked up: how an execution opens, runs and ends."""

import functools
import itertools
from collections.abc import Awaitable, Callable, Sequence
from types import MethodType
from typing import Any

from carpool._clock import Clock
from carpool._context import Invocation, get_ambient, live_ambient
from carpool._signal import obeyed_signal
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
from carpool.resilience._strategy import CANCELLATIONS, Call, Strategy, StrategyContext
from carpool.resilience._timeout import Timeout


class Chain:
    """Outer strategies that only act on an error (most retries and fallbacks) cost a success
    nothing: `first_try` leaves them out. If it raises, the error is put in the root's `_failure`,
    and `recover` runs them around a call that raises that error the first time.
    """

    __slots__ = ("_clock", "_on_event", "_whole", "first_try")

    def __init__(
        self,
        strategies: Sequence[Strategy],
        clock: Clock,
        on_event: Callable[[Event], object] | None,
    ) -> None:
        self._clock = clock
        self._on_event = on_event
        outer = list(itertools.takewhile(_is_dormant, strategies))
        # Each attempt needs a context of its own, and an innermost Timeout has just made one.
        timed = strategies and type(strategies[-1]) is Timeout
        self.first_try = _link(strategies[len(outer) :], invoke if timed else invoke_in_branch)
        self._whole = _link(outer, functools.partial(_replay, self.first_try))

    def open(self, call: Invocation, blocking: bool) -> StrategyContext:
        """The root context of a new execution. Raises if the caller has already given up."""
        root = StrategyContext()
        root._call = call
        root._clock = self._clock
        root._on_event = self._on_event
        root._blocking = blocking
        root._attempt = 0
        root._ended = False
        root._root = root._deadline = root._reason = root._enclosing = None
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

    async def recover(self, root: StrategyContext) -> Any:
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
        root = self.open(call, True)
        root._failure = None
        steps = self.recover(root)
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


def _link(strategies: Sequence[Strategy], call: Call) -> Call:
    for strategy in reversed(strategies):
        call = MethodType(strategy.run, call)  # a partial, but cheaper to call
    return call


def _replay(call: Call, root: StrategyContext) -> Awaitable[Any]:
    if root._failure is None:
        return call(root)
    cause = root._failure.__context__
    try:
        raise root._failure
    except BaseException as error:
        error.__context__ = cause  # not whatever the caller happens to be handling
        root._failure = None
        raise
