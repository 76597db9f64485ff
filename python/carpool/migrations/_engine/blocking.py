"""Between blocking callers and the coroutines that do the work."""

import asyncio
import contextvars
import functools
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

from carpool._core.signal import Signal

_P = ParamSpec("_P")
_R = TypeVar("_R")
_S = TypeVar("_S")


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
