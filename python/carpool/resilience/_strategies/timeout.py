"""Give up on a call at a deadline."""

import math
from typing import Any, cast

from carpool._core.durations import Duration, to_seconds
from carpool.resilience._attempt import TimeLimit
from carpool.resilience._fast_path import TimedPath
from carpool.resilience._frame import Frame
from carpool.resilience._running import run_in
from carpool.resilience._strategy import Call, FastPath, StrategyContext, check_name


class Timeout:
    """Cancels a call that takes too long, and raises `TimeoutRejectedError`, a `TimeoutError`.

    The call runs in the caller's own task, and nests with `asyncio.timeout` and `TaskGroup`.
    Blocking code cannot be cancelled. Its context's signal aborts at the deadline, an error after
    that becomes the timeout, and a late result is returned. It emits `"timeout"`.

    Args:
        duration: How long everything inside this strategy may take.
        name: Tells it from others, in events, errors and metrics.
    """

    def __init__(self, duration: Duration, *, name: str | None = None) -> None:
        self.name = check_name(name)
        self._limit = TimeLimit(to_seconds(duration, "duration"), self)

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        return await run_in(cast("Frame", context).branch(), call, self._limit)

    def forgettable_at(self, last_call: float) -> float:
        return -math.inf

    def fast_path(self) -> FastPath:
        return TimedPath(limit=self._limit)
