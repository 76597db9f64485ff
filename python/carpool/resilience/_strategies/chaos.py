"""Inject faults. It is exported by `carpool.testing`."""

import math
import random
from collections.abc import Callable
from typing import Any, cast

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import non_negative_number, plain_function, whole_number, wrong_type
from carpool.resilience._frame import Frame
from carpool.resilience._outcome import Failure
from carpool.resilience._state import Stateful
from carpool.resilience._strategy import Call, Event, StrategyContext, check_name


class Chaos(Stateful[random.Random]):
    """A strategy that delays or fails a share of the attempts. Put it innermost.

    With neither `error` nor `latency` it raises `ConnectionError`. It emits `"chaos"`.

    Args:
        rate: The share of attempts to disturb, from 0 to 1.
        error: What to raise in place of the call: an exception, its class, or a function that
            makes one.
        latency: How long to wait first, on the pipeline's clock.
        seed: Makes it pick the same attempts in every run.
        name: Tells it from others, in events, errors and metrics.
    """

    def __init__(
        self,
        rate: float,
        *,
        error: Exception | Callable[[], Exception] | None = None,
        latency: Duration | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        self.name = check_name(name)
        self._rate = non_negative_number(rate, "rate")
        if self._rate > 1:
            raise ValueError(f"rate must be at most 1, not {rate!r}")
        if error is None and latency is None:
            error = ConnectionError("Chaos injected this fault")
        self._error = error if isinstance(error, Exception) else plain_function(error, "error")
        self._latency = None if latency is None else to_seconds(latency, "latency")
        self._seed = None if seed is None else whole_number(seed, "seed", least=0)
        self._start()

    def _new_state(self) -> random.Random:
        return random.Random(self._seed)

    def forgettable_at(self, last_call: float) -> float:
        return -math.inf

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        if self._state.random() >= self._rate:
            return await call(context)
        error = self._make_error()
        outcome = None if error is None else Failure(error)
        context.emit(Event("chaos", self, outcome=outcome, delay=self._latency))
        cast("Frame", context).start_call()  # its faults stand for the service's
        if self._latency is not None:
            await context.sleep(self._latency)
        if error is not None:
            raise error
        return await call(context)

    def _make_error(self) -> Exception | None:
        if self._error is None:
            return None
        if isinstance(self._error, Exception):
            # It is raised many times over, and its traceback must not grow with each.
            return self._error.with_traceback(None)
        if not isinstance(error := self._error(), Exception):
            raise wrong_type("the result of error", "an exception", error)
        return error
