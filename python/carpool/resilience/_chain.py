"""A pipeline's strategies, linked up: how an execution opens, runs and ends."""

import functools
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, NoReturn

from carpool.resilience._attempt import (
    TimeLimit,
    get_ambient,
    invoke,
    invoke_in_branch,
    run_in,
    set_ambient,
)
from carpool.resilience._errors import Misuse, NeedsLoopError, Stopped, original
from carpool.resilience._execution import Invocation, Mode
from carpool.resilience._frame import CANCELLATIONS, Frame
from carpool.resilience._strategy import FastPath, Strategy, Watcher

_Link = Callable[[Frame], Awaitable[Any]]


@dataclass(frozen=True, kw_only=True)
class TimedPath(FastPath):
    """The fast path of a strategy whose `run` only calls under `limit`, in a branch."""

    limit: TimeLimit


class Chain:
    """Any execution can run through every strategy. If they all opt in, there is a fast path too.

    On it, the first attempt is made in one frame that is its own root. If it raises, the whole
    chain takes over, and its first call raises that error again.
    """

    __slots__ = ("_is_fast", "_limit", "_watcher", "_whole")

    def __init__(self, strategies: Sequence[Strategy]) -> None:
        paths = [_fast_path(strategy) for strategy in strategies]
        self._limit = self._watcher = None
        if paths and isinstance(timed := paths[-1], TimedPath):
            self._limit = timed.limit
            paths.pop()
        if paths and (watched := paths[-1]) is not None and watched.watcher is not None:
            self._watcher = watched.watcher
            paths.pop()
        self._is_fast = all(path == FastPath() for path in paths)
        # Each attempt needs a frame of its own, and an innermost time limit has just made one.
        inner = _link(strategies[len(paths) :], invoke if self._limit else invoke_in_branch)
        if self._is_fast:
            inner = functools.partial(_replay, self._watcher, inner)
        self._whole = _link(strategies[: len(paths)], inner)

    async def execute(self, root: Frame) -> Any:
        """Run the execution that `root` has opened, and end it."""
        watcher = self._watcher
        ticket = True if watcher is None else watcher.admit()
        if not self._is_fast or ticket is None:
            return await self.run_whole(root)
        try:
            result = await run_in(root, invoke, self._limit)
        except BaseException as error:
            root = root.new_root()
            root.noted().failure = error, ticket
        else:
            root.call = None
            if watcher is not None:
                watcher.succeeded(ticket, root.mode.clock.now(), root)
            return result
        return await self.run_whole(root)

    async def run_whole(self, root: Frame) -> Any:
        """`execute`, through every strategy, from the root's failure if it has one."""
        try:
            return await self._whole(root)
        except Misuse as misuse:
            raise misuse.args[0] from None
        except CANCELLATIONS:
            root.abandon()
            raise
        finally:
            root.call = None
            root.end()

    def drive(self, mode: Mode, call: Invocation) -> Any:
        """Execute with no loop: blocking waits never suspend, so one step finishes the chain."""
        ambient = get_ambient()
        root = Frame()
        root.open(mode, call, ambient)
        steps = self.execute(root)
        try:
            steps.send(None)
        except StopIteration as done:
            return done.value
        except Stopped as stopped:
            raise original(stopped) from None
        except BaseException:
            # Ctrl-C can land anywhere, also in the code that would have done this.
            (root.root or root).call = None
            if get_ambient() is not ambient:
                set_ambient(ambient)
            raise
        refuse_to_wait(steps)


def refuse_to_wait(steps: Coroutine[Any, Any, Any]) -> NoReturn:
    steps.close()
    raise NeedsLoopError(
        "a strategy awaited something that needs an event loop. "
        "In a blocking call it may await only call(context) and the context's methods."
    )


def _fast_path(strategy: Strategy) -> FastPath | None:
    """What the strategy promises, if the promise is about the `run` that it really has."""
    for holder in strategy, *type(strategy).__mro__:
        names = getattr(holder, "__dict__", ())
        if "run" in names:
            path = strategy.fast_path() if "fast_path" in names else None  # type: ignore[attr-defined]
            return path if isinstance(path, FastPath) else None
    return None


def _link(strategies: Sequence[Strategy], call: _Link) -> _Link:
    for strategy in reversed(strategies):
        call = MethodType(strategy.run, call)  # a partial, but cheaper to call
    return call


def _replay(watcher: Watcher | None, call: _Link, root: Frame) -> Awaitable[Any]:
    if root.notes is None or root.notes.failure is None:
        return call(root)
    if watcher is None:
        return _fail_again(root)
    return watcher.failed(root.notes.failure[1], _fail_again, root)


def _fail_again(root: Any) -> NoReturn:
    cause = root.notes.failure[0].__context__
    try:
        raise root.notes.failure[0]
    except BaseException as error:
        error.__context__ = cause  # not whatever the caller happens to be handling
        root.notes.failure = None
        raise
