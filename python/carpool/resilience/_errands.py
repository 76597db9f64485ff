"""Work that runs in a task of its own, on behalf of a caller who outlasts it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any


class Errand:
    """Keeps its error for the caller to raise: in its own task, SystemExit would stop the loop."""

    def __init__(self, work: Callable[[], Awaitable[Any]]) -> None:
        self.result: Any = None
        # This stands if the task is cancelled before its first step.
        self.error: BaseException | None = asyncio.CancelledError()
        self.task = asyncio.create_task(self._run(work))

    async def _run(self, work: Callable[[], Awaitable[Any]]) -> None:
        try:
            self.result, self.error = await work(), None
        except BaseException as error:
            self.error = error

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.result


async def see_out(errands: Iterable[Errand]) -> None:
    """Wait for them to end. If the caller is cancelled meanwhile, they are too, and it waits on."""
    tasks = [errand.task for errand in errands if not errand.task.get_loop().is_closed()]
    cancellation = None
    while tasks := [task for task in tasks if not task.done()]:
        try:
            await asyncio.wait(tasks)
        except asyncio.CancelledError as error:
            cancellation = error
            for task in tasks:
                task.cancel()
    if cancellation is not None:
        raise cancellation
