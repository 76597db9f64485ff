"""Between a run and its caller: blocking twins, and how a stop reaches whatever the run waits for.

The `Signal` is looked at between batches and ends every wait of our own. What is then still under
way after a grace period, such as a call that never returns, is cancelled and rolled back.
"""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

from carpool._core.signal import Signal
from carpool.migrations._model.errors import RunCancelled, Stopped

_P = ParamSpec("_P")
_R = TypeVar("_R")
_S = TypeVar("_S")

# How long a run that is past its grace period has to give its lease back.
_RELEASE_SECONDS = 2


def block_on(coroutine: Coroutine[Any, Any, _R]) -> _R:
    """Run a coroutine to its end, even from code that a loop is running (a notebook, a hook)."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _on_another_thread(coroutine)
    # With a loop_factory, the thread's current event loop is left as it was.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        try:
            return runner.run(coroutine)
        finally:
            # Closing waits for the loop's executor, where a cancelled `to_thread` may still block.
            runner.get_loop().set_default_executor(ThreadPoolExecutor())


def _on_another_thread(coroutine: Coroutine[Any, Any, _R]) -> _R:
    interrupted = Signal()

    async def interruptible() -> _R:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(coroutine)
        remove = interrupted.add_callback(lambda: loop.call_soon_threadsafe(task.cancel))
        try:
            return await task
        finally:
            remove()

    with ThreadPoolExecutor(1, "carpool-sync") as thread:
        try:
            return thread.submit(contextvars.copy_context().run, block_on, interruptible()).result()
        finally:
            interrupted.abort()


def blocking(
    method: Callable[Concatenate[_S, _P], Coroutine[Any, Any, _R]],
) -> Callable[Concatenate[_S, _P], _R]:
    """The `_sync` twin of an async method."""

    def twin(self: _S, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return block_on(method(self, *args, **kwargs))

    functools.update_wrapper(twin, method)
    twin.__name__ += "_sync"
    twin.__qualname__ += "_sync"
    twin.__doc__ = f"`{method.__name__}` for code that is not async."
    return twin


def cancellation(stop: Signal) -> RunCancelled:
    """What to raise for a stop. It is a new error each time, since several tasks may raise it."""
    reason = stop.reason
    return type(reason)(*reason.args) if isinstance(reason, RunCancelled) else Stopped("signal")


@contextlib.contextmanager
def _on_stop(stop: Signal, callback: Callable[[], object]) -> Iterator[None]:
    """Within the block, have the running loop call back. Any thread may abort the signal."""
    loop, wanted = asyncio.get_running_loop(), [callback]
    remove = stop.add_callback(lambda: loop.call_soon_threadsafe(lambda: wanted and wanted[0]()))
    try:
        yield
    finally:
        remove()
        wanted.clear()


async def sleep(seconds: float, stop: Signal) -> None:
    woken = asyncio.Event()
    with _on_stop(stop, woken.set), contextlib.suppress(TimeoutError):
        await asyncio.wait_for(woken.wait(), seconds)
        raise cancellation(stop)


@contextlib.asynccontextmanager
async def within_grace(stop: Signal, grace: float) -> AsyncIterator[None]:
    """Raise `RunCancelled` if the block is still running when a stop's grace period ends."""
    loop, deadline = asyncio.get_running_loop(), asyncio.timeout(None)
    try:
        async with deadline:
            with _on_stop(stop, lambda: deadline.reschedule(loop.time() + grace)):
                yield
    except Exception:
        if deadline.expired():
            raise cancellation(stop) from None
        raise


async def stopping_gently(coroutine: Coroutine[Any, Any, _R], stop: Signal, grace: float) -> _R:
    """Await a run. Cancellation, which is how Ctrl-C arrives, first asks it to stop."""
    interrupts: list[BaseException] = []

    async def contained() -> list[_R]:
        try:
            return [await coroutine]
        except (KeyboardInterrupt, SystemExit) as interrupt:
            # Leaving a task, these would stop the loop under the caller's feet.
            interrupts.append(interrupt)
            return []

    task = asyncio.create_task(contained())
    try:
        results = await asyncio.shield(task)
    except asyncio.CancelledError:
        stop.abort()
        try:
            await asyncio.wait([task], timeout=grace + _RELEASE_SECONDS)
        finally:
            task.cancel()
            with contextlib.suppress(Exception, asyncio.CancelledError):
                await task
        raise
    if interrupts:
        raise interrupts[0]
    return results[0]
