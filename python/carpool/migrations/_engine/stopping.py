"""How a stop reaches a run, whatever that is waiting for.

The `Signal` is looked at between batches and ends every wait of our own. What is then still under
way after a grace period, such as a call that never returns, is cancelled and rolled back.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

from carpool._core.signal import Signal
from carpool.migrations._model.errors import RunCancelled

GRACE_SECONDS = 3.0


def cancellation(stop: Signal) -> RunCancelled:
    """What to raise for a stop. It is a new error each time, since several tasks may raise it."""
    reason = stop.reason
    return type(reason)(*reason.args) if isinstance(reason, RunCancelled) else RunCancelled()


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
async def within_grace(stop: Signal) -> AsyncIterator[None]:
    """Raise `RunCancelled` if the block is still running when a stop's grace period ends."""
    loop, deadline = asyncio.get_running_loop(), asyncio.timeout(None)
    try:
        async with deadline:
            with _on_stop(stop, lambda: deadline.reschedule(loop.time() + GRACE_SECONDS)):
                yield
    except Exception:
        if deadline.expired():
            raise cancellation(stop) from None
        raise
