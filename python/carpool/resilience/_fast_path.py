"""The first attempt of an execution, made without its strategies."""

import inspect
import itertools
import math
from asyncio import current_task, get_running_loop
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import carpool.resilience._attempt as attempt
from carpool.resilience._execution import Mode
from carpool.resilience._frame import Frame
from carpool.resilience._strategy import Call, FastPath, StrategyContext

Protected = Callable[..., Coroutine[Any, Any, Any]]


class Tally:
    """The successes of the calls that a `Watcher` lets in.

    Before `calm_until` it would let any call in, and no success can change that. A success then
    just takes a number, which is atomic and needs no lock.
    """

    def __init__(self) -> None:
        self.calm_until = -math.inf
        self.numbers = itertools.count(1)


class Watcher:
    """What a strategy that counts calls does in place of `run`.

    Args:
        admit: Returns the call's tally; or None, to send it through `run`.
        succeeded: Gets the tally and the context of a success that came after the calm.
        failed: Gets the tally, a `call` that raises the attempt's error, and the context. It goes
            on as `run` would, once that has let a call in.
    """

    def __init__(
        self,
        admit: Callable[[], Tally | None],
        succeeded: Callable[[Any, StrategyContext], None],
        failed: Callable[[Any, Call, StrategyContext], Awaitable[Any]],
    ) -> None:
        self._admit, self.succeeded, self.failed = admit, succeeded, failed
        self.last = Tally()

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (self._admit, self.succeeded, self.failed)

    def admit(self) -> Tally | None:
        if (tally := self._admit()) is not None:
            self.last = tally
        return tally


@dataclass(frozen=True, kw_only=True)
class WatchedPath(FastPath):
    """The fast path of a strategy that counts calls. Only a `TimedPath` may be further in."""

    watcher: Watcher


@dataclass(frozen=True, kw_only=True)
class TimedPath(FastPath):
    """The fast path of an innermost strategy whose `run` only calls under `limit`, in a branch."""

    limit: attempt.TimeLimit


def protect(
    fn: Callable[..., Any] | None,
    mode: Mode,
    limit: attempt.TimeLimit | None,
    watcher: Watcher | None,
    run_whole: Callable[[Frame], Awaitable[Any]],
) -> Protected:
    """`Chain.protect` on the fast path. `run_whole` takes over unless the first attempt returns.

    Each further coroutine between the caller and `fn` would add a tenth to the cost, so the result
    spells `run_in` out. cloudpickle copies it by value: it must name only what pickles.
    """
    if fn is not None and limit is not None and not mode.blocking and _is_async_def(fn):
        return _protect_async_def(fn, mode, limit, watcher, run_whole)
    now = mode.clock.now

    async def execute(*args: Any, **kwargs: Any) -> Any:
        root, call, tally = Frame(), args if fn is None else (fn, args, kwargs), None
        root.open(mode, call)
        if watcher is not None and (tally := watcher.admit()) is None:
            return await run_whole(root)
        root.number, root.calls = 0, 1
        entered = attempt.enter(root, limit)
        try:
            try:
                result = await attempt.call_function(root, call)
            except BaseException as error:
                attempt.review(root, limit, error)
                raise
            finally:
                attempt.leave(root, limit, entered)
        except BaseException as error:
            root = root.new_root(error, tally)
        else:
            root.call = None
            if tally is not None and now() < tally.calm_until:
                next(tally.numbers)
            elif watcher is not None:
                watcher.succeeded(tally, root)
            return result
        return await run_whole(root)

    return execute


def _protect_async_def(
    fn: Protected,
    mode: Mode,
    limit: attempt.TimeLimit,
    watcher: Watcher | None,
    run_whole: Callable[[Frame], Awaitable[Any]],
) -> Protected:
    """The same for the commonest case, a decorated `async def` with a deadline.

    Calls of small functions are a quarter of the cost of the general form, so this spells out those
    that a plain success would go through. The comments name the one that each part stands for.
    """
    now, timers_of, expire = mode.clock.now, mode.clock.timers, limit.expire

    async def execute(*args: Any, **kwargs: Any) -> Any:
        start, tally = now(), None

        # Frame.open, less what is set below
        root = Frame()
        root.mode = mode
        root.call = fn, args, kwargs
        root.ended = False
        root.root = root.reason = root.own_signal = root._obeyed = None  # noqa: SLF001
        root.notes = root.on_commit = root.expiry = root.enclosing = None
        root.parent = ambient = attempt.get_ambient()
        if ambient is not None:
            root.nest_in(ambient)

        if watcher is not None:
            tally = watcher.last
            if start >= tally.calm_until and (tally := watcher.admit()) is None:
                root.number = root.deadline = root.task = None
                root.calls = 0
                return await run_whole(root)
        root.number = 0
        root.calls = 1

        # enter
        loop = get_running_loop()
        root.task = task = current_task(loop)
        root.cancelling = 0 if task is None else task.cancelling()
        root.deadline = deadline = start + limit.seconds
        root.timers = timers = timers_of(loop)
        root.timer = timers.start_at(deadline, expire, root)
        entered = attempt.set_ambient(root)
        try:
            try:
                result = await (fn(*args, **kwargs) if kwargs else fn(*args))
            except BaseException as error:
                try:
                    attempt.review(root, limit, error)
                finally:
                    attempt.leave(root, limit, entered)
                raise
        except BaseException as error:
            root = root.new_root(error, tally)
        else:
            # leave, when there is no signal to retire and no cancellation to take back
            root.ended = True
            if root.own_signal is None and root.expiry is None:
                timers.stop(root.timer)
                try:  # noqa: SIM105 - as in `leave`
                    attempt.reset_ambient(entered)
                except ValueError:
                    pass
            else:
                attempt.leave(root, limit, entered)
            root.call = root.task = None
            if tally is not None and now() < tally.calm_until:
                next(tally.numbers)
            elif watcher is not None:
                watcher.succeeded(tally, root)
            return result
        return await run_whole(root)

    return execute


def _is_async_def(fn: object) -> bool:
    """Whether calling it is sure to give a coroutine, whatever it may be marked as."""
    function = fn.__func__ if inspect.ismethod(fn) else fn
    return inspect.isfunction(function) and bool(function.__code__.co_flags & inspect.CO_COROUTINE)
