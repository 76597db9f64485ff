"""A pipeline, put together step by step."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Self

from carpool._core.clock import Clock, check_clock
from carpool._core.options import plain_function
from carpool.resilience._pipeline import Pipeline
from carpool.resilience._strategies.adaptive_concurrency import AdaptiveConcurrency
from carpool.resilience._strategies.cache import Cache
from carpool.resilience._strategies.chaos import Chaos
from carpool.resilience._strategies.circuit_breaker import CircuitBreaker
from carpool.resilience._strategies.concurrency_limit import ConcurrencyLimit
from carpool.resilience._strategies.fallback import Fallback
from carpool.resilience._strategies.hedging import Hedging
from carpool.resilience._strategies.per_key import PerKey
from carpool.resilience._strategies.rate_limit import RateLimit
from carpool.resilience._strategies.retry import Retry
from carpool.resilience._strategies.timeout import Timeout
from carpool.resilience._strategy import Event, Strategy, check_name, check_strategy

_P = ParamSpec("_P")


def _adder(
    kind: Callable[_P, Strategy],
) -> Callable[Concatenate[PipelineBuilder, _P], PipelineBuilder]:
    """A builder method with the signature of `kind`, for type checkers and `help` alike."""

    def add(self: PipelineBuilder, /, *args: _P.args, **kwargs: _P.kwargs) -> PipelineBuilder:
        return self.add(kind(*args, **kwargs))

    own = inspect.signature(add)
    parameters = [own.parameters["self"], *inspect.signature(kind).parameters.values()]
    add.__dict__["__signature__"] = own.replace(parameters=parameters)
    add.__name__ = "add" + re.sub("(?=[A-Z])", "_", kind.__name__).lower()
    add.__qualname__ = f"PipelineBuilder.{add.__name__}"
    add.__doc__ = f"Add a `{kind.__name__}`. {inspect.getdoc(kind)}"
    return add


class PipelineBuilder:
    """Collects strategies for a `Pipeline`, outermost first. Each `add` returns the builder.

    There is an `add_` method for each strategy, with that strategy's arguments. `clock`,
    `on_event` and `name` are as for `Pipeline`.
    """

    def __init__(
        self,
        *,
        clock: Clock | None = None,
        on_event: Callable[[Event], object] | None = None,
        name: str | None = None,
    ) -> None:
        self._clock = check_clock(clock)
        self._on_event = plain_function(on_event, "on_event")
        self._name = check_name(name)
        self._strategies: list[Strategy] = []

    def add(self, strategy: Strategy) -> Self:
        """Add a strategy inside those added so far."""
        self._strategies.append(check_strategy(strategy))
        return self

    add_retry = _adder(Retry)
    add_timeout = _adder(Timeout)
    add_circuit_breaker = _adder(CircuitBreaker)
    add_rate_limit = _adder(RateLimit)
    add_concurrency_limit = _adder(ConcurrencyLimit)
    add_hedging = _adder(Hedging)
    add_fallback = _adder(Fallback)
    add_adaptive_concurrency = _adder(AdaptiveConcurrency)
    add_per_key = _adder(PerKey)
    add_cache = _adder(Cache)
    add_chaos = _adder(Chaos)

    def build(self) -> Pipeline:
        """A pipeline of the strategies so far. Those of one builder share strategy objects."""
        return Pipeline(
            *self._strategies, clock=self._clock, on_event=self._on_event, name=self._name
        )
