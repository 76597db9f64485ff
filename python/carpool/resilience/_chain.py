"""A pipeline's strategies, linked up: how an execution opens, runs and ends."""

import functools
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from types import MethodType
from typing import Any, NoReturn

from carpool._core.clock import Clock
from carpool._core.signal import AMBIENT, Ambient
from carpool.resilience._attempt import invoke
from carpool.resilience._errors import Misuse, NeedsLoopError, Stopped, original
from carpool.resilience._events import Listener
from carpool.resilience._execution import Invocation, Mode
from carpool.resilience._fast_path import TimedPath, WatchedPath, Watcher
from carpool.resilience._frame import CANCELLATIONS, Frame
from carpool.resilience._repeats import MARKS
from carpool.resilience._running import Protected, invoke_in_branch, runner, whole_runner
from carpool.resilience._strategy import Event, FastPath, Strategy

_Link = Callable[[Frame], Awaitable[Any]]


class Chain:
    """Any execution can run through every strategy. If they all opt in, there is a fast path too.

    On it, the first attempt is made in one frame that is its own root. If it raises, the whole
    chain takes over, and its first call raises that error again.
    """

    def __init__(
        self,
        strategies: Sequence[Strategy],
        clock: Clock,
        on_event: Callable[[Event], object] | None,
        name: str | None,
    ) -> None:
        self.strategies, self.clock, self.on_event, self.name = strategies, clock, on_event, name
        is_heard = on_event is not None or name is not None
        listener = Listener(on_event, name, strategies) if is_heard else None
        self.awaiting = Mode(clock, listener, blocking=False)
        self.blocking = Mode(clock, listener, blocking=True)
        paths = [_fast_path(strategy) for strategy in strategies]
        self._limit = self._watcher = None
        if paths and isinstance(timed := paths[-1], TimedPath):
            self._limit = timed.limit
            paths.pop()
        if paths and isinstance(watched := paths[-1], WatchedPath):
            self._watcher = watched.watcher
            paths.pop()
        self._is_fast = all(path == FastPath() for path in paths)
        # Each attempt needs a frame of its own, and an innermost time limit has just made one.
        inner = _link(strategies[len(paths) :], invoke if self._limit else invoke_in_branch)
        if self._is_fast:
            inner = functools.partial(_replay, self._watcher, inner)
        self._whole = _link(strategies[: len(paths)], inner)

    def __reduce__(self) -> tuple[Any, ...]:
        return Chain, (self.strategies, self.clock, self.on_event, self.name)

    def protect(self, fn: Callable[..., Any] | None, blocking: bool) -> Protected:
        """A coroutine function whose every call is an execution of `fn`.

        With no `fn`, its arguments are the function, a tuple and a dictionary.
        """
        mode = self.blocking if blocking else self.awaiting
        if self._is_fast:
            return runner(fn, mode, self._limit, self._watcher, self.run_whole)
        return whole_runner(fn, mode, self.run_whole)

    async def run_whole(self, root: Frame) -> Any:
        """Run every strategy, from the root's failure if it has one, and end the execution."""
        try:
            if root.parent is None or root.calls or (outer := _wrapper_of(root)) is None:
                return await self._whole(root)
            return await self._run_for(outer, root)
        except Misuse as misuse:
            raise misuse.args[0] from None
        except CANCELLATIONS:
            root.abandon()
            raise
        except Exception as error:
            if root.notes is not None and root.notes.bans and root.caller() is None:
                MARKS.put_on(error)
            raise
        finally:
            root.call = None
            root.end()

    async def _run_for(self, outer: Frame, root: Frame) -> Any:
        """This execution is all that the attempt in `outer` does, so it may spare that one too."""
        with root.track() as tracker:
            try:
                return await self._whole(root)
            finally:
                if tracker.spared:
                    outer.take_back_call()


def _wrapper_of(root: Frame) -> Frame | None:
    """The enclosing attempt, if that is of a decorated function or of `execute` itself."""
    outer = root.caller()
    if outer is None or outer.number is None or (call := (outer.root or outer).call) is None:
        return None
    fn, args, _ = call
    is_direct = getattr(fn, "__wrapped__", None) is root.fn or (args and args[0] is root.fn)
    return outer if is_direct else None


def drive(execute: Protected, call: Invocation) -> Any:
    """Execute with no loop: blocking waits never suspend, so one step finishes the chain."""
    outside = AMBIENT.get()
    steps = execute(*call)
    try:
        steps.send(None)
    except StopIteration as done:
        return done.value
    except Stopped as stopped:
        raise original(stopped) from None
    except BaseException:
        _return_to(outside)
        raise
    refuse_to_wait(steps)


def _return_to(outside: Ambient | None) -> None:
    """Ctrl-C can land anywhere, also in the code that leaves a frame."""
    if (inside := AMBIENT.get()) is not outside:
        AMBIENT.set(outside)
        if isinstance(inside, Frame):
            (inside.root or inside).call = None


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
    if root.notes.spared:
        root.spare()
    cause = root.notes.failure[0].__context__
    try:
        raise root.notes.failure[0]
    except BaseException as error:
        error.__context__ = cause  # not whatever the caller happens to be handling
        root.notes.failure = None
        raise
