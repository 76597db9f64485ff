"""Running in a frame: under its deadline, and as the ambient context."""

from asyncio import current_task, get_running_loop
from collections.abc import Awaitable, Callable, Coroutine
from types import CoroutineType
from typing import Any, cast

# cloudpickle copies `run` by value. The methods of a context variable pickle only by this name.
import carpool.resilience._attempt as attempt
from carpool.resilience._errors import Stopped
from carpool.resilience._execution import Mode
from carpool.resilience._fast_path import Watcher
from carpool.resilience._frame import Frame

Protected = Callable[..., Coroutine[Any, Any, Any]]

_ADMITS_NONE = Watcher(type(None), cast("Any", None), cast("Any", None))


def runner(
    fn: Callable[..., Any] | None = None,
    first_mode: Mode | None = None,
    first_limit: attempt.TimeLimit | None = None,
    watcher: Watcher | None = None,
    run_whole: Callable[[Frame], Awaitable[Any]] | None = None,
) -> Protected:
    """The one coroutine that enters a frame, awaits its work, and leaves it.

    With no arguments this makes `run_in`. Otherwise each call is an execution: it opens a root,
    makes the first attempt there if `watcher` allows, and has `run_whole` take over unless that
    returns. With no `fn`, the call's arguments are the function, a tuple and a dictionary.

    They are one function, and a long one, because each further call or coroutine between the
    caller and `fn` would add up to a tenth to the cost of a success.
    """

    async def run(*args: Any, **kwargs: Any) -> Any:
        tally = None
        if first_mode is None or run_whole is None:
            frame, work, limit = args
            args, mode = (frame,), frame.mode
            start = mode.now()
        else:
            if fn is None:
                work, args, kwargs = args
            else:
                work = fn
            frame, limit, mode = Frame(), first_limit, first_mode
            frame.mode = mode
            frame.call = work, args, kwargs
            frame.ended = False
            frame.trackers = ()
            frame.marks_before = attempt.MARKS.latest
            frame.root = frame.reason = frame.own_signal = frame._obeyed = None  # noqa: SLF001
            frame.notes = frame.on_commit = frame.expiry = frame.enclosing = None
            frame.deadline = frame.task = None
            frame.parent = ambient = attempt.get_ambient()
            if ambient is not None:
                frame.nest_in(ambient)
            now = mode.now
            start = now()
            if watcher is not None:
                tally = watcher.last
                if start >= tally.calm_until and (tally := watcher.admit()) is None:
                    frame.number, frame.calls = None, 0
                    return await run_whole(frame)
            frame.number = 0
            frame.calls = 1

        loop: Any = None
        if not mode.blocking:
            try:
                loop = get_running_loop()
            except RuntimeError:
                if limit is not None:
                    raise  # only a deadline needs asyncio
            else:
                frame.task = task = current_task(loop)
                frame.cancelling = 0 if task is None else task.cancelling()
        if limit is not None:
            if loop is None:
                timers = mode.clock.thread_timers()
            else:
                try:
                    timers = loop.carpool_timers if mode.is_real_time else mode.clock.timers(loop)
                except AttributeError:
                    timers = mode.clock.timers(loop)  # which leaves them there
            frame.deadline = deadline = start + limit.seconds
            frame.timers = timers
            frame.timer = timer = timers.start_at(deadline, limit.on_timer, frame)
        entered = attempt.set_ambient(frame)

        try:
            try:
                try:
                    result = work(*args, **kwargs) if kwargs else work(*args)
                except StopIteration as stop:
                    raise Stopped("the call raised StopIteration") from stop
                if (type(result) is not CoroutineType or loop is None) and run_whole is not None:
                    result = attempt.as_awaitable(frame, work, result)
                result = await result
            except BaseException as error:
                attempt.review(frame, limit, error)
                raise
            finally:
                if limit is not None:
                    timers.stop(timer)
                frame.ended, frame.task = True, None
                if frame.own_signal is not None:
                    frame.end()
                try:  # noqa: SIM105 - suppress() would cost more than the rest of this block
                    attempt.reset_ambient(entered)
                except ValueError:
                    pass  # An abandoned coroutine is closed in the collector's context.
                if frame.expiry is not None and limit is not None:
                    limit.report(frame, frame.expiry)
        except BaseException as error:
            if run_whole is None:
                raise
            frame = frame.new_root(error, tally)
        else:
            if tally is not None and frame.notes is None and now() < tally.calm_until:
                next(tally.numbers)
            elif watcher is not None and not (frame.notes and frame.notes.spared):
                watcher.succeeded(tally, frame)
            frame.call = None
            return result
        return await run_whole(frame)

    return run


# Awaits `work(frame)` with `frame` as the ambient context, under a limit if any, and ends it.
run_in: Callable[
    [Frame, Callable[[Frame], Awaitable[Any]], attempt.TimeLimit | None], Awaitable[Any]
] = runner()


def whole_runner(
    fn: Callable[..., Any] | None, mode: Mode, run_whole: Callable[[Frame], Awaitable[Any]]
) -> Protected:
    """A `runner` with no fast path."""
    return runner(fn, mode, None, _ADMITS_NONE, run_whole)


def invoke_in_branch(frame: Frame) -> Awaitable[Any]:
    return run_in(frame.branch(), attempt.invoke, None)
