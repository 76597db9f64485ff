"""Pipelines of retry, timeout, circuit breaker and the like, around any call."""

from carpool._core.exports import publish as _publish
from carpool.resilience._builder import PipelineBuilder
from carpool.resilience._errors import (
    CircuitOpenError,
    ConcurrencyRejectedError,
    RateLimitRejectedError,
    RejectedError,
    TimeoutRejectedError,
)
from carpool.resilience._events import Event
from carpool.resilience._outcome import Failure, Outcome, Success
from carpool.resilience._pipeline import Pipeline
from carpool.resilience._strategies.circuit_breaker import CircuitBreaker
from carpool.resilience._strategies.concurrency_limit import ConcurrencyLimit
from carpool.resilience._strategies.fallback import Fallback
from carpool.resilience._strategies.hedging import Hedging
from carpool.resilience._strategies.rate_limit import RateLimit
from carpool.resilience._strategies.retry import Retry
from carpool.resilience._strategies.timeout import Timeout
from carpool.resilience._strategy import Call, Strategy, StrategyContext

__all__ = [
    "Call",
    "CircuitBreaker",
    "CircuitOpenError",
    "ConcurrencyLimit",
    "ConcurrencyRejectedError",
    "Event",
    "Failure",
    "Fallback",
    "Hedging",
    "Outcome",
    "Pipeline",
    "PipelineBuilder",
    "RateLimit",
    "RateLimitRejectedError",
    "RejectedError",
    "Retry",
    "Strategy",
    "StrategyContext",
    "Success",
    "Timeout",
    "TimeoutRejectedError",
]

_publish(globals())
